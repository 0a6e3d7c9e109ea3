//! QK-norm.

use ferrokern::{CacheAppend, Float, Op, RmsNorm, Rope, bf16, f16};
use proptest::prelude::*;

use super::{PACKED, assert_appended, cache, frequencies, positions, slots};
use crate::support::{Outcome, Placement, Rig, Suite, assert_all, bits, floats, named};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, any_normed_shape);
    for_floats!(suite, normed_heads_of_models);
    for_floats!(suite, the_fused_norms_are_those_of_separate_calls);
    suite.add("the_norm_is_rms_norm", the_norm_is_rms_norm);
    suite.add("a_norm_keeps_to_its_head", a_norm_keeps_to_its_head);
    suite.add("a_normed_key_reports_its_bad_slot", a_normed_key_reports_its_bad_slot);
    suite.add("bad_norms", bad_norms);
}

fn any_normed_shape<T: Float>(rig: &Rig) -> Outcome {
    let width = || prop_oneof![0..40usize, (0..9usize).prop_map(|n| 8 * n)];
    let placements = [Placement::any(), Placement::any(), Placement::any()];
    let cases = ((1..12usize, 1..11usize, width(), width()), any::<[bool; 2]>(), placements);
    rig.for_all(
        size_of::<T>() as u64,
        rig.runs(60, 300) as u32,
        cases,
        |&(sizes, options, [from, weight_at, to])| {
            let ((tokens, heads, pairs, rest), [interleaved, as_gemma]) = (sizes, options);
            let shape = [tokens, heads, 2 * pairs + rest];
            let (frequencies, positions) = (frequencies(rig, 2 * pairs)?, positions(rig, tokens)?);
            let (x, weight) = (rig.random::<T, 3>(shape, from), rig.random([shape[2]], weight_at));
            let op = Rope::new(&x, &frequencies, &positions).norm(&weight);
            let op = if as_gemma { op.one_plus_weight().epsilon(0.25).scale(1.2) } else { op };
            rig.check(&if interleaved { op.interleaved() } else { op }, shape, to).map(drop)
        },
    )
}

/// Each case is a shape and the elements of a head that rotate. Neither working in place nor alignment changes a bit.
fn normed_heads_of_models<T: Float>(rig: &Rig) -> Outcome {
    let largest = 1024 / size_of::<T>();
    let small = [([5, 9, 128], 128), ([3, 2, 96], 96), ([2, 3, 256], 64), ([2, 1, largest], largest)];
    for (shape, dims) in rig.cases(&small, &[([8191, 32, 128], 128)]) {
        let (frequencies, positions) = (frequencies(rig, dims)?, positions(rig, shape[0])?);
        let x = |placement| {
            rig.tensor::<T, 3>(shape, placement, |index| (index as f32).sin() * (1 + index / 100 % 7) as f32)
        };
        let (input, weight) = (x(PACKED), rig.random([shape[2]], PACKED));
        let expected =
            rig.check(&Rope::new(&input, &frequencies, &positions).norm(&weight), shape, PACKED)?;
        for placement in [PACKED, Placement::RAGGED] {
            let in_place = Rope::in_place(&frequencies, &positions).norm(&weight);
            assert!(bits(&rig.check_over(&in_place, || x(placement))?) == bits(&expected), "{shape:?}");
        }
    }
    Ok(())
}

/// Each case is the tokens, the heads, the KV heads, the head dim and the elements that rotate.
fn the_fused_norms_are_those_of_separate_calls<T: Float>(rig: &Rig) -> Outcome {
    let (stream, small) = (&rig.stream, [[1usize, 9, 3, 128, 128], [6, 4, 5, 48, 32], [4, 1, 1, 10, 6]]);
    for [tokens, heads, kv_heads, dim, dims] in rig.cases(&small, &[[4099, 32, 8, 128, 128]]) {
        let (shape, slots) = ([tokens.div_ceil(16) + 1, 16, kv_heads, dim], slots(rig, tokens, tokens + 16)?);
        let (frequencies, positions) = (frequencies(rig, dims)?, positions(rig, tokens)?);
        let qkv = rig.random::<T, 3>([tokens, heads + 2 * kv_heads, dim], PACKED);
        let part = |start: usize, len: usize| qkv.view().slice(1, start..start + len);
        let (q, k, v) = (part(0, heads)?, part(heads, kv_heads)?, part(heads + kv_heads, kv_heads)?);
        let [q_weight, k_weight] = [(); 2].map(|()| rig.random::<T, 1>([dim], PACKED));
        for (naive, norms_q, norms_k) in
            [(false, true, true), (false, true, false), (false, false, true), (true, true, true)]
        {
            let launch = |op: Rope<T>, shape| -> Outcome<Vec<T>> {
                let mut output = rig.blank(shape, PACKED);
                assert_eq!(op.plan(&output)?.launches.len(), 1);
                let reference = op.reference(stream, &output)?;
                super::launch(rig, &op, &mut output, naive)?;
                let output = output.download(rig)?;
                assert!(reference.compare(&output)?.passed(), "{op:?}");
                Ok(output)
            };
            let [query, key] =
                [(q, &q_weight, norms_q), (k, &k_weight, norms_k)].map(|(x, weight, norms)| {
                    let op = Rope::new(x, &frequencies, &positions);
                    if norms { op.norm(weight) } else { op }
                });
            let [mut keys, mut values] = [PACKED, Placement::STRIDED].map(|at| cache(rig, shape, at));
            let fused = query.append(k, v, &slots, keys.view_mut(), values.view_mut());
            let fused = if norms_k { fused.key_norm(&k_weight) } else { fused };
            assert!(bits(&launch(fused, q.shape())?) == bits(&launch(query, q.shape())?), "{query:?}");

            let rotated = stream.upload(&launch(key, k.shape())?, k.shape())?;
            assert_appended(rig, CacheAppend::new(&rotated, &slots), &keys)?;
            assert_appended(rig, CacheAppend::new(v, &slots), &values)?;
        }
    }
    Ok(())
}

