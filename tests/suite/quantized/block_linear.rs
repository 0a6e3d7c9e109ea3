//! Products of block-scaled FP8.

use ferrokern::conformance::{Cluster, Shape, Tiling, with_chooser};
use ferrokern::{Activation, Arch, Float, Linear, Op, Quantize, QuantizedLinear, Result, bf16, e4m3, f16};

use super::blocks::BLOCK;
use super::{PACKED, QuantizedTensor, aligned};
use crate::gemm::calls::{K_BYTES, in_each_tiling};
use crate::gemm::plans::{tiles, with_tile};
use crate::invariance::assert_invariant;
use crate::support::bench::{Bench, operations};
use crate::support::{Guarded, Outcome, Placement, Rig, Samples, Suite, assert_all, huge};

pub fn register(suite: &mut Suite) {
    suite.add("block_scaled_shapes", shapes);
    suite.add("block_scaled_epilogues", epilogues);
    suite.add("block_scales_meet_their_blocks_in_every_tiling", scales_meet_their_blocks_in_every_tiling);
    suite.add("block_scales_take_any_strides", scales_take_any_strides);
    suite.add("block_scaled_with_an_empty_k_gives_the_bias", an_empty_k_gives_the_bias);
    suite.add("block_scaled_comparison_sees_one_wrong_scale", comparison_sees_one_wrong_scale);
    suite.add("block_scaled_layer_is_near_the_float_one", layer_is_near_the_float_one);
    suite.add("block_scaled_is_batch_invariant", is_batch_invariant);
    suite.add("block_scaled_past_the_scratch_memory", past_the_scratch_memory);
    suite.add("bad_block_scaled_arguments", bad_arguments);
    samples!(suite, block_scaled_products; f16 bf16);
    suite.add_huge("block_scaled_past_i32", past_i32);
    suite.add_bench(benches);
}

/// An input and a weight, with their scales.
struct Layer {
    x: QuantizedTensor<e4m3>,
    weight: QuantizedTensor<e4m3>,
    x_scales: Guarded<f32, 2>,
    weight_scales: Guarded<f32, 2>,
}

impl Layer {
    /// The weight has `parts` that each start a block. `placement` is the input's.
    fn random(rig: &Rig, [m, n, k]: [usize; 3], parts: usize, placement: Placement) -> Self {
        let scales = |rows: usize| {
            let mut random = rig.random.borrow_mut();
            rig.tensor([rows, k.div_ceil(BLOCK)], Placement::RAGGED, |_| (0.1 + random.f32()) / 448.0)
        };
        Self {
            x: QuantizedTensor::random(rig, [m, k], placement),
            weight: QuantizedTensor::random(rig, [n, k], aligned(k)),
            x_scales: scales(m),
            weight_scales: scales(parts * (n / parts).div_ceil(BLOCK)),
        }
    }

    fn op<T: Float>(&self) -> QuantizedLinear<'_, e4m3, T, 2> {
        QuantizedLinear::block_scaled(self.x.view(), &self.x_scales, self.weight.view(), &self.weight_scales)
    }
}

fn with_splits<U>(splits: u32, work: impl FnOnce() -> U) -> U {
    with_chooser(move |_, all| all.into_iter().find(|tiling| tiling.splits == splits).unwrap(), work)
}

fn shapes(rig: &Rig) -> Outcome {
    let small =
        [[0, 128, 64], [4, 0, 64], [1, 1, 1], [1, 300, 1040], [5, 17, 133], [129, 264, 144], [300, 129, 16]];
    let large = [[2048, 2048, 2048], [1000, 5027, 768], [4099, 576, 1040], [16, 4096, 14336]];
    for sizes @ [m, n, k] in rig.cases(&small, &large) {
        for placement in [aligned(k), Placement::RAGGED] {
            rig.check(&Layer::random(rig, sizes, 1, placement).op::<bf16>(), [m, n], PACKED)?;
        }
    }
    Ok(())
}

