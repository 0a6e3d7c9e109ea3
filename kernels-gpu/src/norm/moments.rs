//! The statistics of the two norms.

use ferrokern_simt::math::{fma, reciprocal};
use ferrokern_simt::warp;

use crate::parts::fragment;
use crate::parts::reduce::across_lanes;
use crate::parts::row_op::Statistic;

/// A power of two that LayerNorm multiplies a row by before it takes the [`Moments`].
///
/// If the pivot is an outlier, the squared deviations from it can add up to the width times those from the mean. The
/// factor's square is at most 1 / width, so no sum overflows unless the one about the mean would.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Prescale {
    pub(super) factor: f32,
    pub(super) inverse: f32,
    /// What turns the scaled sum and squares into means of the unscaled deviations.
    pub(super) to_means: [f32; 2],
}

impl Prescale {
    /// For rows of `columns`.
    pub fn new(columns: usize) -> Self {
        let inverse = (1u64 << columns.next_power_of_two().ilog2().div_ceil(2)) as f64;
        let to_means = [inverse, inverse * inverse].map(|scale| (scale / columns as f64) as f32);
        Self { factor: inverse.recip() as f32, inverse: inverse as f32, to_means }
    }
}

/// Sums over the deviations from a pivot. Squares of the values themselves would cancel under a large mean.
#[derive(Clone, Copy)]
pub struct Moments {
    pub count: f32,
    pub pivot: f32,
    pub sum: f32,
    pub squares: f32,
}

/// The sum of the squares: [`Moments`] about a pivot that stays at zero.
#[derive(Clone, Copy)]
pub struct Squares(pub f32);

/// The statistic that a norm takes its scale from.
pub trait NormStatistic: Statistic + Into<Moments> {
    /// Whether the mean is subtracted.
    const CENTRED: bool;

    fn keep(moments: Moments) -> Self;
}

impl Moments {
    fn about(self, pivot: f32) -> Self {
        let step = self.pivot - pivot;
        let sum = fma(self.count, step, self.sum);
        Self { pivot, sum, squares: fma(step, sum + self.sum, self.squares), ..self }
    }

    /// The mean of this part of a row. As the whole row's pivot it loses fewer digits than an element, which may be
    /// an outlier.
    pub fn mean(self) -> f32 {
        fma(self.sum, reciprocal(self.count.max(1.0)), self.pivot)
    }
}

impl Statistic for Moments {
    const EMPTY: Self = Self { count: 0.0, pivot: 0.0, sum: 0.0, squares: 0.0 };

    fn merge(self, other: Self) -> Self {
        let (a, b) = (self.about(self.mean()), other.about(self.mean()));
        Self { count: a.count + b.count, pivot: a.pivot, sum: a.sum + b.sum, squares: a.squares + b.squares }
    }

    fn across_lanes(self, lanes: u32) -> Self {
        let pivot =
            f32::from_bits(warp::broadcast(self.mean().to_bits(), fragment::opaque_lane() & !(lanes - 1)));
        let Self { mut count, mut sum, mut squares, .. } = self.about(pivot);
        // One loop, so that the three chains of shuffles overlap.
        for step in 0..5 {
            if 1 << step < lanes {
                [count, sum, squares] = [count, sum, squares].map(|x| x + warp::shuffle_xor(x, 1 << step));
            }
        }
        Self { count, pivot, sum, squares }
    }

    fn to_array(self) -> [f32; 4] {
        [self.count, self.pivot, self.sum, self.squares]
    }

    fn from_array([count, pivot, sum, squares]: [f32; 4]) -> Self {
        Self { count, pivot, sum, squares }
    }
}

impl NormStatistic for Moments {
    const CENTRED: bool = true;

    fn keep(moments: Moments) -> Self {
        moments
    }
}

impl Statistic for Squares {
    const EMPTY: Self = Self(0.0);

    fn merge(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }

    fn across_lanes(self, lanes: u32) -> Self {
        Self(across_lanes(self.0, lanes, |a, b| a + b))
    }

    fn to_array(self) -> [f32; 4] {
        [self.0; 4]
    }

    fn from_array(array: [f32; 4]) -> Self {
        Self(array[0])
    }
}

impl NormStatistic for Squares {
    const CENTRED: bool = false;

    fn keep(moments: Moments) -> Self {
        Self(moments.squares)
    }
}

impl From<Squares> for Moments {
    fn from(Squares(squares): Squares) -> Self {
        Self { squares, ..Self::EMPTY }
    }
}
