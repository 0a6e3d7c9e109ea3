//! The portable tensor-core GEMM. All the warps copy tiles ahead with `cp.async`, and each multiplies an
//! eighth of the block's tile with `mma`.

use core::array;

use ferrokern_simt::mma::{self, Sums};
use ferrokern_simt::{Half, Shared, copy, field, thread, warp};

use super::{Params, Problem, epilogue};
use crate::parts::fragment;
use crate::parts::schedule::block_items;
use crate::parts::tile::{SharedTile, Tile};

/// Rows and columns of a block's tile.
pub const SIDE: usize = 128;
pub(super) const THREADS: u32 = 256;
const DEPTH: usize = 64;
/// The most that fit the 99 KB of the smallest portable GPUs.
const STAGES: usize = 3;
/// A warp's tile is 32 × 64.
const STRIPS: usize = 2;
const TILES: usize = 8;

#[repr(C)]
pub(super) struct Stage<T> {
    a: Tile<T, SIDE>,
    b: Tile<T, SIDE>,
}

pub(super) type Storage<T> = [Stage<T>; STAGES];

pub(super) fn run<T: Half>(params: &Params) {
    let problem = &params.problem;
    let (warp_row, warp_column) = (warp::index() / 2 * 32, warp::index() % 2 * 64);
    for item in block_items(params.tiles.count) {
        let place = params.tiles.place(item);
        let (row, column) = (place.row * SIDE, place.column * SIDE);
        let sums = multiply::<T>(problem, place.batch, [row, column], [warp_row, warp_column]);
        for index in 0..thread::opaque(STRIPS as u32) {
            let mut strip = fragment::select(sums.as_flattened(), index);
            let (row, column) = (row + (warp_row + 16 * index) as usize, column + warp_column as usize);
            epilogue::finish::<T>(problem, &mut strip[..TILES], column);
            fragment::store::<T>(&strip, problem.output.window(place.batch, row, column, [16, 64]));
        }
    }
}

fn multiply<T: Half>(
    problem: &Problem,
    batch: usize,
    corner: [usize; 2],
    in_tile: [u32; 2],
) -> [[Sums; TILES]; STRIPS] {
    let stages = Shared::<Storage<T>>::base();
    let steps = problem.a.columns.div_ceil(DEPTH);
    let fetch = |step: usize, stage: u32| {
        if step < steps {
            let (stage, size) = (stages.get(stage), [SIDE as u32, DEPTH as u32]);
            field!(stage => Stage<T>, a).fill(
                problem.a.window(batch, corner[0], step * DEPTH, size),
                8,
                THREADS,
            );
            field!(stage => Stage<T>, b).fill(
                problem.b.window(batch, corner[1], step * DEPTH, size),
                8,
                THREADS,
            );
        }
        copy::commit();
    };

    let mut sums = [[[0.0; 4]; TILES]; STRIPS];
    for step in 0..STAGES - 1 {
        fetch(step, step as u32);
    }
    let (mut stage, mut free_stage) = (0, STAGES as u32 - 1);
    for step in 0..steps {
        copy::wait::<{ STAGES - 2 }>();
        thread::sync_block();
        fetch(step + STAGES - 1, free_stage);
        let (a, b) = (field!(stages.get(stage) => Stage<T>, a), field!(stages.get(stage) => Stage<T>, b));
        for k in 0..DEPTH as u32 / 16 {
            let left: [_; STRIPS] = array::from_fn(|i| fragment::load_left(a, in_tile[0] + 16 * i as u32, k));
            let right: [_; TILES / 2] =
                array::from_fn(|i| fragment::load_right(b, in_tile[1] + 16 * i as u32, k));
            for strip in 0..STRIPS {
                for tile in 0..TILES {
                    mma::multiply::<T>(&mut sums[strip][tile], left[strip], right[tile / 2][tile % 2]);
                }
            }
        }
        (stage, free_stage) = (if stage + 1 == STAGES as u32 { 0 } else { stage + 1 }, stage);
    }
    // The block's next tile will overwrite the stages.
    thread::sync_block();
    sums
}