fn epilogues(rig: &Rig) -> Outcome {
    fn of<T: Float>(rig: &Rig, n: usize, gated: bool, splits: u32) -> Outcome {
        let (layer, shape) =
            (Layer::random(rig, [5, n, 528], 1 + usize::from(gated), PACKED), [5, n >> u32::from(gated)]);
        let (bias, residual) = (rig.random([n], PACKED), rig.random(shape, PACKED));
        let op =
            layer.op::<T>().alpha(0.5).bias(&bias).activation(Activation::Silu).residual(&residual).beta(2.0);
        let op = if gated { op.gated() } else { op };
        with_splits(splits, || rig.check_over(&op, || rig.tensor(shape, PACKED, |index| (index % 7) as f32)))
            .map(drop)
    }
    for (n, gated, splits) in [(136, false, 1), (137, false, 2), (274, true, 1), (256, true, 2)] {
        of::<bf16>(rig, n, gated, splits)?;
        of::<f32>(rig, n, gated, splits)?;
    }
    Ok(())
}

/// Every element is 1 and the scales are small integers, so each result is known exactly, without the reference.
fn assert_exact(rig: &Rig, [m, n, k]: [usize; 3], gated: bool) -> Outcome {
    let of_x = |row: usize, block: usize| (3 * row + block) % 5;
    let of_weight = |row: usize, block: usize| (row + block * block) % 7;
    let (columns, blocks) = (n >> u32::from(gated), k.div_ceil(BLOCK));
    let [x, weight] = [m, n].map(|rows| QuantizedTensor::<e4m3>::new(rig, [rows, k], PACKED, |_| 1.0));
    let half = columns.div_ceil(BLOCK);
    let x_scales = rig.tensor([m, blocks], PACKED, |i| of_x(i / blocks, i % blocks) as f32);
    let weight_scales =
        rig.tensor([half << u32::from(gated), blocks], PACKED, |i| of_weight(i / blocks, i % blocks) as f32);
    let op = QuantizedLinear::block_scaled(x.view(), &x_scales, weight.view(), &weight_scales);
    let (op, mut output) = (if gated { op.gated() } else { op }, rig.blank::<f32, 2>([m, columns], PACKED));
    op.launch(&rig.stream, output.view_mut())?;
    let sum = |row: usize, weight_row: usize| {
        let term =
            |block: usize| of_x(row, block) * of_weight(weight_row, block) * BLOCK.min(k - block * BLOCK);
        (0..blocks).map(term).sum::<usize>() as f32
    };
    for (index, got) in output.download(rig)?.into_iter().enumerate() {
        let (row, block) = (index / columns, index % columns / BLOCK);
        let expected = sum(row, block) * if gated { sum(row, half + block) } else { 1.0 };
        assert_eq!(got, expected, "at {row}, {} of {m} × {n} × {k}\n{}", index % columns, op.plan(&output)?);
    }
    Ok(())
}

fn scales_meet_their_blocks_in_every_tiling(rig: &Rig) -> Outcome {
    let all: Vec<_> = match rig.arch {
        Arch::Sm90 => tiles(32).filter(|[rows, width]| width.is_multiple_of(rows / 2)).collect(),
        _ => vec![[16, 128], [64, 128]],
    };
    for tile in all {
        with_tile(tile, || assert_exact(rig, [72, 392, 656], false))?;
        if tile[1].is_multiple_of(128) {
            with_tile(tile, || assert_exact(rig, [72, 272, 144], true))?;
        }
    }
    // Stages of several blocks, splits that start within a run of scales, and clusters.
    for cluster in [Cluster::Single, Cluster::SharingA, Cluster::SharingB] {
        for (k, splits) in [(1536, 1), (1536, 2), (1296, 4)] {
            let choose = move |_: &Shape, all: Vec<Tiling>| {
                let split = all.into_iter().filter(|tiling| tiling.splits == splits);
                split.max_by_key(|tiling| (tiling.cluster == cluster, tiling.atoms)).unwrap()
            };
            with_chooser(choose, || assert_exact(rig, [3, 136, k], false))?;
        }
    }
    Ok(())
}

