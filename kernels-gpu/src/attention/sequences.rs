//! Where each sequence's queries and keys lie. Lengths and page ids come from device memory, so none is
//! trusted: a bad one reads as empty, and [`validation`](super::validation) reports it.

use ferrokern_simt::{Address, thread};

use crate::parts::divisor::Divisor;
use crate::parts::vectors::load_bits;

/// The most tokens along an axis, and the most heads. A position plus a distance then fits an `i32`.
pub const MAX_TOKENS: u32 = 1_000_000_000;

/// The page table of a paged cache.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Pages {
    /// `i32`, with a row for each sequence. Null for a dense cache.
    pub table: Address,
    /// In elements.
    pub row_stride: usize,
    /// Tokens in a page. For a dense cache it is [`RUN_KEYS`](super::RUN_KEYS).
    pub size: Divisor<u32>,
    /// Pages in the pool.
    pub count: u32,
}

impl Pages {
    /// The id of a sequence's `page`, which holds some of its keys. It may be outside the pool.
    pub(super) fn id(&self, sequence: usize, page: u32) -> u32 {
        self.table.of().at(sequence * self.row_stride + page as usize).load()
    }
}

/// The sequences of a batch. Each address is of `i32`s, and may be null.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Sequences {
    pub count: usize,
    /// The most queries of a sequence, or if they are packed, the queries of the whole batch.
    pub queries: u32,
    /// The same for the keys.
    pub keys: u32,
    /// The most keys of one packed sequence, which a bias may limit.
    pub longest: u32,
    /// Whether no kernel that may still run writes the lengths or the page ids. It is false with a work list.
    pub are_settled: bool,
    pub query_starts: Address,
    pub key_starts: Address,
    pub key_lengths: Address,
    pub pages: Pages,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Sequence {
    pub index: usize,
    pub first_query: u32,
    pub queries: u32,
    pub first_key: u32,
    pub keys: u32,
}

impl Sequence {
    /// The position of `query` among the keys. The last query has that of the last key.
    pub fn position(&self, query: u32) -> i32 {
        query as i32 + (self.keys as i32 - self.queries as i32)
    }

    /// Its place along the batch axis of a tensor, which is packed if it has `starts`.
    pub fn batch(&self, starts: Address) -> u32 {
        if starts.is_some() { 0 } else { self.index as u32 }
    }

    /// All but the index, as a work list stores it.
    pub fn spans(&self) -> [u32; 4] {
        [self.first_query, self.queries, self.first_key, self.keys]
    }
}

/// Loads an `i32` as a `u32`, so that a negative entry fails every upper bound.
pub(super) fn entry(array: Address, index: usize) -> u32 {
    array.of().at(index).load()
}

/// The first token and the length of a packed sequence.
fn packed_span(starts: Address, index: usize, room: u32, longest: u32) -> (u32, u32) {
    let (start, end) = (entry(starts, index), entry(starts, index + 1));
    if start <= end && end <= room && end - start <= longest { (start, end - start) } else { (0, 0) }
}

impl Sequences {
    /// Runs `loads` of lengths or page ids, after a wait for the previous kernel if that may write them.
    pub(super) fn once_written<U>(&self, loads: impl FnOnce() -> U) -> U {
        if !self.are_settled {
            thread::await_previous_kernel();
        }
        thread::ahead_of_inputs_if(self.are_settled, loads)
    }

    /// Whether any length is on the device.
    pub fn are_ragged(&self) -> bool {
        self.query_starts.is_some() || self.have_ragged_keys()
    }

    /// Whether only the device knows how the queries divide among several sequences.
    pub fn have_ragged_queries(&self) -> bool {
        self.query_starts.is_some() && self.count > 1
    }

    /// Whether what follows a sequence's last key may be another sequence's, or unused.
    pub(super) fn have_ragged_keys(&self) -> bool {
        self.key_starts.is_some() || self.key_lengths.is_some()
    }

    /// The first query of a sequence, and their number.
    pub(super) fn queries_of(&self, index: usize) -> (u32, u32) {
        let starts = self.query_starts;
        if starts.is_some() { packed_span(starts, index, self.queries, u32::MAX) } else { (0, self.queries) }
    }

    pub(super) fn get(&self, index: usize) -> Sequence {
        // This load goes first, so that it does not wait for the others.
        let length = load_bits(self.key_lengths.of::<i32>().at(index), self.key_lengths.is_some());
        let (first_query, queries) = self.queries_of(index);
        let mut sequence = Sequence { index, first_query, queries, first_key: 0, keys: self.keys };
        if self.key_starts.is_some() {
            (sequence.first_key, sequence.keys) =
                packed_span(self.key_starts, index, self.keys, self.longest);
        }
        if self.key_lengths.is_some() {
            sequence.keys = if length <= self.keys { length } else { 0 };
        }
        sequence
    }

    /// Prefetches into L2 what [`get`](Self::get) loads.
    pub(super) fn prefetch(&self, index: usize) {
        let prefetch = |array: Address| {
            if array.is_some() {
                array.of::<i32>().at(index).prefetch();
            }
        };
        prefetch(self.query_starts);
        prefetch(self.key_starts);
        prefetch(self.key_lengths);
    }

    /// An upper bound on the tiles of `tile` packed queries, which the host can compute without any length.
    ///
    /// Sequence `s` owns the slots from `start / tile + s`. That is enough for its tiles, with at most one to spare.
    pub fn slots(&self, tile: u32) -> usize {
        (self.queries / tile) as usize + self.count
    }

    /// The sequence that owns a slot, and the slot's first query in it. For a spare slot, that query is past the end.
    pub(super) fn in_slot(&self, slot: usize, tile: Divisor<u32>) -> (Sequence, u32) {
        let (tiles_in, start) =
            (|queries: u32| tile.div_rem(queries).0 as usize, |index| entry(self.query_starts, index));
        let (mut low, mut high) = (0, self.count);
        while high - low > 1 {
            // An offset out of range must not hide the sequences after it.
            let middle = (low + high) / 2;
            let mut probe = middle;
            while probe < high && start(probe) > self.queries {
                probe += 1;
            }
            let is_before = probe < high && tiles_in(start(probe)) + probe <= slot;
            (low, high) = if is_before { (probe, high) } else { (low, middle) };
        }
        let sequence = self.get(low);
        let own = slot.wrapping_sub(tiles_in(sequence.first_query) + low);
        (sequence, own.min(tiles_in(sequence.queries) + 1) as u32 * tile.value())
    }
}
