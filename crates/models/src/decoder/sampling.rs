//! How the next token is picked.

use ferrokern::{Sample, Tensor};

/// The settings of [`Sample`], which says what each means. The default is greedy.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sampling {
    temperature: f32,
    seed: u64,
    top_k: usize,
    top_p: f32,
    min_p: f32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self::new(0.0, 0)
    }
}

impl Sampling {
    /// Draws from all the tokens. The same `seed` gives the same text.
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

    pub(super) fn of<'a>(self, logits: &'a Tensor<f32, 2>, draws: &'a mut Tensor<i32, 1>) -> Sample<'a, f32> {
        let Self { temperature, seed, top_k, top_p, min_p } = self;
        Sample::new(logits, seed, draws).temperature(temperature).top_k(top_k).top_p(top_p).min_p(min_p)
    }
}
