//! Decodes a unit. Each way gives the format's value in `f32`, rounded once.

use core::array;

use ferrokern_simt::math::{fma, permute_bytes};
use ferrokern_simt::quantized::{decode_bytes, decode_nibbles, multiply_bf16_pairs, pack_scale_zero};
use ferrokern_simt::{Float, ScalarKind, bf16, e4m3, f16, mma, thread, warp};

use super::{Affine, Codes, FP4_FACTOR, Scaling, UNIT, Unit, Words, byte_place, fp4_pair};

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

    pub(crate) fn decode<T: Float>(self, Unit { words, coarse, fine }: Unit) -> Pairs {
        let by = |method: Method| {
            let decoder = Decoder { encoding: self, method };
            decoder.pairs::<T, _>(words, decoder.factors::<T>(coarse, fine), array::from_fn(|pair| pair))
        };
        match self.method::<T>() {
            Method::InPairs => by(Method::InPairs),
            Method::Fp4 => by(Method::Fp4),
            Method::Fp8 => {
                thread::keep_branch();
                by(Method::Fp8)
            }
            Method::Fused => by(Method::Fused),
            Method::Subtracting => by(Method::Subtracting),
        }
    }

    /// The quickest way for a product. It may lose the sign of a zero, and gives NaN for an infinite scale.
    pub(crate) fn for_products<T: Float>(self) -> Decoder {
        // With such a scale, its product with the zero point is exact, and so serves as an offset.
        let is_short = self.scaling == Scaling::F16 || self.scaling == Scaling::SignedHalves;
        let method = match self.method::<T>() {
            Method::Subtracting if is_short => Method::Fused,
            method => method,
        };
        Decoder { encoding: self, method }
    }

    fn method<T: Float>(self) -> Method {
        let is_f16 = T::KIND == ScalarKind::F16;
        let [plain, with_zero] =
            if is_f16 { [Scaling::F16, Scaling::F16Zero] } else { [Scaling::Bf16, Scaling::Bf16Zero] };
        let has_seven_bits = self.codes != Codes::Bits8 && self.codes != Codes::Iq4Nl;
        let fits = is_f16 || T::KIND == ScalarKind::Bf16 && has_seven_bits;
        match self.codes {
            Codes::E2m1 => Method::Fp4,
            Codes::E4m3 => Method::Fp8,
            _ if fits && (self.scaling == plain || self.scaling == with_zero) => Method::InPairs,
            _ if self.scaling.has_offsets() => Method::Fused,
            _ => Method::Subtracting,
        }
    }
}

/// The arithmetic that decodes a value.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Method {
    /// In pairs of the output's type, which holds the scale, the zero point and the codes exactly.
    InPairs,
    Fp4,
    Fp8,
    /// An `fma` with the scale and the offset.
    Fused,
    /// A subtraction of the zero point, then a multiplication by the scale.
    Subtracting,
}

/// What a unit's scales decode to. A method uses only some of the fields.
#[derive(Clone, Copy)]
pub(crate) struct Factors {
    /// A packed scale and zero point, a pair of scales, or a zero point.
    word: u32,
    /// For each half of the unit.
    scales: [f32; 2],
    offsets: [f32; 2],
}

/// An encoding, with a method that suits it.
#[derive(Clone, Copy)]
pub(crate) struct Decoder {
    encoding: Encoding,
    method: Method,
}

impl Decoder {
    #[inline(always)]
    pub fn factors<T: Float>(self, coarse: u32, fine: u16) -> Factors {
        let Encoding { scaling, zero, .. } = self.encoding;
        let packed = |word: u32| Factors { word, scales: [0.0; 2], offsets: [0.0; 2] };
        let affine = || scaling.decode(zero, coarse, fine, |bits| Float::to_f32(f16::from_bits(bits)));
        match self.method {
            Method::InPairs if scaling.has_zeros() => packed(coarse),
            Method::InPairs => packed(pack_scale_zero(T::KIND, zero as u8, fine)),
            Method::Fp4 => packed(u32::from(fine) * 0x1_0001),
            Method::Fused => {
                let Affine { zero, scales, offsets } = affine();
                let offsets =
                    if scaling.has_offsets() { offsets } else { scales.map(|it| -(zero as f32) * it) };
                // A byte is also a subnormal `f16`, of 2⁻²⁴ times its value, which one instruction widens.
                Factors { word: 0, scales: scales.map(|scale| scale * (1 << 24) as f32), offsets }
            }
            Method::Fp8 | Method::Subtracting => {
                let Affine { zero, scales, offsets } = affine();
                Factors { word: zero, scales, offsets }
            }
        }
    }

    /// The `factors` of the lane `source`, in as few shuffles as can be.
    #[inline(always)]
    pub fn broadcast(self, Factors { word, scales, offsets }: Factors, source: u32) -> Factors {
        let (scaling, shuffle) = (self.encoding.scaling, |bits: u32| warp::broadcast(bits, source));
        if self.method == Method::InPairs || self.method == Method::Fp4 {
            return Factors { word: shuffle(word), scales, offsets };
        }
        let halves = |[first, second]: [f32; 2]| {
            let first = f32::from_bits(shuffle(first.to_bits()));
            [first, if scaling.has_halves() { f32::from_bits(shuffle(second.to_bits())) } else { first }]
        };
        let (word, scales) = (if scaling.has_zeros() { shuffle(word) } else { word }, halves(scales));
        let offsets = match scaling.has_offsets() {
            true => halves(offsets),
            false => scales.map(|scale| -f32::from(self.encoding.zero) / (1 << 24) as f32 * scale),
        };
        Factors { word, scales, offsets }
    }

