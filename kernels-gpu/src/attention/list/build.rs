//! The kernel that writes a work list, with a block for each queue.
//!
//! A block first chooses a budget, the most keys in a split. Each lane estimates how long the queue takes under a
//! budget of its own, around a worker's fair share of all the keys. The block then sorts the sequences by the length of
//! their splits, longest first. A sequence's entries stay together, so that they share its keys in L2.
//!
//! Atomics decide the order within a bucket of the sort, and where partial results go, but no bit of a result.

use ferrokern_simt::math::{exp2, reciprocal};
use ferrokern_simt::{Address, Shared, field, thread, warp};

use super::{Join, QueueAddress, Record};
use crate::attention::scoring::Scoring;
use crate::attention::sequences::{Sequence, Sequences};
use crate::attention::work::{Split, split_keys};
use crate::parts::reduce::across_lanes;
use crate::parts::schedule::every;

/// A warp takes one sequence at a time, and the whole kernel is on the critical path, so there are many.
const WARPS: u32 = 16;
/// Threads in a block.
pub const THREADS: u32 = WARPS * warp::LANES;
/// Shared memory of a block.
pub const SHARED_BYTES: u32 = size_of::<Storage>() as u32;
const LANES: usize = warp::LANES as usize;
/// Each lane's budget is 2 to this power times the one before, so they run from a quarter of a fair share to four.
const BUDGET_STEP: f32 = 2.0 / 15.0;

/// How long a kernel's items take, in the time of one key.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Cost {
    /// An item's start and end.
    pub item: f32,
    /// Storing and combining a partial result, beyond that.
    pub split: f32,
    /// The fewest keys that are worth a split.
    pub least_keys: f32,
    /// The share of a full wave's time that a nearly empty one takes. It is below 1 where memory is the limit.
    pub least_wave: f32,
}

/// What one kernel takes from the list.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Queue {
    /// The fewest and the most queries of its sequences.
    pub queries: [u32; 2],
    /// Queries in a tile.
    pub tile_queries: u32,
    /// The base-2 logarithm of the keys in a step.
    pub step_shift: u32,
    /// Room for entries. Zero if the list lacks this queue.
    pub entries: u32,
    /// Its first slot for partial results.
    pub first_slot: u32,
    /// Its number of slots. With none, nothing is split.
    pub slots: u32,
    /// Entries that run at once: the resident blocks over the tiles of heads.
    pub workers: f32,
    /// See [`Cost`].
    pub cost: Cost,
}

/// The kernel's parameters.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub queues: [Queue; 2],
    pub addresses: [QueueAddress; 2],
    /// Gets each sequence's spans, unless it is null.
    pub spans: Address,
    pub sequences: Sequences,
    pub scoring: Scoring,
}

#[repr(C)]
struct Storage {
    /// Each warp's keys in all its tiles, and in its longest.
    totals: [[f32; 2]; WARPS as usize],
    /// Each warp's [`Tally`] for each budget.
    tallies: [[Tally; LANES]; WARPS as usize],
    /// The part of each tally's time that is in split sequences.
    split_times: [[f32; LANES]; WARPS as usize],
    /// Entries in each bucket of the sort, and those placed so far.
    counts: [u32; LANES],
    placed: [u32; LANES],
    /// Slots and joins taken so far.
    taken: [u32; 2],
}

/// What some sequences come to under a budget.
#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
struct Tally {
    time: f32,
    longest_item: f32,
    entries: f32,
    slots: f32,
}

impl Tally {
    fn plus(self, other: Self) -> Self {
        Self {
            time: self.time + other.time,
            longest_item: self.longest_item.max(other.longest_item),
            entries: self.entries + other.entries,
            slots: self.slots + other.slots,
        }
    }
}

/// A sequence as a queue sees it.
struct Load {
    sequence: Sequence,
    /// Zero if it belongs to the other queue.
    tiles: u32,
    /// In its average tile.
    keys: f32,
}

/// The splits of `keys`, given the reciprocal of a budget.
fn splits_of(keys: f32, per_budget: f32) -> u32 {
    (keys * per_budget) as u32 + 1
}

impl Load {
    /// Half an octave of the keys in a split, counted from the longest.
    fn bucket(&self, splits: u32) -> u32 {
        let half_octaves = (self.keys * reciprocal(splits as f32)).to_bits() >> 22;
        warp::LANES - 1 - half_octaves.saturating_sub(16f32.to_bits() >> 22).min(warp::LANES - 1)
    }
}

