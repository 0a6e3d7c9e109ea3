//! How the next token is picked.

#[cfg(doc)]
use ferrokern::{AdjustLogits, Sample};

/// The settings of [`Sample`], which says what each means. The default is greedy.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sampling {
    pub(super) temperature: f32,
    pub(super) seed: u64,
    pub(super) top_k: usize,
    pub(super) top_p: f32,
    pub(super) min_p: f32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self::new(0.0, 0)
    }
}

impl Sampling {
    /// Draws from all the tokens. The same `seed` gives the same draws, in any batch.
    pub fn new(temperature: f32, seed: u64) -> Self {
        Self { temperature, seed, top_k: 0, top_p: 1.0, min_p: 0.0 }
    }

    /// See [`Sample::top_k`].
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// See [`Sample::top_p`].
    pub fn top_p(self, top_p: f32) -> Self {
        Self { top_p, ..self }
    }

    /// See [`Sample::min_p`].
    pub fn min_p(self, min_p: f32) -> Self {
        Self { min_p, ..self }
    }
}

/// The penalties of [`AdjustLogits`], which says what each means. The default is none.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Penalties {
    pub(super) repetition: f32,
    pub(super) frequency: f32,
    pub(super) presence: f32,
}

impl Default for Penalties {
    fn default() -> Self {
        Self { repetition: 1.0, frequency: 0.0, presence: 0.0 }
    }
}

impl Penalties {
    /// See [`AdjustLogits::row_repetition_penalty`]. It also sees the prompt.
    pub fn repetition(self, repetition: f32) -> Self {
        Self { repetition, ..self }
    }

    /// See [`AdjustLogits::row_frequency_penalty`].
    pub fn frequency(self, frequency: f32) -> Self {
        Self { frequency, ..self }
    }

    /// See [`AdjustLogits::row_presence_penalty`].
    pub fn presence(self, presence: f32) -> Self {
        Self { presence, ..self }
    }
}
