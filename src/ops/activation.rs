//! The activation functions that ops can apply last.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
use std::hash::{Hash, Hasher};
use std::mem::{self, Discriminant};

use ferrokern_kernels::parts::activation::Activation as OnDevice;

use crate::reference::{Expected, F32_ROUNDING};

/// A function applied to each element. NaN stays NaN, and no finite value becomes it.
#[derive(Clone, Copy, Debug, Default)]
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
    /// `min(max(x, 0), 6)`.
    Relu6,
    /// `x`, times this slope if it is negative. PyTorch's default is 0.01.
    LeakyRelu(f32),
    /// `x · min(max(x + 3, 0), 6) / 6`.
    HardSwish,
    /// `x / (1 + exp(-1.702 x))`, as in CLIP.
    QuickGelu,
}

impl PartialEq for Activation {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Activation {}

impl Hash for Activation {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

impl Activation {
    /// Slopes are compared by their bits.
    fn key(self) -> (Discriminant<Self>, u32) {
        (mem::discriminant(&self), if let Self::LeakyRelu(slope) = self { slope.to_bits() } else { 0 })
    }

    pub(crate) fn on_device(self) -> OnDevice {
        match self {
            Self::Identity => OnDevice::IDENTITY,
            Self::Relu => OnDevice::RELU,
            Self::Gelu => OnDevice::GELU,
            Self::GeluTanh => OnDevice::GELU_TANH,
            Self::Silu => OnDevice::SILU,
            Self::Tanh => OnDevice::TANH,
            Self::Sigmoid => OnDevice::SIGMOID,
            Self::Relu6 => OnDevice::RELU6,
            Self::LeakyRelu(slope) => OnDevice::leaky_relu(slope),
            Self::HardSwish => OnDevice::HARD_SWISH,
            Self::QuickGelu => OnDevice::QUICK_GELU,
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
            Self::Relu6 => x.clamp(0.0, 6.0),
            Self::LeakyRelu(slope) if x < 0.0 => x * f64::from(slope),
            Self::LeakyRelu(_) => x,
            Self::HardSwish => x * (x + 3.0).clamp(0.0, 6.0) / 6.0,
            Self::QuickGelu => x / (1.0 + (-1.702 * x).exp()),
        };
        let steepest = match self {
            Self::LeakyRelu(slope) => f64::from(slope).abs().max(1.0),
            Self::HardSwish => 1.5,
            _ => 1.13,
        };
        // Past 16 the curved ones are all flat or straight, and exact.
        let roundings = match self {
            Self::Identity | Self::Relu | Self::Relu6 => 0.0,
            Self::LeakyRelu(_) => value.abs(),
            Self::Sigmoid => 4.0,
            _ => 8.0 * x.abs().min(16.0),
        };
        Expected { value, slack: steepest * slack + roundings * F32_ROUNDING }
    }
}
