//! Plans a grouped product. Only the device knows each group's rows, so the tiles are chosen for their mean.

use ferrokern_kernels::gemm::grouped::{self, Groups, TileList};
use ferrokern_kernels::gemm::weight_only_gemv::{COLUMNS, TILE_ROWS};
use ferrokern_kernels::gemm::{
    Access, BlockScaling, Epilogue, Format, Operand, Problem, STEP_UNITS, portable, sm90,
};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::rows::{BlockScales, Gather, SCALE_BLOCK};
use ferrokern_kernels::parts::schedule::NAIVE_THREADS;
use ferrokern_kernels::parts::weight::{UNIT, Weight};
use ferrokern_simt::Address;
use ferrokern_simt::tma::ROW_BYTES;

use super::weights::Stored;
use super::{ExpertWeights, Gating, gemv, hopper, swapped};
use crate::error::Argument;
use crate::ops::axes::{optional, stride_of};
use crate::ops::gemm::problem::{Call, Strided};
use crate::ops::{Launcher, slow_path};
use crate::{Activation, Float, Result};

/// The kernels count rows in 32 bits, and TMA's coordinates are signed.
pub const MOST_ROWS: usize = 1 << 30;

/// A matrix with contiguous rows: its start, and the elements from one row to the next.
pub type RowsAt = (Address, usize);

