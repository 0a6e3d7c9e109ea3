//! One op inside a program on cust: its stream, its buffers, and no copy. It needs the feature `cust`.

use std::error::Error;
use std::sync::Arc;

use cust::memory::DeviceBuffer;
use cust::stream::{Stream, StreamFlags};
use ferrokern::{Activation, Device, Linear, Op, bf16};

fn main() -> Result<(), Box<dyn Error>> {
    let _context = cust::quick_init()?;
    let theirs = Arc::new(Stream::new(StreamFlags::DEFAULT, None)?);
    // cust holds 16-bit floats as their bits.
    let bits = |value: f32| bf16::from_f32(value).to_bits();
    let x = DeviceBuffer::from_slice(&[[bits(1.0); 64], [bits(-1.0); 64]].concat())?;
    let weight = DeviceBuffer::from_slice(&[bits(0.5); 8 * 64])?;
    let mut y = DeviceBuffer::zeroed(2 * 8)?;

    let stream = Device::open(0)?.wrap_cust(&theirs)?;
    {
        let x = stream.borrow_cust::<bf16, 2>(&x, [2, 64])?;
        let weight = stream.borrow_cust(&weight, [8, 64])?;
        let mut y = stream.borrow_cust_mut(&mut y, [2, 8])?;
        Linear::new(&x, &weight).activation(Activation::Relu).launch(&stream, &mut y)?;
    }

    assert_eq!(y.as_host_vec()?, [[bits(32.0); 8], [bits(0.0); 8]].concat());
    println!("Linear is right on cust's stream and buffers ({})", stream.device().properties());
    Ok(())
}
