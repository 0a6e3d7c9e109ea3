use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::schedule::NAIVE_THREADS;
use ferrokern_kernels::transpose::{Matrices, NAIVE, Params, SIDE_BYTES, TUNED};
use ferrokern_simt::Kernel;

use crate::ops::Launcher;
use crate::ops::axes::{Leading, placed, stride_of};
use crate::{Element, Result, View};

pub fn tuned<T: Element, const R: usize>(
    input: View<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    launch(&TUNED, SIDE_BYTES as usize / size_of::<T>(), 1, [input, output], launcher)
}

pub fn naive<T: Element, const R: usize>(
    input: View<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
) -> Result<()> {
    launch(&NAIVE, 1, NAIVE_THREADS as usize, [input, output], launcher)
}

/// `kernel` takes squares of `side` elements, `per_block` at a time.
fn launch<T: Element, const R: usize>(
    kernel: &Kernel<Params>,
    side: usize,
    per_block: usize,
    views: [View<T, R>; 2],
    launcher: &mut Launcher,
) -> Result<()> {
    let shape = views[0].shape();
    let (leading, rows, columns) =
        (Leading::new(&shape[..R - 2], views.map(Some).map(placed)), shape[R - 2], shape[R - 1]);
    let [input, output] = [0, 1].map(|i| {
        let (starts, row_stride) = (leading.tensors[i], stride_of(views[i], R - 2));
        let wide = starts.is_aligned::<T>()
            && [row_stride, views[i].shape()[R - 1]].iter().all(|n| n.is_multiple_of(T::PER_PACKET));
        Matrices { starts, row_stride, wide }
    });
    let [items_down, items_across] = [rows, columns].map(|size| Divisor::<usize>::new(size.div_ceil(side)));
    let params = Params { input, output, batches: leading.space(), rows, columns, items_down, items_across };
    let blocks = params.items().div_ceil(per_block);
    let launch = match size_of::<T>() {
        2 => launcher.blocks::<u16, _>(kernel, blocks),
        _ => launcher.blocks::<u32, _>(kernel, blocks),
    };
    // SAFETY: the parameters describe the checked views.
    unsafe { launcher.launch(launch, &params) }
}
