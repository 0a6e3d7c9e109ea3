//! Windows, caps, biases, and results that are merged by their log-sum-exp.

use approx::abs_diff_eq;
use ferrokern::{Attention, Float, MergeAttention, Op, bf16, f16};

use super::PACKED;
use super::caches::vector;
use crate::support::{Outcome, Placement, Rig, Suite, assert_all, assert_refused, floats};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, the_window_counts_the_token_itself);
    for_floats!(suite, a_window_never_reads_the_tiles_that_it_hides; bf16 f32);
    for_floats!(suite, adjustments_give_known_weights);
    for_floats!(suite, log_sums_of_equal_scores);
    for_floats!(suite, merged_parts_are_the_whole);
    for_floats!(suite, merges);
    for_floats!(suite, a_sink_takes_its_share);
    for_floats!(suite, a_packed_bias_counts_keys_from_each_sequence);
    suite.add("bad_options", bad_options);
}

fn the_window_counts_the_token_itself<T: Float>(rig: &Rig) -> Outcome {
    // Few enough tokens to decode, and too many.
    for tokens in [4, 12] {
        let shape = [1, tokens, 1, 64];
        let (q, v) = (rig.constant::<T, 4>(shape, 0.0), rig.tensor(shape, PACKED, |i| (i / 64 + 1) as f32));
        let op = Attention::new(&q, &q, &v).window(2);
        assert_all(&rig.check(&op.causal(), shape, PACKED)?[3 * 64..][..64], 3.5);
        assert_all(&rig.check(&op, shape, PACKED)?[..64], 1.5);
    }
    Ok(())
}

fn a_window_never_reads_the_tiles_that_it_hides<T: Float>(rig: &Rig) -> Outcome {
    let v = rig.tensor::<T, 4>([1, 400, 1, 64], PACKED, |i| if i / 64 < 256 { f32::NAN } else { 2.0 });
    for shape in [[1, 2, 1, 64], [1, 20, 1, 64]] {
        let q = rig.constant(shape, 0.0);
        let output = floats(&rig.check(&Attention::new(&q, &v, &v).causal().window(64), shape, PACKED)?);
        assert_all(&output, 2.0);
    }
    Ok(())
}

/// Two keys with values 0 and 1, so that the last query's output is the second's weight.
fn adjustments_give_known_weights<T: Float>(rig: &Rig) -> Outcome {
    let kv = rig.tensor::<T, 4>([1, 2, 1, 64], PACKED, |i| (i / 64) as f32);
    let (ln_3, slopes) = (3f32.ln(), rig.constant([1], 3f32.ln()));
    let [second_only, neither] =
        [0.0, f32::NEG_INFINITY].map(|b| rig.values([1, 1, 1, 2], &[f32::NEG_INFINITY, b]));
    for shape in [[1, 1, 1, 64], [1, 9, 1, 64]] {
        let (zero, large) = (rig.constant(shape, 0.0), rig.constant(shape, 100.0));
        let level = Attention::new(&zero, &kv, &kv);
        let capped = Attention::new(&large, &kv, &kv).soft_cap(ln_3);
        for (op, weight) in [
            (level.alibi(&slopes), 0.75),
            (capped, 0.75),
            (level.bias(&second_only), 1.0),
            (level.bias(&neither), 0.0),
        ] {
            let mut output = rig.stream.zeros(shape)?;
            op.launch(&rig.stream, &mut output)?;
            let last = floats(&rig.stream.download(&output)?).pop().unwrap();
            assert!(abs_diff_eq!(last, weight, epsilon = 0.004), "{last} for {weight}: {op:?}");
        }
    }
    Ok(())
}

