//! The types that weights are stored in. For every kind of file, this is where stored bytes become a weight's values.

use ferrokern::{Float, bf16, f16};

/// A stored type that loads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    F32,
    F16,
    Bf16,
}

impl Format {
    /// The list for a message.
    pub const NAMES: &str = "F32, F16 or BF16";

    /// The one that a file calls `name`.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "F32" => Some(Self::F32),
            "F16" => Some(Self::F16),
            "BF16" => Some(Self::Bf16),
            _ => None,
        }
    }

    /// The bytes that hold so many `elements`.
    pub fn bytes(self, elements: usize) -> usize {
        match self {
            Self::F32 => 4 * elements,
            Self::F16 | Self::Bf16 => 2 * elements,
        }
    }

    /// Appends the elements in `bytes` to `values`.
    pub fn decode(self, bytes: &[u8], values: &mut Vec<f32>) {
        fn widen<S: Float, const N: usize>(bytes: &[u8], values: &mut Vec<f32>, read: impl Fn([u8; N]) -> S) {
            values.extend(bytes.as_chunks().0.iter().map(|&element| Float::to_f32(read(element))));
        }
        match self {
            Self::F32 => widen(bytes, values, f32::from_le_bytes),
            Self::F16 => widen(bytes, values, f16::from_le_bytes),
            Self::Bf16 => widen(bytes, values, bf16::from_le_bytes),
        }
    }
}
