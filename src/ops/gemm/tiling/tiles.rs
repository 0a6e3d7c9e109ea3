//! One way to cut a product into tiles, and the shared memory that it takes on Hopper.

use ferrokern_kernels::gemm::sm90::{
    self, BARRIER_BYTES, BUFFER_BYTES, Lookahead, MAX_STAGES, deferred, single_wave,
};
use ferrokern_kernels::gemm::{self, Format, Partition, portable};
use ferrokern_simt::tma::ROW_BYTES;
use ferrokern_simt::{Kernel, Variant};

use super::cluster::Cluster;
use super::shape::{Deferral, Family, Shape};
use super::swapped;

/// Two blocks of this much shared memory fit a Hopper SM.
pub(crate) const HALF_AN_SM: u32 = 113 << 10;

/// A block that loads no more rows of 128 bytes than this is done in some 3 µs.
pub(crate) const BRIEF_ROWS: usize = 2400;

/// A shorter pipeline cannot cover the latency of memory: three stages of the largest tile cost 1%.
const MIN_STAGES: u32 = 4;
/// More stages than this gain nothing.
const AMPLE_STAGES: u32 = 8;
/// A single wave that multicasts a tall A is 1 to 3% faster on an H100 with only this many bytes of stages, if it keeps
/// this many.
const TRIMMED_PIPELINE: (u32, u32) = (176 << 10, 6);
/// Each step costs some 200 cycles, so thin tiles take several atoms a step. Larger stages refill too coarsely.
const LARGEST_DEEP_STAGE: u32 = 36 << 10;

/// One way to run a product. The portable kernels use only the first four fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// Of a block's tile.
    pub rows: u32,
    /// Columns of a block's accumulator.
    pub width: u32,
    /// Parts of K, each with tiles of its own.
    pub splits: u32,
    /// Rows of tiles in a group of the rasterization.
    pub group_rows: u32,
    /// See [`Cluster`].
    pub cluster: Cluster,
    /// Atoms of K in a stage.
    pub atoms: u32,
    /// Output buffers of a warp.
    pub buffers: u32,
    /// The most shared memory that a block takes.
    pub shared_bytes: u32,
    /// What a block asks L2 for while the previous kernel runs.
    pub prefetched_bytes: u32,
    /// Whether the weight is `wgmma`'s A operand.
    pub is_swapped: bool,
}

impl Tiling {
    /// A tiling with these tiles, and one atom in each stage.
    pub(super) fn plain(shape: &Shape, [rows, width]: [u32; 2], splits: u32, cluster: Cluster) -> Self {
        let loaded_rows = shape.rows.min(rows as usize) + width as usize;
        // A block that takes half an SM lets the next kernel's start overlap it, but has fewer loads in flight.
        // Between a model's other kernels, two of them can also land on one SM, which slows an invariant step by 6%.
        let is_brief = rows == sm90::CONSUMER_ROWS
            && shape.fixed_splits.is_none()
            && shape.atoms() * loaded_rows <= BRIEF_ROWS * splits as usize;
        Self {
            rows,
            width,
            splits,
            // A wave of tiles is then about square, which needs the least of L2.
            group_rows: if cluster.shape()[0] > 1 || shape.family != Family::Hopper { 8 } else { 16 },
            cluster,
            atoms: 1,
            buffers: Self::least_buffers(shape, width).max(if is_brief { 1 } else { 2 }),
            shared_bytes: if is_brief { HALF_AN_SM } else { Variant::HOPPER_SHARED_BYTES },
            // With few rows, memory is the limit and should never idle, but on an H200 twice as much costs up to 18%.
            // With more rows, a larger prefetch would only delay the first stage.
            prefetched_bytes: if shape.rows <= 32 { 64 << 10 } else { 48 << 10 },
            is_swapped: false,
        }
    }

    /// L2 merges the reads of neighbouring blocks, so in one wave those should not share a B that is multicast.
    pub(super) fn best_group_rows(&self, shape: &Shape) -> u32 {
        if self.has_one_wave(shape) && self.cluster.shape()[0] > 1 { 1 } else { self.group_rows }
    }

    fn least_buffers(shape: &Shape, width: u32) -> u32 {
        if shape.stages_residual { width.div_ceil(sm90::PART_COLUMNS).next_power_of_two() } else { 1 }
    }

