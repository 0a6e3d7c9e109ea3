//! One sequence's share of a step.

use super::{Penalties, Sampling};

/// The tokens of one sequence that a step of a [`Batch`](super::Batch) takes in, and how it picks the next.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Chunk<'a> {
    pub(super) ids: Ids<'a>,
    pub(super) position: usize,
    pub(super) pages: &'a [i32],
    pub(super) sampling: Option<Sampling>,
    pub(super) generated: usize,
    pub(super) penalties: Penalties,
    pub(super) history: &'a [u32],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Ids<'a> {
    Known(&'a [u32]),
    /// The pick of this row of the step before.
    Picked(usize),
}

impl<'a> Chunk<'a> {
    /// `ids`, from `position` on, of the sequence whose cache is `pages`.
    pub fn new(ids: &'a [u32], position: usize, pages: &'a [i32]) -> Self {
        let (ids, penalties) = (Ids::Known(ids), Penalties::default());
        Self { ids, position, pages, sampling: None, generated: 0, penalties, history: &[] }
    }

    /// The token that the step before picks in `row`. It stays on the device, so the host need not wait for it.
    pub fn picked(row: usize, position: usize, pages: &'a [i32]) -> Self {
        Self { ids: Ids::Picked(row), ..Self::new(&[], position, pages) }
    }

    /// Picks the next token, after the `generated` ones that follow the prompt.
    pub fn pick(self, sampling: Sampling, generated: usize) -> Self {
        Self { sampling: Some(sampling), generated, ..self }
    }

    /// Applies `penalties` before the pick. `history` is the sequence up to the chunk's end, but for a
    /// [`picked`](Self::picked) token, whose own chunk must have had penalties too.
    pub fn penalize(self, penalties: Penalties, history: &'a [u32]) -> Self {
        Self { penalties, history, ..self }
    }

    pub(super) fn len(&self) -> usize {
        if let Ids::Known(ids) = self.ids { ids.len() } else { 1 }
    }

    pub(super) fn end(&self) -> usize {
        self.position + self.len()
    }

    pub(super) fn is_penalized(&self) -> bool {
        self.sampling.is_some() && self.penalties != Penalties::default()
    }
}
