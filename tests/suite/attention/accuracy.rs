//! The range of the values, and what the tolerance lets pass.

use ferrokern::{Attention, Float, MergeAttention, Op, bf16, f16};

use super::PACKED;
use super::options::assert_close;
use crate::support::{Guarded, Outcome, Rig, Suite, floats};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, a_lagging_maximum_costs_no_range);
    for_floats!(suite, merges_take_the_largest_values);
    for_floats!(suite, sums_that_round_one_way_stay_in_tolerance);
    for_floats!(suite, a_dropped_tile_fails_the_comparison);
    suite.add("light_f16_weights_keep_their_digits", light_f16_weights_keep_their_digits);
    suite.add("scores_near_100_stay_in_tolerance", scores_near_100_stay_in_tolerance);
    suite.add("f32_is_far_inside_its_tolerance", f32_is_far_inside_its_tolerance);
}

/// Standard normal values, by the Box-Muller transform.
fn normal<T: Float>(rig: &Rig, shape: [usize; 4]) -> Guarded<T, 4> {
    let mut random = rig.random.borrow_mut();
    rig.tensor(shape, PACKED, |_| {
        (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (std::f32::consts::TAU * random.f32()).cos()
    })
}

/// Keys whose product with a query of ones is `score(key)`.
fn scoring<T: Float>(rig: &Rig, [keys, dim]: [usize; 2], score: impl Fn(usize) -> f32) -> Guarded<T, 4> {
    rig.tensor([1, keys, 1, dim], PACKED, |i| if i % dim == 0 { score(i / dim) } else { 0.0 })
}

/// Kernels start at either end of the keys, where the scores are 5 below the rest: too little to move the maximum.
fn a_lagging_maximum_costs_no_range<T: Float>(rig: &Rig) -> Outcome {
    const KEYS: usize = 4096;
    let log_sum_exp = (256.0 + (KEYS - 256) as f32 * 5f32.exp()).ln();
    // The second is near the most whose sum over the keys fits an `f32`, so even a split's share overflows.
    let values = if T::NAME == "f16" { [1e3, 6e4] } else { [1e33, 8e34] };
    let cases = [(20, 64, 0), (20, 128, 1), (2, 64, 1)];
    for (queries, dim, value) in rig.cases(&cases, &[(20, 32, 1), (20, 64, 1), (20, 256, 1), (2, 256, 1)]) {
        let (shape, value) = ([1, queries, 1, dim], T::from_f32(values[value]).to_f32());
        let k =
            scoring::<T>(rig, [KEYS, dim], |key| if (128..KEYS - 128).contains(&key) { 5.0 } else { 0.0 });
        let (q, v) = (rig.constant(shape, 1.0), rig.constant([1, KEYS, 1, dim], value));
        let (op, mut lse) = (Attention::new(&q, &k, &v).scale(1.0), rig.blank([1, queries, 1], PACKED));
        let mut with_lse = rig.blank(shape, PACKED);
        op.log_sum_exp(lse.view_mut()).launch(&rig.stream, with_lse.view_mut())?;
        for output in [rig.check(&op, shape, PACKED)?, with_lse.download(rig)?] {
            assert_close(&floats(&output), &vec![value; queries * dim], value / 128.0);
        }
        assert_close(&lse.download(rig)?, &vec![log_sum_exp; queries], 1e-4);
    }
    Ok(())
}

fn merges_take_the_largest_values<T: Float>(rig: &Rig) -> Outcome {
    let (shape, value) = ([1, 1, 2, 64], T::from_f32(if T::NAME == "f16" { 6e4 } else { 3e38 }).to_f32());
    let part = rig.constant::<T, 4>(shape, value);
    let [first, second] = [[0.0, 80.0], [0.0, 85.0]].map(|lse| rig.values([1, 1, 2], &lse));
    let merged = rig.check(&MergeAttention::new(&part, &first, &part, &second), shape, PACKED)?;
    assert_close(&floats(&merged), &[value; 128], value * 1e-6);
    Ok(())
}

/// The first and the last key score 12 above the others, whose weights would be zero with the headroom of `bf16`.
fn light_f16_weights_keep_their_digits(rig: &Rig) -> Outcome {
    let is_heavy = |key: usize| key == 0 || key == 255;
    let k = scoring::<f16>(rig, [256, 64], |key| if is_heavy(key) { 12.0 } else { 0.0 });
    let v = rig.tensor([1, 256, 1, 64], PACKED, |i| if is_heavy(i / 64) { 0.0 } else { 1000.0 });
    let expected = 1000.0 * 254.0 / (254.0 + 2.0 * 12f32.exp());
    for shape in [[1, 2, 1, 64], [1, 9, 1, 64]] {
        let output =
            rig.check(&Attention::new(&rig.constant(shape, 1.0), &k, &v).scale(1.0), shape, PACKED)?;
        assert_close(&floats(&output), &vec![expected; output.len()], expected / 100.0);
    }
    Ok(())
}

/// Most rows have one key with all the weight. In the few others, a score's last bit shows.
fn scores_near_100_stay_in_tolerance(rig: &Rig) -> Outcome {
    for _ in 0..rig.runs(40, 300) {
        for shape in [[1, 1, 1, 64], [1, 24, 1, 64]] {
            let [q, k, v] = [shape, [1, 128, 1, 64], [1, 128, 1, 64]].map(|shape| normal::<f32>(rig, shape));
            rig.check(&Attention::new(&q, &k, &v).scale(5.0), shape, PACKED)?;
        }
    }
    Ok(())
}

/// Equal terms round the same way again and again, so errors grow with their number, and not with its root.
fn sums_that_round_one_way_stay_in_tolerance<T: Float>(rig: &Rig) -> Outcome {
    let k = scoring::<T>(rig, [3000, 8], |key| if key == 0 { 0.0 } else { -0.69 });
    for (shape, value) in [([1, 2, 1, 8], 1.1), ([1, 9, 1, 8], 1.99)] {
        let (q, v) = (rig.constant(shape, 1.0), rig.constant([1, 3000, 1, 8], value));
        rig.check(&Attention::new(&q, &k, &v).scale(1.0), shape, PACKED)?;
    }
    Ok(())
}

/// No kernel takes fewer than 16 keys at a time.
fn a_dropped_tile_fails_the_comparison<T: Float>(rig: &Rig) -> Outcome {
    let shape = [1, 24, 1, 64];
    for (keys, scale) in [(128, 5.0), (128, 0.125), (4096, 0.125)] {
        let [q, k, v] = [shape, [1, keys, 1, 64], [1, keys, 1, 64]].map(|shape| normal::<T>(rig, shape));
        let short = Attention::new(&q, k.view().slice(1, 16..)?, v.view().slice(1, 16..)?).scale(scale);
        let reference =
            Attention::new(&q, &k, &v).scale(scale).reference(&rig.stream, &rig.blank(shape, PACKED))?;
        let comparison = reference.compare(&rig.check(&short, shape, PACKED)?)?;
        assert!(!comparison.passed(), "{keys} keys at a scale of {scale}: {comparison}");
    }
    Ok(())
}

/// The tolerance is a worst case, so it alone would not notice a kernel that loses a few bits on ordinary inputs.
fn f32_is_far_inside_its_tolerance(rig: &Rig) -> Outcome {
    for dim in super::DIMS {
        let shape = [1, 24, 1, dim];
        let [q, k, v] = [shape, [1, 300, 1, dim], [1, 300, 1, dim]].map(|shape| normal::<f32>(rig, shape));
        let op = Attention::new(&q, &k, &v);
        let reference = op.reference(&rig.stream, &rig.blank(shape, PACKED))?;
        let error = reference.compare(&rig.check(&op, shape, PACKED)?)?.max_error();
        assert!(error < 1e-6, "heads of {dim} are off by {error}");
    }
    Ok(())
}
