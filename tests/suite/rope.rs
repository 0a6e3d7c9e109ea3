mod latent;
mod norm;
mod quantized;

use std::f64::consts::TAU;

use approx::{assert_abs_diff_eq, assert_relative_eq};
use ferrokern::{CacheAppend, Element, Float, Op, Result, Rope, RopeFrequencies, Tensor, Yarn, bf16, f16};
use proptest::prelude::*;

use crate::support::bench::{Bench, SHAPE, passes};
use crate::support::{Guarded, Outcome, Placement, Rig, Samples, Suite, assert_refused, bits, floats, huge};

const PACKED: Placement = Placement::PACKED;

pub fn register(suite: &mut Suite) {
    latent::register(suite);
    norm::register(suite);
    quantized::register(suite);
    for_floats!(suite, layouts);
    for_floats!(suite, placements);
    for_floats!(suite, any_shape);
    for_floats!(suite, appends);
    for_floats!(suite, the_fused_append_is_a_rotation_then_an_append);
    suite.add("positions_far_out", positions_far_out);
    suite.add("a_bad_slot_is_skipped_and_reported", a_bad_slot_is_skipped_and_reported);
    suite.add("a_bad_slot_names_its_row", a_bad_slot_names_its_row);
    suite.add("llama3_slows_only_the_slow_pairs", llama3_slows_only_the_slow_pairs);
    suite.add("linear_and_yarn_agree_with_transformers", linear_and_yarn_agree_with_transformers);
    for_floats!(suite, a_scale_multiplies_what_rotates);
    suite.add("bad_arguments", bad_arguments);
    suite.add_huge("rope_and_append_past_i32", rope_and_append_past_i32);
    samples!(suite, samples);
    suite.add_bench(benches);
}

fn frequencies(rig: &Rig, dims: usize) -> Outcome<Tensor<f32, 1>> {
    Ok(RopeFrequencies::new(dims, 10_000.0).upload(&rig.stream)?)
}

fn positions(rig: &Rig, tokens: usize) -> Outcome<Tensor<i32, 1>> {
    let positions: Vec<i32> = (0..tokens).map(|_| rig.random.borrow_mut().i32(-100..200_000)).collect();
    Ok(rig.stream.upload(&positions, [tokens])?)
}

/// Different slots of `room`, with padding in every third place.
fn slots(rig: &Rig, tokens: usize, room: usize) -> Outcome<Tensor<i32, 1>> {
    let mut slots: Vec<i32> = (0..room as i32).collect();
    rig.random.borrow_mut().shuffle(&mut slots);
    slots.iter_mut().skip(2).step_by(3).for_each(|slot| *slot = -1);
    Ok(rig.stream.upload(&slots[..tokens], [tokens])?)
}

/// A cache in which any change shows.
fn cache<T: Element>(rig: &Rig, shape: [usize; 4], placement: Placement) -> Guarded<T, 4> {
    rig.tensor(shape, placement, |index| 10.0 + (index % 199) as f32)
}

fn launch<T: Float>(rig: &Rig, op: &impl Op<T, 3>, output: &mut Guarded<T, 3>, naive: bool) -> Result<()> {
    if naive {
        op.launch_naive(&rig.stream, output.view_mut())
    } else {
        op.launch(&rig.stream, output.view_mut())
    }
}

/// Requires that `actual` is what `append` makes of a new [`cache`].
#[track_caller]
fn assert_appended<T: Float, C: Element>(
    rig: &Rig,
    append: CacheAppend<T, C>,
    actual: &Guarded<C, 4>,
) -> Outcome {
    let expected = append.reference(&rig.stream, &cache(rig, actual.view().shape(), PACKED))?;
    let comparison = expected.compare(&actual.download(rig)?)?;
    assert!(comparison.passed(), "{comparison}\n{append:?}");
    Ok(())
}

