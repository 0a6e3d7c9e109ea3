//! How a unit's scales, zero point and offsets are stored.

use ferrokern_simt::quantized::unpack_scale_zero;

/// What a part keeps in a word for each group, the *coarse* plane, and in 16 bits for each unit, the *fine* plane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd)]
#[repr(u8)]
pub enum Scaling {
    /// Fine: an `f16` scale.
    #[default]
    F16,
    /// Fine: a `bf16` scale.
    Bf16,
    /// Coarse: an `f32` scale. Fine: a zero point.
    F32Zero,
    /// Coarse: an `f16` scale and an `f16` minimum, which is subtracted. Fine: an unsigned byte that multiplies each.
    Nested,
    /// Coarse: the same. Fine: for each half of the unit, four bits that multiply each.
    NestedHalves,
    /// Coarse: an `f16` scale. Fine: for each half of the unit, a signed byte that multiplies it.
    SignedHalves,
    /// Coarse: an `f32` scale.
    F32,
    /// Coarse: [`pack_scale_zero`](ferrokern_simt::quantized::pack_scale_zero) of an `f16` scale.
    F16Zero,
    /// The same of a `bf16` scale.
    Bf16Zero,
    /// Coarse: an `f16` scale and an `f16` offset.
    F16Offset,
}

/// A code `q` in half `h` of a unit stands for `(q - zero) · scales[h] + offsets[h]`.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Affine {
    pub zero: u32,
    pub scales: [f32; 2],
    pub offsets: [f32; 2],
}

impl Scaling {
    /// Whether it has a coarse plane, and a fine one.
    pub fn planes(self) -> [bool; 2] {
        // These are ranges of the variants, since a `match` would become a table in memory.
        [self >= Self::F32Zero, self <= Self::SignedHalves]
    }

    /// The units in a group, if every format with this scaling has the same.
    pub(super) fn group_units(self) -> Option<u32> {
        match self {
            Self::Nested | Self::NestedHalves | Self::SignedHalves => Some(8),
            Self::F16Offset => Some(1),
            _ => None,
        }
    }

    /// Whether the two halves of a unit have scales of their own.
    pub(super) fn has_halves(self) -> bool {
        self == Self::NestedHalves || self == Self::SignedHalves
    }

    /// Whether the planes hold the zero point.
    pub(super) fn has_zeros(self) -> bool {
        self == Self::F32Zero || self == Self::F16Zero || self == Self::Bf16Zero
    }

    /// Whether it has offsets. Then its scales derive from an `f16`, and it has no zero point.
    pub(super) fn has_offsets(self) -> bool {
        self == Self::Nested || self == Self::NestedHalves || self == Self::F16Offset
    }

    /// `zero` applies unless the planes have one. `half` widens the bits of an `f16`, as the host does it differently.
    #[inline]
    pub fn decode(self, zero: u16, coarse: u32, fine: u16, half: impl Fn(u16) -> f32) -> Affine {
        // Adding -0 keeps the sign of a zero.
        let plain = |zero: u32, scale: f32| Affine { zero, scales: [scale; 2], offsets: [-0.0; 2] };
        let (zero, [first, second]) = (u32::from(zero), [0, 16].map(|shift| half((coarse >> shift) as u16)));
        let field = |shift: u32, bits: u32| (u32::from(fine) >> shift & ((1 << bits) - 1)) as f32;
        let own_zero = u32::from(unpack_scale_zero(coarse).0);
        match self {
            Self::F16 => plain(zero, half(fine)),
            Self::Bf16 => plain(zero, f32::from_bits(u32::from(fine) << 16)),
            Self::F32 => plain(zero, f32::from_bits(coarse)),
            Self::F32Zero => plain(fine.into(), f32::from_bits(coarse)),
            Self::F16Zero => plain(own_zero, second),
            Self::Bf16Zero => plain(own_zero, f32::from_bits(coarse & 0xffff_0000)),
            Self::F16Offset => Affine { offsets: [second; 2], ..plain(zero, first) },
            Self::Nested => {
                Affine { offsets: [second * -field(8, 8); 2], ..plain(zero, first * field(0, 8)) }
            }
            Self::NestedHalves => Affine {
                zero,
                scales: [0, 8].map(|shift| first * field(shift, 4)),
                offsets: [4, 12].map(|shift| -second * field(shift, 4)),
            },
            Self::SignedHalves => Affine {
                scales: [0, 8].map(|shift| first * f32::from((fine >> shift) as i8)),
                ..plain(zero, 0.0)
            },
        }
    }
}
