use ferrokern::{Activation, BiasActivation, Float, LayerNorm, Linear, Op, bf16, f16};

use crate::support::{Outcome, Place, Placement, Rig, Suite, assert_all, bits, floats};

const PACKED: Placement = Placement::PACKED;

pub fn register(suite: &mut Suite) {
    for_floats!(suite, widths);
    for_floats!(suite, placements);
    for_floats!(suite, constant_rows_give_the_bias);
    for_floats!(suite, nan_stays_in_its_row);
    suite.add("a_large_mean_does_not_cancel", a_large_mean_does_not_cancel);
    suite.add("long_sums_do_not_drift", long_sums_do_not_drift);
    suite.add("bad_arguments", bad_arguments);
    suite.add_where("a_thousand_runs_agree", Place::gpu, a_thousand_runs_agree);
}

/// Every dispatch boundary is a power of two.
fn widths<T: Float>(rig: &Rig) -> Outcome {
    let around_powers =
        (3..=15).flat_map(|power| [-1, 0, 1].map(|step| [3, ((1i32 << power) + step) as usize]));
    let others = [[0, 128], [3, 0], [1, 1], [70, 24], [19, 384], [9, 768], [5, 1001], [2, 5120], [1, 50257]];
    let small: Vec<_> = around_powers.chain(others).collect();
    for (index, shape) in
        rig.cases(&small, &[[4099, 4096], [16384, 768], [513, 16384]]).into_iter().enumerate()
    {
        let [x, residual] = [(); 2].map(|()| rig.random::<T, 2>(shape, PACKED));
        let [weight, bias] = [(); 2].map(|()| rig.random([shape[1]], PACKED));
        let op = LayerNorm::new(&x, &weight);
        let op = if index % 2 == 0 { op.residual(&residual) } else { op };
        rig.check(&if index % 5 == 0 { op } else { op.bias(&bias) }, shape, PACKED)?;
    }
    Ok(())
}

fn placements<T: Float>(rig: &Rig) -> Outcome {
    let (shape, value) = ([2, 2, 1024], |index: usize| (index as f32).sin());
    let run = |[a, b, c, d, e]: [Placement; 5]| {
        let (x, residual) =
            (rig.tensor::<T, 3>(shape, a, value), rig.tensor(shape, b, |index| value(3 * index)));
        let (weight, bias) = (rig.tensor([1024], c, value), rig.tensor([1024], d, value));
        rig.check(&LayerNorm::new(&x, &weight).bias(&bias).residual(&residual), shape, e)
    };
    let aligned = run([PACKED; 5])?;
    for odd in [Placement::SHIFTED, Placement::STRIDED, Placement::RAGGED] {
        for operand in 0..5 {
            let output = run(std::array::from_fn(|index| if index == operand { odd } else { PACKED }))?;
            assert!(bits(&output) == bits(&aligned), "operand {operand} at {odd:?}");
        }
    }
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
        assert!((actual - expected).abs() < 1e-4, "{actual} for {expected}");
    }
    Ok(())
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
    for epsilon in [-1.0, f32::NAN, f32::INFINITY] {
        rig.refuses(&op.epsilon(epsilon), [4, 6], "Value", &["`epsilon`"])?;
    }
    let tall = rig.constant([6, 4], 1.0);
    rig.refuses(&LayerNorm::new(tall.view().transpose(), &weight), [4, 6], "Layout", &["`input`", "[1, 4]"])
}

/// Downloading a thousand outputs would take minutes, so the GPU sums each run's differences from the first.
fn a_thousand_runs_agree(rig: &Rig) -> Outcome {
    const SIDE: usize = 4096;
    const RUNS: usize = 1000;
    let (stream, x) = (&rig.stream, rig.random::<f32, 2>([SIDE, SIDE], PACKED));
    let (weight, ones) = (rig.random([SIDE], PACKED), rig.constant([1, SIDE], 1.0));
    let op = LayerNorm::new(&x, &weight);
    let first = rig.check(&op, [SIDE, SIDE], PACKED)?;
    let negated = stream.upload(&first.iter().map(|y| -y).collect::<Vec<_>>(), [SIDE * SIDE])?;
    let (mut output, mut excess) = (stream.zeros([SIDE, SIDE])?, stream.zeros([RUNS, SIDE])?);
    let mut total = stream.zeros([RUNS, SIDE])?;
    for run in 0..RUNS {
        op.launch(stream, &mut output)?;
        // Differences could cancel in a plain sum, so the positive ones are summed too.
        for (activation, sums) in [(Activation::Identity, &mut total), (Activation::Relu, &mut excess)] {
            let step = BiasActivation::in_place().activation(activation);
            let step = if activation == Activation::Identity { step.bias(&negated) } else { step };
            step.launch(stream, output.view_mut().reshape([SIDE * SIDE])?)?;
            Linear::new(&ones, &output).launch(stream, sums.view_mut().slice(0, run..=run)?)?;
        }
    }
    assert_all(&stream.download(&total)?, 0.0);
    assert_all(&stream.download(&excess)?, 0.0);
    Ok(())
}
