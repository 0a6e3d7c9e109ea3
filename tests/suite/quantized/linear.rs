//! Products of 8-bit quantized values.

use approx::assert_abs_diff_eq;
use ferrokern::conformance::with_chooser;
use ferrokern::{Activation, Arch, Op, QuantizedLinear, bf16, e4m3, f16};

use super::{PACKED, QuantizedElement, QuantizedTensor, aligned, scales};
use crate::gemm::plans::{tiles, with_tile};
use crate::support::{Outcome, Place, Placement, Rig, Suite, assert_all, floats};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, shapes; i8 e4m3);
    for_floats!(suite, every_width, Place::hopper; i8 e4m3);
    for_floats!(suite, ragged_ones_sum_to_k; i8 e4m3);
    for_floats!(suite, an_empty_k_gives_the_bias; i8 e4m3);
    for_floats!(suite, a_dropped_tile_fails_the_comparison; i8 e4m3);
    suite.add("integer_sums_are_exact_in_every_tiling", integer_sums_are_exact_in_every_tiling);
    suite.add("the_deepest_integer_sum_fits", the_deepest_integer_sum_fits);
    suite.add("fp8_sums_are_promoted", fp8_sums_are_promoted);
    suite.add("every_fp8_value_is_kept", every_fp8_value_is_kept);
    suite.add("leading_axes_are_rows", leading_axes_are_rows);
    suite.add("bad_linear_arguments", bad_arguments);
}

/// `a · bᵀ` in `f32`, without scales.
fn sums<Q: QuantizedElement>(rig: &Rig, a: &QuantizedTensor<Q>, b: &QuantizedTensor<Q>) -> Outcome<Vec<f32>> {
    let one = rig.constant([1], 1.0);
    rig.check(&QuantizedLinear::new(a.view(), &one, b.view(), &one), [a.shape[0], b.shape[0]], PACKED)
}

fn shapes<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    let small =
        [[0, 128, 64], [4, 0, 64], [1, 1, 1], [1, 300, 1040], [5, 17, 33], [129, 264, 144], [300, 136, 16]];
    let large = [[2048, 2048, 2048], [1000, 5027, 768], [4099, 776, 1040], [16, 4096, 14336]];
    for [m, n, k] in rig.cases(&small, &large) {
        let [x, weight] = [m, n].map(|rows| QuantizedTensor::<Q>::random(rig, [rows, k], PACKED));
        let ([x_scales, weight_scales], bias) =
            ([m, n].map(|rows| scales::<Q>(rig, rows)), rig.random([n], PACKED));
        let op = QuantizedLinear::new(x.view(), &x_scales, weight.view(), &weight_scales).bias(&bias);
        rig.check::<bf16, 2>(&op, [m, n], PACKED)?;
    }
    Ok(())
}

/// Each has a main loop of its own.
fn every_width<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    let [x, weight] = [72, 264].map(|rows| QuantizedTensor::<Q>::random(rig, [rows, 144], PACKED));
    let [x_scales, weight_scales] = [72, 264].map(|rows| scales::<Q>(rig, rows));
    let op = QuantizedLinear::<Q, f16, 2>::new(x.view(), &x_scales, weight.view(), &weight_scales);
    let reference = op.reference(&rig.stream, &rig.blank([72, 264], PACKED))?;
    let has_loop = |&[rows, width]: &[u32; 2]| Q::NAME == "i8" || width.is_multiple_of(rows / 2);
    for tile in tiles(16).filter(has_loop) {
        let mut output = rig.blank([72, 264], PACKED);
        with_tile(tile, || op.launch(&rig.stream, output.view_mut()))?;
        let comparison = reference.compare(&output.download(rig)?)?;
        assert!(comparison.passed(), "{tile:?}: {comparison}");
    }
    Ok(())
}

fn ragged_ones_sum_to_k<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    for [m, n, k] in [[1, 2048, 2048], [5, 17, 33]] {
        for placement in [PACKED, aligned(k)] {
            let [x, weight] =
                [m, n].map(|rows| QuantizedTensor::<Q>::new(rig, [rows, k], placement, |_| 1.0));
            assert_all(&sums(rig, &x, &weight)?, k as f32);
        }
    }
    Ok(())
}

fn an_empty_k_gives_the_bias<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    let (empty, scales, bias) =
        (QuantizedTensor::<Q>::random(rig, [4, 0], PACKED), scales::<Q>(rig, 4), rig.constant([4], 3.0));
    let op = QuantizedLinear::new(empty.view(), &scales, empty.view(), &scales).bias(&bias);
    assert_all::<f16>(&rig.check(&op, [4, 4], PACKED)?, 3.0);
    Ok(())
}

fn a_dropped_tile_fails_the_comparison<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    let ([x, weight], one) =
        ([8, 8].map(|rows| QuantizedTensor::<Q>::random(rig, [rows, 2048], PACKED)), scales::<Q>(rig, 1));
    let short = QuantizedLinear::new(x.view().slice(1, 32..)?, &one, weight.view().slice(1, 32..)?, &one);
    let output = rig.check::<bf16, 2>(&short, [8, 8], PACKED)?;
    let whole = QuantizedLinear::new(x.view(), &one, weight.view(), &one);
    assert!(!whole.reference(&rig.stream, &rig.blank::<bf16, 2>([8, 8], PACKED))?.compare(&output)?.passed());
    Ok(())
}

