//! Other libraries' contexts, streams and memory.

mod cudarc;
#[cfg(feature = "cust")]
mod cust;
mod raw;

use std::sync::Arc;

use ::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use ::cudarc::driver::{CudaContext, CudaGraph, CudaStream};
use ferrokern::{BiasActivation, Op, Stream, View, ViewMut};

use crate::streams::stall;
use crate::support::{Outcome, Place, Rig, Suite};

pub fn register(suite: &mut Suite) {
    cudarc::register(suite);
    #[cfg(feature = "cust")]
    cust::register(suite);
    raw::register(suite);
}

/// For a test that makes a context, which is slow, and does not depend on the target.
fn on_gpu_once(place: Place) -> bool {
    place.gpu() && !place.hopper()
}

/// `output = 2 · input`.
fn double<'a>(
    stream: &Stream,
    input: impl Into<View<'a, f32, 1>>,
    output: impl Into<ViewMut<'a, f32, 1>>,
) -> ferrokern::Result<()> {
    let input = input.into();
    BiasActivation::new(input).residual(input).launch(stream, output)
}

/// Keeps `stream` busy, with the kernel of [`double`] loaded: loading it would outlast the delay.
fn delay(rig: &Rig, stream: &Stream) -> Outcome {
    double(stream, &stream.zeros([4])?, &mut stream.zeros([4])?)?;
    (0..4).try_for_each(|_| stall(rig, stream))
}

/// cudarc's `new_stream` synchronises the context, which would spoil the captures of other tests.
fn new_stream(context: &Arc<CudaContext>) -> Outcome<Arc<CudaStream>> {
    Ok(context.default_stream().fork()?)
}

/// Has cudarc capture `work`. This fails if anything spoils the capture.
fn capture(stream: &Arc<CudaStream>, work: impl FnOnce() -> Outcome) -> Outcome<CudaGraph> {
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
    let outcome = work();
    let graph = stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
    outcome?;
    Ok(graph?.ok_or("the capture gave no graph")?)
}
