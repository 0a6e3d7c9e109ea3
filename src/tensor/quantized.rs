//! The 8-bit element types of quantized tensors.

use std::fmt;

use ferrokern_simt::{Scalar, ScalarKind};

use super::element::{Element, float_last_place, sealed};

/// An 8-bit [`Element`] that stands for its value times a scale: `i8` or [`e4m3`].
pub trait Quantized: Element {
    /// The largest value: 127 or 448.
    const MAX_VALUE: f32;
}

/// An 8-bit float: a sign, four bits of exponent and three of fraction. It is PyTorch's `float8_e4m3fn`.
///
/// Its values run from 2⁻⁹ to 448. It has NaN, but no infinity.
///
/// ```
/// use ferrokern::e4m3;
///
/// assert_eq!(e4m3::from_f32(0.3).to_f32(), 0.3125);
/// assert_eq!(e4m3::from_f32(f32::INFINITY), e4m3::from_bits(0x7e));
/// ```
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
#[allow(non_camel_case_types)]
pub struct e4m3(u8);

impl e4m3 {
    /// The value with these bits.
    pub const fn from_bits(bits: u8) -> Self {
        Self(bits)
    }

    /// Its bits.
    pub const fn to_bits(self) -> u8 {
        self.0
    }

    /// Rounds to nearest, ties to even. Anything larger than 448, infinity too, becomes that.
    #[inline]
    pub const fn from_f32(value: f32) -> Self {
        Self(ferrokern_simt::e4m3::nearest(value).0)
    }

    /// Widens exactly.
    #[inline]
    pub const fn to_f32(self) -> f32 {
        let half = half::f16::from_bits(ferrokern_simt::e4m3::as_halves(self.0 as u32, 0) as u16);
        half.to_f32_const() * ferrokern_simt::e4m3::HALF_FACTOR
    }
}

/// As for other floats, NaN equals nothing, and the two zeros are equal.
impl PartialEq for e4m3 {
    fn eq(&self, other: &Self) -> bool {
        self.to_f32() == other.to_f32()
    }
}

impl fmt::Debug for e4m3 {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.to_f32().fmt(f)
    }
}

impl From<e4m3> for f32 {
    fn from(value: e4m3) -> f32 {
        value.to_f32()
    }
}

// SAFETY: it is a transparent `u8`.
unsafe impl bytemuck::Zeroable for e4m3 {}
// SAFETY: it is a transparent `u8`, and any bits are a value.
unsafe impl bytemuck::Pod for e4m3 {}

impl Scalar for e4m3 {
    const KIND: ScalarKind = ScalarKind::E4m3;
}

impl sealed::Element for e4m3 {
    const LARGEST: f64 = Self::MAX_VALUE as f64;

    #[inline]
    fn widen(self) -> f64 {
        self.to_f32().into()
    }

    fn last_place(value: f64) -> f64 {
        float_last_place(value, 4, [1.0 / 64.0, Self::LARGEST])
    }
}

impl Element for e4m3 {
    const NAME: &'static str = "e4m3";
}

impl Quantized for e4m3 {
    const MAX_VALUE: f32 = <ferrokern_simt::e4m3 as ferrokern_simt::Quantized>::LARGEST;
}

impl Quantized for i8 {
    const MAX_VALUE: f32 = <i8 as ferrokern_simt::Quantized>::LARGEST;
}