    /// A tiling with these tiles, and with the rest chosen to suit them.
    pub fn new(shape: &Shape, tile @ [_, width]: [u32; 2], splits: u32, cluster: Cluster) -> Self {
        let plain = Self::plain(shape, tile, splits, cluster);
        if shape.family != Family::Hopper {
            return plain;
        }
        let keeps_stages = |other: &Self| other.fits(shape) && Memory::new(shape, other).stages >= MIN_STAGES;
        let deeper = [4, 2].map(|atoms| Self { atoms, ..plain }).into_iter();
        let mut deeper = deeper.filter(|other| Memory::new(shape, other).stage_bytes <= LARGEST_DEEP_STAGE);
        let tiling = deeper.find(keeps_stages).unwrap_or(plain);
        let has_one_wave = tiling.has_one_wave(shape);
        if shape.format == Format::Float && !shape.is_convolution && (has_one_wave || tiling.defers(shape)) {
            // No tile waits for an epilogue then, so a second buffer gets only the room that no stage needs.
            let stages = |buffers| Memory::new(shape, &Self { buffers, ..tiling }).stages;
            let buffers = if stages(2) >= stages(1).min(AMPLE_STAGES) { 2 } else { 1 };
            return Self { buffers, group_rows: tiling.best_group_rows(shape), ..tiling };
        }
        let buffered = Self { buffers: 4, ..tiling };
        if width > 128 && keeps_stages(&buffered) { buffered } else { tiling }
    }

    /// Without the stages that would slow it. The cost model does not know of those, so this follows its choice.
    pub(super) fn trimmed(self, shape: &Shape) -> Self {
        let is_tall = shape.format == Format::Float && shape.rows >= shape.columns;
        if !is_tall || self.cluster != Cluster::SharingA || self.is_swapped || !self.has_one_wave(shape) {
            return self;
        }
        let (buffered, (most_bytes, least)) = (Self { buffers: 2, ..self }, TRIMMED_PIPELINE);
        let Memory { stages, stage_bytes, bytes, .. } = Memory::new(shape, &buffered);
        let spare = stages.checked_sub((most_bytes / stage_bytes).max(least));
        spare.map_or(self, |spare| Self { shared_bytes: bytes - spare * stage_bytes, ..buffered })
    }

    /// Whether the kernels can run `shape` this way.
    pub fn fits(&self, shape: &Shape) -> bool {
        let (steps, splits) = (self.steps(shape), self.splits as usize);
        let can_split =
            || (2..=shape.most_splits()).contains(&splits) && (splits - 1) * steps.div_ceil(splits) < steps;
        let keeps_to = |fixed: u32| {
            self.splits == fixed
                && (fixed == 1
                    || steps.div_ceil(splits) * self.atoms as usize == shape.atoms().div_ceil(splits))
        };
        if splits != 1 && !can_split() || !shape.fixed_splits.is_none_or(keeps_to) {
            return false;
        }
        let is_plain = self.cluster == Cluster::Single && self.atoms == 1 && !self.is_swapped;
        if shape.is_convolution && !(is_plain && self.rows > 16) {
            return false;
        }
        if shape.family != Family::Hopper {
            return is_plain
                && (self.rows < 128 || matches!(shape.format, Format::Float | Format::I8))
                && ([16, 64, 128].contains(&self.rows) || shape.is_convolution && self.rows == 96)
                && (self.width as usize == portable::COLUMNS || self.is_wide() && shape.can_load_ahead);
        }
        let (mn_major, gated) = (shape.mn_major.contains(&true), shape.gated && splits == 1);
        let has_whole_steps =
            (shape.k * shape.element_bytes as usize).is_multiple_of((self.atoms * ROW_BYTES) as usize);
        let has_tile = if self.is_swapped {
            swapped::has_kernel(shape, self)
        } else {
            [64, 128].contains(&self.rows)
                && Cluster::SMALL.contains(&self.cluster)
                && (1..=2 * self.rows).contains(&self.width)
                && [1, 2, 4].contains(&self.buffers)
                && self.buffers >= Self::least_buffers(shape, self.width)
        };
        has_tile
            && sm90::takes_width(self.width, mn_major)
            && (!matches!(shape.format, Format::E4m3 | Format::E4m3Blocks) || self.width.is_multiple_of(self.rows / 2))
            && (!gated || self.width.is_multiple_of(2 * sm90::PART_COLUMNS))
            && (self.atoms == 1 || self.atoms.is_multiple_of(2) && has_whole_steps && !mn_major && !gated)
            // A tensor map has one axis for either the atoms or the batch's inner axis.
            && (self.atoms == 1 || shape.batches[1] == 1)
            && self.cluster.blocks() <= shape.blocks_per_cluster
            && self.cluster.resident(shape) > 0
            && self.shared_bytes <= shape.shared_bytes
            && Memory::new(shape, self).stages >= if self.is_single_wave(shape) { single_wave::LEAST_STAGES } else { 2 }
    }

