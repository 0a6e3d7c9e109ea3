//! The norms that write quantized values.

use approx::abs_diff_eq;
use ferrokern::{Float, LayerNorm, Op, Quantize, RmsNorm, bf16, e4m3, f16};

use super::{PACKED, QuantizedElement, scales};
use crate::support::{Outcome, Placement, Rig, Suite, assert_refused, bits};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, a_fused_norm_gives_the_bits_of_two_ops; i8 e4m3);
    for_floats!(suite, any_rows_are_normed_and_quantized; i8 e4m3);
    for_floats!(suite, zero_and_nan_rows_are_normed_and_quantized; i8 e4m3);
    suite.add("bad_norm_arguments", bad_arguments);
}

fn a_fused_norm_gives_the_bits_of_two_ops<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    for shape in rig.cases(&[[70, 16], [5, 576], [3, 2048], [2, 5120]], &[[3000, 4096]]) {
        equals_two_ops::<f16, Q>(rig, shape)?;
        equals_two_ops::<bf16, Q>(rig, shape)?;
        equals_two_ops::<f32, Q>(rig, shape)?;
    }
    Ok(())
}

fn equals_two_ops<T: Float, Q: QuantizedElement>(rig: &Rig, shape @ [rows, columns]: [usize; 2]) -> Outcome {
    let [x, residual] = [(); 2].map(|()| rig.random::<T, 2>(shape, PACKED));
    let [weight, bias] = [(); 2].map(|()| rig.random([columns], PACKED));
    let ([mut apart, mut fused], calibrated) =
        ([(); 2].map(|()| rig.blank([rows], PACKED)), scales::<Q>(rig, rows));
    macro_rules! compare {
        ($norm:expr) => {
            let normed = rig.stream.upload(&rig.check(&$norm, shape, PACKED)?, shape)?;
            let op = $norm.quantize_dynamic(fused.view_mut());
            assert_eq!(Op::<Q, 2>::plan(&op, &rig.blank(shape, PACKED))?.launches.len(), 1);
            let expected = rig.check::<Q, 2>(&Quantize::dynamic(&normed, apart.view_mut()), shape, PACKED)?;
            assert!(bits(&rig.check::<Q, 2>(&op, shape, PACKED)?) == bits(&expected));
            assert_eq!(fused.download(rig)?, apart.download(rig)?);
            let expected = rig.check::<Q, 2>(&Quantize::new(&normed, &calibrated), shape, PACKED)?;
            assert!(
                bits(&rig.check::<Q, 2>(&$norm.quantize(&calibrated), shape, PACKED)?) == bits(&expected)
            );
        };
    }
    compare!(LayerNorm::new(&x, &weight).bias(&bias));
    compare!(RmsNorm::new(&x, &weight).residual(&residual));
    Ok(())
}

fn any_rows_are_normed_and_quantized<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    let gaps = Placement { shift: 0, gap: 16 };
    for shape in [[0, 2, 128], [2, 2, 0], [1, 1, 1], [2, 3, 48], [3, 2, 77], [1, 2, 17_000]] {
        for placement in [PACKED, gaps, Placement::RAGGED] {
            let (rows, weight) = (shape[0] * shape[1], rig.random([shape[2]], PACKED));
            let [x, mut running] = [(); 2].map(|()| rig.random::<bf16, 3>(shape, placement));
            let ([mut sum, mut apart], mut found) =
                ([(); 2].map(|()| rig.blank(shape, placement)), rig.blank([rows], PACKED));
            let norm = LayerNorm::new(&x, &weight).residual(&running);
            let quantized = rig.check::<Q, 3>(
                &norm.sum(sum.view_mut()).quantize_dynamic(found.view_mut()),
                shape,
                placement,
            )?;
            rig.check(&norm.sum(apart.view_mut()), shape, placement)?;
            assert!(bits(&sum.download(rig)?) == bits(&apart.download(rig)?));
            rig.check::<Q, 3>(&RmsNorm::new(&x, &weight).quantize(&scales::<Q>(rig, 1)), shape, placement)?;
            if quantized.is_empty() {
                continue;
            }

            // Read back as calibrated ones, the scales give the same quantized values.
            let mut again = rig.blank::<Q, 3>(shape, placement);
            let in_place = LayerNorm::new(&x, &weight).residual_in_place(running.view_mut());
            in_place.quantize(&found).launch(&rig.stream, again.view_mut())?;
            assert!(bits(&again.download(rig)?) == bits(&quantized));
            assert!(bits(&running.download(rig)?) == bits(&sum.download(rig)?));
        }
    }
    Ok(())
}

fn zero_and_nan_rows_are_normed_and_quantized<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    for columns in [64, 67] {
        let x = rig.tensor::<f32, 2>([3, columns], PACKED, |index| [0.0, f32::NAN, 3.0][index / columns]);
        let (weight, mut scales) = (rig.constant([columns], Q::MAX_VALUE), rig.blank([3], PACKED));
        let op = RmsNorm::new(&x, &weight).quantize_dynamic(scales.view_mut());
        let (quantized, scales) = (rig.check::<Q, 2>(&op, [3, columns], PACKED)?, scales.download(rig)?);
        assert_eq!(
            [quantized[0].into(), quantized[2 * columns].into(), scales[0]],
            [0.0, Q::MAX_VALUE, f32::MIN_POSITIVE]
        );
        assert!(scales[1].is_nan() && abs_diff_eq!(scales[2], 1.0, epsilon = 1e-5), "{scales:?}");
    }
    Ok(())
}

fn bad_arguments(rig: &Rig) -> Outcome {
    let (x, weight) = (rig.constant::<bf16, 2>([4, 8], 1.0), rig.constant([8], 1.0));
    let (stream, op, mut quantized) =
        (&rig.stream, RmsNorm::new(&x, &weight), rig.stream.zeros::<i8, 2>([4, 8])?);
    let (mut one, three) = (stream.zeros([1])?, stream.zeros([3])?);
    assert_refused(op.quantize(&three).launch(stream, &mut quantized), "Shape", &["`scales`", "[3]", "[4]"]);
    assert_refused(
        op.quantize_dynamic(&mut one).launch(stream, &mut quantized),
        "Shape",
        &["`scales`", "[1]", "[4]"],
    );
    assert_refused(
        op.quantize(&one).launch(stream, quantized.view_mut().slice(0, ..3)?),
        "Shape",
        &["`output`", "[3, 8]"],
    );
    assert_refused(
        RmsNorm::in_place(&weight).quantize(&one).launch(stream, &mut quantized),
        "Value",
        &["`in_place`"],
    );
    Ok(())
}
