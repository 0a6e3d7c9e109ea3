//! The kernel for aligned rows of 2- and 4-byte elements. A block reads a tile in vectors along its rows, scatters it
//! to shared memory already transposed, and writes it in vectors along the output's rows.
//!
//! Shared memory is accessed in 32-bit words. So a row of words is one row of 4-byte elements, or two rows of 2-byte
//! elements that are interleaved in registers.

use core::array;

use ferrokern_simt::{Global, Scalar, Shared, Vector, thread};

use super::Params;
use crate::parts::schedule::{block_items, remaining};
use crate::parts::vectors;

pub const THREADS: u32 = 256;
/// Bytes in a row of a tile, on both sides.
const SIDE_BYTES: u32 = 256;
const WORD_ROWS: u32 = SIDE_BYTES / 4;
/// A warp accesses 128 bytes in each of 4 rows at once, and the block in 32 rows. This many accesses cover a row of a
/// tile.
const SECTORS: u32 = SIDE_BYTES / 128;
const LINES: u32 = THREADS / 8;

/// Elements along each side of a tile.
pub const fn side<T>() -> u32 {
    SIDE_BYTES / size_of::<T>() as u32
}

/// The padding is a word for each column, and four more for each 32 columns. With it, the 32 words that a
/// warp touches at once lie in 32 banks, on the way in and on the way out. On an H200 that gains 4% in `bf16` and 7% in
/// `f32` at 8192 × 8192.
const fn word_index(column: u32, word_row: u32) -> u32 {
    column * (WORD_ROWS + 1) + column / 32 * 4 + word_row
}

pub const fn shared_bytes<T>() -> u32 {
    word_index(side::<T>(), 0) * 4
}

/// A tile's place in one of the two matrices.
#[derive(Clone, Copy)]
struct Side<T> {
    origin: Global<T>,
    row_stride: usize,
    rows: u32,
    columns: u32,
}

impl<T: Scalar> Side<T> {
    /// The vector at `row` and `column` of the tile, and how many of its elements exist.
    fn vector(self, row: u32, column: u32) -> (Global<T>, u32) {
        let count = if row < self.rows { self.columns.saturating_sub(column) } else { 0 };
        (self.origin.at(row as usize * self.row_stride + column as usize), count)
    }
}

pub fn run<T: Scalar>(params: &Params) {
    thread::await_inputs();
    let Params { input, output, .. } = params;
    for item in block_items(params.items()) {
        let (batch, down, across) = params.place(item);
        let (batch, row, column) =
            (params.batches.index(batch), down * side::<T>() as usize, across * side::<T>() as usize);
        let (rows, columns) =
            (remaining(row, params.rows, side::<T>()), remaining(column, params.columns, side::<T>()));

        let origin = input.starts.row::<T>(batch).at(row * input.row_stride + column);
        read(Side { origin, row_stride: input.row_stride, rows, columns });
        thread::sync_block();

        let origin = output.starts.row::<T>(batch).at(column * output.row_stride + row);
        write(Side { origin, row_stride: output.row_stride, rows: columns, columns: rows });
        thread::sync_block();
    }
}

/// The line and the vector that this thread takes in its `step`th access.
fn assignment(step: u32) -> (u32, u32) {
    let thread = thread::opaque(thread::index());
    (step / SECTORS * LINES + thread / 8, step % SECTORS * 8 + thread % 8)
}

fn read<T: Scalar>(source: Side<T>) {
    const STEPS: usize = (WORD_ROWS / LINES * SECTORS) as usize;
    let (rows_per_word, per_vector) = (T::PER_VECTOR as u32 / 4, T::PER_VECTOR as u32);
    let fetch = |step: usize| {
        let (word_row, vector) = assignment(step as u32);
        [0, 1].map(|i| {
            let (place, count) = source.vector(word_row * rows_per_word + i, vector * per_vector);
            vectors::load(place, if i < rows_per_word { count } else { 0 }, true).words
        })
    };
    let scatter = |step: usize, [upper, lower]: [[u32; 4]; 2]| {
        let (word_row, vector) = assignment(step as u32);
        let first = Shared::<u32>::base().at(word_index(vector * per_vector, word_row));
        for i in 0..T::PER_VECTOR {
            let word = match (rows_per_word, i % 2) {
                (1, _) => upper[i],
                (_, 0) => upper[i / 2] & 0xffff | lower[i / 2] << 16,
                _ => upper[i / 2] >> 16 | lower[i / 2] & 0xffff_0000,
            };
            first.at(word_index(i as u32, 0)).store(word);
        }
    };
    // Every load is in flight before the first is needed.
    let fetched: [_; STEPS] = array::from_fn(fetch);
    (0..STEPS).for_each(|step| scatter(step, fetched[step]));
}

fn write<T: Scalar>(target: Side<T>) {
    for step in 0..side::<T>() / LINES * SECTORS {
        let (row, vector) = assignment(step);
        let words =
            array::from_fn(|i| Shared::<u32>::base().at(word_index(row, 4 * vector + i as u32)).load());
        let (place, count) = target.vector(row, vector * T::PER_VECTOR as u32);
        vectors::store(place, Vector::from_words(words), count, true);
    }
}
