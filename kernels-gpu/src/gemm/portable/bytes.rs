//! Products of 8-bit operands by `mma`. Panels are those of [`TensorCores`], and always K-major.

use core::array;
use core::marker::PhantomData;

use ferrokern_simt::{Quantized, ScalarKind, Shared, e4m3, f16, mma, thread};

use super::engine::{Cursor, Engine, PANEL_ROWS, STEP_BYTES, Side, Source, THREADS, WarpAcc, WarpPanel};
use super::tensor_cores::TensorCores;
use crate::gemm::problem::{Access, Operand};
use crate::parts::fragment;
use crate::parts::tile::{SharedTile, Tile};

type Panel<T> = Shared<Tile<T, { PANEL_ROWS as usize }>>;

/// FP8 is multiplied as `f16`, so the caller must scale its accumulator by the square of [`e4m3::HALF_FACTOR`].
pub struct Bytes<T>(PhantomData<T>);

impl<T: Quantized> Engine for Bytes<T> {
    type Element = T;

    fn panel_bytes(rows: u32) -> u32 {
        TensorCores::<T>::panel_bytes(rows)
    }

    fn fill(side: Side, panel: Shared<u8>, source: Source<T>) {
        if side.operand.access == Access::KMajor {
            TensorCores::fill(side, panel, source)
        } else {
            gather(side, panel.cast(), source)
        }
    }

    fn has_cursors(operand: &Operand) -> bool {
        operand.access == Access::KMajor
    }

    fn cursor(side: Side, source: Source<T>) -> Cursor<T> {
        TensorCores::cursor(side, source)
    }

    fn fill_from_cursor(side: Side, panel: Shared<u8>, cursor: Cursor<T>) {
        TensorCores::fill_from_cursor(side, panel, cursor);
    }

    fn multiply<const WARP_TILES: usize, const PIECE: usize>(
        acc: &mut WarpAcc<WARP_TILES, PIECE>,
        a: WarpPanel,
        b: [WarpPanel; 2],
        _: [Access; 2],
    ) {
        let rows_on = |own: WarpPanel, later: usize| -> Panel<T> {
            own.panel.bytes_on((own.row + later as u32) * STEP_BYTES as u32)
        };
        let mut multiply_step = |step: u32| {
            let left: [_; WARP_TILES] =
                array::from_fn(|warp_tile| fragment::load_left(rows_on(a, 16 * warp_tile), 0, step));
            for (side, pair) in (0..PIECE).map(|index| (index / (PIECE / 2), index % (PIECE / 2))) {
                let right = fragment::load_right(rows_on(b[side], 16 * pair), 0, step);
                for (i, warp_tile) in
                    (0..2 * WARP_TILES).map(|index| (index / WARP_TILES, index % WARP_TILES))
                {
                    product::<T>(&mut acc[warp_tile][side][2 * pair + i], left[warp_tile], right[i]);
                }
            }
        };
        let steps = STEP_BYTES as u32 / 32;
        if T::KIND == ScalarKind::I8 {
            (0..steps).for_each(multiply_step);
        } else {
            // The loop stays rolled, since the widened operands leave no registers to load the next step's.
            for step in 0..thread::opaque(steps) {
                thread::keep_rolled();
                multiply_step(step);
            }
        }
    }
}

fn product<T: Quantized>(acc: &mut mma::AccFragment, a: [u32; 4], b: [u32; 2]) {
    if T::KIND == ScalarKind::I8 {
        return mma::multiply::<T>(acc, a, b);
    }
    // One `mma` takes the elements at even K, and one those at odd K.
    for first in 0..2 {
        let widen = |word| e4m3::as_halves(word, first);
        mma::multiply::<f16>(acc, a.map(widen), b.map(widen));
    }
}

/// A warp takes a row at a time, and each lane a word of it.
fn gather<T: Quantized>(Side { operand, rows, .. }: Side, panel: Panel<T>, source: Source<T>) {
    const BURST: usize = 2;
    const PASS_ROWS: u32 = THREADS / (STEP_BYTES as u32 / 4);
    for first in 0..thread::opaque(rows / PASS_ROWS / BURST as u32) {
        thread::keep_rolled();
        let thread = thread::opaque(thread::index());
        let (row, k) =
            (|i: usize| (first * BURST as u32 + i as u32) * PASS_ROWS + thread / 32, thread % 32 * 4);
        let bytes: [[u8; 4]; BURST] = array::from_fn(|i| {
            let start = source.origin.at(row(i) as usize * operand.row_stride + k as usize).cast::<u8>();
            array::from_fn(|j| {
                if row(i) < source.rows && k + (j as u32) < source.k { start.at(j).load() } else { 0 }
            })
        });
        for i in 0..BURST {
            panel.vector(row(i), k / 16).bytes_on(k % 16).store(u32::from_le_bytes(bytes[i]));
        }
    }
}
