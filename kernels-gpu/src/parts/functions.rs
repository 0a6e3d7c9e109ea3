//! Elementary functions, built from the hardware's `exp2` and reciprocal.

use core::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use ferrokern_simt::Float;
use ferrokern_simt::math::{exp2, fma, reciprocal};

/// `coefficients` run from the highest power down.
pub fn polynomial(x: f32, coefficients: &[f32]) -> f32 {
    (1..coefficients.len()).fold(coefficients[0], |sum, i| fma(sum, x, coefficients[i]))
}

/// e^`x`, whose error grows with `x` as that of a rounded `x` would.
pub fn exp(x: f32) -> f32 {
    exp2(LOG2_E * x)
}

/// The natural logarithm of zero, NaN or a positive normal number.
pub fn ln(x: f32) -> f32 {
    // x = 2^exponent · mantissa, with the mantissa within a factor of √2 of one.
    let exponent = x.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
    let mantissa = f32::from_bits(x.to_bits().wrapping_sub((exponent << 23) as u32));
    let ratio = (mantissa - 1.0) * reciprocal(mantissa + 1.0);
    let series = polynomial(ratio * ratio, &[2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0]);
    let limit = if x == 0.0 { f32::NEG_INFINITY } else { x };
    if x > 0.0 { fma(exponent as f32, LN_2, ratio * series) } else { limit }
}

/// The hyperbolic tangent, with a relative error too small to show in a `T`.
pub fn tanh<T: Float>(x: f32) -> f32 {
    // Near zero this form cancels, so a series takes over. Each bound is where the two errors are equal.
    let far = fma(-2.0, reciprocal(1.0 + exp2(2.0 * LOG2_E * x)), 1.0);
    let (bound, near) = if size_of::<T>() == 4 {
        let terms = [-1382.0 / 155925.0, 62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0];
        (0.45, fma(x * x * x, polynomial(x * x, &terms), x))
    } else {
        (0.01, x)
    };
    if x.abs() < bound { near } else { far }
}
