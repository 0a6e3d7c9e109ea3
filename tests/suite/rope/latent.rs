//! Appends to a latent cache.

use ferrokern::{Element, Float, Op, Result, RmsNorm, Rope, RopeFrequencies, bf16, e4m3, f16};
use proptest::prelude::*;

use super::{PACKED, cache, frequencies, launch, positions, slots};
use crate::support::bench::{Bench, SHAPE};
use crate::support::{Guarded, Outcome, Placement, Rig, Samples, Suite, bits, floats, named};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, latent_rows_of_any_shape);
    suite.add("latent_append_is_one_launch", latent_append_is_one_launch);
    suite.add("latent_bad_entries_are_skipped_and_reported", latent_bad_entries_are_skipped_and_reported);
    suite.add("latent_bad_arguments", latent_bad_arguments);
    samples!(suite, latent_samples);
    suite.add_bench(benches);
}

#[derive(Debug)]
struct Case {
    tokens: usize,
    /// The latent values of a token, and the pairs of its key.
    sizes: [usize; 2],
    /// Of the queries, the latent and the cache.
    placements: [Placement; 3],
    interleaved: bool,
    norms_queries: bool,
    naive: bool,
}

fn latent_rows_of_any_shape<T: Float>(rig: &Rig) -> Outcome {
    let sizes = prop_oneof![
        Just([512, 32]),
        (1..=64usize, 0..9usize).prop_map(|(a, b)| [8 * a, 4 * b]),
        [1..70usize, 0..40usize]
    ];
    let placement = || prop_oneof![Just(PACKED), Placement::any()];
    let cases = (
        0..7usize,
        sizes,
        [placement(), placement(), placement()],
        [0.5, 0.2, 0.3].map(prop::bool::weighted),
    );
    let cases = cases.prop_map(|(tokens, sizes, placements, [interleaved, norms_queries, naive])| Case {
        tokens,
        sizes,
        placements,
        interleaved,
        norms_queries,
        naive,
    });
    rig.for_all(size_of::<T>() as u64, rig.runs(30, 200) as u32, cases, |case| check::<T>(rig, case))
}

/// The rows of `after` that `slots` name, with their tokens. Every other row must be that of a new [`cache`].
fn appended_rows<C: Element>(
    rig: &Rig,
    after: &Guarded<C, 4>,
    slots: &[i32],
) -> Outcome<Vec<(usize, Vec<C>)>> {
    let shape @ [.., dim] = after.view().shape();
    let (before, after) = (cache::<C>(rig, shape, PACKED).download(rig)?, after.download(rig)?);
    let mut rows = Vec::new();
    for (slot, (old, new)) in (0..).zip(before.chunks(dim).zip(after.chunks(dim))) {
        match slots.iter().position(|&named| named == slot) {
            Some(token) => rows.push((token, new.to_vec())),
            None => assert!(bits(old) == bits(new), "slot {slot} changed"),
        }
    }
    Ok(rows)
}

