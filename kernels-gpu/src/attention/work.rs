//! The work item that every tuned kernel takes, and the order of a launch's items.
//!
//! A tile's rows are queries times heads that share one KV head, with the heads innermost, so that all of them share
//! each load of K and V.

use ferrokern_simt::{Shared, Vector, thread, warp};

use super::Problem;
use super::list::QueueAddress;
use super::scoring::Row;
use super::sequences::Sequence;
use crate::parts::divisor::Divisor;

/// What a kernel's tile of rows holds.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct TileShape {
    /// Heads in a tile.
    pub heads: Divisor<u32>,
    /// Queries in a tile. Rows beyond these times the heads are padding.
    pub queries: Divisor<u32>,
    /// Tiles across the heads that share one KV head, and across all heads.
    group_tiles: Divisor<u32>,
    head_tiles: Divisor<usize>,
}

impl TileShape {
    /// Tiles of `rows`, each with up to `most_heads` of the problem's heads.
    pub fn new(problem: &Problem, rows: u32, most_heads: u32) -> Self {
        let group = problem.group.value();
        let heads = group.min(rows).min(most_heads);
        let (group_tiles, divisor) = (group.div_ceil(heads), Divisor::<u32>::new);
        Self {
            heads: divisor(heads),
            queries: divisor(rows / heads),
            group_tiles: divisor(group_tiles),
            head_tiles: Divisor::<usize>::new((problem.heads.value() / group * group_tiles) as usize),
        }
    }

    /// Tiles across all heads.
    pub fn head_tiles(&self) -> usize {
        self.head_tiles.value()
    }
}

/// A tile of queries over some of its keys, for any head.
#[derive(Clone, Copy, Default)]
pub(super) struct Split {
    pub sequence: Sequence,
    pub query: u32,
    /// The first key, which starts a step, and the end. If there are none, both lie past the sequence's last key.
    pub keys: [u32; 2],
    /// Where the first query's partial result goes. Each later query's is `splits` further on.
    pub slot: u32,
    /// Parts that the tile's keys are split into. With one, the kernel stores the output itself.
    pub splits: u32,
}

/// Part `split` of the keys in `span`, in whole `step`s. `div_rem` divides by the number of parts.
pub(super) fn split_keys(
    sequence: &Sequence,
    ([first, end], step): ([u32; 2], u32),
    split: u32,
    div_rem: impl Fn(u32) -> (u32, u32),
) -> [u32; 2] {
    let first_step = first / step;
    let (each, longer) = div_rem(end.div_ceil(step) - first_step);
    let start = |split: u32| (first_step + split * each + split.min(longer)) * step;
    let keys = [start(split), start(split + 1).min(end)];
    if keys[0] < keys[1] { keys } else { [sequence.keys.next_multiple_of(step); 2] }
}

/// One block's work at a time.
#[derive(Clone, Copy, Default)]
pub(super) struct Work {
    pub split: Split,
    /// The tile's first head, and the KV head that it shares.
    pub head: u32,
    pub kv_head: u32,
}

pub(super) type EncodedWork = [Vector<i32>; 3];

impl Work {
    /// Whether the tile lies past the end of its sequence, or of the work list.
    pub fn is_padding(&self) -> bool {
        self.split.query >= self.split.sequence.queries
    }

    /// The first key of the last step. On Hopper a tile takes its keys from the last to the first, so that the masked
    /// steps come first. One that sees no key still takes a step, fully masked.
    pub fn last_step(&self, step: u32) -> u32 {
        let [first, end] = self.split.keys;
        first.max(end.saturating_sub(1) / step * step)
    }

    /// The vectors that hold it in memory.
    pub fn encode(&self) -> EncodedWork {
        let Split { sequence, query, keys: [first, end], slot, splits } = self.split;
        let tile = Vector::from_words([sequence.index as u32, query, first, end]);
        [
            Vector::from_words(sequence.spans()),
            tile,
            Vector::from_words([slot, splits, self.head, self.kv_head]),
        ]
    }

    /// The reverse of [`encode`](Self::encode), given a function that loads each vector.
    pub fn decode(load: impl Fn(usize) -> Vector<i32>) -> Self {
        let (
            [first_query, queries, first_key, keys],
            [index, query, first, end],
            [slot, splits, head, kv_head],
        ) = (load(0).words, load(1).words, load(2).words);
        let sequence = Sequence { index: index as usize, first_query, queries, first_key, keys };
        Self { split: Split { sequence, query, keys: [first, end], slot, splits }, head, kv_head }
    }

