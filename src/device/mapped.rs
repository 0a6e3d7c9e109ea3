//! Host memory that kernels read in place.

use std::sync::Arc;
use std::{fmt, ptr, slice};

use super::Device;
use super::memory::Allocation;
use super::timeline::Timeline;
use crate::error::Argument;
use crate::tensor::Layout;
use crate::{Result, Tensor, View};

/// A packed array of bytes in mapped host memory, from [`Device::mapped`]. The host fills it, and ops read it with no
/// copy.
///
/// It is meant for camera frames on a GPU that shares the host's memory, as a Jetson's does. Any other GPU reads it
/// over the bus. Dropping it waits for the work that reads it.
///
/// ```
/// use ferrokern::{Op, PixelFormat, Preprocess};
///
/// # let device = ferrokern::Device::simulated(ferrokern::Arch::Sm80);
/// let (stream, mut frame) = (device.stream()?, device.mapped([1, 4, 4, 3])?);
/// let mut pixels = stream.zeros::<f32, 4>([1, 1, 1, 3])?;
/// let graph = stream.capture(|stream| Preprocess::new(&frame, PixelFormat::Rgb).launch(stream, &mut pixels))?;
///
/// frame.fill(|bytes| bytes.fill(255))?;
/// graph.replay()?;
/// assert_eq!(stream.download(&pixels)?, [1.0; 3]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
pub struct Mapped<const R: usize> {
    tensor: Tensor<u8, R>,
    /// Each fill is a step of this timeline, which has no other work. So it is ordered as a kernel that writes would
    /// be.
    fills: Arc<Timeline>,
}

impl Device {
    /// Zeros of `shape` in mapped host memory. Making and dropping it is slow, so keep it.
    pub fn mapped<const R: usize>(&self, shape: [usize; R]) -> Result<Mapped<R>> {
        let (layout, fills) =
            (Layout::packed::<u8>(Argument("Device::mapped", "shape"), shape)?, Timeline::new(self)?);
        Ok(Mapped { tensor: Tensor::new(Allocation::mapped(&fills, layout.len())?, layout), fills })
    }
}

impl<const R: usize> Mapped<R> {
    /// All of it, for an op to read.
    pub fn view(&self) -> View<'_, u8, R> {
        self.tensor.view()
    }

    /// Has `write` change its bytes, after waiting for all that is queued on the streams that still read it. So to fill
    /// one frame while another runs, give each its own stream.
    ///
    /// The replay of a graph that reads it waits until `write` returns, so `write` itself must not start one.
    pub fn fill<U>(&mut self, write: impl FnOnce(&mut [u8]) -> U) -> Result<U> {
        let view = self.tensor.view();
        let start = ptr::with_exposed_provenance_mut(view.allocation.address() as usize);
        // SAFETY: the queue is the timeline's own, and has waited for every reader. No other starts during this step.
        self.fills.submit([(&view.allocation.history, true)], |backend, queue| unsafe {
            backend.synchronize(queue)?;
            Ok(write(slice::from_raw_parts_mut(start, view.len())))
        })
    }
}

impl<'a, const R: usize> From<&'a Mapped<R>> for View<'a, u8, R> {
    fn from(mapped: &'a Mapped<R>) -> Self {
        mapped.view()
    }
}

impl<const R: usize> fmt::Debug for Mapped<R> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Mapped{:?}", self.tensor.shape())
    }
}
