pub mod calls;
mod custom;
mod deferred;
mod lookahead;
mod normed;
pub mod plans;
pub mod properties;
mod single_wave;
mod swapped;

use approx::abs_diff_eq;
use ferrokern::{Activation, BiasActivation, Float, Linear, MatMul, Op, bf16, f16};

use crate::bias_activation::ACTIVATIONS;
use crate::support::{Outcome, Placement, Rig, Suite, assert_all, floats};

const PACKED: Placement = Placement::PACKED;

pub fn register(suite: &mut Suite) {
    for_floats!(suite, shapes);
    for_floats!(suite, placements);
    for_floats!(suite, activations);
    for_floats!(suite, one_row_takes_every_option);
    for_floats!(suite, an_empty_k_gives_the_bias);
    for_floats!(suite, relu_keeps_nan);
    for_floats!(suite, the_old_output_is_not_read);
    for_floats!(suite, repeats_bit_for_bit);
    for_floats!(suite, a_dropped_tile_fails_the_comparison);
    for_floats!(suite, gates_multiply_the_second_half);
    for_floats!(suite, threads_can_share_a_stream);
    for_floats!(suite, activations_at_the_extremes);
    suite.add("a_graph_waits_for_a_weight_that_it_writes", a_graph_waits_for_a_weight_that_it_writes);
    suite.add("tf32_keeps_every_nan", tf32_keeps_every_nan);
    suite.add("the_epilogue_has_its_order", the_epilogue_has_its_order);
    suite.add("tf32_rounds_its_operands", tf32_rounds_its_operands);
    calls::register(suite);
    custom::register(suite);
    deferred::register(suite);
    lookahead::register(suite);
    normed::register(suite);
    plans::register(suite);
    properties::register(suite);
    single_wave::register(suite);
    swapped::register(suite);
    suite.add("f32_is_not_tf32", f32_is_not_tf32);
    suite.add("bad_arguments", bad_arguments);
}

fn shapes<T: Float>(rig: &Rig) -> Outcome {
    let small = [
        [0, 128, 64],
        [4, 0, 64],
        [1, 1, 1],
        [1, 300, 520],
        [5, 17, 33],
        [64, 64, 64],
        [129, 257, 72],
        [300, 136, 200],
        [700, 1000, 16],
    ];
    let large = [[2048, 2048, 2048], [1000, 5027, 768], [4099, 776, 1032], [16, 4096, 14336]];
    for [m, n, k] in rig.cases(&small, &large) {
        let (x, weight) = (rig.random::<T, 2>([m, k], PACKED), rig.random([n, k], PACKED));
        rig.check(&Linear::new(&x, &weight).bias(&rig.random([n], PACKED)), [m, n], PACKED)?;
    }
    Ok(())
}

fn placements<T: Float>(rig: &Rig) -> Outcome {
    for odd in [Placement::SHIFTED, Placement::STRIDED, Placement::RAGGED] {
        for operand in 0..4 {
            let [a, b, c, d] = [0, 1, 2, 3].map(|index| if index == operand { odd } else { PACKED });
            let (x, weight) = (rig.random::<T, 3>([2, 19, 80], a), rig.random([72, 80], b));
            rig.check(&Linear::new(&x, &weight).bias(&rig.random([72], c)), [2, 19, 72], d)?;
        }
    }
    // Rows that start aligned and end anywhere.
    let (x, weight) =
        (rig.random::<T, 2>([19, 75], Placement::padding(75)), rig.random([69, 75], Placement::padding(75)));
    rig.check(&Linear::new(&x, &weight), [19, 69], Placement::padding(69))?;
    let row = x.view().slice(0, ..1)?.broadcast([2, 9, 75])?;
    rig.check(&Linear::new(row, &weight), [2, 9, 69], PACKED).map(drop)
}

