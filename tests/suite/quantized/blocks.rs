//! Quantizing and dequantizing with a scale for each block of a row, alone and fused.

use std::fmt::Debug;

use criterion::Throughput;
use ferrokern::{
    Activation, Dequantize, Float, GatedActivation, LayerNorm, Op, Quantize, Result, RmsNorm, ViewMut, bf16,
    e4m3, f16,
};

use super::{PACKED, QuantizedElement};
use crate::support::bench::{Bench, SHAPE};
use crate::support::{Guarded, Outcome, Placement, Rig, Samples, Suite, assert_refused, bits, huge};

pub const BLOCK: usize = 128;

pub fn register(suite: &mut Suite) {
    for_floats!(suite, blocks_of_any_layout_convert; i8 e4m3);
    for_floats!(suite, each_block_finds_its_own_largest_value; i8 e4m3);
    for_floats!(suite, a_bad_block_spoils_no_other; i8 e4m3);
    for_floats!(suite, a_norm_in_blocks_gives_the_bits_of_two_ops; i8 e4m3);
    for_floats!(suite, any_rows_are_normed_into_blocks; i8 e4m3);
    for_floats!(suite, a_gate_in_blocks_gives_the_bits_of_two_ops; i8 e4m3);
    suite.add("bad_block_arguments", bad_arguments);
    samples!(suite, block_conversions);
    suite.add_huge("blocks_past_i32", blocks_past_i32);
    suite.add_bench(benches);
}

/// Room for the scales of a tensor of `shape`.
fn blank_scales(rig: &Rig, shape: &[usize]) -> Guarded<f32, 2> {
    let (width, leading) = shape.split_last().unwrap();
    rig.blank([leading.iter().product(), width.div_ceil(BLOCK)], Placement::RAGGED)
}

/// Seeded values whose size differs from each block to the next, so that a wrong scale shows.
fn uneven<T: Float, const R: usize>(rig: &Rig, shape: [usize; R], placement: Placement) -> Guarded<T, R> {
    let (mut random, width) = (rig.random.borrow_mut(), shape[R - 1]);
    rig.tensor(shape, placement, |i| {
        (random.f32() - 0.5) * (1 << ((i / width + i % width / BLOCK) % 4)) as f32
    })
}

/// Requires that the fused form of `first` gives, in one launch, the values and scales of quantizing its result.
macro_rules! assert_two_ops {
    ($rig:expr, $first:expr, $shape:expr, $placement:expr) => {{
        let floats = $rig.stream.upload(&$rig.check(&$first, $shape, $placement)?, $shape)?;
        let [mut apart, mut fused] = [(); 2].map(|()| blank_scales($rig, &$shape));
        let expected =
            checked::<Q, _>($rig, Quantize::block_scaled(&floats, apart.view_mut()), $shape, PACKED)?;
        let got = checked::<Q, _>($rig, $first.quantize_blocks(fused.view_mut()), $shape, $placement)?;
        assert!(bits(&got) == bits(&expected), "{:?}", $shape);
        assert_eq!(fused.download($rig)?, apart.download($rig)?);
    }};
}

/// [`Rig::check`], for an op that must take one launch.
fn checked<Q: QuantizedElement, const R: usize>(
    rig: &Rig,
    op: impl Op<Q, R> + Debug,
    shape: [usize; R],
    placement: Placement,
) -> Outcome<Vec<Q>> {
    assert_eq!(op.plan(&rig.blank(shape, placement))?.launches.len(), usize::from(!shape.contains(&0)));
    rig.check(&op, shape, placement)
}

fn blocks_of_any_layout_convert<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    let small = [[0, 2, 128], [2, 2, 0], [1, 1, 1], [2, 3, 128], [3, 2, 129], [2, 5, 336], [1, 2, 1037]];
    for shape in rig.cases(&small, &[[2, 100, 7168], [1, 9, 50257]]) {
        for placements in [[PACKED; 2]].into_iter().chain(Placement::one_odd()) {
            converts::<f16, Q>(rig, shape, placements)?;
            converts::<bf16, Q>(rig, shape, placements)?;
            converts::<f32, Q>(rig, shape, placements)?;
        }
    }
    Ok(())
}

