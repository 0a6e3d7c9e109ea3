//! One text, stepped by hand.

use std::sync::Arc;

use ferrokern::{Float, Stream, Tensor, View};

use super::{Batch, Chunk, Decoder, Limits, Sampling, Step};
use crate::tokenizer::known_id;
use crate::{Error, Result};

/// A [`Batch`] of one sequence that has all the pages, for programs that read its logits or choose its tokens.
///
/// [`prefill`](Self::prefill) picks the first token. Each one after it takes [`advance`](Self::advance), then
/// [`launch_step`](Self::launch_step) or a replay of a graph of that. None of those waits for the step.
pub struct Sequence<T> {
    pub(super) batch: Batch<T>,
    pages: Vec<i32>,
    decode: Step,
    sampling: Sampling,
    draws: usize,
    len: usize,
    capacity: usize,
}

impl<T: Float> Sequence<T> {
    /// An empty text, with room for `capacity` tokens or the model's context, whichever is less.
    pub fn new(
        model: Arc<dyn Decoder<T>>,
        stream: &Stream,
        capacity: usize,
        sampling: Sampling,
    ) -> ferrokern::Result<Self> {
        let capacity = capacity.min(model.dimensions().context);
        let mut batch = Batch::new(model, stream, Limits::one_sequence(capacity), None)?;
        let (pages, capacity) =
            (Vec::from_iter(0..batch.limits().pages() as i32), capacity.min(batch.limits().context));
        let decode = batch.load(&[Chunk::picked(0, 0, &pages).pick(sampling, 0)])?;
        Ok(Self { batch, pages, decode, sampling, draws: 0, len: 0, capacity })
    }

    /// The tokens that it still has room for.
    pub fn room(&self) -> usize {
        self.capacity - self.len
    }

    /// The token picked last, which the next step takes in.
    pub fn token(&self) -> View<'_, i32, 1> {
        self.batch.picks()
    }

    /// The `[1, vocabulary]` logits that it was picked from.
    pub fn logits(&self) -> &Tensor<f32, 2> {
        self.batch.logits()
    }

    /// Has the next step take in `id`, whatever was picked.
    pub fn force(&mut self, id: u32) -> Result<()> {
        let id = self.known(id)?;
        Ok(self.batch.replace_picks(&[id])?)
    }

    /// Forgets all but the first `len` tokens.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Runs the model on `ids`, and picks the token that follows them.
    pub fn prefill(&mut self, ids: &[u32]) -> Result<()> {
        self.require_room(ids.len())?;
        ids.iter().try_for_each(|&id| self.known(id).map(drop))?;
        for ids in ids.chunks(self.batch.limits().step_tokens) {
            let step =
                self.batch.load(&[Chunk::new(ids, self.len, &self.pages).pick(self.sampling, self.draws)])?;
            self.batch.replay(step)?;
            self.len += ids.len();
        }
        self.draws += 1;
        Ok(())
    }

    /// Moves the step to the next position.
    pub fn advance(&mut self) -> Result<()> {
        self.require_room(1)?;
        self.batch.load(&[Chunk::picked(0, self.len, &self.pages).pick(self.sampling, self.draws)])?;
        (self.len, self.draws) = (self.len + 1, self.draws + 1);
        Ok(())
    }

    /// Runs the model on the token picked last, and picks the next. A capture on its stream records it.
    pub fn launch_step(&mut self) -> ferrokern::Result<()> {
        self.batch.launch(self.decode)
    }

    fn require_room(&self, tokens: usize) -> Result<()> {
        if (1..=self.room()).contains(&tokens) {
            return Ok(());
        }
        Err(Error::TokenCount {
            count: if tokens == 0 { 0 } else { self.len + tokens },
            limit: self.capacity,
        })
    }

    fn known(&self, id: u32) -> Result<i32> {
        known_id(id, self.batch.model.dimensions().vocabulary)
    }
}
