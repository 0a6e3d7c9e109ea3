//! The ways to cut a product into tiles, and the choice among them. It is a pure function of a [`Shape`].

use std::cell::{Cell, RefCell};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use ferrokern_kernels::gemm::scaled::Format;
use ferrokern_kernels::gemm::{self, Counts, portable, sm90};
use ferrokern_simt::tma::ROW_BYTES;
use ferrokern_simt::{Kernel, Variant};

use super::cost;
use super::hopper::Memory;
use super::plan::scratch_row;

/// Past this, adding up the parts costs more than the SMs that they fill gain.
const MAX_SPLITS: u32 = 16;
/// Two blocks of this much shared memory fit a Hopper SM.
pub(super) const HALF_AN_SM: u32 = 113 << 10;

/// A block that loads no more rows of 128 bytes than this is done in some 3 µs.
pub(super) const BRIEF_ROWS: usize = 2400;

/// A shorter pipeline cannot cover the latency of memory: three stages of the largest tile cost 1%.
const MIN_STAGES: u32 = 4;
/// Each step costs some 200 cycles, so thin tiles take several atoms a step. Larger stages refill too coarsely.
const LARGEST_DEEP_STAGE: u32 = 36 << 10;

/// The kernels that can take a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    /// TMA and `wgmma`.
    Hopper,
    /// `cp.async` and `mma`.
    Portable,
    /// `f32` without the tensor cores.
    Exact,
}

/// All that the choice depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Shape {
    pub family: Family,
    /// The sizes of the batch's outer and inner axes.
    pub batches: [usize; 2],
    pub rows: usize,
    /// Of the sums, which in a gated product is twice the output's.
    pub columns: usize,
    pub k: usize,
    pub element_bytes: u32,
    pub output_bytes: u32,
    /// Whether A and B come in vectors across K.
    pub mn_major: [bool; 2],
    pub gated: bool,
    /// Of 8-bit operands.
    pub format: Option<Format>,
    pub sm_count: u32,
    pub blocks_per_cluster: u32,
    pub shared_bytes: u32,
    pub scratch_bytes: usize,
}

impl Shape {
    /// Matrices in the batch.
    pub(super) fn matrices(&self) -> usize {
        self.batches[0] * self.batches[1]
    }

    /// Atoms of 128 bytes in K.
    pub(super) fn atoms(&self) -> usize {
        self.k.div_ceil((ROW_BYTES / self.element_bytes) as usize)
    }

    /// The bytes of one split's sums.
    pub(super) fn partial_bytes(&self) -> usize {
        (self.matrices() * self.rows).saturating_mul(4 * scratch_row(self.columns))
    }
}

/// Which operand, if any, two blocks fetch together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Cluster {
    Single,
    SharingA,
    SharingB,
}

impl Cluster {
    pub(super) fn blocks(self) -> u32 {
        if self == Self::Single { 1 } else { 2 }
    }
}

/// One way to run a product. The portable kernels use only the first four fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// Of a block's tile.
    pub rows: u32,
    /// Columns of a block's sums.
    pub width: u32,
    /// Parts of K, each with tiles of its own.
    pub splits: u32,
    /// Rows of tiles in a band that runs before the next.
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
}

