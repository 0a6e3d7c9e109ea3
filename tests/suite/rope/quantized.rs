//! Appends to FP8 caches.

use ferrokern::{CacheAppend, Float, Op, Rope, bf16, e4m3, f16};

use super::{PACKED, assert_appended, cache, frequencies, launch, positions, slots};
use crate::support::{Outcome, Placement, Rig, Suite, bits, floats, named};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, quantized_appends);
    for_floats!(suite, the_fused_append_quantizes_the_unrounded_rotation);
    suite.add("a_quantized_append_divides_exactly", a_quantized_append_divides_exactly);
    suite.add("a_bad_scale_is_skipped_and_reported", a_bad_scale_is_skipped_and_reported);
    suite.add("bad_scales", bad_scales);
}

/// The smallest of these saturates.
fn scale(head: usize) -> f32 {
    0.003 + 0.0171 * head as f32
}

/// Each case is the tokens and the shape of a cache.
fn quantized_appends<T: Float>(rig: &Rig) -> Outcome {
    let small = [(7, [2, 48, 2, 64]), (5, [9, 1, 5, 24]), (3, [1, 4, 1, 7]), (0, [1, 2, 1, 8])];
    for (tokens, shape @ [pages, page_size, heads, dim]) in rig.cases(&small, &[(8192, [200, 48, 8, 128])]) {
        let slots = slots(rig, tokens, pages * page_size)?;
        let (each, shared) = (rig.tensor([heads], PACKED, scale), rig.constant([1], 0.3));
        for (placement, [key_scales, value_scales]) in
            [(PACKED, [&each, &shared]), (PACKED, [&shared, &each]), (Placement::RAGGED, [&each, &shared])]
        {
            let [key, value] = [(); 2].map(|()| rig.random::<T, 3>([tokens, heads, dim], placement));
            let alone = CacheAppend::quantized(&value, &slots, value_scales);
            let alone = rig.check_over(&alone, || cache(rig, shape, placement))?;
            let mut values = cache(rig, shape, placement);
            let keys = CacheAppend::quantized(&key, &slots, key_scales);
            let both = keys.quantized_values(&value, values.view_mut(), value_scales);
            rig.check_over(&both, || cache(rig, shape, PACKED))?;
            assert!(bits(&values.download(rig)?) == bits(&alone), "{shape:?} at {placement:?}");
        }
    }
    Ok(())
}

/// Each case is the tokens, the heads, the KV heads, the head dim and the elements that rotate. The expected keys are
/// rotated in `f32`, after a norm in `T`.
fn the_fused_append_quantizes_the_unrounded_rotation<T: Float>(rig: &Rig) -> Outcome {
    let (stream, small) = (&rig.stream, [[2usize, 9, 3, 128, 128], [6, 4, 5, 48, 32], [4, 1, 1, 10, 6]]);
    for [tokens, heads, kv_heads, dim, dims] in rig.cases(&small, &[[4099, 32, 8, 128, 128]]) {
        let (shape, slots) = ([tokens.div_ceil(48) + 1, 48, kv_heads, dim], slots(rig, tokens, tokens + 48)?);
        let (frequencies, positions) = (frequencies(rig, dims)?, positions(rig, tokens)?);
        let [q, k, v] =
            [heads, kv_heads, kv_heads].map(|heads| rig.random::<T, 3>([tokens, heads, dim], PACKED));
        let (query_shape, key_shape) = (q.view().shape(), k.view().shape());
        let (key_scales, value_scales) = (rig.tensor([kv_heads], PACKED, scale), rig.constant([1], 0.3));
        let (weight, zeros) = (rig.random::<T, 1>([dim], PACKED), stream.zeros([tokens])?);
        for option in 0..8 {
            let [naive, interleaved, norms] = [1, 2, 4].map(|bit| option & bit != 0);
            let mut key = rig.blank::<T, 3>(key_shape, PACKED);
            // At position 0 nothing turns.
            let unturned = Rope::new(&k, &frequencies, &zeros);
            let unturned = if interleaved { unturned.interleaved() } else { unturned };
            launch(rig, &if norms { unturned.norm(&weight) } else { unturned }, &mut key, naive)?;
            let key = rig.values::<f32, 3>(key_shape, &floats(&key.download(rig)?));
            let wide = Rope::new(&key, &frequencies, &positions);
            let rotated =
                rig.check(&if interleaved { wide.interleaved() } else { wide }, key_shape, PACKED)?;
            let rotated = stream.upload(&rotated, key_shape)?;

            let query = Rope::new(&q, &frequencies, &positions);
            let query = if interleaved { query.interleaved() } else { query };
            let [mut keys, mut values] = [(); 2].map(|()| cache(rig, shape, PACKED));
            let (key_cache, value_cache) = (keys.view_mut(), values.view_mut());
            let fused =
                query.append_quantized(&k, &v, &slots, key_cache, value_cache, &key_scales, &value_scales);
            let fused = if norms { fused.key_norm(&weight) } else { fused };
            let mut output = rig.blank(query_shape, PACKED);
            assert_eq!(fused.plan(&output)?.launches.len(), 1);
            launch(rig, &fused, &mut output, naive)?;
            assert!(bits(&output.download(rig)?) == bits(&rig.check(&query, query_shape, PACKED)?));
            assert_appended(rig, CacheAppend::quantized(&rotated, &slots, &key_scales), &keys)?;
            assert_appended(rig, CacheAppend::quantized(&v, &slots, &value_scales), &values)?;
        }
    }
    Ok(())
}