/// The first half of each sum passes 2²⁴ and the second cancels it, so an `f32` anywhere would lose bits.
fn integer_sums_are_exact_in_every_tiling(rig: &Rig) -> Outcome {
    const K: usize = 8192;
    let draw = |sign: f32| sign * f32::from(rig.random.borrow_mut().i8(100..=127));
    let x = QuantizedTensor::<i8>::new(rig, [2, K], PACKED, |_| draw(1.0));
    let weight = QuantizedTensor::<i8>::new(rig, [6, K], PACKED, |index| {
        draw(if index % K < K / 2 { 1.0 } else { -1.0 })
    });
    let (a, b) = (rig.stream.download(x.view())?, rig.stream.download(weight.view())?);
    let dot =
        |a: &[i8], b: &[i8]| a.iter().zip(b).map(|(&a, &b)| i32::from(a) * i32::from(b)).sum::<i32>() as f32;
    let exact: Vec<f32> = a.chunks(K).flat_map(|a| b.chunks(K).map(move |b| dot(a, b))).collect();
    for splits in [1, 2, 3] {
        let with_splits = move |_: &_, all: Vec<ferrokern::conformance::Tiling>| {
            all.into_iter().find(|tiling| tiling.splits == splits).unwrap()
        };
        assert_eq!(with_chooser(with_splits, || sums(rig, &x, &weight))?, exact, "{splits} splits");
    }
    Ok(())
}

fn the_deepest_integer_sum_fits(rig: &Rig) -> Outcome {
    let lowest = |k: usize| QuantizedTensor::<i8>::new(rig, [1, k], PACKED, |_| -128.0);
    let (deepest, too_deep, one) = (lowest(131_071), lowest(131_072), rig.constant([1], 1.0));
    assert_eq!(sums(rig, &deepest, &deepest)?, [2_147_467_264.0]);
    let op = QuantizedLinear::<_, f32, 2>::new(too_deep.view(), &one, too_deep.view(), &one);
    rig.refuses(&op, [1, 1], "Shape", &["`input`", "131072", "at most 131071"])
}

fn fp8_sums_are_promoted(rig: &Rig) -> Outcome {
    let x =
        QuantizedTensor::<e4m3>::new(rig, [1, 16384], PACKED, |index| if index == 0 { 256.0 } else { 1.0 });
    let one = rig.constant([1], 1.0);
    let op = QuantizedLinear::<_, f32, 2>::new(x.view(), &one, x.view(), &one);
    let planned = rig.check(&op, [1, 1], PACKED)?[0];
    let [unsplit, fast] =
        [op, op.coarse_sums()].map(|op| with_tile([64, 128], || rig.check(&op, [1, 1], PACKED)));
    for sum in [planned, unsplit?[0]] {
        assert_abs_diff_eq!(sum, 81919.0, epsilon = 128.0);
    }
    assert_eq!(fast?[0] < 70_000.0, rig.arch == Arch::Sm90);
    Ok(())
}

/// Each FP8 value in each byte of a word, on both sides of the product.
fn every_fp8_value_is_kept(rig: &Rig) -> Outcome {
    let value = |q: usize| e4m3::from_bits(q as u8).to_f32();
    let quantized = QuantizedTensor::<e4m3>::new(rig, [1024, 4], aligned(4), |i| {
        if i % 4 == i / 1024 { value(i / 4) } else { 0.0 }
    });
    let ones = QuantizedTensor::new(rig, [1, 4], PACKED, |_| 1.0);
    for output in [sums(rig, &quantized, &ones)?, sums(rig, &ones, &quantized)?] {
        for (row, got) in output.into_iter().enumerate() {
            assert!(
                got == value(row) || got.is_nan() && value(row).is_nan(),
                "{got} for the byte {:#x}",
                row % 256
            );
        }
    }
    Ok(())
}

fn leading_axes_are_rows(rig: &Rig) -> Outcome {
    let (x, weight) = (
        QuantizedTensor::<i8>::new(rig, [6, 16], PACKED, |_| 1.0),
        QuantizedTensor::new(rig, [2, 16], PACKED, |_| -1.0),
    );
    let (x_scales, one) = (rig.values([6], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]), rig.constant([1], -1.0 / 16.0));
    let op = QuantizedLinear::new(x.view().reshape([2, 3, 16])?, &x_scales, weight.view(), &one);
    let output = rig.check::<f16, 3>(&op.activation(Activation::Relu).gated(), [2, 3, 1], PACKED)?;
    assert_eq!(floats(&output), [1.0, 4.0, 9.0, 16.0, 25.0, 36.0]);
    Ok(())
}

fn bad_arguments(rig: &Rig) -> Outcome {
    let [x, weight, deep] =
        [[4, 6], [5, 6], [5, 7]].map(|shape| QuantizedTensor::<i8>::random(rig, shape, Placement::STRIDED));
    let [one, four, five] = [1, 4, 5].map(|count| scales::<i8>(rig, count));
    let new = QuantizedLinear::<i8, f16, 2>::new;
    let (x, weight, [one, four, five]) = (x.view(), weight.view(), [one.view(), four.view(), five.view()]);
    rig.refuses(&new(x, one, deep.view(), one), [4, 5], "Shape", &["QuantizedLinear", "`weight`", "[5, 7]"])?;
    rig.refuses(&new(x, five, weight, five), [4, 5], "Shape", &["`input_scales`", "[5]", "[4]", "[1]"])?;
    rig.refuses(&new(x, four, weight, four), [4, 5], "Shape", &["`weight_scales`", "[4]", "[5]"])?;
    rig.refuses(&new(x, four, weight, five), [5, 4], "Shape", &["`output`", "[5, 4]", "[4, 5]"])?;
    rig.refuses(&new(x.transpose(), one, x.transpose(), one), [6, 6], "Layout", &["`input`", "last stride"])?;
    let uneven =
        QuantizedLinear::<i8, f16, 3>::new(x.reshape([2, 2, 6])?.permute([1, 0, 2])?, one, weight, one);
    rig.refuses(&uneven, [2, 2, 5], "Layout", &["`input`", "evenly"])
}
