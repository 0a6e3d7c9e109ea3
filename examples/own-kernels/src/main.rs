//! Runs the kernels in a graph with one of ferrokern's ops, and checks them against a plain loop.

use std::error::Error;

use ferrokern::{Arch, BiasActivation, Device, Float, Op, Result, Stream, Tensor, bf16};
use own_kernels::row_norm::{self, ROW_NORM};
use own_kernels::squared_relu::{self, SQUARED_RELU};

/// A safe launcher checks what its kernel assumes.
fn squared_relu<T: Float>(stream: &Stream, x: &Tensor<T, 2>, scale: f32, y: &mut Tensor<T, 2>) -> Result<()> {
    assert_eq!(x.shape(), y.shape());
    let (len, mut call) = (x.shape().iter().product(), stream.custom("squared_relu"));
    let params = squared_relu::Params { x: call.read(x)?, y: call.write(y)?, len, scale };
    let blocks = (len * size_of::<T>()).div_ceil(16 * squared_relu::THREADS);
    // SAFETY: whole tensors are packed and aligned, and the kernel stops at `len`.
    unsafe { call.launch::<T, _>(&SQUARED_RELU, blocks, &params) }
}

fn row_norm<T: Float>(stream: &Stream, x: &Tensor<T, 2>, y: &mut Tensor<f32, 1>) -> Result<()> {
    let ([rows, columns], mut call) = (x.shape(), stream.custom("row_norm"));
    assert_eq!(y.shape(), [rows]);
    let params = row_norm::Params { x: call.read(x)?, y: call.write(y)?, columns };
    // SAFETY: each block reads one row of `x`, and writes one element of `y`.
    unsafe { call.launch::<T, _>(&ROW_NORM, rows, &params) }
}

fn check(stream: &Stream) -> Result<(), Box<dyn Error>> {
    const SHAPE: [usize; 2] = [7, 1001];
    let data: Vec<_> = (0..SHAPE[0] * SHAPE[1]).map(|i| bf16::from_f32((i % 23) as f32 - 12.0)).collect();
    let (x, ones) = (stream.upload(&data, SHAPE)?, stream.upload(&[bf16::ONE; SHAPE[1]], [SHAPE[1]])?);
    let (mut shifted, mut y, mut norms) =
        (stream.zeros(SHAPE)?, stream.zeros(SHAPE)?, stream.zeros([SHAPE[0]])?);
    let graph = stream.capture(|stream| {
        BiasActivation::new(&x).bias(&ones).launch(stream, &mut shifted)?;
        squared_relu(stream, &shifted, 0.5, &mut y)?;
        row_norm(stream, &y, &mut norms)
    })?;
    graph.replay()?;

    let expected: Vec<f32> = data.iter().map(|x| 0.5 * (x.to_f32() + 1.0).max(0.0).powi(2)).collect();
    if !stream.download(&y)?.iter().map(|y| y.to_f32()).eq(expected.iter().copied()) {
        return Err("squared_relu is wrong".into());
    }
    for (row, norm) in expected.chunks(SHAPE[1]).zip(stream.download(&norms)?) {
        let exact = row.iter().map(|x| x * x).sum::<f32>().sqrt();
        if !(0.99999..1.00001).contains(&(norm / exact)) {
            return Err(format!("row_norm gives {norm} for {exact}").into());
        }
    }
    println!("squared_relu and row_norm are right ({})", stream.device().properties());
    Ok(())
}

/// Times the element-wise kernel beside a plain copy, on tensors that are larger than L2.
fn time(stream: &Stream) -> Result<()> {
    const SHAPE: [usize; 2] = [16384, 4096];
    let data: Vec<_> = (0..SHAPE[0] * SHAPE[1]).map(|i| bf16::from_f32((i % 251) as f32 - 99.5)).collect();
    let (x, mut y) = (stream.upload(&data, SHAPE)?, stream.zeros(SHAPE)?);
    let ours = stream.capture(|stream| (0..20).try_for_each(|_| squared_relu(stream, &x, 0.5, &mut y)))?;
    let copy =
        stream.capture(|stream| (0..20).try_for_each(|_| BiasActivation::new(&x).launch(stream, &mut y)))?;
    for (name, graph) in [("squared_relu", ours), ("a copy", copy)] {
        graph.replay()?;
        let start = stream.record()?;
        graph.replay()?;
        println!("{name} takes {:.1?}", stream.record()?.elapsed_since(&start)? / 20);
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    match Device::open(0) {
        Ok(gpu) => check(&gpu.stream()?).and_then(|()| Ok(time(&gpu.stream()?)?)),
        Err(error) => {
            println!("{error}, so the kernels run on the simulator");
            [Arch::Sm80, Arch::Sm90]
                .into_iter()
                .try_for_each(|arch| check(&Device::simulated(arch).stream()?))
        }
    }
}
