use approx::{abs_diff_eq, assert_abs_diff_eq};
use ferrokern::{BiasActivation, Float, LayerNorm, Op, RmsNorm, bf16, f16};

use super::shapes;
use crate::support::{Outcome, Placement, Rig, Suite, assert_all, bits, floats};

const PACKED: Placement = Placement::PACKED;

pub fn register(suite: &mut Suite) {
    for_floats!(suite, layer_norm_widths);
    for_floats!(suite, rms_norm_widths);
    for_floats!(suite, in_place_with_a_running_sum);
    for_floats!(suite, each_head_of_a_strided_query);
    for_floats!(suite, placements);
    for_floats!(suite, constant_rows_give_the_bias);
    for_floats!(suite, nan_stays_in_its_row);
    suite.add("a_large_mean_does_not_cancel", a_large_mean_does_not_cancel);
    suite.add("an_outlier_in_the_first_column", an_outlier_in_the_first_column);
    for_floats!(suite, a_huge_outlier_anywhere; bf16 f32);
    suite.add("tiny_rows_need_no_epsilon", tiny_rows_need_no_epsilon);
    suite.add("an_infinity_scales_its_row_to_zero", an_infinity_scales_its_row_to_zero);
    suite.add("long_sums_do_not_drift", long_sums_do_not_drift);
    suite.add("bad_arguments", bad_arguments);
    suite.add("one_plus_weight_is_taken_in_f32", one_plus_weight_is_taken_in_f32);
}

fn layer_norm_widths<T: Float>(rig: &Rig) -> Outcome {
    for (index, shape) in shapes(rig).into_iter().enumerate() {
        let [x, residual] = [(); 2].map(|()| rig.random::<T, 2>(shape, PACKED));
        let [weight, bias] = [(); 2].map(|()| rig.random([shape[1]], PACKED));
        let op = LayerNorm::new(&x, &weight);
        let op = if index % 2 == 0 { op.residual(&residual) } else { op };
        rig.check(&if index % 5 == 0 { op } else { op.bias(&bias) }, shape, PACKED)?;
    }
    Ok(())
}

fn rms_norm_widths<T: Float>(rig: &Rig) -> Outcome {
    for (index, shape) in shapes(rig).into_iter().enumerate() {
        let [x, residual] = [(); 2].map(|()| rig.random::<T, 2>(shape, PACKED));
        let weight = rig.random([shape[1]], PACKED);
        let op = RmsNorm::new(&x, &weight);
        let op = if index % 2 == 1 { op.residual(&residual) } else { op };
        rig.check(&if index % 5 == 0 { op.one_plus_weight() } else { op }, shape, PACKED)?;
    }
    Ok(())
}

fn placements<T: Float>(rig: &Rig) -> Outcome {
    let (shape, value) = ([2, 2, 1024], |index: usize| (index as f32).sin());
    let run = |[a, b, c, d, e, f]: [Placement; 6]| -> Outcome<_> {
        let (x, residual) =
            (rig.tensor::<T, 3>(shape, a, value), rig.tensor(shape, b, |index| value(3 * index)));
        let (weight, bias) = (rig.tensor([1024], c, value), rig.tensor([1024], d, value));
        let mut sum = rig.blank(shape, e);
        let op = LayerNorm::new(&x, &weight).bias(&bias).residual(&residual).sum(sum.view_mut());
        Ok([rig.check(&op, shape, f)?, sum.download(rig)?].concat())
    };
    let aligned = run([PACKED; 6])?;
    for placements in Placement::one_odd() {
        assert!(bits(&run(placements)?) == bits(&aligned), "{placements:?}");
    }
    Ok(())
}

fn in_place_with_a_running_sum<T: Float>(rig: &Rig) -> Outcome {
    for (shape, placement) in [([70, 384], PACKED), ([9, 1001], Placement::RAGGED), ([2, 140_001], PACKED)] {
        let [mut x, mut running] = [(); 2].map(|()| rig.random::<T, 2>(shape, placement));
        let weight = rig.random([shape[1]], placement);
        let expected = rig.check(&RmsNorm::new(&x, &weight).residual(&running), shape, placement)?;
        let sum = rig.check(&BiasActivation::new(&x).residual(&running), shape, placement)?;
        RmsNorm::in_place(&weight).residual_in_place(running.view_mut()).launch(&rig.stream, x.view_mut())?;
        assert!(bits(&x.download(rig)?) == bits(&expected) && bits(&running.download(rig)?) == bits(&sum));
    }
    Ok(())
}

