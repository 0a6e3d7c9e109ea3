//! The kernel for any rows. A block copies a tile to shared memory as it lies, in aligned vectors. Each thread
//! then gathers aligned vectors of the output from the tile's columns.

use ferrokern_simt::thread::{self, keep_branch};
use ferrokern_simt::{Global, Scalar, Shared, Vector, copy};

use super::{Lines, Params};
use crate::parts::divisor::Divisor;
use crate::parts::schedule::{admit_and_await, block_items, remaining};
use crate::parts::vectors;

pub const THREADS: u32 = 256;
/// Neighbouring lanes write this many vectors of one line: 128 bytes.
const RUN: u32 = 8;
/// Padding before and after the tile. A partial vector at the tile's edge gathers its unused elements from there.
const MARGIN: u32 = 128;

/// The shape of a tile, and its place in shared memory.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Tiling {
    /// Rows of the input from one tile to the next.
    pub rows: u32,
    /// Columns of the input in a tile.
    pub columns: u32,
    /// Extra rows that a tile loads above its own, so that it can write whole sectors of misaligned output rows.
    pub halo: u32,
    /// Bytes from row to row. It leaves each row aligned as it is in global memory.
    pitch: u32,
    /// The padding after each group of as many rows as a vector has elements. Lanes gather from neighbouring
    /// groups, and this puts those in different banks.
    skew: u32,
    /// The aligned vectors that a line of the input may touch.
    line_vectors: Divisor<u32>,
    output_lines: Divisor<u32>,
    /// Runs of [`RUN`] vectors in all the output's lines.
    output_runs: u32,
    /// Elements that a gather takes from one column, or one group, before it jumps.
    period: Divisor<u32>,
    /// A block's shared memory.
    pub bytes: u32,
}

impl Tiling {
    /// The halo of a ragged output: a sector. Where two blocks each write half of one, an H200 loses 15%.
    pub const fn halo<T>() -> u32 {
        32 / size_of::<T>() as u32
    }

    /// Tiles of `rows` by `columns` `T`s, from matrices with `row_stride`, that lie in lines as `sides` say.
    pub fn new<T: Scalar>([rows, columns]: [u32; 2], row_stride: usize, sides: [Lines; 2]) -> Self {
        let (size, whole) = (size_of::<T>() as u32, T::PER_VECTOR as u32);
        let (halo, row_bytes) =
            (if sides[1] == Lines::Ragged { Self::halo::<T>() } else { 0 }, columns * size);
        let (pitch, line_bytes) = match sides[0] {
            Lines::Aligned => (row_bytes, row_bytes),
            Lines::Ragged => {
                let drift = (row_stride as u32).wrapping_mul(size).wrapping_sub(row_bytes) % 16;
                (row_bytes + 16 + drift, row_bytes + 15)
            }
            Lines::Merged => (row_bytes, (rows + halo) * row_bytes + 15),
        };
        let is_padded = !sides.contains(&Lines::Merged) && (whole * pitch).is_multiple_of(32);
        let (lines, line_elements, period) = if sides[1] == Lines::Merged {
            (1, rows * columns + whole - 1, rows)
        } else {
            (columns, rows, whole)
        };
        let skew = if is_padded { 16 } else { 0 };
        Self {
            rows,
            columns,
            halo,
            pitch,
            skew,
            line_vectors: Divisor::<u32>::new(line_bytes.div_ceil(16)),
            output_lines: Divisor::<u32>::new(lines),
            output_runs: lines * line_elements.div_ceil(RUN * whole),
            period: Divisor::<u32>::new(period),
            bytes: 2 * MARGIN + (rows + halo) * pitch + (rows + halo).div_ceil(whole) * skew,
        }
    }
}

/// One tile. Its rows are counted from the top of its halo.
#[derive(Clone, Copy)]
struct Tile<'a, T> {
    tiling: &'a Tiling,
    /// The address of row 0 and column 0 in global memory. `origin` is the same in shared memory.
    source: Global<T>,
    origin: Shared<u8>,
    /// The rows and columns that exist.
    first_row: u32,
    end_row: u32,
    columns: u32,
}

pub fn run<T: Scalar>(params: &Params) {
    admit_and_await();
    let Params { input, output, tiling, .. } = params;
    for item in block_items(params.items()) {
        let (batch, down, across) = params.place(item);
        let (batch, row, column) =
            (params.batches.index(batch), down * tiling.rows as usize, across * tiling.columns as usize);
        let top = row.wrapping_sub(tiling.halo as usize);
        let source = input.starts.row::<T>(batch).at(column).at(top.wrapping_mul(input.row_stride));
        let tile = Tile {
            tiling,
            source,
            origin: Shared::<u8>::base().at(MARGIN + source.address() as u32 % 16),
            first_row: if row == 0 { tiling.halo } else { 0 },
            end_row: remaining(row, params.rows + tiling.halo as usize, tiling.rows + tiling.halo),
            columns: remaining(column, params.columns, tiling.columns),
        };
        let rows_before =
            if input.row_stride == params.columns { row.saturating_sub(tiling.halo as usize) } else { 0 };
        tile.read(input.row_stride, input.lines, rows_before * params.columns + column >= T::PER_VECTOR);
        copy::commit();
        copy::wait::<0>();
        thread::sync_block();

        let target = output.starts.row::<T>(batch).at(column * output.row_stride + row);
        match output.lines {
            Lines::Aligned => tile.write(target, output.row_stride, Lines::Aligned),
            Lines::Ragged => tile.write(target, output.row_stride, Lines::Ragged),
            Lines::Merged => tile.write(target, 0, Lines::Merged),
        }
        thread::sync_block();
    }
}

