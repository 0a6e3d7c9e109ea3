//! The types that weights are stored in.

use ferrokern::{Float, GgufType, bf16, f16};

const BLOCKS: [(&str, GgufType); 12] = [
    ("Q4_0", GgufType::Q4_0),
    ("Q4_1", GgufType::Q4_1),
    ("Q5_0", GgufType::Q5_0),
    ("Q5_1", GgufType::Q5_1),
    ("Q8_0", GgufType::Q8_0),
    ("Q2_K", GgufType::Q2_K),
    ("Q3_K", GgufType::Q3_K),
    ("Q4_K", GgufType::Q4_K),
    ("Q5_K", GgufType::Q5_K),
    ("Q6_K", GgufType::Q6_K),
    ("IQ4_NL", GgufType::IQ4_NL),
    ("MXFP4", GgufType::MXFP4),
];

/// The quantized type that GGUF calls `name`, if it loads.
pub fn blocks(name: &str) -> Option<GgufType> {
    BLOCKS.iter().find(|(known, _)| *known == name).map(|&(_, blocks)| blocks)
}

/// All that load from a GGUF file, for a message.
pub fn gguf_names() -> String {
    format!("{}, {}", BLOCKS.map(|(name, _)| name).join(", "), Format::NAMES)
}

/// A stored type of floats.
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
