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
/// Keeps the eight depths that a warp writes at once off each other's banks.
const PADDING: u32 = 4;
/// What the block copies at once from rows that run along the depth: a 32-byte sector of each.
const PASS_DEPTH: u32 = 8;
const PASS_ROWS: u32 = THREADS / PASS_DEPTH;
/// Depths in the loop's body. More would overflow the instruction cache.
const UNROLLED: u32 = 8;

pub struct Fma;

impl Fma {
    pub const fn stage_bytes(tile_rows: u32) -> u32 {
        (tile_rows + tile_rows.div_ceil(PANEL_ROWS) * PADDING + 2 * (PANEL_ROWS + PADDING)) * DEPTH * 4
    }
}

/// The row that lies at `position`. It moves bits about, so it can be taken of each part of a position apart.
fn row_at(position: u32, rows: u32, is_a: bool) -> u32 {
    if !is_a {
        return position & !15 | position / 2 % 2 * 8 | position / 4 % 4 * 2 | position % 2;
    }
    let run = rows.min(32) / 8;
    position & !(8 * run - 1) | position % run * 8 | position / run % 8
}

impl Engine for Fma {
    type Element = f32;

    fn panel_bytes(rows: u32) -> u32 {
        (rows + PADDING) * DEPTH * 4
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
        for pass in 0..rows / PASS_ROWS {
            passes |= u32::from(row + row_at(pass * PASS_ROWS, rows, is_a) < source.rows) << pass;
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
            for pass in 0..rows / PASS_ROWS {
                let place = first.at(row_at(pass * PASS_ROWS, rows, is_a) as usize * factor.row_stride);
                for later in (0..DEPTH / PASS_DEPTH).map(|index| index * PASS_DEPTH) {
                    let target = element(side, panel, position + pass * PASS_ROWS, depth + later);
                    copy::start_if(target, place.at(later as usize), passes & 1 << pass != 0);
                }
            }
        } else {
            let ((position, depth), depths) = (first_element(rows, false), THREADS / rows);
            for later in (0..DEPTH / depths).map(|index| index * depths) {
                copy::start_if(element(side, panel, position, depth + later), first, passes & 1 != 0);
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
        let own_a = a.panel.cast::<f32>().at(a.row + lane / 4 * (a_rows.min(32) / 8));
        let own_b = b.map(|b| b.panel.cast::<f32>().at(b.row + lane % 4 * 4));
        let load = |first: u32, depth: u32| {
            let (a, b) =
                (own_a.at(first * (a_rows + PADDING)), own_b.map(|b| b.at(first * (PANEL_ROWS + PADDING))));
            Operands::<STRIPS, PIECE>::load(
                a.at(depth * (a_rows + PADDING)),
                b.map(|b| b.at(depth * (PANEL_ROWS + PADDING))),
            )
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
    let thread = thread::index();
    if along_depth { (thread / PASS_DEPTH, thread % PASS_DEPTH) } else { (thread % rows, thread / rows) }
}

fn element(side: Side, panel: Shared<u8>, position: u32, depth: u32) -> Shared<f32> {
    panel.cast::<f32>().at(depth * (side.rows + PADDING) + position)
}

/// A thread's elements of A and B at one depth.
struct Operands<const STRIPS: usize, const PIECE: usize> {
    a: [[f32; 2]; STRIPS],
    b: [[[f32; 2]; PIECE]; 2],
}

impl<const STRIPS: usize, const PIECE: usize> Operands<STRIPS, PIECE> {
    fn load(a: Shared<f32>, b: [Shared<f32>; 2]) -> Self {
        Self { a: load_pairs(a, 32), b: b.map(|b| load_pairs(b, 16)) }
    }

    fn add_to(self, sums: &mut WarpSums<STRIPS, PIECE>) {
        for row in 0..2 * STRIPS {
            for index in 0..4 * PIECE {
                // Back and forth, so that each product shares an operand with the previous one.
                let column = if row % 2 == 0 { index } else { 4 * PIECE - 1 - index };
                let (side, tile) = (column / (2 * PIECE), column / 2 % PIECE);
                let sum = &mut sums[row / 2][side][tile][row % 2 * 2 + column % 2];
                *sum = fma(self.a[row / 2][row % 2], self.b[side][tile][column % 2], *sum);
            }
        }
    }
}

/// Two pairs make a packet, and packets lie `gap` elements apart.
fn load_pairs<const PAIRS: usize>(first: Shared<f32>, gap: u32) -> [[f32; 2]; PAIRS] {
    let mut pairs = [[0.0; 2]; PAIRS];
    if PAIRS == 1 {
        pairs[0] = first.cast().load();
    }
    for index in 0..PAIRS / 2 {
        let packet: Packet<f32> = first.at(index as u32 * gap).cast().load();
        for half in 0..2 {
            pairs[2 * index + half] = array::from_fn(|i| packet.get(2 * half + i));
        }
    }
    pairs
}
