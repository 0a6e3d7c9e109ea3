use ferrokern::{Activation, BiasActivation, Float, GatedActivation, Op, Result, bf16, f16};
use proptest::prelude::*;

use crate::support::bench::{Bench, SHAPE, passes};
use crate::support::{Outcome, Placement, Rig, Samples, Suite, bits, floats, huge};

pub const ACTIVATIONS: [Activation; 11] = [
    Activation::Identity,
    Activation::Relu,
    Activation::Gelu,
    Activation::GeluTanh,
    Activation::Silu,
    Activation::Tanh,
    Activation::Sigmoid,
    Activation::Relu6,
    Activation::LeakyRelu(0.1),
    Activation::HardSwish,
    Activation::QuickGelu,
];

pub fn register(suite: &mut Suite) {
    for_floats!(suite, shapes);
    for_floats!(suite, placements);
    for_floats!(suite, in_place);
    for_floats!(suite, gated_halves_of_one_projection);
    for_floats!(suite, any_call);
    for_floats!(suite, relu_keeps_nan);
    for_floats!(suite, every_bit_pattern; f16 bf16);
    suite.add("activations_in_f32", activations_in_f32);
    suite.add("bad_arguments", bad_arguments);
    suite.add("the_plan_counts_past_u32", the_plan_counts_past_u32);
    suite.add_huge("relu_counts_past_u32", relu_counts_past_u32);
    suite.add_huge("gate_past_i32", gate_past_i32);
    samples!(suite, samples);
    suite.add_bench(benches);
}

fn shapes<T: Float>(rig: &Rig) -> Outcome {
    let small = [[0, 128], [3, 0], [1, 1], [3, 7], [2, 8], [5, 1001], [33, 512], [1, 9000]];
    for shape in rig.cases(&small, &[[4096, 4096], [8191, 1001]]) {
        let (x, bias) =
            (rig.random::<T, 2>(shape, Placement::PACKED), rig.random([shape[1]], Placement::PACKED));
        rig.check(
            &BiasActivation::new(&x).bias(&bias).activation(Activation::Relu),
            shape,
            Placement::PACKED,
        )?;
    }
    Ok(())
}

fn placements<T: Float>(rig: &Rig) -> Outcome {
    let shape = [2, 3, 5, 40];
    for [a, b, c, d] in Placement::one_odd() {
        let (x, bias, residual) = (rig.random::<T, 4>(shape, a), rig.random([40], b), rig.random(shape, c));
        let op = BiasActivation::new(&x).bias(&bias).activation(Activation::Gelu).residual(&residual);
        rig.check(&op, shape, d)?;
    }
    let row = rig.random::<T, 1>([40], Placement::PACKED);
    rig.check(&BiasActivation::new(row.view().broadcast(shape)?), shape, Placement::PACKED).map(drop)
}

fn in_place<T: Float>(rig: &Rig) -> Outcome {
    for (shape, placement) in [([9, 640], Placement::PACKED), ([9, 77], Placement::RAGGED)] {
        let (mut x, bias) = (rig.random::<T, 2>(shape, placement), rig.random([shape[1]], placement));
        let apart = BiasActivation::new(&x).bias(&bias).activation(Activation::Silu);
        let expected = rig.check(&apart, shape, placement)?;
        BiasActivation::in_place()
            .bias(&bias)
            .activation(Activation::Silu)
            .launch(&rig.stream, x.view_mut())?;
        assert!(bits(&x.download(rig)?) == bits(&expected));
    }
    Ok(())
}

fn gated_halves_of_one_projection<T: Float>(rig: &Rig) -> Outcome {
    for shape @ [rows, columns] in rig.cases(&[[0, 128], [1, 1], [5, 512], [3, 1001]], &[[512, 14336]]) {
        let fused = rig.random::<T, 2>([rows, 2 * columns], Placement::PACKED);
        let (gate, up) = (fused.view().slice(1, ..columns)?, fused.view().slice(1, columns..)?);
        for activation in [Activation::Silu, Activation::Gelu, Activation::GeluTanh] {
            rig.check(&GatedActivation::new(activation, gate, up), shape, Placement::PACKED)?;
        }
    }
    Ok(())
}

fn any_call<T: Float>(rig: &Rig) -> Outcome {
    let width = prop_oneof![1..20usize, 1..700usize, (1..60usize).prop_map(|n| 8 * n)];
    let (shapes, placements) = ((1..3usize, 1..3usize, 1..9usize, width), [(); 4].map(|()| Placement::any()));
    let cases = (shapes, placements, 0..ACTIVATIONS.len(), 0..5);
    rig.for_all(size_of::<T>() as u64, 200, cases, |&(shape, [a, b, c, output], activation, form)| {
        let (shape, activation): ([usize; 4], _) = (shape.into(), ACTIVATIONS[activation]);
        let (x, other, bias) =
            (rig.random::<T, 4>(shape, a), rig.random(shape, b), rig.random([shape[3]], c));
        if form == 4 {
            return rig.check(&GatedActivation::new(activation, &x, &other), shape, output).map(drop);
        }
        let op = BiasActivation::new(&x).activation(activation);
        let op = if form & 1 == 0 { op.bias(&bias) } else { op };
        rig.check(&if form & 2 == 0 { op } else { op.residual(&other) }, shape, output).map(drop)
    })
}

fn relu_keeps_nan<T: Float>(rig: &Rig) -> Outcome {
    let (x, bias) = (rig.values::<T, 1>([4], &[f32::NAN, -1.0, 2.0, f32::INFINITY]), rig.constant([4], 0.0));
    let op = BiasActivation::new(&x).bias(&bias).activation(Activation::Relu);
    let output = floats(&rig.check(&op, [4], Placement::PACKED)?);
    assert!(output[0].is_nan());
    assert_eq!(output[1..], [0.0, 2.0, f32::INFINITY]);
    Ok(())
}

