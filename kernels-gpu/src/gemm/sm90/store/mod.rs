//! A warp's epilogue, in parts of 64 columns.
//!
//! A 16-bit part is staged in shared memory. If it is whole and aligned, TMA stores it, so the warp need not wait.
//! Otherwise the warp copies it out row by row.

mod convolution;
mod requantizing;
pub mod strips;
mod transposed;

use core::array;
use core::hint::select_unpredictable;

use ferrokern_simt::{Shared, copy, thread, tma, warp};

use super::params::{BARRIER_BYTES, Params};
use crate::gemm::epilogue::{Fusion, ScaleAndBias, add_biases, spread};
use crate::gemm::schedule::TileOrigin;
use crate::parts::activation::Activation;
use crate::parts::fragment::{self, WarpTile};
use crate::parts::schedule::remaining;
use crate::parts::tile::{SharedTile, Tile, Window};

/// Columns of a part. In a gated product, parts of gates and of values alternate.
pub const PART_COLUMNS: u32 = 64;
/// The size of one of a warp's buffers.
pub const BUFFER_BYTES: u32 = size_of::<Buffer<u16>>() as u32;
const PART_TILES: usize = PART_COLUMNS as usize / 8;
/// Fragments whose scales and biases fit one register each across a warp: half a part.
const RUN_TILES: usize = PART_TILES / 2;
const MAX_RUNS: usize = 8;

type Buffer<T> = Tile<T, 16>;
type Part = WarpTile<PART_TILES>;
/// The scales of this lane's rows, and the scales and biases of each run of columns.
type Loaded = ([f32; 2], [ScaleAndBias; MAX_RUNS]);

pub struct Output<'a, F: Fusion> {
    params: &'a Params,
    buffers: Shared<Buffer<F::Output>>,
    /// Bytes from one buffer to the next.
    pitch: u32,
    /// Buffers filled so far.
    filled: u32,
}

impl<'a, F: Fusion> Output<'a, F> {
    /// FP8's two accumulators leave registers for only one run's scales and biases, so the rest follow the main loop.
    const LOADS_LATE: bool = F::IS_SCALED && !F::IS_CONVOLUTION;

    pub fn new(params: &'a Params, warp: u32) -> Self {
        let offset =
            BARRIER_BYTES + params.stages * params.stage_bytes + warp * params.buffers * BUFFER_BYTES;
        if params.stores_boxes && warp == 0 && warp::elect() {
            params.output_map.within(params).prefetch_descriptor();
        }
        Self { params, buffers: Shared::<u8>::base().bytes_on(offset), pitch: BUFFER_BYTES, filled: 0 }
    }

    /// For a block with one tile: has the warp's buffers be its own rows of A in the first stages, which nothing reads
    /// or loads once its main loop has ended.
    pub fn move_into_stages(&mut self) {
        self.buffers = Shared::<u8>::base().bytes_on(BARRIER_BYTES + warp::index() * BUFFER_BYTES);
        self.pitch = self.params.stage_bytes;
    }

    /// Has `visit` use the same buffers under other `params`.
    pub fn under(&mut self, params: &Params, visit: impl FnOnce(&mut Output<F>)) {
        let mut output = Output { params, buffers: self.buffers, pitch: self.pitch, filled: self.filled };
        visit(&mut output);
        self.filled = output.filled;
    }

    /// Before the main loop, prefetches the addend and starts loading the scales and biases of the warp tile at
    /// `origin`.
    pub fn prepare<const TILES: usize>(&self, origin: TileOrigin) -> Loaded {
        let (epilogue, mut runs) = (&self.params.epilogue, [ScaleAndBias::default(); MAX_RUNS]);
        match [self.stages_residual(), epilogue.has_i8_residual::<F>()] {
            _ if F::IS_CONVOLUTION && F::IS_SCALED && !epilogue.has_addends => {}
            [true, true] => self.start_residual::<i8>(origin),
            [true, false] => self.start_residual::<F::Output>(origin),
            [false, true] => epilogue.prefetch_addends::<i8>(origin, self.params.tile_columns()),
            [false, false] => epilogue.prefetch_addends::<F::Output>(origin, self.params.tile_columns()),
        }
        if Self::LOADS_LATE {
            runs = [self.load_run(origin, 0); MAX_RUNS];
        } else if F::IS_SCALED || epilogue.bias.is_some() {
            (0..TILES / RUN_TILES).for_each(|run| runs[run] = self.load_run(origin, run));
        }
        (epilogue.row_scales::<F>(origin.row), runs)
    }

