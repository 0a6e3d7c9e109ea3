//! Launches the naive product.

use ferrokern_kernels::gemm::{self, Scaled, naive, scaled};
use ferrokern_kernels::parts::divisor::Divisor;

use super::problem::Call;
use crate::ops::Launcher;
use crate::{Float, Result};

pub fn launch<T: Float>(call: &Call, launcher: &mut Launcher) -> Result<()> {
    // SAFETY: the parameters describe the checked views, and a temporary that holds every sum.
    launch_with::<T>(call, launcher, |plain, elements, launcher| unsafe {
        match call.scaling {
            None => launcher.launch(launcher.threads::<T, _>(&gemm::NAIVE_PRODUCT, elements), &plain),
            Some(scaling) => launcher.launch(
                launcher.threads::<f32, _>(&scaled::NAIVE_PRODUCT, elements),
                &Scaled { plain, scaling },
            ),
        }
    })
}

/// Has `store_product` launch the kernel for `a · bᵀ`, given its parameters and its number of elements. Then launches
/// the epilogue.
pub fn launch_with<T: Float>(
    call: &Call,
    launcher: &mut Launcher,
    store_product: impl Fn(naive::Params, usize, &mut Launcher) -> Result<()>,
) -> Result<()> {
    let problem = call.problem();
    let (rows, columns, divisor) =
        (problem.matrices() * problem.a.rows, problem.epilogue.columns, Divisor::<usize>::new);
    let product = launcher.temporary(&[rows, problem.b.rows])?;
    let params = |columns| naive::Params {
        problem,
        product,
        inner_batches: divisor(problem.batches[1]),
        rows: divisor(problem.a.rows),
        columns: divisor(columns),
    };
    store_product(params(problem.b.rows), rows * problem.b.rows, launcher)?;
    // SAFETY: the problem describes the checked views, and the temporary holds every sum.
    unsafe {
        launcher.launch(launcher.threads::<T, _>(&gemm::NAIVE_EPILOGUE, rows * columns), &params(columns))
    }
}