fn converts<T: Float, Q: QuantizedElement>(
    rig: &Rig,
    shape: [usize; 3],
    [of_floats, of_values]: [Placement; 2],
) -> Outcome {
    let (x, width) = (uneven::<T, 3>(rig, shape, of_floats), shape[2]);
    let elements = x.download(rig)?;
    let fit =
        |block: &[T]| block.iter().map(|x| x.to_f32().abs() / Q::MAX_VALUE).fold(f32::MIN_POSITIVE, f32::max);
    let expected: Vec<_> = elements.chunks(width.max(1)).flat_map(|row| row.chunks(BLOCK)).map(fit).collect();
    // The scales lie token-fastest, as some other libraries' products want them.
    let mut turned = rig.blank([width.div_ceil(BLOCK), shape[0] * shape[1]], PACKED);
    let quantized =
        checked::<Q, 3>(rig, Quantize::block_scaled(&x, turned.view_mut().transpose()), shape, of_values)?;
    turned.download(rig)?;
    assert_eq!(rig.stream.download(turned.view().transpose())?, expected);

    let (mut naive, mut output) = (blank_scales(rig, &shape), rig.blank::<Q, 3>(shape, of_values));
    Quantize::block_scaled(&x, naive.view_mut()).launch_naive(&rig.stream, output.view_mut())?;
    assert_eq!(naive.download(rig)?, expected);

    let quantized = rig.tensor::<Q, 3>(shape, of_values, |index| quantized[index].into());
    for scales in [naive.view(), turned.view().transpose()] {
        rig.check::<T, 3>(&Dequantize::block_scaled(&quantized, scales), shape, of_floats)?;
    }
    Ok(())
}

/// The scales of a row `x`, and what its quantized values stand for.
fn round_trip<Q: QuantizedElement>(rig: &Rig, x: &[f32]) -> Outcome<[Vec<f32>; 2]> {
    let shape = [x.len()];
    let (x, mut scales) = (rig.values::<f32, 1>(shape, x), blank_scales(rig, &shape));
    let quantized = rig.check::<Q, 1>(&Quantize::block_scaled(&x, scales.view_mut()), shape, PACKED)?;
    let restored =
        rig.check(&Dequantize::block_scaled(&rig.stream.upload(&quantized, shape)?, &scales), shape, PACKED)?;
    Ok([scales.download(rig)?, restored])
}

/// Block `b` has its largest value at place `b`, so every place is tried. The last block has one element.
fn each_block_finds_its_own_largest_value<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    let scale = |block: usize| (1 << (block % 3)) as f32;
    let value =
        |i: usize| if i % BLOCK == i / BLOCK % BLOCK { -Q::MAX_VALUE * scale(i / BLOCK) } else { 8.0 };
    let x: Vec<_> = (0..=BLOCK * BLOCK).map(value).collect();
    let [scales, restored] = round_trip::<Q>(rig, &x)?;
    assert!(scales.into_iter().eq((0..=BLOCK).map(scale)));
    assert!(restored == x);
    Ok(())
}

fn a_bad_block_spoils_no_other<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    let mut x = [0.0; 5 * BLOCK];
    for (block, value) in [f32::NAN, 0.0, f32::NEG_INFINITY, 6e-38, Q::MAX_VALUE].into_iter().enumerate() {
        x[block * BLOCK + 7] = value;
    }
    let [scales, restored] = round_trip::<Q>(rig, &x)?;
    let blocks: Vec<_> = restored.chunks(BLOCK).collect();
    assert!([blocks[0], blocks[2]].concat().iter().all(|value| value.is_nan()), "{restored:?}");
    assert!(scales[1].is_normal() && scales[3].is_normal(), "{scales:?}");
    assert!((5.5e-38..6.5e-38).contains(&blocks[3][7]));
    assert_eq!([blocks[1], blocks[4]], [&[0.0; BLOCK], &x[4 * BLOCK..]]);
    Ok(())
}

/// The widths give a row each number of lanes, and then several warps.
fn a_norm_in_blocks_gives_the_bits_of_two_ops<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    fn compare<T: Float, Q: QuantizedElement>(rig: &Rig, shape: [usize; 2]) -> Outcome {
        let [x, residual] = [(); 2].map(|()| uneven::<T, 2>(rig, shape, PACKED));
        let [weight, bias] = [(); 2].map(|()| rig.random([shape[1]], PACKED));
        assert_two_ops!(rig, LayerNorm::new(&x, &weight).bias(&bias), shape, PACKED);
        assert_two_ops!(rig, RmsNorm::new(&x, &weight).residual(&residual), shape, PACKED);
        Ok(())
    }
    let small = [[70, 16], [3, 64], [3, 128], [5, 176], [3, 256], [3, 400], [5, 576], [2, 2064], [2, 5120]];
    for shape in rig.cases(&small, &[[3000, 7168]]) {
        compare::<f16, Q>(rig, shape)?;
        compare::<bf16, Q>(rig, shape)?;
        compare::<f32, Q>(rig, shape)?;
    }
    Ok(())
}