fn scales_take_any_strides(rig: &Rig) -> Outcome {
    let (layer, shape) = (Layer::random(rig, [6, 136, 272], 1, PACKED), [2, 3, 136]);
    let (token_fastest, shared) = (rig.random([3, 6], PACKED), rig.random([3], PACKED));
    let (x_scales, weight_scales) = (token_fastest.view().transpose(), shared.view().broadcast([2, 3])?);
    let op = QuantizedLinear::block_scaled(
        layer.x.view().reshape([2, 3, 272])?,
        x_scales,
        layer.weight.view(),
        weight_scales,
    );
    assert_eq!(rig.check::<f32, 3>(&op, shape, PACKED)?, rig.check(&op.coarse_sums(), shape, PACKED)?);
    Ok(())
}

fn an_empty_k_gives_the_bias(rig: &Rig) -> Outcome {
    let (layer, bias) = (Layer::random(rig, [4, 4, 0], 1, PACKED), rig.constant([4], 3.0));
    assert_all::<f16>(&rig.check(&layer.op().bias(&bias), [4, 4], PACKED)?, 3.0);
    Ok(())
}

fn comparison_sees_one_wrong_scale(rig: &Rig) -> Outcome {
    let mut layer = Layer::random(rig, [8, 8, 2048], 1, PACKED);
    let output = rig.check(&layer.op::<bf16>(), [8, 8], PACKED)?;
    let scales = layer.weight_scales.download(rig)?;
    layer.weight_scales =
        rig.tensor([1, 16], PACKED, |block| scales[block] * if block == 9 { 2.0 } else { 1.0 });
    assert!(
        !layer.op::<bf16>().reference(&rig.stream, &rig.blank([8, 8], PACKED))?.compare(&output)?.passed()
    );
    Ok(())
}

/// One block of the input is so large that, under one scale for its row, the rest would round to zero.
fn layer_is_near_the_float_one(rig: &Rig) -> Outcome {
    let [m, n, k] = [5, 24, 384];
    let x =
        rig.tensor::<f32, 2>([m, k], PACKED, |i| (i as f32).sin() * if i % k < BLOCK { 1e7 } else { 1.0 });
    let (weight, scales) = (QuantizedTensor::<e4m3>::random(rig, [n, k], PACKED), [1e-7, 0.5, 2.0]);
    let stored = rig.stream.download(weight.view())?;
    let floats = rig.tensor([n, k], PACKED, |i| stored[i].to_f32() * scales[i % k / BLOCK]);
    let (mut quantized, mut x_scales) = (rig.stream.zeros([m, k])?, rig.stream.zeros([m, 3])?);
    Quantize::block_scaled(&x, &mut x_scales).launch(&rig.stream, &mut quantized)?;
    let scales = rig.values([1, 3], &scales);
    let op = QuantizedLinear::block_scaled(&quantized, &x_scales, weight.view(), &scales);
    let (got, exact) =
        (rig.check::<f32, 2>(&op, [m, n], PACKED)?, rig.check(&Linear::new(&x, &floats), [m, n], PACKED)?);
    let error: f32 = got.iter().zip(&exact).map(|(got, exact)| (got - exact).powi(2)).sum();
    let share = (error / exact.iter().map(|exact| exact * exact).sum::<f32>()).sqrt();
    assert!(share < 0.05, "{share}");
    Ok(())
}

/// The first is split, and the second has ragged halves.
fn is_batch_invariant(rig: &Rig) -> Outcome {
    let rig = &rig.batch_invariant()?;
    for (sizes @ [m, n, _], parts) in
        rig.cases(&[([70, 16, 8192], 1), ([20, 272, 272], 2)], &[([1200, 2048, 7168], 2)])
    {
        for placement in [PACKED, Placement { shift: 0, gap: 8 }] {
            let layer = Layer::random(rig, sizes, parts, placement);
            assert_invariant::<f32>(rig, [m, n / parts], |rows, output| {
                let (x, scales) =
                    (layer.x.view().slice(0, rows.clone())?, layer.x_scales.view().slice(0, rows)?);
                let op = QuantizedLinear::block_scaled(x, scales, layer.weight.view(), &layer.weight_scales);
                if parts == 2 { op.gated() } else { op }.launch(&rig.stream, output)
            })?;
        }
    }
    Ok(())
}

