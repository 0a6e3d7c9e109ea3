//! Products by `mma`. A panel is a swizzled K-major tile, or for an MN-major operand one that `ldmatrix` transposes.

use core::array;
use core::marker::PhantomData;

use ferrokern_simt::math::round_to_tf32;
use ferrokern_simt::{Float, ScalarKind, Shared, copy, e4m3, f16, mma, thread};

use super::engine::{Cursor, Engine, PANEL_ROWS, STEP_BYTES, Side, Source, THREADS, WarpAcc, WarpPanel};
use crate::gemm::problem::{Access, Operand};
use crate::parts::tile::{SharedTile, Tile};
use crate::parts::{fragment, vectors};

type Panel<T> = Shared<Tile<T, { PANEL_ROWS as usize }>>;

/// Vectors in a panel's row.
pub const VECTORS: u32 = STEP_BYTES as u32 / 16;
/// Rows that the block fills at once.
pub const PASS_ROWS: u32 = THREADS / VECTORS;

/// The engine of 16-bit, TF32 and 8-bit products.
pub struct TensorCores<T>(PhantomData<T>);

impl<T: Float> Engine for TensorCores<T> {
    type Element = T;
    const PADDING_BYTES: u32 = 0;
    /// Three of the tallest tile's just fit the target's shared memory.
    const STAGES: u32 = 3;
    const SHORT_TILE_BLOCKS_PER_SM: u32 = 3;

    fn fill(side: Side, panel: Shared<u8>, source: Source<T>) {
        if side.operand.access == Access::Gathered {
            return gather(side, panel.cast(), source);
        }
        let ((line, vector, stride), [lines, length]) = (own_place(side), extent(side, source));
        let bytes = (length * size_of::<T>() as u32).saturating_sub(16 * vector).min(16);
        let target = Panel::<T>::vector(panel.cast(), line, vector);
        let first = Self::cursor(side, source).first;
        for later in (0..side.rows / PASS_ROWS).map(|pass| pass * PASS_ROWS) {
            let place = first.at(later as usize * stride).cast();
            copy::start(target.at(later * VECTORS), place, if line + later < lines { bytes } else { 0 });
        }
    }

    fn has_cursors(operand: &Operand) -> bool {
        operand.access == Access::KMajor
            || operand.access == Access::MnMajor && operand.rows.is_multiple_of(8)
    }

    fn cursor(side: Side, source: Source<T>) -> Cursor<T> {
        let ((line, vector, stride), [lines, length]) = (own_place(side), extent(side, source));
        let column = vector * T::PER_VECTOR as u32;
        let passes = if column < length { lines.saturating_sub(line).div_ceil(PASS_ROWS) } else { 0 };
        let first = source.origin.at(line as usize * stride + column as usize);
        Cursor { first, passes: (1 << passes) - 1 }
    }

    fn fill_from_cursor(side: Side, panel: Shared<u8>, Cursor { mut first, passes }: Cursor<T>) {
        let (line, vector, stride) = own_place(side);
        let target = Panel::<T>::vector(panel.cast(), line, vector);
        for pass in 0..side.rows / PASS_ROWS {
            copy::start_if(target.at(pass * PASS_ROWS * VECTORS), first.cast(), passes & 1 << pass != 0);
            first = first.at(PASS_ROWS as usize * stride);
        }
    }

    #[inline(always)]
    fn multiply<const M: usize, const N: usize>(acc: &mut WarpAcc<M, N>, panels: [WarpPanel; 3]) {
        match [is_mn_major::<T>(panels[0].access) && M > 1, is_mn_major::<T>(panels[1].access)] {
            [false, false] => multiply::<T, M, N>(acc, panels, [false, false]),
            [false, true] => multiply::<T, M, N>(acc, panels, [false, true]),
            [true, false] => multiply::<T, M, N>(acc, panels, [true, false]),
            [true, true] => multiply::<T, M, N>(acc, panels, [true, true]),
        }
    }
}

/// This thread's first line and vector in a panel, and the elements from one line of 128 bytes to the next.
pub fn own_place(Side { operand, .. }: Side) -> (u32, u32, usize) {
    let thread = thread::opaque(thread::index()) % THREADS;
    (thread / VECTORS, thread % VECTORS, operand.line_stride)
}

