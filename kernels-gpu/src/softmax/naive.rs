use ferrokern_simt::Float;
use ferrokern_simt::math::{fma, reciprocal};

use super::Params;
use crate::parts::functions::{exp, ln};
use crate::parts::reduce::compensated_sum;
use crate::parts::schedule::thread_items;

pub fn run<T: Float>(params: &Params) {
    let rows = &params.rows;
    for row in thread_items(rows.space.count) {
        let index = rows.space.index(row);
        let score = |column: usize| {
            let input = rows.input.row::<T>(index).at(column).load().to_f32();
            if !rows.addend.address.is_some() {
                return input * params.scale;
            }
            fma(input, params.scale, rows.addend.row::<T>(index).at(column).load().to_f32())
        };
        let largest = (0..rows.columns).map(score).fold(f32::NEG_INFINITY, f32::max);
        let total = compensated_sum((0..rows.columns).map(|column| exp(score(column) - largest)));
        let (log_total, inverse) = (ln(total), reciprocal(total));
        for column in 0..rows.columns {
            let below = score(column) - largest;
            let result = if params.logarithm { below - log_total } else { exp(below) * inverse };
            rows.output.row::<T>(index).at(column).store(T::from_f32(result));
        }
    }
}
