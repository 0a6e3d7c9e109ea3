//! The description of a call that every attention kernel takes.

use ferrokern_simt::{Address, Global};

use super::scoring::{Row, Scoring};
use super::sequences::{Sequence, Sequences};
use super::validation::Validation;
use crate::parts::divisor::Divisor;
use crate::parts::rows::Scales;

/// A tensor of shape [batch, length, heads, head dim]. Strides are in elements.
///
/// Packed sequences have a batch stride of zero. In a paged cache the batch is the pool of pages.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Heads {
    pub address: Address,
    pub batch_stride: usize,
    pub token_stride: usize,
    pub head_stride: usize,
    /// Whether every head starts at a multiple of 16 bytes.
    pub aligned: bool,
}

impl Heads {
    pub(super) fn token<T>(&self, batch: usize, head: u32, token: u32) -> Global<T> {
        let in_batch = head as usize * self.head_stride + token as usize * self.token_stride;
        self.address.of().at(batch * self.batch_stride + in_batch)
    }

    /// One row of a tensor that is laid out as the queries are.
    pub(super) fn row<T>(&self, sequence: &Sequence, row: Row) -> Global<T> {
        self.token(sequence.index, row.head, sequence.first_query + row.query)
    }
}

/// What to compute.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Problem {
    pub query: Heads,
    pub key: Heads,
    pub value: Heads,
    pub output: Heads,
    /// An `f32` for each row of the output, or null.
    pub lse: Heads,
    pub sequences: Sequences,
    pub scoring: Scoring,
    pub heads: Divisor<u32>,
    /// Query heads for each head of the keys and values.
    pub group: Divisor<u32>,
    /// Of the query and the key.
    pub head_dim: u32,
    /// Of the value and the output.
    pub value_dim: u32,
    /// The key's head dim, if the cache is aligned, no run of keys crosses a page, and the value's head dim is the one
    /// that a kernel of this width is built for. Otherwise zero.
    pub whole_dim: u32,
    /// `f32`, of shape [slots, heads, [`partial_len`](super::partial_len)], for the results of split keys.
    pub partials: Address,
    /// An `f32` for each head, or null.
    pub sinks: Address,
    /// Of each KV head's keys, and of its values. Null unless the cache is FP8.
    pub scales: [Scales; 2],
    pub validation: Validation,
}
