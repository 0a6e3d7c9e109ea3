//! Which kernels a call can take, and their tiles. Under batch invariance, no choice that changes a bit depends on the
//! batch.

use ferrokern_kernels::attention::{
    Problem, RUN_KEYS, Schedule, TileShape, decode, ordered, partial_len, portable, sm90,
};

use super::latent::Latent;
use super::{Attention, EXPANDED_DIMS, MAX_HEAD_DIM, hopper, problem};
use crate::{Arch, Float, Properties, View};

/// The most queries of a sequence for which the decode kernel needs no work list.
const DECODE_QUERIES: u32 = 8;
/// The most rows of a sequence that the decode kernel takes beside the portable one. It reads the keys again, from L2,
/// for each 16, which is still quicker than a mostly empty tile.
const DECODE_ROWS_BESIDE_PORTABLE: u32 = 64;
/// A split shorter than a step for each of a block's warps would be all start-up and merging.
const LEAST_SPLIT_KEYS: usize = 64;
/// The same for blocks that share an SM. On an H200, two splits of 256 keys take 10% longer than one of 512.
const LEAST_SHARED_SPLIT_KEYS: usize = 512;
/// A block reads this many keys in a few microseconds, which is about what splitting them costs.
const SHORT_KEYS: u32 = 1024;
/// About what memory could deliver during the small kernels that precede attention. On an H200 it saves a step of 64
/// sequences 1%.
const EARLY_BYTES_PER_SM: u32 = 128 << 10;
/// The same for a few split sequences. 8192 keys take an H100 4% longer with 64 KB, and an H200 3% with 128 KB.
const FEW_EARLY_BYTES_PER_SM: u32 = 96 << 10;

#[derive(Clone, Copy)]
pub struct Choice {
    pub problem: Problem,
    pub is_aligned: bool,
    /// Whether the Hopper kernel takes the tiles of many rows, and not the portable one.
    pub is_hopper: bool,
    /// Whether keys may be split, which changes the order of a row's sums.
    pub can_split: bool,
    /// Under batch invariance on Hopper, whether each tile has an SM to itself, so that a work list would gain nothing.
    has_few_tiles: bool,
    /// Whether the ordered kernel takes the whole call, with the bits that the Hopper kernel would give.
    pub is_ordered: bool,
    /// The most queries of a sequence that a work list gives to the decode kernel.
    pub decode_queries: u32,
    /// Rows in a tile of the Hopper or the portable kernel, and keys in its step.
    pub wide: [u32; 2],
    /// The kernel that takes the decode kernel's place, and every sequence, if the keys are too wide for the others.
    pub latent: Option<Latent>,
}

impl Choice {
    /// With no `output`, this is the choice for one that is packed.
    pub fn new<T: Float>(
        op: &Attention<T>,
        output: Option<View<T, 4>>,
        device: &Properties,
        is_invariant: bool,
    ) -> Self {
        let (problem, is_half) = (problem::describe(op, output), size_of::<T>() == 2);
        let is_aligned =
            [problem.query, problem.key, problem.value, problem.output].iter().all(|heads| heads.aligned);
        let latent = (problem.head_dim > MAX_HEAD_DIM).then(|| Latent::choose(op, &problem, output, device));
        let width = tile_width::<T>(&problem);
        let is_hopper = is_half
            && device.arch == Arch::Sm90
            && (33..=MAX_HEAD_DIM).contains(&width)
            && hopper::can_address(op, &problem, output);
        let wide = if is_hopper {
            [sm90::ROWS, sm90::step_keys(width)]
        } else {
            portable::tile(width, size_of::<T>())
        };
        let (can_decode, is_fp8) = (is_half && is_aligned, problem.scales[0].address.is_some());
        let decode_queries = match (can_decode, is_invariant) {
            _ if latent.is_some() => u32::MAX,
            // Widening FP8 limits the portable kernel as much as this one, so one kernel may as well take everything.
            (true, _) if is_fp8 && (is_invariant || device.arch == Arch::Sm90) => u32::MAX,
            (true, false) if !is_hopper => DECODE_ROWS_BESIDE_PORTABLE / problem.group.value(),
            // In a mixed batch, the Hopper kernel decodes as fast, and a second kernel would cost its launch.
            (true, false) if !problem.sequences.have_ragged_queries() => decode::ROWS / problem.group.value(),
            _ => 0,
        };
        // With more blocks, memory or L2 is the limit, and the Hopper kernel reads each key less often.
        let has_few_tiles = is_invariant && is_hopper && !problem.sequences.have_ragged_queries() && {
            let tile = TileShape::new(&problem, ordered::ROWS, u32::MAX);
            (1..=device.sm_count as usize / 2).contains(&Schedule::even(&problem, tile, 1).items)
        };
        let is_ordered = has_few_tiles
            && is_aligned
            && problem.head_dim.max(problem.value_dim) <= ordered::MOST_DIM
            && problem.sequences.pages.size.value().is_multiple_of(RUN_KEYS)
            // The two kernels round ALiBi's distances alike only up to 2²⁴.
            && (!problem.scoring.slopes.is_some() || problem.sequences.keys < 1 << 23);
        Self {
            problem,
            has_few_tiles,
            is_ordered,
            is_aligned,
            is_hopper,
            can_split: can_decode && !is_invariant,
            decode_queries,
            wide,
            latent,
        }
    }

    /// The larger of the two head dims.
    pub fn width(&self) -> u32 {
        self.problem.head_dim.max(self.problem.value_dim)
    }

    pub fn is_fp8(&self) -> bool {
        self.problem.scales[0].address.is_some()
    }

