//! A warp's epilogue, in parts of 64 columns.
//!
//! A 16-bit part is staged in shared memory. If it is whole and aligned, TMA stores it, so the warp need not wait.
//! Otherwise the warp copies it out row by row.

use core::array;
use core::hint::select_unpredictable;

use ferrokern_simt::mma::AccFragment;
use ferrokern_simt::{Float, Shared, thread, tma, warp};

use super::params::{BARRIER_BYTES, Params};
use crate::gemm::epilogue::{Biases, TileOrigin, affine, combine};
use crate::parts::activation::Activation;
use crate::parts::fragment;
use crate::parts::schedule::remaining;
use crate::parts::tile::{SharedTile, Tile, Window};

/// Columns of a part. In a gated product, parts of gates and of values alternate.
pub const PART_COLUMNS: u32 = 64;
/// The size of one of a warp's buffers.
pub const BUFFER_BYTES: u32 = size_of::<Buffer<u16>>() as u32;
const PART_TILES: usize = PART_COLUMNS as usize / 8;
const MAX_PARTS: usize = 4;

type Buffer<T> = Tile<T, 16>;
type Part = [AccFragment; PART_TILES];

pub struct Output<'a, T> {
    params: &'a Params,
    buffers: Shared<Buffer<T>>,
    /// Buffers filled so far.
    filled: u32,
}

impl<'a, T: Float> Output<'a, T> {
    pub fn new(params: &'a Params, warp: u32) -> Self {
        let start = Shared::<Buffer<T>>::base()
            .bytes_on::<Buffer<T>>(BARRIER_BYTES + params.stages * params.stage_bytes);
        if params.stores_boxes && warp == 0 && warp::elect() {
            params.output_map.within(params).prefetch_descriptor();
        }
        Self { params, buffers: start.at(warp * params.buffers), filled: 0 }
    }

    /// Before the main loop, prefetches the addend and starts loading the biases of the warp tile at `origin`, which
    /// has up to `tiles` fragments.
    pub fn prepare(&self, origin: TileOrigin, tiles: usize) -> [[Biases; 2]; MAX_PARTS] {
        let (epilogue, gated) = (&self.params.epilogue, self.params.epilogue.gated);
        epilogue.prefetch_addends::<T>(origin, self.params.tile_columns());
        let mut biases = [[Biases::ZERO; 2]; MAX_PARTS];
        if epilogue.bias.is_some() {
            for part in 0..tiles / PART_TILES {
                let column = origin.column + (part >> u32::from(gated)) * PART_COLUMNS as usize;
                biases[part] =
                    array::from_fn(|half| epilogue.biases::<T>(column + 32 * half, gated && part % 2 == 1));
            }
        }
        biases
    }

    pub fn finish<const TILES: usize>(
        &mut self,
        acc: &mut [AccFragment; TILES],
        biases: [[Biases; 2]; MAX_PARTS],
        origin: TileOrigin,
    ) {
        let (params, epilogue) = (self.params, &self.params.epilogue);
        let (parts, _) = acc.as_chunks_mut::<PART_TILES>();
        let columns = if origin.row < epilogue.rows {
            remaining(origin.column, epilogue.columns, params.tile_columns())
        } else {
            0
        };
        if size_of::<T>() == 2 && params.stores_boxes && !epilogue.has_tail() {
            // The tensor cores idle during the epilogue, so the usual case is unrolled and works in place.
            for part in 0..TILES / PART_TILES {
                let done = part as u32 * PART_COLUMNS;
                if done < columns {
                    if epilogue.is_affine() {
                        parts[part] = affine(epilogue.alpha, parts[part], spread::<T>(biases[part]));
                    }
                    self.store_vectors(&parts[part], origin.moved(0, done), columns - done);
                }
            }
            return;
        }

        let is_bare = !epilogue.gated && !epilogue.addends[0].matrix.address.is_some();
        if size_of::<T>() == 2 && params.stores_boxes && is_bare && columns.is_multiple_of(PART_COLUMNS) {
            let mut each_part = |activation| self.activate_parts(activation, parts, biases, origin, columns);
            match epilogue.activation {
                Activation::Relu => return each_part(Activation::Relu),
                Activation::Gelu => return each_part(Activation::Gelu),
                Activation::GeluTanh => return each_part(Activation::GeluTanh),
                Activation::Silu => return each_part(Activation::Silu),
                _ => {}
            }
        }

        // The other cases share a rolled loop. Unrolled, they would overflow the instruction cache, which costs more.
        let scaled = |index: u32| {
            let biases = if epilogue.bias.is_some() {
                spread::<T>(choose(index, |part| biases[part].map(Biases::opaque)))
            } else {
                [[0.0; 2]; PART_TILES]
            };
            choose(index, |part| affine(epilogue.alpha, parts[part % (TILES / PART_TILES)], biases))
        };
        for index in 0..thread::opaque(columns.div_ceil(PART_COLUMNS)) {
            thread::keep_rolled();
            let (done, first) = (index * PART_COLUMNS, index << u32::from(epilogue.gated));
            let (origin, width) = (origin.moved(0, done), PART_COLUMNS.min(columns - done));
            let mut part = scaled(first);
            epilogue.activation.apply_in_pairs(part.as_flattened_mut());
            if epilogue.gated {
                thread::keep_branch();
                combine(&mut part, scaled(first | 1), |gate, value| gate * value);
            }
            epilogue.add::<T, PART_TILES>(&mut part, origin, width);
            if size_of::<T>() == 4 || epilogue.output.is_f32 {
                fragment::store(&part, epilogue.window::<f32>(&epilogue.output, origin, width));
            } else if params.stores_boxes {
                self.store_vectors(&part, origin, width);
            } else {
                self.store_elements(&part, epilogue.window(&epilogue.output, origin, width));
            }
        }
    }

