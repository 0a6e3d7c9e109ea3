//! A thread that ends the collectives which a GPU would wait in for ever.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::{Link, Transport};
use crate::device::checks::Tickets;
use crate::device::lock::lock;
use crate::device::timeline::Mark;
use crate::{Error, Result};

/// Between looks at the work in flight. It is far below the time that an abort leaves the other ranks to notice.
const PERIOD: Duration = Duration::from_millis(10);

/// Dropping it waits for the work in flight, up to the timeout for each piece, and closes the transport.
pub struct Watchdog {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    closing: Condvar,
}

#[derive(Default)]
struct State {
    /// Oldest first, which is also the order that they run in. The last may still lack its end.
    in_flight: VecDeque<(Option<Mark>, Tickets)>,
    is_closing: bool,
    /// Once it is set, nothing is watched any more.
    failure: Option<Error>,
}

impl Watchdog {
    pub fn start(link: &Arc<Link>, transport: Arc<dyn Transport>) -> Result<Self> {
        let shared = Arc::<Shared>::default();
        let (theirs, their_link) = (shared.clone(), link.clone());
        let thread = thread::Builder::new()
            .name("ferrokern-watchdog".to_owned())
            .spawn(move || theirs.run(&their_link, &*transport))
            .map_err(|cause| link.abort(format!("rank {} could not start a thread: {cause}", link.rank)))?;
        Ok(Self { shared, thread: Some(thread) })
    }

    /// The work with `tickets` is queued next. It is watched from now on, since the driver may block a launch.
    pub fn begin(&self, tickets: Tickets) {
        let mut state = lock(&self.shared.state);
        match &state.failure {
            Some(error) => tickets.lose(error),
            None => state.in_flight.push_back((None, tickets)),
        }
    }

    /// That work has been queued, and ends at `mark`.
    pub fn end_at(&self, mark: Mark) {
        if let Some((end @ None, _)) = lock(&self.shared.state).in_flight.back_mut() {
            *end = Some(mark);
        }
    }
}

