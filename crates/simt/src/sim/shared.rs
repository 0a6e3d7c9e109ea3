//! Shared memory, with a record of who may still be reading or writing each vector of it.

use std::ops::Range;

use super::fault::{Cause, Checked, require, require_aligned};
use super::machine::{self, Machine, Thread};

/// All bits set: NaN in every floating-point type.
pub(super) const POISON: u8 = 0xff;

/// An ordinary read or write. Only a later proxy fence orders it with TMA and `wgmma`.
#[derive(Clone, Copy)]
pub(super) struct Access {
    thread: u32,
    fences_before: u32,
}

impl Access {
    fn is_fenced_by(self, thread: &Thread) -> bool {
        thread.last_fence > self.fences_before
    }
}

#[derive(Clone, Copy, Default)]
struct History {
    products_reading: u32,
    writer: Option<Access>,
    /// Only the last one is kept.
    reader: Option<Access>,
}

pub(super) struct SharedMemory {
    bytes: Vec<u8>,
    vectors: Vec<History>,
}

impl SharedMemory {
    pub fn new(size: usize) -> Self {
        Self { bytes: vec![POISON; size], vectors: vec![History::default(); size.div_ceil(16)] }
    }

    fn range(&self, address: u32, bytes: usize) -> Checked<Range<usize>> {
        let (start, size) = (address as usize, self.bytes.len());
        if start + bytes > size {
            return Err(Cause::OutsideShared { address, bytes, size });
        }
        require_aligned(address.into(), bytes)?;
        Ok(start..start + bytes)
    }

    /// An access is a power of two of bytes, up to a vector.
    pub fn read(&self, address: u32, bytes: usize) -> Checked<&[u8]> {
        Ok(&self.bytes[self.range(address, bytes)?])
    }

    /// Without a `writer`, the write comes from a bulk copy.
    pub fn write(&mut self, address: u32, bytes: usize, writer: Option<Access>) -> Checked<&mut [u8]> {
        let range = self.range(address, bytes)?;
        let history = &mut self.vectors[range.start / 16];
        require(history.products_reading == 0, "writes an operand of a wgmma that has not been waited for")?;
        history.writer = writer;
        Ok(&mut self.bytes[range])
    }

    /// A vector, as a bulk store or a `wgmma` reads it.
    pub fn read_async_proxy(&self, address: u32, threads: &[Thread]) -> Checked<&[u8]> {
        let range = self.range(address, 16)?;
        let is_fenced = |writer: Access| writer.is_fenced_by(&threads[writer.thread as usize]);
        require(
            self.vectors[range.start / 16].writer.is_none_or(is_fenced),
            "a bulk store or wgmma reads a write with no proxy fence after it",
        )?;
        Ok(&self.bytes[range])
    }

    /// Requires that the vector's last reader, or else the `loader` of a bulk copy, has fenced since that read.
    pub fn require_fenced_reads(&mut self, address: u32, loader: &Thread, threads: &[Thread]) -> Checked {
        let vector = self.range(address, 16)?.start / 16;
        let fenced =
            |read: Access| read.is_fenced_by(loader) || read.is_fenced_by(&threads[read.thread as usize]);
        require(
            self.vectors[vector].reader.take().is_none_or(fenced),
            "a bulk load overwrites an ordinary read with no proxy fence between them",
        )
    }

    /// Counts a `wgmma` as starting (1) or ceasing (-1) to read the vector.
    pub fn count_product(&mut self, address: u32, change: i32) {
        let readers = &mut self.vectors[address as usize / 16].products_reading;
        *readers = readers.wrapping_add_signed(change);
    }
}

/// Where the 128-byte swizzle puts the byte at `address`.
pub(super) fn swizzle(address: u32) -> u32 {
    address ^ (address >> 7 & 7) << 4
}

impl Machine {
    /// Bytes of this block's shared memory, for `thread` to write.
    pub(super) fn write_shared(&mut self, thread: usize, address: u32, bytes: usize) -> Checked<&mut [u8]> {
        let writer = Access { thread: thread as u32, fences_before: self.fences };
        self.block().shared.write(address, bytes, Some(writer))
    }

    /// Bytes of this block's shared memory, for the running thread to read.
    pub(super) fn read_shared(&mut self, address: u32, bytes: usize) -> Checked<&[u8]> {
        let reader = Access { thread: self.current as u32, fences_before: self.fences };
        let shared = &mut self.block().shared;
        let range = shared.range(address, bytes)?;
        shared.vectors[range.start / 16].reader = Some(reader);
        Ok(&shared.bytes[range])
    }
}

#[inline(never)]
fn readable(address: u32, bytes: usize) -> *const u8 {
    machine::with(|machine| Ok(machine.read_shared(address, bytes)?.as_ptr()))
}

#[inline(never)]
fn writable(address: u32, bytes: usize) -> *mut u8 {
    machine::with(|machine| Ok(machine.write_shared(machine.current, address, bytes)?.as_mut_ptr()))
}

pub(crate) fn load<T: Copy>(address: u32) -> T {
    // SAFETY: the bytes were just checked, and kernels load only types that any bits are valid for.
    unsafe { readable(address, size_of::<T>()).cast::<T>().read_unaligned() }
}

pub(crate) fn store<T: Copy>(address: u32, value: T) {
    // SAFETY: the bytes were just checked.
    unsafe { writable(address, size_of::<T>()).cast::<T>().write_unaligned(value) }
}
