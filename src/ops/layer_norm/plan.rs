use ferrokern_kernels::layer_norm::{LONG, NAIVE, Params, RAGGED, SHORT, STREAMED, THREAD_COLUMNS};

use super::LayerNorm;
use crate::ops::Launcher;
use crate::ops::axes::{Leading, optional, placed};
use crate::ops::launcher::variant;
use crate::{Float, Result, View};

/// Fewer threads on a row would read less than a 128-byte line of it at a time.
const MIN_ROW_THREADS: usize = 8;

fn params<T: Float, const R: usize>(op: &LayerNorm<T, R>, output: View<T, R>) -> Params {
    let (shape, weight, bias) = (output.shape(), op.weight.address(), optional(op.bias));
    let leading = Leading::new(&shape[..R - 1], [Some(op.input), op.residual, Some(output)].map(placed));
    let ([input, residual, output], columns) = (leading.tensors, shape[R - 1]);
    Params {
        input,
        residual,
        output,
        weight,
        bias,
        space: leading.space(),
        columns,
        inverse_columns: (columns as f64).recip() as f32,
        epsilon: op.epsilon,
        row_threads_log2: 0,
        wide: leading.is_wide::<T>(columns, &[weight, bias]),
    }
}

pub fn tuned<T: Float, const R: usize>(
    op: &LayerNorm<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    let wanted = output.shape()[R - 1].div_ceil(THREAD_COLUMNS).next_power_of_two().max(MIN_ROW_THREADS);
    let threads = |kernel| variant::<Params>(kernel, T::KIND).threads as usize;
    let params = params(op, output);
    let short = if params.wide { &SHORT } else { &RAGGED };
    let kernel = [short, &LONG].into_iter().find(|kernel| wanted <= threads(kernel)).unwrap_or(&STREAMED);
    let row_threads = wanted.min(threads(kernel));
    let params = Params { row_threads_log2: row_threads.ilog2(), ..params };
    let groups = params.space.count.div_ceil(threads(kernel) / row_threads);
    // SAFETY: the parameters describe the checked views.
    unsafe { launcher.launch(launcher.blocks::<T, _>(kernel, groups), &params) }
}

pub fn naive<T: Float, const R: usize>(
    op: &LayerNorm<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    let params = params(op, output);
    // SAFETY: the parameters describe the checked views.
    unsafe { launcher.launch(launcher.threads::<T, _>(&NAIVE, params.space.count), &params) }
}
