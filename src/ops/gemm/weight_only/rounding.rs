//! 4-bit weights from unpacked values, or by rounding.

use bytemuck::cast_slice;
use ferrokern_simt::ScalarKind;

use super::{QuantizedWeight, StoredScales, StoredWeight};
use crate::error::Argument;
use crate::tensor::Layout;
use crate::{Error, Float, Result, Stream};

const LARGEST_QUANTIZED: u8 = 15;
/// GPTQ checkpoints store each zero point minus one in four bits, so zero points reach 16.
const LARGEST_ZERO: u8 = 16;

impl<T: Float> QuantizedWeight<T> {
    /// Packs and uploads a weight of `shape` `[N, K]`, of 4-bit values in groups of 32, 64 or 128. A value `q` stands
    /// for `(q - zero) · scale`.
    ///
    /// `codes` has the quantized values, row-major: a byte from 0 to 15 for each element. `scales` and `zeros` are
    /// `[N, K / group]`, and a zero point is at most 16. Blocks until the copy is done.
    pub fn pack(
        stream: &Stream,
        codes: &[u8],
        scales: &[T],
        zeros: &[u8],
        shape: [usize; 2],
        group: usize,
    ) -> Result<Self> {
        const CALL: &str = "QuantizedWeight::pack";
        let ([rows, _], groups) = (shape, Self::checked_groups(CALL, ("codes", codes.len()), shape, group)?);
        for (name, len) in [("scales", scales.len()), ("zeros", zeros.len())] {
            if len != rows * groups {
                let expected =
                    format!("[{}], one for each group of {group} in shape {shape:?}", rows * groups);
                return Err(Argument(CALL, name).bad_shape(&[len], expected));
            }
        }
        for (name, values, largest) in [("codes", codes, LARGEST_QUANTIZED), ("zeros", zeros, LARGEST_ZERO)] {
            if let Some(index) = values.iter().position(|&value| value > largest) {
                let got = format!("the value {} at index {index}", values[index]);
                return Err(Error::Value(Argument(CALL, name).has(got, format!("at most {largest}"))));
            }
        }

        let scales = match T::KIND {
            ScalarKind::F16 => StoredScales::F16(cast_slice(scales)),
            _ => StoredScales::Bf16(cast_slice(scales)),
        };
        Self::load(stream, &[StoredWeight::unpacked(codes, zeros, scales, shape, group)])
    }

    /// Rounds `values`, which are finite, to the nearest of 16 even steps over the range of each group, and packs
    /// them. Zero stays exact. Calibrated methods such as GPTQ are more accurate.
    pub fn quantize(stream: &Stream, values: &[T], shape: [usize; 2], group: usize) -> Result<Self> {
        const CALL: &str = "QuantizedWeight::quantize";
        Self::checked_groups(CALL, ("values", values.len()), shape, group)?;
        if let Some(index) = values.iter().position(|value| !value.to_f32().is_finite()) {
            let got = format!("the value {:?} at index {index}", values[index]);
            return Err(Error::Value(Argument(CALL, "values").has(got, "a finite number")));
        }
        let (mut quantized, mut scales, mut zeros) =
            (Vec::with_capacity(values.len()), Vec::new(), Vec::new());
        let steps = f32::from(LARGEST_QUANTIZED);
        for values in values.chunks(group).map(|values| values.iter().map(|value| value.to_f32())) {
            let (low, high) = values.clone().fold((0f32, 0f32), |(low, high), x| (low.min(x), high.max(x)));
            let scale = at_least::<T>(high / steps - low / steps);
            let (step, zero) = (scale.to_f32(), (-low / scale.to_f32()).round());
            // Rounding can move an end of the range outwards by half a step, so clamp to what `T` can hold.
            let reach = (T::LARGEST as f32 / step).floor();
            quantized
                .extend(values.map(|x| ((x / step).round().clamp(-reach, reach) + zero).min(steps) as u8));
            scales.push(scale);
            zeros.push(zero as u8);
        }
        Self::pack(stream, &quantized, &scales, &zeros, shape, group)
    }

    /// Checks the type, the group, and that `elements` fill `shape`. Returns the groups in a row.
    fn checked_groups(
        call: &'static str,
        elements: (&'static str, usize),
        shape: [usize; 2],
        group: usize,
    ) -> Result<usize> {
        Self::require_half(call)?;
        if ![32, 64, 128].contains(&group) {
            return Err(Argument(call, "group").bad_value(group, "32, 64 or 128"));
        }
        if !shape[1].is_multiple_of(group) {
            return Err(Argument(call, "group")
                .bad_value(group, format!("one that divides K, which is {}", shape[1])));
        }
        let len = Layout::packed::<T>(Argument(call, "shape"), shape)?.len();
        Argument(call, elements.0).require_shape(&[elements.1], &[len], ("shape", &shape))?;
        Ok(shape[1] / group)
    }
}

/// The least positive 16-bit float that is not below `value`.
fn at_least<T: Float>(value: f32) -> T {
    let nearest = T::from_f32(value);
    let is_short = nearest.to_f32() < value || nearest.to_f32() == 0.0;
    bytemuck::cast(bytemuck::cast::<_, u16>(nearest) + u16::from(is_short))
}
