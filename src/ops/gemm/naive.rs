//! Launches the naive product.

use ferrokern_kernels::gemm::{NAIVE_EPILOGUE, NAIVE_PRODUCT, Problem, naive};
use ferrokern_kernels::parts::divisor::Divisor;

use crate::ops::Launcher;
use crate::{Float, Result};

pub fn launch<T: Float>(problem: Problem, launcher: &mut Launcher) -> Result<()> {
    let Problem { a, b, batches, .. } = problem;
    let product = launcher.temporary(&[batches[0], batches[1], a.rows, b.rows])?;
    for (kernel, columns) in [(&NAIVE_PRODUCT, b.rows), (&NAIVE_EPILOGUE, problem.epilogue.columns)] {
        let sizes = [batches[1], a.rows, columns].map(Divisor::<usize>::new);
        let launch = launcher.threads::<T, _>(kernel, batches[0] * batches[1] * a.rows * columns);
        // SAFETY: the problem describes the checked views, and the temporary holds every sum.
        unsafe { launcher.launch(launch, &naive::Params { problem, product, sizes }) }?;
    }
    Ok(())
}
