//! Quantized element types: `i8`, FP8, and 4-bit weights.

#[cfg(feature = "sim")]
use half::bf16;
use half::f16;

use crate::math::permute_bytes;
use crate::{Float, Half, ScalarKind};

/// An 8-bit element, which stands for its value times a scale. Rounding into it saturates.
pub trait Quantized: Float {
    /// The largest value.
    const LARGEST: f32;
}

impl Quantized for i8 {
    const LARGEST: f32 = 127.0;
}

/// NaN rounds to 0.
impl Float for i8 {
    fn to_f32(self) -> f32 {
        self.into()
    }

    fn from_f32(value: f32) -> Self {
        backend!(pure!(reg16, "cvt.rni.sat.s8.f32 {}, {};", in(reg32) value), value.round_ties_even() as i8)
    }

    fn from_word(word: u32, index: usize) -> f32 {
        // With its sign flipped, the byte becomes the low bits of 2²³. `cvt` has a quarter of an addition's rate or
        // less.
        const ZERO: f32 = (1 << 23 | 0x80) as f32;
        f32::from_bits(permute_bytes(word ^ 0x8080_8080, ZERO.to_bits(), 0x7650 | index as u32)) - ZERO
    }

    fn to_word(mut element: impl FnMut(usize) -> f32) -> u32 {
        let [a, b, c, d] = [element(0), element(1), element(2), element(3)];
        pack_bytes([a, b], pack_bytes([c, d], 0))
    }
}

/// Rounds a pair into the low half of a word, whose high half is the low one of `above`. ptxas makes one instruction of
/// it on the later GPUs.
#[inline]
fn pack_bytes([low, high]: [f32; 2], above: u32) -> u32 {
    backend!(
        {
            let packed;
            asm!(
                "{{ .reg .s32 low, high; cvt.rni.s32.f32 low, {1}; cvt.rni.s32.f32 high, {2};",
                "cvt.pack.sat.s8.s32.b32 {0}, high, low, {3}; }}",
                out(reg32) packed, in(reg32) low, in(reg32) high, in(reg32) above, options(pure, nomem, nostack),
            );
            packed
        },
        above << 16 | u32::from(u16::from_le_bytes([low, high].map(|it| <i8 as Float>::from_f32(it) as u8))),
    )
}

/// FP8: a sign, four bits of exponent and three of fraction. It has no infinity, and one NaN of each sign.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
#[allow(non_camel_case_types)]
pub struct e4m3(pub u8);

impl e4m3 {
    /// What [`as_halves`](Self::as_halves) divides by: the difference between the two exponents' biases.
    pub const HALF_FACTOR: f32 = 256.0;
    const NAN: u32 = 0x7f;

    /// Rounds to nearest, ties to even, without the instruction that Hopper has for it.
    #[inline]
    pub const fn nearest(value: f32) -> Self {
        const MIN_NORMAL: f32 = 1.0 / 64.0;
        // Its ulp is that of FP8's subnormals, so adding it rounds to one of them.
        const SUBNORMAL_ANCHOR: f32 = 16384.0;
        let magnitude = value.abs().min(Self::LARGEST);
        let bits = magnitude.to_bits();
        let q = if magnitude < MIN_NORMAL {
            (magnitude + SUBNORMAL_ANCHOR).to_bits() & 0xf
        } else {
            ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
        };
        Self(if value.is_nan() { Self::NAN } else { q | value.to_bits() >> 24 & 0x80 } as u8)
    }

    /// Bytes `first` (0 or 1) and `first + 2` of `word` as two `f16`, each divided by
    /// [`HALF_FACTOR`](Self::HALF_FACTOR). That is exact, and takes no multiplication.
    #[inline]
    pub const fn as_halves(word: u32, first: usize) -> u32 {
        let high_bytes = word << (8 - 8 * first);
        let magnitudes = high_bytes >> 1 & 0x3f80_3f80;
        // Only a NaN carries into the top bit of the exponent.
        magnitudes | (magnitudes + 0x0080_0080) & 0x4000_4000 | high_bytes & 0x8000_8000
    }

    /// What [`widen`](Self::widen) divides by.
    pub const WIDEN_FACTOR: f32 =
        if cfg!(all(target_arch = "nvptx64", simt_hopper)) { 1.0 } else { Self::HALF_FACTOR };

    /// Bytes 0 and 2 of `word`, then bytes 1 and 3, as pairs of `T` divided by [`WIDEN_FACTOR`](Self::WIDEN_FACTOR).
    /// That is exact.
    pub fn widen<T: Half>(word: u32) -> [u32; 2] {
        let halves = core::cfg_select! {
            all(target_arch = "nvptx64", simt_hopper) => {
                backend!(
                    {
                        let (even, odd): (u32, u32);
                        asm!(
                            "{{ .reg .b16 low, high; .reg .b32 sorted; prmt.b32 sorted, {2}, 0, 0x3120;",
                            "mov.b32 {{low, high}}, sorted;",
                            "cvt.rn.f16x2.e4m3x2 {0}, low; cvt.rn.f16x2.e4m3x2 {1}, high; }}",
                            out(reg32) even, out(reg32) odd, in(reg32) word, options(pure, nomem, nostack),
                        );
                        [even, odd]
                    },
                    (),
                )
            }
            _ => { [Self::as_halves(word, 0), Self::as_halves(word, 1)] }
        };
        let convert = |pair: u32| T::pack(f16::from_word(pair, 0), f16::from_word(pair, 1));
        if matches!(T::KIND, ScalarKind::F16) { halves } else { [convert(halves[0]), convert(halves[1])] }
    }

