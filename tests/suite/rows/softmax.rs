use approx::abs_diff_eq;
use ferrokern::{Float, Op, Softmax, bf16, f16};

use super::{PACKED, boundaries, shapes};
use crate::support::{Outcome, Placement, Rig, Suite, assert_all, bits, floats};

const HIDDEN: f32 = f32::NEG_INFINITY;

pub fn register(suite: &mut Suite) {
    for_floats!(suite, widths);
    for_floats!(suite, placements);
    for_floats!(suite, odd_masks; f16 bf16);
    for_floats!(suite, in_place);
    for_floats!(suite, bad_values_stay_in_their_row);
    suite.add("zeros_give_equal_shares", zeros_give_equal_shares);
    suite.add("runs_of_minus_infinity", runs_of_minus_infinity);
    suite.add("a_row_of_over_a_million", a_row_of_over_a_million);
    suite.add("the_logarithm_does_not_underflow", the_logarithm_does_not_underflow);
    suite.add("bad_arguments", bad_arguments);
}

fn widths<T: Float>(rig: &Rig) -> Outcome {
    for (index, shape) in shapes(rig).into_iter().enumerate() {
        let x = rig.random::<T, 2>(shape, PACKED);
        let mask = rig.tensor([shape[1]], PACKED, |column| [0.0, HIDDEN, 1.5][column % 3]);
        let op = Softmax::new(&x).scale([1.0, 6.0, -0.3, 1.0, 0.125][index % 5]);
        let op = if index % 2 == 0 { op.mask(mask.view().broadcast(shape)?) } else { op };
        rig.check(&if index % 7 < 2 { op.log() } else { op }, shape, PACKED)?;
    }
    Ok(())
}

/// Each sequence has one mask for all its rows, which is aligned unlike most of them.
fn odd_masks<T: Float>(rig: &Rig) -> Outcome {
    for (width, kernel) in [(65, "softmax_flat"), (197, "softmax_peeled"), (1001, "softmax_peeled")] {
        let (shape, term) = ([3, 37, width], |index: usize| [0.0, HIDDEN, 1.5, -2.0][index % 7 % 4]);
        let (x, mask) =
            (rig.random::<T, 3>(shape, PACKED), rig.tensor([3, 1, width], Placement::SHIFTED, term));
        let op = Softmax::new(&x).mask(mask.view().broadcast(shape)?);
        let plan = op.plan(&x)?;
        assert!(plan.launches[0].kernel.starts_with(kernel) && plan.warnings.is_empty(), "{plan}");
        rig.check(&op, shape, PACKED)?;
    }
    Ok(())
}

fn placements<T: Float>(rig: &Rig) -> Outcome {
    let (shape, value) = ([2, 2, 3, 264], |index: usize| (index as f32).sin());
    let run = |[a, b, c]: [Placement; 3]| {
        let (x, mask) = (rig.tensor::<T, 4>(shape, a, value), rig.tensor(shape, b, |index| value(3 * index)));
        rig.check(&Softmax::new(&x).mask(&mask), shape, c)
    };
    let aligned = run([PACKED; 3])?;
    for placements in Placement::one_odd() {
        assert!(bits(&run(placements)?) == bits(&aligned), "{placements:?}");
    }
    Ok(())
}

fn in_place<T: Float>(rig: &Rig) -> Outcome {
    for (shape, placement) in [([70, 384], PACKED), ([9, 1001], Placement::RAGGED), ([2, 140_001], PACKED)] {
        let mut x = rig.random::<T, 2>(shape, placement);
        let expected = rig.check(&Softmax::new(&x), shape, placement)?;
        Softmax::in_place().launch(&rig.stream, x.view_mut())?;
        assert!(bits(&x.download(rig)?) == bits(&expected));
    }
    Ok(())
}

/// Rows with a NaN, with +∞, and of only -∞, between good ones.
fn bad_values_stay_in_their_row<T: Float>(rig: &Rig) -> Outcome {
    for width in [5, 5000] {
        let x = rig.tensor::<T, 2>([7, width], PACKED, |index| match (index / width, index % width) {
            (1, 3) => f32::NAN,
            (3, 3) => f32::INFINITY,
            (5, _) => HIDDEN,
            _ => 1.0,
        });
        for op in [Softmax::new(&x), Softmax::new(&x).log()] {
            let output = floats(&rig.check(&op, [7, width], PACKED)?);
            assert!(output.iter().enumerate().all(|(index, y)| y.is_nan() == (index / width % 2 == 1)));
        }
    }
    Ok(())
}

fn zeros_give_equal_shares(rig: &Rig) -> Outcome {
    for width in boundaries().chain([1, 50257]) {
        let output =
            rig.check(&Softmax::new(&rig.constant::<f32, 2>([3, width], 0.0)), [3, width], PACKED)?;
        assert_all(&output, output[0]);
        let total = output[0] * width as f32;
        assert!(abs_diff_eq!(total, 1.0, epsilon = 3e-7), "{} in a row of {width}", output[0]);
    }
    Ok(())
}

fn runs_of_minus_infinity(rig: &Rig) -> Outcome {
    const WIDTH: usize = 131_072;
    for hot in [0, WIDTH / 2, WIDTH - 1] {
        let x = rig.tensor::<f32, 2>([1, WIDTH], PACKED, |index| if index == hot { 0.0 } else { HIDDEN });
        let mut output = rig.check(&Softmax::new(&x), [1, WIDTH], PACKED)?;
        assert_eq!(output.remove(hot), 1.0);
        assert_all(&output, 0.0);
    }
    Ok(())
}

fn a_row_of_over_a_million(rig: &Rig) -> Outcome {
    let shape = [1, (1 << 20) + 77];
    rig.check(&Softmax::new(&rig.random::<f32, 2>(shape, PACKED)).scale(4.0), shape, PACKED).map(drop)
}

fn the_logarithm_does_not_underflow(rig: &Rig) -> Outcome {
    let x = rig.values::<f32, 1>([3], &[30000.0, 29000.0, HIDDEN]);
    assert_eq!(rig.check(&Softmax::new(&x).log(), [3], PACKED)?, [0.0, -1000.0, HIDDEN]);
    Ok(())
}

fn bad_arguments(rig: &Rig) -> Outcome {
    let (x, other) = (rig.constant::<bf16, 2>([4, 6], 1.0), rig.constant([1, 6], 1.0));
    let op = Softmax::new(&x);
    rig.refuses(&op, [6, 4], "Shape", &["Softmax", "`output`", "[6, 4]", "[4, 6]"])?;
    rig.refuses(&op.mask(&other), [4, 6], "Shape", &["`mask`", "[1, 6]", "[4, 6]"])?;
    for scale in [f32::NAN, f32::INFINITY] {
        rig.refuses(&op.scale(scale), [4, 6], "Value", &["`scale`"])?;
    }
    rig.refuses(&Softmax::new(x.view().transpose()), [6, 4], "Layout", &["`input`", "[1, 6]"])
}
