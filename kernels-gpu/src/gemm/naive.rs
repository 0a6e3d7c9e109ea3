//! The naive product: one kernel for `a · bᵀ`, and one for the epilogue.

use ferrokern_simt::math::fma;
use ferrokern_simt::{Address, Float};

use super::epilogue::{Matrix, TileOrigin};
use super::problem::Problem;
use crate::parts::divisor::Divisor;
use crate::parts::schedule::thread_items;

/// The parameters of both kernels.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// What to compute.
    pub problem: Problem,
    /// `a · bᵀ` in `f32`, packed.
    pub product: Address,
    /// The size of the batch's inner axis.
    pub inner_batches: Divisor<usize>,
    /// M.
    pub rows: Divisor<usize>,
    /// The columns of what the kernel writes: the product, or the output.
    pub columns: Divisor<usize>,
}

impl Params {
    pub(super) fn elements(&self) -> impl Iterator<Item = TileOrigin> {
        thread_items(self.problem.matrices() * self.rows.value() * self.columns.value()).map(|item| {
            let (rest, column) = self.columns.div_rem(item);
            let (matrix, row) = self.rows.div_rem(rest);
            TileOrigin { batch: self.inner_batches.div_rem(matrix).into(), row, column }
        })
    }

    pub(super) fn product_index(&self, TileOrigin { batch, row, column }: TileOrigin) -> usize {
        let matrix = batch[0] * self.inner_batches.value() + batch[1];
        (matrix * self.rows.value() + row) * self.problem.b.rows + column
    }
}

pub(super) fn product<T: Float>(params: &Params) {
    let Problem { a, b, k, .. } = &params.problem;
    for element @ TileOrigin { batch, row, column } in params.elements() {
        let add = |sum, k| {
            fma(a.at::<T>(batch, row, k).load().to_f32(), b.at::<T>(batch, column, k).load().to_f32(), sum)
        };
        params.product.of().at(params.product_index(element)).store((0..*k).fold(0.0, add));
    }
}

pub(super) fn epilogue<T: Float>(params: &Params) {
    let epilogue = &params.problem.epilogue;
    for element in params.elements() {
        let affine = |offset: usize| {
            let bias = epilogue.bias.of::<T>().at(element.column + offset);
            let bias = if epilogue.bias.is_some() { bias.load().to_f32() } else { 0.0 };
            fma(params.product.of().at(params.product_index(element) + offset).load(), epilogue.alpha, bias)
        };
        let places = |matrix: &Matrix| {
            (
                epilogue.window::<f32>(matrix, element, 1).origin,
                epilogue.window::<T>(matrix, element, 1).origin,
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
