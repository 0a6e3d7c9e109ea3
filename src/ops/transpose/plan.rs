use arrayvec::ArrayVec;
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::schedule::NAIVE_THREADS;
use ferrokern_kernels::transpose::{ALIGNED, GENERAL, Lines, Matrices, NAIVE, Params, Tiling, side};
use ferrokern_simt::Address;

use crate::ops::Launcher;
use crate::ops::axes::Leading;
use crate::ops::cast::copy_rows;
use crate::ops::launcher::bits_of;
use crate::tensor::MAX_RANK;
use crate::{Element, Result, View};

/// The bytes of a tile of the general kernel. On an H200, half or twice as many cost some shapes 7 to 20%.
const TILE_BYTES: usize = 16 << 10;
/// The bytes of a tile's line in a large input. Shorter lines waste some of the lanes that take them,
/// so they are merged where they can be.
const RUN_BYTES: usize = 128;

/// An axis of the copy: its size, and its stride in the input and in the output.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    strides: [usize; 2],
}

const UNIT: Axis = Axis { size: 1, strides: [0; 2] };

pub fn transpose<T: Element, const R: usize>(
    input: View<T, R>,
    launcher: &mut Launcher,
    output: View<T, R>,
    naive: bool,
) -> Result<()> {
    let mut order = std::array::from_fn(|axis| axis);
    order.swap(R - 2, R - 1);
    permute(input, order, launcher, output, naive)
}

/// Unless it keeps the last axis, a permutation is a batch of transposes.
pub fn permute<T: Element, const R: usize>(
    input: View<T, R>,
    order: [usize; R],
    launcher: &mut Launcher,
    output: View<T, R>,
    naive: bool,
) -> Result<()> {
    let source = input.permute(order)?;
    if order[R - 1] == R - 1 {
        return copy_rows(source, launcher, output, naive);
    }
    // Outermost first, without those of size 1, and joined where they are contiguous on both sides.
    let mut axes = ArrayVec::<Axis, MAX_RANK>::new();
    let (mut rows_at, mut columns_at) = (None, None);
    for axis in (0..R).filter(|&axis| output.shape()[axis] > 1) {
        let (size, strides) = (output.shape()[axis], [source.strides()[axis], output.strides()[axis]]);
        match axes.last_mut() {
            Some(outer) if outer.strides == strides.map(|stride| stride * size) => {
                *outer = Axis { size: outer.size * size, strides };
            }
            _ => axes.push(Axis { size, strides }),
        }
        match strides {
            [_, 1] => rows_at = Some(axes.len() - 1),
            [1, _] => columns_at = Some(axes.len() - 1),
            _ => {}
        }
    }
    if R <= 4 && rows_at.is_some_and(|at| axes[at].strides[0] == 1) && axes.len() == 1 {
        let len = [output.len()];
        return copy_rows(source.reshape(len)?, launcher, output.reshape(len)?, naive);
    }
    let [rows, columns] = [rows_at, columns_at].map(|at| at.map_or(UNIT, |at| axes[at]));
    let is_batch = |at: &usize| ![rows_at, columns_at].contains(&Some(*at));
    let batch: ArrayVec<_, MAX_RANK> = (0..axes.len()).filter(is_batch).map(|at| axes[at]).collect();
    let mut params = params::<T>(rows, columns, &batch, [source.address(), output.address()], naive);
    let (kind, sizes, side) = (bits_of::<T>(), [rows.size, columns.size], side::<T>() as usize);
    let is_aligned = [params.input.lines, params.output.lines] == [Lines::Aligned; 2];
    let launch = if naive {
        launcher.blocks_of(&NAIVE, kind, params.items().div_ceil(NAIVE_THREADS as usize))
    } else if is_aligned && size_of::<T>() > 1 && sizes.iter().all(|&size| size >= side) {
        [params.items_down, params.items_across] =
            sizes.map(|size| Divisor::<usize>::new(size.div_ceil(side)));
        launcher.blocks_of(&ALIGNED, kind, params.items())
    } else {
        launcher.blocks_of(&GENERAL, kind, params.items()).with_shared_bytes(params.tiling.bytes)
    };
    // SAFETY: the parameters describe the checked views.
    unsafe { launcher.launch(launch, &params) }
}

/// The input is contiguous along `columns`, and the output along `rows`.
fn params<T: Element>(
    rows: Axis,
    columns: Axis,
    batch: &[Axis],
    addresses: [Address; 2],
    naive: bool,
) -> Params {
    let axis = |i: usize| batch.get(i).copied().unwrap_or(UNIT);
    let sizes = [0, 1, 2].map(|i| axis(i).size);
    let leading =
        Leading::new(&sizes, [0, 1].map(|side| (addresses[side], [0, 1, 2].map(|i| axis(i).strides[side]))));
    let [input, output] = [(0, rows, columns), (1, columns, rows)].map(|(side, across, along)| {
        let (starts, row_stride, line_bytes) =
            (leading.tensors[side], across.strides[side], along.size * size_of::<T>());
        let aligned = starts.is_aligned::<T>()
            && [row_stride, along.size].iter().all(|n| n.is_multiple_of(T::PER_VECTOR));
        let packed = row_stride == along.size || across.size == 1;
        // Merged lines are not padded against bank conflicts. An aligned input gains more from padding than from
        // merging.
        let lines = match side {
            0 if aligned => Lines::Aligned,
            _ if packed && line_bytes < RUN_BYTES => Lines::Merged,
            _ if aligned => Lines::Aligned,
            _ => Lines::Ragged,
        };
        Matrices { starts, row_stride, lines }
    });
    let sides = [input.lines, output.lines];
    let tiling = Tiling::new::<T>(tile_shape::<T>([rows.size, columns.size], sides), input.row_stride, sides);
    let items = match naive {
        true => [rows.size, columns.size],
        false => [
            (rows.size + tiling.halo.saturating_sub(1) as usize).div_ceil(tiling.rows as usize),
            columns.size.div_ceil(tiling.columns as usize),
        ],
    };
    let [items_down, items_across] = items.map(Divisor::<usize>::new);
    Params {
        input,
        output,
        batches: leading.space(),
        rows: rows.size,
        columns: columns.size,
        items_down,
        items_across,
        tiling,
    }
}

/// The rows and columns of a tile: square in a large matrix, and otherwise long along the matrix's long side.
fn tile_shape<T: Element>([rows, columns]: [usize; 2], [input, output]: [Lines; 2]) -> [u32; 2] {
    let (size, whole, run) = (size_of::<T>(), T::PER_VECTOR, RUN_BYTES / size_of::<T>());
    let halo = if output == Lines::Ragged { Tiling::halo::<T>() as usize } else { 0 };
    let all_rows =
        if output == Lines::Merged { rows } else { (rows + halo.saturating_sub(1)).next_multiple_of(run) };
    let tile_columns = match input {
        Lines::Merged => columns,
        _ => {
            columns.next_multiple_of(whole).min((TILE_BYTES / (all_rows + halo)).max(RUN_BYTES) / 16 * whole)
        }
    };
    // A narrow row takes more room for its padding than for its elements.
    let row_bytes = (tile_columns * size).max(if input == Lines::Ragged { 64 } else { 1 });
    let tile_rows = if output == Lines::Merged {
        rows
    } else {
        all_rows.min((TILE_BYTES / row_bytes / run).max(1) * run)
    };
    [tile_rows as u32, tile_columns as u32]
}
