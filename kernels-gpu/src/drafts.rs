//! Verifies draft tokens by rejection sampling (Leviathan and others, 2023).
//!
//! A draft stands with probability min(1, p / q). The first that falls is replaced by a draw from max(p - q, 0), and if
//! none does, one more token is drawn from p. That draw is a Gumbel argmax, as in [`sample`](crate::sample).

use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Address, Float, bf16, f16, kernels, thread};

use crate::parts::faults::{Faults, culprits};
use crate::parts::functions::ln;
use crate::parts::reduce::{Candidate, Partials, Reduce};
use crate::parts::schedule::{NAIVE_THREADS, thread_items};
use crate::parts::segments::Active;
use crate::sample::random::{Draw, gumbel};

culprits! {
    op: "VerifyDrafts";
    Drafts: i32 = "drafts", "numbers of columns of the probabilities, or -1";
    Target: f32 = "probabilities", "rows of finite numbers that are not negative, and not all 0";
    Proposed: f32 = "draft_probabilities", "finite numbers that are not negative";
}

const THREADS: u32 = LANES * LANES;
/// The counter of the word that decides on a draft. No token's noise has it.
pub const VERDICT_QUAD: u32 = u32::MAX;

/// Rows of probabilities, for each position of each sequence.
#[derive(Clone, Copy, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Distributions {
    pub address: Address,
    pub strides: [usize; 2],
}

impl Distributions {
    fn at<T: Float>(&self, row: usize, position: u32, id: u32) -> f32 {
        let start = row * self.strides[0] + position as usize * self.strides[1];
        self.address.of::<T>().at(start + id as usize).load().to_f32()
    }
}

/// The parameters of both kernels.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub target: Distributions,
    /// If null, each draft had probability 1.
    pub proposed: Distributions,
    /// The sequences of this launch are `rows` from `first_row`.
    pub first_row: usize,
    pub rows: usize,
    pub columns: u32,
    /// The most drafts of a sequence.
    pub positions: u32,
    pub drafts: Address,
    pub draft_stride: usize,
    pub seed: u64,
    /// Two words for each sequence, or null.
    pub row_seeds: Address,
    pub offsets: Address,
    pub active: Active,
    pub tokens: Address,
    pub token_stride: usize,
    pub faults: Faults,
}

/// Where a sequence's drafts end.
#[derive(Clone, Copy)]
struct End {
    row: usize,
    position: u32,
    /// The draft there: one that was rejected, or else a bad one or -1.
    draft: u32,
    draw: Draw,
}

/// The winner of a draw so far, and 0 or the bits of a bad probability, with 1 above them for q and 2 for p.
type Progress = (Candidate, u64);

impl Params {
    fn draft(&self, row: usize, position: u32) -> u32 {
        self.drafts.of().at(row * self.draft_stride + position as usize).load()
    }

    fn proposed<T: Float>(&self, end: &End, id: u32) -> f32 {
        if end.draft >= self.columns {
            0.0
        } else if self.proposed.address.is_some() {
            self.proposed.at::<T>(end.row, end.position, id)
        } else {
            f32::from(id == end.draft)
        }
    }

    /// An idle sequence gets no token, which one thread `stores`.
    fn skips(&self, row: usize, stores: bool) -> bool {
        let is_idle = self.active.is_idle(row);
        for index in 0..if is_idle && stores { self.positions as usize + 1 } else { 0 } {
            self.tokens.of().at(row * self.token_stride + index).store(u32::MAX);
        }
        is_idle
    }

    fn accept<T: Float>(&self, row: usize) -> End {
        let draw = Draw { seed: self.seed, row: row as u64, offset: self.offsets.of().at(row).load() };
        let draw = draw.seeded(self.row_seeds);
        let mut end = End { row, position: 0, draft: u32::MAX, draw };
        while end.position < self.positions {
            end.draft = self.draft(row, end.position);
            if end.draft >= self.columns {
                break;
            }
            let uniform = (end.draw.words(VERDICT_QUAD)[0] >> 8) as f32 / (1 << 24) as f32;
            let (p, q) =
                (self.target.at::<T>(row, end.position, end.draft), self.proposed::<T>(&end, end.draft));
            // A bad probability ends the drafts, so that the draw finds it.
            if !(is_probability(p) && is_probability(q) && uniform * q < p) {
                break;
            }
            (end.position, end.draft, end.draw.offset) =
                (end.position + 1, u32::MAX, end.draw.offset.wrapping_add(1));
        }
        end
    }

