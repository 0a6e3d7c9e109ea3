//! The tile scheduler. Each producer walks the same tiles, and in the plain kernel each consumer too.

use ferrokern_simt::{thread, warp};

use super::{Params, ROWS};
use crate::attention::sequences::Sequence;
use crate::attention::work::{Split, Work};

impl Params {
    /// The plain kernel's mask: how many keys, from the first, `query` sees.
    pub(super) fn visible_keys(&self, query: u32) -> u32 {
        (query.wrapping_add_signed(self.diagonal) as i32).max(0).min(self.keys as i32) as u32
    }

    /// This block's job in its `turn`, among `jobs` that fall in cost. In the last wave it may lie past them.
    fn job_in_order(&self, turn: u32, jobs: u32) -> u32 {
        let (block, blocks) = (thread::block(), thread::blocks());
        // Half of the blocks take their jobs backwards. Those that memory limits then run beside those that it does not.
        let is_backwards = self.schedule.is_listed() && self.heads.div_rem(block).0 % 2 == 1;
        let wave = if is_backwards { (jobs - 1) / blocks - turn } else { turn };
        // Each wave goes through the blocks in the opposite direction to the one before, which evens out their costs.
        wave * blocks + if wave % 2 == 0 { block } else { blocks - 1 - block }
    }

    /// This block's tiles. In the general kernel whole warps must iterate together, and skip
    /// [padding](Work::is_padding).
    pub(super) fn own_work<const KEYS: usize, const GENERAL: bool>(&self) -> impl Iterator<Item = Work> {
        let (schedule, problem, step) = (&self.schedule, &self.problem, KEYS as u32);
        let (is_listed, blocks) = (GENERAL && schedule.is_listed(), thread::blocks());
        let is_in_order = is_listed || GENERAL && problem.sequences.query_starts.is_some();
        let (mut job, mut second) = (if is_in_order { 0 } else { thread::block() }, false);
        core::iter::from_fn(move || {
            let jobs = if is_listed {
                warp::broadcast(schedule.queue.entries(), 0) * self.heads.value()
            } else {
                self.jobs
            };
            if job >= jobs {
                return None;
            }
            let (rest, early) = self.jobs_per_head.div_rem(job);
            let (mut batch, mut head) = self.heads.div_rem(rest);
            let late = self.query_tiles - 1 - early;
            let mut tile = if second { early } else { late };
            if is_in_order {
                let own = self.job_in_order(job / blocks, jobs);
                job += blocks;
                if own >= jobs {
                    return Some(Work::default());
                }
                let (slot, head_tile) = self.heads.div_rem(own);
                (batch, head, tile) =
                    (0, head_tile, if is_listed { slot } else { self.query_tiles - 1 - slot });
            } else {
                second = self.paired && !second && early != late;
                job += if second { 0 } else { blocks };
            }
            if !GENERAL {
                let (sequence, query) =
                    (Sequence { index: batch as usize, ..Sequence::default() }, tile * ROWS);
                let split = Split {
                    sequence,
                    query,
                    keys: [0, self.visible_keys(query + ROWS - 1)],
                    slot: 0,
                    splits: 1,
                };
                return Some(Work { split, head, kv_head: self.group.div_rem(head).0 });
            }
            let split = if is_listed {
                schedule.queue.entry(tile as usize)
            } else {
                let (sequence, query) = schedule.tile_of(problem, batch as usize, tile as usize);
                schedule.even_split(problem, sequence, query, 0, step)
            };
            Some(schedule.of_heads(problem, split, head).uniform())
        })
    }
}
