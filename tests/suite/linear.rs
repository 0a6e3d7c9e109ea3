use ferrokern::{Activation, Float, Linear, Op, bf16, f16};

use crate::bias_activation::ACTIVATIONS;
use crate::support::{Outcome, Placement, Rig, Suite, assert_all, floats};

const PACKED: Placement = Placement::PACKED;

pub fn register(suite: &mut Suite) {
    for_floats!(suite, shapes);
    for_floats!(suite, placements);
    for_floats!(suite, activations);
    for_floats!(suite, no_depth_gives_the_bias);
    for_floats!(suite, relu_keeps_nan);
    for_floats!(suite, the_old_output_is_not_read);
    for_floats!(suite, repeats_bit_for_bit);
    for_floats!(suite, a_dropped_tile_fails_the_comparison);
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

fn activations<T: Float>(rig: &Rig) -> Outcome {
    let (x, weight) = (rig.random::<T, 2>([33, 8], PACKED), rig.random([88, 8], PACKED));
    let bias = rig.random([88], PACKED);
    for activation in ACTIVATIONS {
        rig.check(&Linear::new(&x, &weight).bias(&bias).activation(activation), [33, 88], PACKED)?;
    }
    Ok(())
}

fn no_depth_gives_the_bias<T: Float>(rig: &Rig) -> Outcome {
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
    let ([n, k], runs) = if rig.on_gpu { ([512, 8192], 50) } else { ([64, 1024], 3) };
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

fn bad_arguments(rig: &Rig) -> Outcome {
    let (x, weight) = (rig.constant::<f16, 2>([4, 6], 1.0), rig.constant([5, 6], 1.0));
    let (deep, short) = (rig.constant([5, 7], 1.0), rig.constant([4], 1.0));
    rig.refuses(&Linear::new(&x, &deep), [4, 5], "Shape", &["Linear", "`weight`", "[5, 7]", "[4, 6]"])?;
    rig.refuses(&Linear::new(&x, &weight), [5, 4], "Shape", &["`output`", "[5, 4]", "[4, 5]"])?;
    rig.refuses(&Linear::new(&x, &weight).bias(&short), [4, 5], "Shape", &["`bias`", "[4]", "[5]"])
}
