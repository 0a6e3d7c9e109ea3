//! Decodes a unit. Each way gives the format's value in `f32`, rounded once.

use core::array;

use ferrokern_simt::math::{fma, permute_bytes};
use ferrokern_simt::quantized::{decode_bytes, decode_nibbles, pack_scale_zero};
use ferrokern_simt::{Float, ScalarKind, e4m3, f16, thread};

use super::{Affine, Codes, Scaling, UNIT, Unit, Words, byte_place};

/// A unit's values, two in a word.
type Pairs = [u32; UNIT / 2];

/// What a part's planes hold. It fills a word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C, align(4))]
pub struct Encoding {
    /// Of the low and the high plane.
    pub codes: Codes,
    /// Of the coarse and the fine plane.
    pub scaling: Scaling,
    /// The zero point, unless `scaling` has its own.
    pub zero: u16,
}

/// Declares the encodings that have loops of their own, each under the name of a format that has it.
macro_rules! common {
    ($($format:ident: $codes:ident, $scaling:ident;)+) => {
        $(const $format: u32 = Encoding::key(Codes::$codes, Scaling::$scaling);)+

        impl Encoding {
            pub(super) fn is_common(self) -> bool {
                matches!(Self::key(self.codes, self.scaling), $($format)|+)
            }

            /// Calls `run` with this encoding, which is a common one. On a GPU each of those gets a copy of `run`, in
            /// which it is a constant.
            #[inline(always)]
            pub(super) fn specialize(self, mut run: impl FnMut(Self)) {
                // Under nested branches, LLVM would take some of these calls for cold ones, and not inline them.
                match thread::opaque(Self::key(self.codes, self.scaling)) {
                    $($format => run(Self { codes: Codes::$codes, scaling: Scaling::$scaling, ..self }),)+
                    _ => {}
                }
            }
        }
    };
}

common! {
    Q2_K: Bits2, NestedHalves;
    Q3_K: Bits4, SignedHalves;
    Q4_K: Bits4, Nested;
    Q5_K: Bits5, Nested;
    Q6_K: Bits6, SignedHalves;
    Q4_0: Bits4, F16;
    Q4_1: Bits4, F16Offset;
    Q5_0: Bits5, F16;
    Q5_1: Bits5, F16Offset;
    Q8_0: Bits8, F16;
    IQ4_NL: Iq4Nl, F16;
    MXFP4: E2m1, Bf16;
    GPTQ_4_F16: Bits4, F16Zero;
    GPTQ_4_BF16: Bits4, Bf16Zero;
    GPTQ_8: Bits8, F32Zero;
    INT8: Bits8, F32;
    FP8: E4m3, F32;
}

impl Encoding {
    const fn key(codes: Codes, scaling: Scaling) -> u32 {
        16 * codes as u32 + scaling as u32
    }

    pub(crate) fn decode<T: Float>(self, unit @ Unit { words, coarse, fine }: Unit) -> Pairs {
        if let Some(scale_zero) = self.scale_zero::<T>(unit) {
            if self.codes == Codes::Bits4 {
                let nibbles = |(word, byte): (usize, usize)| words[word / 2] >> (4 * (word % 2) + 8 * byte);
                return array::from_fn(|pair| decode_nibbles::<T>(nibbles(byte_place(2 * pair)), scale_zero));
            }
            let bytes = self.codes.unpack(words);
            return array::from_fn(|pair| decode_bytes::<T>(pair_of(bytes, pair), scale_zero));
        }
        let half = |bits: u16| Float::to_f32(f16::from_bits(bits));
        let Affine { zero, scales, offsets } = self.scaling.decode(self.zero, coarse, fine, half);
        if self.codes == Codes::E4m3 {
            thread::keep_branch();
            return array::from_fn(|pair| {
                let (word, byte) = byte_place(2 * pair);
                let widened = e4m3::widen::<f16>(words[word])[byte];
                T::to_word(|i| f16::from_word(widened, i) * e4m3::WIDEN_FACTOR * scales[0])
            });
        }
        let bytes = self.codes.unpack(words);
        if self.scaling.has_offsets() {
            // A byte is also a subnormal `f16`, of 2⁻²⁴ times its value, which one instruction widens.
            return array::from_fn(|pair| {
                // A high nibble stays where it is, which saves its shift.
                let ((word, byte), half) = (byte_place(2 * pair), pair / 8);
                let (codes, scale) = match self.codes {
                    Codes::Bits4 if word % 2 == 1 => (words[word / 2] >> (8 * byte) & 0x00f0_00f0, 1 << 20),
                    _ => (pair_of(bytes, pair) & 0x00ff_00ff, 1 << 24),
                };
                let (codes, scale) = (thread::opaque(codes), scales[half] * scale as f32);
                T::to_word(|i| fma(f16::from_word(codes, i), scale, offsets[half]))
            });
        }
        /// A byte in the lowest bits of this float, 2²³, is added to its value.
        const ANCHOR: u32 = 0x4b00_0000;
        in_pairs::<T>(|k| {
            let (word, byte) = byte_place(k);
            let code = f32::from_bits(permute_bytes(bytes[word], ANCHOR, 0x7650 | byte as u32));
            (code - f32::from_bits(ANCHOR | zero)) * scales[k / 16]
        })
    }

    /// The unit's packed scale and zero point, if `T` holds those and its codes exactly. Then it decodes in pairs.
    fn scale_zero<T: Float>(self, Unit { coarse, fine, .. }: Unit) -> Option<u32> {
        let is_f16 = T::KIND == ScalarKind::F16;
        let [plain, with_zero] =
            if is_f16 { [Scaling::F16, Scaling::F16Zero] } else { [Scaling::Bf16, Scaling::Bf16Zero] };
        let has_seven_bits = self.codes != Codes::Bits8 && self.codes != Codes::Iq4Nl;
        let fits = self.codes != Codes::E4m3 && (is_f16 || T::KIND == ScalarKind::Bf16 && has_seven_bits);
        let packed =
            if self.scaling == plain { pack_scale_zero(T::KIND, self.zero as u8, fine) } else { coarse };
        (fits && (self.scaling == plain || self.scaling == with_zero)).then_some(packed)
    }
}

/// The unpacked codes of a `pair` of values, at the bottom of each half of a word.
fn pair_of(bytes: Words, pair: usize) -> u32 {
    let (word, byte) = byte_place(2 * pair);
    bytes[word] >> (8 * byte)
}

fn in_pairs<T: Float>(value: impl Fn(usize) -> f32) -> Pairs {
    array::from_fn(|pair| T::to_word(|i| value(2 * pair + i)))
}
