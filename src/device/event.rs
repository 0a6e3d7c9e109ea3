//! Events: points in a stream's work.

use std::fmt;
use std::time::Duration;

use super::stream::Stream;
use super::timeline::Mark;
use crate::Result;
use crate::error::Argument;

/// A point in a stream's work, from [`Stream::record`].
///
/// ```
/// # let device = ferrokern::Device::simulated(ferrokern::Arch::Sm80);
/// let stream = device.stream()?;
/// let start = stream.record()?;
/// let _tensor = stream.zeros::<f32, 1>([1 << 20])?;
/// println!("took {:?}", stream.record()?.elapsed_since(&start)?);
/// # Ok::<(), ferrokern::Error>(())
/// ```
pub struct Event(Mark);

impl Stream {
    /// An event that passes when all the work queued so far is done.
    pub fn record(&self) -> Result<Event> {
        self.require_not_capturing("Stream::record")?;
        self.timeline().mark().map(Event)
    }

    /// Holds back the work queued from now on until `event` has passed. It does not block the caller.
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.require_not_capturing("Stream::wait")?;
        self.device().require_owns(Argument("Stream::wait", "event"), &event.0.timeline.device)?;
        self.timeline().wait(&event.0)
    }
}

impl Event {
    /// Blocks until the stream has come this far.
    pub fn synchronize(&self) -> Result<()> {
        self.0.synchronize()
    }

    /// Blocks until both events have passed, and returns the device's time from `start` to this one, or
    /// zero if this one came first.
    ///
    /// On the simulator it is the CPU's time, which says nothing about a GPU.
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        let timeline = &self.0.timeline;
        timeline.device.require_owns(Argument("Event::elapsed_since", "start"), &start.0.timeline.device)?;
        start.synchronize()?;
        self.synchronize()?;
        // SAFETY: both events are alive, of this device, and have passed.
        unsafe { timeline.backend().elapsed(start.0.event, self.0.event) }
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Event").finish_non_exhaustive()
    }
}
