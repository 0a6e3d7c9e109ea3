use super::{Conv2d, Options};
use crate::ops::gemm::reference::{dot, float_sum, rounded};
use crate::ops::image::{self, Pixels};
use crate::reference::{Expected, F32_ROUNDING, Tolerance, fetch};
use crate::{Element, Float, Reference, Result, Stream, View};

pub fn specify<T: Float, E: Element, O: Element>(
    op: &Conv2d<T, E, O>,
    stream: &Stream,
    output: View<O, 4>,
) -> Result<Reference> {
    let Options {
        sliding,
        groups,
        activation,
        is_residual_early,
        input_scale,
        residual_scale,
        output_scale,
        ..
    } = op.options;
    let (input, filters) = (Pixels::fetch(stream, op.input)?, fetch(stream, op.filters)?);
    let bias = op.options.bias.map(|it| fetch(stream, it)).transpose()?;
    let scales = op.options.filter_scales.map(|it| fetch(stream, it)).transpose()?;
    let residual = op.options.residual.map(|it| fetch(stream, it));
    let residual = residual.or(op.options.i8_residual.map(|it| fetch(stream, it))).transpose()?;
    let ([count, rows, columns, channels], size) = (op.filters.shape(), image::size(output));
    let (len, is_quantized) = (rows * columns * channels, size_of::<O>() == 1);

    let element = move |row: usize, patch: &[f32], filter: usize| {
        let weights = &filters[filter * len..][..len];
        let sum = scales.as_ref().map_or_else(
            || float_sum(false)(patch, weights, [0; 2]),
            |scales| {
                let value =
                    dot(patch, weights).0 * f64::from(input_scale) * f64::from(scales[filter % scales.len()]);
                Expected { value, slack: 4.0 * F32_ROUNDING * value.abs() }
            },
        );
        let add = |sum: Expected, is_due: bool| match residual.as_ref().filter(|_| is_due) {
            Some(terms) => rounded(
                sum.value + f64::from(residual_scale) * f64::from(terms[row * count + filter]),
                sum.slack,
            ),
            None => sum,
        };
        let sum = rounded(sum.value + bias.as_ref().map_or(0.0, |bias| bias[filter].into()), sum.slack);
        let result = add(activation.specify(add(sum, is_residual_early)), !is_residual_early);
        if is_quantized { quantized(result, output_scale.into()) } else { result }
    };
    let reference = Reference::new(&output.shape(), move |row| {
        let ((image, pixel), zeros) = (image::place(row, size), vec![0.0; channels]);
        let mut results = Vec::with_capacity(count);
        for group in 0..groups {
            let own = |place| {
                sliding
                    .read(&input, image, place)
                    .map_or(&zeros[..], |all| &all[group * channels..][..channels])
            };
            let patch: Vec<f32> = sliding.taps(pixel).flat_map(own).copied().collect();
            results.extend(
                (group * count / groups..(group + 1) * count / groups).map(|it| element(row, &patch, it)),
            );
        }
        results
    });
    let tolerance = if is_quantized { Tolerance::SlackAlone } else { Tolerance::OwnSlack };
    Ok(Reference { work: 2 * len, tolerance, ..reference })
}

/// The value over `scale`, which is then rounded to the nearest `i8`.
fn quantized(Expected { value, slack }: Expected, scale: f64) -> Expected {
    let value = if value.is_nan() { 0.0 } else { (value / scale).clamp(-128.0, 127.0) };
    Expected { value, slack: 0.5 + slack / scale + 2.0 * F32_ROUNDING * value.abs() }
}
