//! A span: the consecutive columns of a row that up to a warp shares, and their loads and stores.

use core::array;
use core::marker::PhantomData;

use ferrokern_simt::thread::{keep_branch, opaque};
use ferrokern_simt::{Float, Global, Vector, warp};

use super::flat::Run;
use super::opaque_index;
use crate::parts::schedule::remaining;
use crate::parts::vectors::{self, Widened};

/// Columns that a group of lanes takes round-robin, a vector each, up to `N` times. The whole warp must call each
/// method.
#[derive(Clone, Copy)]
pub struct Span<T, const N: usize> {
    pub(super) column: usize,
    pub(super) len: u32,
    pub(crate) lanes: u32,
    pub(super) lane: u32,
    /// Whether it is whole, aligned vectors.
    pub(super) vectorized: bool,
    peel: Peel,
    /// In the flat kernel, the shared memory that stores go through.
    run: Option<Run<T>>,
    element: PhantomData<T>,
}

/// A row's peeled head and tail: the elements before its first aligned vector and after its last. The row's first
/// span holds them, one element in each of its last few vectors.
#[derive(Clone, Copy, Default)]
struct Peel {
    /// How many of a thread's `N` vectors are for peeled elements. It is a compile-time constant.
    slots: usize,
    head: u32,
    /// Elements in the head and the tail together, or 0 if another span takes them.
    len: u32,
    /// Elements between the head and the tail.
    body: u32,
}

impl<T: Float, const N: usize> Span<T, N> {
    pub(super) const WHOLE: u32 = T::PER_VECTOR as u32;

    /// The span of `lanes` threads that follow the row's first `first_thread` threads. Each thread holds `vectors`.
    pub fn new(first_thread: usize, lanes: u32, vectors: u32, columns: usize, vectorized: bool) -> Self {
        let column = first_thread * (vectors * Self::WHOLE) as usize;
        let (len, lane) =
            (remaining(column, columns, lanes * vectors * Self::WHOLE), opaque_index() & (lanes - 1));
        Self {
            column,
            len,
            lanes,
            lane: opaque(lane),
            vectorized,
            peel: Peel::default(),
            run: None,
            element: PhantomData,
        }
    }

    /// [`new`](Self::new) for a vectorized row that is counted in 32 bits.
    pub fn in_short_row(first_thread: u32, lanes: u32, vectors: u32, columns: u32) -> Self {
        let column = first_thread * vectors * Self::WHOLE;
        let len = columns.saturating_sub(column).min(lanes * vectors * Self::WHOLE);
        Self { column: column as usize, len, ..Self::new(0, lanes, vectors, 0, true) }
    }

    /// The same for a row whose aligned vectors follow a `head`, with `slots` for its peeled elements.
    pub fn with_peel(
        first_thread: u32,
        lanes: u32,
        vectors: u32,
        columns: u32,
        head: u32,
        slots: usize,
    ) -> Self {
        let body = (columns - head) & !(Self::WHOLE - 1);
        let peel = Peel { slots, head, len: if first_thread == 0 { columns - body } else { 0 }, body };
        let span = Self::in_short_row(first_thread, lanes, vectors, body);
        Self { column: (span.column as u32 + head) as usize, peel, ..span }
    }

    pub(super) fn in_run(self, run: Run<T>) -> Self {
        Self { run: Some(run), ..self }
    }

    /// The same span, with its offsets recomputed instead of kept in registers. That takes a shuffle, since ptxas
    /// sees through `opaque`.
    pub fn recomputed(self) -> Self {
        Self { lane: warp::broadcast(self.lane, warp::lane()), ..self }
    }

    pub fn only_if(self, exists: bool) -> Self {
        let [len, peel_len] = [self.len, self.peel.len].map(|len| if exists { len } else { 0 });
        Self { len, peel: Peel { len: peel_len, ..self.peel }, ..self }
    }

    /// Elements before the row's first aligned vector, if it is peeled.
    pub fn head(self) -> u32 {
        self.peel.head
    }

    /// The number, in the span, of this thread's vector `i`.
    pub(super) fn number(self, i: usize) -> u32 {
        i as u32 * self.lanes + self.lane
    }

    /// If vector `i` is a slot for a peeled element, that element's index in the head and tail.
    fn in_peel(self, i: usize) -> Option<u32> {
        i.checked_sub(N - self.peel.slots).map(|slot| self.number(slot))
    }

    fn peel_place(self, row: Global<T>, number: u32) -> Global<T> {
        row.at((number + if number < self.peel.head { 0 } else { self.peel.body }) as usize)
    }

