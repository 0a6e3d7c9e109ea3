//! Activation functions, accurate to a few units in the last place of their argument.

use core::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use ferrokern_simt::math::{exp2, fma, fma_saturating, max_or_nan, reciprocal};
use ferrokern_simt::thread::keep_branch;

use super::functions::polynomial;

/// With this factor inside the sigmoid, SiLU approximates GELU.
pub const CLAMPED_SLOPE: f32 = 1.702;

/// The function that an op applies last. It is one word, so that the kernels' parameters stay small: a function's
/// number, or else the bits of a leaky ReLU's slope.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Activation(u32);

#[allow(missing_docs)]
impl Activation {
    pub const IDENTITY: Self = Self(0);
    pub const RELU: Self = Self(1);
    pub const GELU: Self = Self(2);
    pub const GELU_TANH: Self = Self(3);
    pub const SILU: Self = Self(4);
    pub const TANH: Self = Self(5);
    pub const SIGMOID: Self = Self(6);
    pub const RELU6: Self = Self(7);
    pub const HARD_SWISH: Self = Self(8);
    pub const QUICK_GELU: Self = Self(9);

    /// The functions' numbers are the bits of 0 and of the least subnormals, so those slopes become -0.
    pub fn leaky_relu(slope: f32) -> Self {
        Self(if slope.to_bits() > Self::QUICK_GELU.0 { slope } else { -0.0 }.to_bits())
    }

    /// Applies the function to many values for the price of one branch.
    pub(crate) fn apply(self, values: &mut [f32]) {
        self.dispatch::<false>(values);
    }

    /// A quicker [`apply`](Self::apply) for an even number of values: see [`logistic_pair`].
    pub(crate) fn apply_in_pairs(self, values: &mut [f32]) {
        self.dispatch::<true>(values);
    }

    fn dispatch<const PAIRED: bool>(self, values: &mut [f32]) {
        match self {
            Self::IDENTITY => {}
            Self::RELU => map(values, |x| max_or_nan(x, 0.0)),
            Self::GELU => map(values, gelu),
            Self::GELU_TANH => weigh::<PAIRED>(values, gelu_tanh_exponent),
            Self::SILU => weigh::<PAIRED>(values, |x| -LOG2_E * x),
            Self::TANH => map(values, tanh),
            Self::SIGMOID => map(values, |x| logistic(-LOG2_E * x)),
            Self::RELU6 => map(values, |x| -max_or_nan(-max_or_nan(x, 0.0), -6.0)),
            Self::HARD_SWISH => map(values, |x| x * fma_saturating(x, 1.0 / 6.0, 0.5)),
            Self::QUICK_GELU => weigh::<PAIRED>(values, |x| -CLAMPED_SLOPE * LOG2_E * x),
            Self(slope) => map(values, |x| if x < 0.0 { x * f32::from_bits(slope) } else { x }),
        }
    }
}

/// The gate of gpt-oss's SwiGLU: `g · sigmoid(1.702 g)`, where `g` is at most `limit`.
pub(crate) fn clamped_gate(x: f32, limit: f32) -> f32 {
    let gate = -max_or_nan(-x, -limit);
    gate * logistic(-CLAMPED_SLOPE * LOG2_E * gate)
}

/// What that gate multiplies: one more than `x`, which is first clamped to ±`limit`.
pub(crate) fn clamped_value(x: f32, limit: f32) -> f32 {
    1.0 - max_or_nan(-max_or_nan(x, -limit), -limit)
}

fn map(values: &mut [f32], function: impl Fn(f32) -> f32) {
    keep_branch();
    for value in values {
        *value = function(*value);
    }
}

/// 1 / (1 + 2^`exponent`), which goes to 0 or 1 at the extremes and never to NaN.
fn logistic(exponent: f32) -> f32 {
    reciprocal(1.0 + exp2(exponent))
}

/// Multiplies each value by the [`logistic`] function of its `exponent`.
fn weigh<const PAIRED: bool>(values: &mut [f32], exponent: impl Fn(f32) -> f32) {
    if !PAIRED {
        return map(values, |x| x * logistic(exponent(x)));
    }
    keep_branch();
    for pair in 0..values.len() / 2 {
        let (a, b) = (values[2 * pair], values[2 * pair + 1]);
        let [for_a, for_b] = logistic_pair([exponent(a), exponent(b)]);
        (values[2 * pair], values[2 * pair + 1]) = (a * for_a, b * for_b);
    }
}

/// Two [`logistic`]s that share one reciprocal. That takes three instructions of the special function unit in place
/// of four, and that unit limits an epilogue.
///
/// It is an ulp or two less exact, and gives 0 below 2⁻⁵⁹. A NaN gives 0 too, and does not affect the other result.
fn logistic_pair(exponents: [f32; 2]) -> [f32; 2] {
    // This clamp keeps the product of the denominators finite.
    const LARGEST_EXPONENT: f32 = 60.0;
    const FLOOR: f32 = 1.0 / (1u64 << 59) as f32;
    // This biases the result upwards, so that one near 1 saturates to exactly 1.
    const NEARLY_ONE: f32 = 1.0 - f32::EPSILON;
    let [a, b] = exponents.map(|exponent| fma(exp2(exponent.min(LARGEST_EXPONENT)), NEARLY_ONE, NEARLY_ONE));
    let inverse = reciprocal(a * b);
    [fma_saturating(inverse, b, -FLOOR), fma_saturating(inverse, a, -FLOOR)]
}

/// The normal distribution's tail is Abramowitz and Stegun's formula 7.1.26, good to 10^-7.
fn gelu(x: f32) -> f32 {
    const COEFFICIENTS: [f32; 5] = [0.530_702_7, -0.726_576, 0.710_706_9, -0.142_248_37, 0.127_414_8];
    let t = reciprocal(fma(x.abs(), 0.327_591_1 * FRAC_1_SQRT_2, 1.0));
    let tail = polynomial(t, &COEFFICIENTS) * t * exp2(x * x * (-0.5 * LOG2_E));
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

/// (1 + tanh u) / 2 is the logistic function of 2u, which does not cancel for negative u.
fn gelu_tanh_exponent(x: f32) -> f32 {
    const LINEAR: f32 = -2.0 * LOG2_E * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    x * fma(x * x, 0.044_715 * LINEAR, LINEAR)
}

/// The closed form cancels near zero, so the Taylor series takes over there.
fn tanh(x: f32) -> f32 {
    const SERIES: [f32; 7] = [
        21844.0 / 6_081_075.0,
        -1382.0 / 155_925.0,
        62.0 / 2835.0,
        -17.0 / 315.0,
        2.0 / 15.0,
        -1.0 / 3.0,
        1.0,
    ];
    let (near, far) = (x * polynomial(x * x, &SERIES), fma(-2.0, logistic(2.0 * LOG2_E * x.abs()), 1.0));
    if x.abs() < 0.4 { near } else { far.copysign(x) }
}