/// The query heads of a fused projection, in place.
fn each_head_of_a_strided_query<T: Float>(rig: &Rig) -> Outcome {
    let (mut qkv, weight) = (rig.random::<T, 3>([7, 12, 64], PACKED), rig.random([64], PACKED));
    let expected = rig.check(&RmsNorm::new(qkv.view().slice(1, ..8)?, &weight), [7, 8, 64], PACKED)?;
    let others = rig.stream.download(qkv.view().slice(1, 8..)?)?;
    RmsNorm::in_place(&weight).launch(&rig.stream, qkv.view_mut().slice(1, ..8)?)?;
    assert!(bits(&rig.stream.download(qkv.view().slice(1, ..8)?)?) == bits(&expected));
    assert!(bits(&rig.stream.download(qkv.view().slice(1, 8..)?)?) == bits(&others));
    Ok(())
}

/// 1 + 2⁻¹⁰ is no `bf16`, so a weight that was added in that type would be lost.
fn one_plus_weight_is_taken_in_f32(rig: &Rig) -> Outcome {
    let (x, weight) = (rig.values::<bf16, 1>([2], &[1.0, 0.0]), rig.constant([2], 1.0 / 1024.0));
    let op = RmsNorm::new(&x, &weight).one_plus_weight().epsilon(0.49378);
    // 1/√(0.5 + epsilon) is 1.00312, just short of rounding up to 1 + 2⁻⁷.
    assert_eq!(floats(&rig.check(&op, [2], PACKED)?), [1.0078125, 0.0]);
    Ok(())
}

fn constant_rows_give_the_bias<T: Float>(rig: &Rig) -> Outcome {
    for columns in [256, 1001] {
        let x = rig.constant::<T, 2>([2, columns], 1234.0);
        let (weight, bias) = (rig.constant([columns], 1.0), rig.constant([columns], 0.25));
        assert_all(&rig.check(&LayerNorm::new(&x, &weight).bias(&bias), [2, columns], PACKED)?, 0.25);
    }
    Ok(())
}

fn nan_stays_in_its_row<T: Float>(rig: &Rig) -> Outcome {
    let x = rig.tensor::<T, 2>([3, 64], PACKED, |index| if index == 100 { f32::NAN } else { index as f32 });
    let output = floats(&rig.check(&LayerNorm::new(&x, &rig.constant([64], 1.0)), [3, 64], PACKED)?);
    assert!(output.iter().enumerate().all(|(index, y)| y.is_nan() == (index / 64 == 1)));
    Ok(())
}

fn a_large_mean_does_not_cancel(rig: &Rig) -> Outcome {
    let x = rig.values::<f32, 1>([4], &[10000.0, 10001.0, 10002.0, 10003.0]);
    let output = rig.check(&LayerNorm::new(&x, &rig.constant([4], 1.0)), [4], PACKED)?;
    for (actual, expected) in output.into_iter().zip([-1.3416, -0.4472, 0.4472, 1.3416]) {
        assert_abs_diff_eq!(actual, expected, epsilon = 1e-4);
    }
    Ok(())
}

/// Squares that are measured from the outlier mostly cancel.
fn an_outlier_in_the_first_column(rig: &Rig) -> Outcome {
    let shape @ [_, columns] = [200, 55];
    let value =
        |index: usize| if index.is_multiple_of(columns) { 3000.0 } else { 2.0 * (index as f32).sin() };
    let x = rig.tensor::<f32, 2>(shape, PACKED, value);
    rig.check(&LayerNorm::new(&x, &rig.constant([columns], 1.0)), shape, PACKED).map(drop)
}