fn is_mn_major<T>(access: Access) -> bool {
    size_of::<T>() == 2 && access == Access::MnMajor
}

/// The lines of a panel that exist, and their length.
fn extent<T>(side: Side, source: Source<T>) -> [u32; 2] {
    if is_mn_major::<T>(side.operand.access) { [source.k, source.rows] } else { [source.rows, source.k] }
}

/// Neighbouring lanes go along whichever axis is contiguous.
fn gather<T: Float>(Side { operand, rows, .. }: Side, panel: Panel<T>, source: Source<T>) {
    // Loading more than 16 elements at a time would not fit the registers.
    let burst = if size_of::<T>() == 1 { 1 } else { 2.min(rows / PASS_ROWS) };
    // Rows of bytes are always contiguous.
    let k_stride = if size_of::<T>() == 1 { 1 } else { operand.k_stride };
    for first in 0..thread::opaque(rows / PASS_ROWS / burst) {
        thread::keep_rolled();
        let loaded = [0, 1].map(|i| {
            let item = (first * burst + i) * THREADS + thread::opaque(thread::index());
            let (row, vector) =
                if k_stride == 1 { (item / VECTORS, item % VECTORS) } else { (item % rows, item / rows) };
            let k = vector * T::PER_VECTOR as u32;
            let count = if row < source.rows && i < burst { source.k.saturating_sub(k) } else { 0 };
            let place = source.origin.at(row as usize * operand.row_stride + k as usize * k_stride);
            (panel.vector(row, vector), vectors::gather(place, k_stride, count))
        });
        (0..burst as usize).for_each(|i| loaded[i].0.store(loaded[i].1));
    }
}

#[inline(always)]
fn multiply<T: Float, const M: usize, const N: usize>(
    acc: &mut WarpAcc<M, N>,
    [a, b @ ..]: [WarpPanel; 3],
    mn_major: [bool; 2],
) {
    let round = |word: u32| if size_of::<T>() == 4 { round_to_tf32(f32::from_bits(word)) } else { word };
    // A K-major row offset goes into the base, outside the swizzle, so that later warp tiles lie at constant offsets.
    let rows_on = |own: WarpPanel, later: u32, mn_major: bool| -> (Panel<T>, u32) {
        let (in_base, in_tile) = if mn_major { (0, own.row + later) } else { (own.row + later, 0) };
        (own.panel.bytes_on(in_base * STEP_BYTES as u32), in_tile)
    };
    // FP8's loop stays rolled, since its widened operands leave no registers to load the next step's.
    let (steps, is_fp8) = (STEP_BYTES as u32 / 32, T::KIND == ScalarKind::E4m3);
    for step in 0..if is_fp8 { thread::opaque(steps) } else { steps } {
        if is_fp8 {
            thread::keep_rolled();
        }
        let left: [_; M] = array::from_fn(|warp_tile| {
            let load = if mn_major[0] { fragment::load_left_transposed } else { fragment::load_left };
            let (panel, row) = rows_on(a, 16 * warp_tile as u32, mn_major[0]);
            load(panel, row, step).map(round)
        });
        for (side, pair) in (0..N).map(|index| (index / (N / 2), index % (N / 2))) {
            let load = if mn_major[1] { fragment::load_right_transposed } else { fragment::load_right };
            let (panel, row) = rows_on(b[side], 16 * pair as u32, mn_major[1]);
            let right = load(panel, row, step);
            for (i, warp_tile) in (0..2 * M).map(|index| (index / M, index % M)) {
                product::<T>(&mut acc[warp_tile][side][2 * pair + i], left[warp_tile], right[i].map(round));
            }
        }
    }
}

fn product<T: Float>(acc: &mut mma::AccFragment, a: [u32; 4], b: [u32; 2]) {
    if T::KIND != ScalarKind::E4m3 {
        return mma::multiply::<T>(acc, a, b);
    }
    // FP8 is multiplied as `f16`. One `mma` takes the elements at even K, and one those at odd K.
    for first in 0..2 {
        let widen = |word| e4m3::as_halves(word, first);
        mma::multiply::<f16>(acc, a.map(widen), b.map(widen));
    }
}
