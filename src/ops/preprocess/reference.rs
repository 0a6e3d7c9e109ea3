use super::Preprocess;
use crate::ops::image::{self, Pixels};
use crate::reference::{Expected, F32_ROUNDING};
use crate::{Element, Reference, Result, Stream, View};

/// In levels, how far a filter's `f32` result may be off. A result so near a tie may round either way.
const FILTER_ERROR: f64 = 2e-3;

pub fn specify<T: Element>(op: &Preprocess, stream: &Stream, output: View<T, 4>) -> Result<Reference> {
    let (frames, chroma) =
        (Pixels::fetch(stream, op.frames)?, op.chroma().map(|it| Pixels::fetch(stream, it)).transpose()?);
    let &Preprocess { matrix, border, is_cubic, is_antialiased, .. } = op;
    let (source, size, channels) = (image::size(op.frames), image::size(output), output.shape()[3]);
    let ((resized, offsets), normalization, is_bgr) = (op.placement(size), op.normalization(), op.is_bgr());
    let order = op.order(resized);
    let bounds = if size_of::<T>() == 1 { [-128.0, 127.0] } else { [f64::MIN, f64::MAX] };

    let read = move |image: usize, pixel: [usize; 2], colour: usize| match &chroma {
        None => f64::from(frames.at(image, pixel)[if is_bgr { 2 - colour } else { colour }]),
        Some(chroma) => {
            let pair = chroma.at(image, pixel.map(|it| it / 2));
            let terms = [frames.at(image, pixel)[0], pair[0], pair[1], 1.0].into_iter().zip(matrix[colour]);
            terms.map(|(a, b)| f64::from(a) * f64::from(b)).sum::<f64>().clamp(0.0, 255.0)
        }
    };
    let reference = Reference::new(&output.shape(), move |row| {
        let (image, pixel) = image::place(row, size);
        let taps = |axis: usize| {
            let index =
                pixel[axis].checked_add_signed(offsets[axis]).filter(|&index| index < resized[axis])?;
            Some(weights(index, [source[axis], resized[axis]], is_cubic, is_antialiased))
        };
        let taps = taps(order[0]).zip(taps(order[1]));
        let level = |colour: usize| {
            let Some((rows, columns)) = &taps else { return Expected { value: border.into(), slack: 0.0 } };
            as_byte(rows.iter().fold(Expected { value: 0.0, slack: 0.0 }, |sum, &(row, weight)| {
                let value = columns
                    .iter()
                    .map(|&(column, weight)| weight * read(image, order.map(|i| [row, column][i]), colour))
                    .sum();
                let line = Expected { value, slack: 0.0 };
                let line = if is_antialiased { as_byte(line) } else { line };
                Expected {
                    value: sum.value + weight * line.value,
                    slack: sum.slack + weight.abs() * line.slack,
                }
            }))
        };
        let channel = |index: usize| {
            let Some(&[factor, offset]) = normalization.get(index) else {
                return Expected { value: 0.0, slack: 0.0 };
            };
            let Expected { value, slack } = level(index);
            let slack = slack * factor.abs() + 2.0 * F32_ROUNDING * ((value * factor).abs() + offset.abs());
            Expected { value: (value * factor + offset).clamp(bounds[0], bounds[1]), slack }
        };
        (0..channels).map(channel).collect()
    });
    let work = (0..2).map(|axis| 4 * source[axis].div_ceil(resized[axis].max(1))).product();
    Ok(Reference { work, ..reference })
}

fn as_byte(Expected { value, slack }: Expected) -> Expected {
    let [low, value, high] =
        [-1.0, 0.0, 1.0].map(|side| (value + side * (slack + FILTER_ERROR)).round().clamp(0.0, 255.0));
    Expected { value, slack: f64::max(high - value, value - low) }
}

/// The pixels of the `source` under pixel `index` of the `target`, with weights that add up to 1.
fn weights(
    index: usize,
    [source, target]: [usize; 2],
    is_cubic: bool,
    is_antialiased: bool,
) -> Vec<(usize, f64)> {
    let ratio = source as f64 / target as f64;
    let (centre, width) =
        ((index as f64 + 0.5) * ratio - 0.5, if is_antialiased { ratio.max(1.0) } else { 1.0 });
    let (a, support) = (if is_antialiased { -0.5 } else { -0.75 }, width * if is_cubic { 2.0 } else { 1.0 });
    let filter = |x: f64| match is_cubic {
        false => 1.0 - x,
        true if x < 1.0 => (a + 2.0) * x.powi(3) - (a + 3.0) * x.powi(2) + 1.0,
        true => a * (x.powi(3) - 5.0 * x.powi(2) + 8.0 * x - 4.0),
    };
    let taps: Vec<_> = ((centre - support).ceil() as isize..=(centre + support).floor() as isize)
        .filter(|tap| !is_antialiased || (0..source as isize).contains(tap))
        .map(|tap| (tap.clamp(0, source as isize - 1) as usize, filter((tap as f64 - centre).abs() / width)))
        .collect();
    let total: f64 = taps.iter().map(|tap| tap.1).sum();
    taps.into_iter().map(|(pixel, weight)| (pixel, weight / total)).collect()
}
