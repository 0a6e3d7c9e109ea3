//! The consumers of a product of 8-bit operands. The warps' roles and the barriers are those of the [float
//! kernel](super).
//!
//! `i8`, and FP8 with fast accumulation, use its main loop too. Otherwise an FP8 consumer waits for the `wgmma`s of
//! each 128 elements of K, and adds their result to an `f32` accumulator. It releases a stage after the last such
//! wait. The scales and the bias are applied before the epilogue, or for split-K by the reduction.

use ferrokern_simt::tma::ROW_BYTES;
use ferrokern_simt::wgmma::{self, Accumulator, Descriptor};
use ferrokern_simt::{Float, e4m3, thread, warp};

use super::main_loop::Consumer;
use super::params::{CONSUMER_ROWS, Params, Work};
use super::store::{Output, PART_COLUMNS};
use crate::gemm::scaling::{Format, Scaling};
use crate::parts::pipeline::Pipeline;

/// Fragments whose scales and biases fit one register each across a warp: 32 columns.
const RUN_TILES: usize = 4;
const MAX_RUNS: usize = 8;

/// With `PROMOTES` the kernel takes [`Format::E4m3`], and without it the other formats. With both main loops in one
/// kernel, ptxas serialises the `wgmma`s.
pub fn consume<T: Float, const TILES: usize, const PROMOTES: bool>(
    params: &Params,
    scaling: &Scaling,
    pipeline: Pipeline<u8>,
    warp: u32,
    tile_rows: u32,
) {
    let epilogue = &params.epilogue;
    let mut consumer =
        Consumer { params, pipeline, index: warp / 4, accumulator: Accumulator::<TILES>::ZERO };
    let mut output = Output::<T>::new(params, warp);
    // 8-bit products have no batch, and there is no register to spare for its inner axis.
    for work in params.own_work(tile_rows, false) {
        let origin = work.origin.moved(16 * warp::index(), 0);
        thread::await_inputs();
        epilogue.prefetch_addends::<T>(origin, params.tile_columns());
        let scale_and_bias = |run: usize| {
            let (part, gated) = (run / 2, epilogue.gated);
            let column = (part >> u32::from(gated)) * PART_COLUMNS as usize + run % 2 * 8 * RUN_TILES;
            scaling.scale_and_bias::<T>(epilogue, origin.column + column, gated && part % 2 == 1)
        };
        let (rows, first_columns) = (scaling.row_scales(epilogue, origin.row), scale_and_bias(0));
        if PROMOTES {
            consumer.multiply_promoting(work);
        } else if scaling.format == Format::I8 {
            consumer.multiply::<i8>(work);
        } else {
            consumer.multiply::<e4m3>(work);
        }

        let acc = consumer.accumulator.fragments();
        let (runs, _) = acc.as_chunks_mut::<RUN_TILES>();
        let starts = (0..TILES / RUN_TILES).map(|run| (run, (8 * RUN_TILES * run) as u32));
        if scaling.is_deferred {
            for (run, start) in starts {
                let width = params.width.saturating_sub(start).min(8 * RUN_TILES as u32);
                epilogue.store::<f32>(&runs[run], origin.moved(0, start), width);
            }
        } else {
            // These are loaded only now, since FP8's two accumulators leave no registers for them in the main loop.
            let mut columns = [first_columns; MAX_RUNS];
            if scaling.varies_by_column() {
                for run in 1..TILES / RUN_TILES {
                    columns[run] = scale_and_bias(run);
                }
            }
            for (run, start) in starts {
                if start < params.width {
                    scaling.apply::<T, _>(&mut runs[run], rows, columns[run]);
                }
            }
            output.finish_scaled(acc, origin);
        }
    }
    output.drain();
}

impl<const TILES: usize> Consumer<'_, TILES> {
    /// [`multiply`](Self::multiply) for FP8, whose `wgmma` accumulates in only 14 bits. Each atom goes into a second
    /// accumulator, which is then added to the `f32` one. Two whole accumulators of a wide tile would not fit the
    /// registers, so such a tile goes in two pieces.
    fn multiply_promoting(&mut self, work: Work) {
        if work.origin.row + (self.index * CONSUMER_ROWS) as usize >= self.params.epilogue.rows {
            // This consumer has no rows, so `multiply` only releases the stages.
            return self.multiply::<e4m3>(work);
        }
        macro_rules! widths {
            ($($tiles:literal: $first:literal $last:literal),+) => {$(
                if const { $tiles <= TILES } && self.params.width == 8 * $tiles {
                    return self.promoting_loop::<$tiles, $first, $last>(work);
                }
            )+};
        }
        // Each entry is the width in fragments, then that of the first piece and of the last. With more widths, ptxas
        // serialises the `wgmma`s.
        if const { TILES > 16 } {
            widths!(8: 8 8, 16: 16 16, 24: 12 12, 32: 16 16);
        } else {
            widths!(4: 4 4, 8: 8 8, 12: 12 12, 16: 16 16);
        }
    }

    /// While one consumer promotes, the other's `wgmma`s run. On an H200, making them take strict turns gains
    /// nothing, and holding A in registers loses 6%.
    fn promoting_loop<const WIDTH: usize, const FIRST: usize, const LAST: usize>(&mut self, work: Work) {
        let Self { params, pipeline, index, accumulator } = self;
        let atom_bytes =
            [params.a.atom_bytes(work.origin.row as u32), params.b.atom_bytes(work.origin.column as u32)];
        let (totals, mut piece) = (accumulator.fragments(), Accumulator::<FIRST>::ZERO);
        for tile in 0..WIDTH {
            totals[tile] = [0.0; 4];
        }
        let mut promote = |piece: &mut Accumulator<FIRST>, first: usize, tiles: usize| {
            let acc = piece.fragments();
            for (tile, i) in (0..4 * tiles).map(|index| (index / 4, index % 4)) {
                totals[first + tile][i] += acc[tile][i];
            }
        };
        let mut steps = work.steps;
        loop {
            let (slot, mut atoms) = (pipeline.wait(), params.atoms);
            let mut a =
                Descriptor::new(slot.data.at(params.a.offset + *index * CONSUMER_ROWS * ROW_BYTES), 0);
            let mut b = Descriptor::new(slot.data.at(params.b.offset), 0);
            loop {
                thread::keep_rolled();
                atoms = thread::opaque(atoms - 1);
                if LAST < WIDTH {
                    sum_atom::<FIRST, FIRST>(&mut piece, a, b);
                    promote(&mut piece, 0, FIRST);
                }
                sum_atom::<FIRST, LAST>(&mut piece, a, b.bytes_on(8 * (WIDTH - LAST) as u32 * ROW_BYTES));
                slot.release_to_cluster(if atoms == 0 { params.cluster() } else { 0 });
                promote(&mut piece, WIDTH - LAST, LAST);
                (a, b) = (a.bytes_on(atom_bytes[0]), b.bytes_on(atom_bytes[1]));
                if atoms == 0 {
                    break;
                }
            }
            steps -= 1;
            if steps == 0 {
                break;
            }
        }
    }
}

/// Sets the first `WIDTH` fragments to the product over one atom, and waits for it.
fn sum_atom<const TILES: usize, const WIDTH: usize>(
    acc: &mut Accumulator<TILES>,
    a: Descriptor,
    b: Descriptor,
) {
    acc.pin();
    wgmma::fence();
    for k in 0..4 {
        acc.multiply_first::<e4m3, WIDTH, false, false>(a.bytes_on(32 * k), b.bytes_on(32 * k), k > 0);
    }
    wgmma::commit();
    wgmma::wait::<0>();
}
