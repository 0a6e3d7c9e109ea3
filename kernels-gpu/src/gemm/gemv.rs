//! GEMV: the product of one row with a weight, where memory and latency are the only limits.
//!
//! A block takes eight columns of the output, and its threads share K, so no split-K reduction is needed. It
//! starts loading a settled weight while the previous kernel runs. It prefetches nothing into L2, which would make a
//! decode step 2 to 6% slower.
//!
//! Each block reads the whole row, so it can take the row's RMSNorm on the way, and scale its sums at the end.

use core::{array, mem};

use ferrokern_simt::math::{fma, reciprocal_sqrt};
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Address, Float, Global, Shared, Variant, Vector, thread};

use super::epilogue::{Addend, Epilogue, Fusion, combine, spread};
use super::schedule::TileOrigin;
use crate::parts::fragment;
use crate::parts::reduce::across_lanes;
use crate::parts::tile::Window;
use crate::parts::vectors::{load_bits, widen};

/// Columns of the output in a block.
pub const COLUMNS: usize = 8;
/// The most threads in a block.
pub const THREADS: u32 = 256;
/// With 64 registers, a thread has all its eight loads in flight.
pub const BLOCKS_PER_SM: u32 = 4;
const WARPS: u32 = THREADS / LANES;
/// For each warp's sums, and then its sum of squares.
pub const SUMS_BYTES: u32 = WARPS * size_of::<[f32; COLUMNS + 1]>() as u32;
/// A launch may ask for more than it needs, so that fewer of its blocks fit an SM.
pub const SHARED_BYTES: u32 = Variant::PORTABLE_SHARED_BYTES;

/// The kernel's parameters. Those before the epilogue fit the constant cache's first line.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// The row and the weight. Both are whole, aligned vectors along K.
    pub operands: [Address; 2],
    /// The output, if it has the operands' type and the epilogue only adds one addend of that type, or none. Otherwise
    /// null.
    pub bare_output: Address,
    /// Vectors in K, and from one row of the weight to the next; then columns of the output.
    pub sizes: [u32; 3],
    /// Warps in a block.
    pub warps: u32,
    /// 1 if the even warps take the gates and the odd ones the values, else 0.
    pub gated: u32,
    /// Whether no kernel that may still run writes the weight.
    pub has_settled_weight: bool,
    /// What becomes of the sums.
    pub epilogue: Epilogue,
}

/// The RMSNorm of the row.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Norm {
    /// Whole, aligned vectors.
    pub weight: Address,
    /// 1 / K.
    pub inverse_columns: f32,
    /// What is added to the mean square.
    pub epsilon: f32,
}

/// The parameters of the kernel with a norm.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct NormParams {
    pub product: Params,
    pub norm: Norm,
}

/// The kernel.
pub fn run<T: Float, F: Fusion<Output = T>>(params: &Params) {
    multiply::<T, F>(params, None);
}

/// The kernel that normalises its row.
pub fn run_with_norm<T: Float + Fusion<Output = T>>(params: &NormParams) {
    multiply::<T, T>(&params.product, Some(&params.norm));
}