/// K ends within a warp's first load, within a block's, and after several.
fn one_row_takes_every_option<T: Float>(rig: &Rig) -> Outcome {
    for [n, k] in rig.cases(&[[2, 512], [22, 776], [1102, 2056], [10, 2048]], &[[4102, 14336], [50258, 768]])
    {
        let (x, weight) = (rig.random::<T, 2>([1, k], PACKED), rig.random([n, k], Placement::STRIDED));
        let [bias, residual] = [(); 2].map(|()| rig.random([n], Placement::SHIFTED));
        let op = Linear::new(&x, &weight).alpha(0.1).bias(&bias).activation(Activation::Silu);
        assert!(op.plan(&rig.blank([1, n], PACKED))?.launches[0].kernel.starts_with("gemv"));
        let twos = || rig.tensor([1, n], Placement::SHIFTED, |_| 2.0);
        rig.check_over(&op.residual(residual.view().reshape([1, n])?).beta(-0.5), twos)?;
        rig.check(&op.gated(), [1, n / 2], PACKED)?;
        let (plain, residual) = (Linear::new(&x, &weight), residual.view().reshape([1, n])?);
        rig.check(&plain.residual(residual), [1, n], PACKED)?;
        rig.check_over(&plain.beta(-0.5), || rig.tensor([1, n], Placement::SHIFTED, |i| (i % 97) as f32))?;
        rig.check_over(&plain.residual(residual).beta(3.0), twos)?;
        rig.check(&plain.residual(residual).f32_output(), [1, n], PACKED)?;
        rig.check(&Linear::new(&x, weight.view().slice(0, 1..)?).f32_output(), [1, n - 1], PACKED)?;
    }
    Ok(())
}

fn activations<T: Float>(rig: &Rig) -> Outcome {
    let (x, weight) = (rig.random::<T, 2>([33, 8], PACKED), rig.random([88, 8], PACKED));
    let bias = rig.random([88], PACKED);
    for activation in ACTIVATIONS {
        rig.check(&Linear::new(&x, &weight).bias(&bias).activation(activation), [33, 88], PACKED)?;
    }
    Ok(())
}

/// Neighbouring columns may share work, so each value gets every other beside it.
fn activations_at_the_extremes<T: Float>(rig: &Rig) -> Outcome {
    let values = [
        f32::NAN,
        f32::NEG_INFINITY,
        -3e38,
        -6e4,
        -41.0,
        -7.5,
        -1e-3,
        0.0,
        0.7,
        11.0,
        100.0,
        6e4,
        3e38,
        f32::INFINITY,
    ];
    let columns = 2 * values.len().pow(2);
    let bias = rig.tensor::<T, 1>([columns], PACKED, |i| {
        values[if i % 2 == 0 { i / 2 % values.len() } else { i / 2 / values.len() }]
    });
    let (x, weight) = (rig.constant([1, 8], 0.0), rig.constant([columns, 8], 0.0));
    for activation in ACTIVATIONS {
        let op = Linear::new(&x, &weight).bias(&bias).activation(activation);
        rig.check(&op, [1, columns], PACKED)?;
        rig.check(&op.f32_output(), [1, columns], PACKED)?;
    }
    Ok(())
}

fn tf32_keeps_every_nan(rig: &Rig) -> Outcome {
    let x = rig.stream.upload(
        &[f32::from_bits(0x7f80_0001), f32::from_bits(u32::MAX)].map(|nan| [nan; 8]).concat(),
        [2, 8],
    )?;
    let output = rig.check(&Linear::new(&x, &rig.constant([4, 8], 1.0)).tf32(), [2, 4], PACKED)?;
    assert!(output.iter().all(|y| y.is_nan()));
    Ok(())
}

fn an_empty_k_gives_the_bias<T: Float>(rig: &Rig) -> Outcome {
    let (empty, bias) = (rig.constant::<T, 2>([4, 0], 0.0), rig.constant([4], 3.0));
    assert_all(&rig.check(&Linear::new(&empty, &empty).bias(&bias), [4, 4], PACKED)?, 3.0);
    Ok(())
}

fn relu_keeps_nan<T: Float>(rig: &Rig) -> Outcome {
    let column = [f32::NAN, -1.0, 2.0, f32::INFINITY];
    let x = rig.tensor::<T, 2>([4, 8], PACKED, |index| if index % 8 == 0 { column[index / 8] } else { 0.0 });
    let weight = rig.constant([1, 8], 1.0);
    let output =
        floats(&rig.check(&Linear::new(&x, &weight).activation(Activation::Relu), [4, 1], PACKED)?);
    assert!(output[0].is_nan());
    assert_eq!(output[1..], [0.0, 2.0, f32::INFINITY]);
    Ok(())
}

fn the_old_output_is_not_read<T: Float>(rig: &Rig) -> Outcome {
    let ones = rig.constant::<T, 2>([129, 64], 1.0);
    assert_all(&rig.check(&Linear::new(&ones, &ones), [129, 129], PACKED)?, 64.0);
    Ok(())
}

