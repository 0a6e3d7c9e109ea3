//! What happens to the tensor cores' sums before they are stored.

use ferrokern_simt::Float;
use ferrokern_simt::mma::Sums;

use super::Problem;
use crate::parts::fragment;
use crate::parts::schedule::remaining;

/// Adds the bias to a strip that starts at `column`, and applies the activation.
pub fn finish<T: Float>(problem: &Problem, strip: &mut [Sums], column: usize) {
    if problem.bias.is_some() {
        let (bias, columns) =
            (problem.bias.of::<T>().at(column), remaining(column, problem.output.columns, u32::MAX));
        for tile in 0..strip.len() {
            for i in 0..2 {
                let column = fragment::column(tile) + i as u32;
                let value = if column < columns { bias.at(column as usize).load() } else { T::from_f32(0.0) };
                strip[tile][i] += value.to_f32();
                strip[tile][i + 2] += value.to_f32();
            }
        }
    }
    problem.activation.apply(strip.as_flattened_mut());
}