    fn load_run(&self, origin: TileOrigin, run: usize) -> ScaleAndBias {
        let (epilogue, part) = (&self.params.epilogue, run / 2);
        let column = (part >> u32::from(epilogue.gated)) * PART_COLUMNS as usize + run % 2 * 8 * RUN_TILES;
        epilogue.scale_and_bias::<F>(origin.column + column, epilogue.gated && part % 2 == 1)
    }

    pub fn finish<const N: usize>(&mut self, acc: &mut WarpTile<N>, loaded: Loaded, origin: TileOrigin) {
        let (params, epilogue, (rows, mut runs)) = (self.params, &self.params.epilogue, loaded);
        if self.requantizes() {
            return self.requantize(acc, runs, origin);
        }
        // An 8-bit product is scaled in place. Any other gets its biases as each part leaves the accumulator.
        if F::IS_SCALED && epilogue.is_affine {
            if Self::LOADS_LATE
                && (F::APPLIES_SCALES && epilogue.scales[1].stride > 0 || epilogue.bias.is_some())
            {
                (1..N / RUN_TILES).for_each(|run| runs[run] = self.load_run(origin, run));
            }
            let (pieces, _) = acc.as_chunks_mut::<RUN_TILES>();
            for run in 0..N / RUN_TILES {
                if ((8 * RUN_TILES * run) as u32) < params.width {
                    pieces[run] = epilogue.affine::<F, _>(pieces[run], rows, runs[run]);
                }
            }
        }
        let (parts, _) = acc.as_chunks_mut::<PART_TILES>();
        let biases: [[u32; 2]; MAX_RUNS / 2] =
            array::from_fn(|part| [0, 1].map(|half| runs[2 * part + half].bias));
        let room = if origin.row < epilogue.rows { params.tile_columns() } else { 0 };
        let columns = remaining(origin.column, epilogue.columns, room);
        let has_operands = epilogue.gated || epilogue.has_addends;
        let is_bare = size_of::<F::Output>() == 2 && params.stores_boxes && !has_operands;
        if is_bare && F::FUNCTION.is_none() && epilogue.activation == Activation::IDENTITY {
            // The tensor cores idle during the epilogue, so the usual case is unrolled and works in place.
            for part in 0..N / PART_TILES {
                let done = part as u32 * PART_COLUMNS;
                if done < columns {
                    if !F::IS_SCALED && epilogue.is_affine {
                        parts[part] = add_biases(epilogue.alpha, parts[part], Self::spread(biases[part]));
                    }
                    self.store_vectors(&parts[part], origin.moved(0, done), columns - done);
                }
            }
            return;
        }
        if is_bare && !F::IS_SCALED && columns.is_multiple_of(PART_COLUMNS) {
            // A scheduler has only two consumer warps to hide latency with, so every instruction and branch that a loop
            // for whole parts and one activation saves counts.
            let mut each_part = |activation| {
                for index in 0..thread::opaque(columns / PART_COLUMNS) {
                    thread::keep_rolled();
                    let pick = |bit: u32, [a, b]: [u32; 2]| select_unpredictable(index & bit == 0, a, b);
                    let own =
                        |i: usize| pick(2, [0, 2].map(|p: usize| pick(1, [biases[p][i], biases[p + 1][i]])));
                    let (own, origin) =
                        (Self::spread([0, 1].map(own)), origin.moved(0, index * PART_COLUMNS));
                    let part = choose(index, |p| add_biases(epilogue.alpha, parts[p % parts.len()], own));
                    let part = epilogue.activate::<F, _>(activation, part, origin);
                    self.store_vectors(&part, origin, PART_COLUMNS);
                }
            };
            match epilogue.activation {
                _ if F::FUNCTION.is_some() => return each_part(Activation::IDENTITY),
                Activation::RELU => return each_part(Activation::RELU),
                Activation::GELU => return each_part(Activation::GELU),
                Activation::GELU_TANH => return each_part(Activation::GELU_TANH),
                Activation::SILU => return each_part(Activation::SILU),
                _ => {}
            }
        }

        // The other cases share a rolled loop. Unrolled, they would overflow the instruction cache, which costs more.
        // Without `opaque`, the compiler would index these arrays at run time, and so move them to the stack.
        let scaled = |index: u32| {
            if F::IS_SCALED {
                return choose(index, |part| parts[part % parts.len()].map(|acc| acc.map(thread::opaque)));
            }
            let own = || Self::spread(choose(index, |part| biases[part].map(thread::opaque)));
            let own = if epilogue.bias.is_some() { own() } else { [[0.0; 2]; PART_TILES] };
            choose(index, |part| add_biases(epilogue.alpha, parts[part % parts.len()], own))
        };
        let first_buffer = self.filled;
        if self.stages_residual() {
            copy::wait::<0>();
            warp::sync();
        }
        for index in 0..thread::opaque(columns.div_ceil(PART_COLUMNS)) {
            thread::keep_rolled();
            let (done, first) = (index * PART_COLUMNS, index << u32::from(epilogue.gated));
            let (origin, width) = (origin.moved(0, done), PART_COLUMNS.min(columns - done));
            let part = if F::IS_CONVOLUTION {
                let residual = || match self.stages_residual() {
                    true => self.staged_residual(first_buffer + index),
                    false => epilogue.residual::<F, _>(origin, width),
                };
                epilogue.activate_with_residual::<F, _>(scaled(index), residual)
            } else {
                epilogue.after_affine::<F, _>(|second| scaled(first | u32::from(second)), origin, width)
            };
            if epilogue.quantizes::<F>() && epilogue.output.vectorized {
                self.store_bytes(&part, origin, width);
            } else if epilogue.quantizes::<F>() {
                epilogue.store_quantized(&part, origin, width);
            } else if size_of::<F::Output>() == 4 || epilogue.output.is_f32 {
                fragment::store(&part, epilogue.window::<f32>(&epilogue.output, origin, width));
            } else if params.stores_boxes {
                self.store_vectors(&part, origin, width);
            } else {
                self.store_elements(&part, epilogue.window(&epilogue.output, origin, width));
            }
        }
    }

