//! Fairness among threads that queue conflicting work on different streams: the longest wait goes first.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

/// A few launches long.
const PAUSE: Duration = Duration::from_micros(20);

/// The highest rank among the threads that wait for an allocation, or zero.
#[derive(Default)]
pub(super) struct Line(AtomicU64);

/// A thread's place in the lines of all that it needs. It has none until it has had to wait.
pub(super) struct Turn<'a, L: Iterator<Item = &'a Line> + Clone> {
    lines: L,
    rank: u64,
}

impl<'a, L: Iterator<Item = &'a Line> + Clone> Turn<'a, L> {
    pub fn new(lines: L) -> Self {
        Self { lines, rank: 0 }
    }

    pub fn is_first_in(&self, line: &Line) -> bool {
        line.0.load(Relaxed) <= self.rank
    }

    /// Holds back those that came later, and pauses.
    pub fn wait(&mut self) {
        static NEXT_RANK: AtomicU64 = AtomicU64::new(u64::MAX);
        if self.rank == 0 {
            self.rank = NEXT_RANK.fetch_sub(1, Relaxed);
        }
        self.lines.clone().for_each(|line| _ = line.0.fetch_max(self.rank, Relaxed));
        thread::sleep(PAUSE);
    }
}

impl<'a, L: Iterator<Item = &'a Line> + Clone> Drop for Turn<'a, L> {
    fn drop(&mut self) {
        if self.rank > 0 {
            // Any other thread that waits puts its rank back after its pause.
            self.lines.clone().for_each(|line| _ = line.0.compare_exchange(self.rank, 0, Relaxed, Relaxed));
        }
    }
}
