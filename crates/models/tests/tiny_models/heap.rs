//! The most host memory that a thread holds at once.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// The simulator's device memory is on the heap too. Only it has a GPU's alignment, which tells it apart.
const DEVICE_ALIGNMENT: usize = 256;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local! {
    /// The bytes held now, and at most.
    static BYTES: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

fn count(layout: Layout, sign: isize) {
    if layout.align() < DEVICE_ALIGNMENT {
        let (held, most) = BYTES.get();
        let held = held.saturating_add(sign * layout.size() as isize);
        BYTES.set((held, most.max(held)));
    }
}

// SAFETY: it hands each call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout, 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout, 1);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        count(layout, -1);
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// The result of `work`, and the most bytes that it held.
pub fn peak<R>(work: impl FnOnce() -> R) -> (R, usize) {
    BYTES.set((0, 0));
    (work(), BYTES.get().1 as usize)
}
