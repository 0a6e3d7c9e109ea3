//! The scheduler of a grouped product, and the dense product that each of its tiles is a part of.

use ferrokern_simt::{Address, thread, warp};

use super::list::{Entry, TileList};
use crate::gemm::block_scales::BlockScaling;
use crate::gemm::epilogue::{Epilogue, Matrix};
use crate::gemm::problem::{Access, Operand, Problem};
use crate::gemm::schedule::{TileOrigin, Work};
use crate::parts::divisor::Divisor;
use crate::parts::rows::{BlockScales, Gather};
use crate::parts::weight::Weight;

/// What a grouped product has besides the [`Problem`] of all its rows, whose B is a batch with a matrix for each group.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Groups {
    pub list: TileList,
    /// The groups, and the rows of the output.
    pub sizes: [u32; 2],
    /// Tiles across the output. There are fewer than 2³¹ in all.
    pub across: Divisor<u32>,
    pub tile_columns: u32,
    /// Steps of the main loop in all of K.
    pub steps: u32,
    /// From one group's rows of a quantized weight to the next's.
    pub weight_rows: u32,
    /// Whether the kernel that wrote the list ended before the previous one let this one start.
    pub has_settled_list: bool,
    pub gather: Gather,
    /// From one group's biases to the next's, in bytes; then the same for B's block scales, and for a weight's order.
    pub bias_stride: usize,
    pub scale_stride: usize,
    pub order_stride: usize,
}

fn advanced(address: Address, work: Work, stride: usize) -> Address {
    Address(address.0 + (work.batch[0] * stride) as u64)
}

impl Groups {
    /// The tile of this number, if there is one. The whole warp calls this, after waiting for its inputs unless the
    /// list is settled.
    pub(in crate::gemm) fn work(&self, item: u32) -> Option<Work> {
        // Without `opaque`, what follows from these would be held across a main loop.
        let [len, tallest] = [self.list.len, self.list.height.into()].map(thread::opaque);
        let (tile, across) = self.across.div_rem(item);
        let Entry { group, rows: [start, end], cut } = self.list.entry(tile.min(len - 1));
        // The shuffles tell ptxas that these are the same in every lane.
        let [group, start, end, cut] = [group, start, end, cut].map(|word| warp::broadcast(word, 0));
        let entry = Entry { group, rows: [start, end], cut };
        let ([index, tiles, _], height) = (entry.cut(), entry.cut()[2].min(tallest));
        // The position in the expert's band of tiles, column-major.
        let place = index.wrapping_mul(self.across.value()).wrapping_add(across);
        let (column, down) = if tiles > 1 { (place / tiles, place % tiles) } else { (place, 0) };
        let row = start.wrapping_add(down * height);
        // Build `Some` unconditionally, or LLVM keeps the previous tile's fields live across the main loop.
        let mut work = Some(Work {
            origin: TileOrigin {
                batch: [0; 2],
                row: row as usize,
                column: column.wrapping_mul(self.tile_columns) as usize,
            },
            batch: [group as usize, 0],
            first_step: 0,
            steps: self.steps,
            end_row: end.min(row.wrapping_add(height)) as usize,
            height,
            gather: self.gather,
        });
        if !((tile < len) & self.has(entry) & (column < self.across.value()) & (height > 0) & (row < end)) {
            work = None;
        }
        work
    }

    /// Whether `entry` has rows. The list may lie in a caller's workspace, so this also checks that they exist.
    pub(super) fn has(&self, Entry { group, rows: [start, end], .. }: Entry) -> bool {
        (group < self.sizes[0]) & (start < end) & (end <= self.sizes[1])
    }

    /// What no grouped product has is set to a constant here, so that the kernels are built without it.
    pub(in crate::gemm) fn epilogue(&self, all: &Epilogue, work: Work) -> Epilogue {
        Epilogue {
            output: Matrix { batch_strides: [0; 2], is_f32: false, ..all.output },
            rows: work.end_row,
            bias: advanced(all.bias, work, self.bias_stride),
            alpha: 1.0,
            has_addends: false,
            ..*all
        }
    }

    pub(in crate::gemm) fn block_scaling(&self, all: &BlockScaling, work: Work) -> BlockScaling {
        let address = advanced(all.b.address, work, self.scale_stride);
        BlockScaling { b: BlockScales { address, ..all.b }, ..*all }
    }

    /// `first` has one part, which is the first group's.
    pub(in crate::gemm) fn weight(&self, first: &Weight, work: Work) -> Weight {
        let mut parts = Weight::default().parts;
        parts[0] = first.parts[0].rows_on(work.batch[0] * self.weight_rows as usize, first.units);
        Weight { parts, units: first.units, order: advanced(first.order, work, self.order_stride) }
    }

    pub(in crate::gemm) fn problem(&self, all: &Problem, work: Work) -> Problem {
        let along_k = |operand: Operand| {
            let access = if operand.access == Access::KMajor { Access::KMajor } else { Access::Gathered };
            Operand { access, k_stride: 1, line_stride: operand.row_stride, ..operand }
        };
        Problem {
            a: Operand { rows: work.end_row, batch_strides: [0; 2], ..along_k(all.a) },
            b: along_k(all.b),
            epilogue: self.epilogue(&all.epilogue, work),
            weight: self.weight(&all.weight, work),
            block_scaling: self.block_scaling(&all.block_scaling, work),
            ..*all
        }
    }
}

/// The parameters of the portable and the naive kernels.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub groups: Groups,
    pub problem: Problem,
}
