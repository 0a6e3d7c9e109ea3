//! Plans an element-wise op.

use ferrokern_kernels::parts::elementwise::{Elementwise, THREADS};
use ferrokern_kernels::parts::rows::Rows;
use ferrokern_kernels::parts::schedule::NAIVE_THREADS;
use ferrokern_simt::{Kernel, ScalarKind};

use super::Launcher;
use super::axes::{Leading, Placed};
use super::launcher::Launch;

/// How a kernel takes its output.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PerThread {
    /// An element for each thread.
    Element,
    /// This many vectors for each thread.
    Vectors(usize),
}

/// The output and the inputs of an element-wise op, which all have one shape.
#[derive(Clone, Copy)]
pub struct ElementwiseCall<const N: usize> {
    leading: Leading<N>,
    columns: usize,
}

impl<const N: usize> ElementwiseCall<N> {
    /// The output is the first of `tensors`.
    pub fn new<const R: usize>(shape: [usize; R], tensors: [Placed<R>; N]) -> Self {
        Self { leading: Leading::new(&shape[..R - 1], tensors), columns: shape[R - 1] }
    }

    /// Joins rows that follow each other in every tensor, so that their ragged ends vanish.
    pub fn joined(mut self) -> Self {
        let Leading { sizes, tensors } = &mut self.leading;
        if tensors.iter().all(|rows| rows.strides[0] == self.columns || !rows.address.is_some()) {
            self.columns *= sizes[0];
            *sizes = [sizes[1], sizes[2], 1];
            tensors.iter_mut().for_each(|rows| rows.strides = [rows.strides[1], rows.strides[2], 0]);
        }
        self
    }

    pub fn tensors(&self) -> [Rows; N] {
        self.leading.tensors
    }

    /// Whether every row would start aligned if all were of `T`.
    pub fn is_aligned<T>(&self) -> bool {
        self.leading.tensors.iter().all(Rows::is_aligned::<T>)
    }

    /// The pieces of an output of `T`. `aligned` says whether the rows of all the operands start aligned.
    pub fn elementwise<T>(&self, per_thread: PerThread, aligned: bool) -> Elementwise {
        let per_piece = if per_thread == PerThread::Element { 1 } else { 16 / size_of::<T>() };
        Elementwise::new(self.leading.tensors[0], self.leading.space(), self.columns, per_piece, aligned)
    }
}

impl PerThread {
    /// The launch of `kernel` over `elementwise`, with this much work for each thread.
    pub fn launch<P>(
        self,
        launcher: &Launcher,
        kernel: &Kernel<P>,
        kind: ScalarKind,
        elementwise: &Elementwise,
    ) -> Launch<P> {
        let Self::Vectors(vectors) = self else {
            return launcher.blocks_of(kernel, kind, elementwise.pieces.div_ceil(NAIVE_THREADS as usize));
        };
        let blocks = elementwise.pieces.div_ceil(vectors * THREADS as usize);
        let launch = launcher.blocks_of(kernel, kind, blocks);
        // The plain path has no loop, so it needs every block.
        if elementwise.plain { launch.with_blocks(blocks as u32) } else { launch }
    }
}
