//! The grid of tiles and the split of K, for the kernels that decode the weights in registers.

use ferrokern_kernels::gemm::int4::{STEP_UNITS, UNIT};
use ferrokern_kernels::gemm::{Counts, Problem};

use crate::Properties;
use crate::ops::gemm::split_k::scratch_row;

/// A shorter split would spend more on its start and on the second kernel than it gains.
const LEAST_SPLIT_STEPS: usize = 4;

/// The product in tiles of `rows` by `columns`, split so as to give each SM up to `blocks_per_sm`.
pub fn counts(
    problem: &Problem,
    [rows, columns]: [u32; 2],
    blocks_per_sm: usize,
    device: &Properties,
) -> Counts {
    let grid = [problem.a.rows.div_ceil(rows as usize), problem.b.rows.div_ceil(columns as usize)];
    let steps = problem.k.div_ceil(STEP_UNITS as usize * UNIT);
    let splits =
        splits(problem, blocks_per_sm * device.sm_count as usize / (grid[0] * grid[1]), steps, device);
    // The tiles of a column run together, and share its weights in L2.
    Counts { batches: 1, splits, grid, group_rows: grid[0], steps }
}

/// Up to `most`, with none of them empty.
fn splits(problem: &Problem, most: usize, steps: usize, device: &Properties) -> usize {
    let (epilogue, columns) = (&problem.epilogue, problem.b.rows);
    let with_room = device.scratch_bytes() / (4 * epilogue.rows * scratch_row(columns));
    let wanted = most.min(steps / LEAST_SPLIT_STEPS).min(with_room);
    // The split-K reduction reads the gates and the values in aligned pairs.
    let halves_are_pairs = !epilogue.gated || epilogue.columns.is_multiple_of(2);
    if wanted > 1 && halves_are_pairs { steps.div_ceil(steps.div_ceil(wanted)) } else { 1 }
}
