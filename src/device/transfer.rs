//! Making tensors, and copying between them and the host. The host's side is always packed, row-major.

use super::Stream;
use super::backend::{Backend, Handle};
use crate::error::Argument;
use crate::tensor::Layout;
use crate::{Element, Error, Result, Tensor, View, ViewMut};

/// A strided view is fetched in one piece and thinned out on the host, unless it is sparser than this.
/// A copy costs microseconds to start, as long as some ten thousand elements take to move.
const ELEMENTS_WORTH_A_COPY: usize = 8192;

impl Stream {
    /// A new tensor of zeros.
    pub fn zeros<T: Element, const R: usize>(&self, shape: [usize; R]) -> Result<Tensor<T, R>> {
        let layout = Layout::packed::<T>(Argument("Stream::zeros", "shape"), shape)?;
        Ok(Tensor::new(self.allocate_zeroed(layout.len() * size_of::<T>())?, layout))
    }

    /// A new tensor that holds `data`. Blocks until the copy is done.
    pub fn upload<T: Element, const R: usize>(&self, data: &[T], shape: [usize; R]) -> Result<Tensor<T, R>> {
        const CALL: &str = "Stream::upload";
        let layout = Layout::packed::<T>(Argument(CALL, "shape"), shape)?;
        Argument(CALL, "data").require_shape(&[data.len()], &[layout.len()], ("shape", &shape))?;
        self.require_not_capturing(CALL)?;
        let mut tensor = Tensor::new(self.allocate(size_of_val(data))?, layout);
        self.write(&mut tensor, data)?;
        Ok(tensor)
    }

    /// Overwrites `target` with `data`, as for a graph's next input. Blocks until the copy is done.
    pub fn write<'a, T: Element, const R: usize>(
        &self,
        target: impl Into<ViewMut<'a, T, R>>,
        data: &[T],
    ) -> Result<()> {
        const CALL: &str = "Stream::write";
        let target = target.into();
        let target = target.as_view();
        Argument(CALL, "data").require_shape(&[data.len()], &[target.len()], ("target", &target.shape()))?;
        let (run, starts) = target.layout.runs();
        self.transfer(Argument(CALL, "target"), target, true, |backend, queue| {
            starts.zip(data.chunks(run)).try_for_each(|(start, elements)| {
                // SAFETY: the run lies inside the view, and `transfer` synchronises while `data` is borrowed.
                unsafe { backend.write(queue, target.address_of(start), bytemuck::cast_slice(elements)) }
            })
        })
    }

    /// The elements of `source`. Blocks until the work that writes them, and the copy, are done.
    pub fn download<'a, T: Element, const R: usize>(
        &self,
        source: impl Into<View<'a, T, R>>,
    ) -> Result<Vec<T>> {
        let source = source.into();
        let (run, starts) = source.layout.runs();
        let (span, runs) = (source.layout.span(), source.len() / run);
        let mut elements = host_buffer(source.len())?;
        if runs > 1 && span / runs < run + ELEMENTS_WORTH_A_COPY {
            let mut whole = host_buffer(span)?;
            self.read(source, [(0, &mut whole[..])])?;
            for (start, target) in starts.zip(elements.chunks_mut(run)) {
                target.copy_from_slice(&whole[start..][..run]);
            }
        } else {
            self.read(source, starts.zip(elements.chunks_mut(run)))?;
        }
        Ok(elements)
    }

    /// Fills each of `pieces` from its start, in elements from the first of `source`, within that view's span.
    fn read<'a, T: Element, const R: usize>(
        &self,
        source: View<T, R>,
        pieces: impl IntoIterator<Item = (usize, &'a mut [T])>,
    ) -> Result<()> {
        self.transfer(Argument("Stream::download", "source"), source, false, |backend, queue| {
            pieces.into_iter().filter(|(_, target)| !target.is_empty()).try_for_each(|(start, target)| {
                // SAFETY: the piece lies inside the allocation, and `transfer` synchronises while it is borrowed.
                unsafe { backend.read(queue, source.address_of(start), bytemuck::cast_slice_mut(target)) }
            })
        })
    }

    fn transfer<T: Element, const R: usize>(
        &self,
        argument: Argument,
        view: View<T, R>,
        write: bool,
        copy: impl FnOnce(&dyn Backend, Handle) -> Result<()>,
    ) -> Result<()> {
        self.require_usable(argument, view.allocation)?;
        self.require_not_capturing(argument.0)?;
        let copied = self.timeline().submit([(&view.allocation.history, write)], copy);
        // Also after a failure: earlier pieces may still be on their way.
        copied.and(self.faults().synchronize(self.timeline()))
    }
}

/// A broadcast view can stand for more elements than the host can hold.
fn host_buffer<T: Element>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| {
        Error::Shape(
            Argument("Stream::download", "source")
                .has(format!("{len} elements"), "as many as fit in the host's memory"),
        )
    })
}
