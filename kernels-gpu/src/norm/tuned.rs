use core::marker::PhantomData;

use ferrokern_simt::math::{fma, max_or_nan, reciprocal_sqrt};
use ferrokern_simt::thread::keep_branch;
use ferrokern_simt::{Float, Packet};

use super::Params;
use super::moments::{Moments, Spread};
use crate::parts::packets::widen;
use crate::parts::row_op::{self, RowOp, Statistic};
use crate::parts::rows::RowIndex;

/// A thread's share of a row. With the weight and the bias, it takes 48 registers.
pub const PACKETS: usize = 4;

type Span<T> = row_op::Span<T, PACKETS>;
type Parts<P> = [P; PACKETS];

pub struct Norm<'a, S>(&'a Params, PhantomData<S>);

impl<'a, S: Spread> Norm<'a, S> {
    pub fn new(params: &'a Params) -> Self {
        Self(params, PhantomData)
    }

    fn bias_span<T: Float>(&self, span: Span<T>) -> Span<T> {
        span.only_if(S::CENTRED && self.0.bias.is_some())
    }
}

impl<T: Float, S: Spread> RowOp<T, PACKETS> for Norm<'_, S> {
    type Part = Packet<T>;
    /// The weight and the bias.
    type Weights = [Packet<T>; 2];
    type Statistic = S;
    const LIGHT: bool = !S::CENTRED;

    fn prefetch(&self, span: Span<T>) {
        span.prefetch(self.0.weight.of());
        self.bias_span(span).prefetch(self.0.bias.of());
    }

    fn weights(&self, span: Span<T>, i: usize) -> Self::Weights {
        [span.load(self.0.weight.of(), i), self.bias_span(span).load(self.0.bias.of(), i)]
    }

    fn hold(&self, input: Packet<T>) -> Packet<T> {
        input
    }

    fn add(&self, input: Packet<T>, residual: Option<Packet<T>>) -> Packet<T> {
        residual.map_or(input, |residual| Packet::from_fn(|j| input.get(j) + residual.get(j)))
    }

    fn measure(&self, span: Span<T>, parts: &mut Parts<Packet<T>>) -> S {
        let pivot = if S::CENTRED && span.has(0) { parts[0].get(0) } else { 0.0 };
        let (mut moments, mut count) = (Moments { pivot, ..Moments::EMPTY }, 0);
        for i in 0..PACKETS {
            if span.has(i) {
                keep_branch();
                let (values, existing) = span.filled(i, widen(parts[i]), pivot);
                for j in 0..T::PER_PACKET {
                    let deviation = values[j] - pivot;
                    moments.sum += deviation;
                    moments.squares = fma(deviation, deviation, moments.squares);
                }
                count += existing;
            }
        }
        S::keep(Moments { count: count as f32, ..moments })
    }

    fn write(
        &self,
        span: Span<T>,
        index: RowIndex,
        parts: &Parts<Packet<T>>,
        weights: impl Fn(usize) -> Self::Weights,
        [_, row]: [S; 2],
    ) {
        let (params, Moments { pivot, sum, squares, .. }) = (self.0, row.into());
        let [offset, square] = [sum, squares].map(|total| total * params.inverse_columns);
        let variance = if S::CENTRED { max_or_nan(fma(-offset, offset, square), 0.0) } else { square };
        let scale = reciprocal_sqrt(variance + params.epsilon);
        let shift = -offset * scale;
        if params.sum.address.is_some() {
            keep_branch();
            span.store(params.sum.row(index), |i| parts[i]);
        }
        span.store(params.rows.output.row(index), |i| {
            let (x, [weight, bias]) = (parts[i].opaque(), weights(i));
            let weight = weight.opaque();
            if !S::CENTRED {
                return Packet::from_fn(|j| x.get(j) * scale * (weight.get(j) + params.weight_offset));
            }
            let bias = bias.opaque();
            Packet::from_fn(|j| fma(fma(x.get(j) - pivot, scale, shift), weight.get(j), bias.get(j)))
        });
    }
}
