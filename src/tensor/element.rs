//! The types that tensors hold.

use std::fmt::Debug;

use half::{bf16, f16};

/// A type that a [`Tensor`](crate::Tensor) can hold. It cannot be implemented outside this crate.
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
    pub trait Element: ferrokern_simt::Scalar {}

    pub trait Float {
        /// Bits of precision, the implicit one included.
        const DIGITS: u32;
        const MIN_NORMAL: f64;
        const LARGEST: f64;
    }
}

impl sealed::Element for i32 {}

/// For lengths, offsets and ids.
impl Element for i32 {
    const NAME: &'static str = "i32";
}

macro_rules! floats {
    ($($float:ident: $narrow:expr;)+) => {$(
        impl sealed::Element for $float {}

        impl Element for $float {
            const NAME: &'static str = stringify!($float);
        }

        impl sealed::Float for $float {
            const DIGITS: u32 = $float::MANTISSA_DIGITS;
            const MIN_NORMAL: f64 = 1.0 / (1u128 << (1 - $float::MIN_EXP)) as f64;
            const LARGEST: f64 = (2.0 - 1.0 / (1 << ($float::MANTISSA_DIGITS - 1)) as f64) * (1u128 << ($float::MAX_EXP - 1)) as f64;
        }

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
