//! Global memory: host memory, reachable only inside the views passed to the launch.

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use super::fault::{Cause, Checked, require, require_aligned};
use super::machine::{self, Machine};

/// The bytes of one strided view.
#[derive(Clone, Debug)]
pub struct Region {
    address: u64,
    /// From the first byte to just past the last.
    span: u64,
    /// Bytes in each unbroken run.
    run: u64,
    /// The size and stride of each axis that steps from run to run, widest stride first.
    axes: Vec<(u64, u64)>,
    writable: bool,
}

impl Region {
    /// The view at `address` whose `axes` are pairs of a size and a stride in elements.
    pub fn new(address: u64, element_bytes: usize, axes: &[(usize, usize)], writable: bool) -> Self {
        let element = element_bytes as u64;
        if axes.iter().any(|&(size, _)| size == 0) {
            return Self { address, span: 0, run: 0, axes: Vec::new(), writable };
        }
        let moving = axes.iter().filter(|&&(size, stride)| size > 1 && stride > 0);
        let mut axes: Vec<_> = moving.map(|&(size, stride)| (size as u64, stride as u64 * element)).collect();
        axes.sort_by_key(|&(_, stride)| std::cmp::Reverse(stride));
        let mut run = element;
        while let Some((size, stride)) = axes.pop_if(|(_, stride)| *stride <= run) {
            run += (size - 1) * stride;
        }
        let span = run + axes.iter().map(|(size, stride)| (size - 1) * stride).sum::<u64>();
        Self { address, span, run, axes, writable }
    }

    fn contains(&self, address: u64, bytes: u64) -> bool {
        let offset = address.wrapping_sub(self.address);
        offset < self.span && {
            let in_run =
                self.axes.iter().fold(offset, |rest, (size, step)| rest - (rest / step).min(size - 1) * step);
            in_run + bytes <= self.run
        }
    }
}

impl Machine {
    /// The host's pointer to `bytes` at `address`, if the running thread may access them.
    pub(super) fn global(&self, address: u64, bytes: usize, write: bool) -> Checked<*mut u8> {
        let thread = &self.threads[self.current];
        let has_inputs = !self.dependent || thread.has_inputs || thread.may_load_early && !write;
        require(has_inputs, "touches global memory before `await_inputs`")?;
        if self.regions.iter().any(|view| (view.writable || !write) && view.contains(address, bytes as u64)) {
            Ok(ptr::with_exposed_provenance_mut(address as usize))
        } else {
            Err(Cause::OutsideViews { access: if write { "write" } else { "read" }, address, bytes })
        }
    }

    pub(super) fn read_global(&self, address: u64, target: &mut [u8]) -> Checked {
        let source = self.global(address, target.len(), false)?;
        // SAFETY: the bytes lie in a region, which the launch's caller vouches for.
        unsafe { ptr::copy_nonoverlapping(source, target.as_mut_ptr(), target.len()) };
        Ok(())
    }

    pub(super) fn write_global(&self, address: u64, source: &[u8]) -> Checked {
        let target = self.global(address, source.len(), true)?;
        // SAFETY: the bytes lie in a writable region, which the launch's caller vouches for.
        unsafe { ptr::copy_nonoverlapping(source.as_ptr(), target, source.len()) };
        Ok(())
    }
}

#[inline(never)]
fn checked(address: u64, bytes: usize, write: bool) -> *mut u8 {
    machine::with(|machine| {
        require_aligned(address, bytes)?;
        machine.global(address, bytes, write)
    })
}

pub(crate) fn load<T: Copy>(address: u64) -> T {
    // SAFETY: the bytes lie in a region, and kernels load only types that any bits are valid for.
    unsafe { checked(address, size_of::<T>(), false).cast::<T>().read() }
}

/// PTX does not say that a bulk prefetch may leave valid memory, so it is checked as a load is.
pub(crate) fn prefetch_bulk(address: u64, bytes: u32) {
    machine::with(|machine| {
        require_aligned(address | u64::from(bytes), 16)?;
        machine.global(address, bytes as usize, false).map(drop)
    });
}

pub(crate) fn store<T: Copy>(address: u64, value: T) {
    // SAFETY: the bytes lie in a writable region.
    unsafe { checked(address, size_of::<T>(), true).cast::<T>().write(value) }
}

pub(crate) fn store_atomically(address: u64, value: u64) {
    // SAFETY: the bytes lie in a writable region, and are aligned.
    unsafe { AtomicU64::from_ptr(checked(address, size_of::<u64>(), true).cast()) }
        .store(value, Ordering::Relaxed)
}