    /// Leaves it in shared memory, for a kernel that has no registers to hold it.
    pub fn post(&self, place: Shared<EncodedWork>) {
        let vectors = self.encode();
        (0..vectors.len()).for_each(|i| place.get(i as u32).store(vectors[i]));
    }

    /// What was [posted](Self::post), with the low 32 bits of its sequence's index. ptxas drops the loads of any part
    /// that goes unused.
    pub fn posted(place: Shared<EncodedWork>) -> Self {
        Self::decode(|i| place.get(i as u32).load())
    }

    /// The same through shuffles, which tell ptxas that all lanes share it.
    pub fn uniform(self) -> Self {
        let (uniform, Split { sequence, query, keys, slot, splits }) =
            (|it| warp::broadcast(it, 0), self.split);
        let sequence = Sequence {
            index: uniform(sequence.index as u32) as usize,
            first_query: uniform(sequence.first_query),
            queries: uniform(sequence.queries),
            first_key: uniform(sequence.first_key),
            keys: uniform(sequence.keys),
        };
        let (query, keys) = (uniform(query), [uniform(keys[0]), uniform(keys[1])]);
        Self { split: Split { sequence, query, keys, slot: uniform(slot), splits: uniform(splits) }, ..self }
    }
}

/// The work items of one launch.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Schedule {
    /// The tiles.
    pub tile: TileShape,
    /// The kernel's part of a work list. If that is null, `query_tiles` and `splits` give the items.
    pub queue: QueueAddress,
    /// Tiles of queries in a sequence, or for packed queries the slots of all.
    pub query_tiles: Divisor<usize>,
    /// Even parts of each tile's keys.
    pub splits: Divisor<u32>,
    /// Items in all, or with a work list the most that there can be.
    pub items: usize,
    /// The blocks that may start while the previous kernel runs.
    pub early_blocks: u32,
    /// The most keys that each of those then prefetches.
    pub early_keys: u32,
}

impl Schedule {
    /// Without a work list, with the keys of each tile in `splits` parts.
    pub fn even(problem: &Problem, tile: TileShape, splits: u32) -> Self {
        let (sequences, queries) = (&problem.sequences, tile.queries.value());
        let (batches, query_tiles) = if sequences.have_ragged_queries() {
            (1, sequences.slots(queries))
        } else {
            (sequences.count, sequences.queries.div_ceil(queries) as usize)
        };
        Self {
            tile,
            queue: QueueAddress::default(),
            query_tiles: Divisor::<usize>::new(query_tiles),
            splits: Divisor::<u32>::new(splits),
            items: batches * splits as usize * tile.head_tiles() * query_tiles,
            early_blocks: 0,
            early_keys: 0,
        }
    }

    /// With a work list's `queue`, which has room for `entries`.
    pub fn listed(problem: &Problem, tile: TileShape, queue: QueueAddress, entries: u32) -> Self {
        Self { queue, items: entries as usize * tile.head_tiles(), ..Self::even(problem, tile, 1) }
    }

    /// Whether the items come from a work list.
    pub fn is_listed(&self) -> bool {
        self.queue.is_some()
    }

    /// The work of `item`, for a kernel that takes `step` keys at a time.
    ///
    /// Without a work list, the last queries come first, since they see the most keys. Neighbouring items then read the
    /// same keys, or other heads of the same pages.
    pub(super) fn work(&self, problem: &Problem, item: usize, step: u32) -> Work {
        if self.is_listed() {
            let (entry, head_tile) = self.tile.head_tiles.div_rem(item);
            return self.of_heads(problem, self.queue.entry(entry), head_tile as u32);
        }
        let [batch, split, head_tile, tile] = self.place(item);
        let (sequence, query) = self.tile_of(problem, batch, tile);
        let mut work = self.of_heads(
            problem,
            self.even_split(problem, sequence, query, split as u32, step),
            head_tile as u32,
        );
        work.split.slot =
            (batch as u32 * problem.sequences.queries + query) * self.splits.value() + split as u32;
        work
    }

