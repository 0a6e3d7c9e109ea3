//! Device memory, and the parts of it that a launch is given.

use std::sync::Arc;

use super::timeline::{History, Timeline};
use super::{Device, Terms};
use crate::Result;
use crate::tensor::MAX_RANK;

/// A block of device memory. Our own is freed after the last work queued on it, on any stream.
pub struct Allocation {
    home: Arc<Timeline>,
    address: u64,
    /// How much there is to free. Borrowed memory has none.
    owned_bytes: Option<usize>,
    pub(super) history: History,
}

impl Allocation {
    /// The contents are left as they were.
    pub(super) fn new(home: &Arc<Timeline>, bytes: usize) -> Result<Arc<Self>> {
        // In whole packets: compute-sanitizer takes a `cp.async` of part of one for a read of it all.
        let bytes = bytes.max(1).checked_next_multiple_of(16).unwrap_or(bytes);
        let history = History::default();
        // SAFETY: the queue is the timeline's own.
        let address =
            home.submit([(&history, true)], |backend, queue| unsafe { backend.allocate(queue, bytes) })?;
        Ok(Arc::new(Self { home: home.clone(), address, owned_bytes: Some(bytes), history }))
    }

    /// Another library's memory, which is ready for what is queued next on `home`.
    pub(super) fn borrowed(home: &Arc<Timeline>, address: u64, terms: Terms) -> Result<Arc<Self>> {
        let history = History::new(terms == Terms::Confined);
        if terms == Terms::Vouched {
            // As if it were written now, so that other streams wait for what its owner has queued.
            home.submit([(&history, true)], |_, _| Ok(()))?;
        }
        Ok(Arc::new(Self { home: home.clone(), address, owned_bytes: None, history }))
    }

    pub(super) fn is_at_home_on(&self, timeline: &Arc<Timeline>) -> bool {
        Arc::ptr_eq(&self.home, timeline)
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn device(&self) -> &Device {
        &self.home.device
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.history.is_confined {
            return;
        }
        // If the other streams cannot be waited for, leaking is the safe way out. For borrowed memory the wait
        // is all there is to do.
        let _ = self.home.submit([(&self.history, true)], |backend, queue| {
            if let Some(bytes) = self.owned_bytes {
                // SAFETY: nothing refers to the memory any more, and this step follows all that used it.
                unsafe { backend.free(queue, self.address, bytes) };
            }
            Ok(())
        });
    }
}

/// The elements of a view, without its type.
#[derive(Clone, Copy, Default)]
#[cfg_attr(not(feature = "sim"), allow(dead_code, reason = "only the simulator checks accesses"))]
pub struct Extent {
    pub address: u64,
    pub element_bytes: usize,
    /// Each axis's size, and its stride in elements.
    pub axes: [(usize, usize); MAX_RANK],
    pub writable: bool,
}

/// A view that a launch may touch.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub name: &'static str,
    pub allocation: &'a Arc<Allocation>,
    pub extent: Extent,
}

/// The views of one call, kept off the heap.
pub type Operands<'a> = arrayvec::ArrayVec<Operand<'a>, MAX_OPERANDS>;

pub(super) const MAX_OPERANDS: usize = 12;
