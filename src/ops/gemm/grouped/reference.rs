//! One expert's product with one row.

use std::ops::Range;

use ferrokern_kernels::parts::activation::CLAMPED_SLOPE;
use ferrokern_kernels::parts::rows::SCALE_BLOCK;

use super::weights::Stored;
use super::{ExpertWeights, Gating};
use crate::ops::gemm::quantized::blocks::WeightBlocks;
use crate::ops::gemm::quantized::reference::block_scaled_sum;
use crate::ops::gemm::reference::{dot, float_sum, product, rounded};
use crate::reference::{Expected, fetch};
use crate::{Activation, Arch, Element, Float, Result, Stream};

/// So many of a quantized input's values may be a step off that the sum of those steps would bound nothing. They have
/// independent signs, and few are taken, so the bound is this times the root of their squares.
const FP8_SPREAD: f64 = 3.0;

/// A row of input.
#[derive(Default)]
pub struct Row {
    pub values: Vec<f32>,
    /// One for each block, if the weights are block-scaled.
    pub scales: Vec<f32>,
    /// What each scaled value may be off by. It is empty if they are exact.
    pub slack: Vec<f32>,
}

type Widen = Box<dyn Fn(Range<usize>) -> Vec<f32> + Send + Sync>;

fn widen<E: Element>(values: Vec<E>) -> Widen {
    Box::new(move |range| values[range].iter().map(|it| it.widen() as f32).collect())
}

/// The weights, on the host.
pub struct Experts {
    shape: [usize; 3],
    /// Widens a range of them. All at once would take gigabytes.
    values: Widen,
    scales: Option<Vec<f32>>,
    bias: Option<Vec<f32>>,
    gating: Gating,
    arch: Arch,
}

impl Experts {
    pub fn fetch<T: Float>(stream: &Stream, weights: &ExpertWeights<T>, gating: Gating) -> Result<Self> {
        let (values, scales) = match weights.stored {
            Stored::Float(weights) => (widen(stream.download(weights)?), None),
            Stored::BlockScaled(weights, scales) => {
                (widen(stream.download(weights)?), Some(fetch(stream, scales)?))
            }
            Stored::Quantized(weights) => (widen(weights.dequantize(stream)?), None),
        };
        let bias = weights.bias.map(|bias| fetch(stream, bias)).transpose()?;
        Ok(Self {
            shape: weights.shape(),
            values,
            scales,
            bias,
            gating,
            arch: stream.device().properties().arch,
        })
    }

    pub fn is_block_scaled(&self) -> bool {
        self.scales.is_some()
    }

    /// What `expert` makes of `row`, before that is rounded to the output's type.
    pub fn apply(&self, expert: usize, row: &Row) -> Vec<Expected> {
        let Gating { activation, gated, limit } = self.gating;
        let columns = self.shape[1] >> u32::from(gated);
        let element = |column: usize| {
            let (first, second) =
                (self.affine(expert, column, row), || self.affine(expert, columns + column, row));
            match limit {
                Some(limit) => clamped_swiglu(first, second(), limit.into()),
                None if gated => product(activation.specify(first), second()),
                None => activation.specify(first),
            }
        };
        (0..columns).map(element).collect()
    }

    fn affine(&self, expert: usize, column: usize, row: &Row) -> Expected {
        let [experts, n, k] = self.shape;
        let start = (expert * n + column) * k;
        let weights = &(self.values)(start..start + k)[..];
        let (sum, carried) = match &self.scales {
            None => (
                float_sum(false)(&row.values, weights, [0; 2]),
                dot(&row.slack, &weights[..row.slack.len()]).1,
            ),
            Some(all) => {
                let (line, blocks) =
                    (WeightBlocks::new(n, self.gating.gated).of_row(column), k.div_ceil(SCALE_BLOCK));
                let scales = &all[expert * (all.len() / experts) + line * blocks..][..blocks];
                let terms = row.slack.iter().zip(weights).enumerate();
                let terms = terms
                    .map(|(i, (slack, weight))| f64::from(slack * weight * scales[i / SCALE_BLOCK]).abs());
                let (sum, squares) =
                    terms.fold((0.0f64, 0.0f64), |(sum, squares), term| (sum + term, squares + term * term));
                (
                    block_scaled_sum(&row.values, weights, [&row.scales, scales], self.arch),
                    sum.min(FP8_SPREAD * squares.sqrt()),
                )
            }
        };
        let bias = self.bias.as_ref().map_or(0.0, |bias| bias[expert * n + column].into());
        rounded(sum.value + bias, sum.slack + carried)
    }
}

fn clamped_swiglu(gate: Expected, up: Expected, limit: f64) -> Expected {
    let slope = f64::from(CLAMPED_SLOPE);
    let Expected { value, slack } = Activation::Silu
        .specify(rounded(slope * gate.value.clamp(f64::NEG_INFINITY, limit), slope * gate.slack));
    let up = rounded(up.value.clamp(-limit, limit) + 1.0, up.slack);
    product(Expected { value: value / slope, slack: slack / slope }, up)
}
