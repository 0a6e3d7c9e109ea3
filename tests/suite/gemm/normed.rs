//! `Linear` with an RMSNorm of its input.

use ferrokern::{Activation, Float, Linear, Op, RmsNorm, bf16, f16};

use super::PACKED;
use crate::support::{Guarded, Outcome, Placement, Rig, Suite, assert_all, bits, floats};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, one_row_is_normalised_in_the_product);
    for_floats!(suite, other_calls_normalise_as_the_norm_does);
    for_floats!(suite, a_norm_takes_any_size_and_placement);
    suite.add("normalised_rows_go_in_parts", normalised_rows_go_in_parts);
    suite.add("the_longest_normalised_row", the_longest_normalised_row);
    suite.add("a_norm_keeps_nan_in_its_row", a_norm_keeps_nan_in_its_row);
    suite.add("a_norm_with_bad_arguments_is_refused", bad_arguments);
}

fn widened<T: Float, const R: usize>(rig: &Rig, tensor: &Guarded<T, R>) -> Outcome<Guarded<f32, R>> {
    let values = floats(&tensor.download(rig)?);
    Ok(rig.tensor(tensor.view().shape(), PACKED, |index| values[index]))
}

/// The kernel never rounds the row to `T`, so it also meets the far tighter reference of the same call in `f32`.
fn one_row_is_normalised_in_the_product<T: Float>(rig: &Rig) -> Outcome {
    for [n, k] in rig.cases(&[[2, 512], [22, 776], [70, 2040]], &[[3072, 2048], [4102, 14336]]) {
        let x = rig.tensor::<T, 2>([1, k], PACKED, |index| (index as f32).sin() * index as f32 / 100.0);
        let (gains, weight) = (rig.random([k], PACKED), rig.random([n, k], Placement::STRIDED));
        let (bias, op) = (rig.random([n], PACKED), Linear::new(&x, &weight).rms_norm(&gains, 0.5));
        let launches = op.plan(&rig.blank([1, n], PACKED))?.launches;
        assert!(matches!(&launches[..], [only] if only.kernel.starts_with("gemv_rms_norm")), "{launches:?}");
        rig.check_over(&op.beta(1.0), || rig.tensor([1, n], PACKED, |index| index as f32))?;
        rig.check(&op.alpha(0.1).bias(&bias).activation(Activation::Gelu), [1, n], PACKED)?;

        let (wide_x, wide_weight, wide_gains) =
            (widened(rig, &x)?, widened(rig, &weight)?, widened(rig, &gains)?);
        let wide = Linear::new(&wide_x, &wide_weight).rms_norm(&wide_gains, 0.5);
        for (op, wide, n) in [(op, wide, n), (op.gated(), wide.gated(), n / 2)] {
            let output = rig.check(&op.f32_output(), [1, n], PACKED)?;
            let comparison = wide.reference(&rig.stream, &rig.blank([1, n], PACKED))?.compare(&output)?;
            assert!(comparison.passed(), "{comparison}");
        }
    }
    Ok(())
}

/// Holds the op against the reference of a plain product of what `RmsNorm` gives, which allows for no rounding.
fn check_against_two_ops<T: Float>(rig: &Rig, [m, n, k]: [usize; 3], gains: Placement) -> Outcome {
    let x = rig.tensor::<T, 2>([m, k], PACKED, |index| (index as f32).sin() * (1 + index / k % 7) as f32);
    let (gains, weight, mut normed) =
        (rig.random([k], gains), rig.random([n, k], PACKED), rig.blank([m, k], PACKED));
    RmsNorm::new(&x, &gains).epsilon(0.5).launch(&rig.stream, normed.view_mut())?;
    let (residual, mut output) = (rig.random([m, n], PACKED), rig.blank([m, n], Placement::STRIDED));
    let reference =
        Linear::new(&normed, &weight).f32_output().residual(&residual).reference(&rig.stream, &output)?;
    let op = Linear::new(&x, &weight).rms_norm(&gains, 0.5).f32_output().residual(&residual);
    op.launch(&rig.stream, output.view_mut())?;
    let comparison = reference.compare(&output.download(rig)?)?;
    assert!(comparison.passed(), "{m} × {n} × {k}: {comparison}");
    Ok(())
}

