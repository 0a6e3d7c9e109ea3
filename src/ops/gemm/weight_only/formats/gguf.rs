//! GGUF's block formats. A further one needs a row of [`GgufType::facts`] and an arm of [`GgufType::read`].

use std::array;

use bytemuck::{cast, pod_read_unaligned};
use ferrokern_kernels::parts::weight::{Codes, Encoding, IQ4_NL_ZERO, Scaling, UNIT};

use super::Read;

/// A one in each byte. Values are unpacked eight at a time.
const EACH_BYTE: u64 = 0x0101_0101_0101_0101;

/// A quantized type of GGUF tensors, by its name there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, non_camel_case_types)]
pub enum GgufType {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    MXFP4,
}

impl GgufType {
    /// A block's values and bytes, and what it is repacked as.
    const fn facts(self) -> (usize, usize, Codes, Scaling, u8) {
        match self {
            Self::Q4_0 => (32, 18, Codes::Bits4, Scaling::F16, 8),
            Self::Q4_1 => (32, 20, Codes::Bits4, Scaling::F16Offset, 0),
            Self::Q5_0 => (32, 22, Codes::Bits5, Scaling::F16, 16),
            Self::Q5_1 => (32, 24, Codes::Bits5, Scaling::F16Offset, 0),
            Self::Q8_0 => (32, 34, Codes::Bits8, Scaling::F16, 128),
            Self::Q2_K => (256, 84, Codes::Bits2, Scaling::NestedHalves, 0),
            Self::Q3_K => (256, 110, Codes::Bits4, Scaling::SignedHalves, 4),
            Self::Q4_K => (256, 144, Codes::Bits4, Scaling::Nested, 0),
            Self::Q5_K => (256, 176, Codes::Bits5, Scaling::Nested, 0),
            Self::Q6_K => (256, 210, Codes::Bits6, Scaling::SignedHalves, 32),
            Self::IQ4_NL => (32, 18, Codes::Iq4Nl, Scaling::F16, IQ4_NL_ZERO),
            Self::MXFP4 => (32, 17, Codes::E2m1, Scaling::Bf16, 0),
        }
    }

    /// The values in a block.
    pub const fn block_values(self) -> usize {
        self.facts().0
    }

    /// The bytes of a block.
    pub const fn block_bytes(self) -> usize {
        self.facts().1
    }

    pub(super) fn encoding(self) -> Encoding {
        let (_, _, codes, scaling, zero) = self.facts();
        Encoding { codes, scaling, zero: zero.into() }
    }

    /// Unit `j` of a `block`.
    #[inline]
    pub(super) fn read(self, block: &[u8], j: usize) -> Read {
        let half = |at: usize| u16::from_le_bytes([block[at], block[at + 1]]);
        let word = |at: usize| u32::from(half(at)) | u32::from(half(at + 2)) << 16;
        // The first 16 values are the low halves of 16 bytes, and the others their high halves.
        let nibbles = |at: usize| -> [u8; UNIT] {
            let words: [u64; 2] = pod_read_unaligned(&block[at..][..UNIT / 2]);
            cast([words[0], words[1], words[0] >> 4, words[1] >> 4].map(|word| word & (EACH_BYTE * 0xf)))
        };
        // The multiplication moves each of a byte's bits to the top of a byte of its own, the first to the highest.
        let spread =
            |byte: u8| (u64::from(byte).wrapping_mul(0x8040_2010_0804_0201) >> 7 & EACH_BYTE).to_be_bytes();
        let fifth_bits = |at: usize| cast(word(at).to_le_bytes().map(spread));
        // The `bits` from `shift` of each of 32 bytes.
        let fields = |at: usize, shift: usize, bits: u32| -> [u8; UNIT] {
            let words: [u64; 4] = pod_read_unaligned(&block[at..][..UNIT]);
            cast(words.map(|word| word >> shift & (EACH_BYTE * ((1 << bits) - 1))))
        };
        let two_bits = |at: usize| fields(at + j / 4 * UNIT, j % 4 * 2, 2);
        let k_nibbles = |at: usize| fields(at + j / 2 * UNIT, j % 2 * 4, 4);
        match self {
            Self::Q4_0 | Self::IQ4_NL => (nibbles(2), 0, half(0)),
            Self::Q4_1 => (nibbles(4), word(0), 0),
            Self::Q5_0 => (joined(nibbles(6), fifth_bits(2), 4), 0, half(0)),
            Self::Q5_1 => (joined(nibbles(8), fifth_bits(4), 4), word(0), 0),
            Self::Q8_0 => (array::from_fn(|i| block[2 + i] ^ 0x80), 0, half(0)),
            Self::MXFP4 => (nibbles(1), 0, half_of_e8m0(block[0])),
            Self::Q2_K => (two_bits(16), word(80), half(2 * j)),
            Self::Q3_K => {
                let scales = [2 * j, 2 * j + 1].map(|index| q3_k_scale(&block[96..], index));
                (joined(two_bits(32), fields(0, j, 1), 2), half(108).into(), u16::from_le_bytes(scales))
            }
            Self::Q4_K => (k_nibbles(16), word(0), scale_and_minimum(&block[4..], j)),
            Self::Q5_K => {
                (joined(k_nibbles(48), fields(16, j, 1), 4), word(0), scale_and_minimum(&block[4..], j))
            }
            Self::Q6_K => {
                let low = fields(j / 4 * 2 * UNIT + j % 2 * UNIT, j / 2 % 2 * 4, 4);
                (joined(low, two_bits(128), 4), half(208).into(), half(192 + 2 * j))
            }
        }
    }
}

fn joined(low: [u8; UNIT], high: [u8; UNIT], low_bits: u32) -> [u8; UNIT] {
    array::from_fn(|i| low[i] | high[i] << low_bits)
}

/// The bits of the `bf16` 2^(`exponent` - 128). FP4 decodes to twice its values.
pub fn half_of_e8m0(exponent: u8) -> u16 {
    if exponent < 2 { 0x20 << exponent } else { u16::from(exponent - 1) << 7 }
}

/// One of 16 six-bit scales in 12 bytes, as a signed byte.
fn q3_k_scale(bytes: &[u8], index: usize) -> u8 {
    let (low, high) =
        (bytes[index % 8] >> (index / 8 * 4) & 0xf, bytes[8 + index % 4] >> (index / 4 * 2) & 3);
    (low | high << 4).wrapping_sub(32)
}

/// Unit `j`'s six-bit scale and minimum, of the eight pairs in 12 bytes, with a byte for each.
fn scale_and_minimum(bytes: &[u8], j: usize) -> u16 {
    u16::from_le_bytes(match j {
        ..4 => [bytes[j] & 63, bytes[j + 4] & 63],
        _ => [bytes[j + 4] & 0xf | bytes[j - 4] >> 6 << 4, bytes[j + 4] >> 4 | bytes[j] >> 6 << 4],
    })
}
