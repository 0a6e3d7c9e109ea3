//! How each row is sampled. Settings may come from device memory, so none is trusted.

use core::f32::consts::LOG2_E;

use ferrokern_simt::Address;
use ferrokern_simt::math::{exp2, reciprocal};

use super::random::Draw;
use crate::parts::faults::{Faults, culprits};
use crate::parts::functions::ln;
use crate::parts::segments::Active;

culprits! {
    op: "Sample";
    Logits: f32 = "logits", "rows with a finite logit and no NaN";
    Temperatures: f32 = "row_temperature", "finite numbers that are not negative";
    TopK: i32 = "row_top_k", "counts that are not negative";
    TopP: f32 = "row_top_p", "numbers from 0 to 1";
    MinP: f32 = "row_min_p", "numbers from 0 to 1";
}

/// Higher temperatures are clamped to this, since their reciprocal could round to zero.
pub const MAX_TEMPERATURE: f32 = 1e30;

/// One value for all rows, or one for each.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Setting<V> {
    /// If null, `all` applies.
    pub each: Address,
    pub all: V,
}

impl<V: Copy> Setting<V> {
    fn of(self, row: usize) -> V {
        if self.each.is_some() { self.each.of().at(row).load() } else { self.all }
    }
}

/// The settings of a call.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Settings {
    pub temperature: Setting<f32>,
    pub top_k: Setting<i32>,
    pub top_p: Setting<f32>,
    pub min_p: Setting<f32>,
    pub seed: u64,
    /// Two words for each row, or null.
    pub row_seeds: Address,
    /// `u32`, one for each row. If null, every row is greedy.
    pub offsets: Address,
    pub active: Active,
    pub faults: Faults,
}

/// The settings of one row. A greedy row has no filter.
#[derive(Clone, Copy)]
pub(super) struct Rule {
    temperature: f32,
    scale: f32,
    /// Zero keeps all.
    pub top_k: u32,
    pub top_p: f32,
    min_p: f32,
    /// Without the row's own seed, for which there are no registers until the noise is drawn.
    pub draw: Draw,
}

impl Settings {
    /// A row with a bad setting is greedy, and `refuse` gets that setting.
    pub(super) fn rule(&self, row: usize, columns: u32, refuse: impl FnOnce(Culprit, u32)) -> Rule {
        let offset = if self.offsets.is_some() { self.offsets.of().at(row).load() } else { 0 };
        let draw = Draw { seed: self.seed, row: row as u64, offset };
        let (temperature, top_k) = (self.temperature.of(row), self.top_k.of(row));
        let (top_p, min_p) = (self.top_p.of(row), self.min_p.of(row));
        let bad = if !(0.0..f32::INFINITY).contains(&temperature) {
            Some((Culprit::Temperatures, temperature.to_bits()))
        } else if top_k < 0 {
            Some((Culprit::TopK, top_k as u32))
        } else if !(0.0..=1.0).contains(&top_p) {
            Some((Culprit::TopP, top_p.to_bits()))
        } else if !(0.0..=1.0).contains(&min_p) {
            Some((Culprit::MinP, min_p.to_bits()))
        } else {
            None
        };
        if let Some((culprit, value)) = bad {
            refuse(culprit, value);
        } else if temperature > 0.0 && self.offsets.is_some() {
            let top_k = if (top_k as u32) < columns { top_k as u32 } else { 0 };
            let temperature = temperature.min(MAX_TEMPERATURE);
            return Rule { temperature, scale: reciprocal(temperature), top_k, top_p, min_p, draw };
        }
        Rule { temperature: 0.0, scale: f32::INFINITY, top_k: 0, top_p: 1.0, min_p: 0.0, draw }
    }

    /// Moves the row's generator past the draw of `rule`.
    pub(super) fn advance(&self, row: usize, rule: &Rule) {
        if self.offsets.is_some() {
            self.offsets.of().at(row).store(rule.draw.offset.wrapping_add(1));
        }
    }
}

impl Rule {
    pub fn is_greedy(&self) -> bool {
        self.temperature == 0.0
    }

    /// The logarithm of [`weight`](Self::weight). Equal logits are equally likely, infinite ones too.
    pub fn log_weight(&self, logit: f32, top: f32) -> f32 {
        if logit == top { 0.0 } else { (logit - top) * self.scale }
    }

    /// The probability of `logit` relative to that of `top`, which is no smaller.
    pub fn weight(&self, logit: f32, top: f32) -> f32 {
        exp2(self.log_weight(logit, top) * LOG2_E)
    }

    /// The least logit that min-p keeps, if the largest is `top`.
    pub fn min_p_threshold(&self, top: f32) -> f32 {
        if self.min_p > 0.0 { (top + self.temperature * ln(self.min_p)).min(top) } else { f32::NEG_INFINITY }
    }
}