/// Holds the norm against `RmsNorm`'s reference. The rest must have the bits of separate ops.
fn check<T: Float>(rig: &Rig, case: &Case) -> Outcome {
    let &Case { tokens, sizes: [width, pairs], placements: [of_queries, of_latent, of_cache], naive, .. } =
        case;
    let (dim, query_shape, key_shape) =
        (width + 2 * pairs, [tokens, 5, (2 * pairs).max(8)], [tokens, 1, 2 * pairs]);
    let (frequencies, positions, slots) =
        (frequencies(rig, 2 * pairs)?, positions(rig, tokens)?, slots(rig, tokens, 9)?);
    let (query, latent) = (rig.random::<T, 3>(query_shape, of_queries), rig.random([tokens, dim], of_latent));
    let (weight, query_weight) = (rig.random([width], of_latent), rig.random([query_shape[2]], PACKED));
    let (scale, ids) = (rig.constant([1], 0.007), rig.stream.download(&slots)?);

    let rope = Rope::new(&query, &frequencies, &positions).scale(1.25).epsilon(0.1);
    let rope = if case.interleaved { rope.interleaved() } else { rope };
    let rope = if case.norms_queries { rope.norm(&query_weight) } else { rope };
    let (mut plain, mut codes) = (cache(rig, [3, 3, 1, dim], of_cache), cache(rig, [3, 3, 1, dim], of_cache));
    let ops = [
        rope,
        rope.append_latent(&latent, &weight, &slots, plain.view_mut()),
        rope.append_latent_quantized(&latent, &weight, &slots, codes.view_mut(), &scale),
    ];
    let mut outputs = Vec::new();
    for op in ops {
        let mut output = rig.blank(query_shape, PACKED);
        launch(rig, &op, &mut output, naive)?;
        outputs.push(output.download(rig)?);
    }
    assert!(outputs.iter().all(|output| bits(output) == bits(&outputs[0])));

    let keys =
        rig.values::<f32, 3>(key_shape, &floats(&rig.stream.download(latent.view().slice(1, width..)?)?));
    let wide = Rope::new(&keys, &frequencies, &positions).scale(1.25);
    let keys = rig.check(&if case.interleaved { wide.interleaved() } else { wide }, key_shape, PACKED)?;
    for ((token, row), (_, codes)) in
        appended_rows(rig, &plain, &ids)?.into_iter().zip(appended_rows(rig, &codes, &ids)?)
    {
        let values = latent.view().slice(0, token..=token)?.slice(1, ..width)?;
        let norm = RmsNorm::new(values, &weight).epsilon(0.1).reference(&rig.stream, values)?;
        let comparison = norm.compare(&row[..width])?;
        assert!(comparison.passed(), "{comparison}");
        let key = &keys[token * 2 * pairs..][..2 * pairs];
        assert!(bits(&row[width..]) == bits(&Vec::from_iter(key.iter().map(|&x| T::from_f32(x)))));
        let unscaled = floats(&row[..width]).into_iter().chain(key.iter().copied());
        assert!(bits(&codes) == bits(&Vec::from_iter(unscaled.map(|x| e4m3::from_f32(x / 0.007)))));
    }
    Ok(())
}

fn latent_append_is_one_launch(rig: &Rig) -> Outcome {
    let (projected, latent) = (rig.random::<bf16, 3>([2, 16, 192], PACKED), rig.random([2, 576], PACKED));
    let (frequencies, ids, weight) =
        (frequencies(rig, 64)?, rig.stream.zeros([2])?, rig.random([512], PACKED));
    let (mut cache, query) = (rig.stream.zeros([1, 4, 1, 576])?, rig.stream.zeros([2, 16, 576])?);
    let op = Rope::new(projected.view().slice(2, 128..)?, &frequencies, &ids).interleaved();
    let plan = op.append_latent(&latent, &weight, &ids, &mut cache).plan(query.view().slice(2, 512..)?)?;
    assert_eq!(plan.launches.len(), 1, "{plan}");
    Ok(())
}

fn latent_bad_entries_are_skipped_and_reported(rig: &Rig) -> Outcome {
    let (stream, x, latent) =
        (&rig.stream, rig.constant::<f16, 3>([4, 1, 16], 1.0), rig.constant([4, 24], 2.0));
    let (frequencies, zeros, weight) = (frequencies(rig, 16)?, stream.zeros([4])?, rig.constant([8], 2.0));
    let bad_slots = [("slots", 1, 2.0), ("slots", 3, -2.0)];
    for (slots, scale, expected, stored) in
        [([-1, 2, 1, -2], 0.5, &bad_slots[..], 4.0), ([-1, -1, 1, -1], 0.0, &[("cache_scale", 0, 0.0)], 0.0)]
    {
        let (slots, scale) = (stream.upload(&slots, [4])?, rig.constant([1], scale));
        for naive in [false, true] {
            let mut cache = stream.zeros([1, 2, 1, 24])?;
            let op = Rope::new(&x, &frequencies, &zeros);
            let op = op.append_latent_quantized(&latent, &weight, &slots, &mut cache, &scale);
            launch(rig, &op, &mut rig.blank([4, 1, 16], PACKED), naive)?;
            let (cache, mut rows) = stream.download_with_bad_rows(&cache)?;
            rows.sort_by_key(|bad| bad.row);
            assert_eq!(named(&rows), expected);
            assert_eq!(cache, [[e4m3::default(); 24], [e4m3::from_f32(stored); 24]].concat());
        }
    }
    Ok(())
}