/// Each case is a shape and the elements of a head that rotate.
fn layouts<T: Float>(rig: &Rig) -> Outcome {
    let whole = [([1, 1, 2], 2), ([9, 9, 64], 64), ([3, 5, 128], 128), ([2, 3, 72], 72), ([2, 2, 22], 22)];
    let partial = [([3, 4, 80], 32), ([2, 5, 80], 20), ([2, 1, 256], 64), ([2, 3, 13], 6), ([2, 2, 40], 0)];
    let empty = [([0, 4, 128], 128), ([3, 0, 64], 64), ([3, 2, 0], 0)];
    let small = [&whole[..], &partial, &empty].concat();
    for (shape, dims) in rig.cases(&small, &[([8192, 32, 128], 128), ([70_001, 3, 96], 48)]) {
        let (frequencies, positions) = (frequencies(rig, dims)?, positions(rig, shape[0])?);
        let x = || rig.tensor::<T, 3>(shape, PACKED, |index| (index as f32).sin());
        let (input, in_place) = (x(), Rope::in_place(&frequencies, &positions));
        let op = Rope::new(&input, &frequencies, &positions);
        for (op, in_place) in [(op, in_place), (op.interleaved(), in_place.interleaved())] {
            assert!(bits(&rig.check(&op, shape, PACKED)?) == bits(&rig.check_over(&in_place, x)?), "{op:?}");
        }
    }
    Ok(())
}

fn placements<T: Float>(rig: &Rig) -> Outcome {
    let (shape, frequencies, positions) = ([3, 5, 48], frequencies(rig, 32)?, positions(rig, 3)?);
    let run = |input: Placement, output: Placement| {
        let x = rig.tensor::<T, 3>(shape, input, |index| (index as f32).sin());
        rig.check(&Rope::new(&x, &frequencies, &positions), shape, output)
    };
    let aligned = run(PACKED, PACKED)?;
    for odd in [Placement::SHIFTED, Placement::STRIDED, Placement::RAGGED] {
        assert!(bits(&run(odd, PACKED)?) == bits(&aligned) && bits(&run(PACKED, odd)?) == bits(&aligned));
    }
    Ok(())
}

fn any_shape<T: Float>(rig: &Rig) -> Outcome {
    let width = || prop_oneof![0..40usize, (0..9usize).prop_map(|n| 8 * n)];
    let cases =
        ((1..20usize, 1..11usize, width(), width()), any::<bool>(), Placement::any(), Placement::any());
    rig.for_all(size_of::<T>() as u64, rig.runs(60, 300) as u32, cases, |&(sizes, interleaved, from, to)| {
        let (tokens, heads, pairs, rest) = sizes;
        let shape = [tokens, heads, 2 * pairs + rest];
        let (frequencies, positions) = (frequencies(rig, 2 * pairs)?, positions(rig, tokens)?);
        let x = rig.random::<T, 3>(shape, from);
        let op = Rope::new(&x, &frequencies, &positions);
        rig.check(&if interleaved { op.interleaved() } else { op }, shape, to).map(drop)
    })
}

/// Each case is the tokens and the shape of a cache.
fn appends<T: Float>(rig: &Rig) -> Outcome {
    let small =
        [(7, [3, 16, 2, 64]), (5, [9, 1, 5, 24]), (60, [2, 48, 1, 8]), (3, [1, 4, 1, 7]), (0, [1, 2, 1, 8])];
    for (tokens, shape @ [pages, page_size, heads, dim]) in rig.cases(&small, &[(8192, [600, 16, 8, 128])]) {
        let slots = slots(rig, tokens, pages * page_size)?;
        for placement in [PACKED, Placement::STRIDED, Placement::RAGGED] {
            let [key, value] = [(); 2].map(|()| rig.random::<T, 3>([tokens, heads, dim], placement));
            let alone = rig.check_over(&CacheAppend::new(&value, &slots), || cache(rig, shape, placement))?;
            let mut values = cache(rig, shape, placement);
            let both = CacheAppend::new(&key, &slots).values(&value, values.view_mut());
            rig.check_over(&both, || cache(rig, shape, PACKED))?;
            assert!(bits(&values.download(rig)?) == bits(&alone), "{shape:?} at {placement:?}");
        }
    }
    Ok(())
}

