//! Each thread takes its exponentials once, relative to its own max, and rescales them when it knows the row's.

use core::array;

use ferrokern_simt::math::{fma, reciprocal};
use ferrokern_simt::thread::keep_branch;
use ferrokern_simt::{Float, Vector};

use super::Params;
use crate::parts::functions::{exp, ln};
use crate::parts::reduce::across_lanes;
use crate::parts::row_op::{RowOp, Span, Statistic, Weights};
use crate::parts::rows::RowIndex;
use crate::parts::vectors::{Widened, widen};

/// The vectors of a row that a thread holds in the plain kernel. As `f32`, they take 32 registers.
pub const fn vectors<T>() -> usize {
    32 * size_of::<T>() / 16
}

crate::parts::row_op::row_kernels! {
    Params, Softmax, { vectors::<T>() },
    softmax, softmax_peeled, softmax_spread, softmax_flat,
    softmax_short, softmax_long, softmax_clustered, softmax_clustered_vectorized
}

/// The max of some scores, and the sum of their exponentials relative to it.
#[derive(Clone, Copy)]
pub(crate) struct Total {
    /// Never -∞, so that subtracting it from a score of -∞ gives no NaN.
    largest: f32,
    sum: f32,
}

impl Total {
    fn sum_below(self, largest: f32) -> f32 {
        self.sum * exp(self.largest - largest)
    }
}

impl Statistic for Total {
    const EMPTY: Self = Self { largest: f32::MIN, sum: 0.0 };

    fn merge(self, other: Self) -> Self {
        let largest = self.largest.max(other.largest);
        Self { largest, sum: self.sum_below(largest) + other.sum_below(largest) }
    }

    fn across_lanes(self, lanes: u32) -> Self {
        let largest = across_lanes(self.largest, lanes, f32::max);
        Self { largest, sum: across_lanes(self.sum_below(largest), lanes, |a, b| a + b) }
    }

    fn to_array(self) -> [f32; 4] {
        [self.largest, self.sum, 0.0, 0.0]
    }

    fn from_array([largest, sum, ..]: [f32; 4]) -> Self {
        Self { largest, sum }
    }
}

struct Softmax<'a>(&'a Params);

impl<'a> From<&'a Params> for Softmax<'a> {
    fn from(params: &'a Params) -> Self {
        Self(params)
    }
}

impl<T: Float> RowOp<T> for Softmax<'_> {
    type Part = Widened;
    type Statistic = Total;
    const AFFINE_COUNT: usize = 0;
    /// A row of `f32` leaves no registers for it.
    const CAN_GATHER_ADDEND: bool = size_of::<T>() == 2;

    fn hold(&self, input: Vector<T>) -> Widened {
        widen(input)
    }

    fn add(&self, input: Widened, mask: Option<Vector<T>>) -> Widened {
        match mask.map(widen) {
            Some(mask) => array::from_fn(|j| fma(input[j], self.0.scale, mask[j])),
            None => array::from_fn(|j| input[j] * self.0.scale),
        }
    }

    fn measure<const N: usize>(&self, span: Span<T, N>, parts: &mut [Widened; N]) -> Total {
        let Total { mut largest, mut sum } = Total::EMPTY;
        for i in 0..N {
            if span.has(i) {
                (parts[i], _) = span.filled(i, parts[i], f32::NEG_INFINITY);
                largest = (0..span.room(i)).fold(largest, |largest, j| largest.max(parts[i][j]));
            }
        }
        span.for_each(|i| {
            for j in 0..span.room(i) {
                let below = parts[i][j] - largest;
                let exponential = exp(below);
                sum += exponential;
                parts[i][j] = if self.0.logarithm { below } else { exponential };
            }
        });
        Total { largest, sum }
    }

    fn write<const N: usize>(
        &self,
        span: Span<T, N>,
        index: RowIndex,
        parts: &[Widened; N],
        _: impl Fn(usize) -> Weights<T>,
        [own, row]: [Total; 2],
    ) {
        let gap = own.largest - row.largest;
        let (factor, term) = if self.0.logarithm {
            keep_branch();
            (1.0, gap - ln(row.sum))
        } else {
            (exp(gap) * reciprocal(row.sum), 0.0)
        };
        span.store(self.0.rows.output.row(index), |i| Vector::from_fn(|j| fma(parts[i][j], factor, term)));
    }
}