/// Ties and their neighbours, under scales whose inverses are inexact, or no normal numbers.
fn a_quantized_append_divides_exactly(rig: &Rig) -> Outcome {
    let scales = [3.0, 7.0, 0.75, 41.0, 0.1, 3e-41, 7e35, f32::MAX];
    let tie = |code: u8| (e4m3::from_bits(code).to_f32() + e4m3::from_bits(code + 1).to_f32()) / 2.0;
    let head = |scale: f32| {
        let ties = (0..126).map(move |code| tie(code) * scale);
        let special = [f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MIN, 0.0, 460.0 * scale];
        ties.flat_map(|x| [x, -x.next_up(), x.next_down()]).chain(special)
    };
    let key = rig.values::<f32, 3>([1, 8, 384], &Vec::from_iter(scales.into_iter().flat_map(head)));
    let (slots, scales) = (rig.stream.zeros([1])?, rig.values([8], &scales));
    let stored = rig.check(&CacheAppend::quantized(&key, &slots, &scales), [1, 1, 8, 384], PACKED)?;
    let [high, low, nan] = [378, 379, 380].map(|column| stored[column].to_f32());
    assert!((high, low) == (448.0, -448.0) && nan.is_nan());
    Ok(())
}

fn a_bad_scale_is_skipped_and_reported(rig: &Rig) -> Outcome {
    let (stream, x) = (&rig.stream, rig.constant::<f16, 3>([2, 5, 16], 6.0));
    let (frequencies, zeros, slots) =
        (frequencies(rig, 16)?, stream.zeros([2])?, stream.upload(&[-1, 0], [2])?);
    for (bad, naive) in [(0.0, false), (0.0, true), (-1.0, false), (f32::INFINITY, false), (f32::NAN, false)]
    {
        let (key_scales, value_scales) =
            (rig.values([5], &[2.0, 2.0, 2.0, 2.0, bad]), rig.constant([1], bad));
        let (mut keys, mut values) = (stream.zeros([1, 1, 5, 16])?, stream.zeros([1, 1, 5, 16])?);
        let op = Rope::new(&x, &frequencies, &zeros);
        let op = op.append_quantized(&x, &x, &slots, &mut keys, &mut values, &key_scales, &value_scales);
        launch(rig, &op, &mut rig.blank([2, 5, 16], PACKED), naive)?;
        let (keys, rows) = stream.download_with_bad_rows(&keys)?;
        let expected = [("value_scales", 0, f64::from(bad)), ("key_scales", 4, f64::from(bad))];
        assert_eq!(format!("{:?}", named(&rows)), format!("{expected:?}"));
        assert_eq!(keys, [[e4m3::from_f32(3.0); 64].as_slice(), &[e4m3::default(); 16]].concat());
        assert_eq!(stream.download(&values)?, [e4m3::default(); 80]);
    }
    Ok(())
}

fn bad_scales(rig: &Rig) -> Outcome {
    const SHAPE: [usize; 3] = [2, 3, 8];
    let (stream, x) = (&rig.stream, rig.constant::<bf16, 3>(SHAPE, 1.0));
    let (frequencies, ids) = (frequencies(rig, 8)?, stream.zeros([2])?);
    let (good, bad) = (rig.constant([3], 1.0), rig.constant([2], 1.0));
    let (mut keys, mut values) = (stream.zeros([1, 4, 3, 8])?, stream.zeros([1, 4, 3, 8])?);
    for (name, key_scales, value_scales) in [("`key_scales`", &bad, &good), ("`value_scales`", &good, &bad)] {
        let op = Rope::new(&x, &frequencies, &ids);
        let op = op.append_quantized(&x, &x, &ids, &mut keys, &mut values, key_scales, value_scales);
        rig.refuses(&op, SHAPE, "Shape", &[name, "[2]", "[3]", "[1]"])?;
    }
    Ok(())
}
