//! What goes into a [`Scheduler`](super::Scheduler), and what comes out.

use super::{Dimensions, Penalties, Sampling};
use crate::tokenizer::known_id;
use crate::{Error, Result};

/// A prompt to continue.
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    pub(crate) prompt: Vec<u32>,
    pub(super) max_tokens: usize,
    pub(super) sampling: Sampling,
    pub(super) penalties: Penalties,
}

impl Request {
    /// Asks for up to `max_tokens` greedy tokens. A full context ends them sooner.
    pub fn new(prompt: impl Into<Vec<u32>>, max_tokens: usize) -> Self {
        Self {
            prompt: prompt.into(),
            max_tokens,
            sampling: Sampling::default(),
            penalties: Penalties::default(),
        }
    }

    /// Draws the tokens in this way.
    pub fn sampling(self, sampling: Sampling) -> Self {
        Self { sampling, ..self }
    }

    /// Penalizes the tokens that it has seen.
    pub fn penalties(self, penalties: Penalties) -> Self {
        Self { penalties, ..self }
    }

    /// The most tokens that it puts into the cache, if a model of these sizes can take it.
    pub(crate) fn cached_tokens(&self, Dimensions { vocabulary, context, .. }: Dimensions) -> Result<usize> {
        if !(1..=context).contains(&self.prompt.len()) {
            return Err(Error::TokenCount { count: self.prompt.len(), limit: context });
        }
        self.prompt.iter().try_for_each(|&id| known_id(id, vocabulary).map(drop))?;
        // The last token is never taken in, so it needs no room.
        Ok(self.prompt.len().saturating_add(self.max_tokens.saturating_sub(1)).min(context))
    }
}

/// What a step has brought one request. A token is its id, or a [`Token`](crate::Token) with its text.
#[derive(Debug)]
#[non_exhaustive]
pub struct Update<Token = u32> {
    /// The request's number. They count from 0, in the order of their submission.
    pub request: usize,
    /// Its next token.
    pub token: Option<Token>,
    /// How it ended, if this is its last update. An error is its own, and the other requests go on.
    pub end: Option<Result<Finish>>,
}

/// Why a request has no more tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// Its last token ends a text.
    Stop,
    /// It has all that it asked for, or its context is full.
    Length,
}
