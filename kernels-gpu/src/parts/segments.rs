//! Rows of logits in segments, for the ops that take two kernels over them.
//!
//! The first kernel writes a summary of each segment. A warp takes a run of up to four, so that even one row spreads
//! across the SMs. The second has a block for each row, and a thread for each summary.

use core::array;
use core::marker::PhantomData;
use core::ops::Range;

use ferrokern_simt::math::max_or_nan;
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Address, Float, Global, Vector, thread};

use super::divisor::Divisor;
use super::functions::exp;
use super::reduce::across_lanes;
use super::schedule::block_items;
use super::vectors;

/// The most segments of a row, since the second kernel has a thread for each.
pub const MAX_SEGMENTS: u32 = 1024;
/// Warps in a block of the first kernel. Small blocks give one row of 128,256 logits to nearly every SM.
pub const SCAN_WARPS: u32 = 4;

/// The most segments in a run. Each has a team of the warp's lanes, and all the teams share each shuffle.
pub const TEAMS: u32 = 4;
/// Lanes in a team.
pub(crate) const TEAM_LANES: u32 = LANES / TEAMS;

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
    /// Segments in a warp's run, and the runs of a row.
    pub run: u32,
    pub runs: Divisor<usize>,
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

    /// The first kernel. A whole warp calls `summarize` with a row and a run of its segments.
    #[inline(always)]
    pub(crate) fn scan(&self, summarize: impl Fn(usize, Range<u32>)) {
        thread::await_inputs();
        let items = self.rows * self.runs.value();
        for block in block_items(items.div_ceil(SCAN_WARPS as usize)) {
            let item = block * SCAN_WARPS as usize + warp::index() as usize;
            if item < items {
                let (index, run) = self.runs.div_rem(item);
                let first = run as u32 * self.run;
                summarize(self.first_row + index, first..(first + self.run).min(self.per_row.value() as u32));
            }
        }
    }

    /// Has the first lane of each team store the `summary` of its segment in a row's `run`.
    pub(crate) fn store_summaries<S: Copy>(&self, row: usize, run: Range<u32>, summary: S) {
        let segment = run.start + warp::lane() / TEAM_LANES;
        if warp::lane().is_multiple_of(TEAM_LANES) && segment < run.end {
            self.summaries
                .of()
                .at((row - self.first_row) * self.per_row.value() + segment as usize)
                .store(summary);
        }
    }

    /// The row of this block of the second kernel.
    pub(crate) fn block_row(&self) -> usize {
        self.first_row + thread::block() as usize
    }

    /// The summary of this thread's segment in a block of `WARPS`, or `absent` if the row has no such segment.
    pub(crate) fn own_summary<S: Copy, const WARPS: u32>(&self, absent: S) -> S {
        // The shuffle makes ptxas recompute the place at each call, where it would keep it in registers.
        let (segment, count) = (warp::lane() * WARPS + warp::index(), self.per_row.value() as u32);
        if segment < count {
            self.summaries.of().at(thread::block() as usize * count as usize + segment as usize).load()
        } else {
            absent
        }
    }
}

/// What one pass over a segment finds.
#[derive(Clone, Copy)]
pub(crate) struct Totals {
    /// The largest logit that is not NaN.
    pub top: f32,
    pub has_nan: bool,
    /// The sum of the logits' [`weight`]s, if that was asked for.
    pub mass: f32,
}

/// The exponential of `logit` relative to that of `top`, which may be -∞. With +∞ it is NaN, as in `Softmax`.
pub(crate) fn weight(logit: f32, top: f32) -> f32 {
    exp(logit - if top == f32::NEG_INFINITY { 0.0 } else { top })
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

    fn mask_word(&self, id: u32) -> Global<u32> {
        self.segments.bitmask.of().at(self.row(id) * self.segments.bitmask_stride + id as usize / 32)
    }

    /// The bitmask's bits from that of `id` to the end of its word.
    fn allowed_from(&self, id: u32) -> u32 {
        if self.segments.bitmask.is_some() { self.mask_word(id).load() >> (id % 32) } else { u32::MAX }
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

    /// The totals of this lane's team's segment in the `run`. The whole warp calls this.
    pub fn totals(&self, run: Range<u32>, with_mass: bool) -> Totals {
        let (&Segments { columns, segment_columns, .. }, width) = (self.segments, T::PER_VECTOR as u32);
        let start = (run.start + warp::lane() / TEAM_LANES) * segment_columns;
        let end = columns.min(run.end * segment_columns).min(start + segment_columns);
        let (mut top, mut nan_or_any, mut mass) = (f32::NEG_INFINITY, f32::NEG_INFINITY, 0.0);
        let mut first = start + warp::lane() % TEAM_LANES * width;
        while first < end {
            let logits = self.batch(first);
            let logits = || (0..TEAMS as usize * T::PER_VECTOR).map(|i| logits[i]);
            let earlier = top;
            top = logits().fold(top, f32::max);
            if with_mass {
                thread::keep_branch();
                mass = logits().fold(mass * weight(earlier, top), |sum, logit| sum + weight(logit, top));
                nan_or_any = if top < f32::INFINITY { max_or_nan(nan_or_any, mass) } else { nan_or_any };
            }
            // The mass shows any NaN, unless +∞ has made it NaN anyway.
            if !with_mass || top == f32::INFINITY {
                thread::keep_branch();
                nan_or_any = logits().fold(nan_or_any, max_or_nan);
            }
            first += LANES * width;
        }
        let team_top = across_lanes(top, TEAM_LANES, f32::max);
        Totals {
            top: team_top,
            has_nan: across_lanes(nan_or_any, TEAM_LANES, max_or_nan).is_nan(),
            mass: across_lanes(mass * weight(top, team_top), TEAM_LANES, |a, b| a + b),
        }
    }

    /// The logits of [`TEAMS`] vectors from `first`, a team's vectors apart, whose loads are in flight together. Those
    /// past the row's end are -∞.
    fn batch(&self, first: u32) -> [f32; 8 * TEAMS as usize] {
        let (width, start) = (T::PER_VECTOR as u32, self.place(first));
        let offset = |index: usize| index as u32 * TEAM_LANES * width;
        let is_whole = first + offset(TEAMS as usize - 1) + width <= self.segments.columns;
        let mut allowed = [u32::MAX; TEAMS as usize];
        let vectors: [Vector<T>; TEAMS as usize] = if is_whole && start.address().is_multiple_of(16) {
            let loaded = array::from_fn(|i| start.at(offset(i) as usize).cast().load());
            if self.segments.bitmask.is_some() {
                let word = self.mask_word(first);
                allowed = array::from_fn(|i| word.at(offset(i) as usize / 32).load() >> (first % 32));
            }
            loaded
        } else {
            array::from_fn(|i| {
                let count = self.segments.columns.saturating_sub(first + offset(i)).min(width);
                allowed[i] =
                    if count > 0 { self.allowed_from(first + offset(i)) & ((1 << count) - 1) } else { 0 };
                vectors::gather(start.at(offset(i) as usize), 1, count)
            })
        };
        let place = |index: usize| (index / T::PER_VECTOR % TEAMS as usize, index % T::PER_VECTOR);
        let mut logits = array::from_fn(|index| vectors[place(index).0].get(place(index).1));
        if !is_whole || self.segments.bitmask.is_some() {
            thread::keep_branch();
            let is_allowed = |(vector, i): (usize, usize)| allowed[vector] >> i & 1 == 1;
            logits = array::from_fn(|i| if is_allowed(place(i)) { logits[i] } else { f32::NEG_INFINITY });
        }
        logits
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
