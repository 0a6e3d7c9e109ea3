//! Which checking launches the contents of memory were computed from.
//!
//! Tickets are kept as runs, since a chain of ops depends on consecutive ones. A run is forgotten once it is done and
//! has nothing to report, so a program without faults tracks only its work in flight.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::log::FaultLog;
use super::report::Report;
use crate::device::extent::Extent;
use crate::device::lock::lock;

/// The runs that fit without allocating. A decode step's tensors have one or two.
const USUAL_RUNS: usize = 8;

/// How a step's results depend on a view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// They depend on it, and whatever the step writes to it depends on no other operand.
    Input,
    /// The step replaces all of it.
    Output,
    /// The step reads and writes it, or writes only a part.
    Updated,
}

/// A view that a step uses.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub taint: &'a Taint,
    pub extent: &'a Extent,
    pub role: Role,
}

/// The tickets of one stream from `first` to `last`, and the addresses that depend on them.
#[derive(Clone)]
struct Run {
    log: Arc<FaultLog>,
    first: u64,
    last: u64,
    bytes: Range<u64>,
}

/// Adds `run`, joined with those that it touches.
fn insert(runs: &mut Vec<Run>, mut run: Run) {
    runs.retain(|other| {
        let touches = Arc::ptr_eq(&other.log, &run.log)
            && other.bytes == run.bytes
            && other.first <= run.last + 1
            && run.first <= other.last + 1;
        if touches {
            (run.first, run.last) = (run.first.min(other.first), run.last.max(other.last));
        }
        !touches
    });
    runs.push(run);
}

/// The tickets that the parts of some memory depend on.
pub struct Taint {
    runs: Mutex<Vec<Run>>,
    /// Lets most launches pass without the lock. The order of steps that conflict also orders this.
    is_empty: AtomicBool,
}

impl Default for Taint {
    fn default() -> Self {
        Self { runs: Mutex::new(Vec::with_capacity(USUAL_RUNS)), is_empty: true.into() }
    }
}

impl Taint {
    pub fn is_empty(&self) -> bool {
        self.is_empty.load(Ordering::Acquire)
    }

    fn update(&self, change: impl FnOnce(&mut Vec<Run>)) {
        let mut runs = lock(&self.runs);
        runs.retain(|run| run.log.may_report(run.first..=run.last));
        change(&mut runs);
        self.is_empty.store(runs.is_empty(), Ordering::Release);
    }
}

/// Takes `bytes` out of every run.
fn erase(runs: &mut Vec<Run>, bytes: &Range<u64>) {
    for index in 0..runs.len() {
        let Range { start, end } = runs[index].bytes;
        let (before, after) = (start..end.min(bytes.start), start.max(bytes.end)..end);
        if !before.is_empty() && !after.is_empty() {
            runs.push(Run { bytes: after.clone(), ..runs[index].clone() });
        }
        runs[index].bytes = if before.is_empty() { after } else { before };
    }
    runs.retain(|run| !run.bytes.is_empty());
}

/// The tickets that a result depends on.
#[derive(Default)]
pub struct Sources(Vec<Run>);

impl Sources {
    pub fn with_room() -> Self {
        Self(Vec::with_capacity(USUAL_RUNS))
    }

    /// Adds the tickets of all that lies between the first and the last element of `extent`.
    pub fn add(&mut self, taint: &Taint, extent: &Extent) {
        if taint.is_empty() {
            return;
        }
        let bytes = extent.bytes();
        taint.update(|runs| {
            let overlaps = |run: &&Run| run.bytes.start.max(bytes.start) < run.bytes.end.min(bytes.end);
            for run in runs.iter().filter(overlaps) {
                insert(&mut self.0, Run { bytes: 0..0, ..run.clone() });
            }
        });
    }

    /// Gives a step's outputs the tickets of its inputs, and its `own`. This starts and ends empty.
    pub fn propagate<'a>(
        &mut self,
        accesses: impl Iterator<Item = Access<'a>> + Clone,
        own: Option<(&Arc<FaultLog>, u64)>,
    ) {
        for access in accesses.clone().filter(|access| access.role != Role::Output) {
            self.add(access.taint, access.extent);
        }
        if let Some((log, ticket)) = own {
            insert(&mut self.0, Run { log: log.clone(), first: ticket, last: ticket, bytes: 0..0 });
        }
        for Access { taint, extent, role } in accesses.filter(|access| access.role != Role::Input) {
            let bytes = extent.bytes();
            if bytes.is_empty() || self.0.is_empty() && taint.is_empty() {
                continue;
            }
            taint.update(|runs| {
                // The gaps of a strided output keep what they held.
                if role == Role::Output && extent.distinct_bytes() == bytes.end - bytes.start {
                    erase(runs, &bytes);
                }
                self.0.iter().for_each(|run| insert(runs, Run { bytes: bytes.clone(), ..run.clone() }));
            });
        }
        self.0.clear();
    }

    /// Takes what these launches have reported. They must be done.
    pub fn take_report(mut self) -> Report {
        let mut report = Report::default();
        self.0.sort_by_key(|run| run.first);
        self.0.iter().for_each(|run| run.log.take(run.first..=run.last, &mut report));
        report
    }
}
