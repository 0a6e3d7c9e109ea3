use ferrokern::{Activation, BiasActivation, Float, Op, bf16, f16};

use crate::support::{Outcome, Placement, Rig, Suite, bits, floats};

pub const ACTIVATIONS: [Activation; 7] = [
    Activation::Identity,
    Activation::Relu,
    Activation::Gelu,
    Activation::GeluTanh,
    Activation::Silu,
    Activation::Tanh,
    Activation::Sigmoid,
];

pub fn register(suite: &mut Suite) {
    for_floats!(suite, shapes);
    for_floats!(suite, placements);
    for_floats!(suite, in_place);
    for_floats!(suite, relu_keeps_nan);
    for_floats!(suite, every_bit_pattern; f16 bf16);
    suite.add("activations_in_f32", activations_in_f32);
    suite.add("bad_arguments", bad_arguments);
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
    for odd in [Placement::SHIFTED, Placement::STRIDED, Placement::RAGGED] {
        for operand in 0..3 {
            let [a, b, c] = [0, 1, 2].map(|index| if index == operand { odd } else { Placement::PACKED });
            let (x, bias) = (rig.random::<T, 4>(shape, a), rig.random([40], b));
            rig.check(&BiasActivation::new(&x).bias(&bias).activation(Activation::Gelu), shape, c)?;
        }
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
    let sweep = rig.tensor::<f32, 1>([8192], Placement::PACKED, |index| (index as f32 - 4096.3) / 200.0);
    let extremes = rig.values::<f32, 1>([6], &[f32::MIN, -1e19, -1e-30, 1e-30, 1e19, f32::MAX]);
    for activation in ACTIVATIONS {
        rig.check(&BiasActivation::new(&sweep).activation(activation), [8192], Placement::PACKED)?;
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
    rig.refuses(&BiasActivation::new(x.view().transpose()), [6, 4], "Layout", &["`input`", "[1, 6]"])
}