/// Each case is the tokens, the heads, the KV heads, the head dim and the elements that rotate.
fn the_fused_append_is_a_rotation_then_an_append<T: Float>(rig: &Rig) -> Outcome {
    let (stream, small) = (&rig.stream, [[1usize, 9, 3, 64, 64], [6, 4, 5, 48, 32], [4, 1, 1, 10, 6]]);
    for [tokens, heads, kv_heads, dim, dims] in rig.cases(&small, &[[4099, 32, 8, 128, 128]]) {
        let (shape, room) = ([tokens.div_ceil(16) + 1, 16, kv_heads, dim], tokens + 16);
        let (frequencies, positions) = (frequencies(rig, dims)?, positions(rig, tokens)?);
        let slots = slots(rig, tokens, room)?;
        let qkv = rig.random::<T, 3>([tokens, heads + 2 * kv_heads, dim], PACKED);
        let part = |start: usize, len: usize| qkv.view().slice(1, start..start + len);
        let (q, k, v) = (part(0, heads)?, part(heads, kv_heads)?, part(heads + kv_heads, kv_heads)?);
        for (naive, interleaved) in [(false, false), (false, true), (true, false)] {
            let rope = |x| Rope::new(x, &frequencies, &positions);
            let rope = |x| if interleaved { rope(x).interleaved() } else { rope(x) };
            let rotated = stream.upload(&rig.check(&rope(k), k.shape(), PACKED)?, k.shape())?;
            let [mut keys, mut values] = [PACKED, Placement::STRIDED].map(|at| cache(rig, shape, at));
            let mut query = rig.blank(q.shape(), PACKED);
            let fused = Rope::new(q, &frequencies, &positions).append(
                k,
                v,
                &slots,
                keys.view_mut(),
                values.view_mut(),
            );
            let fused = if interleaved { fused.interleaved() } else { fused };
            assert_eq!(fused.plan(&query)?.launches.len(), 1);
            launch(rig, &fused, &mut query, naive)?;
            assert!(bits(&query.download(rig)?) == bits(&rig.check(&rope(q), q.shape(), PACKED)?));
            assert_appended(rig, CacheAppend::new(&rotated, &slots), &keys)?;
            assert_appended(rig, CacheAppend::new(v, &slots), &values)?;
        }
    }
    Ok(())
}

fn positions_far_out(rig: &Rig) -> Outcome {
    let positions = rig.stream.upload(&[257, 131_071, (1 << 24) + 1, i32::MAX, i32::MIN], [5])?;
    let (x, one) = (rig.tensor::<f32, 3>([5, 1, 2], PACKED, |i| [1.0, 0.0][i % 2]), rig.constant([1], 1.0));
    let output = rig.check(&Rope::new(&x, &one, &positions), [5, 1, 2], PACKED)?;
    for (actual, expected) in output.into_iter().zip([0.8193, -0.5734, -0.8180, -0.5752]) {
        assert_abs_diff_eq!(actual, expected, epsilon = 1e-4);
    }
    // Here whole and half turns are the last that an `f32` tells apart.
    let positions: Vec<i32> =
        (0..64).flat_map(|i| [1, -1].map(|sign| sign * (26_000_000 + 450_001 * i))).collect();
    let (positions, x) =
        (rig.stream.upload(&positions, [128])?, x.view().slice(0, ..1)?.broadcast([128, 1, 2])?);
    rig.check(&Rope::new(x, &one, &positions), [128, 1, 2], PACKED).map(drop)
}

fn a_bad_slot_is_skipped_and_reported(rig: &Rig) -> Outcome {
    let (stream, x) = (&rig.stream, rig.constant::<f16, 3>([2, 1, 16], 1.0));
    let (frequencies, positions) = (frequencies(rig, 16)?, stream.zeros([2])?);
    for slot in [-1, -2, 8, i32::MAX, i32::MIN] {
        let slots = stream.upload(&[slot, 7], [2])?;
        for kernel in 0..3 {
            let [mut keys, mut values] = [(); 2].map(|()| rig.constant([2, 4, 1, 16], 0.0));
            let append = CacheAppend::new(&x, &slots);
            match kernel {
                0 => append.values(&x, values.view_mut()).launch(stream, keys.view_mut())?,
                1 => append.values(&x, values.view_mut()).launch_naive(stream, keys.view_mut())?,
                _ => Rope::new(&x, &frequencies, &positions)
                    .append(&x, &x, &slots, keys.view_mut(), values.view_mut())
                    .launch(stream, &mut stream.zeros([2, 1, 16])?)?,
            }
            if slot != -1 {
                assert_refused(stream.synchronize(), "Index", &["`slots`", &slot.to_string()]);
            }
            for cache in [keys, values] {
                assert_eq!(floats(&cache.download(rig)?), [[0.0; 7 * 16].as_slice(), &[1.0; 16]].concat());
            }
        }
    }
    Ok(())
}

