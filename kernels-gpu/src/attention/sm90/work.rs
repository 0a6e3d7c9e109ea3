//! The tile scheduler. The producer and the consumers each walk the same list of tiles.

use ferrokern_simt::{thread, warp};

use super::{Params, QUERIES};
use crate::attention::sequences::Sequence;

/// One tile of queries. It takes its keys from the last to the first, so that the masked steps come first.
///
/// Queries and keys are indices within their sequence. A tile that sees no key still takes one step, fully masked.
#[derive(Clone, Copy)]
pub struct Work {
    pub sequence: Sequence,
    pub head: u32,
    pub query: u32,
    pub first_key: u32,
    pub last_key: u32,
}

impl Work {
    /// Whether the tile lies past the end of its sequence.
    pub fn is_padding(&self) -> bool {
        self.query >= self.sequence.queries
    }

    /// The sequence's place along the batch axis of a tensor, which may be `packed`.
    pub fn batch(&self, packed: bool) -> u32 {
        if packed { 0 } else { self.sequence.index as u32 }
    }
}

/// Returns a `value` that all lanes share, through a shuffle that tells ptxas so.
fn uniform(value: u32) -> u32 {
    warp::broadcast(value, 0)
}

impl Params {
    /// The plain kernel's mask: how many keys, from the first, `query` sees.
    pub(super) fn visible_keys(&self, query: u32) -> u32 {
        (query.wrapping_add_signed(self.diagonal) as i32).max(0).min(self.keys as i32) as u32
    }

    /// This block's tiles. In the general kernel whole warps must iterate together, and skip
    /// [padding](Work::is_padding).
    pub(super) fn own_work<const KEYS: usize, const GENERAL: bool>(&self) -> impl Iterator<Item = Work> {
        let (mut job, mut second, step) = (thread::block(), false, KEYS as u32);
        core::iter::from_fn(move || {
            if job >= self.jobs {
                return None;
            }
            let sequences = &self.problem.sequences;
            if GENERAL && sequences.query_starts.is_some() {
                // All heads of a tile cost the same, so each wave of jobs is about even. Late tiles go first.
                let (slot, head) = self.heads.div_rem(self.jobs - 1 - job);
                let (sequence, query) = sequences.in_slot(slot as usize, QUERIES);
                job += thread::blocks();
                return Some(self.general_work(sequence, head, query, step));
            }
            let (rest, early) = self.jobs_per_head.div_rem(job);
            let (batch, head) = self.heads.div_rem(rest);
            let late = self.query_tiles - 1 - early;
            let query = if second { early } else { late } * QUERIES;
            second = self.paired && !second && early != late;
            job += if second { 0 } else { thread::blocks() };
            if GENERAL {
                return Some(self.general_work(sequences.get(batch as usize), head, query, step));
            }
            let last_key = self.visible_keys(query + QUERIES - 1).saturating_sub(1) / step * step;
            let sequence = Sequence { index: batch as usize, ..Sequence::default() };
            Some(Work { sequence, head, query, first_key: 0, last_key })
        })
    }

    fn general_work(&self, sequence: Sequence, head: u32, query: u32, step: u32) -> Work {
        let sequence = Sequence {
            index: uniform(sequence.index as u32) as usize,
            first_query: uniform(sequence.first_query),
            queries: uniform(sequence.queries),
            first_key: uniform(sequence.first_key),
            keys: uniform(sequence.keys),
        };
        let (query, scoring) = (uniform(query), &self.problem.scoring);
        let last_key = scoring.visible(&sequence, query + QUERIES - 1)[1].saturating_sub(1) / step * step;
        let first_key = (scoring.visible(&sequence, query)[0] / step * step).min(last_key);
        Work { sequence, head, query, first_key, last_key }
    }
}