fn any_rows_are_normed_into_blocks<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    for shape in [[0, 2, 128], [2, 2, 0], [1, 1, 1], [2, 3, 272], [3, 2, 131], [1, 2, 17_000]] {
        for placement in [PACKED, Placement { shift: 0, gap: 16 }, Placement::RAGGED] {
            let [x, mut running] = [(); 2].map(|()| uneven::<bf16, 3>(rig, shape, placement));
            let (weight, mut sum) = (rig.random([shape[2]], PACKED), rig.blank(shape, placement));
            let (norm, mut scales) =
                (LayerNorm::new(&x, &weight).residual(&running), blank_scales(rig, &shape));
            let floats = rig.check(&norm.sum(sum.view_mut()), shape, placement)?;
            let quantized = checked::<Q, 3>(rig, norm.quantize_blocks(scales.view_mut()), shape, placement)?;
            let blocks = floats.chunks(shape[2].max(1)).flat_map(|row| row.chunks(BLOCK));
            for (block, scale) in blocks.zip(scales.download(rig)?) {
                let largest = block.iter().map(|x| x.to_f32().abs()).fold(0.0, f32::max);
                // The two kernels may round a result to neighbouring values.
                let tolerance = bf16::EPSILON.to_f32();
                approx::assert_relative_eq!(scale * Q::MAX_VALUE, largest, max_relative = tolerance);
            }

            let mut again = rig.blank::<Q, 3>(shape, placement);
            let in_place = LayerNorm::new(&x, &weight).residual_in_place(running.view_mut());
            in_place.quantize_blocks(scales.view_mut()).launch(&rig.stream, again.view_mut())?;
            assert!(bits(&again.download(rig)?) == bits(&quantized));
            assert!(bits(&running.download(rig)?) == bits(&sum.download(rig)?));
        }
    }
    Ok(())
}

fn a_gate_in_blocks_gives_the_bits_of_two_ops<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    fn compare<T: Float, Q: QuantizedElement>(
        rig: &Rig,
        shape: [usize; 3],
        activation: Activation,
    ) -> Outcome {
        for [of_gate, of_up, of_output] in [[PACKED; 3]].into_iter().chain(Placement::one_odd()) {
            let (gate, up) = (rig.random::<T, 3>(shape, of_gate), uneven(rig, shape, of_up));
            assert_two_ops!(rig, GatedActivation::new(activation, &gate, &up), shape, of_output);
        }
        Ok(())
    }
    let small = [[0, 2, 128], [1, 1, 1], [2, 3, 272], [3, 2, 131]];
    for shape in rig.cases(&small, &[[2, 50, 18_432]]) {
        compare::<f16, Q>(rig, shape, Activation::GeluTanh)?;
        compare::<bf16, Q>(rig, shape, Activation::Silu)?;
        // This one is not zero at zero, so it would show in the padding of a short block.
        compare::<f32, Q>(rig, shape, Activation::Sigmoid)?;
    }
    Ok(())
}

fn bad_arguments(rig: &Rig) -> Outcome {
    let (x, weight) = (rig.constant::<f16, 2>([4, 130], 1.0), rig.constant([130], 1.0));
    let (stream, mut quantized) = (&rig.stream, rig.stream.zeros::<i8, 2>([4, 130])?);
    let (mut short, mut right) = (stream.zeros([4, 1])?, stream.zeros([4, 2])?);
    let gated = GatedActivation::new(Activation::Silu, &x, &x);
    let words = ["`scales`", "[4, 1]", "[4, 2]", "1 × 128"];
    assert_refused(Quantize::block_scaled(&x, &mut short).launch(stream, &mut quantized), "Shape", &words);
    let norm = RmsNorm::new(&x, &weight);
    assert_refused(norm.quantize_blocks(&mut short).launch(stream, &mut quantized), "Shape", &words);
    assert_refused(gated.quantize_blocks(&mut short).launch(stream, &mut quantized), "Shape", &words);
    rig.refuses::<f16, 2>(&Dequantize::block_scaled(&quantized, &short), [4, 130], "Shape", &words)?;

    let narrow: ViewMut<i8, 2> = quantized.view_mut().slice(1, 1..)?;
    let words = ["QuantizedGatedActivation", "`output`", "[4, 129]"];
    assert_refused(gated.quantize_blocks(&mut right).launch(stream, narrow), "Shape", &words);
    let unlike = GatedActivation::new(Activation::Silu, &x, x.view().slice(0, 1..)?);
    assert_refused(unlike.quantize_blocks(&mut right).launch(stream, &mut quantized), "Shape", &["`up`"]);
    let plan = Quantize::block_scaled(&x, &mut right).plan(&quantized)?;
    assert!(plan.warnings.iter().any(|warning| warning.contains("element by element")), "{plan}");
    Ok(())
}

