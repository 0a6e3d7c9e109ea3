//! The direct convolution, with a thread for each element of the output.

use ferrokern_simt::Float;
use ferrokern_simt::math::fma;

use super::Params;
use crate::parts::schedule::thread_items;
use crate::parts::vectors::load_bits;

/// The operands are `E`.
pub fn run<E: Float, T: Float>(params @ Params { geometry, residual, output, .. }: &Params) {
    let is_i8 = size_of::<E>() == 1;
    for item in thread_items(params.items.count) {
        let (image, pixel, filter) = params.items.place(item);
        let first = params.group_filters.div_rem(filter).0 * params.group_channels;
        let (mut sum, mut exact_sum) = (0.0, 0);
        for row in 0..geometry.window[0] {
            for column in 0..geometry.window[1] {
                let source = geometry.under(geometry.corner(pixel), [row, column]);
                for channel in 0..params.group_channels {
                    let x = load_bits::<E>(
                        params.input.at(image, source, first + channel),
                        geometry.contains(source),
                    );
                    let weight = params.filters.at::<E>(filter, [row, column], channel).load().to_f32();
                    match is_i8 {
                        true => exact_sum += E::from_word(x, 0) as i32 * weight as i32,
                        false => sum = fma(E::from_word(x, 0), weight, sum),
                    }
                }
            }
        }
        if is_i8 {
            sum = exact_sum as f32 * params.input_scale * params.scales.at(filter).load();
        }
        let bias = T::from_word(load_bits::<T>(params.bias.of().at(filter), params.bias.is_some()), 0);
        let term = match params.is_residual_i8 {
            true => residual.at::<i8>(image, pixel, filter).load().to_f32(),
            false => {
                T::from_word(load_bits::<T>(residual.at(image, pixel, filter), residual.address.is_some()), 0)
            }
        };
        let mut result = [sum + bias];
        params.activate(&mut result, &[term]);
        if params.output_factor > 0.0 {
            output.at(image, pixel, filter).store(i8::from_f32(result[0] * params.output_factor));
        } else {
            output.at(image, pixel, filter).store(T::from_f32(result[0]));
        }
    }
}
