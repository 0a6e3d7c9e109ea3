//! The largest logits of each row, in order.
//!
//! One kernel finds the largest of each segment of a row. A second holds those in its threads, and makes a
//! [`shortlist`]. If that fails, it takes the largest of them k times. Each time, one warp reads that segment again for
//! the logit's column, and for its next largest.

use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Address, Float, bf16, f16, kernels, thread};

use crate::parts::faults::{Faults, culprits};
use crate::parts::functions::ln;
use crate::parts::reduce::{Reduce, WarpReduce, for_flagged_lanes};
use crate::parts::schedule::{NAIVE_THREADS, thread_items};
use crate::parts::segments::{Active, MAX_SEGMENTS, SCAN_WARPS, Segments, Totals, segment_of, weight};
use crate::parts::shortlist::{self, id_of, logit_of, rank};

culprits! {
    op: "TopK";
    Chosen: i32 = "chosen", "numbers of columns of the logits";
}

/// The parameters of every kernel here. Strides are those of rows, in elements.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    /// Each has a [`Summary`].
    pub segments: Segments,
    /// At most the number of columns.
    pub k: u32,
    /// Whether the values are log-probabilities.
    pub normalizes: bool,
    pub indices: Address,
    pub index_stride: usize,
    /// `f32`, or null.
    pub values: Address,
    pub value_stride: usize,
    /// An `i32` for each row, and where the value of that column goes. Both may be null.
    pub chosen: [Address; 2],
    /// Idle rows are left as they are.
    pub active: Active,
    pub faults: Faults,
}

/// What a segment holds.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct Summary {
    /// Its largest logit, or NaN if any is.
    top: f32,
    /// The sum of its exponentials, relative to that one's.
    mass: f32,
}

impl From<Totals> for Summary {
    fn from(Totals { top, has_nan, mass }: Totals) -> Self {
        Self { top: if has_nan { f32::NAN } else { top }, mass }
    }
}

impl Params {
    /// The highest rank in a segment that is below `limit`. The whole warp calls this.
    fn highest_below<T: Float>(&self, row: usize, segment: u32, limit: u64) -> u64 {
        let higher =
            |best: u64, logit, id| if rank(logit, id) < limit { best.max(rank(logit, id)) } else { best };
        WarpReduce::highest(self.segments.row::<T>(row).fold(segment, 0, higher))
    }

    /// `value` turns a logit into what is stored.
    fn store(&self, row: usize, place: u32, rank: u64, value: impl Fn(f32) -> f32) {
        self.indices.of().at(row * self.index_stride + place as usize).store(id_of(rank));
        if self.values.is_some() {
            self.values.of().at(row * self.value_stride + place as usize).store(value(logit_of(rank)));
        }
    }

    fn store_chosen<T: Float>(&self, row: usize, value: impl Fn(f32) -> f32) {
        let [ids, values] = self.chosen;
        if ids.is_some() {
            let (id, mut result) = (ids.of::<u32>().at(row).load(), f32::NAN);
            if id < self.segments.columns {
                result = value(self.segments.row::<T>(row).get(id));
            } else {
                self.faults.report(Culprit::Chosen, row, id);
            }
            values.of().at(row).store(result);
        }
    }
}

fn scan<T: Float>(params: &Params) {
    params.segments.scan(|row, run| {
        let totals = params.segments.row::<T>(row).totals(run.clone(), params.normalizes);
        params.segments.store_summaries(row, run, Summary::from(totals));
    });
}

fn pick<T: Float, const WARPS: u32>(params: &Params) {
    thread::await_inputs();
    let row = params.segments.block_row();
    if !params.active.is_idle(row) {
        rank_row::<T, WARPS>(params, row, 0);
    }
}

