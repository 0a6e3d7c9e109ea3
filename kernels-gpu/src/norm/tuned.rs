use core::marker::PhantomData;

use ferrokern_simt::math::{fma, max_or_nan, reciprocal_sqrt};
use ferrokern_simt::thread::keep_branch;
use ferrokern_simt::{Float, Vector};

use super::Params;
use super::moments::{Moments, NormStatistic, Prescale};
use crate::parts::row_op::{RowOp, Span, Statistic, Weights};
use crate::parts::rows::RowIndex;
use crate::parts::vectors::widen;

/// The vectors of a row that a thread holds in the plain kernel. With the weight and the bias, they take 48
/// registers.
pub const VECTORS: usize = 4;

pub struct Norm<'a, S>(&'a Params, PhantomData<S>);

impl<'a, S> From<&'a Params> for Norm<'a, S> {
    fn from(params: &'a Params) -> Self {
        Self(params, PhantomData)
    }
}

impl<T: Float, S: NormStatistic> RowOp<T> for Norm<'_, S> {
    type Part = Vector<T>;
    type Statistic = S;
    const AFFINE_COUNT: usize = if S::CENTRED { 2 } else { 1 };

    fn hold(&self, input: Vector<T>) -> Vector<T> {
        input
    }

    fn add(&self, input: Vector<T>, residual: Option<Vector<T>>) -> Vector<T> {
        residual.map_or(input, |residual| Vector::from_fn(|j| input.get(j) + residual.get(j)))
    }

    fn measure<const N: usize>(&self, span: Span<T, N>, parts: &mut [Vector<T>; N]) -> S {
        let Prescale { factor, inverse, .. } = self.0.prescale;
        let about = |pivot: f32| {
            let (mut moments, mut count) = (Moments { pivot: pivot * factor, ..Moments::EMPTY }, 0);
            span.for_each(|i| {
                let (values, existing) = span.filled(i, widen(parts[i]), pivot);
                for j in 0..span.room(i) {
                    let deviation =
                        if S::CENTRED { fma(values[j], factor, -moments.pivot) } else { values[j] };
                    moments.sum += deviation;
                    moments.squares = fma(deviation, deviation, moments.squares);
                }
                count += existing;
            });
            Moments { count: count as f32, ..moments }
        };
        let moments = about(if S::CENTRED && span.has(0) { parts[0].get(0) } else { 0.0 });
        // The first element may be an outlier, and so a poor pivot. Only `f32` shows the lost digits, so it takes a
        // second pass about the mean.
        S::keep(if S::CENTRED && size_of::<T>() == 4 { about(moments.mean() * inverse) } else { moments })
    }

    fn write<const N: usize>(
        &self,
        span: Span<T, N>,
        index: RowIndex,
        parts: &[Vector<T>; N],
        weights: impl Fn(usize) -> Weights<T>,
        [_, row]: [S; 2],
    ) {
        let results = self.results(span, index, parts, weights, row);
        span.store(self.0.rows.output.row(index), results);
    }
}

impl<S: NormStatistic> Norm<'_, S> {
    /// Stores the residual sum if it was asked for, and returns a function that computes vector `i` of the output.
    pub fn results<T: Float, const N: usize>(
        &self,
        span: Span<T, N>,
        index: RowIndex,
        parts: &[Vector<T>; N],
        weights: impl Fn(usize) -> Weights<T>,
        row: S,
    ) -> impl Fn(usize) -> Vector<T> {
        let (params, Moments { pivot, sum, squares, .. }) = (self.0, row.into());
        let Prescale { inverse, to_means, .. } = params.prescale;
        let (pivot, offset) = (pivot * inverse, sum * to_means[0]);
        let variance = if S::CENTRED {
            max_or_nan(fma(-offset, offset, squares * to_means[1]), 0.0)
        } else {
            squares * params.inverse_columns
        };
        let scale = reciprocal_sqrt(variance + params.epsilon);
        let shift = -offset * scale;
        if params.sum.address.is_some() {
            keep_branch();
            span.store_held(params.sum.row(index), parts);
        }
        move |i| {
            let (x, [weight, bias]) = (parts[i].opaque(), weights(i));
            let weight = weight.opaque();
            if !S::CENTRED {
                return Vector::from_fn(|j| x.get(j) * scale * (weight.get(j) + params.weight_offset));
            }
            let bias = bias.opaque();
            Vector::from_fn(|j| fma(fma(x.get(j) - pivot, scale, shift), weight.get(j), bias.get(j)))
        }
    }
}
