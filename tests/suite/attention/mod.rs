mod accuracy;
mod batch;
mod caches;
mod calls;
mod invariance;
mod latent;
mod options;
mod properties;
mod quantized;
mod serving;
mod trees;

use approx::abs_diff_eq;
use ferrokern::{Attention, Float, bf16, f16};

use crate::support::{Outcome, Placement, Rig, Suite, assert_all, bits, floats};

const PACKED: Placement = Placement::PACKED;
const DIMS: [usize; 4] = [32, 64, 128, 256];

pub fn register(suite: &mut Suite) {
    for_floats!(suite, shapes);
    for_floats!(suite, every_head_dim; bf16 f32);
    for_floats!(suite, placements);
    for_floats!(suite, views_of_one_projection);
    for_floats!(suite, the_causal_mask_ends_at_the_last_key);
    for_floats!(suite, very_negative_scores);
    for_floats!(suite, huge_scores);
    for_floats!(suite, head_ratios);
    for_floats!(suite, nan_reaches_only_its_query);
    for_floats!(suite, repeats_bit_for_bit);
    suite.add("bad_arguments", bad_arguments);
    accuracy::register(suite);
    caches::register(suite);
    calls::register(suite);
    options::register(suite);
    invariance::register(suite);
    latent::register(suite);
    properties::register(suite);
    quantized::register(suite);
    serving::register(suite);
    trees::register(suite);
}

fn shapes<T: Float>(rig: &Rig) -> Outcome {
    // Batch, queries, keys, heads, KV heads.
    let small = [
        [0, 4, 4, 1, 1],
        [1, 0, 4, 1, 1],
        [1, 3, 0, 1, 1],
        [1, 1, 1, 1, 1],
        [2, 17, 45, 2, 1],
        [1, 140, 130, 1, 1],
    ];
    let large = [[2, 1000, 1000, 10, 2], [1, 2048, 2048, 2, 2], [3, 129, 2049, 6, 3], [1, 1500, 300, 2, 1]];
    for dim in DIMS {
        // With nine tiles, the simulator's blocks take several each.
        let many_tiles = (dim == 64).then_some([1, 260, 300, 3, 3]);
        for [batch, queries, keys, heads, kv_heads] in rig.cases(&small, &large).into_iter().chain(many_tiles)
        {
            let shape = [batch, queries, heads, dim];
            let q = rig.random::<T, 4>(shape, PACKED);
            let [k, v] = [(); 2].map(|()| rig.random([batch, keys, kv_heads, dim], PACKED));
            let op = Attention::new(&q, &k, &v);
            rig.check(&op, shape, PACKED)?;
            rig.check(&op.causal().scale(0.3), shape, PACKED)?;
        }
    }
    Ok(())
}

fn every_head_dim<T: Float>(rig: &Rig) -> Outcome {
    for (dim, queries) in (8..=256).step_by(8).flat_map(|dim| [(dim, 2), (dim, 9)]) {
        let (shape, kv) = ([1, queries, 1, dim], rig.random::<T, 4>([1, 18, 1, dim], Placement::STRIDED));
        rig.check(
            &Attention::new(&rig.random(shape, Placement::STRIDED), &kv, &kv),
            shape,
            Placement::STRIDED,
        )?;
    }
    Ok(())
}

fn placements<T: Float>(rig: &Rig) -> Outcome {
    let shape = [2, 20, 2, 64];
    for odd in [Placement::SHIFTED, Placement::STRIDED] {
        for operand in 0..4 {
            let [q, k, v, output] = [0, 1, 2, 3].map(|index| if index == operand { odd } else { PACKED });
            let [q, k, v] = [q, k, v].map(|placement| rig.random::<T, 4>(shape, placement));
            rig.check(&Attention::new(&q, &k, &v).causal(), shape, output)?;
        }
    }
    Ok(())
}

fn views_of_one_projection<T: Float>(rig: &Rig) -> Outcome {
    let (fused, shape) = (rig.random::<T, 4>([2, 6, 30, 64], PACKED), [2, 30, 2, 64]);
    let [q, k, v] =
        [0, 2, 4].map(|head| fused.view().permute([0, 2, 1, 3]).unwrap().slice(2, head..head + 2).unwrap());
    let copies = [q, k, v].map(|view| rig.stream.upload(&rig.stream.download(view).unwrap(), shape).unwrap());
    let packed = rig.check(&Attention::new(&copies[0], &copies[1], &copies[2]), shape, PACKED)?;
    assert!(bits(&rig.check(&Attention::new(q, k, v), shape, PACKED)?) == bits(&packed));
    let [k, v] = [k, v].map(|view| view.slice(0, ..1).unwrap().broadcast(shape).unwrap());
    rig.check(&Attention::new(q, k, v), shape, PACKED).map(drop)
}

fn the_causal_mask_ends_at_the_last_key<T: Float>(rig: &Rig) -> Outcome {
    for dim in DIMS {
        for (keys, expected) in [(5, &[2.5, 3.0][..]), (2, &[0.0, 0.0, 1.0, 1.5])] {
            let shape = [1, expected.len(), 1, dim];
            let (q, k) = (rig.constant::<T, 4>(shape, 0.0), rig.random([1, keys, 1, dim], PACKED));
            let v = rig.tensor([1, keys, 1, dim], PACKED, |index| (index / dim + 1) as f32);
            let output = floats(&rig.check(&Attention::new(&q, &k, &v).causal(), shape, PACKED)?);
            assert!(
                output.iter().enumerate().all(|(index, &y)| abs_diff_eq!(
                    y,
                    expected[index / dim],
                    epsilon = 1e-6
                )),
                "{output:?}"
            );
        }
    }
    Ok(())
}

