//! The conversions and products of quantized values.

use std::array;

use bytemuck::pod_collect_to_vec;
use ferrokern::{bf16, e4m3, f16};
use ferrokern_kernels::conformance::quantized::{COLUMNS, IMAGE_BYTES, ROWS};
use ferrokern_kernels::conformance::{
    MMA, NIBBLES, PAIR_PRODUCTS, PERMUTE_BYTES, QUANTIZED, WGMMA_QUANTIZED,
};
use ferrokern_simt::quantized::pack_scale_zero;
use ferrokern_simt::{Scalar, ScalarKind};

use super::matrices::{group, sum_place};
use super::{Format, canonical, random_words, require_words, run, swizzled};
use crate::support::{Outcome, Place, Rig, Suite};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, conversions; i8 e4m3);
    for_floats!(suite, nibbles; f16 bf16);
    suite.add("the_host_converts_e4m3_alike", the_host_converts_e4m3_alike);
    suite.add("bf16_pair_products", bf16_pair_products);
    suite.add("byte_permutations", byte_permutations);
    suite.add("mma_i8", mma_i8);
    for_floats!(suite, wgmma, Place::hopper; i8 e4m3);
    suite.add_where("wgmma_e4m3_keeps_14_bits", Place::hopper, wgmma_e4m3_keeps_14_bits);
}

/// The value of a byte. FP8's is from its definition: a bias of 7, subnormals, and all ones for NaN.
fn value<T: Scalar>(q: u8) -> f32 {
    if T::KIND == ScalarKind::I8 {
        return (q as i8).into();
    }
    let magnitude = match (q >> 3 & 0xf, f32::from(q & 7) / 8.0) {
        _ if q & 0x7f == 0x7f => f32::NAN,
        (0, fraction) => fraction * 2f32.powi(-6),
        (exponent, fraction) => (1.0 + fraction) * 2f32.powi(i32::from(exponent) - 7),
    };
    if q >> 7 == 1 { -magnitude } else { magnitude }
}

/// The byte of the nearest value, or on a tie the even one, by a search among them all.
fn rounding<T: Scalar>() -> impl Fn(f32) -> u8 {
    let mut table: Vec<_> = (0..=255).map(|q| (value::<T>(q), q)).filter(|(x, _)| !x.is_nan()).collect();
    table.sort_by(|a, b| a.0.total_cmp(&b.0));
    move |x| {
        if x.is_nan() {
            return if T::KIND == ScalarKind::I8 { 0 } else { 0x7f };
        }
        let above = table.partition_point(|(value, _)| value.total_cmp(&x).is_lt()).clamp(1, table.len() - 1);
        let [(low, below), (high, above)] = [table[above - 1], table[above]];
        let middle = low.midpoint(high);
        let is_nearer_above =
            if low == high { x.is_sign_positive() } else { x > middle || x == middle && below % 2 == 1 };
        if is_nearer_above { above } else { below }
    }
}

/// Every `f16`, the `f32`s on both sides of every tie, and random bits.
fn arguments<T: Scalar>(rig: &Rig) -> Vec<f32> {
    let ties = (0..255).map(|q| value::<T>(q).midpoint(value::<T>(q + 1)));
    let mut values: Vec<f32> = (0..=u16::MAX).map(|bits| Format::of::<f16>().widen(bits)).collect();
    values.extend(ties.flat_map(|tie| [tie.next_down(), tie.next_up()]));
    values.extend([1, 0x7f80_0001].into_iter().chain(random_words(rig, 1536)).map(f32::from_bits));
    values
}

fn conversions<T: Scalar>(rig: &Rig) -> Outcome {
    let (values, round) = (arguments::<T>(rig), rounding::<T>());
    let (mut input, mut expected) = (Vec::new(), Vec::new());
    for (thread, &four) in values.as_chunks::<4>().0.iter().enumerate() {
        let quantized: [u8; 4] = array::from_fn(|i| (thread + 77 * i) as u8);
        input.extend(four.map(f32::to_bits).into_iter().chain([u32::from_le_bytes(quantized)]));
        expected.extend([u32::from_le_bytes(four.map(&round)), canonical(value::<T>(round(four[0])))]);
        expected.extend(quantized.map(|q| canonical(value::<T>(q))));
    }
    let mut got = run::<T>(rig, &QUANTIZED, values.len() as u32 / 4 / 32, &input, expected.len())?;
    for record in got.chunks_mut(6) {
        let unsigned_nan = |q: u8| if value::<T>(q).is_nan() { 0x7f } else { q };
        record[0] = u32::from_le_bytes(record[0].to_le_bytes().map(unsigned_nan));
        record[1..].iter_mut().for_each(|bits| *bits = canonical(f32::from_bits(*bits)));
    }
    require_words("threads", &got, &expected, 6)
}

