//! The naive product: one kernel for `a · bᵀ`, and one for the epilogue.

use ferrokern_simt::math::fma;
use ferrokern_simt::{Address, Float, e4m3};

use super::block_scales::b_row;
use super::epilogue::Matrix;
use super::problem::{Format, Problem};
use super::schedule::TileOrigin;
use crate::parts::divisor::Divisor;
use crate::parts::rows::SCALE_BLOCK;
use crate::parts::schedule::thread_items;
use crate::parts::weight::{UNIT, Weight};

/// The parameters of both kernels.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// What to compute.
    pub problem: Problem,
    /// `a · bᵀ` in `f32`, packed. It includes the scales of 8-bit operands.
    pub product: Address,
    /// The size of the batch's inner axis, M, and the columns of what the kernel writes: the product or the output.
    pub sizes: [Divisor<usize>; 3],
}

impl Params {
    /// This thread's elements, each with its index in the product.
    fn own_elements(&self) -> impl Iterator<Item = (TileOrigin, usize)> {
        let (Problem { a, b, batches, .. }, [inner, rows, columns]) = (&self.problem, self.sizes);
        thread_items(batches[0] * batches[1] * a.rows * columns.value()).map(move |item| {
            let (line, column) = columns.div_rem(item);
            let (matrix, row) = rows.div_rem(line);
            (TileOrigin { batch: inner.div_rem(matrix).into(), row, column }, line * b.rows + column)
        })
    }
}

pub(super) fn product<T: Float>(params: &Params) {
    for (TileOrigin { batch, row, column }, index) in params.own_elements() {
        params.product.of().at(index).store(sum::<T>(&params.problem, batch, row, column));
    }
}

/// The dot product of a `row` of A with the row `column` of B.
pub(super) fn sum<T: Float>(problem: &Problem, batch: [usize; 2], row: usize, column: usize) -> f32 {
    let Problem { a, b, k, epilogue, format, weight, .. } = problem;
    let (x, w) = (|k| a.at::<T>(batch, row, k).load(), |k| b.at::<T>(batch, column, k).load());
    let bytes = |k| [a.at::<u8>(batch, row, k).load(), b.at::<u8>(batch, column, k).load()];
    let scaled = |sum: f32| sum * epilogue.scales[0].at(row).load() * epilogue.scales[1].at(column).load();
    let (widened, floats) =
        (|k| bytes(k).map(|byte| i32::from(byte as i8)), |k| bytes(k).map(|byte| e4m3(byte).to_f32()));
    match format {
        Format::Float => dot(*k, |k| [x(k).to_f32(), w(k).to_f32()]),
        Format::WeightOnly | Format::Int4 if size_of::<T>() == 2 => decoded_dot(weight, column, *k, x),
        Format::I8 => scaled((0..*k).map(widened).map(|[a, b]| a * b).sum::<i32>() as f32),
        Format::E4m3Blocks => block_scaled_dot(problem, [row, column], floats),
        _ => scaled(dot(*k, floats)),
    }
}

fn dot(len: usize, pair: impl Fn(usize) -> [f32; 2]) -> f32 {
    (0..len).map(pair).fold(0.0, |sum, [a, b]| fma(a, b, sum))
}

/// The same with each block under its scales, given the `pair` of elements at each K.
fn block_scaled_dot(problem: &Problem, [row, column]: [usize; 2], pair: impl Fn(usize) -> [f32; 2]) -> f32 {
    let Problem { k, epilogue, block_scaling: scaling, .. } = problem;
    let second = column >= epilogue.columns;
    let b_row = b_row(epilogue, column - if second { epilogue.columns } else { 0 }, second);
    dot(scaling.blocks as usize, |block| {
        let first = block * SCALE_BLOCK;
        let sum = dot(SCALE_BLOCK.min(k - first), |i| pair(first + i));
        [sum, scaling.a.at(row, block).load() * scaling.b.at(b_row, block).load()]
    })
}

/// The dot product of a `row` of `weight` with the `k` elements of `input`.
fn decoded_dot<T: Float>(weight: &Weight, row: usize, k: usize, input: impl Fn(usize) -> T) -> f32 {
    let row = weight.row(row);
    (0..weight.units).fold(0.0, |sum, unit| {
        let pairs = row.encoding.decode::<T>(row.load(unit as u32));
        (0..UNIT).fold(sum, |sum, i| match unit * UNIT + i {
            packed if packed < k => {
                fma(input(weight.column(packed)).to_f32(), T::from_word(pairs[i / 2], i % 2), sum)
            }
            _ => sum,
        })
    })
}

pub(super) fn epilogue<T: Float>(params: &Params) {
    let epilogue = &params.problem.epilogue;
    for (element, index) in params.own_elements() {
        let affine = |offset: usize| {
            let bias = epilogue.bias.of::<T>().at(element.column + offset);
            let bias = if epilogue.bias.is_some() { bias.load().to_f32() } else { 0.0 };
            fma(params.product.of().at(index + offset).load(), epilogue.alpha, bias)
        };
        let wide = |matrix: &Matrix| epilogue.window::<f32>(matrix, element, 1).origin;
        let narrow = |matrix: &Matrix| epilogue.window::<T>(matrix, element, 1).origin;
        let mut value = [affine(0)];
        epilogue.activation.apply(&mut value);
        let mut value = if epilogue.gated { value[0] * affine(epilogue.columns) } else { value[0] };
        for i in 0..2 {
            let (matrix, scale) = (&epilogue.addends[i].matrix, epilogue.addends[i].scale);
            if matrix.address.is_some() {
                let term = if matrix.is_f32 { wide(matrix).load() } else { narrow(matrix).load().to_f32() };
                value = fma(term, scale, value);
            }
        }
        let output = &epilogue.output;
        if output.is_f32 { wide(output).store(value) } else { narrow(output).store(T::from_f32(value)) }
    }
}
