//! Scales in the type that a checkpoint has them in.

use crate::{bf16, f16};

/// The scales of a [`StoredWeight`](crate::StoredWeight). A slice of any of these types converts into it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum StoredScales<'a> {
    F16(&'a [f16]),
    Bf16(&'a [bf16]),
    F32(&'a [f32]),
}

macro_rules! conversions {
    ($($variant:ident: $type:ty),+) => {$(
        impl<'a> From<&'a [$type]> for StoredScales<'a> {
            fn from(scales: &'a [$type]) -> Self {
                Self::$variant(scales)
            }
        }
    )+};
}
conversions!(F16: f16, Bf16: bf16, F32: f32);

impl StoredScales<'_> {
    pub(super) fn len(self) -> usize {
        match self {
            Self::F16(scales) => scales.len(),
            Self::Bf16(scales) => scales.len(),
            Self::F32(scales) => scales.len(),
        }
    }

    /// One scale, and its bits if it has 16.
    pub(super) fn get(self, index: usize) -> (f32, u16) {
        match self {
            Self::F16(scales) => (scales[index].to_f32(), scales[index].to_bits()),
            Self::Bf16(scales) => (scales[index].to_f32(), scales[index].to_bits()),
            Self::F32(scales) => (scales[index], 0),
        }
    }
}
