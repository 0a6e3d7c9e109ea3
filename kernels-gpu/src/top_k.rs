//! The largest logits of each row, in order.
//!
//! One kernel finds the largest of each segment of a row. A second holds those in its threads, and takes the largest of
//! them k times. Each time, one warp reads that segment again for the logit's column, and for its next largest.

use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Address, Float, bf16, f16, kernels, thread};

use crate::parts::faults::{Faults, culprits};
use crate::parts::functions::{exp, ln};
use crate::parts::reduce::{Partials, Reduce, WarpReduce, for_flagged_lanes};
use crate::parts::schedule::{NAIVE_THREADS, thread_items};
use crate::parts::segments::{Active, Logits, MAX_SEGMENTS, SCAN_WARPS, Segments, segment_of, store_summary};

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

impl Summary {
    /// The whole warp calls this, with the segment's `top`. The mass is zero unless it `normalizes`.
    pub(crate) fn new<T: Float>(logits: &Logits<T>, segment: u32, top: f32, normalizes: bool) -> Self {
        let add = |sum, logit| sum + weight(logit, top);
        Self {
            top,
            mass: if normalizes { WarpReduce::sum(logits.fold_padded(segment, 0.0, add)) } else { 0.0 },
        }
    }
}

/// A number that is higher for a larger logit, and among equal ones for the first. NaN is the largest. None is 0
/// or `u64::MAX`.
fn rank(logit: f32, id: u32) -> u64 {
    // Adding zero makes -0 equal to 0.
    let bits = if logit.is_nan() { 0x7fc0_0000 } else { (logit + 0.0).to_bits() };
    u64::from(if bits >> 31 == 1 { !bits } else { bits | 1 << 31 }) << 32 | u64::from(!id)
}

fn logit_of(rank: u64) -> f32 {
    let key = (rank >> 32) as u32;
    f32::from_bits(if key >> 31 == 1 { key << 1 >> 1 } else { !key })
}

/// A segment may be all -∞. With +∞ the sum is NaN, as in `Softmax`.
fn weight(logit: f32, top: f32) -> f32 {
    exp(logit - if top == f32::NEG_INFINITY { 0.0 } else { top })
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
        self.indices.of().at(row * self.index_stride + place as usize).store(!(rank as u32));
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
    params.segments.scan(|row, segment, item| {
        let logits = params.segments.row::<T>(row);
        let summary = Summary::new(&logits, segment, logits.largest(segment), params.normalizes);
        store_summary(params.segments.summaries, item, summary);
    });
}

fn pick<T: Float, const WARPS: u32>(params: &Params) {
    thread::await_inputs();
    let (row, is_first) = (params.segments.block_row(), thread::index() == 0);
    if params.active.is_idle(row) {
        return;
    }
    let mine = params.segments.own_summary::<_, WARPS>(Summary { top: f32::NEG_INFINITY, mass: 0.0 });
    let (mut top, mut log_mass) = (0.0, 0.0);
    if params.normalizes {
        top = Reduce::<WARPS>::max_or_nan(mine.top);
        log_mass = ln(Reduce::<WARPS>::sum(mine.mass * weight(mine.top, top)));
    }
    let value = |logit: f32| logit - top - log_mass;
    // A segment's number breaks ties as its columns would. Segments past the last lose every tie.
    let segment = segment_of::<WARPS>(warp::lane());
    let (mut standing, mut taken) = (rank(mine.top, segment), u64::MAX);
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
    if is_first {
        params.store_chosen::<T>(row, value);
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
    /// A warp for each segment, which computes its [`Summary`].
    pub static SCAN: Params = top_k_scan<T in [f16, bf16, f32]> {
        body: scan::<T>, targets: Both, threads: SCAN_WARPS * LANES, blocks_per_sm: 8, shared_bytes: 0,
    }
    /// A block for each row, with a thread for each segment.
    pub static PICK: Params = top_k_pick<T in [f16, bf16, f32]> {
        body: pick::<T, { MAX_SEGMENTS / LANES }>, targets: Both, threads: MAX_SEGMENTS, blocks_per_sm: 1,
        shared_bytes: size_of::<Partials>(),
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