    /// [`finish`](Self::finish) for an accumulator that has its scale and bias already.
    pub fn finish_scaled<const TILES: usize>(&mut self, acc: &[AccFragment; TILES], origin: TileOrigin) {
        let (params, epilogue, (parts, _)) =
            (self.params, &self.params.epilogue, acc.as_chunks::<PART_TILES>());
        let room = if origin.row < epilogue.rows { params.tile_columns() } else { 0 };
        let columns = remaining(origin.column, epilogue.columns, room);
        if params.stores_boxes && !epilogue.has_tail() {
            for part in 0..TILES / PART_TILES {
                let done = part as u32 * PART_COLUMNS;
                if done < columns {
                    self.store_vectors(&parts[part], origin.moved(0, done), columns - done);
                }
            }
            return;
        }

        // Without `opaque`, the compiler would index the accumulator at run time, and so move it to the stack.
        let opaque = |acc: AccFragment| acc.map(|sum| f32::from_bits(thread::opaque(sum.to_bits())));
        let chosen = |index: u32| choose(index, |part| parts[part % (TILES / PART_TILES)].map(opaque));
        for index in 0..thread::opaque(columns.div_ceil(PART_COLUMNS)) {
            thread::keep_rolled();
            let (done, first) = (index * PART_COLUMNS, index << u32::from(epilogue.gated));
            let (origin, width) = (origin.moved(0, done), PART_COLUMNS.min(columns - done));
            let mut part = chosen(first);
            epilogue.activation.apply_in_pairs(part.as_flattened_mut());
            if epilogue.gated {
                thread::keep_branch();
                combine(&mut part, chosen(first | 1), |gate, value| gate * value);
            }
            // Half a part at a time, so that the addends fit the registers.
            for (half, warp_tile) in (0..2).zip(part.as_chunks_mut::<{ PART_TILES / 2 }>().0) {
                let done = half * PART_COLUMNS / 2;
                epilogue.add::<T, _>(
                    warp_tile,
                    origin.moved(0, done),
                    width.saturating_sub(done).min(PART_COLUMNS / 2),
                );
            }
            if epilogue.output.is_f32 {
                fragment::store(&part, epilogue.window::<f32>(&epilogue.output, origin, width));
            } else if params.stores_boxes {
                self.store_vectors(&part, origin, width);
            } else {
                self.store_elements(&part, epilogue.window(&epilogue.output, origin, width));
            }
        }
    }

    /// The loop of [`finish`](Self::finish), specialised for whole parts and one `activation`. A scheduler has only
    /// two consumer warps to hide latency with, so every instruction and branch that this saves counts.
    fn activate_parts(
        &mut self,
        activation: Activation,
        parts: &[Part],
        biases: [[Biases; 2]; MAX_PARTS],
        origin: TileOrigin,
        columns: u32,
    ) {
        let params = self.params;
        for index in 0..thread::opaque(columns / PART_COLUMNS) {
            thread::keep_rolled();
            let pick =
                |bit: u32, [clear, set]: [Biases; 2]| select_unpredictable(index & bit == 0, clear, set);
            let own = |half: usize| {
                pick(2, [0, 2].map(|part| pick(1, [biases[part][half], biases[part + 1][half]])))
            };
            let own = spread::<T>([own(0), own(1)]);
            let mut part =
                choose(index, |part| affine(params.epilogue.alpha, parts[part % parts.len()], own));
            activation.apply_in_pairs(part.as_flattened_mut());
            if params.buffers == 1 {
                tma::wait_stores::<0>()
            } else {
                tma::wait_stores::<1>()
            }
            let buffer = self.fill(&part);
            self.store_box(buffer, origin.moved(0, index * PART_COLUMNS));
            tma::commit_stores();
        }
    }

