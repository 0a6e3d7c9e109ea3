//! What the adapter refuses, and its work on a device that has a stream of its own.

use anyhow::{Result, ensure};
use candle_core::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use candle_core::op::BackpropOp;
use candle_core::{CudaStorage, Device, Storage, Tensor};
use ferrokern_candle::{Activation, gated_activation, layer_norm, linear, rms_norm};

fn require_refused(outcome: candle_core::Result<Tensor>, words: &str) -> Result<()> {
    let message = outcome.err().map(|error| error.to_string());
    ensure!(message.as_ref().is_some_and(|message| message.contains(words)), "not `{words}` but {message:?}");
    Ok(())
}

pub fn check(other: &Device) -> Result<()> {
    let device = Device::new_cuda_with_stream(0)?;
    let (x, gain) = (Tensor::new(&[[1f32, 3.0], [8.0, 4.0]], &device)?, Tensor::new(&[1f32, 10.0], &device)?);
    let norm = |x: &Tensor, gain: &Tensor| layer_norm(x, gain, None, 0.0);

    require_refused(
        norm(&x.to_device(&Device::Cpu)?, &gain.to_device(&Device::Cpu)?),
        "expected a cuda device",
    )?;
    require_refused(norm(&x, &Tensor::new(&[1f32, 1.0], other)?), "device mismatch")?;
    require_refused(norm(&x, &Tensor::new(&[1f64, 1.0], &device)?), "dtype mismatch")?;
    require_refused(norm(&Tensor::new(&[1u32, 1], &device)?, &gain), "unsupported dtype")?;
    require_refused(norm(&x, &x), "unexpected rank")?;
    require_refused(norm(&x.reshape((1, 1, 1, 2, 2))?, &gain), "unexpected rank")?;
    require_refused(norm(&x.t()?, &gain), "a last stride of 1")?;
    require_refused(rms_norm(&x, &gain.narrow(0, 0, 1)?, 0.0), "`weight` has shape [1]")?;
    require_refused(
        linear(&x, &x.narrow(1, 0, 1)?, None, Activation::Identity),
        "`weight` has shape [2, 1]",
    )?;
    require_refused(gated_activation(Activation::Silu, &x, &gain), "`up` has shape")?;

    let cuda = device.as_cuda_device()?;
    let short = Storage::Cuda(CudaStorage::wrap_cuda_slice(cuda.alloc_zeros::<f32>(3)?, cuda.clone()));
    require_refused(norm(&Tensor::from_storage(short, (2, 2), BackpropOp::none(), false), &gain), "size 3")?;

    cuda.cuda_stream().begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
    let captured = norm(&x, &gain);
    cuda.cuda_stream()
        .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?;
    require_refused(captured, "capturing")?;

    ensure!(norm(&x.narrow(0, 1, 0)?, &gain)?.dims() == [0, 2], "no rows gave some");
    let normed = norm(&x, &gain)?.flatten_all()?.to_vec1::<f32>()?;
    let is_near = |(got, expected): (&f32, f32)| (got - expected).abs() < 1e-4;
    ensure!(normed.iter().zip([-1.0, 10.0, 1.0, -10.0]).all(is_near), "LayerNorm gave {normed:?}");
    Ok(())
}