impl Tiling {
    /// A tiling with these tiles, and with the rest chosen to suit them.
    pub fn new(shape: &Shape, [rows, width]: [u32; 2], splits: u32, cluster: Cluster) -> Self {
        let loaded_rows = shape.rows.min(rows as usize) + width as usize;
        // A block that leaves room for the next kernel's hides that one's start, but has less in flight.
        let is_brief =
            rows == sm90::CONSUMER_ROWS && shape.atoms() * loaded_rows <= BRIEF_ROWS * splits as usize;
        let plain = Self {
            rows,
            width,
            splits,
            // A wave of tiles is then about square, which needs the least of L2.
            group_rows: 8,
            cluster,
            atoms: 1,
            buffers: if is_brief { 1 } else { 2 },
            shared_bytes: if is_brief { HALF_AN_SM } else { Variant::HOPPER_SHARED_BYTES },
            // Where memory is the limit it should never idle, but on an H200 twice as much costs up to 18%.
            // Elsewhere more would only delay the first stage.
            prefetched_bytes: if shape.rows <= 32 { 64 << 10 } else { 48 << 10 },
        };
        if shape.family != Family::Hopper {
            return plain;
        }
        let keeps_stages = |other: &Self| other.fits(shape) && Memory::new(shape, other).stages >= MIN_STAGES;
        let deeper = [4, 2].map(|atoms| Self { atoms, ..plain }).into_iter();
        let mut deeper = deeper.filter(|other| Memory::new(shape, other).stage_bytes <= LARGEST_DEEP_STAGE);
        let tiling = deeper.find(keeps_stages).unwrap_or(plain);
        Some(Self { buffers: 4, ..tiling })
            .filter(|other| width > 128 && keeps_stages(other))
            .unwrap_or(tiling)
    }

    /// Whether the kernels can run `shape` this way.
    pub fn fits(&self, shape: &Shape) -> bool {
        let (steps, splits) = (self.steps(shape), self.splits as usize);
        let has_room = splits.saturating_mul(shape.partial_bytes()) <= shape.scratch_bytes;
        let halves_are_pairs = !shape.gated || shape.columns.is_multiple_of(4);
        if splits != 1
            && !(has_room && halves_are_pairs && splits > 0 && (splits - 1) * steps.div_ceil(splits) < steps)
        {
            return false;
        }
        if shape.family != Family::Hopper {
            let is_plain = self.cluster == Cluster::Single && self.atoms == 1;
            return is_plain
                && (self.rows < 128 || matches!(shape.format, None | Some(Format::I8)))
                && [16, 64, 128].contains(&self.rows)
                && self.width as usize == portable::COLUMNS;
        }
        let (mn_major, gated) = (shape.mn_major.contains(&true), shape.gated && splits == 1);
        let has_whole_steps =
            (shape.k * shape.element_bytes as usize).is_multiple_of((self.atoms * ROW_BYTES) as usize);
        [64, 128].contains(&self.rows)
            && (1..=2 * self.rows).contains(&self.width)
            && sm90::takes_width(self.width, mn_major)
            && (shape.format != Some(Format::E4m3) || self.width.is_multiple_of(self.rows / 2))
            && (!gated || self.width.is_multiple_of(2 * sm90::PART_COLUMNS))
            && (self.atoms == 1 || self.atoms.is_multiple_of(2) && has_whole_steps && !mn_major && !gated)
            // A tensor map has one axis for either the atoms or the batch's inner axis.
            && (self.atoms == 1 || shape.batches[1] == 1)
            && [1, 2, 4].contains(&self.buffers)
            && self.cluster.blocks() <= shape.blocks_per_cluster
            && self.shared_bytes <= shape.shared_bytes
            && Memory::new(shape, self).stages >= 2
    }

    /// The kernel, unless the family is [`Family::Hopper`].
    pub(super) fn portable_kernel(&self, shape: &Shape) -> &'static Kernel<portable::Params> {
        match (shape.family == Family::Exact, self.rows) {
            (false, 128) => &gemm::SM80_128,
            (false, 64) => &gemm::SM80_64,
            (false, _) => &gemm::SM80_16,
            (true, 128) => &gemm::FMA_128,
            (true, 64) => &gemm::FMA_64,
            (true, _) => &gemm::FMA_16,
        }
    }

    /// Steps of the main loop in all of K.
    pub(super) fn steps(&self, shape: &Shape) -> usize {
        shape.atoms().div_ceil(self.atoms as usize)
    }

    /// Rows and columns of clusters' tiles in a matrix.
    pub(super) fn grid(&self, shape: &Shape) -> [usize; 2] {
        let paired = |cluster: Cluster| 1 + usize::from(self.cluster == cluster);
        [
            shape.rows.div_ceil(self.rows as usize * paired(Cluster::SharingB)),
            shape.columns.div_ceil(self.width as usize * paired(Cluster::SharingA)),
        ]
    }

    pub(super) fn counts(&self, shape: &Shape) -> Counts {
        let (splits, group_rows) = (self.splits as usize, self.group_rows.max(1) as usize);
        Counts {
            batches: shape.matrices(),
            splits,
            grid: self.grid(shape),
            group_rows,
            steps: self.steps(shape),
        }
    }

    /// The time that the cost model expects, in microseconds.
    pub fn cost(&self, shape: &Shape) -> f64 {
        cost::microseconds(shape, self)
    }
}

