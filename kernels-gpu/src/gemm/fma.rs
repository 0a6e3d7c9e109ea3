//! The exact `f32` GEMM. Each thread keeps 8 × 8 sums, and adds an outer product to them for every step of
//! depth. Tiles are transposed on their way into shared memory, so that its operands come in packets.

use core::array;

use ferrokern_simt::math::fma;
use ferrokern_simt::{Packet, Shared, thread, warp};

use super::{Matrix, Params, Problem};
use crate::parts::packets;
use crate::parts::schedule::{block_items, remaining};

/// Rows and columns of a block's tile.
pub const SIDE: usize = 128;
pub const THREADS: u32 = 256;
/// One packet of each operand for each thread.
const DEPTH: usize = 8;

/// One operand's tile, depth by depth. The padding keeps the transposing stores off each other's banks.
type Panel = [[f32; SIDE + 4]; DEPTH];

/// A and B, twice: one pair is multiplied while the other is written.
pub type Storage = [[Panel; 2]; 2];

/// A thread's rows are two packets this far apart, and so are its columns. A warp covers 32 × 64.
const GAPS: [u32; 2] = [16, 32];

pub fn run(params: &Params) {
    let (warp, lane) = (warp::index(), warp::lane());
    let own = [warp / 2 * 32 + lane / 8 * 4, warp % 2 * 64 + lane % 8 * 4];
    for item in block_items(params.tiles.count) {
        let place = params.tiles.place(item);
        let corner = [place.row * SIDE, place.column * SIDE];
        let sums = multiply(&params.problem, place.batch, corner, own);
        store(&params.problem, place.batch, [corner[0] + own[0] as usize, corner[1] + own[1] as usize], sums);
    }
}

fn multiply(problem: &Problem, batch: usize, corner: [usize; 2], own: [u32; 2]) -> [[f32; 8]; 8] {
    let storage = Shared::<Storage>::base();
    let (row, depth) = (thread::index() / 2, thread::index() % 2 * 4);
    let source = |matrix: &Matrix, first: usize| {
        matrix.window::<f32>(batch, first + row as usize, depth as usize, [1, 4])
    };
    let mut sources = [source(&problem.a, corner[0]), source(&problem.b, corner[1])];
    let wide = problem.a.aligned && problem.b.aligned && problem.a.columns.is_multiple_of(4);
    let mut fetch = |step: usize| {
        let count = remaining(step * DEPTH + depth as usize, problem.a.columns, 4);
        sources.each_mut().map(|source| {
            let place = source.corner;
            source.corner = place.at(DEPTH);
            packets::load(place, count * source.rows, wide)
        })
    };
    let deposit = |buffer: u32, fetched: [Packet<f32>; 2]| {
        for operand in 0..2 {
            for i in 0..4 {
                storage
                    .get(buffer)
                    .get(operand as u32)
                    .get(depth + i as u32)
                    .get(row)
                    .store(fetched[operand].get(i));
            }
        }
        thread::sync_block();
    };

    let mut sums = [[0.0; 8]; 8];
    deposit(0, fetch(0));
    for step in 0..problem.a.columns.div_ceil(DEPTH) {
        let (buffer, next) = (step as u32 % 2, fetch(step + 1));
        for k in 0..DEPTH as u32 {
            let [a, b]: [[Packet<f32>; 2]; 2] = array::from_fn(|operand| {
                let line = storage.get(buffer).get(operand as u32).get(k);
                [0, GAPS[operand]].map(|gap| line.get(own[operand] + gap).cast().load())
            });
            for i in 0..8 {
                for j in 0..8 {
                    sums[i][j] = fma(a[i / 4].get(i % 4), b[j / 4].get(j % 4), sums[i][j]);
                }
            }
        }
        deposit(buffer ^ 1, next);
    }
    sums
}

fn store(problem: &Problem, batch: usize, [row, column]: [usize; 2], sums: [[f32; 8]; 8]) {
    let output = &problem.output;
    for side in 0..2 {
        let column = column + side * GAPS[1] as usize;
        let count = remaining(column, output.columns, 4);
        let bias = packets::load(
            problem.bias.of::<f32>().at(column),
            if problem.bias.is_some() { count } else { 0 },
            false,
        );
        let mut values: [[f32; 4]; 8] =
            array::from_fn(|i| array::from_fn(|j| sums[i][4 * side + j] + bias.get(j)));
        problem.activation.apply(values.as_flattened_mut());
        for i in 0..8 {
            let window = output.window::<f32>(batch, row + i / 4 * GAPS[0] as usize + i % 4, column, [1, 4]);
            packets::store(
                window.corner,
                Packet::from_fn(|j| values[i][j]),
                count * window.rows,
                output.aligned && count == 4,
            );
        }
    }
}
