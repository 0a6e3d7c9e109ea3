use ferrokern_simt::Float;
use ferrokern_simt::math::fma;

use super::{NaiveParams, Problem};
use crate::parts::schedule::thread_items;

pub fn run<T: Float>(params: &NaiveParams) {
    let Problem { a, b, output, batches, .. } = &params.problem;
    for item in thread_items(batches * output.rows * output.columns) {
        let (rest, column) = params.columns.split(item);
        let (batch, row) = params.rows.split(rest);
        let (a_row, b_row) =
            (a.window::<T>(batch, row, 0, [1, 1]).corner, b.window::<T>(batch, column, 0, [1, 1]).corner);
        let mut sum = 0.0;
        for k in 0..a.columns {
            sum = fma(a_row.at(k).load().to_f32(), b_row.at(k).load().to_f32(), sum);
        }
        output.window::<f32>(batch, row, column, [1, 1]).corner.store(sum);
    }
}