/// Every tiling worth costing. There is always one.
fn candidates(shape: &Shape) -> impl Iterator<Item = Tiling> {
    let tiles =
        [16, 64, 128].into_iter().flat_map(|rows| (1..=16).map(move |i| [rows, i * sm90::WIDTH_STEP]));
    let clusters = [Cluster::Single, Cluster::SharingB, Cluster::SharingA];
    let unsplit = tiles.flat_map(move |tile| clusters.map(|cluster| (tile, cluster)));
    let all = unsplit.flat_map(move |(tile @ [rows, width], cluster)| {
        let blocks =
            shape.matrices() * shape.rows.div_ceil(rows as usize) * shape.columns.div_ceil(width as usize);
        // Splitting pays only while it fills idle SMs or evens out the first few waves.
        let most = (4 * shape.sm_count as usize / blocks).clamp(1, MAX_SPLITS as usize) as u32;
        (1..=most).map(move |splits| Tiling::new(shape, tile, splits, cluster))
    });
    all.filter(|tiling| tiling.fits(shape))
}

/// Costing every candidate takes longer than a launch, so each thread remembers its recent choices.
struct Memo([[Choice; 4]; 32]);

type Choice = Cell<Option<(Shape, Tiling)>>;

type Chooser = Box<dyn FnMut(&Shape, Vec<Tiling>) -> Tiling>;

thread_local! {
    static MEMO: Memo = const { Memo([const { [const { Cell::new(None) }; 4] }; 32]) };
    static CHOOSER: RefCell<Option<Chooser>> = const { RefCell::new(None) };
}

pub(super) fn choose(shape: &Shape) -> Tiling {
    if cfg!(feature = "conformance")
        && let Some(tiling) =
            CHOOSER.with_borrow_mut(|chooser| Some(chooser.as_mut()?(shape, candidates(shape).collect())))
    {
        assert!(tiling.fits(shape), "{tiling:?} does not fit {shape:?}");
        return tiling;
    }
    MEMO.with(|Memo(sets)| {
        let set = &sets[BuildHasherDefault::<DefaultHasher>::new().hash_one(shape) as usize % sets.len()];
        if let Some((_, tiling)) = set.iter().filter_map(Cell::get).find(|(known, _)| known == shape) {
            return tiling;
        }
        let costed = candidates(shape).map(|tiling| (tiling.cost(shape), tiling));
        let (_, best) =
            costed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("an unsplit tile of 64 × 128 always fits");
        // Each entry moves down, up to a free slot or out of the set.
        let _ = set.iter().try_fold((*shape, best), |entry, slot| slot.replace(Some(entry)));
        best
    })
}

/// Has `chooser` pick among the candidates for each product that this thread launches or plans in `work`.
#[cfg(feature = "conformance")]
pub fn with_chooser<U>(
    chooser: impl FnMut(&Shape, Vec<Tiling>) -> Tiling + 'static,
    work: impl FnOnce() -> U,
) -> U {
    struct Restore(Option<Chooser>);
    impl Drop for Restore {
        fn drop(&mut self) {
            CHOOSER.set(self.0.take());
        }
    }

    let _restore = Restore(CHOOSER.replace(Some(Box::new(chooser))));
    work()
}