    /// Waits for the oldest buffer, and rounds a part into it. The wait counts bulk groups, so if the output uses
    /// TMA, the caller must commit one for each part, even an empty one.
    fn stage(&mut self, part: &Part) -> Shared<Buffer<T>> {
        match self.params.buffers {
            4 => tma::wait_stores::<3>(),
            2 => tma::wait_stores::<1>(),
            _ => tma::wait_stores::<0>(),
        }
        self.fill(part)
    }

    /// Rounds a part into the oldest buffer, which must be free.
    fn fill(&mut self, part: &Part) -> Shared<Buffer<T>> {
        warp::sync();
        let buffer = self.buffers.at(self.filled & (self.params.buffers - 1));
        self.filled += 1;
        fragment::stage(part, buffer, 0);
        buffer
    }

    fn store_box(&self, buffer: Shared<Buffer<T>>, TileOrigin { batch, row, column }: TileOrigin) {
        tma::fence_proxy_async();
        warp::sync();
        if warp::lane() == 0 {
            self.params
                .output_map
                .within(self.params)
                .store(buffer, [column as u32, row as u32, batch[1] as u32, batch[0] as u32]);
        }
    }

    /// Stores up to `columns` of a part, in an output that TMA can address.
    fn store_vectors(&mut self, part: &Part, origin: TileOrigin, columns: u32) {
        let (params, buffer) = (self.params, self.stage(part));
        if columns >= PART_COLUMNS {
            self.store_box(buffer, origin);
        } else {
            warp::sync();
            let (lane, window) = (
                fragment::opaque_lane(),
                params.epilogue.window::<T>(&params.epilogue.output, origin, columns),
            );
            let mut place = window.origin.at((lane / 8) as usize * window.row_stride + lane as usize % 8 * 8);
            for row in (0..4).map(|pass| 4 * pass + lane / 8) {
                let vector = buffer.vector(row, lane % 8).load();
                if row < window.rows && lane % 8 * 8 < columns {
                    place.cast().store(vector);
                }
                place = place.at(4 * window.row_stride);
            }
        }
        tma::commit_stores();
    }

    fn store_elements(&mut self, part: &Part, window: Window<T>) {
        let (buffer, lane) = (self.stage(part), fragment::opaque_lane());
        warp::sync();
        for first in (0..window.rows.div_ceil(4)).map(|pass| 4 * pass) {
            thread::keep_rolled();
            let start = window.origin.at(thread::opaque(first) as usize * window.row_stride + lane as usize);
            let place = |i: usize| (first + i as u32 / 2, i as u32 % 2 * 32 + lane);
            let elements: [T; 8] = array::from_fn(|i| {
                let (row, column) = place(i);
                buffer.vector(row, column / 8).bytes_on(column % 8 * 2).load()
            });
            for i in 0..8 {
                if place(i).0 < window.rows && place(i).1 < window.columns {
                    start.at(i / 2 * window.row_stride + i % 2 * 32).store(elements[i]);
                }
            }
        }
    }

    /// Waits until the TMA stores have read their buffers, so that the block may exit.
    pub fn drain(self) {
        tma::wait_stores::<0>();
    }
}

/// `make(index)`, for a part known only at run time. Each part gets a branch, so the accumulator stays in registers.
fn choose<U>(index: u32, make: impl Fn(usize) -> U) -> U {
    let arm = |part: usize| {
        thread::keep_branch();
        make(part)
    };
    match (index & 2 == 0, index & 1 == 0) {
        (true, true) => arm(0),
        (true, false) => arm(1),
        (false, true) => arm(2),
        (false, false) => arm(3),
    }
}

/// The biases of this lane's columns in a part.
fn spread<T: Float>(biases: [Biases; 2]) -> [[f32; 2]; PART_TILES] {
    let halves = biases.map(Biases::spread::<T, { PART_TILES / 2 }>);
    array::from_fn(|tile| halves[tile / (PART_TILES / 2)][tile % (PART_TILES / 2)])
}