    /// The unit's pairs at `indices`.
    #[inline(always)]
    pub fn pairs<T: Float, const N: usize>(
        self,
        words: Words,
        factors: Factors,
        indices: [usize; N],
    ) -> [u32; N] {
        /// A byte in the lowest bits of this float, 2²³, is added to its value.
        const ANCHOR: u32 = 0x4b00_0000;
        let (codes, Factors { word: factor, scales, offsets }) = (self.encoding.codes, factors);
        match self.method {
            Method::InPairs if codes == Codes::Bits4 => each_pair(indices, |_, word, byte| {
                decode_nibbles::<T>(words[word / 2] >> (4 * (word % 2) + 8 * byte), factor)
            }),
            Method::InPairs => {
                let bytes = codes.unpack(words);
                each_pair(indices, |_, word, byte| decode_bytes::<T>(bytes[word] >> (8 * byte), factor))
            }
            Method::Fp4 => each_pair(indices, |pair, _, _| {
                let twice = multiply_bf16_pairs(fp4_pair(words, pair), u32::from(FP4_FACTOR) * 0x1_0001);
                match T::KIND {
                    ScalarKind::Bf16 => multiply_bf16_pairs(twice, factor),
                    _ => T::to_word(|i| bf16::from_word(twice, i) * bf16::from_word(factor, 1)),
                }
            }),
            Method::Fp8 => each_pair(indices, |_, word, byte| {
                let widened = e4m3::widen::<f16>(Codes::E4m3.unpack(words)[word])[byte];
                T::to_word(|i| f16::from_word(widened, i) * e4m3::WIDEN_FACTOR * scales[0])
            }),
            Method::Fused => {
                let bytes = codes.unpack(words);
                each_pair(indices, |pair, word, byte| {
                    let (two, scale) = subnormal_codes(codes, [words, bytes], [word, byte], scales[pair / 8]);
                    T::to_word(|i| fma(f16::from_word(two, i), scale, offsets[pair / 8]))
                })
            }
            Method::Subtracting => {
                let bytes = codes.unpack(words);
                each_pair(indices, |pair, word, byte| {
                    T::to_word(|i| {
                        let code = permute_bytes(bytes[word], ANCHOR, 0x7650 | (byte + 2 * i) as u32);
                        (f32::from_bits(code) - f32::from_bits(ANCHOR | factor)) * scales[pair / 8]
                    })
                })
            }
        }
    }

    /// Two [`pairs`](Self::pairs), for a whole warp whose tensor cores have time to widen the codes. That saves a
    /// quarter of the instructions.
    #[inline(always)]
    pub fn pairs_by_mma<T: Float>(self, words: Words, factors: Factors, indices: [usize; 2]) -> [u32; 2] {
        if self.method != Method::Fused {
            return self.pairs::<T, 2>(words, factors, indices);
        }
        let (codes, Factors { scales, offsets, .. }) = (self.encoding.codes, factors);
        let terms: [_; 2] = array::from_fn(|i| {
            let (word, byte) = byte_place(2 * indices[i]);
            subnormal_codes(codes, [words, codes.unpack(words)], [word, byte], scales[indices[i] / 8])
        });
        let wide = mma::widen([terms[0].0, terms[1].0]);
        array::from_fn(|i| T::to_word(|j| fma(wide[2 * i + j], terms[i].1, offsets[indices[i] / 8])))
    }
}

/// The pair at a [`byte_place`] as subnormal `f16`s, and their scale. `bytes` are the unpacked `words`.
#[inline(always)]
fn subnormal_codes(
    codes: Codes,
    [words, bytes]: [Words; 2],
    [word, byte]: [usize; 2],
    scale: f32,
) -> (u32, f32) {
    // A high nibble stays where it is, which saves its shift.
    let (two, scale) = match (codes, word % 2) {
        (Codes::Bits4, 0) => (words[word / 2] >> (8 * byte) & 0x000f_000f, scale),
        (Codes::Bits4, _) => (words[word / 2] >> (8 * byte) & 0x00f0_00f0, scale / 16.0),
        _ => (permute_bytes(bytes[word], 0, 0x4240 + 0x0101 * byte as u32), scale),
    };
    (thread::opaque(two), scale)
}

/// What `decode` gives for each pair, given its index and the [`byte_place`] of its first value. The second is two
/// bytes further on.
#[inline(always)]
fn each_pair<const N: usize>(indices: [usize; N], decode: impl Fn(usize, usize, usize) -> u32) -> [u32; N] {
    array::from_fn(|i| {
        let (word, byte) = byte_place(2 * indices[i]);
        decode(indices[i], word, byte)
    })
}
