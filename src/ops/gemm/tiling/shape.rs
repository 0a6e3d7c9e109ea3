//! The facts about a product and its device that decide its tiling.

use ferrokern_kernels::gemm::Format;
use ferrokern_kernels::parts::rows::SCALE_BLOCK;
use ferrokern_simt::tma::ROW_BYTES;

/// A product of so few rows is bound by reading its weights, so a slow way to multiply or store does not show.
pub const FEW_ROWS: usize = 16;

/// The most rows of a tile.
pub const TALLEST_TILE: usize = 128;

/// Elements from one row of partial sums to the next: whole 32-byte sectors.
pub fn scratch_row(columns: usize) -> usize {
    columns.next_multiple_of(8)
}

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

/// What of a tile's epilogue a Hopper block can run during its next tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Deferral {
    None,
    Stores,
    /// The activation too.
    Gelu,
}

/// All that the choice depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Shape {
    pub family: Family,
    /// The sizes of the batch's outer and inner axes.
    pub batches: [usize; 2],
    pub rows: usize,
    /// N, which in a gated product is twice the output's columns.
    pub columns: usize,
    pub k: usize,
    pub element_bytes: u32,
    pub output_bytes: u32,
    /// Whether A and B come in vectors across K.
    pub mn_major: [bool; 2],
    pub gated: bool,
    /// Its kernels have no tiles of 16 rows, no clusters, and one atom in a stage. The portable ones have tiles of 96.
    pub is_convolution: bool,
    /// Whether Hopper's kernels load a residual into the output buffers, and so need one for each part.
    pub stages_residual: bool,
    /// Whether the portable kernels that load their fragments ahead take the operands and the epilogue.
    pub can_load_ahead: bool,
    /// Whether TMA loads K-major operands of 16 bits and can store the output, as Hopper's special kernels need.
    pub has_plain_boxes: bool,
    pub has_addends: bool,
    pub deferral: Deferral,
    pub format: Format,
    pub sm_count: u32,
    /// Those that clusters of more than two blocks can fill.
    pub clustered_sm_count: u32,
    pub blocks_per_cluster: u32,
    pub shared_bytes: u32,
    pub memory_bytes_per_second: u64,
    pub scratch_bytes: usize,
    /// Under batch invariance, the splits that every tiling has. They are cut at the same places too.
    pub fixed_splits: Option<u32>,
}

impl Shape {
    /// Matrices in the batch.
    pub(crate) fn matrices(&self) -> usize {
        self.batches[0] * self.batches[1]
    }

    /// Atoms of 128 bytes in K.
    pub(crate) fn atoms(&self) -> usize {
        self.k.div_ceil((ROW_BYTES / self.element_bytes) as usize)
    }

    /// As many splits as fit the scratch memory. Their reduction reads the gates and the values in aligned pairs.
    pub(crate) fn most_splits(&self) -> usize {
        // A split takes all of N as one matrix, so block scales must not start anew in its middle.
        let half_step = if self.format == Format::E4m3Blocks { SCALE_BLOCK } else { 2 };
        if !self.gated || self.columns.is_multiple_of(2 * half_step) {
            self.scratch_bytes / self.partial_bytes()
        } else {
            1
        }
    }

    /// The bytes of one split's partial product.
    pub(crate) fn partial_bytes(&self) -> usize {
        (self.matrices() * self.rows).saturating_mul(4 * scratch_row(self.columns))
    }
}
