//! The reference of a layer of experts. It rounds wherever the kernels store, so only a value that lies near the middle
//! of two others carries a whole step of slack.

use ferrokern_kernels::parts::rows::SCALE_BLOCK;

use super::choices::{Choices, Router};
use super::{Choice, MixtureOfExperts};
use crate::ops::gemm::grouped::Gating;
use crate::ops::gemm::grouped::reference::{Experts, Row};
use crate::reference::{Expected, F32_ROUNDING, fetch};
use crate::{Float, Quantized, Reference, Result, Stream, View, e4m3};

/// A token costs as much as a whole tile of a dense product, and no tile's edge follows the tokens.
const EDGE_TOKENS: usize = 4;

pub fn specify<T: Float, L: Float>(
    op: &MixtureOfExperts<T, L>,
    stream: &Stream,
    output: View<T, 2>,
) -> Result<Reference> {
    let ([_, k], (local, _), [_, width, hidden]) = (op.pairs(), op.experts(), op.gate_up.shape());
    let choose: Box<dyn Fn(usize) -> Choices + Send + Sync> = match op.choice {
        Choice::Routed(route) => {
            let router = Router::fetch(stream, &route)?;
            Box::new(move |token| router.choose(token))
        }
        Choice::Given(ids, weights) => {
            let (ids, weights) = (stream.download(ids)?, stream.download(weights)?);
            let pair =
                move |pair: usize| (ids[pair] as usize, Expected { value: weights[pair].into(), slack: 0.0 });
            Box::new(move |token| Choices {
                experts: (token * k..(token + 1) * k).map(&pair).collect(),
                is_near_tie: false,
            })
        }
    };
    let products = [
        Experts::fetch(stream, &op.gate_up, op.gating)?,
        Experts::fetch(stream, &op.down, Gating::default())?,
    ];
    let (input, residual) = (fetch(stream, op.input)?, op.residual.map(|it| fetch(stream, it)).transpose()?);
    let columns = output.shape()[1];
    let row = move |token: usize| {
        let (choices, start) =
            (choose(token), |column| residual.as_ref().map_or(0.0, |it| it[token * columns + column]));
        // Each sum has its value, its slack, and the magnitude of its terms.
        let mut sums = Vec::from_iter((0..columns).map(start).map(f64::from).map(|it| [it, 0.0, it.abs()]));
        for (id, weight) in choices.experts.into_iter().filter(|(id, _)| local.contains(id)) {
            let input = Row { values: input[token * hidden..][..hidden].to_vec(), ..Row::default() };
            let Row { values, slack, .. } =
                products.iter().fold(input, |row, product| {
                    stored::<T>(&product.apply(
                        id - local.start,
                        &if product.is_block_scaled() { quantized(row) } else { row },
                    ))
                });
            for ([sum, carried, magnitude], (value, slack)) in
                sums.iter_mut().zip(values.into_iter().zip(slack))
            {
                let [value, slack] = [value, slack].map(f64::from);
                *sum += weight.value * value;
                *carried += weight.value.abs() * slack + weight.slack * (value.abs() + slack);
                *magnitude += (weight.value * value).abs();
            }
        }
        let slack = |carried: f64, magnitude: f64| {
            if choices.is_near_tie {
                f64::from(f32::MAX)
            } else {
                carried + (k + 1) as f64 * F32_ROUNDING * magnitude
            }
        };
        sums.into_iter()
            .map(|[value, carried, magnitude]| Expected { value, slack: slack(carried, magnitude) })
            .collect()
    };
    Ok(Reference { work: 3 * k * width, edge_rows: EDGE_TOKENS, ..Reference::new(&output.shape(), row) })
}

/// `results`, once they are rounded to `T`.
fn stored<T: Float>(results: &[Expected]) -> Row {
    let element = |&Expected { value, slack }: &Expected| {
        let slack = slack + F32_ROUNDING * value.abs();
        let [low, middle, high] =
            [value - slack, value, value + slack].map(|it| T::from_f32(it as f32).to_f32());
        (middle, (high - middle).max(middle - low))
    };
    let (values, slack) = results.iter().map(element).unzip();
    Row { values, slack, scales: Vec::new() }
}

/// `row`, once it is quantized by blocks.
fn quantized(Row { values, mut slack, .. }: Row) -> Row {
    slack.resize(values.len(), 0.0);
    let mut row = Row::default();
    for (values, slack) in values.chunks(SCALE_BLOCK).zip(slack.chunks(SCALE_BLOCK)) {
        // The least, the expected and the largest scale. In this order a NaN without a sign is the largest.
        let scales = [-1.0, 0.0, 1.0].map(|side: f32| {
            let scales =
                values.iter().zip(slack).map(|(x, slack)| (x.abs() + side * slack) / e4m3::MAX_VALUE);
            scales
                .map(|it| if it.is_nan() { it.abs() } else { it })
                .fold(f32::MIN_POSITIVE, |a, b| std::cmp::max_by(a, b, f32::total_cmp))
        });
        let code = |x: f32, scale: f32| f32::from(e4m3::from_f32(x * scale.recip()));
        for (&x, &slack) in values.iter().zip(slack) {
            let (expected, ends) = (code(x, scales[1]), [scales[0], scales[2]]);
            let codes = [x - slack, x + slack].into_iter().flat_map(|x| ends.map(|scale| code(x, scale)));
            let errors = codes.flat_map(|code| ends.map(|scale| (code * scale - expected * scales[1]).abs()));
            row.values.push(expected);
            row.slack.push(errors.fold(0.0, f32::max));
        }
        row.scales.push(scales[1]);
    }
    row
}
