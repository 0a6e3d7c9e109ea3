//! Products by `mma`. A panel is a swizzled tile whose rows run along the depth, unless it came in packets
//! across the depth: then `ldmatrix` transposes it.

use core::array;
use core::marker::PhantomData;

use ferrokern_simt::math::round_to_tf32;
use ferrokern_simt::{Float, Shared, copy, mma, thread};

use super::{Cursor, Engine, PANEL_ROWS, STEP_BYTES, Share, Side, Source, THREADS, WarpSums};
use crate::gemm::{Access, Factor};
use crate::parts::tile::{SharedTile, Tile};
use crate::parts::{fragment, packets};

type Panel<T> = Shared<Tile<T, { PANEL_ROWS as usize }>>;

/// Packets in a panel's row.
const PACKETS: u32 = STEP_BYTES as u32 / 16;
/// Rows that the block fills at once.
const PASS_ROWS: u32 = THREADS / PACKETS;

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
        if side.factor.access == Access::Gathered {
            return gather(side, panel.cast(), source);
        }
        let (Lines { line, packet, stride }, [lines, length]) = (Lines::new::<T>(side), extent(side, source));
        let bytes = (length * size_of::<T>() as u32).saturating_sub(16 * packet).min(16);
        let (target, first) =
            (Panel::<T>::packet(panel.cast(), line, packet), Self::cursor(side, source).first);
        for later in (0..side.rows / PASS_ROWS).map(|pass| pass * PASS_ROWS) {
            let place = first.at(later as usize * stride).cast();
            copy::start(target.at(later * PACKETS), place, if line + later < lines { bytes } else { 0 });
        }
    }

    fn has_cursors(factor: &Factor) -> bool {
        factor.access == Access::AlongDepth
            || factor.access == Access::AcrossDepth && factor.rows.is_multiple_of(8)
    }

    fn cursor(side: Side, source: Source<T>) -> Cursor<T> {
        let (Lines { line, packet, stride }, [lines, length]) = (Lines::new::<T>(side), extent(side, source));
        let column = packet * T::PER_PACKET as u32;
        let passes = if column < length { lines.saturating_sub(line).div_ceil(PASS_ROWS) } else { 0 };
        Cursor {
            first: source.corner.at(line as usize * stride + column as usize),
            passes: (1 << passes) - 1,
        }
    }

    fn follow(side: Side, panel: Shared<u8>, Cursor { mut first, passes }: Cursor<T>) {
        let Lines { line, packet, stride } = Lines::new::<T>(side);
        let target = Panel::<T>::packet(panel.cast(), line, packet);
        for pass in 0..side.rows / PASS_ROWS {
            copy::start_if(target.at(pass * PASS_ROWS * PACKETS), first.cast(), passes & 1 << pass != 0);
            first = first.at(PASS_ROWS as usize * stride);
        }
    }

    fn multiply<const STRIPS: usize, const PIECE: usize>(
        sums: &mut WarpSums<STRIPS, PIECE>,
        a: Share,
        b: [Share; 2],
        accesses: [Access; 2],
    ) {
        let across = accesses.map(is_across::<T>);
        match [across[0] && STRIPS > 1, across[1]] {
            [false, false] => multiply::<T, STRIPS, PIECE>(sums, a, b, [false, false]),
            [false, true] => multiply::<T, STRIPS, PIECE>(sums, a, b, [false, true]),
            [true, false] => multiply::<T, STRIPS, PIECE>(sums, a, b, [true, false]),
            [true, true] => multiply::<T, STRIPS, PIECE>(sums, a, b, [true, true]),
        }
    }
}

/// This thread's first packet in a panel of 128-byte lines, which lie `stride` elements apart in the operand.
struct Lines {
    line: u32,
    packet: u32,
    stride: usize,
}

impl Lines {
    fn new<T>(Side { factor, .. }: Side) -> Self {
        let stride = if is_across::<T>(factor.access) { factor.depth_stride } else { factor.row_stride };
        let thread = thread::opaque(thread::index()) % THREADS;
        Self { line: thread / PACKETS, packet: thread % PACKETS, stride }
    }
}

fn is_across<T>(access: Access) -> bool {
    size_of::<T>() == 2 && access == Access::AcrossDepth
}

/// The lines of a panel that exist, and their length.
fn extent<T>(side: Side, source: Source<T>) -> [u32; 2] {
    if is_across::<T>(side.factor.access) { [source.depth, source.rows] } else { [source.rows, source.depth] }
}

/// Neighbouring lanes go along whichever axis is contiguous.
fn gather<T: Float>(Side { factor, rows, .. }: Side, panel: Panel<T>, source: Source<T>) {
    let (passes, row_stride, depth_stride) = (rows / PASS_ROWS, factor.row_stride, factor.depth_stride);
    // More loads in flight than two packets' would not fit the registers.
    let burst = passes.min(2);
    for first in 0..thread::opaque(passes / burst) {
        thread::keep_rolled();
        let assignment = |i: u32| {
            let item = (first * burst + i) * THREADS + thread::opaque(thread::index());
            let (row, packet) =
                if depth_stride == 1 { (item / PACKETS, item % PACKETS) } else { (item % rows, item / rows) };
            let depth = packet * T::PER_PACKET as u32;
            let count = if row < source.rows && i < burst { source.depth.saturating_sub(depth) } else { 0 };
            (
                panel.packet(row, packet),
                source.corner.at(row as usize * row_stride + depth as usize * depth_stride),
                count,
            )
        };
        let loaded = [0, 1]
            .map(assignment)
            .map(|(target, place, count)| (target, packets::gather(place, depth_stride, count)));
        for i in 0..burst as usize {
            loaded[i].0.store(loaded[i].1);
        }
    }
}

fn multiply<T: Float, const STRIPS: usize, const PIECE: usize>(
    sums: &mut WarpSums<STRIPS, PIECE>,
    a: Share,
    b: [Share; 2],
    across: [bool; 2],
) {
    let round = |word: u32| if size_of::<T>() == 4 { round_to_tf32(f32::from_bits(word)) } else { word };
    // The offsets of later strips are then constants.
    let rows_on = |share: Share, later: u32, across: bool| -> (Panel<T>, u32) {
        if across {
            (share.panel.cast(), share.row + later)
        } else {
            (share.panel.bytes_on((share.row + later) * STEP_BYTES as u32), 0)
        }
    };
    for step in 0..STEP_BYTES as u32 / 32 {
        let left: [_; STRIPS] = array::from_fn(|strip| {
            let load = if across[0] { fragment::load_left_transposed } else { fragment::load_left };
            let (panel, row) = rows_on(a, 16 * strip as u32, across[0]);
            load(panel, row, step).map(round)
        });
        for (side, pair) in (0..PIECE).map(|index| (index / (PIECE / 2), index % (PIECE / 2))) {
            let load = if across[1] { fragment::load_right_transposed } else { fragment::load_right };
            let (panel, row) = rows_on(b[side], 16 * pair as u32, across[1]);
            let right = load(panel, row, step);
            for i in 0..2 {
                for strip in 0..STRIPS {
                    mma::multiply::<T>(
                        &mut sums[strip][side][2 * pair + i],
                        left[strip],
                        right[i].map(round),
                    );
                }
            }
        }
    }
}
