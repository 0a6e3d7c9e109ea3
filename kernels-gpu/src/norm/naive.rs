use ferrokern_simt::Float;
use ferrokern_simt::math::reciprocal_sqrt;

use super::Params;
use crate::parts::reduce::compensated_sum;
use crate::parts::schedule::thread_items;

pub fn run<T: Float>(params: &Params) {
    let rows = &params.rows;
    for row in thread_items(rows.space.count) {
        let index = rows.space.index(row);
        let value = |column: usize| {
            let input = rows.input.row::<T>(index).at(column).load().to_f32();
            if !rows.addend.address.is_some() {
                return input;
            }
            T::from_f32(input + rows.addend.row::<T>(index).at(column).load().to_f32()).to_f32()
        };
        let average = |term: &dyn Fn(usize) -> f32| {
            compensated_sum((0..rows.columns).map(term)) * params.inverse_columns
        };
        // Measured from the first element, so that a large common offset does not swamp the sum.
        let origin = if params.centred { value(0) } else { 0.0 };
        let mean = if params.centred { average(&|column| value(column) - origin) } else { 0.0 };
        let deviation = |column: usize| value(column) - origin - mean;
        let scale =
            reciprocal_sqrt(average(&|column| deviation(column) * deviation(column)) + params.epsilon);
        for column in 0..rows.columns {
            let weight = params.weight.of::<T>().at(column).load().to_f32() + params.weight_offset;
            let mut result = deviation(column) * scale * weight;
            if params.bias.is_some() {
                result += params.bias.of::<T>().at(column).load().to_f32();
            }
            if params.sum.address.is_some() {
                params.sum.row::<T>(index).at(column).store(T::from_f32(value(column)));
            }
            rows.output.row::<T>(index).at(column).store(T::from_f32(result));
        }
    }
}
