//! Which kernels a call can take, and their tiles. Under batch invariance, no choice that changes a bit depends on the
//! batch.

use ferrokern_kernels::attention::{Problem, Schedule, TileShape, decode, partial_len, portable, sm90};

use super::{Attention, hopper, problem};
use crate::{Arch, Float, Properties, View};

/// The most queries of a sequence for which the decode kernel needs no work list.
const DECODE_QUERIES: u32 = 8;
/// A split shorter than two steps for each of a block's warps would be all start-up and merging.
const LEAST_SPLIT_KEYS: usize = 128;
/// The same for blocks that share an SM. On an H200, two splits of 256 keys take 10% longer than one of 512.
const LEAST_SHARED_SPLIT_KEYS: usize = 512;

#[derive(Clone, Copy)]
pub struct Choice {
    pub problem: Problem,
    pub is_aligned: bool,
    /// Whether the Hopper kernel takes the tiles of many rows, and not the portable one.
    pub is_hopper: bool,
    /// Whether keys may be split, and the decode kernel used. Both change the order of a row's sums.
    pub can_split: bool,
    /// Rows in a tile of the Hopper or the portable kernel, and keys in its step.
    pub wide: [u32; 2],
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
        let width = problem.head_dim.max(problem.value_dim);
        let is_hopper =
            is_half && device.arch == Arch::Sm90 && width > 32 && hopper::can_address(op, &problem, output);
        let wide = if is_hopper {
            [sm90::ROWS, sm90::step_keys(width)]
        } else {
            portable::tile(width, size_of::<T>())
        };
        Self { problem, is_aligned, is_hopper, can_split: is_half && is_aligned && !is_invariant, wide }
    }

    /// The larger of the two head dims.
    pub fn width(&self) -> u32 {
        self.problem.head_dim.max(self.problem.value_dim)
    }

    pub fn is_fp8(&self) -> bool {
        self.problem.scales[0].address.is_some()
    }

    /// Whether only the device knows how the queries divide among several sequences.
    pub fn has_ragged_queries(&self) -> bool {
        self.problem.sequences.query_starts.is_some() && self.problem.sequences.count > 1
    }

    /// The narrowest of `kernels` that fits the heads. The last is for heads of up to 256, and each is twice as wide as
    /// the one before.
    pub fn narrowest<K: Copy>(&self, kernels: &[K]) -> K {
        kernels[(kernels.len() - 1).saturating_sub((256 / self.width()).ilog2() as usize)]
    }

    /// The decode kernel's tile.
    pub fn narrow_tile(&self) -> TileShape {
        TileShape::new(&self.problem, decode::ROWS, u32::MAX)
    }

    /// The other kernels' tile. Heads share one unless the queries are sure to fill it.
    pub fn wide_tile(&self, is_listed: bool) -> TileShape {
        let is_full =
            !is_listed && !self.has_ragged_queries() && self.problem.sequences.queries >= self.wide[0];
        TileShape::new(&self.problem, self.wide[0], if is_full { 1 } else { u32::MAX })
    }

    /// The bytes of one query's partial results for one split.
    pub fn slot_bytes(&self) -> usize {
        self.problem.heads.value() as usize * partial_len(self.problem.value_dim) as usize * size_of::<f32>()
    }

    /// The splits of each sequence, if the decode kernel takes the whole call without a work list.
    pub fn even_splits(&self, device: &Properties) -> Option<u32> {
        let Problem { sequences, scoring, .. } = &self.problem;
        if !self.can_split || self.has_ragged_queries() || sequences.queries > DECODE_QUERIES {
            return None;
        }
        // Take as many splits as can run at once. The lengths are on the device, so the choice uses their upper bound.
        let items = Schedule::even(&self.problem, self.narrow_tile(), 1).items;
        let seen = (sequences.keys as usize).min(scoring.behind as usize + DECODE_QUERIES as usize);
        let room =
            device.scratch_bytes() / self.slot_bytes() / (sequences.count * sequences.queries as usize);
        let most = |blocks: u32, keys: usize| (blocks as usize / items).min(seen / keys);
        let splits = most(device.sm_count, LEAST_SPLIT_KEYS)
            .max(most(resident(device, decode::SHARED_BYTES), LEAST_SHARED_SPLIT_KEYS));
        Some(splits.min(room).max(1) as u32)
    }
}

/// The blocks of `shared_bytes` that run at once, of a kernel that has registers for two on an SM.
pub fn resident(device: &Properties, shared_bytes: u32) -> u32 {
    device.sm_count * (device.shared_bytes_per_block / shared_bytes).clamp(1, 2)
}