fn llama3_slows_only_the_slow_pairs(rig: &Rig) -> Outcome {
    let plain = RopeFrequencies::new(128, 500_000.0);
    let scaled = rig.stream.download(&plain.llama3(8.0, 1.0, 4.0, 8192).upload(&rig.stream)?)?;
    let plain = rig.stream.download(&plain.upload(&rig.stream)?)?;
    assert_eq!((plain.len(), plain[0], plain[32]), (64, 1.0, 500_000f64.sqrt().recip() as f32));
    // The wavelengths of pairs 29 to 34 lie between 8192 / 4 and 8192.
    assert_eq!(scaled[..29], plain[..29]);
    assert!((35..64).all(|pair| scaled[pair] == plain[pair] / 8.0));
    for pair in 29..35 {
        let smooth = (8192.0 * f64::from(plain[pair]) / TAU - 1.0) / 3.0;
        let expected = (1.0 - smooth) / 8.0 + smooth;
        assert_abs_diff_eq!(f64::from(scaled[pair] / plain[pair]), expected, epsilon = 1e-6);
    }
    Ok(())
}

/// The expected values are from the functions of transformers 5.27, which compute in `f32`.
fn linear_and_yarn_agree_with_transformers(rig: &Rig) -> Outcome {
    let base = |base| RopeFrequencies::new(16, base);
    let cases: [(RopeFrequencies, [f32; 8], f32); 6] = [
        (
            base(1e4).linear(4.0),
            [0.25, 0.07905694, 0.025, 0.007905695, 0.0025, 7.905695e-4, 2.5e-4, 7.905695e-5],
            1.0,
        ),
        (
            base(1e4).yarn(Yarn::new(4.0, 4096)),
            [1.0, 0.3162278, 0.1, 0.02569351, 0.00625, 0.001383497, 2.5e-4, 7.905695e-5],
            1.138629,
        ),
        (
            base(15e4).yarn(Yarn::new(32.0, 4096).truncate(false)),
            [1.0, 0.225418, 0.05081328, 0.006794959, 4.564839e-4, 1.818834e-5, 4.099978e-6, 9.24209e-7],
            1.346574,
        ),
        (
            base(1e4).yarn(Yarn::new(8.0, 2048).beta_fast(8.0).beta_slow(2.0)),
            [1.0, 0.3162278, 0.1, 0.03162278, 0.005625, 3.952847e-4, 1.25e-4, 3.952847e-5],
            1.207944,
        ),
        // The ramp starts before the first pair, and ends after the last.
        (
            base(10.0).yarn(Yarn::new(2.0, 100)),
            [1.0, 0.7123995, 0.5061072, 0.358442, 0.2529822, 0.177853, 0.1244796, 0.08667889],
            1.069315,
        ),
        // The ramp is empty.
        (
            base(1e4).yarn(Yarn::new(2.0, 6)),
            [1.0, 0.1581139, 0.05, 0.01581139, 0.005, 0.001581139, 5e-4, 1.581139e-4],
            1.069315,
        ),
    ];
    for (scaled, frequencies, attention_factor) in cases {
        let actual = rig.stream.download(&scaled.upload(&rig.stream)?)?;
        assert_relative_eq!(actual[..], frequencies[..], epsilon = 0.0, max_relative = 2e-6);
        assert_relative_eq!(scaled.attention_factor(), attention_factor, max_relative = 1e-6);
    }
    Ok(())
}

