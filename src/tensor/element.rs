//! The types that tensors hold.

use std::fmt::Debug;

use half::{bf16, f16};

/// A type that a [`Tensor`](crate::Tensor) can hold: a [`Float`], `u8`, `i8`, [`e4m3`](crate::e4m3), or `i32`
/// for lengths, offsets and ids. It cannot be implemented outside this crate, and the items of its private
/// supertraits are no part of the API.
pub trait Element: sealed::Element + bytemuck::Pod + Debug + PartialEq + Send + Sync {
    /// The type's name, such as `"bf16"`.
    const NAME: &'static str;
}

/// A floating-point [`Element`]: [`f16`](struct@f16), [`bf16`] or `f32`. Kernels compute in `f32`.
pub trait Float: Element + sealed::Float {
    /// Rounds to nearest, ties to even.
    fn from_f32(value: f32) -> Self;
    /// Widens exactly.
    fn to_f32(self) -> f32;
}

pub(crate) mod sealed {
    pub trait Element: ferrokern_simt::Scalar {
        const LARGEST: f64;

        /// Exact.
        fn widen(self) -> f64;
        /// The gap between neighbouring elements at `value`.
        fn last_place(value: f64) -> f64;
    }

    pub trait Float {}
}

macro_rules! integers {
    ($($integer:ident),+) => {$(
        impl sealed::Element for $integer {
            const LARGEST: f64 = $integer::MAX as f64;

            fn widen(self) -> f64 {
                self.into()
            }

            fn last_place(_: f64) -> f64 {
                1.0
            }
        }

        impl Element for $integer {
            const NAME: &'static str = stringify!($integer);
        }
    )+};
}

integers!(u8, i8, i32);

/// The unit in the last place of a float with `digits` bits of precision, whose normal numbers fill `normal`.
pub(super) fn float_last_place(value: f64, digits: u32, normal: [f64; 2]) -> f64 {
    const EXPONENT: u64 = 0x7ff << 52;
    let magnitude = value.abs().max(normal[0]).min(normal[1]);
    f64::from_bits(magnitude.to_bits() & EXPONENT) / f64::from(1 << (digits - 1))
}

macro_rules! floats {
    ($($float:ident: $narrow:expr;)+) => {$(
        impl sealed::Element for $float {
            const LARGEST: f64 =
                (2.0 - 1.0 / (1 << ($float::MANTISSA_DIGITS - 1)) as f64) * (1u128 << ($float::MAX_EXP - 1)) as f64;

            #[inline]
            fn widen(self) -> f64 {
                f32::from(self).into()
            }

            #[inline]
            fn last_place(value: f64) -> f64 {
                const MIN_NORMAL: f64 = 1.0 / (1u128 << (1 - $float::MIN_EXP)) as f64;
                float_last_place(value, $float::MANTISSA_DIGITS, [MIN_NORMAL, Self::LARGEST])
            }
        }

        impl Element for $float {
            const NAME: &'static str = stringify!($float);
        }

        impl sealed::Float for $float {}

        impl Float for $float {
            #[inline]
            fn from_f32(value: f32) -> Self {
                $narrow(value)
            }

            #[inline]
            fn to_f32(self) -> f32 {
                self.into()
            }
        }
    )+};
}

floats! {
    f16: f16::from_f32;
    bf16: bf16::from_f32;
    f32: std::convert::identity;
}