/// Each row is zeros and one value whose square fits an `f32`. The squares of the distances from it do not.
fn a_huge_outlier_anywhere<T: Float>(rig: &Rig) -> Outcome {
    // Between them these take every kernel, and the last is read in chunks.
    let layouts =
        [(768, PACKED), (55, PACKED), (1001, PACKED), (77, Placement::SHIFTED), (4096, Placement::SHIFTED)];
    for (columns, placement) in layouts.into_iter().chain([(40_000, PACKED), (270_001, PACKED)]) {
        let outliers = [(0, 4e18), (0, -1.8e19), (8, 1.8e19), (columns / 2, 4e18), (columns - 1, 1.8e19)];
        let outliers = &outliers[..if columns > 100_000 && !rig.on_gpu { 2 } else { 5 }];
        let (shape, width) = ([outliers.len(), columns], columns as f32);
        let x = rig.tensor::<T, 2>(shape, placement, |index| match outliers[index / columns] {
            (column, value) if column == index % columns => value,
            _ => 0.0,
        });
        let (weight, mut scales) = (rig.constant([columns], 1.0), rig.blank([shape[0]], PACKED));
        let assert_peaks = |output: Vec<f32>, peak: f32| {
            for (row, &(column, value)) in output.chunks(columns).zip(outliers) {
                let is_close = abs_diff_eq!(row[column] / peak.copysign(value), 1.0, epsilon = 0.005);
                assert!(is_close, "{} for {peak}, in column {column} of {columns}", row[column]);
            }
        };
        let layer = LayerNorm::new(&x, &weight);
        assert_peaks(floats(&rig.check(&layer, shape, PACKED)?), (width - 1.0).sqrt());
        assert_peaks(floats(&rig.check(&RmsNorm::new(&x, &weight), shape, PACKED)?), width.sqrt());
        if columns < 100_000 {
            let quantized = rig.check::<i8, 2>(&layer.quantize_dynamic(scales.view_mut()), shape, PACKED)?;
            let scales = scales.download(rig)?;
            let values =
                quantized.iter().enumerate().map(|(index, &q)| f32::from(q) * scales[index / columns]);
            assert_peaks(values.collect(), (width - 1.0).sqrt());
        }
    }
    Ok(())
}

/// The scale that keeps an outlier's squares finite must not lose small ones.
fn tiny_rows_need_no_epsilon(rig: &Rig) -> Outcome {
    let x = rig.tensor::<f32, 2>([2, 4096], PACKED, |index| 1e-18 * (index as f32).sin());
    rig.check(&LayerNorm::new(&x, &rig.constant([4096], 1.0)).epsilon(0.0), [2, 4096], PACKED).map(drop)
}

fn an_infinity_scales_its_row_to_zero(rig: &Rig) -> Outcome {
    let x = rig.tensor::<f16, 2>([1, 1001], PACKED, |index| if index == 3 { f32::INFINITY } else { 1.0 });
    rig.check(&RmsNorm::new(&x, &rig.constant([1001], 1.0)), [1, 1001], PACKED).map(drop)
}

/// Measured from its first element, each term of this row rounds down when it is added to a large sum.
fn long_sums_do_not_drift(rig: &Rig) -> Outcome {
    let x = rig.tensor::<f32, 1>(
        [16384],
        PACKED,
        |index| if index == 0 { 0.0 } else { [1.0004, 3.0004][index % 2] },
    );
    rig.check(&LayerNorm::new(&x, &rig.constant([16384], 1.0)), [16384], PACKED).map(drop)
}

fn bad_arguments(rig: &Rig) -> Outcome {
    let (x, other) = (rig.constant::<bf16, 2>([4, 6], 1.0), rig.constant([3, 6], 1.0));
    let (weight, short) = (rig.constant([6], 1.0), rig.constant([5], 1.0));
    let op = LayerNorm::new(&x, &weight);
    rig.refuses(&op, [6, 4], "Shape", &["LayerNorm", "`output`", "[6, 4]", "[4, 6]"])?;
    rig.refuses(&LayerNorm::new(&x, &short), [4, 6], "Shape", &["`weight`", "[5]", "[6]"])?;
    rig.refuses(&op.bias(&short), [4, 6], "Shape", &["`bias`", "[5]", "[6]"])?;
    rig.refuses(&op.residual(&other), [4, 6], "Shape", &["`residual`", "[3, 6]", "[4, 6]"])?;
    let mut sum = rig.blank([4, 5], PACKED);
    rig.refuses(
        &RmsNorm::new(&x, &weight).sum(sum.view_mut()),
        [4, 6],
        "Shape",
        &["RmsNorm", "`sum`", "[4, 5]"],
    )?;
    for epsilon in [-1.0, f32::NAN, f32::INFINITY] {
        rig.refuses(&op.epsilon(epsilon), [4, 6], "Value", &["`epsilon`"])?;
    }
    let tall = rig.constant([6, 4], 1.0);
    rig.refuses(&LayerNorm::new(tall.view().transpose(), &weight), [4, 6], "Layout", &["`input`", "[1, 4]"])
}
