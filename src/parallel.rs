//! Spreads rows of work over the CPU's cores.

use std::sync::{LazyLock, Mutex};
use std::thread;

use crate::Result;

/// Some milliseconds of work, beside which starting a thread does not show.
const OPERATIONS_PER_THREAD: usize = 1 << 20;

/// Rows that are computed together, so that a product reads its second operand once for them all.
const GROUP_ROWS: usize = 8;

/// Asking reads files, so it is done once.
static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));

fn cores_for(items: usize, operations: usize) -> usize {
    (*CORES).min(items).min(operations / OPERATIONS_PER_THREAD).max(1)
}

/// Calls `work` on each of `items`, which take `operations` in all. Each core has a state that its calls share.
pub fn try_for_each<I: Send, S: Default>(
    items: Vec<I>,
    operations: usize,
    work: impl Fn(&mut S, I) -> Result<()> + Sync,
) -> Result<()> {
    let (cores, items) = (cores_for(items.len(), operations), Mutex::new(items.into_iter()));
    let share = || {
        let mut state = S::default();
        std::iter::from_fn(|| items.lock().ok()?.next()).try_for_each(|item| work(&mut state, item))
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (1..cores).map(|_| scope.spawn(share)).collect();
        let own = share();
        workers
            .into_iter()
            .map(|worker| worker.join().expect("the work does not panic"))
            .fold(own, Result::and)
    })
}

/// Calls `work` on small groups of `rows`, which take `operations` in all, and returns the results in order.
pub fn map_groups<U: Send>(
    rows: &[usize],
    operations: usize,
    work: impl Fn(&[usize]) -> Vec<U> + Sync,
) -> Vec<U> {
    let cores = cores_for(rows.len(), operations);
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
