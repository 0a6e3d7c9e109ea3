//! How a case is timed. Every constant and step of a burst has its twin in `yardstick/peers.py`.

use std::cell::RefCell;
use std::sync::RwLock;
use std::thread;
use std::time::Duration;

use ferrokern::{Graph, Plan, Stream};

use crate::inputs::Tensors;
use crate::sensors::Sensors;
use crate::sustained::{Load, Sustained};
use crate::workload::{Action, BufferSet, Failure, Workload};

const ROUNDS: usize = 5;
/// Lets every round start from the same clocks and power draw.
const PAUSE: Duration = Duration::from_millis(50);
/// Several times any L2 cache.
const ROTATION_BYTES: usize = 200 << 20;
const MAX_SETS: usize = 256;
const MIN_LAUNCHES: usize = 10;

/// Beside a launch this long, the tens of microseconds that a graph's first replay adds do not show.
const NEEDS_NO_WARM_UP: Duration = Duration::from_millis(50);

/// How many buffer sets to take in turn, so that L2 does not help, if each has `bytes`.
fn set_count(bytes: usize) -> usize {
    if bytes < 10 * ROTATION_BYTES { (ROTATION_BYTES / bytes.max(1) + 2).min(MAX_SETS) } else { 1 }
}

/// The set that each launch of the graph uses.
fn rotation(sets: usize) -> impl ExactSizeIterator<Item = usize> {
    (0..sets.max(MIN_LAUNCHES)).map(move |launch| launch % sets)
}

/// A case whose result has matched the reference. Nothing else can be timed.
pub struct Checked<'a> {
    stream: &'a Stream,
    workload: &'a Workload,
    tensors: Tensors<'a>,
    sets: Vec<BufferSet>,
    /// The inputs and outputs of one launch.
    pub bytes: usize,
}

impl<'a> Checked<'a> {
    /// Shares `gpu` while it makes the buffer sets and launches the op. The comparison needs only the CPU.
    pub fn new(stream: &'a Stream, workload: &'a Workload, gpu: &RwLock<()>) -> Result<Self, Failure> {
        let (shared, mut tensors) = (gpu.read(), Tensors::new(stream));
        let mut set = (workload.buffer_set)(&mut tensors)?;
        let verdict = set(stream, Action::Check)?;
        let mut case = Self { stream, workload, bytes: tensors.bytes(), tensors, sets: vec![set] };
        case.make_sets(set_count(case.bytes))?;
        drop(shared);
        verdict().map(|()| case)
    }

    fn make_sets(&mut self, sets: usize) -> Result<(), Failure> {
        while self.sets.len() < sets {
            self.sets.push((self.workload.buffer_set)(&mut self.tensors)?);
        }
        Ok(self.stream.synchronize()?)
    }

    /// The median time of a launch, in microseconds.
    pub fn time(&mut self) -> Result<f64, Failure> {
        let (graph, launches) = self.capture_rotation(set_count(self.bytes))?;
        let mut rounds = [Duration::ZERO; ROUNDS];
        for round in &mut rounds {
            *round = warm_replay_time(self.stream, &graph)?;
        }
        rounds.sort();
        Ok(microseconds(rounds[ROUNDS / 2]) / launches as f64)
    }

    /// The time of one naive launch, in microseconds. The graph keeps loading and allocating out of it.
    pub fn time_naive(&mut self) -> Result<f64, Failure> {
        let graph = self.stream.capture(|stream| self.sets[0](stream, Action::LaunchNaive)?())?;
        let cold = replay_time(self.stream, &graph)?;
        Ok(microseconds(if cold < NEEDS_NO_WARM_UP { warm_replay_time(self.stream, &graph)? } else { cold }))
    }

    /// The same rotation without a pause, for a case whose launch takes about `microseconds`.
    pub fn sustain(
        &mut self,
        microseconds: f64,
        duration: Duration,
        sensors: Option<&Sensors>,
    ) -> Result<Sustained, Failure> {
        let (graph, launches) = self.capture_rotation(set_count(self.bytes))?;
        let load = Load { stream: self.stream, replay: &|| graph.replay(), launches, microseconds };
        Ok(load.sustain(duration, sensors)?)
    }

