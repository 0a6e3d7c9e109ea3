//! Plans the copy of an input that TMA cannot address into scratch memory.

use ferrokern_kernels::gemm::{Access, Operand, PACK, Problem, pack};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::schedule::NAIVE_THREADS;
use ferrokern_simt::{Address, ScalarKind};

use super::problem::Call;
use crate::Result;
use crate::ops::Launcher;

/// The bytes of a row of the copy.
pub fn row_bytes(call: &Call) -> usize {
    (call.problem.k * call.element_bytes as usize).next_multiple_of(16)
}

/// The call, with its input in a copy at `address`.
pub fn reading_copy(call: &Call, address: Address) -> Call {
    let Problem { a: Operand { rows, .. }, batches, .. } = call.problem;
    let row_stride = row_bytes(call) / call.element_bytes as usize;
    let batch_strides = [batches[1], 1].map(|matrices| matrices * rows * row_stride);
    let access = Access::KMajor;
    let a =
        Operand { address, rows, row_stride, k_stride: 1, line_stride: row_stride, batch_strides, access };
    Call { problem: Problem { a, ..call.problem }, ..*call }
}

/// Queues the copy, which must fit the scratch memory from `offset` on, and returns the call that reads it.
pub fn launch(call: &Call, offset: usize, launcher: &mut Launcher) -> Result<Call> {
    let Problem { a: source, k, batches: [outer, inner], .. } = call.problem;
    let (target, row_vectors) = (Address(launcher.scratch().0 + offset as u64), row_bytes(call) / 16);
    let vectors = outer * inner * source.rows * row_vectors;
    let sizes = [row_vectors, source.rows, inner].map(Divisor::<usize>::new);
    let kind = [ScalarKind::U8, ScalarKind::U16, ScalarKind::U32][call.element_bytes.ilog2() as usize];
    let launch = launcher.blocks_of(&PACK, kind, vectors.div_ceil(NAIVE_THREADS as usize));
    // SAFETY: the source is a checked view, and the copy fits the scratch memory.
    unsafe { launcher.launch(launch, &pack::Params { source, k, sizes, vectors, target }) }?;
    Ok(reading_copy(call, target))
}
