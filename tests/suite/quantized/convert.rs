//! Quantizing and dequantizing.

use ferrokern::{Dequantize, Float, Linear, Op, Quantize, QuantizedLinear, bf16, e4m3, f16};

use super::{PACKED, QuantizedElement, scales};
use crate::support::{Outcome, Placement, Rig, Suite, assert_refused, floats};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, any_layout_converts; i8 e4m3);
    for_floats!(suite, the_largest_value_is_found_anywhere; i8 e4m3);
    for_floats!(suite, rows_of_up_to_64_kib_take_one_pass; i8 e4m3);
    for_floats!(suite, vanishing_rows_keep_finite_scales; i8 e4m3);
    for_floats!(suite, a_row_that_is_not_finite_stays_so; i8 e4m3);
    for_floats!(suite, a_quantized_layer_is_near_the_float_one; i8 e4m3);
    suite.add("calibrated_quantization_saturates", calibrated_quantization_saturates);
    suite.add("bad_conversion_arguments", bad_arguments);
}

fn any_layout_converts<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    let small = [[0, 2, 128], [2, 2, 0], [1, 1, 1], [2, 3, 48], [3, 2, 77], [1, 2, 1040]];
    for shape in rig.cases(&small, &[[2, 100, 4096], [1, 9, 50257]]) {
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
    [of_floats, of_codes]: [Placement; 2],
) -> Outcome {
    let (x, rows) = (rig.random::<T, 3>(shape, of_floats), shape[0] * shape[1]);
    let mut found = rig.blank([rows], PACKED);
    let quantized = rig.check::<Q, 3>(&Quantize::dynamic(&x, found.view_mut()), shape, of_codes)?;
    found.download(rig)?;
    let quantized = rig.tensor::<Q, 3>(shape, of_codes, |index| quantized[index].into());
    for scales in [1, rows].map(|count| scales::<Q>(rig, count)) {
        rig.check::<Q, 3>(&Quantize::new(&x, &scales), shape, of_codes)?;
        rig.check::<T, 3>(&Dequantize::new(&quantized, &scales), shape, of_floats)?;
    }
    Ok(())
}

/// The scales of `x`, and what its quantized values stand for.
fn round_trip<Q: QuantizedElement>(
    rig: &Rig,
    shape: [usize; 2],
    x: impl FnMut(usize) -> f32,
) -> Outcome<[Vec<f32>; 2]> {
    let (x, mut scales) = (rig.tensor::<f32, 2>(shape, PACKED, x), rig.blank([shape[0]], PACKED));
    let quantized = rig.check::<Q, 2>(&Quantize::dynamic(&x, scales.view_mut()), shape, PACKED)?;
    let restored =
        rig.check(&Dequantize::new(&rig.stream.upload(&quantized, shape)?, &scales), shape, PACKED)?;
    Ok([scales.download(rig)?, restored])
}

fn the_largest_value_is_found_anywhere<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    for width in [33, 516, 9001] {
        let places = [0, width / 3, width / 2, width - 1];
        let x = |i: usize| {
            if i % width == places[i / width] { -Q::MAX_VALUE * (1 << (i / width)) as f32 } else { 8.0 }
        };
        let [scales, restored] = round_trip::<Q>(rig, [4, width], x)?;
        assert_eq!(scales, [1.0, 2.0, 4.0, 8.0]);
        assert!(restored.into_iter().eq((0..4 * width).map(x)), "rows of {width}");
    }
    Ok(())
}

fn rows_of_up_to_64_kib_take_one_pass<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    for width in [8, 200, 4096, 16_384, 18_944, 32_768, 32_776] {
        let shape = [2, 2, width];
        // Each row's largest value lies in another part of it.
        let x =
            |i: usize| if i % width == i / width * (width - 1) / 3 { (i / width + 1) as f32 } else { 0.5 };
        let (x, mut scales) = (rig.tensor::<bf16, 3>(shape, Placement::STRIDED, x), rig.blank([4], PACKED));
        let op = Quantize::dynamic(&x, scales.view_mut());
        let plan = op.plan(&rig.blank::<Q, 3>(shape, PACKED))?;
        assert_eq!(plan.launches.len(), if width <= 32_768 { 1 } else { 2 }, "{plan}");
        rig.check_kernels::<Q, 3>(&op, || rig.blank(shape, PACKED), false)?;
        assert_eq!(scales.download(rig)?, [1.0, 2.0, 3.0, 4.0].map(|largest| largest / Q::MAX_VALUE));
    }
    Ok(())
}

