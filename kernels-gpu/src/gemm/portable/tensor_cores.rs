//! Products by `mma`. A panel is a swizzled K-major tile, or for an MN-major operand one that `ldmatrix` transposes.

use core::array;
use core::marker::PhantomData;

use ferrokern_simt::math::round_to_tf32;
use ferrokern_simt::{Float, Shared, copy, mma, thread};

use super::engine::{Cursor, Engine, PANEL_ROWS, STEP_BYTES, Side, Source, THREADS, WarpAcc, WarpPanel};
use crate::gemm::problem::{Access, Operand};
use crate::parts::tile::{SharedTile, Tile};
use crate::parts::{fragment, vectors};

type Panel<T> = Shared<Tile<T, { PANEL_ROWS as usize }>>;

/// Vectors in a panel's row.
const VECTORS: u32 = STEP_BYTES as u32 / 16;
/// Rows that the block fills at once.
const PASS_ROWS: u32 = THREADS / VECTORS;

pub struct TensorCores<T>(PhantomData<T>);

impl<T> TensorCores<T> {
    pub const fn stage_bytes(tile_rows: u32) -> u32 {
        (tile_rows + 2 * PANEL_ROWS) * STEP_BYTES as u32
    }
}

impl<T: Float> Engine for TensorCores<T> {
    type Element = T;

    fn panel_bytes(rows: u32) -> u32 {
        rows * STEP_BYTES as u32
    }

    fn fill(side: Side, panel: Shared<u8>, source: Source<T>) {
        if side.operand.access == Access::Gathered {
            return gather(side, panel.cast(), source);
        }
        let (Lines { line, vector, stride }, [lines, length]) = (Lines::new::<T>(side), extent(side, source));
        let bytes = (length * size_of::<T>() as u32).saturating_sub(16 * vector).min(16);
        let (target, first) =
            (Panel::<T>::vector(panel.cast(), line, vector), Self::cursor(side, source).first);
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
        let (Lines { line, vector, stride }, [lines, length]) = (Lines::new::<T>(side), extent(side, source));
        let column = vector * T::PER_VECTOR as u32;
        let passes = if column < length { lines.saturating_sub(line).div_ceil(PASS_ROWS) } else { 0 };
        Cursor {
            first: source.origin.at(line as usize * stride + column as usize),
            passes: (1 << passes) - 1,
        }
    }

    fn fill_from_cursor(side: Side, panel: Shared<u8>, Cursor { mut first, passes }: Cursor<T>) {
        let Lines { line, vector, stride } = Lines::new::<T>(side);
        let target = Panel::<T>::vector(panel.cast(), line, vector);
        for pass in 0..side.rows / PASS_ROWS {
            copy::start_if(target.at(pass * PASS_ROWS * VECTORS), first.cast(), passes & 1 << pass != 0);
            first = first.at(PASS_ROWS as usize * stride);
        }
    }

    fn multiply<const WARP_TILES: usize, const PIECE: usize>(
        acc: &mut WarpAcc<WARP_TILES, PIECE>,
        a: WarpPanel,
        b: [WarpPanel; 2],
        accesses: [Access; 2],
    ) {
        let mn_major = accesses.map(is_mn_major::<T>);
        match [mn_major[0] && WARP_TILES > 1, mn_major[1]] {
            [false, false] => multiply::<T, WARP_TILES, PIECE>(acc, a, b, [false, false]),
            [false, true] => multiply::<T, WARP_TILES, PIECE>(acc, a, b, [false, true]),
            [true, false] => multiply::<T, WARP_TILES, PIECE>(acc, a, b, [true, false]),
            [true, true] => multiply::<T, WARP_TILES, PIECE>(acc, a, b, [true, true]),
        }
    }
}

/// This thread's first vector in a panel of 128-byte lines, which lie `stride` elements apart in the operand.
struct Lines {
    line: u32,
    vector: u32,
    stride: usize,
}

impl Lines {
    fn new<T>(Side { operand, .. }: Side) -> Self {
        let stride = if is_mn_major::<T>(operand.access) { operand.k_stride } else { operand.row_stride };
        let thread = thread::opaque(thread::index()) % THREADS;
        Self { line: thread / VECTORS, vector: thread % VECTORS, stride }
    }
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
    let (passes, row_stride, k_stride) = (rows / PASS_ROWS, operand.row_stride, operand.k_stride);
    // Loading more than two vectors at a time would not fit the registers.
    let burst = passes.min(2);
    for first in 0..thread::opaque(passes / burst) {
        thread::keep_rolled();
        let assignment = |i: u32| {
            let item = (first * burst + i) * THREADS + thread::opaque(thread::index());
            let (row, vector) =
                if k_stride == 1 { (item / VECTORS, item % VECTORS) } else { (item % rows, item / rows) };
            let k = vector * T::PER_VECTOR as u32;
            let count = if row < source.rows && i < burst { source.k.saturating_sub(k) } else { 0 };
            (
                panel.vector(row, vector),
                source.origin.at(row as usize * row_stride + k as usize * k_stride),
                count,
            )
        };
        let loaded = [0, 1]
            .map(assignment)
            .map(|(target, place, count)| (target, vectors::gather(place, k_stride, count)));
        for i in 0..burst as usize {
            loaded[i].0.store(loaded[i].1);
        }
    }
}

fn multiply<T: Float, const WARP_TILES: usize, const PIECE: usize>(
    acc: &mut WarpAcc<WARP_TILES, PIECE>,
    a: WarpPanel,
    b: [WarpPanel; 2],
    mn_major: [bool; 2],
) {
    let round = |word: u32| if size_of::<T>() == 4 { round_to_tf32(f32::from_bits(word)) } else { word };
    // A K-major row offset goes into the base, outside the swizzle, so that later warp tiles lie at constant offsets.
    let rows_on = |own: WarpPanel, later: u32, mn_major: bool| -> (Panel<T>, u32) {
        if mn_major {
            (own.panel.cast(), own.row + later)
        } else {
            (own.panel.bytes_on((own.row + later) * STEP_BYTES as u32), 0)
        }
    };
    for step in 0..STEP_BYTES as u32 / 32 {
        let left: [_; WARP_TILES] = array::from_fn(|warp_tile| {
            let load = if mn_major[0] { fragment::load_left_transposed } else { fragment::load_left };
            let (panel, row) = rows_on(a, 16 * warp_tile as u32, mn_major[0]);
            load(panel, row, step).map(round)
        });
        for (side, pair) in (0..PIECE).map(|index| (index / (PIECE / 2), index % (PIECE / 2))) {
            let load = if mn_major[1] { fragment::load_right_transposed } else { fragment::load_right };
            let (panel, row) = rows_on(b[side], 16 * pair as u32, mn_major[1]);
            let right = load(panel, row, step);
            for i in 0..2 {
                for warp_tile in 0..WARP_TILES {
                    mma::multiply::<T>(
                        &mut acc[warp_tile][side][2 * pair + i],
                        left[warp_tile],
                        right[i].map(round),
                    );
                }
            }
        }
    }
}