    /// Draws among every `stride`th four tokens from `quad`, in proportion to p - `share` · q where that is positive.
    fn draw<T: Float>(&self, end: &End, share: f32, mut quad: u32, stride: u32) -> Progress {
        let (mut best, mut bad) = (Candidate::NONE, 0);
        while quad < self.columns.div_ceil(4) {
            let words = end.draw.words(quad);
            for i in 0..4 {
                let id = (4 * quad + i as u32).min(self.columns - 1);
                let (p, q) = (self.target.at::<T>(end.row, end.position, id), self.proposed::<T>(end, id));
                let fault = |code: u64, it: f32| {
                    if is_probability(it) { 0 } else { code << 32 | u64::from(it.to_bits()) }
                };
                bad = bad.max(fault(2, p)).max(fault(1, q));
                if id == 4 * quad + i as u32 && is_probability(p) && p - share * q > 0.0 {
                    // `ln` takes only normal numbers, and a common factor changes no winner.
                    let weight = (p - share * q) * (1 << 24) as f32;
                    best = best.or(Candidate { score: ln(weight) + gumbel(words[i]), id });
                }
            }
            quad += stride;
        }
        (best, bad)
    }

    /// `draw` takes the share of q. Rounding can leave nothing of p - q, and then the token is drawn from p.
    fn last_token(draw: impl Fn(f32) -> Progress) -> Progress {
        let mut share = 1.0;
        loop {
            let progress = draw(share);
            if progress.0.id != Candidate::NONE.id || share == 0.0 {
                return progress;
            }
            share = thread::opaque(0.0);
        }
    }

    fn store(&self, end: &End, (best, bad): Progress) {
        let End { row, position, draft, draw } = *end;
        let has_token = best.id != Candidate::NONE.id;
        if draft >= self.columns && draft != u32::MAX {
            self.faults.report(Culprit::Drafts, row, draft);
        } else if bad != 0 || !has_token {
            self.faults.report(
                if bad >> 32 == 1 { Culprit::Proposed } else { Culprit::Target },
                row,
                bad as u32,
            );
        }
        let tokens = self.tokens.of().at(row * self.token_stride);
        for index in 0..self.positions + 1 {
            tokens.at(index as usize).store(if index < position { self.draft(row, index) } else { u32::MAX });
        }
        tokens.at(position as usize).store(if has_token { best.id } else { 0 });
        self.offsets.of().at(row).store(draw.offset.wrapping_add(1));
    }
}

fn is_probability(value: f32) -> bool {
    (0.0..f32::INFINITY).contains(&value)
}

/// Every thread decides on the drafts alike. The draw's reductions keep the first from moving the offset on too soon.
fn tuned<T: Float>(params: &Params) {
    thread::await_inputs();
    let row = params.first_row + thread::block() as usize;
    if params.skips(row, thread::index() == 0) {
        return;
    }
    let end = params.accept::<T>(row);
    let progress = Params::last_token(|share| {
        let (best, bad) = params.draw::<T>(&end, share, thread::index(), THREADS);
        (Reduce::<LANES>::best(best), Reduce::<LANES>::highest(bad))
    });
    if thread::index() == 0 {
        params.store(&end, progress);
    }
}

fn naive<T: Float>(params: &Params) {
    for row in thread_items(params.rows) {
        if params.skips(row, true) {
            continue;
        }
        let end = params.accept::<T>(row);
        params.store(&end, Params::last_token(|share| params.draw::<T>(&end, share, 0, 1)));
    }
}

kernels! {
    /// A block for each sequence.
    pub static TUNED: Params = verify_drafts<T in [f16, bf16, f32]> {
        body: tuned::<T>, targets: Both, threads: THREADS, blocks_per_sm: 1, shared_bytes: size_of::<Partials>(),
    }
    /// A thread for each sequence.
    pub static NAIVE: Params = verify_drafts_naive<T in [f16, bf16, f32]> {
        body: naive::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