/// Each part has its own rows of the input's scales.
fn past_the_scratch_memory(rig: &Rig) -> Outcome {
    let rig = &rig.batch_invariant()?;
    let sizes @ [m, n, _] = if rig.on_gpu { [20_000, 256, 4096] } else { [600, 128, 4096] };
    let layer = Layer::random(rig, sizes, 1, Placement::SHIFTED);
    let launches = layer.op::<f32>().plan(&rig.blank([m, n], PACKED))?.launches;
    assert!(launches.iter().filter(|it| it.kernel.contains("gemm_sm")).count() > 1, "{launches:?}");
    rig.check_kernels(&layer.op::<f32>(), || rig.blank([m, n], PACKED), false).map(drop)
}

fn bad_arguments(rig: &Rig) -> Outcome {
    let Layer { x, weight, x_scales, weight_scales } = &Layer::random(rig, [4, 272, 130], 1, PACKED);
    let new = |x_scales, weight_scales| {
        QuantizedLinear::<_, f16, 2>::block_scaled(x.view(), x_scales, weight.view(), weight_scales)
    };
    let (x_scales, weight_scales) = (x_scales.view(), weight_scales.view());
    rig.refuses(
        &new(x_scales.transpose(), weight_scales),
        [4, 272],
        "Shape",
        &["`input_scales`", "[2, 4]", "[4, 2]"],
    )?;
    rig.refuses(
        &new(x_scales, x_scales),
        [4, 272],
        "Shape",
        &["`weight_scales`", "[4, 2]", "[3, 2]", "128 × 128"],
    )?;
    rig.refuses(
        &new(x_scales, weight_scales).gated(),
        [4, 136],
        "Shape",
        &["`weight_scales`", "[4, 2]", "each half"],
    )
}

fn block_scaled_products<T: Float>(samples: &Samples) -> Outcome {
    let shape @ [m, n] = [samples.rows(24), 136];
    in_each_tiling(samples, Layer::random(samples.rig, [m, n, K_BYTES], 1, PACKED).op::<T>(), shape)
}

fn past_i32(rig: &Rig) -> Outcome {
    let (x, blocks) = (huge::ending_in(rig, |_| 7.0)?, huge::WIDTH / BLOCK);
    let mut quantized = rig.stream.zeros::<e4m3, 2>([huge::ROWS, huge::WIDTH])?;
    let (mut scales, mut thin) =
        (rig.stream.zeros([huge::ROWS, blocks])?, rig.stream.zeros([huge::ROWS, 8])?);
    Quantize::block_scaled(&x, &mut scales).launch(&rig.stream, &mut quantized)?;
    let (ones, halves) = (rig.constant([8, huge::WIDTH], 1.0), rig.constant([1, blocks], 0.5));
    QuantizedLinear::block_scaled(&quantized, &scales, &ones, &halves).launch(&rig.stream, &mut thin)?;
    huge::assert_rows(rig, thin.view(), 0.0, |_| 3.5 * huge::WIDTH as f32)
}

fn benches(bench: &mut Bench) -> Result<()> {
    let [m, n, k] = [2048, 2048, 4096];
    let (mut values, mut scales) = (bench.stream.zeros([m + n, k])?, bench.stream.zeros([m + n, k / BLOCK])?);
    Quantize::block_scaled(&bench.random([m + n, k])?, &mut scales).launch(&bench.stream, &mut values)?;
    let (values, scales) = (values.view(), scales.view());
    let op = QuantizedLinear::block_scaled(
        values.slice(0, ..m)?,
        scales.slice(0, ..m)?,
        values.slice(0, m..)?,
        scales.slice(0, m..m + n / BLOCK)?,
    );
    bench.compare::<bf16, 2>(
        &format!("linear_e4m3_blocks/{m}x{n}x{k}"),
        op,
        [m, n],
        operations(2 * m * n * k),
    )
}
