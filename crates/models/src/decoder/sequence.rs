//! One text on its way through a model.

use std::sync::Arc;

use ferrokern::{Float, Op, Pinned, Stream, Tensor};

use super::{Decoder, PagedCache, Pass, Sampling};
use crate::tokenizer::known_id;
use crate::{Error, Result};

/// Bounds the activations of a long prompt, with rows enough for the products to run at full speed.
const PREFILL_TOKENS: usize = 2048;

/// The cache of one text, and the buffers of a decode step.
///
/// [`prefill`](Self::prefill) picks the first token. Each one after it takes [`advance`](Self::advance), then
/// [`launch_step`](Self::launch_step) or a replay of a graph of that. None of those waits for the step.
pub struct Sequence<T> {
    model: Arc<dyn Decoder<T>>,
    stream: Stream,
    cache: PagedCache<T>,
    /// Its id is the token picked last, so a step feeds the next without the host.
    step: Pass<T>,
    next_places: Pinned<i32>,
    logits: Tensor<f32, 2>,
    sampling: Sampling,
    draws: Tensor<i32, 1>,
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
        let dimensions = model.dimensions();
        let capacity = capacity.min(dimensions.context).min(i32::MAX as usize);
        Ok(Self {
            cache: PagedCache::new(stream, dimensions, capacity)?,
            step: Pass::new(stream, &*model, 1)?,
            next_places: stream.device().pinned(2)?,
            logits: stream.zeros([1, dimensions.vocabulary])?,
            draws: stream.zeros([1])?,
            stream: stream.clone(),
            len: 0,
            model,
            sampling,
            capacity,
        })
    }

    /// The tokens that it still has room for.
    pub fn room(&self) -> usize {
        self.capacity - self.len
    }

    /// The token picked last, which the next step takes in.
    pub fn token(&self) -> &Tensor<i32, 1> {
        &self.step.ids
    }

    /// The `[1, vocabulary]` logits that it was picked from.
    pub fn logits(&self) -> &Tensor<f32, 2> {
        &self.logits
    }

    /// Has the next step take in `id`, whatever was picked.
    pub fn force(&mut self, id: u32) -> Result<()> {
        let id = self.known(id)?;
        Ok(self.stream.write(&mut self.step.ids, &[id])?)
    }

    /// Forgets all but the first `len` tokens.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Runs the model on `ids`, and picks the token that follows them.
    pub fn prefill(&mut self, ids: &[u32]) -> Result<()> {
        self.require_room(ids.len())?;
        let ids = ids.iter().map(|&id| self.known(id)).collect::<Result<Vec<_>>>()?;
        for ids in ids.chunks(PREFILL_TOKENS) {
            let mut pass = Pass::new(&self.stream, &*self.model, ids.len())?;
            let places: Vec<i32> = (self.len as i32..=(self.len + ids.len()) as i32).collect();
            self.stream.write(&mut pass.ids, ids)?;
            self.stream.write(&mut pass.places.0, &places)?;
            if self.len == 0 {
                self.preload(&mut pass)?;
            }
            self.model.forward(&self.stream, &mut pass, &mut self.cache, &mut self.logits)?;
            self.len += ids.len();
        }
        Ok(self.pick()?)
    }

    /// Moves the step to the next position.
    pub fn advance(&mut self) -> Result<()> {
        self.require_room(1)?;
        self.next_places.as_mut_slice()?.copy_from_slice(&[self.len as i32, self.len as i32 + 1]);
        self.stream.write_async(&mut self.step.places.0, &self.next_places)?;
        self.len += 1;
        Ok(())
    }

    /// Runs the model on the token picked last, and picks the next. A capture on its stream records it.
    pub fn launch_step(&mut self) -> ferrokern::Result<()> {
        self.model.forward(&self.stream, &mut self.step, &mut self.cache, &mut self.logits)?;
        self.pick()
    }

    /// Has the driver compile the kernels of `pass` and of a step side by side, and not each at its first launch.
    fn preload(&mut self, pass: &mut Pass<T>) -> ferrokern::Result<()> {
        self.stream.clone().preload(|stream| {
            self.model.forward(stream, pass, &mut self.cache, &mut self.logits)?;
            self.launch_step()
        })
    }

    fn pick(&mut self) -> ferrokern::Result<()> {
        self.sampling.of(&self.logits, &mut self.draws).launch(&self.stream, &mut self.step.ids)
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
        known_id(id, self.model.dimensions().vocabulary)
    }
}
