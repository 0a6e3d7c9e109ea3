//! Tree masks, by which each draft token sees only its ancestors among a sequence's drafts.

use core::ops::Range;

use ferrokern_simt::mma::AccFragment;
use ferrokern_simt::thread;

use super::Heads;
use super::sequences::Sequence;
use crate::parts::fragment;

/// A row of bits for each query. Bit `j` says whether it sees the key of its sequence's query `j`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Tree {
    /// Laid out as the queries are, with one head.
    pub masks: Heads,
    /// `i32`s in a row. Zero if there is no mask.
    pub words: u32,
}

impl Tree {
    /// The queries of a sequence whose keys a mask can hide.
    pub(super) fn drafts(&self) -> u32 {
        32 * self.words
    }

    /// Word `index` of the mask of `query`. Beyond its ends, a mask hides nothing.
    pub(super) fn word(&self, sequence: &Sequence, query: u32, index: i32) -> u32 {
        let row = self.masks.token(sequence.index, 0, sequence.first_query + query.min(sequence.queries - 1));
        if (index as u32) < self.words { row.at(index as usize).load() } else { u32::MAX }
    }

    /// Whether the mask of `query` lets it see the key of query `draft`, which is negative for a cached key.
    pub(super) fn shows(&self, sequence: &Sequence, query: u32, draft: i32) -> bool {
        self.word(sequence, query, draft >> 5) >> (draft & 31) & 1 == 1
    }

    /// How many keys are hidden from `query` between it and the `behind` before it that it sees.
    pub(super) fn hidden(&self, sequence: &Sequence, query: u32, behind: u32) -> u32 {
        let end = query.min(self.drafts());
        let (mut hidden, mut counted_from) = (0, end);
        // Each hidden key moves the window's start back, which may uncover more of them.
        while counted_from > query.saturating_sub(behind + hidden) {
            thread::keep_rolled();
            let first = query.saturating_sub(behind + hidden).max((counted_from - 1) / 32 * 32);
            let bits = !self.word(sequence, query, first as i32 / 32) >> (first % 32);
            hidden += (bits << (32 - (counted_from - first))).count_ones();
            counted_from = first;
        }
        hidden
    }

    /// Whether a mask has a bit for any of `keys`.
    pub(super) fn covers(&self, sequence: &Sequence, keys: Range<u32>) -> bool {
        let first = sequence.position(0);
        self.words > 0 && first < keys.end as i32 && keys.start as i32 - first < self.drafts() as i32
    }

    /// Masks a warp tile of scores for the keys from `key`. `queries` are those of this lane's two rows.
    pub(super) fn mask(&self, scores: &mut [AccFragment], sequence: &Sequence, key: u32, queries: [u32; 2]) {
        let draft = (key + fragment::column(0)) as i32 - sequence.position(0);
        for half in 0..2 {
            let word = |run: usize| self.word(sequence, queries[half], (draft >> 5) + run as i32);
            let mut low = word(0);
            for run in 0..scores.len().div_ceil(4) {
                let high = word(run + 1);
                let bits = ((u64::from(high) << 32 | u64::from(low)) >> (draft & 31)) as u32;
                for i in 0..2 * scores.len().min(4) {
                    if bits & 1 << (i / 2 * 8 + i % 2) == 0 {
                        scores[4 * run + i / 2][2 * half + i % 2] = f32::NEG_INFINITY;
                    }
                }
                low = high;
            }
        }
    }
}