/// At position 0 nothing turns. The values are small, so that epsilon counts.
fn the_norm_is_rms_norm(rig: &Rig) -> Outcome {
    const SHAPE: [usize; 3] = [3, 5, 64];
    let (x, weight) =
        (rig.tensor::<f16, 3>(SHAPE, PACKED, |i| 0.01 * (i as f32).sin()), rig.random([64], PACKED));
    let (frequencies, zeros) = (frequencies(rig, 32)?, rig.stream.zeros([3])?);
    let (fused, alone) = (Rope::new(&x, &frequencies, &zeros).norm(&weight), RmsNorm::new(&x, &weight));
    for (fused, alone) in
        [(fused, alone), (fused.epsilon(1e-3).one_plus_weight(), alone.epsilon(1e-3).one_plus_weight())]
    {
        let comparison = alone.reference(&rig.stream, &x)?.compare(&rig.check(&fused, SHAPE, PACKED)?)?;
        assert!(comparison.passed(), "{comparison}");
    }
    Ok(())
}

/// All these heads are in one warp.
fn a_norm_keeps_to_its_head(rig: &Rig) -> Outcome {
    const SHAPE: [usize; 3] = [3, 2, 48];
    let x = rig.tensor::<bf16, 3>(SHAPE, PACKED, |index| {
        if index == 100 { f32::NAN } else { (1 << (index / 48)) as f32 }
    });
    let (weight, frequencies, zeros) =
        (rig.constant([48], 2.0), frequencies(rig, 48)?, rig.stream.zeros([3])?);
    let output = rig.check(&Rope::new(&x, &frequencies, &zeros).norm(&weight), SHAPE, PACKED)?;
    assert!(floats(&output[96..144]).iter().all(|element| element.is_nan()));
    assert_all(&[&output[..96], &output[144..]].concat(), 2.0);
    Ok(())
}

fn a_normed_key_reports_its_bad_slot(rig: &Rig) -> Outcome {
    let (stream, x, weight) = (&rig.stream, rig.constant::<f16, 3>([2, 1, 16], 4.0), rig.constant([16], 2.0));
    let (frequencies, zeros, slots) =
        (frequencies(rig, 16)?, stream.zeros([2])?, stream.upload(&[1, 2], [2])?);
    let (mut keys, mut values) = (stream.zeros([1, 2, 1, 16])?, stream.zeros([1, 2, 1, 16])?);
    let op = Rope::new(&x, &frequencies, &zeros).append(&x, &x, &slots, &mut keys, &mut values);
    op.key_norm(&weight).launch(stream, &mut stream.zeros([2, 1, 16])?)?;
    let (keys, bad) = stream.download_with_bad_rows(&keys)?;
    assert_eq!(named(&bad), [("slots", 1, 2.0)]);
    assert_eq!(floats(&keys), [[0.0; 16], [2.0; 16]].concat());
    Ok(())
}

fn bad_norms(rig: &Rig) -> Outcome {
    const SHAPE: [usize; 3] = [3, 2, 8];
    let (x, weight, short) =
        (rig.constant::<f32, 3>(SHAPE, 1.0), rig.constant([8], 1.0), rig.constant([4], 1.0));
    let (frequencies, ids) = (frequencies(rig, 2)?, rig.stream.zeros([3])?);
    let op = Rope::new(&x, &frequencies, &ids);
    rig.refuses(&op.norm(&short), SHAPE, "Shape", &["Rope", "`norm`", "[4]", "[8]"])?;
    rig.refuses(&op.norm(weight.view().slice(0, ..1)?.broadcast([8])?), SHAPE, "Layout", &["`norm`"])?;
    rig.refuses(&op.norm(&weight).epsilon(-1.0), SHAPE, "Value", &["`epsilon`"])?;
    rig.refuses(&op.key_norm(&weight), SHAPE, "Value", &["`key_norm`", "`append`"])?;
    let (mut keys, mut values) = (rig.stream.zeros([1, 4, 2, 8])?, rig.stream.zeros([1, 4, 2, 8])?);
    rig.refuses(
        &op.append(&x, &x, &ids, &mut keys, &mut values).key_norm(&short),
        SHAPE,
        "Shape",
        &["`key_norm`"],
    )?;
    // One pair counts for 32 bytes, and so leaves room for 248 other elements.
    let wide = rig.constant::<f32, 1>([251], 1.0);
    rig.refuses(
        &Rope::in_place(&frequencies, &ids).norm(&wide),
        [3, 1, 251],
        "Shape",
        &["`input`", "1 KiB"],
    )?;
    let widest = Rope::in_place(&frequencies, &ids).norm(wide.view().slice(0, ..250)?);
    rig.check_over(&widest, || rig.constant([3, 1, 250], 1.0)).map(drop)
}