fn a_scale_multiplies_what_rotates<T: Float>(rig: &Rig) -> Outcome {
    for (shape, dims) in [([3, 5, 64], 64), ([2, 3, 13], 6)] {
        let (frequencies, positions) = (frequencies(rig, dims)?, positions(rig, shape[0])?);
        let x = rig.random::<T, 3>(shape, PACKED);
        let op = Rope::new(&x, &frequencies, &positions).scale(1.35);
        rig.check(&op, shape, PACKED)?;
        rig.check(&op.interleaved(), shape, PACKED)?;
    }
    // At position 0 nothing turns.
    let (x, zero, frequencies) =
        (rig.constant::<T, 3>([1, 1, 4], 2.0), rig.stream.zeros([1])?, frequencies(rig, 2)?);
    let [mut keys, mut values] = [(); 2].map(|()| rig.blank([1, 1, 1, 4], PACKED));
    let op = Rope::new(&x, &frequencies, &zero).scale(1.5).append(
        &x,
        &x,
        &zero,
        keys.view_mut(),
        values.view_mut(),
    );
    assert_eq!(floats(&rig.check(&op, [1, 1, 4], PACKED)?), [3.0, 3.0, 2.0, 2.0]);
    assert_eq!(floats(&keys.download(rig)?), [3.0, 3.0, 2.0, 2.0]);
    assert_eq!(floats(&values.download(rig)?), [2.0; 4]);
    Ok(())
}

fn bad_arguments(rig: &Rig) -> Outcome {
    const SHAPE: [usize; 3] = [3, 2, 8];
    let (stream, x) = (&rig.stream, rig.constant::<bf16, 3>(SHAPE, 1.0));
    let (four, five) = (frequencies(rig, 8)?, frequencies(rig, 10)?);
    let (ids, few_ids) = (stream.zeros([3])?, stream.zeros([2])?);
    let op = Rope::new(&x, &four, &ids);
    rig.refuses(&op, [3, 2, 4], "Shape", &["Rope", "`output`", "[3, 2, 4]", "[3, 2, 8]"])?;
    rig.refuses(&Rope::new(&x, &five, &ids), SHAPE, "Shape", &["`frequencies`", "[5]", "8"])?;
    rig.refuses(&Rope::new(&x, &four, &few_ids), SHAPE, "Shape", &["`positions`", "[2]", "[3]"])?;
    rig.refuses(&op.scale(f32::NAN), SHAPE, "Value", &["`scale`", "NaN"])?;
    let turned = rig.constant::<bf16, 3>([3, 8, 2], 1.0);
    rig.refuses(&Rope::new(turned.view().transpose(), &four, &ids), SHAPE, "Layout", &["`input`"])?;

    let (mut keys, mut values) = (stream.zeros([1, 4, 2, 8])?, stream.zeros([1, 4, 2, 8])?);
    let mut larger = stream.zeros([2, 4, 2, 8])?;
    rig.refuses(&op.append(&turned, &x, &ids, &mut keys, &mut values), SHAPE, "Shape", &["`key`"])?;
    rig.refuses(&op.append(&x, &turned, &ids, &mut keys, &mut values), SHAPE, "Shape", &["`value`"])?;
    rig.refuses(&op.append(&x, &x, &few_ids, &mut keys, &mut values), SHAPE, "Shape", &["`slots`"])?;
    rig.refuses(&op.append(&x, &x, &ids, &mut keys, &mut larger), SHAPE, "Shape", &["`value_cache`"])?;
    let headless = Rope::in_place(&four, &ids).append(&x, &x, &ids, &mut keys, &mut values);
    rig.refuses(&headless, [3, 0, 8], "Shape", &["`input`", "one head"])?;
    rig.refuses(&CacheAppend::new(&x, &ids), [1, 4, 1, 8], "Shape", &["CacheAppend", "`output`"])?;
    rig.refuses(&CacheAppend::new(&x, &ids), [0, 4, 2, 8], "Shape", &["`output`", "one slot"])?;

    let usual = RopeFrequencies::new(8, 100.0);
    for (frequencies, name) in [
        (RopeFrequencies::new(7, 100.0), "`dims`"),
        (RopeFrequencies::new(usize::MAX - 1, 100.0), "`dims`"),
        (RopeFrequencies::new(8, f64::NAN), "`base`"),
        (usual.llama3(0.0, 1.0, 4.0, 8192), "`factor`"),
        (usual.llama3(8.0, 4.0, 1.0, 8192), "`high_freq_factor`"),
        (usual.linear(0.5), "`factor`"),
        (usual.yarn(Yarn::new(f64::INFINITY, 64)), "`factor`"),
        (usual.yarn(Yarn::new(2.0, 0)), "`original_context`"),
        (usual.yarn(Yarn::new(2.0, 64).beta_slow(0.0)), "`beta_slow`"),
        (usual.yarn(Yarn::new(2.0, 64).beta_fast(0.5)), "`beta_fast`"),
        (RopeFrequencies::new(8, 1.0).yarn(Yarn::new(2.0, 64)), "`base`"),
    ] {
        assert_refused(frequencies.upload(stream), "Value", &[name]);
    }
    Ok(())
}