    pub fn plan(&mut self) -> Result<Plan, Failure> {
        let plan = RefCell::default();
        self.sets[0](self.stream, Action::Plan(&plan))?()?;
        Ok(plan.into_inner())
    }

    /// A graph that runs the op over `sets` sets in rotation, and its number of launches.
    fn capture_rotation(&mut self, sets: usize) -> Result<(Graph, usize), Failure> {
        self.make_sets(sets)?;
        let launch_all = |stream: &Stream| {
            self.sets[0](stream, Action::Prepare).map(drop)?;
            rotation(sets).try_for_each(|set| self.sets[set](stream, Action::Launch).map(drop))
        };
        Ok((self.stream.capture(launch_all)?, rotation(sets).len()))
    }
}

fn warm_replay_time(stream: &Stream, graph: &Graph) -> ferrokern::Result<Duration> {
    thread::sleep(PAUSE);
    graph.replay()?;
    replay_time(stream, graph)
}

fn replay_time(stream: &Stream, graph: &Graph) -> ferrokern::Result<Duration> {
    let start = stream.record()?;
    graph.replay()?;
    stream.record()?.elapsed_since(&start)
}

fn microseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use ferrokern::{Arch, BiasActivation, Device};

    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn the_sets_outgrow_the_cache_within_their_limits() {
        let expected = [(1, 256), (MIB, 202), (100 * MIB, 4), (100 * MIB + 1, 3), (200 * MIB, 3)];
        let large = [(200 * MIB + 1, 2), (2000 * MIB - 1, 2), (2000 * MIB, 1)];
        for (bytes, sets) in expected.into_iter().chain(large) {
            assert_eq!(set_count(bytes), sets, "{bytes} bytes");
        }
    }

    #[test]
    fn a_graph_has_ten_launches_or_one_for_each_set() {
        assert!(rotation(1).eq([0; 10]));
        assert!(rotation(3).eq([0, 1, 2, 0, 1, 2, 0, 1, 2, 0]));
        assert!(rotation(202).eq(0..202));
    }

    #[test]
    fn the_constants_are_those_of_the_peers() {
        let peers = include_str!("../../../yardstick/peers.py");
        for constant in [
            format!("ROUNDS = {ROUNDS}"),
            format!("PAUSE_S = {}", PAUSE.as_secs_f64()),
            format!("ROTATION_BYTES = {} << 20", ROTATION_BYTES / MIB),
            format!("MAX_SETS = {MAX_SETS}"),
            format!("MIN_LAUNCHES = {MIN_LAUNCHES}"),
        ] {
            assert!(peers.lines().any(|line| line == constant), "peers.py lacks `{constant}`");
        }
    }

    #[test]
    fn a_replay_launches_on_each_set_in_turn() {
        let stream = Device::simulated(Arch::Sm80).stream().unwrap();
        // Each set's output counts its launches.
        let counters = Rc::new(RefCell::new(Vec::new()));
        let (shared, one) = (counters.clone(), Rc::new(stream.upload(&[1f32], [1]).unwrap()));
        let buffer_set = move |tensors: &mut Tensors| -> ferrokern::Result<BufferSet> {
            let (counters, one, index) = (shared.clone(), one.clone(), shared.borrow().len());
            counters.borrow_mut().push(tensors.output([1])?);
            Ok(Box::new(move |stream, action| {
                action.apply(
                    stream,
                    BiasActivation::in_place().bias(&*one),
                    &mut counters.borrow_mut()[index],
                )
            }))
        };
        let workload = Workload { operations: None, buffer_set: Box::new(buffer_set) };
        let mut checked = Checked::new(&stream, &workload, &RwLock::new(())).unwrap();
        stream.write(&mut counters.borrow_mut()[0], &[0.0]).unwrap();

        let (graph, launches) = checked.capture_rotation(3).unwrap();
        graph.replay().unwrap();
        let counts: Vec<f32> =
            counters.borrow().iter().take(4).map(|count| stream.download(count).unwrap()[0]).collect();
        assert_eq!((launches, counts), (10, vec![4.0, 3.0, 3.0, 0.0]));
    }
}