/// Every score is 2, and the causal mask leaves the first query no key.
fn log_sums_of_equal_scores<T: Float>(rig: &Rig) -> Outcome {
    for queries in [5, 140] {
        let (shape, mut lse) = ([1, queries, 1, 64], rig.blank([1, queries, 1], PACKED));
        let x = rig.constant::<T, 4>(shape, 0.5);
        let kv = x.view().slice(1, 1..)?;
        let op = Attention::new(&x, kv, kv).causal().log_sum_exp(lse.view_mut());
        op.launch(&rig.stream, &mut rig.stream.zeros(shape)?)?;
        let expected = Vec::from_iter((0..queries).map(|keys| 2.0 + (keys as f32).ln()));
        assert_close(&lse.download(rig)?, &expected, 1e-5);
    }
    Ok(())
}

fn merged_parts_are_the_whole<T: Float>(rig: &Rig) -> Outcome {
    let kv = rig.random::<T, 4>([1, 300, 1, 64], PACKED);
    for (queries, cut) in [(2, 270), (20, 70), (20, 0)] {
        let (shape, rows) = ([1, queries, 2, 64], [1, queries, 2]);
        let q = rig.random(shape, PACKED);
        let attend = |keys: std::ops::Range<usize>| -> Outcome<_> {
            let (mut output, mut lse) = (rig.blank(shape, PACKED), rig.blank(rows, Placement::RAGGED));
            let kv = kv.view().slice(1, keys)?;
            Attention::new(&q, kv, kv).log_sum_exp(lse.view_mut()).launch(&rig.stream, output.view_mut())?;
            Ok((output, lse))
        };
        let (first, second, whole) = (attend(0..cut)?, attend(cut..300)?, attend(0..300)?);
        let mut joint = rig.blank(rows, PACKED);
        let op = MergeAttention::new(&first.0, &first.1, &second.0, &second.1).log_sum_exp(joint.view_mut());
        let merged = floats(&rig.check(&op, shape, PACKED)?);
        assert_close(
            &merged,
            &floats(&whole.0.download(rig)?),
            if size_of::<T>() == 2 { 0.02 } else { 1e-5 },
        );
        assert_close(&joint.download(rig)?, &whole.1.download(rig)?, 1e-5);
    }
    Ok(())
}

#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], allowed: f32) {
    assert_eq!(actual.len(), expected.len());
    for (index, (a, b)) in actual.iter().zip(expected).enumerate() {
        assert!(a == b || abs_diff_eq!(a, b, epsilon = allowed), "element {index} is {a}, not {b}");
    }
}

fn merges<T: Float>(rig: &Rig) -> Outcome {
    const NONE: f32 = f32::NEG_INFINITY;
    let [a, b] = [[0.5, NONE, NONE, 300.0, f32::NAN, -3.0], [1.5, 2.0, NONE, -300.0, 0.0, -3.0]]
        .map(|sums| rig.values([1, 2, 3], &sums));
    for (dim, placement) in [(64, PACKED), (24, Placement::STRIDED), (13, Placement::RAGGED)] {
        let shape = [1, 2, 3, dim];
        // The first part saw no key in its second and third rows.
        let first =
            rig.tensor::<T, 4>(shape, placement, |i| if matches!(i / dim, 1 | 2) { f32::NAN } else { 1.0 });
        let (second, mut joint) = (rig.random(shape, PACKED), rig.blank([1, 2, 3], placement));
        let op = MergeAttention::new(&first, &a, &second, &b);
        assert_all(&rig.check(&op.log_sum_exp(joint.view_mut()), shape, placement)?[2 * dim..3 * dim], 0.0);
        let joint = joint.download(rig)?;
        assert_close(&joint[..4], &[1.8132617, 2.0, NONE, 300.0], 1e-6);
        assert!(joint[4].is_nan());
        rig.refuses(&op, [1, 3, 2, dim], "Shape", &["MergeAttention", "`output`"])?;
        let op = MergeAttention::new(&first, &a, &second, b.view().transpose());
        rig.refuses(&op, shape, "Shape", &["`second_log_sum_exp`", "[1, 3, 2]", "[1, 2, 3]"])?;
    }
    Ok(())
}

