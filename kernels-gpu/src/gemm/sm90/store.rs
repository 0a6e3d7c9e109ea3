//! A warp's epilogue, a part of 64 columns at a time.
//!
//! A 16-bit part goes through a buffer in shared memory: on by TMA if it is whole and aligned, so that the
//! warp need not wait for it, and else by the warp, along the rows.

use core::array;

use ferrokern_simt::mma::Sums;
use ferrokern_simt::{Float, Shared, thread, tma, warp};

use super::{GATE_BYTES, Params};
use crate::gemm::epilogue::{Biases, Corner};
use crate::parts::fragment;
use crate::parts::schedule::remaining;
use crate::parts::tile::{SharedTile, Tile, Window};

/// Columns of a part. In a gated product, parts of gates and of values take turns.
pub const PART_COLUMNS: u32 = 64;
/// The size of one of a warp's buffers.
pub const BUFFER_BYTES: u32 = size_of::<Buffer<u16>>() as u32;
const PART_TILES: usize = PART_COLUMNS as usize / 8;
const MAX_PARTS: usize = 4;

type Buffer<T> = Tile<T, 16>;
type Part = [Sums; PART_TILES];

pub struct Output<'a, T> {
    params: &'a Params,
    buffers: Shared<Buffer<T>>,
    /// Buffers filled so far.
    filled: u32,
}

impl<'a, T: Float> Output<'a, T> {
    pub fn new(params: &'a Params, warp: u32) -> Self {
        let start = Shared::<Buffer<T>>::base()
            .bytes_on::<Buffer<T>>(GATE_BYTES + params.stages * params.stage_bytes);
        Self { params, buffers: start.at(warp * params.buffers), filled: 0 }
    }

    /// Starts fetching what the strip at `corner`, of up to `tiles`, will need after its products.
    pub fn prepare(&self, corner: Corner, tiles: usize) -> [[Biases; 2]; MAX_PARTS] {
        let (epilogue, gated) = (&self.params.epilogue, self.params.epilogue.gated);
        epilogue.prefetch_addends::<T>(corner, self.params.tile_columns());
        let mut biases = [[Biases::ZERO; 2]; MAX_PARTS];
        if epilogue.bias.is_some() {
            for part in 0..tiles / PART_TILES {
                let column = corner.column + (part >> u32::from(gated)) * PART_COLUMNS as usize;
                biases[part] =
                    array::from_fn(|half| epilogue.biases::<T>(column + 32 * half, gated && part % 2 == 1));
            }
        }
        biases
    }

    pub fn finish<const TILES: usize>(
        &mut self,
        sums: &mut [Sums; TILES],
        biases: [[Biases; 2]; MAX_PARTS],
        corner: Corner,
    ) {
        let (params, epilogue) = (self.params, &self.params.epilogue);
        let (parts, _) = sums.as_chunks_mut::<PART_TILES>();
        let columns = if corner.row < epilogue.rows {
            remaining(corner.column, epilogue.columns, params.tile_columns())
        } else {
            0
        };
        if epilogue.is_affine() {
            for part in 0..TILES / PART_TILES {
                if (part as u32) * PART_COLUMNS < params.width {
                    for half in 0..2 {
                        epilogue.scale_and_shift::<T>(&mut parts[part][4 * half..][..4], biases[part][half]);
                    }
                }
            }
        }

        let mut done = 0;
        if size_of::<T>() == 2 && params.stores_boxes && !epilogue.has_tail() {
            // The tensor cores idle meanwhile, so the usual case has straight code of its own.
            for part in 0..TILES / PART_TILES {
                if (part as u32 + 1) * PART_COLUMNS <= columns {
                    self.store_box(&parts[part], corner.moved(0, part as u32 * PART_COLUMNS));
                    done = (part as u32 + 1) * PART_COLUMNS;
                }
            }
        }
        while done < thread::opaque(columns) {
            let (index, corner) = ((done / PART_COLUMNS) << u32::from(epilogue.gated), corner.moved(0, done));
            let (mut part, width) = (fragment::select(parts, index), PART_COLUMNS.min(columns - done));
            epilogue.activate(&mut part, || second_half(parts, index));
            epilogue.add::<T, PART_TILES>(&mut part, corner, width);
            if size_of::<T>() == 4 || epilogue.output.is_f32 {
                fragment::store(&part, epilogue.window::<f32>(&epilogue.output, corner, width));
            } else if params.stores_boxes && width == PART_COLUMNS {
                self.store_box(&part, corner);
            } else {
                self.store_rows(&part, epilogue.window(&epilogue.output, corner, width));
            }
            done += PART_COLUMNS;
        }
    }

    /// Rounds a part into the oldest buffer. A group of stores, empty or not, must follow.
    fn stage(&mut self, part: &Part) -> Shared<Buffer<T>> {
        match self.params.buffers {
            4 => tma::wait_stores::<3>(),
            2 => tma::wait_stores::<1>(),
            _ => tma::wait_stores::<0>(),
        }
        warp::sync();
        let buffer = self.buffers.at(self.filled & (self.params.buffers - 1));
        self.filled += 1;
        fragment::stage(part, buffer, 0);
        buffer
    }

    fn store_box(&mut self, part: &Part, Corner { batch, row, column }: Corner) {
        let buffer = self.stage(part);
        tma::publish_writes();
        warp::sync();
        if warp::lane() == 0 {
            self.params
                .output_map
                .within(self.params)
                .store(buffer, [column as u32, row as u32, 0, batch as u32]);
        }
        tma::commit_stores();
    }

    fn store_rows(&mut self, part: &Part, window: Window<T>) {
        let (buffer, lane) = (self.stage(part), fragment::late_lane());
        tma::commit_stores();
        warp::sync();
        if self.params.stores_boxes {
            // What TMA could address is whole, aligned packets.
            for row in (0..4).map(|pass| 4 * pass + lane / 8) {
                let (packet, column) = (buffer.packet(row, lane % 8).load(), lane % 8 * 8);
                if row < window.rows && column < window.columns {
                    window.corner.at(row as usize * window.row_stride + column as usize).cast().store(packet);
                }
            }
            return;
        }
        for first in (0..window.rows.div_ceil(4)).map(|pass| 4 * pass) {
            thread::keep_rolled();
            let start = window.corner.at(thread::opaque(first) as usize * window.row_stride + lane as usize);
            let place = |i: usize| (first + i as u32 / 2, i as u32 % 2 * 32 + lane);
            let elements: [T; 8] = array::from_fn(|i| {
                let (row, column) = place(i);
                buffer.packet(row, column / 8).bytes_on(column % 8 * 2).load()
            });
            for i in 0..8 {
                if place(i).0 < window.rows && place(i).1 < window.columns {
                    start.at(i / 2 * window.row_stride + i % 2 * 32).store(elements[i]);
                }
            }
        }
    }

    /// Waits until shared memory may go.
    pub fn drain(self) {
        tma::wait_stores::<0>();
    }
}

/// The values that go with the gates of part `index`.
fn second_half(parts: &[Part], index: u32) -> Part {
    if parts.len() == MAX_PARTS { fragment::select(&[parts[1], parts[3]], index / 2) } else { parts[1] }
}
