//! Page-locked host memory, and copies that do not block.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex};
use std::{fmt, ptr, slice};

use super::backend::{Backend, Handle};
use super::timeline::{History, Mark, Timeline, lock};
use super::{Device, Stream};
use crate::error::Argument;
use crate::tensor::Layout;
use crate::{Element, Result, View, ViewMut};

/// Page-locked host memory, from [`Device::pinned`]. Copies to and from it do not block the caller, and run
/// beside the kernels of other streams.
///
/// It keeps track of its copies, so reading it, writing it or dropping it first waits for those in the way,
/// and for no later work. A bad index in the work before a copy is reported by [`Stream::synchronize`].
///
/// ```
/// # let device = ferrokern::Device::simulated(ferrokern::Arch::Sm80);
/// let (stream, mut host) = (device.stream()?, device.pinned::<f32>(2)?);
/// let mut tensor = stream.zeros([2])?;
/// host.as_mut_slice()?.copy_from_slice(&[1.0, 2.0]);
/// stream.write_async(&mut tensor, &host)?;
///
/// let mut back = device.pinned(2)?;
/// stream.download_async(&tensor, &mut back)?;
/// assert_eq!(back.as_slice()?, [1.0, 2.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
pub struct Pinned<T> {
    device: Device,
    address: usize,
    len: usize,
    history: History,
    /// The end of the last copy into it, which comes after every earlier copy.
    filled: Option<Mark>,
    /// The end of each stream's last copy out of it.
    read: Mutex<Vec<Mark>>,
    /// The streams of copies that failed part of the way, whose ends no mark covers.
    unmarked: Mutex<Vec<Arc<Timeline>>>,
    element: PhantomData<T>,
}

impl Device {
    /// `len` zeros in page-locked host memory. Making and dropping it is slow, so keep it.
    pub fn pinned<T: Element>(&self, len: usize) -> Result<Pinned<T>> {
        Layout::packed::<T>(Argument("Device::pinned", "len"), [len])?;
        let memory = self.backend.allocate_pinned(Pinned::<T>::bytes(len))?;
        // SAFETY: just allocated.
        unsafe { memory.write_bytes(0, Pinned::<T>::bytes(len)) };
        Ok(Pinned {
            device: self.clone(),
            address: memory.expose_provenance(),
            len,
            history: History::default(),
            filled: None,
            read: Mutex::default(),
            unmarked: Mutex::default(),
            element: PhantomData,
        })
    }
}

impl<T> Pinned<T> {
    fn bytes(len: usize) -> usize {
        len.max(1) * size_of::<T>()
    }

    fn at(&self, index: usize) -> *mut T {
        ptr::with_exposed_provenance_mut::<T>(self.address).wrapping_add(index)
    }

    fn await_unmarked_copies(&self) -> Result<()> {
        let mut unmarked = lock(&self.unmarked);
        unmarked.iter().try_for_each(|timeline| timeline.synchronize())?;
        unmarked.clear();
        Ok(())
    }

    fn await_all_copies(&mut self) -> Result<()> {
        self.await_unmarked_copies()?;
        let mut read = lock(&self.read);
        self.filled.iter().chain(&*read).try_for_each(Mark::synchronize)?;
        read.clear();
        self.filled = None;
        Ok(())
    }
}

impl<T: Element> Pinned<T> {
    /// How many elements it holds. This waits for no copy.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The elements, once the copies into them are done.
    pub fn as_slice(&self) -> Result<&[T]> {
        self.await_unmarked_copies()?;
        self.filled.iter().try_for_each(Mark::synchronize)?;
        // SAFETY: they are initialised, and another copy into them would need `&mut self`.
        Ok(unsafe { slice::from_raw_parts(self.at(0), self.len) })
    }

    /// The elements, once all copies are done.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.await_all_copies()?;
        // SAFETY: they are initialised, and any other copy would need to borrow `self`.
        Ok(unsafe { slice::from_raw_parts_mut(self.at(0), self.len) })
    }
}

impl Stream {
    /// Queues a copy of `source` into `target`, which has as many elements. Each unbroken run of a strided
    /// view is a copy of its own.
    pub fn write_async<'a, T: Element, const R: usize>(
        &self,
        target: impl Into<ViewMut<'a, T, R>>,
        source: &Pinned<T>,
    ) -> Result<()> {
        let target = target.into();
        let names = ["Stream::write_async", "target", "source"];
        let end = self.copy_runs(names, target.as_view(), source, true, |backend, queue, device, host| {
            // SAFETY: both runs stay allocated, and the host's is not written, until `end` has passed.
            unsafe { backend.write(queue, device, host) }
        })?;
        let mut read = lock(&source.read);
        // Two threads may get here in the other order than that of their copies.
        read.retain(|mark| !end.follows(mark));
        read.push(end);
        Ok(())
    }

    /// Queues a copy of `source` into `target`, like [`write_async`](Self::write_async).
    pub fn download_async<'a, T: Element, const R: usize>(
        &self,
        source: impl Into<View<'a, T, R>>,
        target: &mut Pinned<T>,
    ) -> Result<()> {
        let names = ["Stream::download_async", "source", "target"];
        let end = self.copy_runs(names, source.into(), target, false, |backend, queue, device, host| {
            // SAFETY: both runs stay allocated, and the host's is not used, until `end` has passed.
            unsafe { backend.read(queue, device, host) }
        })?;
        target.filled = Some(end);
        Ok(())
    }

    /// Has `copy` queue each run of `view` with its bytes of `host`, and returns the end of the last.
    fn copy_runs<T: Element, const R: usize>(
        &self,
        [call, view_name, host_name]: [&'static str; 3],
        view: View<T, R>,
        host: &Pinned<T>,
        to_device: bool,
        copy: impl Fn(&dyn Backend, Handle, u64, *mut [u8]) -> Result<()>,
    ) -> Result<Mark> {
        self.require_usable(Argument(call, view_name), view.allocation)?;
        self.device().require_owns(Argument(call, host_name), &host.device)?;
        Argument(call, host_name).require_shape(&[host.len], &[view.len()], (view_name, &view.shape()))?;
        self.require_not_capturing(call)?;
        // A plain refusal leaves the host's buffer usable.
        self.timeline().require_open()?;
        let (timeline, (run, starts)) = (self.timeline(), view.layout.runs());
        let accesses = [(&view.allocation.history, to_device), (&host.history, !to_device)];
        let copied = timeline.submit(accesses, |backend, queue| {
            starts.enumerate().try_for_each(|(index, start)| {
                let bytes = ptr::slice_from_raw_parts_mut(host.at(index * run).cast(), run * size_of::<T>());
                copy(backend, queue, view.address_of(start), bytes)
            })
        });
        copied.and_then(|()| timeline.mark()).inspect_err(|_| lock(&host.unmarked).push(timeline.clone()))
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        // If a copy cannot be waited for, leaking is the safe way out.
        if self.await_all_copies().is_ok() {
            // SAFETY: it came from this backend with this size, and nothing uses it any more.
            unsafe { self.device.backend.free_pinned(self.at(0).cast(), Self::bytes(self.len)) }
        }
    }
}

impl<T: Element> fmt::Debug for Pinned<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Pinned<{}>[{}]", T::NAME, self.len)
    }
}
