//! The skeleton of the element-wise ops. A thread takes *pieces* of the output's rows: aligned vectors, or the peeled
//! head or tail of a row. An input may be aligned differently from the output.

use core::array;

use ferrokern_simt::thread::{self, keep_branch};
use ferrokern_simt::{Global, Scalar, Vector};

use super::divisor::Divisor;
use super::rows::{RowIndex, RowSpace, Rows};
use super::schedule::{EARLY_BLOCKS, admit_and_await, block_items, remaining, thread_items};
use super::vectors;

/// Threads in a block.
pub const THREADS: u32 = 128;
/// A plain launch has fewer elements than this, so it indexes in 32 bits.
pub const PLAIN_ELEMENTS: usize = 1 << 31;

/// The output of an element-wise op, and how it is cut into pieces.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Elementwise {
    output: Rows,
    space: RowSpace,
    columns: usize,
    /// The number of pieces.
    pub pieces: usize,
    per_row: Divisor<usize>,
    /// `per_row` in 32 bits, for when `pieces` fits them. Dividing then takes a quarter of the instructions.
    per_row_short: Divisor<u32>,
    /// Whether the rows lie along one axis, start aligned in every operand, and have fewer than [`PLAIN_ELEMENTS`] in
    /// all.
    pub plain: bool,
}

/// Up to a vector of one row of the output.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub index: RowIndex,
    pub row: usize,
    pub column: usize,
    /// The number of its elements. A full piece has `whole`.
    pub count: u32,
    whole: u32,
    /// Elements from its start to the row's end, capped at what a fetch can read.
    left: u32,
    plain: bool,
}

/// A piece of an input whose loads are in flight.
#[derive(Clone, Copy)]
pub(crate) struct Fetch<T> {
    vectors: [Vector<T>; 2],
    /// Elements of the first vector before the piece.
    misalignment: u32,
}

impl Elementwise {
    /// For pieces of up to `per_piece` elements: a vector of the output, or for a naive kernel 1.
    pub fn new(output: Rows, space: RowSpace, columns: usize, per_piece: usize, aligned: bool) -> Self {
        let plain = aligned && space.is_flat() && space.count * columns < PLAIN_ELEMENTS;
        let per_row = columns.div_ceil(per_piece) + usize::from(per_piece > 1 && !plain);
        let (pieces, per_row_short) =
            (space.count * per_row, Divisor::<u32>::new(per_row.min(PLAIN_ELEMENTS - 1) as u32));
        Self { output, space, columns, pieces, per_row: Divisor::<usize>::new(per_row), per_row_short, plain }
    }

    fn plain_piece<T: Scalar>(&self, item: u32) -> Piece {
        let ((row, number), whole) = (self.per_row_short.div_rem(item), T::PER_VECTOR as u32);
        let (row, column) = (row as usize, number * whole);
        let count = if item < self.pieces as u32 { (self.columns as u32 - column).min(whole) } else { 0 };
        let index = RowIndex::flat(row);
        Piece { index, row, column: column as usize, count, whole, left: count, plain: true }
    }

    fn piece<T: Scalar>(&self, item: usize) -> Piece {
        let (row, number) = if self.pieces < 1 << 30 {
            let (row, number) = self.per_row_short.div_rem(item as u32);
            (row as usize, number as usize)
        } else {
            keep_branch();
            self.per_row.div_rem(item)
        };
        let (index, whole) = (self.space.index(row), T::PER_VECTOR as u32);
        let head = vectors::head(self.output.row::<T>(index));
        let (column, room) =
            if number == 0 { (0, head) } else { (head as usize + (number - 1) * T::PER_VECTOR, whole) };
        let left = if item < self.pieces { remaining(column, self.columns, 32) } else { 0 };
        Piece { index, row, column, count: left.min(room), whole, left, plain: false }
    }

    /// Has the first blocks of a plain launch prefetch their `PIECES` of `input` while the previous kernel runs.
    pub(crate) fn prefetch<T: Scalar, const PIECES: usize>(&self, input: Rows) {
        let own = 8 * thread::index();
        if thread::block() < EARLY_BLOCKS && own < PIECES as u32 * THREADS {
            keep_branch();
            let piece = self.plain_piece::<T>(thread::block() * PIECES as u32 * THREADS + own);
            if piece.count > 0 {
                input.row::<T>(piece.index).at(piece.column).prefetch();
            }
        }
    }

    /// Writes `finish(piece, start(piece))` to each piece. A thread starts the loads of `PIECES` before it finishes
    /// one. `plain` is `self.plain`, as a constant.
    pub(crate) fn run<T: Scalar, S: Copy, const PIECES: usize>(
        &self,
        plain: bool,
        start: impl Fn(Piece) -> S,
        finish: impl Fn(Piece, S) -> Vector<T>,
    ) {
        admit_and_await();
        let take = |piece: &dyn Fn(u32) -> Piece| {
            let started: [_; PIECES] = array::from_fn(|i| {
                let piece = piece(i as u32 * THREADS + thread::index());
                (piece, self.output.row::<T>(piece.index).at(piece.column), start(piece))
            });
            for i in 0..PIECES {
                let (piece, target, loads) = started[i];
                let vector = finish(piece, loads);
                if piece.count == piece.whole {
                    target.cast().store(vector);
                } else if piece.count > 0 {
                    keep_branch();
                    vectors::store_part(target, vector, 0..piece.count);
                }
            }
        };
        let block_pieces = PIECES * THREADS as usize;
        if plain {
            return take(&|i| self.plain_piece::<T>(thread::block() * block_pieces as u32 + i));
        }
        for chunk in block_items(self.pieces.div_ceil(block_pieces)) {
            take(&|i| self.piece::<T>(chunk * block_pieces + i as usize));
        }
    }