    /// Prefetches into L2 an item's entry, or else its lengths and page ids, which would be two dependent loads from
    /// memory. Each `thread` takes a line of those. It may precede the wait for the inputs, and the
    /// item need not exist.
    pub(super) fn prefetch(&self, Problem { sequences, .. }: &Problem, item: usize, thread: u32) {
        if self.is_listed() {
            return self.queue.prefetch_entry(self.tile.head_tiles.div_rem(item).0);
        }
        let ([batch, split, ..], pages, page) = (self.place(item), &sequences.pages, 32 * thread);
        sequences.prefetch(batch);
        if split == 0 && pages.table.is_some() && page < pages.size.div_rem(sequences.keys).0 {
            pages.table.of::<i32>().at(batch * pages.row_stride + page as usize).prefetch();
        }
    }

    /// An item's place in the batch, its split, its tile of heads and its tile of queries, without a work list.
    fn place(&self, item: usize) -> [usize; 4] {
        let (rest, from_last) = self.query_tiles.div_rem(item);
        let (rest, head_tile) = self.tile.head_tiles.div_rem(rest);
        // Keys are split only while the items are few.
        let (batch, split) = self.splits.div_rem(rest as u32 & (u32::MAX >> 1));
        let [batch, split] =
            if self.splits.value() > 1 { [batch as usize, split as usize] } else { [rest, 0] };
        [batch, split, head_tile, self.query_tiles.value() - 1 - from_last]
    }

    /// The sequence and the first query of a tile, without a work list.
    pub(super) fn tile_of(&self, problem: &Problem, batch: usize, tile: usize) -> (Sequence, u32) {
        let sequences = &problem.sequences;
        if sequences.have_ragged_queries() {
            sequences.in_slot(tile, self.tile.queries)
        } else {
            (sequences.get(batch), tile as u32 * self.tile.queries.value())
        }
    }

    pub(super) fn even_split(
        &self,
        problem: &Problem,
        sequence: Sequence,
        query: u32,
        split: u32,
        step: u32,
    ) -> Split {
        let span = problem.scoring.span(&sequence, query, self.tile.queries.value());
        let keys = split_keys(&sequence, (span, step), split, |steps| self.splits.div_rem(steps));
        Split { sequence, query, keys, slot: 0, splits: self.splits.value() }
    }

    pub(super) fn of_heads(&self, problem: &Problem, split: Split, head_tile: u32) -> Work {
        let (kv_head, in_group) = self.tile.group_tiles.div_rem(head_tile);
        Work { split, head: kv_head * problem.group.value() + in_group * self.tile.heads.value(), kv_head }
    }

    /// Whether the tile has all of its sequence's rows for its KV head. Its keys then need not stay in L2, where they
    /// would push out what the next kernels read.
    pub(super) fn reads_once(&self, work: &Work) -> bool {
        work.split.sequence.queries <= self.tile.queries.value() && self.tile.group_tiles.value() == 1
    }

    /// The queries of the tile's rows `first` and `last`.
    pub(super) fn queries(&self, work: &Work, [first, last]: [u32; 2]) -> [u32; 2] {
        [
            work.split.query + self.tile.heads.div_rem(first).0,
            work.split.query + self.tile.heads.div_rem(last).0,
        ]
    }

    /// The tile's first query, and the last that exists.
    pub(super) fn real_queries(&self, Work { split, .. }: &Work) -> [u32; 2] {
        [split.query, (split.query + self.tile.queries.value()).min(split.sequence.queries) - 1]
    }

    /// The query and the head of the tile's `row`. For padding, the head exists but the query may not.
    pub(super) fn row(&self, problem: &Problem, work: &Work, row: u32) -> Row {
        let (query, head) = self.tile.heads.div_rem(row);
        Row { query: work.split.query + query, head: (work.head + head).min(problem.heads.value() - 1) }
    }

    /// [`row`](Self::row), and whether it is real, not padding.
    pub(super) fn real_row(&self, problem: &Problem, work: &Work, row: u32) -> (Row, bool) {
        let ((query, head), own) = (self.tile.heads.div_rem(row), self.row(problem, work, row));
        let is_in_tile = query < self.tile.queries.value()
            && work.head + head < (work.kv_head + 1) * problem.group.value();
        (own, is_in_tile && own.query < work.split.sequence.queries)
    }
}

/// The parameters of the decode and portable kernels. A block takes just one item, since a loop over items would spill.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub schedule: Schedule,
    /// The item of the first block.
    pub first_item: usize,
    pub problem: Problem,
}

impl Params {
    pub(super) fn own_item(&self) -> usize {
        self.first_item + thread::block() as usize
    }

    pub(super) fn own_work(&self, step: u32) -> Work {
        self.schedule.work(&self.problem, self.own_item(), step)
    }
}
