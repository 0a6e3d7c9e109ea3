//! How a unit's quantized values lie in its words.

use core::array;

use ferrokern_simt::math::permute_bytes;

use super::UNIT;

/// The eight words of a unit: four of the low plane, and up to four of the high plane.
pub type Words = [u32; 8];

/// What the entries of IQ4_NL's table are offset by, so that they are unsigned.
pub const IQ4_NL_ZERO: u8 = 128;
/// The same for FP4. Its entries then fit the fraction of a `bf16`.
pub const E2M1_ZERO: u8 = 16;
/// GGUF's non-linear 4-bit values.
const IQ4_NL: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the values of FP4.
const E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The kind of a weight's quantized values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Codes {
    /// Unsigned, and all in the high plane.
    Bits2,
    /// Unsigned.
    #[default]
    Bits4,
    /// The same, with one more bit in the high plane.
    Bits5,
    /// The same, with two.
    Bits6,
    /// Unsigned bytes.
    Bits8,
    /// FP8.
    E4m3,
    /// Four bits that index a table.
    Iq4Nl,
    /// The same for FP4.
    E2m1,
}

/// The word and the byte at which [`Codes::unpack`] leaves the value at `k`.
///
/// For 4 bits, word `w` of the plane then has the elements that `mma` expects in lane `4 * row + w`, so that each shift
/// by four bits gives an operand.
pub const fn byte_place(k: usize) -> (usize, usize) {
    (k % 8 / 2 * 2 + k / 8 % 2, k % 2 * 2 + k % UNIT / 16)
}

/// `bits` ones at the bottom of each byte.
const fn in_each_byte(bits: u32) -> u32 {
    ((1 << bits) - 1) * 0x0101_0101
}

/// The word of a high plane of `bits`, and the shift in it, that go with unpacked word `index`.
const fn high_place(bits: u32, index: usize) -> (usize, u32) {
    (4 + index * bits as usize / 8, index as u32 * bits % 8)
}

impl Codes {
    /// The words that a unit has in the low plane, and in the high one.
    pub fn plane_words(self) -> [u32; 2] {
        // As digits of a number, since a `match` would become a table in memory.
        [if self == Self::Bits2 { 0 } else { 4 }, 0x0044_2102 >> (4 * self as u32) & 0xf]
    }

    /// The words of a unit of `codes`, each of which fits its bits.
    #[inline]
    pub fn pack(self, codes: &[u8; UNIT]) -> Words {
        let (mut bytes, mut words) = ([0u32; 8], [0; 8]);
        (0..UNIT).for_each(|k| bytes[byte_place(k).0] |= u32::from(codes[k]) << (8 * byte_place(k).1));
        let [low, high] = self.plane_words();
        for (index, four) in bytes.into_iter().enumerate() {
            match self {
                Self::Bits8 | Self::E4m3 => words[index] = four,
                Self::Iq4Nl | Self::E2m1 => {
                    let pairs = four | four >> 4;
                    words[index / 2] |= (pairs & 0xff | pairs >> 8 & 0xff00) << (16 * (index % 2));
                }
                _ => {
                    let (word, shift) = high_place(high, index);
                    words[index / 2] |= (four & in_each_byte(low)) << (4 * (index % 2));
                    words[word] |= (four >> low & in_each_byte(high)) << shift;
                }
            }
        }
        words
    }

    /// A byte for each value, at its [`byte_place`]. A table has been looked up, and its zero point added.
    #[inline]
    pub fn unpack(self, words: Words) -> Words {
        let low = |index: usize| words[index / 2] >> (4 * (index % 2)) & in_each_byte(4);
        let high = |bits: u32, index: usize| {
            let (word, shift) = high_place(bits, index);
            words[word] >> shift & in_each_byte(bits)
        };
        match self {
            Self::Bits4 => array::from_fn(low),
            Self::Bits2 => array::from_fn(|i| high(2, i)),
            Self::Bits5 => array::from_fn(|i| low(i) | high(1, i) << 4),
            Self::Bits6 => array::from_fn(|i| low(i) | high(2, i) << 4),
            Self::Bits8 | Self::E4m3 => words,
            Self::Iq4Nl | Self::E2m1 => {
                let table = if self == Self::Iq4Nl {
                    const { table(IQ4_NL, IQ4_NL_ZERO) }
                } else {
                    const { table(E2M1, E2M1_ZERO) }
                };
                array::from_fn(|i| look_up(table, words[i / 2], 16 * (i as u32 % 2)))
            }
        }
    }
}

const fn table(values: [i8; 16], zero: u8) -> [u32; 4] {
    let (mut words, mut i) = ([0; 4], 0);
    while i < 16 {
        words[i / 4] |= (zero.wrapping_add_signed(values[i]) as u32) << (8 * (i % 4));
        i += 1;
    }
    words
}

/// The bytes of `table` that the four `nibbles` from bit `shift` index. Both halves of a word share the masking.
fn look_up([a, b, c, d]: [u32; 4], nibbles: u32, shift: u32) -> u32 {
    let [within_half, of_halves] =
        [nibbles & 0x7777_7777, 0x3210_3210 | nibbles >> 1 & 0x4444_4444].map(|it| it >> shift);
    let (first, second) = (permute_bytes(a, b, within_half), permute_bytes(c, d, within_half));
    permute_bytes(first, second, of_halves)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packed_codes_unpack_and_fill_only_their_planes() {
        use Codes::*;
        for (codes, bits) in
            [(Bits2, 2), (Bits4, 4), (Bits5, 5), (Bits6, 6), (Bits8, 8), (E4m3, 8), (Iq4Nl, 4), (E2m1, 4)]
        {
            let [low, high] = codes.plane_words().map(|words| words as usize);
            assert_eq!(low + high, bits);
            for seed in 0..256 {
                let values: [u8; UNIT] = array::from_fn(|k| ((seed + k * k * 7 + k) % (1 << bits)) as u8);
                let words = codes.pack(&values);
                assert!(words[low..4].iter().chain(&words[4 + high..]).all(|&word| word == 0));
                for (k, value) in values.into_iter().enumerate() {
                    let expected = match codes {
                        Iq4Nl => IQ4_NL_ZERO.wrapping_add_signed(IQ4_NL[usize::from(value)]),
                        E2m1 => E2M1_ZERO.wrapping_add_signed(E2M1[usize::from(value)]),
                        _ => value,
                    };
                    assert_eq!(codes.unpack(words)[byte_place(k).0].to_le_bytes()[byte_place(k).1], expected);
                }
            }
        }
    }
}
