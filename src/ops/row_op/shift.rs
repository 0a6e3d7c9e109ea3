//! Plans the copies of a norm's weight and bias that peeled rows read.

use ferrokern_kernels::parts::row_op::RowParams;
use ferrokern_kernels::parts::row_op::shift::{Params, SHIFT};
use ferrokern_kernels::parts::schedule::NAIVE_THREADS;
use ferrokern_simt::Address;

use crate::ops::Launcher;
use crate::ops::launcher::bits_of;
use crate::{Float, Result};

/// Elements from one copy to the next. Each starts one element earlier within 16 bytes than the one before.
fn stride<T: Float>(len: usize) -> usize {
    (len + 1).next_multiple_of(T::PER_VECTOR) - 1
}

/// The scratch memory for the copies of the weight, or of the bias.
pub fn bytes<T: Float>(len: usize) -> usize {
    16 * (stride::<T>(len) + 1)
}

/// Queues the copies, which must fit the scratch memory, and has `rows` read those.
pub fn affine<T: Float>(launcher: &mut Launcher, rows: &mut RowParams) -> Result<()> {
    let (sources, len, stride) = (rows.affine, rows.columns, stride::<T>(rows.columns));
    if !sources[0].is_some() {
        return Ok(());
    }
    let scratch = launcher.scratch().0;
    let target =
        |i: usize| Address(if sources[i].is_some() { scratch + (i * bytes::<T>(len)) as u64 } else { 0 });
    (rows.affine, rows.affine_stride) = ([0, 1].map(target), stride as u32);
    let launch = launcher.blocks_of(&SHIFT, bits_of::<T>(), len.div_ceil(NAIVE_THREADS as usize));
    // SAFETY: the sources are checked views of `len` elements, and the copies fit the scratch memory.
    unsafe { launcher.launch(launch, &Params { sources, targets: rows.affine, len, stride }) }
}