fn repeats_bit_for_bit<T: Float>(rig: &Rig) -> Outcome {
    let ([n, k], runs) =
        (if rig.on_gpu || T::NAME == "bf16" { [512, 8192] } else { [64, 1024] }, rig.runs(2, 50));
    let (x, weight) = (rig.random::<T, 2>([1, k], PACKED), rig.random([n, k], PACKED));
    std::thread::scope(|scope| {
        let (op, device) = (Linear::new(&x, &weight), &rig.device);
        let other = scope.spawn(move || -> Outcome<Vec<T>> {
            let stream = device.stream()?;
            let mut output = stream.zeros([1, n])?;
            (0..runs).try_for_each(|_| op.launch(&stream, &mut output))?;
            Ok(stream.download(&output)?)
        });
        rig.repeats(&op, [1, n], runs)?;
        assert_eq!(other.join().unwrap()?, rig.check(&op, [1, n], PACKED)?);
        Ok(())
    })
}

fn a_dropped_tile_fails_the_comparison<T: Float>(rig: &Rig) -> Outcome {
    let (x, weight) = (rig.random::<T, 2>([8, 2048], PACKED), rig.random([8, 2048], PACKED));
    let short = Linear::new(x.view().slice(1, 16..)?, weight.view().slice(1, 16..)?);
    let output = rig.check(&short, [8, 8], PACKED)?;
    let reference = Linear::new(&x, &weight).reference(&rig.stream, &rig.blank([8, 8], PACKED))?;
    assert!(!reference.compare(&output)?.passed());
    Ok(())
}

fn f32_is_not_tf32(rig: &Rig) -> Outcome {
    const FINE: f32 = 1.0 + 1.0 / (1 << 20) as f32;
    let identity = rig.tensor([64, 64], PACKED, |index| f32::from(index % 65 == 0));
    assert_all(
        &rig.check(&Linear::new(&rig.constant::<f32, 2>([64, 64], FINE), &identity), [64, 64], PACKED)?,
        FINE,
    );
    Ok(())
}

fn gates_multiply_the_second_half<T: Float>(rig: &Rig) -> Outcome {
    let x = rig.tensor::<T, 2>([1, 8], PACKED, |index| f32::from(index == 0));
    let weight = rig.tensor([4, 8], PACKED, |index| [2.0, -1.0, 3.0, 5.0][index / 8]);
    let op = Linear::new(&x, &weight).activation(Activation::Relu).gated();
    assert_eq!(floats(&rig.check(&op, [1, 2], PACKED)?), [6.0, 0.0]);
    Ok(())
}

/// The products are split, so each passes its sums through the stream's scratch memory.
fn threads_can_share_a_stream<T: Float>(rig: &Rig) -> Outcome {
    let (stream, weight) = (&rig.stream, rig.constant::<T, 2>([16, 16384], 1.0));
    let inputs = [1.0, 2.0].map(|value| (value, rig.constant([1, 16384], value)));
    let runs = rig.runs(8, 2000);
    assert_eq!(Linear::new(&inputs[0].1, &weight).plan(&rig.blank([1, 16], PACKED))?.launches.len(), 2);
    std::thread::scope(|scope| {
        for (value, x) in &inputs {
            let op = Linear::new(x, &weight);
            scope.spawn(move || {
                let mut output = stream.zeros([runs, 16]).unwrap();
                (0..runs)
                    .try_for_each(|run| op.launch(stream, output.view_mut().slice(0, run..=run)?))
                    .unwrap();
                assert_all(&stream.download(&output).unwrap(), value * 16384.0);
            });
        }
    });
    Ok(())
}

/// A short kernel admits the next ones at once, and those load any other weight before they wait for it.
fn a_graph_waits_for_a_weight_that_it_writes(rig: &Rig) -> Outcome {
    let ([n, k], stream) = (if rig.on_gpu { [2048, 2048] } else { [16, 512] }, &rig.stream);
    for m in [1, 8, 200] {
        let (x, ones) = (rig.constant::<f16, 2>([m, k], 1.0 / k as f32), rig.constant([k], 1.0));
        let (mut weight, mut output) = (stream.zeros([n, k])?, stream.zeros([3, m, n])?);
        let graph = stream.capture(|stream| {
            (0..3).try_for_each(|step| {
                BiasActivation::in_place().bias(&ones).launch(stream, &mut weight)?;
                let own = output.view_mut().slice(0, step..=step)?.reshape([m, n])?;
                Linear::new(&x, &weight).launch(stream, own)
            })
        })?;
        graph.replay()?;
        graph.replay()?;
        for (step, values) in stream.download(&output)?.chunks(m * n).enumerate() {
            assert_all(values, 4.0 + step as f32);
        }
    }
    Ok(())
}

