//! Device memory, and the parts of it that a launch is given.

use std::sync::Arc;
use std::{mem, ptr};

use super::extent::Extent;
use super::faults::{Access, Role, Taint};
use super::timeline::{History, Timeline};
use super::{Device, deferred};
use crate::Result;

/// Where borrowed memory may be used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Terms {
    /// On the stream that its owner's free will follow, and in no graph.
    Confined,
    /// Anywhere: a caller of `unsafe` code keeps it alive.
    Vouched,
}

/// A block of device memory. Our own is freed after the last work queued on it, on any stream.
pub struct Allocation {
    home: Arc<Timeline>,
    address: u64,
    /// How much there is to free. Borrowed memory has none.
    owned_bytes: Option<usize>,
    /// Whether it is the host's page-locked memory.
    is_mapped: bool,
    pub(super) history: History,
    pub(super) taint: Arc<Taint>,
}

impl Allocation {
    /// The contents are left as they were.
    pub(super) fn new(home: &Arc<Timeline>, bytes: usize) -> Result<Arc<Self>> {
        // In whole 16-byte vectors: compute-sanitizer takes a `cp.async` of part of one for a read of it all.
        let bytes = bytes.max(1).checked_next_multiple_of(16).unwrap_or(bytes);
        let history = History::default();
        deferred::retry(home.queue);
        // SAFETY: the queue is the timeline's own.
        let address =
            home.submit([(&history, true)], |backend, queue| unsafe { backend.allocate(queue, bytes) })?;
        Ok(Arc::new(Self {
            home: home.clone(),
            address,
            owned_bytes: Some(bytes),
            is_mapped: false,
            history,
            taint: Arc::default(),
        }))
    }

    /// Zeros in the host's memory. With unified addressing, kernels reach those at the host's own address.
    pub(super) fn mapped(home: &Arc<Timeline>, bytes: usize) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            home: home.clone(),
            address: home.device.pinned_zeros(bytes.max(1))? as u64,
            owned_bytes: Some(bytes.max(1)),
            is_mapped: true,
            history: History::default(),
            taint: Arc::default(),
        }))
    }

    /// Another library's memory, which is ready for what is queued next on `home`.
    pub(super) fn borrowed(home: &Arc<Timeline>, address: u64, terms: Terms) -> Result<Arc<Self>> {
        let history = History::new(terms == Terms::Confined);
        if terms == Terms::Vouched {
            // As if it were written now, so that other streams wait for what its owner has queued.
            home.submit([(&history, true)], |_, _| Ok(()))?;
        }
        Ok(Arc::new(Self {
            home: home.clone(),
            address,
            owned_bytes: None,
            is_mapped: false,
            history,
            taint: home.device.0.borrowed.clone(),
        }))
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
        let (home, history) = (self.home.clone(), mem::take(&mut self.history));
        let (address, owned_bytes, is_mapped) = (self.address, self.owned_bytes, self.is_mapped);
        deferred::release(self.home.queue, move || {
            // For borrowed memory, the wait for the other streams is all there is to do.
            let Some(bytes) = owned_bytes else { return home.submit([(&history, true)], |_, _| Ok(())) };
            home.require_uncaptured()?;
            let mut is_freed = false;
            let outcome = home.submit([(&history, true)], |backend, queue| {
                // SAFETY: nothing refers to the memory any more, and this step follows all that used it.
                unsafe {
                    if is_mapped {
                        backend.synchronize(queue)?;
                        backend.free_pinned(ptr::with_exposed_provenance_mut(address as usize), bytes);
                    } else {
                        backend.free(queue, address, bytes);
                    }
                }
                is_freed = true;
                Ok(())
            });
            // A capture that began meanwhile must not cause a second free.
            if is_freed { Ok(()) } else { outcome }
        });
    }
}

/// A view that a launch may touch.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub name: &'static str,
    pub allocation: &'a Arc<Allocation>,
    pub extent: Extent,
    pub role: Role,
    /// The most of it that the call touches, which for a table or a cache may be far from all.
    pub most_bytes: u64,
}

impl Operand<'_> {
    /// The same view, of which the call touches at most `elements`.
    pub fn touching(self, elements: usize) -> Self {
        Self { most_bytes: (elements as u64).saturating_mul(self.extent.element_bytes as u64), ..self }
    }

    /// The same view, which the call also writes.
    pub fn written(self, role: Role) -> Self {
        Self { extent: Extent { writable: true, ..self.extent }, role, ..self }
    }

    pub(super) fn access(&self) -> Access<'_> {
        Access { taint: &self.allocation.taint, extent: &self.extent, role: self.role }
    }
}

/// The views of one call, kept off the heap.
pub type Operands<'a> = arrayvec::ArrayVec<Operand<'a>, MAX_OPERANDS>;

pub(super) const MAX_OPERANDS: usize = 16;