/// Has the block write its row's results. It may already have `listed` so many of the row's logits.
#[inline(always)]
pub(crate) fn rank_row<T: Float, const WARPS: u32>(params: &Params, row: usize, mut listed: u32) {
    let mine = params.segments.own_summary::<_, WARPS>(Summary { top: f32::NEG_INFINITY, mass: 0.0 });
    let largest = if listed > 0 { logit_of(shortlist::at(0)) } else { Reduce::<WARPS>::max_or_nan(mine.top) };
    let (mut top, mut log_mass) = (0.0, 0.0);
    if params.normalizes {
        (top, log_mass) = (largest, ln(Reduce::<WARPS>::sum(mine.mass * weight(mine.top, largest))));
    }
    let value = |logit: f32| logit - top - log_mass;
    if WARPS > 1 && listed < params.k && !largest.is_nan() {
        listed = shortlist::gather(&params.segments.row::<T>(row), mine.top, params.k);
    }
    if WARPS == 1 || listed < params.k {
        take_one_by_one::<T, WARPS>(params, row, mine.top, value);
    } else if thread::index() < params.k {
        params.store(row, thread::index(), shortlist::at(thread::index()), value);
    }
    if thread::index() == 0 {
        params.store_chosen::<T>(row, value);
    }
}

/// `top` is that of this thread's segment.
#[inline(always)]
fn take_one_by_one<T: Float, const WARPS: u32>(
    params: &Params,
    row: usize,
    top: f32,
    value: impl Fn(f32) -> f32 + Copy,
) {
    // A segment's number breaks ties as its columns would. Segments past the last lose every tie.
    let segment = segment_of::<WARPS>(warp::lane());
    let (mut standing, mut taken) = (rank(top, segment), u64::MAX);
    for place in 0..params.k {
        for_flagged_lanes(standing == Reduce::<WARPS>::highest(standing), |lane| {
            let is_mine = lane == warp::lane();
            let limit =
                [32, 0].map(|shift| u64::from(warp::broadcast((taken >> shift) as u32, lane)) << shift);
            let found = params.highest_below::<T>(row, segment_of::<WARPS>(lane), limit[0] | limit[1]);
            let next = params.highest_below::<T>(row, segment_of::<WARPS>(lane), found);
            if is_mine {
                params.store(row, place, found, value);
                (standing, taken) = (if next == 0 { 0 } else { rank(logit_of(next), segment) }, found);
            }
        });
    }
}

fn naive<T: Float>(params: &Params) {
    let columns = params.segments.columns;
    for row in thread_items(params.segments.rows).filter(|&row| !params.active.is_idle(row)) {
        let logit = |id: u32| params.segments.row::<T>(row).get(id);
        let ranks = || (0..columns).map(|id| rank(logit(id), id));
        let highest_below =
            |limit| ranks().fold(0, |best, rank| if rank < limit { rank.max(best) } else { best });
        let (mut top, mut log_mass, mut best) = (0.0, 0.0, u64::MAX);
        if params.normalizes {
            top = logit_of(highest_below(best));
            log_mass = ln((0..columns).map(|id| f64::from(weight(logit(id), top))).sum::<f64>() as f32);
        }
        for place in 0..params.k {
            best = highest_below(best);
            params.store(row, place, best, |logit| logit - top - log_mass);
        }
        params.store_chosen::<T>(row, |logit| logit - top - log_mass);
    }
}

kernels! {
    /// Computes each segment's [`Summary`].
    pub static SCAN: Params = top_k_scan<T in [f16, bf16, f32]> {
        body: scan::<T>, targets: Both, threads: SCAN_WARPS * LANES, blocks_per_sm: 8, shared_bytes: 0,
    }
    /// A block for each row, with a thread for each segment.
    pub static PICK: Params = top_k_pick<T in [f16, bf16, f32]> {
        body: pick::<T, { MAX_SEGMENTS / LANES }>, targets: Both, threads: MAX_SEGMENTS, blocks_per_sm: 1,
        shared_bytes: size_of::<shortlist::Storage>(),
    }
    /// [`PICK`] with one warp, for rows of up to 32 segments.
    pub static PICK_SHORT: Params = top_k_pick_short<T in [f16, bf16, f32]> {
        body: pick::<T, 1>, targets: Both, threads: LANES, blocks_per_sm: 16, shared_bytes: 0,
    }
    /// A thread for each row.
    pub static NAIVE: Params = top_k_naive<T in [f16, bf16, f32]> {
        body: naive::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
