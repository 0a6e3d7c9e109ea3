//! From a row's sums to its output: the sink, the normalisation, the log-sum-exp, or else a split's partial result.

use core::f32::consts::LOG2_E;

use ferrokern_simt::math::exp2;
use ferrokern_simt::mma::AccFragment;
use ferrokern_simt::{Float, Global, warp};

use super::Problem;
use super::products::{column, column_offset};
use super::scoring::Row;
use super::sequences::Sequence;
use super::softmax::{self, log_sum_exp, normalizer, sink_weight};
use super::work::Split;
use crate::parts::functions::ln;
use crate::parts::vectors::opaque_pointer;

/// The `f32`s in a row's partial result: its accumulator, then its max and sum, padded to 16 bytes.
///
/// The padding is written too, since L2 must fetch from memory a sector that is read when only partly written.
pub const fn partial_len(value_dim: u32) -> u32 {
    value_dim + 4
}

/// This lane's upper and lower row of a warp tile, each with whether it is real.
pub(super) type Rows = [(Row, bool); 2];

impl Problem {
    /// Returns what a finished row must be multiplied by, given its max and the sum of its weights. If `stores_lse`,
    /// it also stores the log-sum-exp, where that was asked for.
    pub(super) fn finish_row<T: Float>(
        &self,
        totals @ [max, total]: [f32; 2],
        (sequence, row): (&Sequence, Row),
        stores_lse: bool,
    ) -> f32 {
        let scale_log2 = self.scoring.scale_log2;
        let sink = if self.sinks.is_some() {
            self.sinks.of().at(row.head as usize).load()
        } else {
            f32::NEG_INFINITY
        };
        if self.lse.address.is_some() && stores_lse {
            let lse = log_sum_exp::<T>(totals, scale_log2);
            self.lse.row(sequence, row).store(if self.sinks.is_some() {
                log_add_exp(lse, sink)
            } else {
                lse
            });
        }
        normalizer(if self.sinks.is_some() { total + sink_weight::<T>(sink, max, scale_log2) } else { total })
    }

    /// The partial result of `head` in `slot`.
    pub(super) fn partial(&self, slot: u32, head: u32) -> Global<f32> {
        let index = slot as usize * self.heads.value() as usize + head as usize;
        self.partials.of().at(index * partial_len(self.value_dim) as usize)
    }

    /// Where a split leaves the partial result of `row`.
    pub(super) fn partial_of(&self, split: &Split, row: Row) -> Global<f32> {
        self.partial(split.slot + (row.query - split.query) * split.splits, row.head)
    }

    /// Stores the partial results of a warp tile, over a cache of `C`.
    pub(super) fn store_partials<C>(
        &self,
        split: &Split,
        acc: &[AccFragment],
        totals: [[f32; 2]; 2],
        rows: Rows,
    ) {
        for half in 0..2 {
            let (row, is_real) = rows[half];
            let partial = opaque_pointer(self.partial_of(split, row));
            self.for_each_pair::<C>(acc, half, is_real, |column, pair| partial.at(column).cast().store(pair));
            if is_real && warp::lane() & 2 == 0 {
                partial.at((self.value_dim + warp::lane() % 2 * 2) as usize).cast().store(totals[half]);
            }
        }
    }

    /// Normalises a warp tile that has seen all its keys, and stores its log-sum-exp.
    pub(super) fn normalize<T: Float>(
        &self,
        sequence: &Sequence,
        acc: &mut [AccFragment],
        totals: [[f32; 2]; 2],
        rows: Rows,
    ) {
        let factor = |half: usize| {
            self.finish_row::<T>(
                totals[half],
                (sequence, rows[half].0),
                rows[half].1 && warp::lane().is_multiple_of(4),
            )
        };
        softmax::normalize(acc, [factor(0), factor(1)]);
    }

    /// Rounds a normalised warp tile straight into the output.
    pub(super) fn store_output<T: Float, C>(
        &self,
        sequence: &Sequence,
        acc: &[AccFragment],
        rows: Rows,
        is_aligned: bool,
    ) {
        for half in 0..2 {
            let (start, is_real) =
                (opaque_pointer(self.output.row::<T>(sequence, rows[half].0)), rows[half].1);
            if is_aligned {
                self.for_each_pair::<C>(acc, half, is_real, |column, pair| match size_of::<T>() {
                    2 => start.at(column).cast().store(T::to_word(|i| pair[i])),
                    _ => start.at(column).cast().store(pair),
                });
            } else {
                self.for_each_pair::<C>(acc, half, is_real, |column, pair| {
                    (0..2).for_each(|i| start.at(column + i).store(T::from_f32(pair[i])))
                });
            }
        }
    }

    /// Visits this lane's pairs of the upper or lower row, each with its column.
    fn for_each_pair<C>(
        &self,
        acc: &[AccFragment],
        half: usize,
        is_real: bool,
        visit: impl Fn(usize, [f32; 2]),
    ) {
        let first = column::<C>(0);
        let columns = if is_real { self.value_dim.saturating_sub(first) } else { 0 };
        for tile in 0..acc.len() {
            let offset = column_offset::<C>(tile);
            if offset < columns {
                visit(first as usize + offset as usize, [acc[tile][2 * half], acc[tile][2 * half + 1]]);
            }
        }
    }
}

/// `ln(exp(a) + exp(b))`.
fn log_add_exp(a: f32, b: f32) -> f32 {
    let gap = if a == b { 0.0 } else { (a - b).abs() };
    a.max(b) + ln(1.0 + exp2(-gap * LOG2_E))
}
