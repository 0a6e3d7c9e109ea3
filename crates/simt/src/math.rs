//! Arithmetic that Rust has no operator for. The approximations are good to two units in the last place.

use crate::Half;

/// `a * b + c` with one rounding. Rust never fuses these by itself.
#[inline]
pub fn fma(a: f32, b: f32, c: f32) -> f32 {
    backend!(
        pure!(reg32, "fma.rn.f32 {}, {}, {}, {};", in(reg32) a, in(reg32) b, in(reg32) c),
        a.mul_add(b, c),
    )
}

/// `prmt`: byte `i` of the result is the byte of `low`, then `high`, that nibble `i` of `selector` counts, from 0 to 7.
/// With 8 added, it is eight copies of that byte's sign.
///
/// Unlike the rest, the host may call it without the simulator.
#[inline]
pub fn permute_bytes(low: u32, high: u32, selector: u32) -> u32 {
    core::cfg_select! {
        target_arch = "nvptx64" => {
            backend!(pure!(reg32, "prmt.b32 {}, {}, {}, {};", in(reg32) low, in(reg32) high, in(reg32) selector), ())
        }
        _ => {
            let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
            u32::from_le_bytes(core::array::from_fn(|i| {
                let (byte, gives_sign) = (bytes[selector as usize >> (4 * i) & 7], selector >> (4 * i) & 8 != 0);
                if gives_sign { (byte as i8 >> 7) as u8 } else { byte }
            }))
        }
    }
}

/// [`fma`] into the register of `total`. A loop that carries many totals then needs no copies of them.
#[inline]
pub fn accumulate(total: f32, a: f32, b: f32) -> f32 {
    backend!(
        {
            let mut total = total;
            asm!(
                "fma.rn.f32 {0}, {1}, {2}, {0};",
                inout(reg32) total, in(reg32) a, in(reg32) b, options(pure, nomem, nostack),
            );
            total
        },
        a.mul_add(b, total),
    )
}

/// Approximately 2^`x`; a subnormal result becomes zero.
#[inline]
pub fn exp2(x: f32) -> f32 {
    backend!(pure!(reg32, "ex2.approx.ftz.f32 {}, {};", in(reg32) x), flush(x.exp2()))
}

/// Approximately 1/`x`; a subnormal argument or result becomes zero.
#[inline]
pub fn reciprocal(x: f32) -> f32 {
    backend!(pure!(reg32, "rcp.approx.ftz.f32 {}, {};", in(reg32) x), flush(flush(x).recip()))
}

/// Approximately 1/√`x`.
#[inline]
pub fn reciprocal_sqrt(x: f32) -> f32 {
    backend!(pure!(reg32, "rsqrt.approx.f32 {}, {};", in(reg32) x), x.sqrt().recip())
}

/// The larger of the two, or NaN if either is. `f32::max` would drop the NaN.
#[inline]
pub fn max_or_nan(a: f32, b: f32) -> f32 {
    backend!(
        pure!(reg32, "max.NaN.f32 {}, {}, {};", in(reg32) a, in(reg32) b),
        if a.is_nan() || b.is_nan() { f32::NAN } else { core::cmp::max_by(a, b, f32::total_cmp) },
    )
}

/// [`max_or_nan`] of two pairs of `T`.
#[inline]
pub fn max_of_pairs<T: Half>(a: u32, b: u32) -> u32 {
    backend!(
        match T::KIND {
            crate::ScalarKind::F16 => pure!(reg32, "max.NaN.f16x2 {}, {}, {};", in(reg32) a, in(reg32) b),
            _ => pure!(reg32, "max.NaN.bf16x2 {}, {}, {};", in(reg32) a, in(reg32) b),
        },
        T::to_word(|i| max_or_nan(T::from_word(a, i), T::from_word(b, i))),
    )
}

/// The bits of `x` rounded to TF32's 11 digits, ties away from zero. The tensor cores would truncate it.
#[inline]
pub fn round_to_tf32(x: f32) -> u32 {
    backend!(
        // The conversion would turn a NaN with only low bits set into infinity, so `max.NaN` makes it canonical
        // first.
        pure!(reg32, "{{ .reg .f32 t; max.NaN.f32 t, {1}, 0fFF800000; cvt.rna.tf32.f32 {0}, t; }}", in(reg32) x),
        if x.is_nan() { 0x7fff_e000 } else { (x.to_bits() + 0x1000) & !0x1fff },
    )
}

/// [`fma`], clamped to the range from 0 to 1 at no cost. NaN becomes 0.
#[inline]
pub fn fma_saturating(a: f32, b: f32, c: f32) -> f32 {
    backend!(
        pure!(reg32, "fma.rn.sat.f32 {}, {}, {}, {};", in(reg32) a, in(reg32) b, in(reg32) c),
        match a.mul_add(b, c) {
            sum if sum > 0.0 => sum.min(1.0),
            _ => 0.0,
        },
    )
}

#[cfg(feature = "sim")]
fn flush(x: f32) -> f32 {
    if x.is_subnormal() { 0f32.copysign(x) } else { x }
}