fn the_epilogue_has_its_order(rig: &Rig) -> Outcome {
    let (a, b) =
        (rig.constant::<f16, 2>([1, 8], 1.0), rig.tensor([8, 2], PACKED, |index| [1.0, -1.0][index % 2]));
    let (bias, residual) = (rig.constant([2], 1.0), rig.constant([1, 2], -100.0));
    let op =
        MatMul::new(&a, &b).alpha(0.5).bias(&bias).activation(Activation::Relu).residual(&residual).beta(2.0);
    let output = rig.check_over(&op.f32_output(), || rig.constant([1, 2], 50_000.0))?;
    assert_eq!(output, [5.0 - 100.0 + 100_000.0, 0.0 - 100.0 + 100_000.0]);
    Ok(())
}

fn tf32_rounds_its_operands(rig: &Rig) -> Outcome {
    const STEP: f32 = 1.0 / 1024.0;
    let identity = rig.tensor([64, 64], PACKED, |index| f32::from(index % 65 == 0));
    for (operand, rounded) in [(1.0 + 0.75 * STEP, 1.0 + STEP), (1.0 + 0.25 * STEP, 1.0)] {
        let x = rig.constant::<f32, 2>([64, 64], operand);
        for op in [Linear::new(&x, &identity), Linear::new(&identity, &x)] {
            let output = rig.check(&op.tf32(), [64, 64], PACKED)?;
            assert!(
                output.iter().all(|y| abs_diff_eq!(y / rounded, 1.0, epsilon = (STEP / 8.0).next_down())),
                "{} for {operand}",
                output[0]
            );
        }
    }
    Ok(())
}

fn bad_arguments(rig: &Rig) -> Outcome {
    let (x, weight) = (rig.constant::<f16, 2>([4, 6], 1.0), rig.constant([5, 6], 1.0));
    let (deep, short) = (rig.constant([5, 7], 1.0), rig.constant([4], 1.0));
    rig.refuses(&Linear::new(&x, &deep), [4, 5], "Shape", &["Linear", "`weight`", "[5, 7]", "[4, 6]"])?;
    rig.refuses(&Linear::new(&x, &weight), [5, 4], "Shape", &["`output`", "[5, 4]", "[4, 5]"])?;
    rig.refuses(&Linear::new(&x, &weight).bias(&short), [4, 5], "Shape", &["`bias`", "[4]", "[5]"])?;
    let op = Linear::new(&x, &weight);
    rig.refuses(&op.residual(&x), [4, 5], "Shape", &["`residual`", "[4, 6]", "[4, 5]"])?;
    rig.refuses(&op.gated(), [4, 2], "Shape", &["`weight`", "[5, 6]", "even"])?;
    rig.refuses(&Linear::new(&x, &x).gated(), [4, 4], "Shape", &["`output`", "[4, 4]", "[4, 2]"])?;
    rig.refuses(&op.alpha(f32::NAN), [4, 5], "Value", &["`alpha`"])?;
    rig.refuses(&op.beta(f32::INFINITY), [4, 5], "Value", &["`beta`"])?;
    rig.refuses(&MatMul::new(&x, &weight), [4, 6], "Shape", &["MatMul", "`b`", "[5, 6]", "[4, 6]"])?;
    let endless = x.view().slice(0, ..1)?.slice(1, ..1)?.broadcast([1, 1 << 36])?;
    rig.refuses(&Linear::new(endless, endless), [1, 1], "Shape", &["`input`", "2³⁶"])?;

    let (a, b) = (rig.constant::<f16, 3>([2, 4, 6], 1.0), rig.constant([3, 6, 2], 1.0));
    rig.refuses(&MatMul::new(&a, &b), [2, 4, 2], "Shape", &["`b`", "[3, 6, 2]", "[2, 4, 6]"])?;
    let scattered = b.view().permute([2, 1, 0])?;
    rig.refuses(&MatMul::new(&a, scattered), [2, 4, 3], "Layout", &["`b`", "[1, 2, 12]"])
}
