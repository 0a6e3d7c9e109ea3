//! The split-K reduction. Each warp adds up the splits of one warp tile, and applies the epilogue.

use core::array;
use core::ops::Add;

use ferrokern_simt::mma::AccFragment;
use ferrokern_simt::{Float, thread, warp};

use super::epilogue::{Epilogue, Matrix, TileOrigin, combine};
use crate::parts::divisor::Divisor;
use crate::parts::fragment;
use crate::parts::schedule::{Rasterization, every};

/// Warps in a block.
pub const WARPS: usize = 4;
pub(super) const THREADS: u32 = WARPS as u32 * warp::LANES;
/// Columns of a warp tile: the fewest that make whole 32-byte sectors of a 16-bit output.
pub const COLUMNS: usize = 8 * TILES;
pub(super) const TILES: usize = 2;
/// Splits whose loads are in flight together.
const BURST: usize = 4;

/// The kernel's parameters.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// The splits' products in `f32`, `splits` times as long as the output along the batch's outer axis. A row, and
    /// in a gated product each half of it, can be read in aligned pairs.
    pub partials: Matrix,
    /// At least one.
    pub splits: usize,
    /// The output's warp tiles. 32 bits can count them, since the partial products fit the scratch memory.
    pub warp_tiles: Rasterization<u32>,
    /// The size of the batch's inner axis.
    pub inner_batches: Divisor<u32>,
    /// What becomes of the total.
    pub epilogue: Epilogue,
}

pub(super) fn run<T: Float>(params: &Params) {
    // Admit the next kernel before waiting, so that it prefetches its weights while the splits are still computed.
    thread::admit_next_kernel();
    let epilogue = &params.epilogue;
    let first = thread::block() as usize * WARPS + warp::index() as usize;
    for item in every(first, thread::blocks() as usize * WARPS, params.warp_tiles.count as usize) {
        let place = params.warp_tiles.place(item as u32);
        let (outer, inner) = params.inner_batches.div_rem(place.batch);
        let origin = TileOrigin {
            batch: [outer as usize, inner as usize],
            row: 16 * place.row as usize,
            column: COLUMNS * place.column as usize,
        };
        thread::await_previous_kernel();
        let biases = [false, epilogue.gated].map(|second| epilogue.biases::<T>(origin.column, second));
        epilogue.finish::<T, TILES>(
            total(params, origin, 0, f32::add),
            || total(params, origin, epilogue.columns, f32::add),
            biases,
            origin,
        );
    }
}

/// The sum over the splits of the warp tile that lies `offset` columns on from `origin`.
pub(super) fn total(
    params: &Params,
    origin: TileOrigin,
    offset: usize,
    add: impl Fn(f32, f32) -> f32,
) -> [AccFragment; TILES] {
    let origin = TileOrigin { batch: [origin.batch[0] * params.splits, origin.batch[1]], ..origin };
    let mut window = params.epilogue.window::<f32>(&params.partials, origin, COLUMNS as u32);
    (window.origin, window.aligned) = (window.origin.at(offset), true);
    window.columns = (window.columns + 1) & !1;
    let mut total = [[0.0; 4]; TILES];
    for first in every(0, BURST, params.splits) {
        let terms: [_; BURST] = array::from_fn(|i| {
            let mut split = window;
            split.origin = window.origin.at((first + i) * params.partials.batch_strides[0]);
            split.rows = if first + i < params.splits { window.rows } else { 0 };
            fragment::load(split)
        });
        for i in 0..BURST {
            combine(&mut total, terms[i], &add);
        }
    }
    total
}
