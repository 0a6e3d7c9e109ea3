//! A convolution's residual and its output of `i8`, which pass through the warp's buffers. Memory limits most of a
//! network's layers, and fragments would move as little as two bytes a lane.

use core::array;

use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Float, Shared, Vector, copy, thread, tma};

use super::{Buffer, Output, PART_COLUMNS, PART_TILES, Part};
use crate::gemm::epilogue::Fusion;
use crate::gemm::schedule::TileOrigin;
use crate::parts::fragment;
use crate::parts::tile::SharedTile;

/// This lane's vectors in a part of `T`: the row, and the vector in it.
fn own_vectors<T>() -> impl Iterator<Item = (u32, u32)> {
    let (lane, width) = (fragment::opaque_lane(), PART_COLUMNS * size_of::<T>() as u32 / 16);
    (0..16 * width / LANES).map(move |pass| (pass * (LANES / width) + lane / width, lane % width))
}

/// A `vector` of a `row` in a part of `U`. Bytes take the first half of their buffer, with two rows in each of its own.
pub(super) fn part_vector<U, T: Float>(
    buffer: Shared<Buffer<T>>,
    row: u32,
    vector: u32,
) -> Shared<Vector<T>> {
    if size_of::<U>() == 1 {
        buffer.vector(row / 2, row % 2 * 4 + vector)
    } else {
        buffer.vector(row, vector)
    }
}

/// In a part of bytes, a `lane`'s pair in a `tile`'s upper or lower `half`.
fn own_pairs<T: Float>(buffer: Shared<Buffer<T>>, lane: u32) -> impl Fn(usize, usize) -> Shared<u16> {
    let (row, column) = (lane / 4, lane % 4 * 2);
    move |tile, half| {
        part_vector::<i8, T>(buffer, row + 8 * half as u32, tile as u32 / 2)
            .bytes_on(column + tile as u32 % 2 * 8)
    }
}

/// A `lane`'s share of the part of bytes in `buffer`.
pub(super) fn staged_bytes<T: Float>(buffer: Shared<Buffer<T>>, lane: u32) -> Part {
    let own_pair = own_pairs(buffer, lane);
    array::from_fn(|tile| {
        let [upper, lower] = [0, 1].map(|half| u32::from(own_pair(tile, half).load()));
        array::from_fn(|i| i8::from_word(upper | lower << 16, i))
    })
}

impl<F: Fusion> Output<'_, F> {
    /// If so, there is a buffer for each part.
    pub(super) fn stages_residual(&self) -> bool {
        F::IS_CONVOLUTION && self.params.epilogue.addends[0].matrix.vectorized
    }

    /// Asks L2 for the residual that the warp tile at `origin` will stage.
    pub fn prefetch_residual(&self, origin: TileOrigin) {
        let (epilogue, lane) = (&self.params.epilogue, fragment::opaque_lane());
        let (matrix, shift) = (&epilogue.addends[0].matrix, u32::from(!epilogue.has_i8_residual::<F>()));
        if self.stages_residual() {
            // Lanes past the edge are clamped to it. With a branch, ptxas uses no uniform registers in the main loop.
            let (row, first) =
                ((origin.row as u32 + lane % 16).min(epilogue.rows as u32 - 1), origin.column as u32);
            let start =
                matrix.address.of::<u8>().at((row as usize * matrix.row_stride + first as usize) << shift);
            let last = (self.params.width.min(epilogue.columns as u32 - first) << shift) - 1;
            (0..4).for_each(|pass| start.at((128 * pass + lane / 16 * 64).min(last) as usize).prefetch());
        }
    }

    /// Starts copying each part of the residual into the buffer that its results will take.
    pub(super) fn start_residual<R: Float>(&self, origin: TileOrigin) {
        let epilogue = &self.params.epilogue;
        let window = epilogue.window::<R>(&epilogue.addends[0].matrix, origin, self.params.width);
        tma::wait_stores::<0>();
        warp::sync();
        for part in 0..thread::opaque(window.columns.div_ceil(PART_COLUMNS)) {
            thread::keep_rolled();
            for (row, vector) in own_vectors::<R>() {
                let column = part * PART_COLUMNS + vector * R::PER_VECTOR as u32;
                let source = window.origin.at(row as usize * window.row_stride + column as usize);
                let bytes = if row < window.rows && column < window.columns { 16 } else { 0 };
                copy::start(
                    part_vector::<R, _>(self.buffer(self.filled + part), row, vector),
                    source.cast(),
                    bytes,
                );
            }
        }
        copy::commit();
    }

    /// The part of the residual in the buffer of this `number`.
    pub(super) fn staged_residual(&self, number: u32) -> Part {
        let buffer = self.buffer(number);
        if self.params.epilogue.has_i8_residual::<F>() {
            thread::keep_branch();
            return staged_bytes(buffer, fragment::opaque_lane());
        }
        let words: [_; PART_TILES / 2] = array::from_fn(|step| fragment::load_left(buffer, 0, step as u32));
        array::from_fn(|tile| {
            array::from_fn(|i| F::Output::from_word(words[tile / 2][tile % 2 * 2 + i / 2], i % 2))
        })
    }

    /// Rounds a part to `i8`, and stores up to `columns` of it as whole vectors.
    pub(super) fn store_bytes(&mut self, part: &Part, origin: TileOrigin, columns: u32) {
        let (epilogue, buffer) = (&self.params.epilogue, self.next_buffer());
        let own_pair = own_pairs(buffer, fragment::opaque_lane());
        for tile in 0..PART_TILES {
            let word = i8::to_word(|i| part[tile][i] * epilogue.output_factor);
            (0..2).for_each(|half| own_pair(tile, half).store((word >> (16 * half)) as u16));
        }
        warp::sync();
        let window = epilogue.window::<i8>(&epilogue.output, origin, columns);
        for (row, vector) in own_vectors::<i8>() {
            let bytes = part_vector::<i8, _>(buffer, row, vector).load();
            if row < window.rows && 16 * vector < window.columns {
                window.origin.at(row as usize * window.row_stride + 16 * vector as usize).cast().store(bytes);
            }
        }
    }
}