impl Shared {
    fn run(&self, link: &Link, transport: &dyn Transport) {
        let (mut state, mut last_progress) = (lock(&self.state), Instant::now());
        loop {
            // This comes first, so that what was done before a failure is kept.
            let alive = link.require_alive();
            let is_done = |end: &Option<Mark>| {
                let outcome = end.as_ref().map_or(Ok(false), |end| transport.is_done(end));
                outcome.inspect_err(|fault| drop(link.fail(fault))).unwrap_or(false)
            };
            while state.in_flight.pop_front_if(|(end, _)| is_done(end)).is_some() {
                last_progress = Instant::now();
            }
            if let Err(error) = alive {
                // Closing lets the waits for this work end, so its results are marked before.
                state.in_flight.iter().for_each(|(_, tickets)| tickets.lose(&error));
                state.failure = Some(error);
                break;
            }
            if state.in_flight.is_empty() {
                if state.is_closing {
                    break;
                }
                last_progress = Instant::now();
            }
            if let Err(error) = transport.check() {
                link.fail(&error);
            } else if last_progress.elapsed() > link.timeout {
                link.abort(format!("a collective timed out after {:?} on rank {}", link.timeout, link.rank));
            } else {
                state = self.closing.wait_timeout(state, PERIOD).unwrap_or_else(PoisonError::into_inner).0;
            }
        }
        drop(state);
        link.leave();
        transport.close();
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        lock(&self.shared.state).is_closing = true;
        self.shared.closing.notify_all();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// The simulator is done with a collective when it is queued, so a transport here plays a GPU that is not.
#[cfg(all(test, feature = "sim"))]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    use std::sync::mpsc::{self, Receiver, Sender};

    use super::*;
    use crate::device::backend::Handle;
    use crate::device::communicator::Communicator;
    use crate::device::ranks::{Collective, Member};
    use crate::{Arch, BiasActivation, Device, Op, Stream};

    const LONG: Duration = Duration::from_secs(60);

    struct Gpu {
        is_stuck: AtomicBool,
        has_error: AtomicBool,
        has_fault: AtomicBool,
        closed: Sender<()>,
    }

    impl Transport for Gpu {
        unsafe fn enqueue(&self, _: &Collective, _: Handle) -> Result<()> {
            Ok(())
        }

        fn is_done(&self, _: &Mark) -> Result<bool> {
            let fault =
                Error::Driver { call: "a poll", code: 700, description: "illegal address".to_owned() };
            if self.has_fault.load(SeqCst) { Err(fault) } else { Ok(!self.is_stuck.load(SeqCst)) }
        }

        fn check(&self) -> Result<()> {
            let error = Error::Nccl { call: "a poll", code: 6, description: "remote error".to_owned() };
            if self.has_error.load(SeqCst) { Err(error) } else { Ok(()) }
        }

        fn close(&self) {
            self.closed.send(()).unwrap();
        }
    }

    fn rank(timeout: Duration, is_stuck: bool) -> (Stream, Communicator, Arc<Gpu>, Receiver<()>) {
        let (device, (closed, closing)) = (Device::simulated(Arch::Sm80), mpsc::channel());
        let gpu = Arc::new(Gpu {
            is_stuck: is_stuck.into(),
            has_error: false.into(),
            has_fault: false.into(),
            closed,
        });
        let link = Arc::new(Link::between_threads(1, timeout).remove(0));
        let member = Member::watched(&device, link, gpu.clone()).unwrap();
        (device.stream().unwrap(), Communicator(Arc::new(member)), gpu, closing)
    }

    #[track_caller]
    fn assert_aborted<T>(outcome: Result<T>, words: &str) {
        assert!(matches!(outcome, Err(Error::Aborted { cause }) if cause.contains(words)));
    }

    #[test]
    fn a_stuck_replay_times_out_and_spoils_only_what_came_of_it() {
        let (stream, communicator, _, closing) = rank(Duration::from_millis(100), true);
        let [mut x, mut derived, other] = [0; 3].map(|_| stream.zeros::<f32, 1>([4]).unwrap());
        let graph = stream.capture(|stream| communicator.all_reduce(stream, &mut x)).unwrap();
        graph.replay().unwrap();
        BiasActivation::new(&x).launch(&stream, &mut derived).unwrap();
        closing.recv_timeout(LONG).unwrap();

        assert_aborted(stream.synchronize(), "timed out");
        stream.synchronize().unwrap();
        for spoiled in [&x, &derived, &x] {
            assert_aborted(stream.download_with_bad_rows(spoiled), "timed out");
        }
        assert_aborted(graph.replay(), "timed out");
        assert_eq!(stream.download(&other).unwrap(), [0.0; 4]);
        stream.write(&mut x, &[1.0; 4]).unwrap();
        assert_eq!(stream.download(&x).unwrap(), [1.0; 4]);
    }

    #[test]
    fn an_error_in_flight_aborts_before_the_timeout() {
        let (stream, communicator, gpu, closing) = rank(Duration::MAX, true);
        let mut x = stream.zeros::<f32, 1>([4]).unwrap();
        communicator.all_reduce(&stream, &mut x).unwrap();
        gpu.has_error.store(true, SeqCst);
        closing.recv_timeout(LONG).unwrap();
        assert_aborted(stream.download(&x), "remote error");
    }

    #[test]
    fn so_does_a_fault_of_the_gpu() {
        let (stream, communicator, gpu, closing) = rank(Duration::MAX, true);
        let mut x = stream.zeros::<f32, 1>([4]).unwrap();
        communicator.all_reduce(&stream, &mut x).unwrap();
        gpu.has_fault.store(true, SeqCst);
        closing.recv_timeout(LONG).unwrap();
        assert_aborted(stream.download(&x), "illegal address");
    }

    #[test]
    fn what_was_done_outlasts_an_abort() {
        let (stream, communicator, _, closing) = rank(LONG, false);
        let mut x = stream.zeros::<f32, 1>([4]).unwrap();
        communicator.all_reduce(&stream, &mut x).unwrap();
        communicator.abort();
        closing.recv_timeout(LONG).unwrap();
        assert_eq!(stream.download(&x).unwrap(), [0.0; 4]);
    }

    #[test]
    fn a_drop_waits_for_a_stuck_collective_until_the_timeout() {
        let (stream, communicator, _, closing) = rank(Duration::from_millis(100), true);
        let mut x = stream.zeros::<f32, 1>([4]).unwrap();
        communicator.all_reduce(&stream, &mut x).unwrap();
        drop(communicator);
        closing.try_recv().unwrap();
        assert_aborted(stream.download(&x), "timed out");
    }
}