/// This thread's share of `count` items.
fn share(count: u32) -> impl Iterator<Item = u32> {
    let mut next = thread::index();
    core::iter::from_fn(move || {
        next += THREADS;
        (next - THREADS < count).then_some(next - THREADS)
    })
}

impl<T: Scalar> Tile<'_, T> {
    const WHOLE: u32 = T::PER_VECTOR as u32;
    const SIZE: u32 = size_of::<T>() as u32;

    fn row(&self, row: u32) -> Shared<u8> {
        self.origin.at(row * self.tiling.pitch + row / Self::WHOLE * self.tiling.skew)
    }

    /// If `may_overreach`, the vector that a line starts in lies inside the input.
    fn read(&self, row_stride: usize, kind: Lines, may_overreach: bool) {
        let rows = self.end_row - self.first_row;
        let (lines, len) =
            if kind == Lines::Merged { (1, rows * self.columns) } else { (rows, self.columns) };
        let line = |line: u32| {
            let row = self.first_row + line;
            (self.source.at(row as usize * row_stride), self.row(row).cast::<T>())
        };
        for item in share(lines * self.tiling.line_vectors.value()) {
            let (number, vector) = self.tiling.line_vectors.div_rem(item);
            let (source, target) = line(number);
            let misalignment = vectors::misalignment(source);
            let count = (misalignment + len).saturating_sub(vector * Self::WHOLE).min(Self::WHOLE);
            if count > 0 && (may_overreach || vector > 0 || misalignment == 0) {
                let target = target.aligned_down().cast::<Vector<T>>().at(vector);
                copy::start(target, source.aligned_down().cast().at(vector as usize), count * Self::SIZE);
            }
        }
        if kind != Lines::Aligned && !may_overreach {
            for item in share(lines * Self::WHOLE) {
                let ((source, target), element) = (line(item / Self::WHOLE), item % Self::WHOLE);
                if element < vectors::head(source).min(len) {
                    target.at(element).store(source.at(element as usize).load());
                }
            }
        }
    }

    fn write(&self, origin: Global<T>, row_stride: usize, kind: Lines) {
        let tiling = self.tiling;
        for item in share(tiling.output_runs * RUN) {
            let (run, line) = tiling.output_lines.div_rem(item / RUN);
            let (vector, start) = (run * RUN + item % RUN, origin.at(line as usize * row_stride));
            let unit = if kind == Lines::Ragged { Tiling::halo::<T>() } else { Self::WHOLE };
            let misalignment =
                if kind == Lines::Aligned { 0 } else { start.address() as u32 / Self::SIZE % unit };
            // Elements are counted from `unit` elements before the line's start, so that no index is negative.
            let first = vector * Self::WHOLE + unit - misalignment;
            let (begin, end) = match kind {
                Lines::Aligned => (Self::WHOLE, Self::WHOLE + self.end_row),
                Lines::Ragged if vector * Self::WHOLE >= tiling.rows => continue,
                Lines::Ragged => (self.first_row, self.end_row),
                Lines::Merged => (Self::WHOLE, Self::WHOLE + self.columns * tiling.rows),
            };
            if line >= self.columns || first >= end {
                continue;
            }
            let (gathered, target) = (
                self.gather(first, line, kind),
                start.at((vector * Self::WHOLE).wrapping_sub(misalignment) as i32 as usize),
            );
            if kind == Lines::Aligned || first >= begin && first + Self::WHOLE <= end {
                target.cast().store(gathered);
            } else {
                keep_branch();
                vectors::store_part(target, gathered, begin.saturating_sub(first)..end - first);
            }
        }
    }

    /// The vector of an output line whose first element is `first`, as [`write`](Self::write) counts.
    fn gather(&self, first: u32, line: u32, kind: Lines) -> Vector<T> {
        let Tiling { pitch, skew, period, .. } = *self.tiling;
        let in_column = |row: u32| self.row(row).at(line * Self::SIZE);
        let (mut place, mut left, jump) = match kind {
            Lines::Aligned => (in_column(first - Self::WHOLE), Self::WHOLE, 0),
            Lines::Ragged => (in_column(first), Self::WHOLE - first % Self::WHOLE, pitch + skew),
            Lines::Merged => {
                let (column, row) = period.div_rem(first + Self::WHOLE * (period.value() - 1));
                let place = self.row(row).at(column * Self::SIZE).at(16u32.wrapping_neg());
                (place, period.value() - row, Self::SIZE.wrapping_sub((period.value() - 1) * pitch))
            }
        };
        vectors::assemble(|_| {
            let bits = match Self::SIZE {
                1 => place.load().into(),
                2 => place.cast::<u16>().load().into(),
                _ => place.cast::<u32>().load(),
            };
            left -= 1;
            place = place.at(if left == 0 { jump } else { pitch });
            left = if left == 0 { period.value() } else { left };
            bits
        })
    }
}