    /// The most elements that vector `i` has.
    pub fn room(self, i: usize) -> usize {
        if self.in_peel(i).is_some() { 1 } else { T::PER_VECTOR }
    }

    /// Whether vector `i` has more than `count` elements. In this form each test is one instruction.
    pub(super) fn exceeds(self, i: usize, count: u32) -> bool {
        self.len as i32 - (self.lane * Self::WHOLE) as i32
            > (i as u32 * self.lanes * Self::WHOLE + count) as i32
    }

    /// Whether vector `i` has any element.
    pub fn has(self, i: usize) -> bool {
        self.in_peel(i).map_or(self.exceeds(i, 0), |number| number < self.peel.len)
    }

    /// Pads the `values` of vector `i`, which is not empty, with `filler`. Also returns how many are real.
    pub fn filled(self, i: usize, values: Widened, filler: f32) -> (Widened, u32) {
        if self.vectorized || self.exceeds(i, Self::WHOLE - 1) {
            return (values, self.room(i) as u32);
        }
        keep_branch();
        let count = opaque(self.len) % Self::WHOLE;
        (array::from_fn(|j| if j == 0 || (j as u32) < count { values[j] } else { filler }), count)
    }

    pub fn prefetch(self, row: Global<T>) {
        let offset = self.lane * 128 / size_of::<T>() as u32;
        if offset < self.len {
            row.at(self.column + offset as usize).prefetch();
        }
    }

    /// Reads vector `i` of `row` directly. Elements that do not exist are zero.
    pub fn load(self, row: Global<T>, i: usize) -> Vector<T> {
        let offset = self.number(i) * Self::WHOLE;
        let place = row.at(self.column).at(offset as usize);
        if let Some(number) = self.in_peel(i) {
            Vector::from_words([vectors::load_bits(self.peel_place(row, number), self.has(i)), 0, 0, 0])
        } else if !self.has(i) {
            Vector::ZERO
        } else if self.vectorized || vectors::misalignment(row) == 0 && offset + Self::WHOLE <= self.len {
            place.cast().load()
        } else {
            keep_branch();
            vectors::gather(place, 1, self.len - offset)
        }
    }

    /// [`load`](Self::load) for a `row` that is aligned unlike the span.
    pub fn gather(self, row: Global<T>, i: usize) -> Vector<T> {
        if self.in_peel(i).is_some() || !self.has(i) {
            return self.load(row, i);
        }
        let (offset, is_whole) =
            (self.number(i) * Self::WHOLE, self.vectorized || self.exceeds(i, Self::WHOLE - 1));
        let place = row.at(self.column).at(offset as usize);
        if is_whole {
            vectors::gather(place, 1, Self::WHOLE)
        } else {
            vectors::gather(place, 1, self.len - offset)
        }
    }

    /// Writes `vector(i)` for each of this thread's vectors.
    pub fn store(self, row: Global<T>, vector: impl Fn(usize) -> Vector<T>) {
        if self.vectorized {
            self.store_vectorized(row, vector)
        } else {
            self.store_held(row, &self.collect(vector))
        }
    }

    /// `vector(i)` for each of this thread's vectors, and zeros for those that do not exist.
    pub fn collect(self, vector: impl Fn(usize) -> Vector<T>) -> [Vector<T>; N] {
        let mut all = [Vector::ZERO; N];
        self.for_each(|i| all[i] = vector(i));
        all
    }

    /// Calls `visit` for each vector that this thread has, in a branch of its own.
    pub fn for_each(self, mut visit: impl FnMut(usize)) {
        for i in 0..N {
            if self.has(i) {
                keep_branch();
                visit(i);
            }
        }
    }

    /// The first column of vector `i`, which is not a peeled element.
    pub fn column_of(self, i: usize) -> usize {
        self.column + (self.number(i) * Self::WHOLE) as usize
    }

    fn store_vectorized(self, row: Global<T>, vector: impl Fn(usize) -> Vector<T>) {
        let own = row.at(self.column).cast().at(self.lane as usize);
        self.for_each(|i| match self.in_peel(i) {
            Some(number) => vectors::store_part(self.peel_place(row, number), vector(i), 0..1),
            None => own.at(i * self.lanes as usize).store(vector(i)),
        });
    }

    /// [`store`](Self::store) for vectors that are already computed.
    pub fn store_held(self, row: Global<T>, vectors: &[Vector<T>; N]) {
        match self.run {
            Some(run) => run.store(self, row, vectors),
            None if self.vectorized => self.store_vectorized(row, |i| vectors[i]),
            None => self.store_shifted(row, vectors),
        }
    }
}