fn latent_bad_arguments(rig: &Rig) -> Outcome {
    const SHAPE: [usize; 3] = [2, 1, 8];
    let (stream, x, frequencies) = (&rig.stream, rig.constant::<bf16, 3>(SHAPE, 1.0), frequencies(rig, 8)?);
    let (ids, scales) = (stream.zeros([2])?, rig.constant([2], 1.0));
    let op = Rope::new(&x, &frequencies, &ids);
    // The shapes of the latent, the weight, the slots and the cache.
    for (latent, weight, slots, cache, words) in [
        ([3, 24], 16, 2, [1, 4, 1, 24], ["`latent`", "[3, 24]"]),
        ([2, 8], 0, 2, [1, 4, 1, 8], ["`latent`", "1 to 512"]),
        ([2, 528], 520, 2, [1, 4, 1, 528], ["`latent`", "1 to 512"]),
        ([2, 24], 24, 2, [1, 4, 1, 24], ["`weight`", "[16]"]),
        ([2, 24], 16, 3, [1, 4, 1, 24], ["`slots`", "[3]"]),
        ([2, 24], 16, 2, [1, 4, 2, 24], ["`cache`", "[1, 4, 1, 24]"]),
        ([2, 24], 16, 2, [0, 4, 1, 24], ["`cache`", "one slot"]),
    ] {
        let (latent, weight, slots) =
            (stream.zeros(latent)?, stream.zeros([weight])?, stream.zeros([slots])?);
        rig.refuses(
            &op.append_latent(&latent, &weight, &slots, &mut stream.zeros(cache)?),
            SHAPE,
            "Shape",
            &words,
        )?;
    }
    let (latent, weight, mut codes) =
        (stream.zeros([2, 24])?, stream.zeros([16])?, stream.zeros([1, 4, 1, 24])?);
    let quantized = op.append_latent_quantized(&latent, &weight, &ids, &mut codes, &scales);
    rig.refuses(&quantized, SHAPE, "Shape", &["`cache_scale`", "[1]"])?;
    let (mut keys, mut values) = (stream.zeros([1, 4, 1, 8])?, stream.zeros([1, 4, 1, 8])?);
    rig.refuses(
        &quantized.append(&x, &x, &ids, &mut keys, &mut values),
        SHAPE,
        "Value",
        &["`latent`", "only one"],
    )
}

fn latent_samples<T: Float>(samples: &Samples) -> Outcome {
    let (rig, ids, shape) = (samples.rig, samples.indices(&[0, 2, 39])?, [samples.rows(3), 5, 64]);
    let (query, latent) = (rig.random::<T, 3>(shape, PACKED), rig.random([shape[0], 576], PACKED));
    let (frequencies, weight, scale) =
        (rig.constant([32], 0.1), rig.random([512], PACKED), rig.constant([1], 0.01));
    let (mut plain, mut codes) = (rig.constant([3, 16, 1, 576], 7.0), rig.constant([3, 16, 1, 576], 7.0));
    let op = Rope::new(&query, &frequencies, &ids).interleaved();
    samples.run(op.append_latent(&latent, &weight, &ids, plain.view_mut()), shape)?;
    samples.run(op.append_latent_quantized(&latent, &weight, &ids, codes.view_mut(), &scale), shape)
}

fn benches(bench: &mut Bench) -> Result<()> {
    let shape @ [tokens, heads, dim] = [2 * SHAPE[0], 16, 64];
    let (query, latent, weight) = (bench.random(shape)?, bench.random([tokens, 576])?, bench.random([512])?);
    let (slots, mut cache) = (bench.shuffled(tokens)?, bench.stream.zeros([tokens / 64, 64, 1, 576])?);
    let frequencies = RopeFrequencies::new(dim, 10_000.0).upload(&bench.stream)?;
    let op = Rope::new(&query, &frequencies, &slots).append_latent(&latent, &weight, &slots, &mut cache);
    let bytes =
        criterion::Throughput::BytesDecimal((2 * tokens * (heads * dim + 576) * size_of::<bf16>()) as u64);
    bench.compare(&format!("rope_append_latent/{tokens}x{heads}x{dim}"), op.interleaved(), shape, bytes)
}