fn every_bit_pattern<T: Float>(rig: &Rig) -> Outcome {
    let patterns: Vec<T> = bytemuck::cast_slice(&(0..=u16::MAX).collect::<Vec<_>>()).to_vec();
    let x = rig.stream.upload(&patterns, [1 << 16])?;
    for activation in ACTIVATIONS {
        let output =
            rig.check(&BiasActivation::new(&x).activation(activation), [1 << 16], Placement::PACKED)?;
        for (x, y) in floats(&patterns).into_iter().zip(floats(&output)) {
            assert!(y.is_finite() || !x.is_finite(), "{activation:?} of {x} is {y}");
            assert!(y.is_nan() || !x.is_nan(), "{activation:?} hides NaN");
            assert!(activation != Activation::GeluTanh || ![11.0, 100.0].contains(&x) || y == x);
        }
    }
    Ok(())
}

fn activations_in_f32(rig: &Rig) -> Outcome {
    let ramp = rig.tensor::<f32, 1>([8192], Placement::PACKED, |index| (index as f32 - 4096.3) / 200.0);
    let extremes = rig.values::<f32, 1>([6], &[f32::MIN, -1e19, -1e-30, 1e-30, 1e19, f32::MAX]);
    for activation in ACTIVATIONS {
        rig.check(&BiasActivation::new(&ramp).activation(activation), [8192], Placement::PACKED)?;
        rig.check(&BiasActivation::new(&extremes).activation(activation), [6], Placement::PACKED)?;
    }
    Ok(())
}

fn bad_arguments(rig: &Rig) -> Outcome {
    let (x, short) = (rig.constant::<f16, 2>([4, 6], 1.0), rig.constant([5], 1.0));
    rig.refuses(
        &BiasActivation::new(&x),
        [4, 7],
        "Shape",
        &["BiasActivation", "`output`", "[4, 7]", "[4, 6]"],
    )?;
    rig.refuses(&BiasActivation::new(&x).bias(&short), [4, 6], "Shape", &["`bias`", "[5]", "[6]"])?;
    let (narrow, words) = (x.view().slice(1, ..5)?, ["[4, 5]", "[4, 6]"]);
    rig.refuses(
        &BiasActivation::new(&x).residual(narrow),
        [4, 6],
        "Shape",
        &["`residual`", words[0], words[1]],
    )?;
    let gated = GatedActivation::new(Activation::Silu, &x, narrow);
    rig.refuses(&gated, [4, 6], "Shape", &["GatedActivation", "`up`", words[0], words[1]])?;
    rig.refuses(&BiasActivation::new(x.view().transpose()), [6, 4], "Layout", &["`input`", "[1, 6]"])
}

fn the_plan_counts_past_u32(rig: &Rig) -> Outcome {
    let row = rig.constant::<f16, 1>([1024], 1.0);
    let blocks = |rows: usize| -> Outcome<u32> {
        let view = row.view().broadcast([rows, 1024])?;
        Ok(BiasActivation::new(view).activation(Activation::Relu).plan(view)?.launches[0].blocks)
    };
    assert_eq!(blocks(1)?, 1);
    assert!(blocks((1 << 22) + 1)? >= blocks(1 << 21)?);
    Ok(())
}

fn relu_counts_past_u32(rig: &Rig) -> Outcome {
    const LEN: usize = (1 << 32) + 1024;
    let ones = rig.constant::<f16, 1>([1024], 1.0);
    let (mut x, mut y) = (rig.stream.zeros([LEN / 1024, 1024])?, rig.stream.zeros([LEN])?);
    BiasActivation::in_place().bias(&ones).launch(&rig.stream, &mut x)?;
    BiasActivation::new(x.view().reshape([LEN])?).activation(Activation::Relu).launch(&rig.stream, &mut y)?;
    huge::assert_rows(rig, y.view().reshape([LEN / 1024, 1024])?, 1.0, |_| 1.0)
}

fn gate_past_i32(rig: &Rig) -> Outcome {
    let (x, mut y) = (huge::ending_in(rig, |_| 3.0)?, huge::ending_in(rig, |_| f32::NAN)?);
    GatedActivation::new(Activation::Relu, &x, &x).launch(&rig.stream, &mut y)?;
    huge::assert_rows(rig, y.view(), 0.0, |_| 9.0)
}

fn samples<T: Float>(samples: &Samples) -> Outcome {
    for (width, placement) in [(4096, Placement::PACKED), (77, Placement::RAGGED)] {
        let (rig, shape) = (samples.rig, [samples.rows(3), width]);
        let (x, bias) = (rig.random::<T, 2>(shape, placement), rig.random([width], Placement::PACKED));
        samples.run(BiasActivation::new(&x).bias(&bias).activation(Activation::Gelu), shape)?;
        samples.run(BiasActivation::new(&x).bias(&bias).residual(&x), shape)?;
        samples.run(GatedActivation::new(Activation::Silu, &x, &x), shape)?;
    }
    Ok(())
}

fn benches(bench: &mut Bench) -> Result<()> {
    let (x, up, bias) = (bench.random(SHAPE)?, bench.random(SHAPE)?, bench.random([SHAPE[1]])?);
    let op = BiasActivation::new(&x).bias(&bias).activation(Activation::Relu);
    bench.compare("bias_relu/16384x4096", op, SHAPE, passes(2))?;
    bench.compare("swiglu/16384x4096", GatedActivation::new(Activation::Silu, &x, &up), SHAPE, passes(3))
}