/// The rows of a grouped product.
#[derive(Clone, Copy)]
pub struct Rows {
    pub input: RowsAt,
    /// If the weights are block-scaled, the input is FP8 with these scales, and is not gathered.
    pub input_scales: BlockScales,
    pub gather: Gather,
    pub output: RowsAt,
    /// Those of the output.
    pub count: usize,
    /// The rows that a group is expected to have, and the most.
    pub per_group: [usize; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kernels {
    Naive,
    Gemv,
    Hopper,
    Swapped,
    Portable,
}

/// A checked product whose output is not empty, with its choice of kernel.
pub struct Product {
    call: Call,
    groups: Groups,
    kernels: Kernels,
    /// The rows that a group is expected to have.
    mean: usize,
}

impl Product {
    pub fn new<T: Float>(
        weights: &ExpertWeights<T>,
        gating: Gating,
        rows: Rows,
        on: &Launcher,
        is_naive: bool,
    ) -> Result<Self> {
        let (mut call, [experts, _, k]) = (call(weights, gating, &rows), weights.shape());
        // Otherwise only some ways to store would add a bias of zero, which turns -0 into 0.
        call.problem.epilogue.is_affine |= on.is_batch_invariant;
        let (kernels, [tile_rows, width]) =
            if is_naive { (Kernels::Naive, [1, 2]) } else { choose(&call, &rows, on) };
        // Each group that has rows wastes less than a tile.
        let tiles = (rows.count + experts.min(rows.count) * (tile_rows - 1)) / tile_rows;
        let tile_columns = width >> u32::from(gating.gated);
        let across = call.problem.epilogue.columns.div_ceil(tile_columns);
        if !is_naive && tiles * across > MOST_ROWS {
            let shape = [rows.count, call.problem.epilogue.columns];
            return Err(Argument("a grouped product", "output").bad_shape(&shape, "at most 2³⁰ tiles"));
        }
        let (weight_rows, scale_stride) = match weights.stored {
            Stored::Float(_) => (0, 0),
            Stored::BlockScaled(_, scales) => (0, size_of::<f32>() * stride_of(scales, 0)),
            Stored::Quantized(weights) => (weights.rows_apart() as u32, 0),
        };
        let step_k = match call.problem.format {
            Format::WeightOnly => STEP_UNITS as usize * UNIT,
            _ => (ROW_BYTES / call.element_bytes) as usize,
        };
        let grain = if kernels == Kernels::Swapped { sm90::swapped::GRAIN as u16 } else { tile_rows as u16 };
        let groups = Groups {
            list: TileList { address: Address::NULL, len: tiles as u32, height: tile_rows as u16, grain },
            sizes: [experts as u32, rows.count as u32],
            across: Divisor::<u32>::new(across as u32),
            tile_columns: tile_columns as u32,
            steps: k.div_ceil(step_k) as u32,
            weight_rows,
            has_settled_list: false,
            gather: rows.gather,
            bias_stride: weights.bias.map_or(0, |bias| size_of::<T>() * stride_of(bias, 0)),
            scale_stride,
            order_stride: if call.problem.weight.order.is_some() { size_of::<i32>() * k } else { 0 },
        };
        Ok(Self { call, groups, kernels, mean: rows.per_group[0] })
    }

    /// Whether it takes the kernel that only rows in order can have, and that is worth a copy of them.
    pub fn is_swapped(&self) -> bool {
        self.kernels == Kernels::Swapped
    }

    /// For a launch that follows another grouped product, which has waited for the kernel that wrote both lists. Its
    /// rows are not gathered.
    pub fn after_another(mut self) -> Self {
        self.groups.has_settled_list = true;
        self
    }

    /// The list of tiles that it needs, if that were at `address`. It has at most an entry for each row.
    pub fn list(&self, address: Address) -> TileList {
        TileList { address, ..self.groups.list }
    }

    /// # Safety
    /// The weights, the rows and the list at `list` lie in the launcher's operands or its own memory.
    pub unsafe fn launch(&self, list: Address, launcher: &mut Launcher) -> Result<()> {
        let (call @ &Call { problem, kind, .. }, groups) =
            (&self.call, Groups { list: self.list(list), ..self.groups });
        let (tile_rows, blocks) =
            (usize::from(groups.list.height), groups.list.len.wrapping_mul(groups.across.value()));
        let is_gathered = [problem.a.access, problem.b.access].contains(&Access::Gathered);
        launcher.slow_if(is_gathered && self.kernels != Kernels::Naive, &slow_path::GATHERED_OPERAND);
        let launch = match self.kernels {
            // SAFETY: the caller vouches for the memory, and the kernels check each entry of the list and each source.
            Kernels::Hopper => return unsafe { hopper::launch(call, (groups, self.mean), launcher) },
            // SAFETY: as above.
            Kernels::Swapped => return unsafe { swapped::launch(call, groups, launcher) },
            // SAFETY: as above.
            Kernels::Gemv => return unsafe { gemv::launch(call, groups, launcher) },
            Kernels::Naive => {
                let threads = groups.list.len as usize * problem.epilogue.columns;
                launcher.blocks_of(&grouped::NAIVE, kind, threads.div_ceil(NAIVE_THREADS as usize))
            }
            Kernels::Portable => {
                let kernel = match (problem.format, tile_rows) {
                    (Format::WeightOnly, _) => &grouped::WEIGHT_ONLY_32,
                    (Format::E4m3Blocks, 16) => &grouped::BLOCK_SCALED_SM80_16,
                    (Format::E4m3Blocks, _) => &grouped::BLOCK_SCALED_SM80_64,
                    (_, 16) => &grouped::SM80_16,
                    (_, 64) => &grouped::SM80_64,
                    _ => &grouped::SM80_128,
                };
                launcher.blocks_of(kernel, kind, 1).with_blocks(blocks)
            }
        };
        // SAFETY: as above.
        unsafe { launcher.launch(launch, &grouped::Params { groups, problem }) }
    }
}

/// The product of all the rows, as a batch that shares its input and its output.
fn call<T: Float>(weights: &ExpertWeights<T>, gating: Gating, rows: &Rows) -> Call {
    let ([experts, n, k], mut weight, mut block_scaling) =
        (weights.shape(), Weight::default(), BlockScaling::default());
    let (format, b) = match weights.stored {
        Stored::Float(weights) => (Format::Float, Strided::of(weights)),
        Stored::BlockScaled(weights, scales) => {
            let b = BlockScales {
                address: scales.address(),
                strides: [scales.strides()[1], scales.strides()[2]],
            };
            block_scaling = BlockScaling { a: rows.input_scales, b, blocks: k.div_ceil(SCALE_BLOCK) as u32 };
            (Format::E4m3Blocks, Strided::of(weights))
        }
        Stored::Quantized(weights) => {
            weight = weights.first();
            (Format::WeightOnly, Strided::rows(Address::NULL, 0, size_of::<T>()))
        }
    };
    let (element_bytes, mut b) =
        (if weights.is_block_scaled() { 1 } else { size_of::<T>() }, b.operand(n, k, 0));
    b.batch_strides.reverse();
    let a = Strided::rows(rows.input.0, rows.input.1, element_bytes).operand(rows.count, k, 0);
    // A gathered row's offset is a product of two 32-bit numbers.
    let access = if a.row_stride * element_bytes > u32::MAX as usize { Access::Gathered } else { a.access };
    let output = Strided::rows(rows.output.0, rows.output.1, size_of::<T>()).matrix();
    let epilogue = Epilogue {
        bias: optional(weights.bias),
        is_affine: weights.bias.is_some(),
        activation: if gating.limit.is_some() { Activation::Identity } else { gating.activation }.on_device(),
        gated: gating.gated,
        gate_limit: gating.limit.unwrap_or(0.0),
        ..Epilogue::plain(output, rows.count, n >> u32::from(gating.gated))
    };
    let problem = Problem {
        a: Operand { access, ..a },
        b,
        k,
        batches: [experts, 1],
        epilogue,
        format,
        weight,
        block_scaling,
    };
    Call {
        problem,
        kind: T::KIND,
        element_bytes: element_bytes as u32,
        tf32: false,
        custom: None,
        is_convolution: false,
    }
}

/// The kernels, and their tiles' rows and width.
///
/// A group's rows vary by about their square root, and a second tile reads the weights again. So a tile serves a mean
/// of somewhat less than its height. But for the GEMV, the kernels of a target and a format add up K in one order.
fn choose(
    call @ Call { problem, .. }: &Call,
    &Rows { gather, per_group: [mean, most], .. }: &Rows,
    on: &Launcher,
) -> (Kernels, [usize; 2]) {
    let Problem { a, b, k, epilogue, format, weight, .. } = problem;
    let rows = if mean <= 8 || most <= 16 {
        16
    } else if mean <= 48 || most <= 64 {
        64
    } else {
        128
    };
    let takes_gemv = *format == Format::WeightOnly
        && !on.is_batch_invariant
        && mean <= TILE_ROWS
        && a.access == Access::KMajor
        && b.rows.is_multiple_of(COLUMNS)
        && k.is_multiple_of(UNIT)
        && weight.is_regular(COLUMNS, epilogue.gated);
    if takes_gemv {
        return (Kernels::Gemv, gemv::tile(problem, most, on));
    }
    match (hopper::takes(call, on), format) {
        (true, Format::Float) if rows == 128 && hopper::has_boxes(call, gather) => {
            (Kernels::Swapped, [sm90::swapped::GROUPED_ROWS as usize, sm90::swapped::WIDTH as usize])
        }
        (true, _) => (Kernels::Hopper, hopper::tile(*format, rows)),
        (false, Format::WeightOnly) => (Kernels::Portable, [32, portable::int4::COLUMNS as usize]),
        (false, Format::E4m3Blocks) => (Kernels::Portable, [rows.min(64), portable::COLUMNS]),
        (false, _) => (Kernels::Portable, [rows, portable::COLUMNS]),
    }
}
