//! One op on a context, a stream and addresses that came straight from the driver, as they would from C.

use std::error::Error;

use cudarc::driver::result as driver;
use ferrokern::{Device, Op, Transpose};

fn main() -> Result<(), Box<dyn Error>> {
    // These bindings panic without a driver, so ask first.
    let _present = Device::open(0)?;
    let (gpu, mut transposed) = (driver::device::get(0)?, [0.0f32; 6]);

    // SAFETY: each buffer holds its shape, and every handle outlives the work and what ferrokern makes of it.
    unsafe {
        let context = driver::primary_ctx::retain(gpu)?;
        driver::ctx::set_current(context)?;
        let theirs = driver::stream::create(driver::stream::StreamKind::NonBlocking)?;
        let (x, y) = (driver::malloc_sync(8 * 4)?, driver::malloc_sync(6 * 4)?);
        // Two rows of three, with a gap after each.
        driver::memcpy_htod_async(x, &[1.0f32, 2.0, 3.0, f32::NAN, 4.0, 5.0, 6.0, f32::NAN], theirs)?;

        let stream = Device::from_raw(context.cast())?.wrap_raw(theirs.cast())?;
        Transpose::new(&stream.borrow_raw::<f32, 2>(x, [2, 3], [4, 1])?)
            .launch(&stream, &mut stream.borrow_raw_mut(y, [3, 2], [2, 1])?)?;

        driver::memcpy_dtoh_async(&mut transposed, y, theirs)?;
        driver::stream::synchronize(theirs)?;
        drop(stream);
        driver::free_sync(x)?;
        driver::free_sync(y)?;
        driver::stream::destroy(theirs)?;
        driver::primary_ctx::release(gpu)?;
    }

    assert_eq!(transposed, [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
    println!("Transpose is right on raw handles");
    Ok(())
}
