//! The naive grouped product, with a thread for each element. Its list has tiles of one row.

use ferrokern_simt::Float;

use super::groups::Params;
use crate::gemm::naive::sum;
use crate::gemm::problem::Problem;
use crate::gemm::schedule::{TileOrigin, Work};
use crate::parts::activation::{clamped_gate, clamped_value};
use crate::parts::schedule::thread_items;

pub(super) fn run<T: Float>(Params { groups, problem: all }: &Params) {
    let columns = all.epilogue.columns;
    for item in thread_items(groups.list.len as usize * columns) {
        let (tile, column) = (item / columns.max(1), item % columns.max(1));
        let entry = groups.list.entry(tile as u32);
        if !groups.has(entry) {
            continue;
        }
        let row = entry.rows[0].saturating_add(entry.cut()[0]).min(entry.rows[1] - 1) as usize;
        let (origin, batch) = (TileOrigin { batch: [0; 2], row, column }, [entry.group as usize, 0]);
        let work = Work {
            origin,
            batch,
            first_step: 0,
            steps: 0,
            end_row: row + 1,
            height: 1,
            gather: groups.gather,
        };
        let problem @ Problem { epilogue, .. } = groups.problem(all, work);
        let (mut result, limit) = ([0.0], epilogue.gate_limit);
        for half in 0..1 + usize::from(epilogue.gated) {
            let column = half * columns + column;
            let bias = if epilogue.bias.is_some() {
                epilogue.bias.of::<T>().at(column).load().to_f32()
            } else {
                0.0
            };
            let value = sum::<T>(&problem, batch, groups.gather.source(row), column) + bias;
            if half == 0 {
                result = [value];
                epilogue.activation.apply(&mut result);
            } else if limit > 0.0 {
                result = [clamped_gate(result[0], limit) * clamped_value(value, limit)];
            } else {
                result[0] *= value;
            }
        }
        epilogue.window::<T>(&epilogue.output, origin, 1).origin.store(T::from_f32(result[0]));
    }
}
