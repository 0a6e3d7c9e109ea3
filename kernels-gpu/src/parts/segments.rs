//! Rows of logits in segments, for the ops that take two kernels over them.
//!
//! The first kernel has a warp for each segment, which writes a summary of it, so even one row spreads across the SMs.
//! The second has a block for each row, and a thread for each summary.

use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Address, Float, Global, Vector, thread};

use super::divisor::Divisor;
use super::schedule::block_items;
use super::vectors;

/// The most segments of a row, since the second kernel has a thread for each.
pub const MAX_SEGMENTS: u32 = 1024;
/// Warps in a block of the first kernel. Small blocks give one row of 128,256 logits to nearly every SM.
pub const SCAN_WARPS: u32 = 4;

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
}

impl Segments {
    pub(crate) fn row<T>(&self, row: usize) -> Logits<T> {
        let &Self { columns, segment_columns, .. } = self;
        Logits { first: self.logits.of().at(row * self.row_stride), columns, segment_columns }
    }

    /// The first kernel. A whole warp calls `summarize` with a row and a segment, unless it `skips` that row.
    #[inline(always)]
    pub(crate) fn scan<S: Copy>(&self, skips: impl Fn(usize) -> bool, summarize: impl Fn(usize, u32) -> S) {
        thread::await_inputs();
        let items = self.rows * self.per_row.value();
        for block in block_items(items.div_ceil(SCAN_WARPS as usize)) {
            let item = block * SCAN_WARPS as usize + warp::index() as usize;
            if item < items {
                let (index, segment) = self.per_row.div_rem(item);
                if skips(self.first_row + index) {
                    continue;
                }
                let summary = summarize(self.first_row + index, segment as u32);
                if warp::lane() == 0 {
                    self.summaries.of().at(item).store(summary);
                }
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

/// The segment of a `lane` of this warp, in a block of `WARPS`. Neighbouring segments go to different warps, since a
/// vocabulary's likely tokens lie close together.
pub(crate) fn segment_of<const WARPS: u32>(lane: u32) -> u32 {
    lane * WARPS + thread::index() / LANES
}

/// One row.
pub(crate) struct Logits<T> {
    first: Global<T>,
    columns: u32,
    segment_columns: u32,
}

impl<T: Float> Logits<T> {
    pub fn get(&self, id: u32) -> f32 {
        self.first.at(id as usize).load().to_f32()
    }

    /// Visits this lane's vectors of the segment, each with its first id and the number of its logits.
    #[inline(always)]
    pub fn for_each(&self, segment: u32, mut visit: impl FnMut(u32, u32, Vector<T>)) {
        let (width, start) = (T::PER_VECTOR as u32, segment * self.segment_columns);
        let (end, mut first) = (self.columns.min(start + self.segment_columns), start + warp::lane() * width);
        while first < end {
            let count = (end - first).min(width);
            let vectorized = count == width && self.first.address().is_multiple_of(16);
            visit(first, count, vectors::load(self.first.at(first as usize), count, vectorized));
            first += LANES * width;
        }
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