fn the_host_converts_e4m3_alike(rig: &Rig) -> Outcome {
    let round = rounding::<e4m3>();
    for x in arguments::<e4m3>(rig) {
        assert_eq!(e4m3::from_f32(x).to_bits(), round(x), "{x:e}");
    }
    for q in 0..=255 {
        assert_eq!(canonical(e4m3::from_bits(q).to_f32()), canonical(value::<e4m3>(q)), "{q:#x}");
    }
    Ok(())
}

/// Every 4-bit value with every zero point, under scales from the subnormals to where products overflow.
fn nibbles<T: Scalar>(rig: &Rig) -> Outcome {
    let (format, mut input, mut expected) = (Format::of::<T>(), Vec::new(), Vec::new());
    let scales = (1..format.infinity()).step_by(1021).flat_map(|bits| [bits, bits | 0x8000]);
    for (scale, zero) in scales.flat_map(|scale| (0..=16).map(move |zero| (scale, zero))) {
        for (q, noise) in (0..16).zip(random_words(rig, 16)) {
            let quantized = [q, 15 - q];
            input.extend([
                noise & 0xfff0_fff0 | quantized[0] | quantized[1] << 16,
                pack_scale_zero(T::KIND, zero, scale),
            ]);
            expected
                .extend(quantized.map(|q| format.round((q as f32 - f32::from(zero)) * format.widen(scale))));
        }
    }
    let got = run::<T>(rig, &NIBBLES, input.len() as u32 / 64, &input, input.len() / 2)?;
    require_words("threads", &got, &pod_collect_to_vec(&expected), 1)
}

/// Zeros and subnormals of both signs, and normal values, by factors that make some products subnormal or infinite.
fn bf16_pair_products(rig: &Rig) -> Outcome {
    let (format, mut input, mut expected) = (Format::of::<bf16>(), Vec::<u16>::new(), Vec::new());
    let values = (0..128).chain((128..format.infinity()).step_by(254));
    for (value, factor) in
        values.flat_map(|value| [0x3f80, 0x3e2b, 0xc0d5, 0x7e80].map(|factor| (value, factor)))
    {
        let pair = [value, value | 0x8000];
        input.extend(pair.into_iter().chain([factor; 2]));
        expected.extend(pair.map(|value| format.round(format.widen(value) * format.widen(factor))));
    }
    let got = run::<bf16>(
        rig,
        &PAIR_PRODUCTS,
        input.len() as u32 / 4 / 32,
        &pod_collect_to_vec(&input),
        input.len() / 4,
    )?;
    require_words("threads", &got, &pod_collect_to_vec(&expected), 1)
}

/// Every selector, over bytes of either sign.
fn byte_permutations(rig: &Rig) -> Outcome {
    const GIVEN: [u8; 16] =
        [0x80, 0x11, 0x22, 0xb3, 0xc4, 0xd5, 0x66, 0x77, 0xff, 0, 0, 0xff, 0xff, 0xff, 0, 0];
    let input = Vec::from_iter((0..1 << 16).flat_map(|selector| [0xb322_1180, 0x7766_d5c4, selector]));
    let word = |selector: usize| u32::from_le_bytes(array::from_fn(|i| GIVEN[selector >> (4 * i) & 0xf]));
    let expected = Vec::from_iter((0..1 << 16).map(word));
    let got = run::<u32>(rig, &PERMUTE_BYTES, expected.len() as u32 / 32, &input, expected.len())?;
    require_words("threads", &got, &expected, 1)
}

fn integer_sum(a: &[u8], b: &[u8]) -> i32 {
    a.iter().zip(b).map(|(&a, &b)| i32::from(a as i8) * i32::from(b as i8)).sum()
}

