use ferrokern_simt::Float;
use ferrokern_simt::math::reciprocal_sqrt;

use super::Params;
use crate::parts::schedule::thread_items;

/// Kahan's sum. Terms of few digits round the same way again and again, so a plain one drifts in a long row.
fn sum(terms: impl Iterator<Item = f32>) -> f32 {
    let add = |(total, excess): (f32, f32), term: f32| {
        let next = total + (term - excess);
        (next, (next - total) - (term - excess))
    };
    terms.fold((0.0, 0.0), add).0
}

pub fn run<T: Float>(params: &Params) {
    for row in thread_items(params.space.count) {
        let index = params.space.index(row);
        let value = |column: usize| {
            let input = params.input.row::<T>(index).at(column).load().to_f32();
            if !params.residual.address.is_some() {
                return input;
            }
            T::from_f32(input + params.residual.row::<T>(index).at(column).load().to_f32()).to_f32()
        };
        let average =
            |term: &dyn Fn(usize) -> f32| sum((0..params.columns).map(term)) * params.inverse_columns;
        // Measured from the first element, so that a large common offset does not swamp the sum.
        let origin = value(0);
        let mean = average(&|column| value(column) - origin);
        let deviation = |column: usize| value(column) - origin - mean;
        let scale =
            reciprocal_sqrt(average(&|column| deviation(column) * deviation(column)) + params.epsilon);
        for column in 0..params.columns {
            let mut result = deviation(column) * scale * params.weight.of::<T>().at(column).load().to_f32();
            if params.bias.is_some() {
                result += params.bias.of::<T>().at(column).load().to_f32();
            }
            params.output.row::<T>(index).at(column).store(T::from_f32(result));
        }
    }
}
