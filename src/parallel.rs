//! Spreads rows of work over the CPU's cores.

use std::sync::LazyLock;
use std::thread;

/// Some milliseconds of work, beside which starting a thread does not show.
const OPERATIONS_PER_THREAD: usize = 1 << 20;

/// Rows that are computed together, so that a product reads its second operand once for them all.
const GROUP_ROWS: usize = 8;

/// Asking reads files, so it is done once.
static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));

/// Calls `work` on small groups of `rows`, which take `operations` in all, and returns the results in order.
pub fn map_groups<U: Send>(
    rows: &[usize],
    operations: usize,
    work: impl Fn(&[usize]) -> Vec<U> + Sync,
) -> Vec<U> {
    let cores = (*CORES).min(rows.len()).min(operations / OPERATIONS_PER_THREAD).max(1);
    let groups = rows.chunks((rows.len() / cores).clamp(1, GROUP_ROWS));
    // Groups go to the cores round-robin, since neighbouring rows cost about the same and distant ones may not.
    let share =
        |core: usize| -> Vec<Vec<U>> { groups.clone().skip(core).step_by(cores).map(&work).collect() };
    thread::scope(|scope| {
        let workers: Vec<_> = (1..cores).map(|core| scope.spawn(move || share(core))).collect();
        let others = workers.into_iter().map(|worker| worker.join().expect("the work does not panic"));
        let mut shares: Vec<_> = [share(0)].into_iter().chain(others).map(Vec::into_iter).collect();
        (0..groups.len()).filter_map(|index| shares[index % cores].next()).flatten().collect()
    })
}
