//! The activation functions that ops can apply last.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use ferrokern_kernels::parts::activation::Activation as OnDevice;

use crate::reference::{Expected, F32_ROUNDING};

/// A function applied to each element. NaN stays NaN, and no finite value becomes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `x`.
    #[default]
    Identity,
    /// `max(x, 0)`.
    Relu,
    /// `x · Φ(x)`, with the normal distribution's Φ, as in BERT.
    Gelu,
    /// GELU's approximation by tanh, as in GPT-2.
    GeluTanh,
    /// `x / (1 + e⁻ˣ)`.
    Silu,
    /// `tanh x`.
    Tanh,
    /// `1 / (1 + e⁻ˣ)`.
    Sigmoid,
}

impl Activation {
    pub(crate) fn on_device(self) -> OnDevice {
        match self {
            Self::Identity => OnDevice::Identity,
            Self::Relu => OnDevice::Relu,
            Self::Gelu => OnDevice::Gelu,
            Self::GeluTanh => OnDevice::GeluTanh,
            Self::Silu => OnDevice::Silu,
            Self::Tanh => OnDevice::Tanh,
            Self::Sigmoid => OnDevice::Sigmoid,
        }
    }

    /// Whether rounding before it gives the same as rounding after it.
    pub(crate) fn commutes_with_rounding(self) -> bool {
        matches!(self, Self::Identity | Self::Relu)
    }

    /// The function of an argument that has its own slack.
    pub(crate) fn specify(self, Expected { value: x, slack }: Expected) -> Expected {
        let value = match self {
            Self::Identity => x,
            Self::Relu if x < 0.0 => 0.0,
            Self::Relu => x,
            Self::Gelu => x * libm::erfc(-x * FRAC_1_SQRT_2) / 2.0,
            Self::GeluTanh => x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()) / 2.0,
            Self::Silu => x / (1.0 + (-x).exp()),
            Self::Tanh => x.tanh(),
            Self::Sigmoid => (1.0 + (-x).exp()).recip(),
        };
        // No function here is steeper than 1.13. Past 16 they are all flat or straight, and exact.
        let roundings = match self {
            Self::Identity | Self::Relu => 0.0,
            Self::Sigmoid => 4.0,
            _ => 8.0 * x.abs().min(16.0),
        };
        Expected { value, slack: 1.13 * slack + roundings * F32_ROUNDING }
    }
}
