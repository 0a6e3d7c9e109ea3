//! The scales of an FP8 cache.

use core::hint::select_unpredictable;

use ferrokern_simt::math::fma;
use ferrokern_simt::{Quantized, e4m3};

use super::{Culprit, Item, Params};
use crate::parts::rows::Scales;

/// The scale of one head, ready to divide by.
#[derive(Clone, Copy)]
pub(super) struct Scale {
    /// Multiplies both sides of the division, so that the inverse of any scale is a normal number.
    boost: f32,
    boosted: f32,
    inverse: f32,
}

impl Scale {
    pub fn new(scale: f32) -> Self {
        const FAR: f32 = (1u64 << 32) as f32;
        let boost = if scale < 1.0 { FAR } else { 1.0 / FAR };
        Self { boost, boosted: scale * boost, inverse: 1.0 / (scale * boost) }
    }

    /// Whether a cache can be stored with `scale`.
    pub fn is_good(scale: f32) -> bool {
        scale > 0.0 && scale < f32::INFINITY
    }

    /// `value / scale`, as far as `e4m3` can tell. A true division would branch for each element, and a plain product
    /// with the inverse would round ties the wrong way, so this corrects that product by its remainder.
    pub fn divide(self, value: f32) -> f32 {
        let value = value * self.boost;
        let estimate = value * self.inverse;
        let corrected = fma(fma(-estimate, self.boosted, value), self.inverse, estimate);
        if estimate.abs() < e4m3::LARGEST { corrected } else { estimate }
    }
}

impl Params {
    fn holds_values(&self, item: &Item) -> bool {
        item.of.first_group >= self.moves[2].first_group
    }

    fn scales_of(&self, item: &Item) -> Scales {
        let ([keys, values], holds_values) = (&self.scales, self.holds_values(item));
        Scales {
            address: select_unpredictable(holds_values, values.address, keys.address),
            stride: select_unpredictable(holds_values, values.stride, keys.stride),
        }
    }

    pub(super) fn load_scale(&self, item: &Item, head: usize) -> f32 {
        self.scales_of(item).at(head).load()
    }

    /// Whether `head` can be stored with `scale`. If not, one of the first token's threads reports it.
    pub(super) fn check_scale(&self, item: &Item, head: usize, scale: f32) -> bool {
        let is_good = Scale::is_good(scale);
        if !is_good && item.token == 0 && item.piece == 0 && (head == 0 || self.scales_of(item).stride > 0) {
            let culprit = if self.holds_values(item) { Culprit::ValueScales } else { Culprit::KeyScales };
            self.faults.report(culprit, head, scale.to_bits());
        }
        is_good
    }
}