    /// The tiles of all the blocks, with each part of K as one.
    pub(super) fn tiles(&self, shape: &Shape) -> usize {
        let [down, across] = self.grid(shape);
        shape.matrices() * down * across * (self.splits * self.cluster.blocks()) as usize
    }

    pub(super) fn has_one_wave(&self, shape: &Shape) -> bool {
        self.tiles(shape) <= self.cluster.blocks_per_wave(shape)
    }

    /// Whether it takes Hopper's kernel for one tile in each block.
    pub(crate) fn is_single_wave(&self, shape: &Shape) -> bool {
        let has_kernel = shape.has_plain_boxes && !shape.gated && shape.matrices() == 1 && !self.is_swapped;
        has_kernel && (self.rows, self.atoms, self.splits) == (128, 1, 1) && self.has_one_wave(shape)
    }

    /// When a Hopper block may prefetch the next product's weight, if it has so many `stages`.
    pub(crate) fn lookahead(&self, shape: &Shape, stages: u32) -> Lookahead {
        // Beside half a block or a split's reduction, the next kernel starts loading early enough by itself.
        if self.shared_bytes == HALF_AN_SM || self.splits > 1 {
            Lookahead::Never
        } else if self.has_one_wave(shape) && self.steps(shape) <= stages as usize {
            Lookahead::WhileWaiting
        } else {
            Lookahead::AtTheEnd
        }
    }

    /// Whether a Hopper block stores each tile during its next one.
    pub(crate) fn defers(&self, shape: &Shape) -> bool {
        let has_kernel = match shape.deferral {
            Deferral::None => false,
            Deferral::Stores => self.width >= deferred::LEAST_WIDTH,
            Deferral::Gelu => {
                (self.width, self.atoms) == (deferred::GELU_WIDTH, 1)
                    && shape.atoms() >= deferred::GELU_STEPS as usize
            }
        };
        has_kernel && !self.is_swapped && (self.rows, self.splits) == (128, 1) && !self.has_one_wave(shape)
    }

    /// Whether it has the widest portable tile.
    pub(super) fn is_wide(&self) -> bool {
        (self.rows, self.width as usize) == (128, portable::wide::COLUMNS)
    }