    /// Whether the decode kernel takes every sequence, however many queries it has.
    pub fn only_decodes(&self) -> bool {
        self.decode_queries == u32::MAX
    }

    /// The narrowest of `kernels` that fits the heads. The last is for heads of up to 256, and each is twice as wide as
    /// the one before.
    pub fn narrowest<K: Copy>(&self, kernels: &[K]) -> K {
        kernels[(kernels.len() - 1).saturating_sub((MAX_HEAD_DIM / self.width()).ilog2() as usize)]
    }

    /// The decode kernel's tile.
    pub fn narrow_tile(&self) -> TileShape {
        let rows =
            if self.is_ordered { ordered::ROWS } else { self.latent.map_or(decode::ROWS, Latent::rows) };
        TileShape::new(&self.problem, rows, u32::MAX)
    }

    /// The keys in the decode kernel's step.
    pub fn narrow_step(&self) -> u32 {
        self.latent.map_or(decode::STEP, Latent::step)
    }

    /// The other kernels' tile. Heads share one unless the queries are sure to fill it.
    pub fn wide_tile(&self, is_listed: bool) -> TileShape {
        let is_full = !is_listed
            && !self.problem.sequences.have_ragged_queries()
            && self.problem.sequences.queries >= self.wide[0];
        TileShape::new(&self.problem, self.wide[0], if is_full { 1 } else { u32::MAX })
    }

    /// The bytes of one query's partial results for one split.
    pub fn slot_bytes(&self) -> usize {
        self.problem.heads.value() as usize * partial_len(self.problem.value_dim) as usize * size_of::<f32>()
    }

    /// The decode kernel's blocks that run at once.
    pub fn decode_blocks(&self, device: &Properties) -> u32 {
        if self.latent.is_some() {
            return device.sm_count;
        }
        resident(device, decode::pipeline_bytes(self.width()), decode::blocks_per_sm(self.width()))
    }

    /// The decode kernel's `schedule`, with the blocks that prefetch while the previous kernel runs.
    pub fn prefetching(&self, schedule: Schedule, device: &Properties) -> Schedule {
        let (problem, early_blocks) =
            (&self.problem, schedule.items.min(self.decode_blocks(device) as usize) as u32);
        let is_large = problem.sequences.count * schedule.tile.head_tiles() >= device.sm_count as usize;
        let is_long = schedule.splits.value() > 1 || self.is_ordered;
        if device.arch != Arch::Sm90 || !is_large && !is_long || early_blocks == 0 {
            return schedule;
        }
        let key_bytes = (problem.head_dim + problem.value_dim) << u32::from(!self.is_fp8());
        let bytes = if is_large { EARLY_BYTES_PER_SM } else { FEW_EARLY_BYTES_PER_SM };
        Schedule { early_blocks, early_keys: bytes * device.sm_count / early_blocks / key_bytes, ..schedule }
    }

    /// Whether a call that is given a work list runs it. With little to balance, a call starts sooner without.
    pub fn reads_its_list(&self, device: &Properties) -> bool {
        let sequences = &self.problem.sequences;
        !self.has_few_tiles
            && (sequences.count > 1 && sequences.keys > SHORT_KEYS || self.even_splits(device).is_none())
    }

    /// The splits of each sequence, if a decode kernel takes the whole call without a work list.
    pub fn even_splits(&self, device: &Properties) -> Option<u32> {
        let Problem { sequences, scoring, .. } = &self.problem;
        if self.is_ordered {
            return Some(1);
        } else if !self.can_split || sequences.have_ragged_queries() || sequences.queries > DECODE_QUERIES {
            return None;
        }
        // Take as many splits as can run at once. The lengths are on the device, so the choice uses their upper bound.
        let items = Schedule::even(&self.problem, self.narrow_tile(), 1).items;
        if items == 0 || sequences.queries == 0 {
            return Some(1);
        }
        // A latent block has its SM to itself, so the last of several waves needs a work list's splits to fill the GPU.
        if self.latent.is_some() && items > device.sm_count as usize {
            return None;
        }
        let seen = (sequences.keys as usize).min(scoring.behind as usize + DECODE_QUERIES as usize);
        let room =
            device.scratch_bytes() / self.slot_bytes() / (sequences.count * sequences.queries as usize);
        let most = |blocks: u32, keys: usize| (blocks as usize / items).min(seen / keys);
        // One block on an SM streams nearly as fast as several, and leaves room for the next kernel to start.
        let mut splits = most(device.sm_count, LEAST_SPLIT_KEYS);
        if 8 * splits * items < 7 * device.sm_count as usize {
            splits = splits.max(most(self.decode_blocks(device), LEAST_SHARED_SPLIT_KEYS));
        }
        Some(splits.min(room).max(1) as u32)
    }
}

/// Whether a prefill takes the kernels for [`EXPANDED_DIMS`].
pub fn is_expanded<T>(problem: &Problem) -> bool {
    let [key_dim, value_dim] = EXPANDED_DIMS;
    size_of::<T>() == 2
        && !problem.scales[0].address.is_some()
        && (value_dim + 1..=key_dim).contains(&problem.head_dim)
        && problem.value_dim <= value_dim
}

/// The head dim that the Hopper and the portable kernel's tiles are sized for.
pub fn tile_width<T>(problem: &Problem) -> u32 {
    if is_expanded::<T>(problem) { EXPANDED_DIMS[1] } else { problem.head_dim.max(problem.value_dim) }
}

/// The blocks of `shared_bytes` that run at once, of a kernel that has registers for `per_sm` on an SM.
pub fn resident(device: &Properties, shared_bytes: u32, per_sm: u32) -> u32 {
    device.sm_count * (device.shared_bytes_per_block / shared_bytes).clamp(1, per_sm)
}