fn mma_i8(rig: &Rig) -> Outcome {
    let [a, b]: [Vec<[u8; 32]>; 2] = [16, 8].map(|rows| pod_collect_to_vec(&random_words(rig, 8 * rows)));
    let (mut input, mut expected) = (Vec::new(), Vec::new());
    for lane in 0..32 {
        let (group, member) = group(lane);
        let word = |row: &[u8; 32], k: usize| u32::from_le_bytes(array::from_fn(|i| row[k + 4 * member + i]));
        input.extend([(0, 0), (8, 0), (0, 16), (8, 16)].map(|(row, k)| word(&a[group + row], k)));
        input.extend([0, 16].map(|k| word(&b[group], k)));
        for (index, before) in random_words(rig, 4).into_iter().enumerate() {
            let (row, column) = sum_place(lane, index);
            input.push(before);
            expected.push(before.wrapping_add_signed(integer_sum(&a[row], &b[column])));
        }
    }
    require_words("lanes", &run::<i8>(rig, &MMA, 1, &input, 4 * 32)?, &expected, 4)
}

/// A row and a column.
type Position = (usize, usize);

/// The bits of each sum, with its position. `rows` are those of `a`, and then those of `b`.
fn products<T: Scalar>(rig: &Rig, rows: &[[u8; 128]]) -> Outcome<(Vec<u32>, Vec<Position>)> {
    let mut image = vec![0u8; IMAGE_BYTES];
    for (index, &q) in rows.as_flattened().iter().enumerate() {
        image[swizzled(index / 128, index % 128)] = q;
    }
    let places = (0..ROWS * COLUMNS).map(|index| sum_place(index / (COLUMNS / 2), index % (COLUMNS / 2)));
    Ok((run::<T>(rig, &WGMMA_QUANTIZED, 1, &pod_collect_to_vec(&image), ROWS * COLUMNS)?, places.collect()))
}

/// FP8's operands are so small that every sum is exact, subnormals among them.
fn wgmma<T: Scalar>(rig: &Rig) -> Outcome {
    let (is_integer, round) = (T::KIND == ScalarKind::I8, rounding::<T>());
    let q = |row: usize| {
        let mut random = rig.random.borrow_mut();
        if is_integer {
            random.u8(..)
        } else {
            round(f32::from(random.i8(-9..=9)) / if row < ROWS { 512.0 } else { 0.5 })
        }
    };
    let mut rows: Vec<[u8; 128]> = (0..ROWS + COLUMNS).map(|row| array::from_fn(|_| q(row))).collect();
    rows[5][77] = 0x7f;
    let (got, places) = products::<T>(rig, &rows)?;
    let sum = |(row, column): (usize, usize)| {
        let (a, b) = (&rows[row], &rows[ROWS + column]);
        let scale_zero = a.iter().zip(b).map(|(&a, &b)| value::<T>(a) * value::<T>(b));
        if is_integer { integer_sum(a, b) as u32 } else { canonical(scale_zero.sum::<f32>() + 0.0) }
    };
    let got: Vec<_> = got
        .into_iter()
        .map(|bits| if is_integer { bits } else { canonical(f32::from_bits(bits) + 0.0) })
        .collect();
    require_words("threads", &got, &places.into_iter().map(sum).collect::<Vec<_>>(), COLUMNS / 2)
}

/// The manual says only that these sums have fewer bits than `f32`. The references' tolerance rests on how many.
fn wgmma_e4m3_keeps_14_bits(rig: &Rig) -> Outcome {
    let round = rounding::<e4m3>();
    // Each sum is 2¹⁶, and 127 terms of 8 in the even rows or of 1 in the odd.
    let row = |small: f32| -> [u8; 128] { array::from_fn(|k| round(if k == 0 { 256.0 } else { small })) };
    let rows: Vec<_> =
        (0..ROWS + COLUMNS).map(|i| row(if i < ROWS && i % 2 == 0 { 8.0 } else { 1.0 })).collect();
    let (got, places) = products::<e4m3>(rig, &rows)?;
    let expected = places.into_iter().map(|(row, _)| [65536.0f32 + 127.0 * 8.0, 65536.0][row % 2].to_bits());
    require_words("threads", &got, &expected.collect::<Vec<_>>(), COLUMNS / 2)
}
