//! How large a call's work list is, and what each of its queues takes.

use ferrokern_kernels::attention::list::{Cost, Queue, QueueAddress, RECORD_BYTES};
use ferrokern_kernels::attention::{Problem, Schedule, TileShape};
use ferrokern_simt::Address;

use crate::Properties;
use crate::ops::attention::choice::{Choice, resident};

// These costs are estimates from the kernels' prologues and epilogues, tried on an H200 with the `serve` cases.
/// Another block on the SM streams while one starts or ends, and a few blocks alone still keep the memory busy.
const DECODE: Cost = Cost { item: 64.0, split: 32.0, least_keys: 256.0, least_wave: 0.75 };
/// An item's ends take about two steps, and its partial result is as many bytes as a step loads, stored and read.
const HOPPER: Cost = Cost { item: 256.0, split: 256.0, least_keys: 256.0, least_wave: 1.0 };
/// A block that has its SM to itself runs faster.
const PORTABLE: Cost = Cost { item: 64.0, split: 64.0, least_keys: 256.0, least_wave: 0.75 };
/// Nothing overlaps a block's ends, which take about three steps. A partial result is as many bytes as two steps load.
/// These are estimates, and have not been tried on a GPU.
const LATENT: Cost = Cost { item: 192.0, split: 128.0, least_keys: 256.0, least_wave: 1.0 };

/// About the shared memory of the widest portable kernels, which have registers for two blocks on an SM.
const PORTABLE_BYTES: u32 = 96 << 10;
/// One block writes a queue, so a plain call with more sequences than this does without. So many even out anyway.
const MOST_SEQUENCES: usize = 4096;
/// A dense call with fewer keys is over before a work list could pay for itself.
const LEAST_DENSE_KEYS: u32 = 2048;

/// All that a work list's entries depend on, but the lengths. A call may run any list of its own layout.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    /// The decode kernel's queue, then that of the Hopper or the portable kernel.
    pub queues: [Queue; 2],
    /// The start of the scratch memory that partial results may take.
    pub partial_bytes: usize,
    pub sequences: usize,
    /// Whether the calls run it. If not, it is neither filled nor checked.
    pub is_read: bool,
    /// The most queries and keys, the longest packed sequence, the window's reach, and the words of a tree mask.
    bounds: [u32; 6],
    /// Whether the queries are packed, and the keys.
    packed: [bool; 2],
}

impl Layout {
    /// None if the list would be too long to count in 32 bits.
    pub fn new(choice: &Choice, device: &Properties) -> Option<Self> {
        let (Problem { sequences, scoring, .. }, [_, wide_step]) = (&choice.problem, choice.wide);
        let few = choice.decode_queries;
        let few = if sequences.have_ragged_queries() || sequences.queries <= few {
            few.min(sequences.queries)
        } else {
            0
        };
        let has_wide = few < sequences.queries;

        let partial_bytes = device.scratch_bytes() / 4 * 3;
        let slots = if choice.can_split { partial_bytes / choice.slot_bytes() } else { 0 };
        let slots = (slots >> u32::from(few > 0 && has_wide)) as u32;
        let queue = |queries: [u32; 2],
                     tile: TileShape,
                     step: u32,
                     (blocks, cost): (u32, Cost),
                     first_slot: u32| {
            let (tile_queries, workers) = (tile.queries.value(), blocks as f32 / tile.head_tiles() as f32);
            let each = sequences.count.saturating_mul(queries[1].div_ceil(tile_queries) as usize);
            let tiles =
                if sequences.have_ragged_queries() { each.min(sequences.slots(tile_queries)) } else { each };
            // An unused entry costs a block that starts and exits, except in the persistent Hopper kernel.
            let waves = if cost == HOPPER { 4.0 } else { 1.5 };
            let entries = tiles.saturating_add(if slots > 1 { (waves * workers).ceil() as usize } else { 0 });
            let slots = if slots > 1 {
                (slots as usize).min(entries.saturating_mul(tile_queries as usize)) as u32
            } else {
                0
            };
            let fits = entries.saturating_mul(tile.head_tiles()).max(sequences.count) < 1 << 30;
            let (entries, step_shift) = (entries as u32, step.ilog2());
            fits.then_some(Queue {
                queries,
                tile_queries,
                step_shift,
                entries,
                first_slot,
                slots,
                workers,
                cost,
            })
        };
        let mut queues = [Queue::default(); 2];
        if few > 0 {
            let kernel =
                (choice.decode_blocks(device), if choice.latent.is_some() { LATENT } else { DECODE });
            queues[0] = queue([1, few], choice.narrow_tile(), choice.narrow_step(), kernel, 0)?;
        }
        if has_wide {
            let kernel = if choice.is_hopper {
                (device.sm_count, HOPPER)
            } else {
                (resident(device, PORTABLE_BYTES, 2), PORTABLE)
            };
            queues[1] = queue(
                [few + 1, sequences.queries],
                choice.wide_tile(true),
                wide_step,
                kernel,
                queues[0].slots,
            )?;
        }
        let (behind, ahead) = (scoring.behind as u32, scoring.ahead as u32);
        Some(Self {
            queues,
            partial_bytes,
            sequences: sequences.count,
            is_read: choice.reads_its_list(device),
            bounds: [sequences.queries, sequences.keys, sequences.longest, behind, ahead, scoring.tree.words],
            packed: [sequences.query_starts, sequences.key_starts].map(Address::is_some),
        })
    }

    /// The layout of a plain call's own list, if one pays and fits the scratch memory beside the partial results.
    pub fn in_scratch(choice: &Choice, device: &Properties) -> Option<Self> {
        let sequences = &choice.problem.sequences;
        let pays = if sequences.key_lengths.is_some() {
            (choice.can_split || sequences.count > 1) && sequences.count <= MOST_SEQUENCES
        } else {
            let tile = if choice.only_decodes() { choice.narrow_tile() } else { choice.wide_tile(false) };
            let items = Schedule::even(&choice.problem, tile, 1).items;
            choice.can_split && sequences.keys >= LEAST_DENSE_KEYS && 2 * items <= device.sm_count as usize
        };
        let fits =
            |layout: &Self| layout.partial_bytes + layout.records() * RECORD_BYTES <= device.scratch_bytes();
        pays.then(|| Self::new(choice, device)).flatten().filter(fits)
    }

    /// The records of both queues.
    pub fn records(&self) -> usize {
        self.queues.iter().map(QueueAddress::records).sum()
    }

    pub fn queue_addresses(&self, start: Address) -> [QueueAddress; 2] {
        let second = Address(start.0 + (QueueAddress::records(&self.queues[0]) * RECORD_BYTES) as u64);
        [QueueAddress::new(&self.queues[0], start), QueueAddress::new(&self.queues[1], second)]
    }
}
