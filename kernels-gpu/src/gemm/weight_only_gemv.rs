//! The product of up to eight rows with a [regular](Weight::is_regular) quantized weight.
//!
//! A block takes 16 rows of the weight as `mma`'s A operand: neighbours, or eight gates and their values. Its warps
//! share K, so no split-K reduction is needed. A sum may take K in any order that both operands share, so each lane
//! supplies a whole unit of two rows, and decodes their scales just once. Decoding is as much of a limit as memory, so
//! nothing passes through shared memory, and the input stays in L1.

use core::array;
use core::ops::Range;

use ferrokern_simt::mma::{self, AccFragment};
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Address, Global, Half, Shared, Vector, thread};

use super::epilogue::{Epilogue, Fusion};
use super::schedule::TileOrigin;
use crate::parts::fragment;
use crate::parts::weight::{Row, UNIT, Weight};

/// The most rows of input.
pub const ROWS: usize = 8;
/// Rows of the weight in a block. It has a whole number of those.
pub const COLUMNS: usize = 16;
/// Units of a row that a warp takes at a time.
pub const STEP_UNITS: u32 = 4;
/// The most warps in a block.
pub const WARPS: u32 = 14;
/// An SM has registers for twice [`WARPS`].
pub const BLOCKS_PER_SM: u32 = 2;
pub(super) const SHARED_BYTES: u32 = WARPS * size_of::<Share>() as u32;

/// A warp's sums.
type Share = [[f32; COLUMNS]; ROWS];

/// The kernel's parameters.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// Its rows are aligned, and whole steps.
    pub input: Address,
    /// In elements.
    pub row_stride: usize,
    /// Units of a row whose scales each warp prefetches.
    pub warp_units: u32,
    /// Stands for the second operand.
    pub weight: Weight,
    /// What becomes of the sums.
    pub epilogue: Epilogue,
}

pub(super) fn run<T: Half + Fusion>(params @ Params { weight, epilogue, warp_units, .. }: &Params) {
    let (own_warp, own_row) = (warp::index(), fragment::row(0) as usize);
    let origin_of = |block: u32| TileOrigin {
        batch: [0; 2],
        row: 0,
        column: (block as usize * COLUMNS) >> u32::from(epilogue.gated),
    };
    let origin = origin_of(thread::block());
    let gap = if epilogue.gated { epilogue.columns as u32 as usize } else { COLUMNS / 2 };
    let (row, first) = (weight.row(origin.column).below(own_row, weight.units), own_warp * STEP_UNITS);
    let units = first..weight.units as u32;
    let input = params.input.of::<T>().at(own_row.min(epilogue.rows - 1) * params.row_stride);
    // The lanes of a quad take the upper and the lower row in turn, for two steps.
    let own = row.below(warp::lane() as usize % 2 * gap, weight.units);
    own.prefetch(first + warp::lane() / 2 % 2 * stride());
    own.prefetch_scales(own_warp * warp_units..units.end.min((own_warp + 1) * warp_units));
    thread::await_inputs();

    epilogue.prefetch_addends::<T>(origin, if own_warp == 0 { 1 } else { 0 });
    let mut acc = [0.0; 4];
    row.specialize(|row| {
        acc = multiply::<T>([row, row.below(gap, weight.units)], input.cast(), units.clone());
    });

    // The shuffles make ptxas recompute these, where it would keep them in registers across the loop.
    let (own_warp, origin) = (warp::index(), origin_of(warp::broadcast(thread::block(), 0)));
    let shares = Shared::<Share>::base();
    for i in 0..acc.len() {
        shares.at(own_warp).get(fragment::column(0) + i as u32 % 2).get(fragment::row(i / 2)).store(acc[i]);
    }
    thread::sync_block();
    if own_warp == 0 {
        let terms = epilogue.terms::<T>(origin);
        let total: [AccFragment; 2] = (0..thread::threads() / LANES).fold([[0.0; 4]; 2], |total, warp| {
            array::from_fn(|tile| {
                let place = shares.at(warp).get(fragment::row(0)).get(fragment::column(tile));
                let pair: [f32; 2] = place.cast().load();
                [total[tile][0] + pair[0], total[tile][1] + pair[1], 0.0, 0.0]
            })
        });
        if epilogue.gated {
            epilogue.finish::<T, 1>(|second| [total[usize::from(second)]], terms, origin);
        } else {
            epilogue.finish::<T, 2>(|_| total, terms, origin);
        }
    }
}

/// Units from one of a warp's steps to the next. The warps take turns, so that memory serves long runs of each row.
fn stride() -> u32 {
    thread::threads() / LANES * STEP_UNITS
}

/// The transposed product over a warp's steps of `units`, given this lane's two rows of the weight and its row of the input.
#[inline(always)]
fn multiply<T: Half>(rows: [Row; 2], input: Global<Vector<T>>, units: Range<u32>) -> AccFragment {
    const VECTORS: usize = UNIT / 8;
    let (mut acc, mut unit) = ([0.0; 4], units.start + warp::lane() % STEP_UNITS);
    while unit < units.end {
        thread::keep_rolled();
        let stored = [rows[0].load(unit), rows[1].load(unit)];
        let [upper, lower] =
            [rows[0].encoding.decode::<T>(stored[0]), rows[0].encoding.decode::<T>(stored[1])];
        for vector in 0..VECTORS {
            // This XOR changes nothing, since no unit has its top bit set. It delays the later loads until some of a
            // weight's two planes are decoded, which have taken the registers.
            let is_late = vector >= VECTORS / 2 && rows[0].encoding.codes.plane_words()[1] > 0;
            let unit = if is_late { unit ^ (unit & lower[7]) >> 31 } else { unit };
            let words = input.at(unit as usize * VECTORS + vector).load().words;
            for word in (0..2).map(|step| 2 * step) {
                let pair = 4 * vector + word;
                let weights = [upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]];
                mma::multiply::<T>(&mut acc, weights, [words[word], words[word + 1]]);
            }
        }
        unit += stride();
    }
    acc
}
