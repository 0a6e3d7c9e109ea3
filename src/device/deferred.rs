//! Releases that have to wait until another library has ended its capture.
//!
//! A free or a wait on a stream that is being captured would become part of the graph, or make the capture fail. The
//! driver does not announce the end of a capture, so later calls try again.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::backend::Handle;
use super::driver::is_due_to_a_capture;
use super::lock::lock;
use crate::Result;

struct Release {
    /// The [`THREAD`] that put it off.
    thread: Weak<()>,
    queue: Handle,
    attempt: Box<dyn FnMut() -> Result<()> + Send>,
}

/// For the whole process, since the last handle of a stream or a device may be what was dropped.
static WAITING: Mutex<Vec<Release>> = Mutex::new(Vec::new());
static ANY_WAITING: AtomicBool = AtomicBool::new(false);
static RETRYING: Mutex<()> = Mutex::new(());

thread_local! {
    /// Stands for its thread, and ends with it.
    static THREAD: Arc<()> = Arc::default();
}

fn this_thread() -> Weak<()> {
    THREAD.try_with(Arc::downgrade).unwrap_or_default()
}

/// After any other failure nothing runs on the device any more, so there is nothing to try again.
fn must_wait(outcome: Result<()>) -> bool {
    outcome.is_err_and(|error| is_due_to_a_capture(&error))
}

fn postpone(release: Release) {
    let mut waiting = lock(&WAITING);
    waiting.push(release);
    ANY_WAITING.store(true, Ordering::Release);
}

/// Runs `attempt`, which releases something of `queue`: now, or if a capture refuses it, later.
pub(super) fn release(queue: Handle, mut attempt: impl FnMut() -> Result<()> + Send + 'static) {
    if must_wait(attempt()) {
        postpone(Release { thread: this_thread(), queue, attempt: Box::new(attempt) });
    }
}

/// Tries again what was put off on `queue`, by this thread, or by one that has ended. The rest is left alone, so that
/// a thread seldom touches a stream that the program has not given it.
pub(super) fn retry(queue: Handle) {
    if !ANY_WAITING.load(Ordering::Acquire) {
        return;
    }
    let thread = this_thread();
    let is_due = |release: &mut Release| {
        let is_for_any_thread = release.queue == queue || release.thread.strong_count() == 0;
        release.thread.ptr_eq(&thread) || is_for_any_thread && release.queue != Handle::PER_THREAD_STREAM
    };
    // A caller may destroy its stream once this returns, so no other thread may be holding one of its releases.
    let _alone = lock(&RETRYING);
    let due: Vec<Release> = lock(&WAITING).extract_if(.., is_due).collect();
    // Dropping one may put off more, so that lock is not held.
    for mut release in due {
        if must_wait((release.attempt)()) {
            postpone(release);
        }
    }
    let waiting = lock(&WAITING);
    ANY_WAITING.store(!waiting.is_empty(), Ordering::Release);
}

#[cfg(all(test, feature = "sim"))]
mod tests {
    use super::*;
    use crate::device::simulator::CAPTURED;
    use crate::device::timeline::Timeline;
    use crate::device::{Owner, Stream};
    use crate::{Arch, BiasActivation, Device, Error, Op};

    const THEIRS: Handle = Handle(7);
    const BYTES: usize = 16 << 20;

    /// The simulator's memory is the host's, so the heap shows what a GPU would keep.
    fn bytes_kept(work: impl FnOnce()) -> i64 {
        allocation_counter::measure(work).bytes_current
    }

    #[test]
    fn what_is_dropped_during_the_owners_capture_is_freed_later() {
        for (keeps_the_stream, on_another_thread) in [(true, false), (false, false), (false, true)] {
            let device = Device::simulated(Arch::Sm90);
            let (ours, owner) = (
                device.stream().unwrap(),
                Owner::Library { keeper: Box::new(()), frees_on_any_stream: false },
            );
            let wrapped = Stream::new(Timeline::on(&device, THEIRS, owner)).unwrap();
            let (mut tensor, mut in_graph, mut visitor) = (
                wrapped.zeros::<u8, 1>([BYTES]).unwrap(),
                wrapped.zeros::<f32, 1>([BYTES / 4]).unwrap(),
                ours.zeros::<u8, 1>([BYTES]).unwrap(),
            );
            let add = |stream: &Stream| {
                BiasActivation::in_place().launch(stream, in_graph.view_mut().slice(0, ..4)?)
            };
            let (graph, host) = (wrapped.capture(add).unwrap(), device.pinned(1).unwrap());
            graph.replay().unwrap();
            for target in [&mut tensor, &mut visitor] {
                wrapped.write_async(target.view_mut().slice(0, ..1).unwrap(), &host).unwrap();
            }

            CAPTURED.set(Some(THEIRS));
            assert!(matches!(wrapped.synchronize(), Err(Error::Capturing { .. })));
            let kept = keeps_the_stream.then(|| wrapped.clone());
            let drop_all = move || {
                CAPTURED.set(Some(THEIRS));
                drop((tensor, in_graph, visitor, graph, wrapped));
            };
            let during = bytes_kept(|| {
                if on_another_thread {
                    std::thread::spawn(drop_all).join().unwrap()
                } else {
                    drop_all()
                }
                ours.synchronize().unwrap();
            });
            assert!(during > -(BYTES as i64), "{during}");

            CAPTURED.set(None);
            let after = bytes_kept(|| kept.as_ref().unwrap_or(&ours).synchronize().unwrap());
            assert!(after <= -3 * BYTES as i64, "{after}");
            assert!(lock(&WAITING).is_empty());
        }
    }
}
