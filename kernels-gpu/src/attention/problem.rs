//! The description of a call that every attention kernel takes.

use ferrokern_simt::{Address, Float, Global, thread, warp};

use super::scoring::{Row, Scoring};
use super::sequences::{Sequence, Sequences};
use super::softmax::{Softmax, log_sum_exp};
use crate::parts::divisor::Divisor;
use crate::parts::tile::Window;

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

/// Returns `pointer`, hidden from the optimiser. It would otherwise add each constant offset to the tensor's address
/// ahead of the main loop, and keep all those addresses in registers.
pub(super) fn opaque_pointer<T>(pointer: Global<T>) -> Global<T> {
    let [low, high] = [0, 32].map(|shift| u64::from(thread::opaque((pointer.address() >> shift) as u32)));
    Address(high << 32 | low).of()
}

impl Heads {
    pub(super) fn token<T>(&self, batch: usize, head: usize, token: u32) -> Global<T> {
        let offset = batch * self.batch_stride + head * self.head_stride + token as usize * self.token_stride;
        self.address.of().at(offset)
    }

    /// The `size[0]` tokens from `token`, of a head with `size[1]` elements.
    pub(super) fn window<T>(&self, batch: usize, head: usize, token: u32, size: [u32; 2]) -> Window<T> {
        Window {
            origin: opaque_pointer(self.token(batch, head, token)),
            row_stride: self.token_stride,
            rows: size[0],
            columns: size[1],
            aligned: self.aligned,
        }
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
    pub heads: Divisor<usize>,
    /// Query heads for each head of the keys and values.
    pub group: Divisor<usize>,
    pub head_dim: u32,
}

/// A run of a sequence's keys that lie one after another.
#[derive(Clone, Copy)]
pub(super) struct KeyRun {
    pub batch: usize,
    pub token: u32,
    pub keys: u32,
}

impl Problem {
    /// The `most` keys from `key`, or as many as exist. In a paged cache they must share a page.
    pub(super) fn key_run(&self, sequence: &Sequence, key: u32, most: u32) -> KeyRun {
        self.key_run_on(self.page_of(sequence, key), sequence, key, most)
    }

    /// The id of the page that holds `key`. This is the only load of [`key_run`](Self::key_run), so it can start
    /// early.
    pub(super) fn page_of(&self, sequence: &Sequence, key: u32) -> u32 {
        let pages = &self.sequences.pages;
        if pages.table.is_some() && key < sequence.keys { pages.id(sequence.index, key) } else { u32::MAX }
    }

    /// [`key_run`](Self::key_run), given the `page` from [`page_of`](Self::page_of).
    pub(super) fn key_run_on(&self, page: u32, sequence: &Sequence, key: u32, most: u32) -> KeyRun {
        let (pages, keys) = (&self.sequences.pages, sequence.keys.saturating_sub(key).min(most));
        if !pages.table.is_some() {
            KeyRun { batch: sequence.index, token: sequence.first_key + key, keys }
        } else if page < pages.count {
            KeyRun { batch: page as usize, token: pages.slot(key), keys }
        } else {
            KeyRun { batch: 0, token: 0, keys: 0 }
        }
    }

    /// Up to `most` rows from `first` of a tensor that is laid out as the queries are.
    pub(super) fn rows<T>(&self, tensor: &Heads, sequence: &Sequence, first: Row, most: u32) -> Window<T> {
        let size = [sequence.queries.saturating_sub(first.query).min(most), self.head_dim];
        tensor.window(sequence.index, first.head, sequence.first_query + first.query, size)
    }

    /// Stores the log-sum-exp of a warp tile's rows, if it was asked for. `row` gives this lane's upper and lower
    /// row.
    pub(super) fn store_lse<T: Float>(
        &self,
        softmax: &Softmax,
        sequence: &Sequence,
        row: impl Fn(usize) -> Row,
    ) {
        if self.lse.address.is_some() {
            let lse = softmax.totals().map(|totals| log_sum_exp::<T>(totals, self.scoring.scale_log2));
            for half in 0..2 {
                if row(half).query < sequence.queries && warp::lane().is_multiple_of(4) {
                    self.lse.row(sequence, row(half)).store(lse[half]);
                }
            }
        }
    }
}
