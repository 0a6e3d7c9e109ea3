//! Making tensors, and copying between them and the host. The host's side is always packed, row-major.

use super::backend::{Backend, Handle};
use super::faults::{Report, Sources};
use super::memory::Operand;
use super::{Role, Stream, deferred};
use crate::error::Argument;
use crate::tensor::Layout;
use crate::{BadRow, Element, Error, Result, Tensor, View, ViewMut};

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
        let mut runs = starts.zip(data.chunks(run));
        self.transfer(Argument(CALL, "target"), target.operand("target"), true, &mut |backend, queue| {
            runs.try_for_each(|(start, elements)| {
                // SAFETY: the run lies inside the view, and `transfer` synchronises while `data` is borrowed.
                unsafe { backend.write(queue, target.address_of(start), bytemuck::cast_slice(elements)) }
            })
        })?;
        Ok(())
    }

    /// The elements of `source`. Blocks until the work that writes them, and the copy, are done.
    ///
    /// # Errors
    /// [`Error::Index`] if they were computed from bad entries that no call has returned yet.
    pub fn download<'a, T: Element, const R: usize>(
        &self,
        source: impl Into<View<'a, T, R>>,
    ) -> Result<Vec<T>> {
        let (elements, report) = self.fetch(source.into())?;
        report.into_result().map(|()| elements)
    }

    /// [`download`](Self::download), which gives the bad rows beside the elements and not as an error.
    ///
    /// ```
    /// use ferrokern::{Embedding, Op};
    ///
    /// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm80).stream()?;
    /// let (table, ids) = (stream.upload(&[1.0f32, 2.0, 3.0], [3, 1])?, stream.upload(&[2, 7], [2])?);
    /// let mut y = stream.zeros([2, 1])?;
    /// Embedding::new(&table, &ids).launch(&stream, &mut y)?;
    ///
    /// let (values, bad) = stream.download_with_bad_rows(&y)?;
    /// assert_eq!(values, [3.0, 0.0]);
    /// assert_eq!((bad[0].argument, bad[0].row, bad[0].value), ("ids", 1, 7.0));
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Index`] only if there were too many to list: over 16,384 in a few launches or in one replay, where a
    /// row counts once for each launch that met it.
    pub fn download_with_bad_rows<'a, T: Element, const R: usize>(
        &self,
        source: impl Into<View<'a, T, R>>,
    ) -> Result<(Vec<T>, Vec<BadRow>)> {
        let (elements, report) = self.fetch(source.into())?;
        report.into_rows().map(|rows| (elements, rows))
    }

    fn fetch<T: Element, const R: usize>(&self, source: View<T, R>) -> Result<(Vec<T>, Report)> {
        let (run, starts) = source.layout.runs();
        let (span, runs) = (source.layout.span(), source.len() / run);
        let mut elements = host_buffer(source.len())?;
        let sources = if runs > 1 && span / runs < run + ELEMENTS_WORTH_A_COPY {
            let mut whole = host_buffer(span)?;
            let sources = self.read(source, [(0, &mut whole[..])])?;
            for (start, target) in starts.zip(elements.chunks_mut(run)) {
                target.copy_from_slice(&whole[start..][..run]);
            }
            sources
        } else {
            self.read(source, starts.zip(elements.chunks_mut(run)))?
        };
        Ok((elements, sources.take_report()))
    }

    /// Fills each of `pieces` from its start, in elements from the first of `source`, within that view's span.
    fn read<'a, T: Element, const R: usize>(
        &self,
        source: View<T, R>,
        pieces: impl IntoIterator<Item = (usize, &'a mut [T])>,
    ) -> Result<Sources> {
        let mut pieces = pieces.into_iter().filter(|(_, target)| !target.is_empty());
        self.transfer(
            Argument("Stream::download", "source"),
            source.operand("source"),
            false,
            &mut |backend, queue| {
                pieces.try_for_each(|(start, target)| {
                    // SAFETY: the piece lies inside the allocation, and `transfer` synchronises while it is borrowed.
                    unsafe { backend.read(queue, source.address_of(start), bytemuck::cast_slice_mut(target)) }
                })
            },
        )
    }

    /// Runs `copy` and waits for it. For a read, returns the launches that the elements were computed from.
    fn transfer(
        &self,
        argument: Argument,
        operand: Operand,
        write: bool,
        copy: &mut dyn FnMut(&dyn Backend, Handle) -> Result<()>,
    ) -> Result<Sources> {
        let allocation = operand.allocation;
        self.require_usable(argument, allocation)?;
        self.require_not_capturing(argument.0)?;
        deferred::retry(self.timeline().queue);
        let (progress, mut sources) = (self.checks().progress(), Sources::default());
        let copied = self.timeline().submit([(&allocation.history, write)], |backend, queue| {
            copy(backend, queue)?;
            if write {
                self.checks().propagate([operand.written(Role::Output).access()].into_iter(), None);
            } else {
                sources.add(&allocation.taint, &operand.extent);
            }
            Ok(())
        });
        // Also after a failure: earlier pieces may still be on their way.
        copied.and(self.timeline().synchronize())?;
        progress.confirm();
        Ok(sources)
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
