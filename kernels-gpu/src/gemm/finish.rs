//! The second kernel of a product that is split along K. Each warp takes a strip of the output.

use core::array;
use core::ops::Add;

use ferrokern_simt::mma::Sums;
use ferrokern_simt::{Float, thread, warp};

use super::epilogue::{Corner, combine};
use super::{Epilogue, Matrix};
use crate::parts::divisor::Divisor;
use crate::parts::fragment;
use crate::parts::schedule::{BandOrder, every};

/// Warps in a block.
pub const WARPS: usize = 4;
pub(super) const THREADS: u32 = WARPS as u32 * warp::LANES;
/// Columns of a strip: the fewest that make whole 32-byte sectors of a 16-bit output.
pub const COLUMNS: usize = 8 * TILES;
pub(super) const TILES: usize = 2;
/// Splits whose loads are in flight together.
const BURST: usize = 4;

/// The kernel's parameters.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// `f32`, `splits` times as long as the output along the batch's outer axis. Each half of a row is whole,
    /// aligned pairs.
    pub sums: Matrix,
    /// At least one.
    pub splits: usize,
    /// The output's strips. They are few, since the sums fit the scratch memory.
    pub strips: BandOrder<u32>,
    /// The size of the batch's inner axis.
    pub inner_batches: Divisor<u32>,
    /// What becomes of the sums.
    pub epilogue: Epilogue,
}

pub(super) fn run<T: Float>(params: &Params) {
    // The next product can prefetch its weights while the previous one still runs.
    thread::admit_next_kernel();
    let epilogue = &params.epilogue;
    let first = thread::block() as usize * WARPS + warp::index() as usize;
    for item in every(first, thread::blocks() as usize * WARPS, params.strips.count as usize) {
        let place = params.strips.place(item as u32);
        let (outer, inner) = params.inner_batches.split(place.batch);
        let corner = Corner {
            batch: [outer as usize, inner as usize],
            row: 16 * place.row as usize,
            column: COLUMNS * place.column as usize,
        };
        thread::await_previous_kernel();
        let biases = [false, epilogue.gated].map(|second| epilogue.biases::<T>(corner.column, second));
        epilogue.finish::<T, TILES>(
            total(params, corner, 0, f32::add),
            || total(params, corner, epilogue.columns, f32::add),
            biases,
            corner,
        );
    }
}

/// The sum over the splits of the strip that lies `offset` columns on from `corner`.
pub(super) fn total(
    params: &Params,
    corner: Corner,
    offset: usize,
    add: impl Fn(f32, f32) -> f32,
) -> [Sums; TILES] {
    let corner = Corner { batch: [corner.batch[0] * params.splits, corner.batch[1]], ..corner };
    let mut window = params.epilogue.window::<f32>(&params.sums, corner, COLUMNS as u32);
    (window.corner, window.aligned) = (window.corner.at(offset), true);
    window.columns = (window.columns + 1) & !1;
    let mut total = [[0.0; 4]; TILES];
    for first in every(0, BURST, params.splits) {
        let terms: [_; BURST] = array::from_fn(|i| {
            let mut split = window;
            split.corner = window.corner.at((first + i) * params.sums.batch_strides[0]);
            split.rows = if first + i < params.splits { window.rows } else { 0 };
            fragment::load(split)
        });
        for i in 0..BURST {
            combine(&mut total, terms[i], &add);
        }
    }
    total
}
