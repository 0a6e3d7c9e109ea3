//! Latent attention (MLA): keys of up to 576, whose first columns are also the values.
//!
//! A key is loaded once and serves both products. A row's output is too wide for the registers of the lanes that hold
//! its scores, so both kernels divide its columns among several warps. Each takes decodes, drafts and chunks alike.

pub mod portable;
pub mod sm90;

use ferrokern_simt::Half;
use ferrokern_simt::mma::AccFragment;

use super::loader::{KvLoader, Side};
use super::products::{column, column_offset};
use super::work::Work;
use super::{Params, softmax};
use crate::parts::fragment;
use crate::parts::vectors::opaque_pointer;

/// The widest key.
pub const KEY_DIM: u32 = 576;
/// The widest value.
pub const VALUE_DIM: u32 = 512;

impl Params {
    fn loader<'a>(&'a self, work: &'a Work) -> KvLoader<'a> {
        KvLoader { problem: &self.problem, sequence: &work.split.sequence, kv_head: work.kv_head }
    }

    /// Stores the warp tile at `origin`, a row of the tile and a column of the output: as a partial result if the keys
    /// are split. Its columns are in the order of a product over `C`.
    fn store_columns<T: Half, C>(
        &self,
        work: &Work,
        (acc, origin): (&mut [AccFragment], [u32; 2]),
        totals: [[f32; 2]; 2],
        is_aligned: bool,
    ) {
        let (Self { problem, schedule, .. }, [first_row, first_column]) = (self, origin);
        let rows = [0, 1].map(|half| schedule.real_row(problem, work, first_row + fragment::row(half)));
        // Only the warp with a row's first columns stores its totals or its log-sum-exp.
        let owned = [0, 1].map(|half| (rows[half].0, rows[half].1 && first_column == 0));
        let (sequence, is_split) = (&work.split.sequence, work.split.splits > 1);
        if is_split {
            problem.store_partials::<C>(&work.split, &[], totals, owned);
        } else {
            problem.normalize::<T>(sequence, acc, totals, owned);
        }
        let first = first_column + column::<C>(0);
        for half in 0..2 {
            let (row, is_real) = rows[half];
            let pairs = (&*acc, half, problem.value_dim.saturating_sub(first));
            let partial = opaque_pointer(problem.partial_of(&work.split, row).at(first as usize));
            let output = opaque_pointer(problem.output.row::<T>(sequence, row).at(first as usize));
            match (is_real, is_split, is_aligned) {
                (false, ..) => {}
                (_, true, _) => for_each_pair::<C>(pairs, |at, pair| partial.at(at).cast().store(pair)),
                (.., true) => {
                    for_each_pair::<C>(pairs, |at, [x, y]| output.at(at).cast().store(T::pack(x, y)))
                }
                _ => for_each_pair::<C>(pairs, |at, pair| {
                    (0..2).for_each(|i| output.at(at + i).store(T::from_f32(pair[i])))
                }),
            }
        }
    }

    /// Applies the scale of an FP8 cache to a product with its keys or its values.
    fn dequantize(&self, work: &Work, side: Side, product: &mut [AccFragment]) {
        let scale = self.loader(work).scale(side);
        softmax::for_each(product, |sum, _| *sum *= scale);
    }
}

/// Visits this lane's pairs in the upper or lower `half` of a warp tile, each with its distance from the first, while
/// that is below `columns`.
fn for_each_pair<C>((acc, half, columns): (&[AccFragment], usize, u32), visit: impl Fn(usize, [f32; 2])) {
    for tile in 0..acc.len() {
        if column_offset::<C>(tile) < columns {
            visit(column_offset::<C>(tile) as usize, [acc[tile][2 * half], acc[tile][2 * half + 1]]);
        }
    }
}