fn multiply<T: Float, F: Fusion<Output = T>>(params: &Params, norm: Option<&Norm>) {
    let &Params { sizes: [vectors, row_stride, columns], warps, gated, .. } = params;
    let ([a, b], own_warp) = (params.operands.map(Address::of::<Vector<T>>), warp::index());
    let (column, team) = (thread::block() * COLUMNS as u32, (warps >> gated) * LANES);
    let first_row = b.at(((own_warp & gated) * columns + column) as usize * row_stride as usize);
    let rows = (columns - column).min(COLUMNS as u32);
    // Addresses are clamped to the last vector of a row, and to the last row.
    let places = |vector: u32| {
        let mut next = first_row.at(vector.min(vectors - 1) as usize);
        array::from_fn::<_, COLUMNS, _>(|i| {
            let step = if i as u32 + 1 < rows { row_stride } else { 0 };
            let following = next.at(thread::opaque(step) as usize);
            mem::replace(&mut next, following)
        })
    };
    let load =
        |places: [Global<Vector<T>>; COLUMNS]| array::from_fn::<_, COLUMNS, _>(|i| places[i].load_streamed());
    let mut vector = (own_warp >> gated) * LANES + warp::lane();
    let first_places = places(vector);
    if params.has_settled_weight {
        thread::admit_next_kernel();
    } else {
        thread::await_previous_kernel();
    }

    // The loads come at the end of the loop, or ptxas would issue only half of them at once.
    let mut loaded = thread::ahead_of_inputs_if(params.has_settled_weight, || load(first_places));
    let mut acc = [0.0; COLUMNS];
    thread::await_previous_kernel();
    // Reading the epilogue's parameters now hides their cache misses behind the first loads.
    let (epilogue, origin) =
        (&params.epilogue, TileOrigin { batch: [0; 2], row: 0, column: column as usize });
    let terms = epilogue.terms::<F>(origin);
    epilogue.prefetch_addends::<T>(origin, if own_warp == 0 { rows } else { 0 });
    // A short product has one wave of blocks, so nothing would hide this load after the sums.
    let Addend { matrix: addend, scale: addend_scale, .. } = &epilogue.addends[0];
    let has_bare_addend = params.bare_output.is_some() && epilogue.has_addends;
    let addend_bits = load_bits(
        addend.address.of::<T>().at((column + warp::lane()) as usize),
        has_bare_addend && thread::index() < rows,
    );
    let mut squares = 0.0;
    while vector < vectors {
        thread::keep_rolled();
        let mut input = widen(a.at(vector as usize).load());
        if let Some(norm) = norm {
            let weight = norm.weight.of::<Vector<T>>().at(vector as usize).load();
            for j in 0..T::PER_VECTOR {
                (squares, input[j]) = (fma(input[j], input[j], squares), input[j] * weight.get(j));
            }
        }
        for i in 0..COLUMNS {
            acc[i] = (0..T::PER_VECTOR).fold(acc[i], |sum, j| fma(input[j], loaded[i].get(j), sum));
        }
        vector += team;
        if vector < vectors {
            loaded = load(places(vector));
        }
    }
    // Without early loads, admitting the next kernel sooner would slow a decode step by 2% on an H200.
    thread::admit_next_kernel();

    let (shares, share) = (Shared::<[f32; COLUMNS]>::base(), sum_across_lanes(acc));
    if warp::lane() < COLUMNS as u32 {
        shares.at(own_warp).get(warp::lane()).store(share);
    }
    let warp_squares = shares.at(WARPS).cast::<[f32; WARPS as usize]>();
    if norm.is_some() {
        let sum = across_lanes(squares, LANES, |a, b| a + b);
        if warp::lane() == 0 {
            warp_squares.get(own_warp).store(sum);
        }
    }
    thread::sync_block();
    if own_warp == 0 {
        let scale = norm.map(|norm| {
            // The warps of the gates have read the whole row between them.
            let squares = (0..WARPS).fold(0.0, |total, warp| {
                let sum = warp_squares.get(warp).load();
                if warp < warps && warp & gated == 0 { total + sum } else { total }
            });
            reciprocal_sqrt(fma(squares, norm.inverse_columns, norm.epsilon))
        });
        let total = |second: bool| {
            let mut total = [0.0; 4];
            for warp in 0..WARPS {
                // Loading every warp's pair, used or not, keeps all the loads in flight together.
                let pair: [f32; 2] = shares.at(warp).get(fragment::column(0)).cast().load();
                if warp < warps && warp & gated == u32::from(second) {
                    [total[0], total[1]] = [total[0] + pair[0], total[1] + pair[1]];
                }
            }
            [scale.map_or(total, |scale| total.map(|sum| sum * scale))]
        };
        if params.bare_output.is_some() {
            let origin = params.bare_output.of::<T>().at(column as usize);
            let window = Window { origin, row_stride: 0, rows: 1, columns: rows, aligned: false };
            let ([[left, right]], sums) = (spread::<T, 1>(addend_bits), total(false));
            let added = combine(sums, [[left, right, 0.0, 0.0]], |sum, term| fma(term, *addend_scale, sum));
            return fragment::store(if has_bare_addend { &added } else { &sums }, window);
        }
        epilogue.finish::<F, 1>(total, terms, origin);
    }
}

/// Returns the warp's total of `acc[lane % 8]`. Each step of the butterfly halves the values that a lane still holds.
fn sum_across_lanes(mut acc: [f32; COLUMNS]) -> f32 {
    for step in 0..3 {
        let half = (COLUMNS / 2) >> step;
        let is_upper = warp::lane() & half as u32 != 0;
        for i in 0..half {
            let [low, high] = [acc[i], acc[half + i]].map(thread::opaque);
            let (kept, given) = if is_upper { (high, low) } else { (low, high) };
            acc[i] = kept + warp::shuffle_xor(given, half as u32);
        }
    }
    let total = acc[0] + warp::shuffle_xor(acc[0], 8);
    total + warp::shuffle_xor(total, 16)
}
