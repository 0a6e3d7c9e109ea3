//! The obvious product: one kernel for the sums, and one for the epilogue.

use ferrokern_simt::math::fma;
use ferrokern_simt::{Address, Float};

use super::epilogue::Corner;
use super::{Matrix, Problem};
use crate::parts::divisor::Divisor;
use crate::parts::schedule::thread_items;

/// The parameters of both kernels.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// What to compute.
    pub problem: Problem,
    /// `f32`, packed.
    pub sums: Address,
    /// The size of the batch's inner axis.
    pub inner_batches: Divisor<usize>,
    /// M.
    pub rows: Divisor<usize>,
    /// Of what the kernel writes: the sums, or the output.
    pub columns: Divisor<usize>,
}

impl Params {
    pub(super) fn elements(&self) -> impl Iterator<Item = Corner> {
        thread_items(self.problem.matrices() * self.rows.value() * self.columns.value()).map(|item| {
            let (rest, column) = self.columns.split(item);
            let (matrix, row) = self.rows.split(rest);
            Corner { batch: self.inner_batches.split(matrix).into(), row, column }
        })
    }

    pub(super) fn sum_index(&self, Corner { batch, row, column }: Corner) -> usize {
        let matrix = batch[0] * self.inner_batches.value() + batch[1];
        (matrix * self.rows.value() + row) * self.problem.b.rows + column
    }
}

pub(super) fn sums<T: Float>(params: &Params) {
    let Problem { a, b, depth, .. } = &params.problem;
    for element @ Corner { batch, row, column } in params.elements() {
        let add = |sum, k| {
            fma(a.at::<T>(batch, row, k).load().to_f32(), b.at::<T>(batch, column, k).load().to_f32(), sum)
        };
        params.sums.of().at(params.sum_index(element)).store((0..*depth).fold(0.0, add));
    }
}

pub(super) fn epilogue<T: Float>(params: &Params) {
    let epilogue = &params.problem.epilogue;
    for element in params.elements() {
        let affine = |offset: usize| {
            let bias = epilogue.bias.of::<T>().at(element.column + offset);
            let bias = if epilogue.bias.is_some() { bias.load().to_f32() } else { 0.0 };
            fma(params.sums.of().at(params.sum_index(element) + offset).load(), epilogue.alpha, bias)
        };
        let places = |matrix: &Matrix| {
            (
                epilogue.window::<f32>(matrix, element, 1).corner,
                epilogue.window::<T>(matrix, element, 1).corner,
            )
        };
        let mut value = [affine(0)];
        epilogue.activation.apply(&mut value);
        let mut value = if epilogue.gated { value[0] * affine(epilogue.columns) } else { value[0] };
        for i in 0..2 {
            let (addend, (wide, narrow)) = (epilogue.addends[i], places(&epilogue.addends[i].matrix));
            if addend.matrix.address.is_some() {
                value = fma(
                    if addend.matrix.is_f32 { wide.load() } else { narrow.load().to_f32() },
                    addend.scale,
                    value,
                );
            }
        }
        let (wide, narrow) = places(&epilogue.output);
        if epilogue.output.is_f32 { wide.store(value) } else { narrow.store(T::from_f32(value)) }
    }
}
