//! Both ops are defined by their `f32` arithmetic, so their references are exact. One that is fused with another
//! op inherits its error.

use ferrokern_simt::ScalarKind;

use super::{Dequantize, Quantize, Scales};
use crate::reference::{Expected, Tolerance, fetch};
use crate::{Float, Quantized, Reference, Result, Stream, e4m3};

pub fn quantize<T: Float, Q: Quantized, const R: usize>(
    op: &Quantize<T, R>,
    stream: &Stream,
) -> Result<Reference> {
    let (input, shape) = (fetch(stream, op.input)?, op.input.shape());
    let run_len = op.scales.run_len(shape[R - 1]);
    let fit = |run: &[f32]| {
        // In this order a NaN without a sign is the largest.
        let scales = run.iter().map(|x| (x / Q::MAX_VALUE).abs());
        scales.fold(f32::MIN_POSITIVE, |a, b| std::cmp::max_by(a, b, f32::total_cmp))
    };
    let scales = if op.is_dynamic {
        input.chunks(shape[R - 1].max(1)).flat_map(|row| row.chunks(run_len)).map(fit).collect()
    } else {
        op.scales.fetch(stream)?
    };
    Ok(exactly(input, scales, run_len, &shape, |x, scale| {
        let steps = x * scale.recip().clamp(f32::MIN, f32::MAX);
        match Q::KIND {
            ScalarKind::I8 => (steps.round_ties_even() as i8).into(),
            _ => e4m3::from_f32(steps).into(),
        }
    }))
}

pub fn dequantize<Q: Quantized, T: Float, const R: usize>(
    op: &Dequantize<Q, R>,
    stream: &Stream,
) -> Result<Reference> {
    let (input, scales) = (fetch(stream, op.input)?, op.scales.fetch(stream)?);
    let shape = op.input.shape();
    Ok(exactly(input, scales, op.scales.run_len(shape[R - 1]), &shape, |q, scale| {
        T::from_f32(q * scale).to_f32()
    }))
}

/// The scale of `run` in `row`, of rows of `columns` whose scales each serve `run_len` elements.
fn scale_of(scales: &[f32], [columns, run_len]: [usize; 2], row: usize, run: usize) -> f32 {
    scales[(row * columns.div_ceil(run_len) + run) % scales.len()]
}

/// `convert` takes an element and its scale.
fn exactly(
    input: Vec<f32>,
    scales: Vec<f32>,
    run_len: usize,
    shape: &[usize],
    convert: fn(f32, f32) -> f32,
) -> Reference {
    let columns = shape[shape.len() - 1];
    let row = move |row: usize| {
        let element = |column: usize| {
            let scale = scale_of(&scales, [columns, run_len], row, column / run_len);
            Expected { value: convert(input[row * columns + column], scale).into(), slack: 0.0 }
        };
        (0..columns).map(element).collect()
    };
    Reference { tolerance: Tolerance::None, ..Reference::new(shape, row) }
}

/// The result of another op, `floats`, rounded to `T` and then quantized.
pub fn fused<T: Float, Q: Quantized>(
    floats: Reference,
    scales: Scales,
    is_dynamic: bool,
    stream: &Stream,
) -> Result<Reference> {
    let (calibrated, columns) = ((!is_dynamic).then(|| scales.fetch(stream)).transpose()?, floats.columns);
    let run_len = scales.run_len(columns);
    Ok(Reference::new(&[floats.rows, columns], move |row| {
        let results = (floats.compute)(&[row]).remove(0);
        let scale = |run| calibrated.as_ref().map(|scales| scale_of(scales, [columns, run_len], row, run));
        let runs = results.chunks(run_len).enumerate();
        runs.flat_map(|(run, results)| under_one_scale::<T, Q>(results, scale(run))).collect()
    }))
}

/// Without a `calibrated` scale, one is fitted to the `results`, and carries their error.
fn under_one_scale<T: Float, Q: Quantized>(results: &[Expected], calibrated: Option<f32>) -> Vec<Expected> {
    let (most, is_integer) = (f64::from(Q::MAX_VALUE), Q::KIND == ScalarKind::I8);
    let error = |result: &Expected| result.slack + T::last_place(result.value);
    let (scale, relative_error) = match calibrated {
        Some(scale) => (scale.into(), 0.0),
        None => {
            let largest =
                results.iter().map(|result| result.value.abs()).max_by(f64::total_cmp).unwrap_or(0.0);
            let scale =
                if largest.is_nan() { largest } else { (largest / most).max(f32::MIN_POSITIVE.into()) };
            (scale, results.iter().map(error).fold(0.0, f64::max) / (scale * most))
        }
    };
    let factor = f64::recip(scale).clamp(f32::MIN.into(), f32::MAX.into());
    let q = |result: &Expected| {
        let steps = (result.value * factor).clamp(-most - f64::from(is_integer), most);
        let value = if is_integer && steps.is_nan() { 0.0 } else { steps };
        Expected { value, slack: error(result) * factor.abs() + relative_error * value.abs() }
    };
    results.iter().map(q).collect()
}
