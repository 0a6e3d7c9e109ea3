//! The second kernel of a split product of codes. Splits of `i8` add up as integers, so the tiling changes no bit.

use core::array;

use ferrokern_simt::mma::Sums;
use ferrokern_simt::{Float, thread, warp};

use super::Format;
use crate::gemm::epilogue::{Biases, Corner, combine};
use crate::gemm::finish::{BURST, COLUMNS, Params, TILES, WARPS};
use crate::parts::fragment;
use crate::parts::schedule::every;

pub(super) fn run<T: Float>(super::Params { plain: params, scaling }: &super::Params<Params>) {
    thread::admit_next_kernel();
    let epilogue = &params.epilogue;
    let first = thread::block() as usize * WARPS + warp::index() as usize;
    for item in every(first, thread::blocks() as usize * WARPS, params.strips.count as usize) {
        let place = params.strips.place(item as u32);
        let corner =
            Corner { batch: 0, row: 16 * place.row as usize, column: COLUMNS * place.column as usize };
        thread::await_previous_kernel();
        let rows = scaling.row_scales(epilogue, corner.row);
        let sums = |second: bool| {
            let columns = scaling.column_terms::<T>(epilogue, corner.column, second);
            let mut strip = total(params, corner, second, scaling.format);
            scaling.apply::<T, _>(&mut strip, rows, columns);
            strip
        };
        epilogue.finish::<T, TILES>(sums(false), || sums(true), [Biases::ZERO; 2], corner);
    }
}

/// The sum over the splits of the strip at `corner`, in the first or the `second` half of the columns.
fn total(params: &Params, corner: Corner, second: bool, format: Format) -> [Sums; TILES] {
    let mut window = params.epilogue.window::<f32>(&params.sums, corner, COLUMNS as u32);
    window.corner = window.corner.at(if second { params.epilogue.columns } else { 0 });
    (window.columns, window.aligned) = ((window.columns + 1) & !1, true);
    let add = |sum: f32, term: f32| match format {
        Format::I8 => f32::from_bits(sum.to_bits().wrapping_add(term.to_bits())),
        _ => sum + term,
    };
    let mut total = [[0.0; 4]; TILES];
    for first in every(0, BURST, params.splits) {
        let terms: [_; BURST] = array::from_fn(|i| {
            let mut split = window;
            split.corner = window.corner.at((first + i) * params.sums.batch_stride);
            split.rows = if first + i < params.splits { window.rows } else { 0 };
            fragment::load(split)
        });
        for i in 0..BURST {
            combine(&mut total, terms[i], add);
        }
    }
    total
}