    /// The biases of this lane's columns in a part.
    fn spread(biases: [u32; 2]) -> [[f32; 2]; PART_TILES] {
        let runs = biases.map(spread::<F::Output, RUN_TILES>);
        array::from_fn(|tile| runs[tile / RUN_TILES][tile % RUN_TILES])
    }

    /// The buffer that is filled after `number` others.
    fn buffer(&self, number: u32) -> Shared<Buffer<F::Output>> {
        self.buffers.bytes_on((number & (self.params.buffers - 1)) * self.pitch)
    }

    /// Waits for the oldest buffer. The wait counts bulk groups, so if the output uses TMA, the caller must commit one
    /// for each part, even an empty one.
    fn next_buffer(&mut self) -> Shared<Buffer<F::Output>> {
        match self.params.buffers {
            4 => tma::wait_stores::<3>(),
            2 => tma::wait_stores::<1>(),
            _ => tma::wait_stores::<0>(),
        }
        warp::sync();
        let buffer = self.buffer(self.filled);
        self.filled += 1;
        buffer
    }

    /// Rounds a part into the next buffer.
    fn stage(&mut self, part: &Part) -> Shared<Buffer<F::Output>> {
        let buffer = self.next_buffer();
        fragment::stage(part, buffer, 0);
        buffer
    }

    /// Stores up to `columns` of a part, in an output that TMA can address.
    fn store_vectors(&mut self, part: &Part, origin: TileOrigin, columns: u32) {
        let buffer = self.stage(part);
        self.store_buffer(buffer, origin, columns);
    }

    /// The same for a part that is staged already.
    fn store_buffer(&self, buffer: Shared<Buffer<F::Output>>, origin: TileOrigin, columns: u32) {
        let params = self.params;
        // TMA stops at the end of the tensor, but not at that of a group.
        if columns >= PART_COLUMNS && (!F::IS_GROUPED || origin.row + 16 <= params.epilogue.rows) {
            tma::fence_proxy_async();
            warp::sync();
            if warp::lane() == 0 {
                let place = [origin.column, origin.row, origin.batch[1], origin.batch[0]];
                params.output_map.within(params).store(buffer, place.map(|index| index as u32));
            }
        } else {
            warp::sync();
            let lane = fragment::opaque_lane();
            let window = params.epilogue.window::<F::Output>(&params.epilogue.output, origin, columns);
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

    fn store_elements(&mut self, part: &Part, window: Window<F::Output>) {
        let (buffer, lane) = (self.stage(part), fragment::opaque_lane());
        warp::sync();
        // Places past the edges are clamped to them. Storing an element twice is quicker than a branch for each.
        let columns = [lane, 32 + lane].map(|column| column.min(window.columns - 1));
        for pass in 0..thread::opaque(window.rows.div_ceil(4)) {
            thread::keep_rolled();
            let place = |i: usize| ((4 * pass + i as u32 / 2).min(window.rows - 1), columns[i % 2]);
            let load =
                |(row, column): (u32, u32)| buffer.vector(row, column / 8).bytes_on(column % 8 * 2).load();
            let elements: [F::Output; 8] = array::from_fn(|i| load(place(i)));
            for (i, (row, column)) in (0..8).map(|i| (i, place(i))) {
                window.origin.at(row as usize * window.row_stride).at(column as usize).store(elements[i]);
            }
        }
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