fn a_bad_slot_names_its_row(rig: &Rig) -> Outcome {
    let (key, slots) = (rig.stream.zeros([3, 1, 64])?, rig.stream.upload(&[0, -1, 32], [3])?);
    rig.names_rows(CacheAppend::new(&key, &slots), [2, 16, 1, 64], &[("slots", 2, 32.0)])
}

/// The last token has half a turn, and is appended to the last slot.
fn rope_and_append_past_i32(rig: &Rig) -> Outcome {
    const HEADS: [usize; 3] = [huge::ROWS, huge::WIDTH / 128, 128];
    let stream = &rig.stream;
    let (x, mut y) = (huge::ending_in(rig, |_| 2.0)?, huge::ending_in(rig, |_| f32::NAN)?);
    let (half_turn, ones) =
        (rig.constant([64], std::f32::consts::PI), stream.upload(&vec![1; huge::ROWS], [huge::ROWS])?);
    let heads = x.view().reshape(HEADS)?;
    Rope::new(heads, &half_turn, &ones).launch(stream, y.view_mut().reshape(HEADS)?)?;
    huge::assert_rows(rig, y.view(), 0.0, |_| -2.0)?;

    let weight = rig.constant([128], 3.0);
    Rope::new(heads, &half_turn, &ones).norm(&weight).launch(stream, y.view_mut().reshape(HEADS)?)?;
    huge::assert_rows(rig, y.view(), 0.0, |_| -3.0)?;

    let slots = stream.upload(&(0..huge::ROWS as i32).collect::<Vec<_>>(), [huge::ROWS])?;
    CacheAppend::new(heads, &slots)
        .launch(stream, y.view_mut().reshape([huge::ROWS, 1, huge::WIDTH / 128, 128])?)?;
    huge::assert_rows(rig, y.view(), 0.0, |_| 2.0)
}

fn samples<T: Float>(samples: &Samples) -> Outcome {
    let (rig, ids) = (samples.rig, samples.indices(&[0, 2, 39])?);
    for dim in [64, 22] {
        let shape = [samples.rows(3), 5, dim];
        let (heads, frequencies) = (rig.random::<T, 3>(shape, PACKED), rig.constant([dim / 2], 0.1));
        samples.run(Rope::new(&heads, &frequencies, &ids), shape)?;
        samples.run(Rope::new(&heads, &frequencies, &ids).norm(&rig.random([dim], PACKED)), shape)?;
        samples.run_over(CacheAppend::new(&heads, &ids), || rig.constant([3, 16, 5, dim], 7.0))?;

        let (scales, weight) = (rig.constant([5], 0.01), rig.random([dim], PACKED));
        let quantized = CacheAppend::quantized(&heads, &ids, &scales);
        samples.run_over(quantized, || rig.constant([40, 1, 5, dim], 7.0))?;
        let [mut keys, mut values] = [(); 2].map(|()| rig.constant([1, 48, 5, dim], 7.0));
        let (keys, values, op) = (keys.view_mut(), values.view_mut(), Rope::new(&heads, &frequencies, &ids));
        let fused = op.append_quantized(&heads, &heads, &ids, keys, values, &scales, &scales);
        samples.run(fused.key_norm(&weight), shape)?;
    }
    Ok(())
}

fn benches(bench: &mut Bench) -> Result<()> {
    let (x, slots) = (bench.random([SHAPE[0], 32, 128])?, bench.shuffled(SHAPE[0])?);
    let frequencies = RopeFrequencies::new(128, 500_000.0).upload(&bench.stream)?;
    bench.compare("rope/16384x32x128", Rope::new(&x, &frequencies, &slots), x.shape(), passes(2))?;
    let weight = bench.random([128])?;
    let normed = Rope::new(&x, &frequencies, &slots).norm(&weight);
    bench.compare("norm_rope/16384x32x128", normed, x.shape(), passes(2))?;
    bench.compare("cache_append/16384x32x128", CacheAppend::new(&x, &slots), [1024, 16, 32, 128], passes(2))
}