/// With every score equal, the output is the value.
fn assert_uniform<T: Float>(rig: &Rig, dim: usize, keys: usize, [q, k, v]: [f32; 3]) -> Outcome {
    let (key, value) = (rig.constant([1, keys, 1, dim], k), rig.constant([1, keys, 1, dim], v));
    // Few enough queries to decode, and too many.
    for shape in [[1, 2, 1, dim], [1, 9, 1, dim]] {
        let query = rig.constant::<T, 4>(shape, q);
        assert_all(&rig.check(&Attention::new(&query, &key, &value), shape, PACKED)?, v);
    }
    Ok(())
}

fn very_negative_scores<T: Float>(rig: &Rig) -> Outcome {
    assert_uniform::<T>(rig, 128, 4, [64.0, -64.0, 3.0])
}

fn huge_scores<T: Float>(rig: &Rig) -> Outcome {
    [1, 256].into_iter().try_for_each(|keys| assert_uniform::<T>(rig, 64, keys, [30000.0, 30000.0, 1.0]))
}

fn head_ratios<T: Float>(rig: &Rig) -> Outcome {
    for (heads, kv_heads) in [(28, 4), (9, 3), (71, 1)] {
        let (q, k) = (rig.constant::<T, 4>([1, 1, heads, 64], 0.0), rig.random([1, 2, kv_heads, 64], PACKED));
        let v = rig.tensor([1, 2, kv_heads, 64], PACKED, |index| (index / 64 % kv_heads) as f32);
        let output = rig.check(&Attention::new(&q, &k, &v), [1, 1, heads, 64], PACKED)?;
        output
            .chunks(64)
            .enumerate()
            .for_each(|(head, row)| assert_all(row, (head / (heads / kv_heads)) as f32));
    }
    Ok(())
}

fn nan_reaches_only_its_query<T: Float>(rig: &Rig) -> Outcome {
    let shape = [1, 3, 1, 64];
    let q = rig.tensor::<T, 4>(shape, PACKED, |index| if index == 70 { f32::NAN } else { 0.5 });
    let [k, v] = [(); 2].map(|()| rig.random(shape, PACKED));
    let output = floats(&rig.check(&Attention::new(&q, &k, &v), shape, PACKED)?);
    assert!(output.iter().enumerate().all(|(index, y)| y.is_nan() == (index / 64 == 1)));
    Ok(())
}

fn repeats_bit_for_bit<T: Float>(rig: &Rig) -> Outcome {
    let (shape, runs) = if rig.on_gpu {
        ([2, 1024, 12, if T::NAME == "f16" { 64 } else { 128 }], 20)
    } else {
        ([1, 140, 1, 64], 2)
    };
    let [q, k, v] = [(); 3].map(|()| rig.random::<T, 4>(shape, PACKED));
    rig.repeats(&Attention::new(&q, &k, &v).causal(), shape, runs)
}

fn bad_arguments(rig: &Rig) -> Outcome {
    let tensor = |shape| rig.constant::<bf16, 4>(shape, 1.0);
    let (shape, q, kv) = ([1, 2, 7, 64], tensor([1, 2, 7, 64]), tensor([1, 3, 1, 64]));
    let (two_heads, longer, wide) = (tensor([1, 3, 2, 64]), tensor([1, 4, 1, 64]), tensor([1, 2, 1, 44]));
    let op = Attention::new(&q, &kv, &kv);
    rig.refuses(
        &Attention::new(&q, &two_heads, &two_heads),
        shape,
        "Shape",
        &["Attention", "`key`", "divides the 7"],
    )?;
    rig.refuses(
        &Attention::new(&q, &kv, &longer),
        shape,
        "Shape",
        &["`value`", "[1, 4, 1, 64]", "[1, 3, 1, 64]"],
    )?;
    rig.refuses(
        &Attention::new(&wide, &wide, &wide),
        [1, 2, 1, 44],
        "Shape",
        &["`query`", "44", "multiple of 8 up to 256"],
    )?;
    rig.refuses(&op, [1, 3, 7, 64], "Shape", &["`output`", "[1, 3, 7, 64]", "[1, 2, 7, 64]"])?;
    let (table, lengths, starts) =
        (rig.stream.zeros([1, 1])?, rig.stream.zeros([1])?, rig.stream.zeros([2])?);
    rig.refuses(
        &op.paged(&table, &lengths).key_lengths(&lengths),
        shape,
        "Value",
        &["`paged` has", "only one"],
    )?;
    rig.refuses(&op.key_lengths(&lengths).packed_keys(&starts), shape, "Value", &["`key_lengths` has"])?;
    let headless = tensor([1, 3, 0, 64]);
    rig.refuses(&Attention::new(&q, &headless, &headless), shape, "Shape", &["`key`", "divides the 7"])?;
    let turned = tensor([1, 2, 64, 7]);
    rig.refuses(&Attention::new(turned.view().transpose(), &kv, &kv), shape, "Layout", &["`query`"])?;
    [0.0, -1.0, f32::NAN]
        .into_iter()
        .try_for_each(|scale| rig.refuses(&op.scale(scale), shape, "Value", &["`scale`"]))
}
