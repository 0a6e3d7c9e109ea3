//! FP8 caches.

use ferrokern::{Attention, Float, Op, bf16, e4m3, f16};

use super::PACKED;
use super::options::assert_close;
use crate::support::{Outcome, Rig, Suite, floats};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, every_code_is_widened_exactly; f16 bf16);
    for_floats!(suite, each_column_of_the_query_meets_its_own; f16 bf16);
    suite.add("long_sums_keep_f32_accuracy", long_sums_keep_f32_accuracy);
    suite.add("bad_scales", bad_scales);
}

/// With one key, the output is its value. The codes include both NaNs and the subnormals.
fn every_code_is_widened_exactly<T: Float>(rig: &Rig) -> Outcome {
    let codes = Vec::from_iter((0..=255).map(e4m3::from_bits));
    for (queries, dim) in [(1, 64), (1, 256), (20, 128)] {
        let (heads, scale) = (256 / dim, rig.constant([1], 0.25));
        let (shape, cache) = ([1, queries, heads, dim], [1, 1, heads, dim]);
        let (q, k, v) =
            (rig.constant::<T, 4>(shape, 1.0), rig.constant(cache, 1.0), rig.stream.upload(&codes, cache)?);
        let mut output = rig.stream.zeros(shape)?;
        Attention::quantized(&q, &k, &v, &scale, &scale).launch(&rig.stream, &mut output)?;
        for (actual, code) in floats(&rig.stream.download(&output)?).into_iter().zip(codes.iter().cycle()) {
            let expected = code.to_f32() / 4.0;
            assert!(actual == expected || actual.is_nan() && expected.is_nan(), "{actual} for {code:?}");
        }
    }
    Ok(())
}

/// Head `h` has a 1 in column `h`, and so does key `h` alone, whose value is `h % 16`.
fn each_column_of_the_query_meets_its_own<T: Float>(rig: &Rig) -> Outcome {
    let diagonal = |i: usize| f32::from(i / 64 % 64 == i % 64);
    let (k, v) = (
        rig.tensor([1, 64, 1, 64], PACKED, diagonal),
        rig.tensor([1, 64, 1, 64], PACKED, |i| (i / 64 % 16) as f32),
    );
    let (large, one) = (rig.constant([1], 1000.0), rig.constant([1], 1.0));
    for shape in [[1, 1, 64, 64], [1, 9, 64, 64]] {
        let q = rig.tensor::<T, 4>(shape, PACKED, diagonal);
        let output = floats(&rig.check(&Attention::quantized(&q, &k, &v, &large, &one), shape, PACKED)?);
        assert!(output.iter().enumerate().all(|(i, &y)| y == (i / 64 % 16) as f32));
    }
    Ok(())
}

/// Values of 1 and 1.25 in equal numbers, with equal weights. An accumulator of 14 bits would stop at 16,384.
fn long_sums_keep_f32_accuracy(rig: &Rig) -> Outcome {
    const KEYS: usize = 131_072;
    let (cache, one) = (
        rig.tensor([1, KEYS, 1, 16], PACKED, |i| if i / 16 < KEYS / 2 { 1.0 } else { 1.25 }),
        rig.constant([1], 1.0),
    );
    for queries in rig.cases(&[1], &[100, 20_000]) {
        let (q, mut output) =
            (rig.stream.zeros::<f16, 4>([1, queries, 1, 16])?, rig.stream.zeros([1, queries, 1, 16])?);
        Attention::quantized(&q, &cache, &cache, &one, &one).launch(&rig.stream, &mut output)?;
        assert_close(&floats(&rig.stream.download(&output)?), &vec![1.125; 16 * queries], 0.0);
    }
    Ok(())
}

fn bad_scales(rig: &Rig) -> Outcome {
    let (shape, [one, three]) = ([1, 1, 2, 64], [1, 3].map(|len| rig.constant([len], 1.0)));
    let (q, cache) = (rig.constant::<bf16, 4>(shape, 1.0), rig.constant([1, 4, 2, 64], 1.0));
    rig.refuses(
        &Attention::quantized(&q, &cache, &cache, &three, &one),
        shape,
        "Shape",
        &["`key_scales`", "[2]"],
    )?;
    rig.refuses(
        &Attention::quantized(&q, &cache, &cache, &one, &three),
        shape,
        "Shape",
        &["`value_scales`", "[3]"],
    )?;
    let q = rig.constant::<f32, 4>(shape, 1.0);
    rig.refuses(
        &Attention::quantized(&q, &cache, &cache, &one, &one),
        shape,
        "Value",
        &["`query`", "f16 or bf16"],
    )
}