    /// [`run`](Self::run), in a kernel that takes both plain and ragged rows.
    pub(crate) fn run_any<T: Scalar, S: Copy, const PIECES: usize>(
        &self,
        start: impl Fn(Piece) -> S,
        finish: impl Fn(Piece, S) -> Vector<T>,
    ) {
        if self.plain {
            self.run::<T, S, PIECES>(true, start, finish);
        } else {
            self.run::<T, S, PIECES>(false, start, finish);
        }
    }

    /// For a naive kernel: writes `element(row, index, column)` everywhere, a thread to an element.
    pub(crate) fn run_naive<T: Scalar>(&self, element: impl Fn(usize, RowIndex, usize) -> T) {
        for item in thread_items(self.pieces) {
            let (row, column) = self.per_row.div_rem(item);
            let index = self.space.index(row);
            self.output.row(index).at(column).store(element(row, index, column));
        }
    }
}

impl Piece {
    /// What is left after the first `elements`.
    pub fn skip(self, elements: u32) -> Self {
        let [count, left] = [self.count, self.left].map(|count| count.saturating_sub(elements));
        Self { column: self.column + elements as usize, count, left, ..self }
    }

    /// The same piece if `wanted`, or else one that reads nothing and gives zeros.
    pub fn only_if(self, wanted: bool) -> Self {
        Self { count: if wanted { self.count } else { 0 }, ..self }
    }

    /// Starts to read up to a vector of the piece's columns from `row`.
    pub fn fetch<T: Scalar>(self, row: Global<T>) -> Fetch<T> {
        let (place, whole) = (row.at(self.column), self.whole.min(T::PER_VECTOR as u32));
        if !self.plain {
            return Fetch::within(place, self.count.min(whole), self.column, self.left);
        }
        let mut vector = Vector::ZERO;
        if self.count >= whole {
            vector =
                if whole == T::PER_VECTOR as u32 { place.cast().load() } else { vectors::load_half(place) };
        } else if self.count > 0 {
            keep_branch();
            vector = vectors::gather(place, 1, self.count);
        }
        Fetch::of(vector)
    }

    /// [`fetch_repeating`](Self::fetch_repeating) for a `pattern` of whole, aligned vectors.
    pub fn load_repeating<T: Scalar>(self, pattern: Global<T>, period: Divisor<u32>) -> Vector<T> {
        vectors::load(pattern.at(period.div_rem(self.column as u32).1 as usize), self.count, true)
    }

    /// [`fetch`](Self::fetch) from a plain row that repeats `pattern`.
    pub fn fetch_repeating<T: Scalar>(self, pattern: Global<T>, period: Divisor<u32>) -> Fetch<T> {
        let ((_, mut column), period) = (period.div_rem(self.column as u32), period.value());
        if column + self.count <= period {
            return Fetch::within(pattern.at(column as usize), self.count, column as usize, period - column);
        }
        keep_branch();
        Fetch::of(vectors::assemble(|_| {
            let bits = vectors::load_bits(pattern.at(column as usize), true);
            column = if column + 1 < period { column + 1 } else { 0 };
            bits
        }))
    }
}

impl<T: Scalar> Fetch<T> {
    fn of(vector: Vector<T>) -> Self {
        Self { vectors: [vector, Vector::ZERO], misalignment: 0 }
    }

    /// Starts to read `count` elements from `place`, whose row has `before` elements before it and `left` from it on.
    /// It reads aligned vectors if those lie inside the row, and else single elements.
    fn within(place: Global<T>, count: u32, before: usize, left: u32) -> Self {
        let (misalignment, whole) = (vectors::misalignment(place), T::PER_VECTOR as u32);
        let needs_two = misalignment + count > whole;
        if count == 0 {
            return Self::of(Vector::ZERO);
        }
        if before < misalignment as usize || left + misalignment < whole << u32::from(needs_two) {
            keep_branch();
            return Self::of(vectors::gather(place, 1, count));
        }
        let aligned = place.aligned_down();
        let vectors =
            [aligned.cast().load(), vectors::load(aligned.at(T::PER_VECTOR), needs_two.into(), true)];
        Self { vectors, misalignment }
    }

    /// Elements past the piece's are unspecified.
    pub fn vector(self) -> Vector<T> {
        if self.misalignment == 0 {
            return self.vectors[0];
        }
        keep_branch();
        vectors::realign(self.vectors[0], self.vectors[1], self.misalignment)
    }
}
