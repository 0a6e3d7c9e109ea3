//! The weights of a grouped product, in any format.

use ferrokern_kernels::gemm::grouped::MAX_GROUPS;
use ferrokern_kernels::parts::rows::SCALE_BLOCK;

use crate::device::Operand;
use crate::error::Argument;
use crate::ops::axes;
use crate::{Float, QuantizedExperts, QuantizedWeight, Result, View, e4m3};

/// A weight of `[N, K]` for each of 1 to 1024 experts, for [`GroupedLinear`](crate::GroupedLinear) and
/// [`MixtureOfExperts`](crate::MixtureOfExperts). `T` is `f16` or `bf16`, and every last axis is contiguous.
#[derive(Clone, Copy, Debug)]
pub struct ExpertWeights<'a, T: Float> {
    pub(super) stored: Stored<'a, T>,
    pub(super) bias: Option<View<'a, T, 2>>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Stored<'a, T: Float> {
    Float(View<'a, T, 3>),
    BlockScaled(View<'a, e4m3, 3>, View<'a, f32, 3>),
    Quantized(&'a QuantizedExperts<T>),
}

impl<'a, T: Float> ExpertWeights<'a, T> {
    /// 16-bit weights, `[experts, N, K]`.
    pub fn new(weights: impl Into<View<'a, T, 3>>) -> Self {
        Self { stored: Stored::Float(weights.into()), bias: None }
    }

    /// Block-scaled FP8. Each expert has the weight and the scales that
    /// [`QuantizedLinear::block_scaled`](crate::QuantizedLinear::block_scaled) takes.
    pub fn block_scaled(weights: impl Into<View<'a, e4m3, 3>>, scales: impl Into<View<'a, f32, 3>>) -> Self {
        Self { stored: Stored::BlockScaled(weights.into(), scales.into()), bias: None }
    }

    /// Weights in a published format, for a 16-bit input.
    pub fn quantized(weights: &'a QuantizedExperts<T>) -> Self {
        Self { stored: Stored::Quantized(weights), bias: None }
    }

    /// Gives each expert a bias, `[experts, N]`, which is added before the activation.
    #[must_use]
    pub fn bias(self, bias: impl Into<View<'a, T, 2>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// `[experts, N, K]`.
    pub fn shape(&self) -> [usize; 3] {
        match self.stored {
            Stored::Float(weights) => weights.shape(),
            Stored::BlockScaled(weights, _) => weights.shape(),
            Stored::Quantized(weights) => weights.shape(),
        }
    }

    pub(in crate::ops) fn is_block_scaled(&self) -> bool {
        matches!(self.stored, Stored::BlockScaled(..))
    }

    pub(in crate::ops) fn operands(
        &self,
        name: &'static str,
    ) -> impl Iterator<Item = Operand<'a>> + use<'a, T> {
        let stored = match self.stored {
            Stored::Float(weights) => [Some(weights.operand(name)), None],
            Stored::BlockScaled(weights, scales) => [weights.operand(name), scales.operand(name)].map(Some),
            Stored::Quantized(weights) => weights.operands(name),
        };
        stored.into_iter().flatten().chain(self.bias.map(|bias| bias.operand(name)))
    }

    /// Checks them against each other, as the `argument` of a product that may be `gated`.
    pub(in crate::ops) fn check(&self, argument @ Argument(op, name): Argument, gated: bool) -> Result<()> {
        QuantizedWeight::<T>::require_half(op)?;
        let (shape @ [experts, n, k], halves) = (self.shape(), 1 + usize::from(gated));
        // The kernels count columns and steps in 32 bits.
        if !(1..=MAX_GROUPS).contains(&experts) || n.max(k) > 1 << 30 {
            return Err(
                argument.bad_shape(&shape, format!("1 to {MAX_GROUPS} experts, with N and K up to 2³⁰"))
            );
        } else if !n.is_multiple_of(halves) {
            return Err(argument.bad_shape(&shape, "an even N: the gates, then as many values"));
        }
        match self.stored {
            Stored::Float(weights) => axes::require_rows(argument, weights)?,
            Stored::BlockScaled(weights, scales) => {
                let blocks = [experts, halves * (n / halves).div_ceil(SCALE_BLOCK), k.div_ceil(SCALE_BLOCK)];
                Argument(op, "scales").require_shape(&scales.shape(), &blocks, (name, &shape))?;
                axes::require_rows(argument, weights)?
            }
            Stored::Quantized(_) => {}
        }
        let Some(bias) = self.bias else { return Ok(()) };
        Argument(op, "bias").require_shape(&bias.shape(), &[experts, n], (name, &shape))?;
        axes::require_rows(Argument(op, "bias"), bias)
    }
}

/// What a grouped product does to its sums after the bias.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::ops) struct Gating {
    pub activation: crate::Activation,
    pub gated: bool,
    /// That of gpt-oss's clamped SwiGLU, which then stands for the activation.
    pub limit: Option<f32>,
}

impl Gating {
    pub fn check(&self, op: &'static str) -> Result<()> {
        match self.limit {
            Some(limit) if limit.is_nan() || limit <= 0.0 => {
                Err(Argument(op, "limit").bad_value(limit, "one above 0"))
            }
            _ => Ok(()),
        }
    }
}
