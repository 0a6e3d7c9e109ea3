//! ferrokern's wrappers of candle's contexts and streams, which are slow to make and so are kept.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::Result;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::CUstreamCaptureStatus;
use candle_core::cuda::cudarc::driver::{CudaContext, CudaStream};
use ferrokern::{Device, Stream};

use crate::call::refused;

/// The wrapper comes first, so that it is dropped before what it wraps.
struct Wrapped {
    ours: Stream,
    theirs: Arc<CudaStream>,
}

thread_local! {
    /// For each thread, since candle's usual stream is another one on each.
    static STREAMS: RefCell<Vec<Wrapped>> = const { RefCell::new(Vec::new()) };
}

/// For all threads, so that each kernel is loaded once.
static DEVICES: Mutex<Vec<(Arc<CudaContext>, Device)>> = Mutex::new(Vec::new());

fn device_of(context: &Arc<CudaContext>) -> ferrokern::Result<Device> {
    let mut devices = DEVICES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, device)) = devices.iter().find(|(known, _)| known == context) {
        return Ok(device.clone());
    }
    let device = Device::from_cudarc(context)?;
    devices.push((context.clone(), device.clone()));
    Ok(device)
}

/// The wrapper of `theirs`, for one call of `op` on this thread.
pub(crate) fn wrapper_of(op: &'static str, theirs: &Arc<CudaStream>) -> Result<Stream> {
    if theirs.capture_status().w()? != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
        candle_core::bail!("{op} is not possible while the stream is capturing a graph");
    }
    STREAMS.with_borrow_mut(|streams| {
        if let Some(known) = streams.iter().find(|known| known.theirs == *theirs) {
            return Ok(known.ours.clone());
        }
        // Frees the scratch memory of the streams that candle has let go.
        streams.retain(|known| Arc::strong_count(&known.theirs) > 1);
        let device = device_of(theirs.context()).map_err(refused)?;
        // SAFETY: the entry keeps the stream alive, the wrapper never leaves this thread, and captures are refused.
        let ours = unsafe { device.wrap_raw(theirs.cu_stream().cast()) }.map_err(refused)?;
        streams.push(Wrapped { ours: ours.clone(), theirs: theirs.clone() });
        Ok(ours)
    })
}