    /// The kernel, unless the family is [`Family::Hopper`].
    pub(crate) fn portable_kernel(&self, shape: &Shape) -> &'static Kernel<portable::Params> {
        let kernels: &[_] = match shape.format {
            Format::Float if self.is_wide() => return &gemm::SM80_WIDE,
            Format::Float if self.rows == 128 && shape.can_load_ahead => return &gemm::SM80_SQUARE,
            Format::Float if shape.family == Family::Exact => &[&gemm::FMA_16, &gemm::FMA_64, &gemm::FMA_128],
            Format::Float => &[&gemm::SM80_16, &gemm::SM80_64, &gemm::SM80_128],
            Format::I8 => &[&gemm::I8_SM80_16, &gemm::I8_SM80_64, &gemm::I8_SM80_128],
            Format::E4m3 | Format::E4m3FastAccumulation => &[&gemm::E4M3_SM80_16, &gemm::E4M3_SM80_64],
            Format::E4m3Blocks => &[&gemm::BLOCK_SCALED_SM80_16, &gemm::BLOCK_SCALED_SM80_64],
            Format::WeightOnly => &[&gemm::WEIGHT_ONLY_16, &gemm::WEIGHT_ONLY_32],
            Format::Int4 => &[&gemm::INT4_SM80_16, &gemm::INT4_SM80_32],
        };
        kernels[usize::from(self.rows > 16) + usize::from(self.rows > 64)]
    }

    /// Steps of the main loop in all of K.
    pub(crate) fn steps(&self, shape: &Shape) -> usize {
        shape.atoms().div_ceil(self.atoms as usize)
    }

    /// The rows that a tile has. Hopper's dense tiles share them out evenly, which can leave room for another stage.
    pub(crate) fn height(&self, shape: &Shape) -> u32 {
        let down = shape.rows.div_ceil(self.rows as usize);
        let is_even = shape.family == Family::Hopper && shape.format == Format::Float && !self.is_swapped;
        if !is_even || shape.is_convolution || shape.mn_major[0] || down < 2 {
            return self.rows;
        }
        shape.rows.div_ceil(down).next_multiple_of(16) as u32
    }

    /// Rows and columns of clusters' tiles in a matrix.
    pub(crate) fn grid(&self, shape: &Shape) -> [usize; 2] {
        let ([down, across], [rows, columns]) = (self.cluster.shape(), [shape.rows, shape.columns]);
        [rows.div_ceil((self.rows * down) as usize), columns.div_ceil((self.width * across) as usize)]
    }

    /// The fewest persistent clusters that take `tiles` in no more waves. Even waves share their operands better in L2.
    pub(crate) fn clusters(&self, tiles: u32, shape: &Shape) -> u32 {
        tiles.div_ceil(tiles.div_ceil(self.cluster.resident(shape)))
    }

    /// Tiles of one column run together, so a few rows of tiles still read B only once.
    pub(crate) fn reads_b_once(&self, shape: &Shape) -> bool {
        shape.rows <= (self.cluster.shape()[0].max(2) * self.rows) as usize && shape.matrices() == 1
    }

    pub(crate) fn partition(&self, shape: &Shape) -> Partition {
        let tile = [self.height(shape), self.width >> u32::from(shape.gated && self.splits == 1)];
        let (steps, group_rows) = (self.steps(shape) as u32, self.group_rows.max(1));
        Partition { tile, cluster: self.cluster.shape(), group_rows, steps, splits: self.splits }
    }
}

/// What a tiling puts where in shared memory.
pub struct Memory {
    /// Rows of A that a stage has room for.
    pub a_rows: u32,
    pub stages: u32,
    pub stage_bytes: u32,
    pub bytes: u32,
}

impl Memory {
    pub fn new(shape: &Shape, tiling: &Tiling) -> Self {
        // A single wave has no output buffers, but uses whole warp tiles of A's rows.
        let is_single_wave = tiling.is_single_wave(shape);
        // Where two blocks each load half of A, each box is whole swizzle atoms of eight rows.
        let has_halves = tiling.cluster == Cluster::SharingA && !tiling.is_swapped;
        let whole_boxes = if is_single_wave || has_halves { 16 } else { 8 };
        let needed =
            if shape.mn_major[0] { tiling.rows as usize } else { shape.rows.next_multiple_of(whole_boxes) };
        let a_rows = needed.min((tiling.height(shape) as usize).next_multiple_of(whole_boxes)) as u32;
        let (b_rows, pipelines) = match shape.format {
            Format::Int4 => (sm90::int4::STAGE_ROWS, 0),
            Format::WeightOnly => (0, sm90::decoding::PIPELINES_BYTES),
            _ => (tiling.atoms * tiling.width, 0),
        };
        // The tensor cores read a whole tile's rows from each atom of A, and must stay inside the stage.
        let stage_rows = (tiling.atoms * a_rows + b_rows).max((tiling.atoms - 1) * a_rows + tiling.rows);
        let buffers =
            if shape.output_bytes == 2 && tiling.splits == 1 && !is_single_wave { tiling.buffers } else { 0 };
        let warps = if tiling.is_swapped { swapped::warps(tiling.width) } else { tiling.rows / 16 };
        let (fixed, stage_bytes) =
            (BARRIER_BYTES + pipelines + warps * buffers * BUFFER_BYTES, stage_rows * ROW_BYTES);
        let stages = (tiling.shared_bytes.saturating_sub(fixed) / stage_bytes).min(MAX_STAGES);
        Self { a_rows, stages, stage_bytes, bytes: fixed + stages * stage_bytes }
    }
}
