//! Exact `f32` products. Each thread adds an outer product to its sums for every element of depth.
//!
//! A thread keeps the sums that the tensor cores would give it, so that the epilogue is the same. A panel is
//! stored depth by depth, with its rows in an order that makes those of one thread neighbours.

use core::array;

use ferrokern_simt::math::fma;
use ferrokern_simt::{Packet, Shared, copy, thread, warp};

use super::{Cursor, Engine, PANEL_ROWS, STEP_BYTES, Share, Side, Source, THREADS, WarpSums};
use crate::gemm::{Access, Factor};

const DEPTH: u32 = STEP_BYTES as u32 / 4;
const WARPS: u32 = THREADS / warp::LANES;
/// Depths in the loop's body. More would overflow the instruction cache.
const UNROLLED: u32 = 8;

pub struct Fma;

impl Fma {
    pub const fn stage_bytes(tile_rows: u32) -> u32 {
        (tile_rows + 2 * PANEL_ROWS + tile_rows.div_ceil(PANEL_ROWS) + 2) * DEPTH * 4
    }
}

/// The row that lies at `position`. It moves bits about, so it can be taken of each part of a position apart.
fn row_at(position: u32, rows: u32, is_a: bool) -> u32 {
    if !is_a {
        return (position & !15) | (position / 2 % 2 * 8) | (position / 4 % 4 * 2) | (position % 2);
    }
    let run = rows.min(32) / 8;
    (position & !(8 * run - 1)) | (position % run * 8) | (position / run % 8)
}

impl Engine for Fma {
    type Element = f32;

    fn panel_bytes(rows: u32) -> u32 {
        line_start(rows, DEPTH) * 4
    }

    fn fill(side @ Side { factor, rows, is_a }: Side, panel: Shared<u8>, source: Source<f32>) {
        for pass in 0..thread::opaque(rows * DEPTH / THREADS) {
            thread::keep_rolled();
            let item = pass * THREADS + thread::opaque(thread::index());
            let (position, depth) = if factor.depth_stride == 1 {
                (item / DEPTH, item % DEPTH)
            } else {
                (item % rows, item / rows)
            };
            let row = row_at(position, rows, is_a);
            let place =
                source.corner.at(row as usize * factor.row_stride + depth as usize * factor.depth_stride);
            copy::start_word(
                element(side, panel, position, depth),
                place,
                row < source.rows && depth < source.depth,
            );
        }
    }

    fn has_cursors(_: &Factor) -> bool {
        true
    }

    fn cursor(Side { factor, rows, is_a }: Side, source: Source<f32>) -> Cursor<f32> {
        let (position, depth) = first_element(rows, factor.depth_stride == 1);
        let (row, mut passes) = (row_at(position, rows, is_a), 0);
        for pass in 0..rows / WARPS {
            passes |= u32::from(row + row_at(pass * WARPS, rows, is_a) < source.rows) << pass;
        }
        Cursor {
            first: source.corner.at(row as usize * factor.row_stride + depth as usize * factor.depth_stride),
            passes,
        }
    }

    fn follow(
        side @ Side { factor, rows, is_a }: Side,
        panel: Shared<u8>,
        Cursor { mut first, passes }: Cursor<f32>,
    ) {
        if factor.depth_stride == 1 {
            let (position, depth) = first_element(rows, true);
            let target = element(side, panel, position, depth);
            let mut copy = |passes: u32| {
                for pass in 0..rows / WARPS {
                    copy::start_if(target.at(pass * WARPS), first, passes & 1 << pass != 0);
                    let [row, next] = [pass, pass + 1].map(|pass| row_at(pass * WARPS, rows, is_a) as usize);
                    first = first.at(next.wrapping_sub(row).wrapping_mul(factor.row_stride));
                }
            };
            // Every instruction here takes a product's turn, so whole panels do without the tests.
            if passes == (1 << (rows / WARPS)) - 1 { copy(u32::MAX) } else { copy(thread::opaque(passes)) }
        } else if passes & 1 == 1 {
            let ((position, depth), depths) = (first_element(rows, false), THREADS / rows);
            for later in (0..DEPTH / depths).map(|index| index * depths) {
                copy::start_if(element(side, panel, position, depth + later), first, true);
                first = first.at(depths as usize * factor.depth_stride);
            }
        }
    }

