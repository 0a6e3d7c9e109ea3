//! The split-K reduction for 8-bit operands. Splits of `i8` add up as integers, so the tiling changes no bit.

use ferrokern_simt::{Float, thread, warp};

use crate::gemm::epilogue::{Biases, TileOrigin};
use crate::gemm::scaling::{Format, Scaled};
use crate::gemm::split_k::{COLUMNS, Params, TILES, WARPS, total};
use crate::parts::schedule::every;

pub(super) fn run<T: Float>(Scaled { plain: params, scaling }: &Scaled<Params>) {
    thread::admit_next_kernel();
    let epilogue = &params.epilogue;
    let add = |sum: f32, term: f32| match scaling.format {
        Format::I8 => f32::from_bits(sum.to_bits().wrapping_add(term.to_bits())),
        _ => sum + term,
    };
    let first = thread::block() as usize * WARPS + warp::index() as usize;
    for item in every(first, thread::blocks() as usize * WARPS, params.warp_tiles.count as usize) {
        let place = params.warp_tiles.place(item as u32);
        let origin = TileOrigin {
            batch: [0; 2],
            row: 16 * place.row as usize,
            column: COLUMNS * place.column as usize,
        };
        thread::await_previous_kernel();
        let rows = scaling.row_scales(epilogue, origin.row);
        let acc = |second: bool| {
            let columns = scaling.scale_and_bias::<T>(epilogue, origin.column, second);
            let mut warp_tile = total(params, origin, if second { epilogue.columns } else { 0 }, add);
            scaling.apply::<T, _>(&mut warp_tile, rows, columns);
            warp_tile
        };
        epilogue.finish::<T, TILES>(acc(false), || acc(true), [Biases::ZERO; 2], origin);
    }
}
