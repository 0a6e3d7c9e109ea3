//! The hook with which tests and tuning override the cost model.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};

use super::candidates;
use super::shape::Shape;
use super::tiles::Tiling;

type Chooser = Box<dyn FnMut(&Shape, Vec<Tiling>) -> Tiling>;

thread_local! {
    static CHOOSER: RefCell<Option<Chooser>> = const { RefCell::new(None) };
}

/// Has `chooser` pick among the candidates for each product that this thread launches or plans in `work`.
pub fn with_chooser<U>(
    chooser: impl FnMut(&Shape, Vec<Tiling>) -> Tiling + 'static,
    work: impl FnOnce() -> U,
) -> U {
    let outer = CHOOSER.replace(Some(Box::new(chooser)));
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    CHOOSER.set(outer);
    outcome.unwrap_or_else(|cause| panic::resume_unwind(cause))
}

/// The pick of this thread's chooser, if it has one.
pub fn chosen(shape: &Shape) -> Option<Tiling> {
    let tiling = CHOOSER.with_borrow_mut(|chooser| {
        let (choose, mut all) = (chooser.as_mut()?, Vec::new());
        candidates::for_each(shape, &mut |tiling| all.push(tiling));
        Some(choose(shape, all))
    })?;
    assert!(tiling.fits(shape), "{tiling:?} does not fit {shape:?}");
    Some(tiling)
}