fn block_conversions<T: Float>(samples: &Samples) -> Outcome {
    for width in [1040, 141] {
        let (rig, shape) = (samples.rig, [samples.rows(3), width]);
        let (x, weight) = (uneven::<T, 2>(rig, shape, PACKED), rig.random([width], PACKED));
        let (quantized, mut scales) = (rig.random::<e4m3, 2>(shape, PACKED), blank_scales(rig, &shape));
        let given = rig.random(scales.view().shape(), PACKED);
        samples.run::<T, 2>(Dequantize::block_scaled(&quantized, &given), shape)?;
        samples.run::<e4m3, 2>(Quantize::block_scaled(&x, scales.view_mut()), shape)?;
        samples.run::<e4m3, 2>(RmsNorm::new(&x, &weight).quantize_blocks(scales.view_mut()), shape)?;
        samples.run::<i8, 2>(LayerNorm::new(&x, &weight).quantize_blocks(scales.view_mut()), shape)?;
        let gated = GatedActivation::new(Activation::Silu, &x, &x);
        samples.run::<e4m3, 2>(gated.quantize_blocks(scales.view_mut()), shape)?;
    }
    Ok(())
}

fn blocks_past_i32(rig: &Rig) -> Outcome {
    let (stream, mut x) = (&rig.stream, huge::ending_in(rig, |_| 7.0)?);
    let mut quantized = stream.zeros::<e4m3, 2>([huge::ROWS, huge::WIDTH])?;
    let mut scales = stream.zeros([huge::ROWS, huge::WIDTH / BLOCK])?;
    GatedActivation::new(Activation::Relu, &x, &x)
        .quantize_blocks(&mut scales)
        .launch(stream, &mut quantized)?;
    Dequantize::block_scaled(&quantized, &scales).launch(stream, &mut x)?;
    huge::assert_rows(rig, x.view(), 0.0, |_| 49.0)?;

    let gain = rig.constant([huge::WIDTH], 14.0);
    RmsNorm::new(&x, &gain).quantize_blocks(&mut scales).launch(stream, &mut quantized)?;
    Dequantize::block_scaled(&quantized, &scales).launch(stream, &mut x)?;
    huge::assert_rows(rig, x.view(), 0.0, |_| 14.0)
}

fn benches(bench: &mut Bench) -> Result<()> {
    let (x, up, gain) = (bench.random(SHAPE)?, bench.random(SHAPE)?, bench.random([SHAPE[1]])?);
    let (mut scales, quantized) =
        (bench.stream.zeros([SHAPE[0], SHAPE[1] / BLOCK])?, bench.stream.zeros::<e4m3, 2>(SHAPE)?);
    let bytes = |each: usize| Throughput::BytesDecimal((each * SHAPE[0] * SHAPE[1]) as u64);
    bench.compare::<e4m3, 2>(
        "quantize_blocks/16384x4096",
        Quantize::block_scaled(&x, &mut scales),
        SHAPE,
        bytes(3),
    )?;
    let op = RmsNorm::new(&x, &gain).quantize_blocks(&mut scales);
    bench.compare::<e4m3, 2>("rms_norm_to_blocks/16384x4096", op, SHAPE, bytes(3))?;
    let op = GatedActivation::new(Activation::Silu, &x, &up).quantize_blocks(&mut scales);
    bench.compare::<e4m3, 2>("swiglu_to_blocks/16384x4096", op, SHAPE, bytes(5))?;
    bench.compare::<bf16, 2>(
        "dequantize_blocks/16384x4096",
        Dequantize::block_scaled(&quantized, &scales),
        SHAPE,
        bytes(3),
    )
}
