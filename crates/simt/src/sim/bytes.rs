//! Products of 8-bit operands on the tensor cores.

use super::rendezvous::rendezvous;
use crate::mma::AccFragment;
use crate::{Float, ScalarKind, e4m3};

/// A row of either operand, at K of one instruction.
pub(super) type Row = [f32; 32];

/// Hopper's FP8 products keep this many bits below the leading one of their largest term.
const FP8_FRACTION_BITS: u32 = 13;

pub(super) fn widen(kind: ScalarKind, byte: u8) -> f32 {
    if kind == ScalarKind::I8 { (byte as i8).into() } else { e4m3(byte).to_f32() }
}

/// `sum + a · b`. For `i8`, a sum is the bits of an `i32`, which wraps.
pub(super) fn add_products(kind: ScalarKind, sum: f32, a: &Row, b: &Row) -> f32 {
    let terms: Row = std::array::from_fn(|k| a[k] * b[k]);
    if kind == ScalarKind::I8 {
        return f32::from_bits(sum.to_bits().wrapping_add_signed(total(terms) as i32));
    }
    let largest = terms.iter().fold(sum.abs().to_bits(), |most, term| most.max(term.abs().to_bits()));
    let exponent = largest >> 23;
    if exponent <= FP8_FRACTION_BITS || exponent == 0xff {
        return sum + total(terms);
    }
    // Each term, and then the result, is truncated towards zero.
    let unit = f32::from_bits((exponent - FP8_FRACTION_BITS) << 23);
    let per_unit = unit.recip();
    let units: i32 = terms.iter().map(|term| (term * per_unit) as i32).sum::<i32>() + (sum * per_unit) as i32;
    f32::from_bits((units as f32 * unit).to_bits() & u32::MAX << (23 - FP8_FRACTION_BITS))
}

/// In eight running sums, which the compiler can vectorise.
fn total(terms: Row) -> f32 {
    let lanes: [f32; 8] = std::array::from_fn(|i| terms[i] + terms[i + 8] + terms[i + 16] + terms[i + 24]);
    lanes.iter().sum()
}

/// The row and column of element `index` of `thread`'s accumulator, in a warp or a warpgroup.
pub(super) fn place(thread: usize, index: usize) -> (usize, usize) {
    (thread / 32 * 16 + thread % 32 / 4 + index % 4 / 2 * 8, index / 4 * 8 + thread % 4 * 2 + index % 2)
}

struct Product {
    acc: AccFragment,
    a: [u32; 4],
    b: [u32; 2],
}

/// A warp's `mma` of `i8`.
pub(crate) fn multiply(acc: &mut AccFragment, a: [u32; 4], b: [u32; 2]) {
    let mut mine = Product { acc: *acc, a, b };
    rendezvous::<_, 32>("mma", &mut mine, |_, lanes| {
        let (mut left, mut right) = ([[0.0; 32]; 16], [[0.0; 32]; 8]);
        for (l, lane) in lanes.iter().enumerate() {
            let spread = |row: &mut Row, half: usize, word: u32| {
                let values = word.to_le_bytes().map(|byte| widen(ScalarKind::I8, byte));
                row[16 * half + l % 4 * 4..][..4].copy_from_slice(&values);
            };
            (0..4).for_each(|i| spread(&mut left[l / 4 + i % 2 * 8], i / 2, lane.a[i]));
            (0..2).for_each(|half| spread(&mut right[l / 4], half, lane.b[half]));
        }
        for (l, lane) in lanes.into_iter().enumerate() {
            for (index, sum) in lane.acc.iter_mut().enumerate() {
                let (row, column) = place(l, index);
                *sum = add_products(ScalarKind::I8, *sum, &left[row], &right[column]);
            }
        }
        Ok(())
    });
    *acc = mine.acc;
}
