//! Rows of logits in segments, for the ops that take two kernels over them.
//!
//! The first kernel has a warp for each segment, which writes a summary of it, so even one row spreads across the SMs.
//! The second has a block for each row, and a thread for each summary.

use core::array;
use core::marker::PhantomData;

use ferrokern_simt::math::max_or_nan;
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Address, Float, Global, Vector, thread};

use super::divisor::Divisor;
use super::reduce::WarpReduce;
use super::schedule::block_items;
use super::vectors;

/// The most segments of a row, since the second kernel has a thread for each.
pub const MAX_SEGMENTS: u32 = 1024;
/// Warps in a block of the first kernel. Small blocks give one row of 128,256 logits to nearly every SM.
pub const SCAN_WARPS: u32 = 4;

/// An `i32` for each row, which is zero if the row is idle. If null, none is.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Active(pub Address);

impl Active {
    pub(crate) fn is_idle(self, row: usize) -> bool {
        self.0.is_some() && self.0.of::<i32>().at(row).load() == 0
    }
}

/// The rows of a launch.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Segments {
    pub logits: Address,
    /// In elements.
    pub row_stride: usize,
    /// The rows of this launch are `rows` from `first_row`.
    pub first_row: usize,
    pub rows: usize,
    pub columns: u32,
    /// A multiple of a vector for each lane.
    pub segment_columns: u32,
    pub per_row: Divisor<usize>,
    /// A summary for each segment of this launch's rows.
    pub summaries: Address,
    /// A bit for each logit, or null. A logit whose bit is clear reads as -∞.
    pub bitmask: Address,
    /// In words.
    pub bitmask_stride: usize,
}

impl Segments {
    pub(crate) fn row<T>(&self, row: usize) -> Logits<'_, T> {
        Logits { segments: self, row, element: PhantomData }
    }

    /// The first kernel. A whole warp calls `summarize` with a row, a segment and the number of its summary.
    #[inline(always)]
    pub(crate) fn scan(&self, summarize: impl Fn(usize, u32, usize)) {
        thread::await_inputs();
        let items = self.rows * self.per_row.value();
        for block in block_items(items.div_ceil(SCAN_WARPS as usize)) {
            let item = block * SCAN_WARPS as usize + warp::index() as usize;
            if item < items {
                let (index, segment) = self.per_row.div_rem(item);
                summarize(self.first_row + index, segment as u32, item);
            }
        }
    }

    /// The row of this block of the second kernel.
    pub(crate) fn block_row(&self) -> usize {
        self.first_row + thread::block() as usize
    }

    /// The summary of this thread's segment in a block of `WARPS`, or `absent` if the row has no such segment.
    pub(crate) fn own_summary<S: Copy, const WARPS: u32>(&self, absent: S) -> S {
        let (segment, count) = (segment_of::<WARPS>(warp::lane()) as usize, self.per_row.value());
        if segment < count {
            self.summaries.of().at(thread::block() as usize * count + segment).load()
        } else {
            absent
        }
    }
}

/// Has the warp store summary number `item`.
pub(crate) fn store_summary<S: Copy>(summaries: Address, item: usize, summary: S) {
    if warp::lane() == 0 {
        summaries.of().at(item).store(summary);
    }
}

/// The segment of a `lane` of this warp, in a block of `WARPS`. Neighbouring segments go to different warps, since a
/// vocabulary's likely tokens lie close together.
pub(crate) fn segment_of<const WARPS: u32>(lane: u32) -> u32 {
    lane * WARPS + thread::index() / LANES
}

/// One row.
pub(crate) struct Logits<'a, T> {
    segments: &'a Segments,
    row: usize,
    element: PhantomData<T>,
}

impl<T: Float> Logits<'_, T> {
    /// The row's number. The XOR changes nothing, since no id has its top bit set. It makes ptxas derive the row's
    /// addresses for each `id`: kept in registers, they would spill.
    pub fn row(&self, id: u32) -> usize {
        self.row ^ (id as i32 >> 31) as usize
    }

    fn place(&self, id: u32) -> Global<T> {
        self.segments.logits.of().at(self.row(id) * self.segments.row_stride + id as usize)
    }

    /// The bitmask's bits from that of `id` to the end of its word.
    fn allowed_from(&self, id: u32) -> u32 {
        let Segments { bitmask, bitmask_stride, .. } = self.segments;
        if !bitmask.is_some() {
            return u32::MAX;
        }
        bitmask.of::<u32>().at(self.row(id) * bitmask_stride + id as usize / 32).load() >> (id % 32)
    }

    pub fn get(&self, id: u32) -> f32 {
        let logit = self.place(id).load().to_f32();
        if self.allowed_from(id) & 1 == 1 { logit } else { f32::NEG_INFINITY }
    }

    /// Visits this lane's vectors of the segment, each with its first id and the number of its logits. The rest of a
    /// vector is -∞.
    #[inline(always)]
    pub fn for_each(&self, segment: u32, mut visit: impl FnMut(u32, u32, Vector<T>)) {
        let (&Segments { columns, segment_columns, .. }, width) = (self.segments, T::PER_VECTOR as u32);
        let start = segment * segment_columns;
        let (end, mut first) = (columns.min(start + segment_columns), start + warp::lane() * width);
        while first < end {
            let count = (end - first).min(width);
            let vectorized = count == width && self.place(first).address().is_multiple_of(16);
            let mut vector = vectors::load(self.place(first), count, vectorized);
            if count < width || self.segments.bitmask.is_some() {
                thread::keep_branch();
                vector = masked(vector, self.allowed_from(first) & ((1 << count) - 1));
            }
            visit(first, count, vector);
            first += LANES * width;
        }
    }

    /// Folds this lane's logits of the segment, and some more of -∞. That saves a check of each.
    #[inline(always)]
    pub fn fold_padded(&self, segment: u32, mut total: f32, add: impl Fn(f32, f32) -> f32) -> f32 {
        self.for_each(segment, |_, _, vector| {
            total = (0..T::PER_VECTOR).map(|i| vector.get(i)).fold(total, &add)
        });
        total
    }

    /// The largest logit of the segment, or NaN if any is. The whole warp calls this.
    pub fn largest(&self, segment: u32) -> f32 {
        WarpReduce::max_or_nan(self.fold_padded(segment, f32::NEG_INFINITY, max_or_nan))
    }

    /// Folds this lane's logits of the segment, each with its id.
    #[inline(always)]
    pub fn fold<V: Copy>(&self, segment: u32, mut total: V, add: impl Fn(V, f32, u32) -> V) -> V {
        self.for_each(segment, |first, count, vector| {
            for i in 0..T::PER_VECTOR {
                if (i as u32) < count {
                    total = add(total, vector.get(i), first + i as u32);
                }
            }
        });
        total
    }
}

/// `vector` with -∞ for each element whose bit of `allowed` is clear.
fn masked<T: Float>(vector: Vector<T>, allowed: u32) -> Vector<T> {
    let (per_word, lowest) = (T::PER_VECTOR / 4, T::to_word(|_| f32::NEG_INFINITY));
    let element = u32::MAX >> (32 - 8 * size_of::<T>());
    Vector::from_words(array::from_fn(|word| {
        let bits_of = |i: usize| (allowed >> (word * per_word + i) & 1) * (element << (16 * i));
        let kept = (0..per_word).fold(0, |kept, i| kept | bits_of(i));
        vector.words[word] & kept | lowest & !kept
    }))
}
