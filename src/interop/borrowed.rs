//! Another library's memory, as a tensor for a while.

use std::fmt;
use std::marker::PhantomData;

use crate::device::Terms;
use crate::error::Argument;
use crate::tensor::Layout;
use crate::{Element, Error, Result, Stream, Tensor, View, ViewMut};

/// Another library's memory, to read. Ops take `&borrowed`, as they take `&tensor`.
///
/// It comes from [`Stream::borrow_raw`], `Stream::borrow_cudarc` or `Stream::borrow_cust`. Neither making it
/// nor dropping it copies or blocks.
pub struct Borrowed<'a, T, const R: usize> {
    tensor: Tensor<T, R>,
    /// Tells cudarc, when it is dropped, that its other streams have to wait for our work.
    #[cfg(feature = "cudarc")]
    pub(super) release: Option<cudarc::driver::SyncOnDrop<'a>>,
    buffer: PhantomData<&'a ()>,
}

/// Another library's memory, to write. Ops take `&mut borrowed`. See [`Borrowed`].
pub struct BorrowedMut<'a, T, const R: usize>(pub(super) Borrowed<'a, T, R>);

/// The packed layout of `shape`, at the start of a buffer of `len` elements.
#[cfg_attr(not(any(feature = "cudarc", feature = "cust")), allow(dead_code))]
pub(super) fn packed_within<T, const R: usize>(
    call: &'static str,
    shape: [usize; R],
    len: usize,
) -> Result<Layout<R>> {
    let layout = Layout::packed::<T>(Argument(call, "shape"), shape)?;
    if len < layout.len() {
        let expected = format!("at least {} for shape {shape:?}", layout.len());
        return Err(Error::Shape(Argument(call, "buffer").has(format!("{len} elements"), expected)));
    }
    Ok(layout)
}

impl<'a, T: Element, const R: usize> Borrowed<'a, T, R> {
    /// # Safety
    /// As [`Stream::borrow_memory`], for the elements of `layout`.
    pub(super) unsafe fn new(
        stream: &Stream,
        argument: Argument,
        mut address: u64,
        layout: Layout<R>,
        terms: Terms,
    ) -> Result<Self> {
        let size = size_of::<T>() as u64;
        if layout.len() == 0 {
            // An empty buffer is often null, which to a kernel means that an operand was left out.
            address = stream.scratch().extent.address;
        } else if address == 0 || address.checked_add(layout.span() as u64 * size).is_none() {
            return Err(Error::Value(
                argument.has(format!("the address {address:#x}"), "that of device memory"),
            ));
        } else if !address.is_multiple_of(size) {
            let expected = format!("a multiple of {size} for {}", T::NAME);
            return Err(Error::Layout(argument.has(format!("the address {address:#x}"), expected)));
        }
        // SAFETY: the caller vouches for the elements, and views never reach beyond them.
        let memory = unsafe { stream.borrow_memory(address, terms) }?;
        Ok(Self {
            tensor: Tensor::new(memory, layout),
            #[cfg(feature = "cudarc")]
            release: None,
            buffer: PhantomData,
        })
    }

    /// All of it, to read.
    pub fn view(&self) -> View<'_, T, R> {
        self.tensor.view()
    }
}

impl<T: Element, const R: usize> BorrowedMut<'_, T, R> {
    /// All of it, to read.
    pub fn view(&self) -> View<'_, T, R> {
        self.0.view()
    }

    /// All of it, to write.
    pub fn view_mut(&mut self) -> ViewMut<'_, T, R> {
        self.0.tensor.view_mut()
    }
}

impl<'a, T: Element, const R: usize> From<&'a Borrowed<'_, T, R>> for View<'a, T, R> {
    fn from(borrowed: &'a Borrowed<'_, T, R>) -> Self {
        borrowed.view()
    }
}

impl<'a, T: Element, const R: usize> From<&'a BorrowedMut<'_, T, R>> for View<'a, T, R> {
    fn from(borrowed: &'a BorrowedMut<'_, T, R>) -> Self {
        borrowed.view()
    }
}

impl<'a, T: Element, const R: usize> From<&'a mut BorrowedMut<'_, T, R>> for ViewMut<'a, T, R> {
    fn from(borrowed: &'a mut BorrowedMut<'_, T, R>) -> Self {
        borrowed.view_mut()
    }
}

impl<T: Element, const R: usize> fmt::Debug for Borrowed<'_, T, R> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "borrowed {:?}", self.view())
    }
}

impl<T: Element, const R: usize> fmt::Debug for BorrowedMut<'_, T, R> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "mutably {:?}", self.0)
    }
}

#[cfg(all(test, feature = "sim"))]
mod tests {
    use super::*;
    use crate::{Arch, BiasActivation, Device, Op};

    #[test]
    fn confined_memory_is_refused_on_another_stream_and_in_a_graph() -> Result<()> {
        let device = Device::simulated(Arch::Sm80);
        let (home, other, mut host) = (device.stream()?, device.stream()?, [1.0f32, 2.0]);
        let (address, layout) = (host.as_mut_ptr().expose_provenance(), packed_within::<f32, 1>("", [2], 2)?);
        // SAFETY: the simulator's memory is the host's, and its work is done when it has been queued.
        let borrowed =
            unsafe { Borrowed::new(&home, Argument("", ""), address as u64, layout, Terms::Confined) };
        let (mut borrowed, bias) = (BorrowedMut(borrowed?), home.upload(&[10.0f32, 20.0], [2])?);
        let (add, mut pinned) = (BiasActivation::in_place().bias(&bias), device.pinned(2)?);

        for refused in [
            add.launch(&other, &mut borrowed),
            add.launch_naive(&other, &mut borrowed),
            other.write(&mut borrowed, &[0.0; 2]),
            other.write_async(&mut borrowed, &pinned),
            other.download(&borrowed).map(drop),
            other.download_async(&borrowed, &mut pinned),
        ] {
            assert!(matches!(refused, Err(Error::WrongStream(_))), "{refused:?}");
        }
        let captured = home.capture(|stream| add.launch(stream, &mut borrowed));
        assert!(matches!(captured, Err(Error::Capturing { .. })), "{captured:?}");
        let mut call = home.custom("given before the capture");
        call.write(&mut borrowed)?;
        // SAFETY: it queues nothing.
        let captured = home.capture(|_| unsafe { call.enqueue(|_| Ok::<(), Error>(())) });
        assert!(matches!(captured, Err(Error::Capturing { .. })), "{captured:?}");

        add.launch(&home, &mut borrowed)?;
        drop(borrowed);
        assert_eq!(host, [11.0, 22.0]);
        Ok(())
    }
}