/// The second is split, so it uses both halves of the scratch memory.
fn other_calls_normalise_as_the_norm_does<T: Float>(rig: &Rig) -> Outcome {
    for shape in rig.cases(&[[70, 40, 136], [5, 16, 8192], [1, 24, 64]], &[[1000, 3072, 2048]]) {
        check_against_two_ops::<T>(rig, shape, PACKED)?;
    }
    check_against_two_ops::<T>(rig, [1, 24, 512], Placement::SHIFTED)
}

fn a_norm_takes_any_size_and_placement<T: Float>(rig: &Rig) -> Outcome {
    for [m, k] in [[0, 8], [3, 0], [1, 1], [1, 1001], [9, 77]] {
        for placement in [PACKED, Placement::SHIFTED, Placement::padding(k)] {
            let (x, weight) = (rig.random::<T, 2>([2 * m, k], placement), rig.random([k, 10], PACKED));
            let (gains, bias, x) =
                (rig.random([k], PACKED), rig.random([10], PACKED), x.view().reshape([2, m, k])?);
            let op = Linear::new(x, weight.view().transpose()).rms_norm(&gains, 1e-5).bias(&bias);
            rig.check(&op, [2, m, 10], PACKED)?;
        }
    }
    Ok(())
}

fn normalised_rows_go_in_parts(rig: &Rig) -> Outcome {
    let k = 2048;
    let rows = rig.device.properties().scratch_bytes() / (4 * k) + 3;
    check_against_two_ops::<bf16>(rig, [rows, 16, k], PACKED)
}

/// The row is ragged, so the norm may copy its weight into the scratch memory too.
fn the_longest_normalised_row(rig: &Rig) -> Outcome {
    let longest = rig.device.properties().scratch_bytes() / 64;
    let ones = rig.constant::<f16, 2>([2, longest + 1], 1.0);
    let op = |k: usize| -> Outcome<_> {
        let rows = ones.view().slice(1, ..k)?;
        Ok(Linear::new(rows, rows).rms_norm(rows.slice(0, ..1)?.reshape([k])?, 0.0).f32_output())
    };
    rig.refuses(&op(longest + 1)?, [2, 2], "Shape", &["`input`", &longest.to_string(), "`RmsNorm`"])?;
    let k = longest - 1;
    let (x, gains) = (rig.constant::<f16, 2>([2, k], 4.0), rig.constant([k], 2.0));
    let one_row = Linear::new(x.view().slice(0, ..1)?, &x).rms_norm(&gains, 0.0).f32_output();
    assert_all(&rig.check_kernels(&one_row, || rig.blank([1, 2], PACKED), false)?, 8.0 * k as f32);
    Ok(())
}

fn a_norm_keeps_nan_in_its_row(rig: &Rig) -> Outcome {
    for bad in [f32::NAN, f32::INFINITY] {
        let x = rig.tensor::<bf16, 2>([2, 512], PACKED, |index| if index == 300 { bad } else { 2.0 });
        let (gains, weight) = (rig.constant([512], 0.5), rig.constant([8, 512], 1.0));
        for rows in [1, 2] {
            let op = Linear::new(x.view().slice(0, ..rows)?, &weight).rms_norm(&gains, 0.0);
            let mut output = rig.blank([rows, 8], PACKED);
            op.launch(&rig.stream, output.view_mut())?;
            let output = output.download(rig)?;
            assert!(output[..8].iter().all(|y| y.is_nan()));
            assert!(bits(&output[8..]) == bits(&vec![bf16::from_f32(256.0); 8 * rows - 8]));
        }
    }
    Ok(())
}

fn bad_arguments(rig: &Rig) -> Outcome {
    let (x, gains) = (rig.constant::<f16, 2>([6, 6], 1.0), rig.constant([6], 1.0));
    let (op, short) = (Linear::new(&x, &x), gains.view().slice(0, ..5)?);
    rig.refuses(&op.rms_norm(short, 0.0), [6, 6], "Shape", &["Linear", "`rms_norm`", "[5]", "[6]"])?;
    rig.refuses(&op.rms_norm(&gains, -1.0), [6, 6], "Value", &["`epsilon`"])?;
    rig.refuses(
        &Linear::new(x.view().transpose(), &x).rms_norm(&gains, 0.0),
        [6, 6],
        "Layout",
        &["`input`"],
    )?;
    let batch = rig.constant::<f16, 3>([2, 3, 6], 1.0);
    let uneven = Linear::new(batch.view().slice(1, ..2)?, &x).rms_norm(&gains, 0.0);
    rig.refuses(&uneven, [2, 2, 6], "Layout", &["`input`", "evenly"])
}