struct Builder<'a> {
    params: &'a Params,
    queue: Queue,
    address: QueueAddress,
}

macro_rules! stored {
    ($name:ident) => {
        field!(Shared::base() => Storage, $name)
    };
}

pub(in crate::attention) fn run(params: &Params) {
    thread::await_inputs();
    // Indexing by the block would copy the parameters to the stack.
    let build = |index: usize| {
        thread::keep_branch();
        Builder { params, queue: params.queues[index], address: params.addresses[index] }.build()
    };
    if thread::block() == 0 { build(0) } else { build(1) }
}

impl Builder<'_> {
    fn build(&self) {
        let Params { sequences, spans, .. } = self.params;
        if spans.is_some() && thread::block() == 0 {
            self.by_threads().for_each(|index| {
                spans.of().at(index).store(Record::from_words(sequences.get(index).spans()))
            });
        }
        if !self.address.is_some() {
            return;
        }
        if warp::index() == 0 {
            stored!(counts).get(warp::lane()).store(0);
            stored!(placed).get(warp::lane()).store(0);
        }
        if thread::index() == 0 {
            stored!(taken).store([0; 2]);
        }
        let [keys, longest] = self.measure();
        let Some(per_budget) = self.choose_budget(keys * reciprocal(self.queue.workers)) else {
            return self.address.store_header(0, 0, 0);
        };
        let (starts, entries) = self.sort(per_budget);
        self.by_warps().for_each(|index| self.emit(&self.load(index), per_budget, starts));
        thread::sync_block();
        if thread::index() == 0 {
            let joins = stored!(taken).get(1).load();
            self.address.store_header(entries.min(self.queue.entries), joins, splits_of(longest, per_budget));
        }
    }

    fn by_threads(&self) -> impl Iterator<Item = usize> {
        every(thread::index() as usize, THREADS as usize, self.params.sequences.count)
    }

    fn by_warps(&self) -> impl Iterator<Item = usize> {
        every(warp::index() as usize, WARPS as usize, self.params.sequences.count)
    }

    fn span(&self, sequence: &Sequence, tile: u32) -> [u32; 2] {
        self.params.scoring.span(sequence, tile * self.queue.tile_queries, self.queue.tile_queries)
    }

    fn load(&self, index: usize) -> Load {
        let (sequence, [fewest, most]) = (self.params.sequences.get(index), self.queue.queries);
        if sequence.queries < fewest || sequence.queries > most {
            return Load { sequence, tiles: 0, keys: 0.0 };
        }
        let last = (sequence.queries - 1) / self.queue.tile_queries.max(1);
        let ([a, b], [c, d]) = (self.span(&sequence, 0), self.span(&sequence, last));
        Load { sequence, tiles: last + 1, keys: ((b - a) + (d - c)) as f32 / 2.0 }
    }

    /// The keys in all the tiles, and in the longest.
    fn measure(&self) -> [f32; 2] {
        let reduce = |[all, longest]: [f32; 2], lanes| {
            [across_lanes(all, lanes, |a, b| a + b), across_lanes(longest, lanes, f32::max)]
        };
        let own = self
            .by_threads()
            .map(|index| self.load(index))
            .fold([0.0; 2], |[all, longest]: [f32; 2], load| {
                [all + load.tiles as f32 * load.keys, longest.max(load.keys)]
            });
        let (own, place) = (reduce(own, warp::LANES), stored!(totals).get(warp::index()));
        if warp::lane() == 0 {
            place.store(own);
        }
        thread::sync_block();
        reduce(stored!(totals).get(warp::lane() % WARPS).load(), WARPS)
    }

    /// The reciprocal of the quickest budget that fits the list. None if bad offsets make too many tiles to count.
    fn choose_budget(&self, fair_share: f32) -> Option<f32> {
        let (Queue { cost, entries, slots, workers, .. }, lane) = (self.queue, warp::lane());
        let budget = (fair_share * exp2(lane as f32 * BUDGET_STEP - 2.0)).max(cost.least_keys);
        // The last lane splits nothing. The others add a key, so that a whole number of budgets needs no further split.
        let per_budget = if lane == warp::LANES - 1 { 0.0 } else { reciprocal(budget + 1.0) };
        let mut split_time = 0.0;
        let own = self.by_warps().map(|index| self.load(index)).fold(Tally::default(), |tally, load| {
            let (splits, is_own) = (splits_of(load.keys, per_budget) as f32, load.tiles > 0);
            let item =
                load.keys * reciprocal(splits) + cost.item + if splits > 1.0 { cost.split } else { 0.0 };
            let (entries, slots) = (
                load.tiles as f32 * splits,
                if splits > 1.0 { load.sequence.queries as f32 * splits } else { 0.0 },
            );
            split_time += if splits > 1.0 { entries * item } else { 0.0 };
            tally.plus(Tally {
                time: entries * item,
                longest_item: if is_own { item } else { 0.0 },
                entries,
                slots,
            })
        });
        stored!(tallies).get(warp::index()).get(lane).store(own);
        stored!(split_times).get(warp::index()).get(lane).store(split_time);
        thread::sync_block();
        let all = (0..WARPS)
            .fold(Tally::default(), |all, warp| all.plus(stored!(tallies).get(warp).get(lane).load()));
        let split_time: f32 = (0..WARPS).map(|warp| stored!(split_times).get(warp).get(lane).load()).sum();

        // Items take as many waves as if they were all the longest.
        let in_waves = |time: f32| {
            let waves = time * reciprocal(workers * all.longest_item.max(1.0));
            let whole_waves = (waves - 0.01) as u32 as f32;
            all.longest_item * (whole_waves + (waves - whole_waves).max(cost.least_wave))
        };
        // The splits come first. If a few of those need a further wave, their workers still get their share of the rest.
        let after_splits = if split_time > 0.0 {
            in_waves(split_time) + (all.time - split_time) * reciprocal(workers)
        } else {
            0.0
        };
        let time = in_waves(all.time).max(after_splits);
        let fits = per_budget == 0.0 || all.entries <= entries as f32 && all.slots <= slots as f32;
        let time = if fits { time } else { f32::INFINITY };
        let is_quickest = time == across_lanes(time, warp::LANES, f32::min);
        let chosen =
            across_lanes(if is_quickest { per_budget } else { f32::INFINITY }, warp::LANES, f32::min);
        (across_lanes(all.entries, warp::LANES, f32::min) < (1 << 30) as f32).then_some(chosen)
    }

    /// The first entry of this lane's bucket, and the number of entries.
    fn sort(&self, per_budget: f32) -> (u32, u32) {
        for load in self.by_threads().map(|index| self.load(index)) {
            let splits = splits_of(load.keys, per_budget);
            stored!(counts).get(load.bucket(splits)).fetch_add(load.tiles * splits);
        }
        thread::sync_block();
        let (lane, count) = (warp::lane(), stored!(counts).get(warp::lane()).load());
        let end = (0..5).fold(count, |sum, step| {
            let earlier = warp::broadcast(sum, lane.wrapping_sub(1 << step));
            if lane >= 1 << step { sum + earlier } else { sum }
        });
        (end - count, warp::broadcast(end, warp::LANES - 1))
    }

    /// Has the warp write a sequence's entries, from its last tile to its first, and its joins.
    fn emit(&self, load @ &Load { sequence, tiles, keys }: &Load, per_budget: f32, starts: u32) {
        if tiles == 0 {
            return;
        }
        let (splits, lane) = (splits_of(keys, per_budget), warp::lane());
        let (bucket, joins) = (load.bucket(splits), if splits > 1 { sequence.queries } else { 0 });
        let take = |counter: Shared<u32>, count| {
            warp::broadcast(if lane == 0 { counter.fetch_add(count) } else { 0 }, 0)
        };
        let first = warp::broadcast(starts, bucket) + take(stored!(placed).get(bucket), tiles * splits);
        let first_slot = self.queue.first_slot + take(stored!(taken).get(0), joins * splits);
        let first_join = take(stored!(taken).get(1), joins);
        // Only sequences that overlap, through a bad offset, can have more entries than there is room for.
        let entries = (tiles * splits).min(self.queue.entries.saturating_sub(first));
        for entry in every(lane as usize, LANES, entries as usize).map(|entry| entry as u32) {
            let (tile, split) = (tiles - 1 - entry / splits, entry % splits);
            let (query, span) =
                (tile * self.queue.tile_queries, (self.span(&sequence, tile), 1 << self.queue.step_shift));
            let keys = split_keys(&sequence, span, split, |steps| (steps / splits, steps % splits));
            self.address.store_entry(
                first + entry,
                Split { sequence, query, keys, slot: first_slot + query * splits + split, splits },
            );
        }
        for query in every(lane as usize, LANES, joins as usize).map(|query| query as u32) {
            let join = Join { index: sequence.index, query, slot: first_slot + query * splits, splits };
            self.address.store_join(first_join + query, join);
        }
    }
}
