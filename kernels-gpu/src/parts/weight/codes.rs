//! How a unit's quantized values lie in its words.

use core::array;

use ferrokern_simt::math::permute_bytes;

use super::UNIT;

/// The eight words of a unit: four of the low plane, and up to four of the high plane.
pub type Words = [u32; 8];

/// What the entries of IQ4_NL's table are offset by, so that they are unsigned.
pub const IQ4_NL_ZERO: u8 = 128;
/// What [`fp4_pair`] must be multiplied by, as a `bf16`, to give twice the values: 2¹²⁷.
pub const FP4_FACTOR: u16 = 0x7f00;
/// GGUF's non-linear 4-bit values.
const IQ4_NL: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Where each half of a word has the sign and the magnitude of an FP4 value, as the bits of a `bf16`.
const FP4_BITS: u32 = 0x81c0_81c0;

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
    /// FP4, which [`fp4_pair`] unpacks.
    E2m1,
}

/// The word and the byte at which [`Codes::unpack`] leaves the value at `k`.
///
/// Word `w` of a plane of four then has the elements that `mma` expects in lane `4 * row + w`. For 4 bits, each shift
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
    /// The word of a high plane of `bits`, and the shift in it, from which lane `4 * row + w` has its share.
    pub(super) fn high_share(bits: u32, w: u32) -> (u32, u32) {
        let (word, shift) = high_place(bits, 2 * w as usize);
        (word as u32 - 4, shift)
    }

    /// The words that a unit has in the low plane, and in the high one.
    pub fn plane_words(self) -> [u32; 2] {
        // As digits of a number, since a `match` would become a table in memory.
        [if self == Self::Bits2 { 0 } else { 4 }, 0x0044_2102 >> (4 * self as u32) & 0xf]
    }

    /// The rows whose units alternate in the high plane. Narrow ones do in pairs, so that one load brings both.
    pub fn high_rows(self) -> usize {
        if self.plane_words()[1] < 4 { 2 } else { 1 }
    }

    /// The words of a unit of `codes`, each of which fits its bits.
    #[inline]
    pub fn pack(self, codes: &[u8; UNIT]) -> Words {
        // This is `byte_place`, in steps that a CPU takes for four words at once.
        let spread = |pair: usize| {
            let two = u32::from(u16::from_le_bytes(codes.as_chunks().0[pair]));
            (two | two << 8) & 0x00ff_00ff
        };
        let words =
            |first: usize| -> [u32; 4] { array::from_fn(|w| spread(first + w) | spread(first + w + 8) << 8) };
        let (even, odd) = (words(0), words(4));
        let nibbles = |w: usize| even[w] & in_each_byte(4) | (odd[w] & in_each_byte(4)) << 4;
        // Unpacked words `2 * w` and the next lie side by side in the high plane.
        let share = |w: usize, bits: u32, low_bits: u32| {
            let field = |four: u32| four >> low_bits & in_each_byte(bits);
            (field(even[w]) | field(odd[w]) << bits) << high_place(bits, 2 * w).1
        };
        let one_bit = || [share(0, 1, 4) | share(1, 1, 4) | share(2, 1, 4) | share(3, 1, 4), 0, 0, 0];
        let two_bits =
            |from: u32| [share(0, 2, from) | share(1, 2, from), share(2, 2, from) | share(3, 2, from), 0, 0];
        let halve = |four: u32| (four | four >> 4) & 0xff | (four | four >> 4) >> 8 & 0xff00;
        let planes = match self {
            Self::Bits2 => [[0; 4], two_bits(0)],
            Self::Bits4 => [array::from_fn(nibbles), [0; 4]],
            Self::Bits5 => [array::from_fn(nibbles), one_bit()],
            Self::Bits6 => [array::from_fn(nibbles), two_bits(4)],
            Self::Bits8 | Self::E4m3 => [even, odd],
            Self::Iq4Nl => [array::from_fn(|w| halve(even[w]) | halve(odd[w]) << 16), [0; 4]],
            Self::E2m1 => {
                [array::from_fn(|w| pack_fp4([even[w], odd[w], even[w] >> 8, odd[w] >> 8])), [0; 4]]
            }
        };
        array::from_fn(|i| planes[i / 4][i % 4])
    }

    /// A byte for each value, at its [`byte_place`]. A table has been looked up, and its zero point added. It is not
    /// for FP4.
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
            Self::Iq4Nl => array::from_fn(|i| {
                look_up(const { table(IQ4_NL, IQ4_NL_ZERO) }, words[i / 2], 16 * (i as u32 % 2))
            }),
            Self::Bits8 | Self::E4m3 | Self::E2m1 => array::from_fn(|i| words[i / 2 + i % 2 * 4]),
        }
    }
}

/// The word of four pairs of FP4 values, which lie at the bottom of each half of theirs. Like GGUF, it has no -0.
#[inline]
fn pack_fp4(pairs: [u32; 4]) -> u32 {
    let [a, b, c, d] = pairs.map(|nibbles| {
        let magnitudes = nibbles & 0x0007_0007;
        (nibbles & (magnitudes + 0x0007_0007) & 0x0008_0008) << 12 | magnitudes << 6
    });
    a | b >> 3 | c >> 6 | (d & 0x8000_8000) >> 1 | (d & 0x0100_0100) << 5 | (d & 0x00c0_00c0) << 4
}

/// A unit's FP4 values at `2 * pair` and the next place, as tiny `bf16`s: see [`FP4_FACTOR`]. Shifts and masks take
/// half the time of a table.
#[inline]
pub fn fp4_pair(words: Words, pair: usize) -> u32 {
    match (words[pair % 4], pair as u32 / 4) {
        (word, 3) => word << 1 & 0x8000_8000 | word >> 5 & 0x0100_0100 | word >> 4 & 0x00c0_00c0,
        (word, index) => word << (3 * index) & FP4_BITS,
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
                    if codes == E2m1 {
                        let bits = fp4_pair(words, k / 2) >> (16 * (k % 2)) << 16;
                        let twice = f32::from_bits(bits) * f32::from_bits(u32::from(FP4_FACTOR) << 16);
                        let expected =
                            [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12][usize::from(value)];
                        assert_eq!(twice.to_bits(), (expected as f32).to_bits());
                        continue;
                    }
                    let expected = if codes == Iq4Nl {
                        IQ4_NL_ZERO.wrapping_add_signed(IQ4_NL[usize::from(value)])
                    } else {
                        value
                    };
                    assert_eq!(codes.unpack(words)[byte_place(k).0].to_le_bytes()[byte_place(k).1], expected);
                }
            }
        }
    }
}
