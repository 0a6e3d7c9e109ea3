//! Dynamic quantization of rows that one block holds in registers, so that each is read once.

use ferrokern_simt::{Float, Vector, bf16, f16, kernels};

use super::scale::{AbsMax, Encoding, Fitted};
use crate::parts::row_op::{LONG_THREADS, RowOp, RowParams, Span, Statistic, Weights, plain};
use crate::parts::rows::{RowIndex, Rows};

/// The most vectors that a thread holds. With no weight beside them, twice a norm's fit the registers.
pub const VECTORS: usize = 8;

/// The kernel's parameters.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// Its output holds the quantized values.
    pub rows: RowParams,
    /// Gets each row's `f32` scale.
    pub scales: Rows,
    /// The output's type.
    pub encoding: Encoding,
}

impl<T: Float> RowOp<T> for Params {
    type Part = Vector<T>;
    type Statistic = AbsMax;
    const AFFINE_COUNT: usize = 0;

    fn hold(&self, input: Vector<T>) -> Vector<T> {
        input
    }

    fn add(&self, input: Vector<T>, _: Option<Vector<T>>) -> Vector<T> {
        input
    }

    fn measure<const N: usize>(&self, span: Span<T, N>, parts: &mut [Vector<T>; N]) -> AbsMax {
        let mut largest = AbsMax::EMPTY;
        span.for_each(|i| largest = largest.merge(AbsMax::of(&[parts[i]])));
        largest
    }

    fn write<const N: usize>(
        &self,
        span: Span<T, N>,
        index: RowIndex,
        parts: &[Vector<T>; N],
        _: impl Fn(usize) -> Weights<T>,
        [_, largest]: [AbsMax; 2],
    ) {
        let scale = self.encoding.fitted_scale(largest);
        if span.has(0) && span.column_of(0) == 0 {
            self.scales.row(index).store(scale);
        }
        let (scale, output) = (Fitted::new(scale), self.rows.output.row(index));
        span.for_each(|i| self.encoding.store(output.at(span.column_of(i)), parts[i].opaque(), scale));
    }
}

kernels! {
    /// For vectorized rows.
    pub static KERNEL: Params = quantize_rows<T in [f16, bf16, f32]> {
        body: |params| plain::run::<T, _, VECTORS>(&params.rows, params, 0, false), targets: Both, threads: LONG_THREADS,
        blocks_per_sm: 2, shared_bytes: RowParams::PLAIN_SHARED_BYTES,
    }
}
