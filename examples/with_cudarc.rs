//! One op inside a program on cudarc: its stream, its slices, and no copy.

use std::error::Error;

use cudarc::driver::CudaContext;
use ferrokern::{Activation, Device, Linear, Op, bf16};

fn main() -> Result<(), Box<dyn Error>> {
    // cudarc panics without a driver, so ask first. Its `CudaContext::new` shares this context.
    let device = Device::open(0)?;
    let theirs = CudaContext::new(0)?.new_stream()?;
    let x = theirs.clone_htod(&[[bf16::ONE; 64], [bf16::NEG_ONE; 64]].concat())?;
    let weight = theirs.clone_htod(&[bf16::from_f32(0.5); 8 * 64])?;
    let mut y = theirs.alloc_zeros::<bf16>(2 * 8)?;

    let stream = device.wrap_cudarc(&theirs)?;
    {
        let x = stream.borrow_cudarc(x.as_view(), [2, 64])?;
        let weight = stream.borrow_cudarc(weight.as_view(), [8, 64])?;
        let mut y = stream.borrow_cudarc_mut(y.as_view_mut(), [2, 8])?;
        Linear::new(&x, &weight).activation(Activation::Relu).launch(&stream, &mut y)?;
    }

    assert_eq!(theirs.clone_dtoh(&y)?, [[bf16::from_f32(32.0); 8], [bf16::ZERO; 8]].concat());
    println!("Linear is right on cudarc's stream and slices ({})", device.properties());
    Ok(())
}
