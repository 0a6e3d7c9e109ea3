//! Cuts rows of logits into segments, for `Sample` and `TopK`.

use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::segments::{MAX_SEGMENTS, SCAN_WARPS, Segments};
use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Address, Kernel};

use super::Launcher;
use super::axes::stride_of;
use crate::{Float, Result, View};

/// All the rows, with no room for their summaries yet.
pub fn of<T: Float>(logits: View<T, 2>) -> Segments {
    let [rows, columns] = logits.shape();
    // The segments do not depend on the number of rows, so a row gives the same bits in any batch.
    let segment_columns =
        columns.div_ceil(MAX_SEGMENTS as usize).next_multiple_of(LANES as usize * T::PER_VECTOR);
    Segments {
        logits: logits.address(),
        row_stride: stride_of(logits, 0),
        first_row: 0,
        rows,
        columns: columns as u32,
        segment_columns: segment_columns as u32,
        per_row: Divisor::<usize>::new(columns.div_ceil(segment_columns)),
        summaries: Address::NULL,
    }
}

/// Launches `scan`, which writes summaries of type `S`, and then each kernel of `by_rows`. They take as many of `all`
/// the rows at a time as have room in the scratch memory.
///
/// # Safety
/// `params` must keep the kernels to the op's operands and to the summaries that it is given.
pub unsafe fn launch<T: Float, S, P: Copy + Send + Sync + 'static>(
    launcher: &mut Launcher,
    all: Segments,
    (scan, by_rows): (&Kernel<P>, &[&Kernel<P>]),
    params: impl Fn(Segments) -> P,
) -> Result<()> {
    let (summaries, per_row) = (launcher.scratch(), all.per_row.value());
    let room = launcher.properties().scratch_bytes() / (per_row * size_of::<S>());
    for first_row in (0..all.rows).step_by(room) {
        let rows = room.min(all.rows - first_row);
        let params = params(Segments { first_row, rows, summaries, ..all });
        let scan = launcher.blocks::<T, _>(scan, (rows * per_row).div_ceil(SCAN_WARPS as usize));
        // SAFETY: these rows' summaries fit the scratch memory, and the caller vouches for the rest.
        unsafe {
            launcher.launch(scan, &params)?;
            for kernel in by_rows {
                launcher.launch(launcher.blocks::<T, _>(kernel, 1).with_blocks(rows as u32), &params)?;
            }
        }
    }
    Ok(())
}