fn vanishing_rows_keep_finite_scales<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    let [scales, mut restored] =
        round_trip::<Q>(rig, [2, 40], |index| if index == 47 { 6e-38 } else { 0.0 })?;
    assert!(scales.iter().all(|scale| scale.is_normal()), "{scales:?}");
    assert!((5.5e-38..6.5e-38).contains(&restored.remove(47)));
    assert_eq!(restored, [0.0; 79]);
    Ok(())
}

fn a_row_that_is_not_finite_stays_so<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    let x = [1.0, f32::NAN, f32::NEG_INFINITY, 1.0, Q::MAX_VALUE, 1.0];
    let [_, restored] = round_trip::<Q>(rig, [3, 2], |index| x[index])?;
    assert!(restored[..4].iter().all(|value| value.is_nan()), "{restored:?}");
    assert_eq!(restored[4..], x[4..]);
    Ok(())
}

fn a_quantized_layer_is_near_the_float_one<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    let [x, weight] = [5, 24].map(|rows| rig.random::<bf16, 2>([rows, 256], PACKED));
    let (mut x_quantized, mut x_scales) = (rig.stream.zeros::<Q, 2>([5, 256])?, rig.stream.zeros([5])?);
    let (mut quantized, mut scales) = (rig.stream.zeros::<Q, 2>([24, 256])?, rig.stream.zeros([24])?);
    Quantize::dynamic(&x, &mut x_scales).launch(&rig.stream, &mut x_quantized)?;
    Quantize::dynamic(&weight, &mut scales).launch(&rig.stream, &mut quantized)?;
    let got = rig.check::<f32, 2>(
        &QuantizedLinear::new(&x_quantized, &x_scales, &quantized, &scales),
        [5, 24],
        PACKED,
    )?;
    let exact = floats(&rig.check(&Linear::new(&x, &weight), [5, 24], PACKED)?);
    let error: f32 = got.iter().zip(&exact).map(|(got, exact)| (got - exact).powi(2)).sum();
    let share = (error / exact.iter().map(|exact| exact * exact).sum::<f32>()).sqrt();
    assert!(share < if Q::NAME == "i8" { 0.01 } else { 0.05 }, "{share}");
    Ok(())
}

fn calibrated_quantization_saturates(rig: &Rig) -> Outcome {
    let x = rig.values::<f32, 1>([6], &[1e9, f32::NEG_INFINITY, 0.0, 5.0, 7.0, 38.0]);
    let [two, zero] = [2.0, 0.0].map(|scale| rig.constant([1], scale));
    assert_eq!(rig.check::<i8, 1>(&Quantize::new(&x, &two), [6], PACKED)?, [127, -128, 0, 2, 4, 19]);
    assert_eq!(rig.check::<i8, 1>(&Quantize::new(&x, &zero), [6], PACKED)?, [127, -128, 0, 127, 127, 127]);
    let expected = [448.0, -448.0, 0.0, 2.5, 3.5, 20.0].map(e4m3::from_f32);
    assert_eq!(rig.check::<e4m3, 1>(&Quantize::new(&x, &two), [6], PACKED)?, expected);
    Ok(())
}

fn bad_arguments(rig: &Rig) -> Outcome {
    let (x, mut quantized) = (rig.constant::<f16, 2>([4, 6], 1.0), rig.stream.zeros::<i8, 2>([4, 6])?);
    let [mut one, three] = [1, 3].map(|count| scales::<i8>(rig, count));
    let mut launch = |op: Quantize<f16, 2>| op.launch(&rig.stream, &mut quantized);
    assert_refused(launch(Quantize::new(&x, &three)), "Shape", &["Quantize", "`scales`", "[3]", "[4]"]);
    assert_refused(launch(Quantize::dynamic(&x, &mut one)), "Shape", &["`scales`", "[1]", "[4]"]);
    assert_refused(launch(Quantize::new(x.view().slice(0, ..3)?, &three)), "Shape", &["`output`", "[3, 6]"]);
    rig.refuses::<f16, 2>(
        &Dequantize::new(&quantized, &three),
        [4, 6],
        "Shape",
        &["Dequantize", "`scales`"],
    )?;
    rig.refuses::<f16, 2>(
        &Dequantize::new(quantized.view().transpose(), &one),
        [6, 4],
        "Layout",
        &["`input`"],
    )
}