    /// Rounds two values into the low half of a word.
    fn pack(low: f32, high: f32) -> u32 {
        core::cfg_select! {
            all(target_arch = "nvptx64", simt_hopper) => {
                let pair: u16 = backend!(
                    pure!(reg16, "cvt.rn.satfinite.e4m3x2.f32 {}, {}, {};", in(reg32) high, in(reg32) low),
                    (),
                );
                pair.into()
            }
            _ => { u32::from(Self::nearest(low).0) | u32::from(Self::nearest(high).0) << 8 }
        }
    }
}

impl Quantized for e4m3 {
    const LARGEST: f32 = 448.0;
}

impl Float for e4m3 {
    fn to_f32(self) -> f32 {
        Self::from_word(self.0.into(), 0)
    }

    fn from_f32(value: f32) -> Self {
        Self(Self::pack(value, 0.0) as u8)
    }

    fn from_word(word: u32, index: usize) -> f32 {
        f16::from_word(Self::as_halves(word, index % 2), index / 2) * Self::HALF_FACTOR
    }

    fn to_word(mut element: impl FnMut(usize) -> f32) -> u32 {
        Self::pack(element(0), element(1)) | Self::pack(element(2), element(3)) << 16
    }
}

/// The bits of the 16-bit float whose ulp is 1. A small integer that is ORed into its fraction is added to its value.
const fn anchor(kind: ScalarKind) -> u32 {
    if matches!(kind, ScalarKind::F16) { 0x6400 } else { 0x4300 }
}

/// Packs a group's zero point, which for `bf16` is below 128, and its scale, as bits of `kind`, for [`decode_nibbles`].
pub const fn pack_scale_zero(kind: ScalarKind, zero: u8, scale: u16) -> u32 {
    (scale as u32) << 16 | 0x8000 | anchor(kind) | zero as u32
}

/// The zero and the scale of [`pack_scale_zero`].
pub const fn unpack_scale_zero(scale_zero: u32) -> (u8, u16) {
    (scale_zero as u8, (scale_zero >> 16) as u16)
}

/// `(q - zero) · scale`, rounded once, for the 4-bit value `q` at the bottom of each half of `word`. `T` has 16
/// bits.
pub fn decode_nibbles<T: Float>(word: u32, scale_zero: u32) -> u32 {
    decode_pair::<T, 0x000f_000f>(word, scale_zero)
}

/// [`decode_nibbles`] for a byte at the bottom of each half, which for `bf16` is below 128.
pub fn decode_bytes<T: Float>(word: u32, scale_zero: u32) -> u32 {
    decode_pair::<T, 0x00ff_00ff>(word, scale_zero)
}

/// The products of two pairs of `bf16`, with subnormals too.
pub fn multiply_bf16_pairs(a: u32, b: u32) -> u32 {
    backend!(
        // Adding -0 keeps the sign of a zero.
        pure!(reg32, "fma.rn.bf16x2 {}, {}, {}, {};", in(reg32) a, in(reg32) b, in(reg32) 0x8000_8000u32),
        bf16::to_word(|i| bf16::from_word(a, i) * bf16::from_word(b, i)),
    )
}

fn decode_pair<T: Float, const MASK: u32>(word: u32, scale_zero: u32) -> u32 {
    let anchors = anchor(T::KIND) * 0x1_0001;
    backend!(
        {
            let pair;
            // The portable target has no arithmetic on `bf16` other than `fma`.
            macro_rules! decode {
                ($pairs:literal, $ones:literal) => {
                    asm!(
                        "{{ .reg .b16 low, high; .reg .b32 x, offsets, scales, ones, zeros;",
                        "mov.b32 {{low, high}}, {scale_zero}; mov.b32 offsets, {{low, low}}; \
                         mov.b32 scales, {{high, high}};",
                        concat!("mov.b32 ones, ", $ones, "; mov.b32 zeros, 0x80008000;"),
                        "lop3.b32 x, {word}, {mask}, {anchors}, 0xea;",
                        concat!("fma.rn.", $pairs, " x, x, ones, offsets; fma.rn.",
                                $pairs, " {pair}, x, scales, zeros; }}"),
                        pair = out(reg32) pair, word = in(reg32) word, scale_zero = in(reg32) scale_zero,
                        mask = const MASK, anchors = in(reg32) anchors, options(pure, nomem, nostack),
                    )
                };
            }
            match T::KIND {
                ScalarKind::F16 => decode!("f16x2", "0x3c003c00"),
                _ => decode!("bf16x2", "0x3f803f80"),
            }
            pair
        },
        T::to_word(|i| {
            (T::from_word(word & MASK | anchors, i) + T::from_word(scale_zero, 0))
                * T::from_word(scale_zero, 1)
        }),
    )
}