    fn multiply<const STRIPS: usize, const PIECE: usize>(
        sums: &mut WarpSums<STRIPS, PIECE>,
        a: Share,
        b: [Share; 2],
        _: [Access; 2],
    ) {
        let (a_rows, lane) = (if STRIPS == 1 { 16 } else { PANEL_ROWS }, warp::lane());
        let own_a = a.row + lane / 4 * (a_rows.min(32) / 8);
        let load = |first: u32, depth: u32| {
            let line = |share: Share, rows: u32| {
                share.panel.cast::<f32>().at(line_start(rows, first) + line_start(rows, depth))
            };
            Operands::<STRIPS, PIECE> {
                a: load_pairs(line(a, a_rows), own_a, 32, depth),
                b: b.map(|b| load_pairs(line(b, PANEL_ROWS), b.row + lane % 4 * 4, 16, depth)),
            }
        };
        let mut next = load(0, 0);
        for first in (0..thread::opaque(DEPTH / UNROLLED)).map(|round| round * UNROLLED) {
            for depth in 1..UNROLLED + 1 {
                let ahead =
                    if depth < UNROLLED { load(first, depth) } else { load((first + UNROLLED) % DEPTH, 0) };
                core::mem::replace(&mut next, ahead).add_to(sums);
            }
        }
    }
}

/// The position and depth of a thread's first element. Neighbouring lanes go along the contiguous axis.
fn first_element(rows: u32, along_depth: bool) -> (u32, u32) {
    let thread = thread::opaque(thread::index()) % THREADS;
    if along_depth { (thread / DEPTH, thread % DEPTH) } else { (thread % rows, thread / rows) }
}

/// A warp copies a whole line of one row, so it writes every depth at once. To spread those over the banks,
/// a packet of padding follows every four depths, and in two of the four the pairs of each packet swap places.
/// Swapping single elements would spread them further, but put operands in the other register bank.
fn line_start(rows: u32, depth: u32) -> u32 {
    depth * rows + depth / 4 * 4
}

fn element(side: Side, panel: Shared<u8>, position: u32, depth: u32) -> Shared<f32> {
    panel.cast::<f32>().at(line_start(side.rows, depth) + (position ^ depth & 2))
}

/// A thread's elements of A and B at one depth.
struct Operands<const STRIPS: usize, const PIECE: usize> {
    a: [[f32; 2]; STRIPS],
    b: [[[f32; 2]; PIECE]; 2],
}

impl<const STRIPS: usize, const PIECE: usize> Operands<STRIPS, PIECE> {
    fn add_to(self, sums: &mut WarpSums<STRIPS, PIECE>) {
        for column in 0..4 * PIECE {
            for index in 0..2 * STRIPS {
                // Back and forth, so that each product shares an operand with the previous one.
                let row = if column % 2 == 0 { index } else { 2 * STRIPS - 1 - index };
                let (side, tile) = (column / (2 * PIECE), column / 2 % PIECE);
                let sum = &mut sums[row / 2][side][tile][row % 2 * 2 + column % 2];
                *sum = fma(self.a[row / 2][row % 2], self.b[side][tile][column % 2], *sum);
            }
        }
    }
}

/// From `position` on. Two pairs make a packet, and packets lie `gap` elements apart.
fn load_pairs<const PAIRS: usize>(
    line: Shared<f32>,
    position: u32,
    gap: u32,
    depth: u32,
) -> [[f32; 2]; PAIRS] {
    let mut pairs = [[0.0; 2]; PAIRS];
    if PAIRS == 1 {
        pairs[0] = line.at(position ^ depth & 2).cast().load();
    }
    for index in 0..PAIRS / 2 {
        let packet: Packet<f32> = line.at(position).at(index as u32 * gap).cast().load();
        for half in 0..2 {
            pairs[2 * index + half] = array::from_fn(|i| packet.get((2 * half + i) ^ depth as usize & 2));
        }
    }
    pairs
}