fn bad_options(rig: &Rig) -> Outcome {
    let shape = [2, 3, 4, 64];
    let (x, three) = (rig.constant::<f16, 4>(shape, 1.0), rig.constant([3], 1.0));
    let (op, bias) = (Attention::new(&x, &x, &x), rig.constant([2, 1, 1, 1], 0.0));
    rig.refuses(&op.window(0), shape, "Value", &["`window`"])?;
    rig.refuses(&op.soft_cap(0.0), shape, "Value", &["`soft_cap`"])?;
    rig.refuses(&op.soft_cap(f32::NAN), shape, "Value", &["`soft_cap`"])?;
    rig.refuses(&op.alibi(&three), shape, "Shape", &["`slopes`", "[3]", "[4]"])?;
    rig.refuses(&op.bias(&bias), shape, "Shape", &["`bias`", "[2, 4, 3, 3]"])?;
    rig.refuses(&op.bias(bias.view().broadcast([2, 1, 1, 3])?), shape, "Layout", &["`bias`"])?;
    let mut lse = rig.blank([2, 4, 3], PACKED);
    rig.refuses(&op.log_sum_exp(lse.view_mut()), shape, "Shape", &["`log_sum_exp`", "[2, 3, 4]"])
}

/// Scores are zero and values one, so a sink of `ln(3 · keys)` leaves a quarter. It counts once, however keys are
/// split.
fn a_sink_takes_its_share<T: Float>(rig: &Rig) -> Outcome {
    for (queries, keys) in [(1, 4), (1, 1024), (20, 4), (20, 2048), (2, 0)] {
        let (shape, total) = ([1, queries, 4, 64], keys as f32);
        let (q, kv) = (rig.constant::<T, 4>(shape, 0.0), rig.constant([1, keys, 1, 64], 1.0));
        let logits = [(3.0 * total).ln(), f32::NEG_INFINITY, 1e30, -5.0];
        let (sinks, mut lse) = (rig.values([4], &logits), rig.blank([1, queries, 4], PACKED));
        let op = Attention::new(&q, &kv, &kv).scale(0.01).sinks(&sinks);
        let output = floats(&rig.check(&op, shape, PACKED)?);
        op.log_sum_exp(lse.view_mut()).launch(&rig.stream, &mut rig.stream.zeros(shape)?)?;
        let some = f32::from(keys > 0);
        assert_close(&[output[0], output[64], output[128]], &[0.25 * some, some, 0.0], 1e-5);
        let sums = [(4.0 * total).ln(), total.ln(), 1e30, (total + (-5f32).exp()).ln()];
        assert_close(&lse.download(rig)?[..4], &sums, 1e-4);
    }
    Ok(())
}

/// The bias leaves each query one key, whose value is its place in the batch.
fn a_packed_bias_counts_keys_from_each_sequence<T: Float>(rig: &Rig) -> Outcome {
    let (shape, starts) = ([1, 30, 1, 64], vector(rig, &[0, 10, 30]));
    let (q, v) = (rig.constant::<T, 4>(shape, 0.0), rig.tensor(shape, PACKED, |i| (i / 64) as f32));
    let bias =
        rig.tensor([1, 1, 30, 20], PACKED, |i| if i % 20 == i / 20 % 7 { 0.0 } else { f32::NEG_INFINITY });
    let op = Attention::new(&q, &q, &v).packed_queries(&starts).packed_keys(&starts);
    for (token, row) in rig.check(&op.bias(&bias), shape, PACKED)?.chunks(64).enumerate() {
        assert_all(row, (token % 7 + if token < 10 { 0 } else { 10 }) as f32);
    }
    op.bias(bias.view().slice(3, ..19)?).launch(&rig.stream, &mut rig.stream.zeros(shape)?)?;
    assert_refused(rig.stream.synchronize(), "Index", &["`key_starts`", "row 1", "`bias`"]);
    Ok(())
}
