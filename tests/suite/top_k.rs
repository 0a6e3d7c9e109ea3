use approx::assert_abs_diff_eq;
use ferrokern::{Float, Op, Result, TopK, View, bf16, f16};

use crate::support::bench::{Bench, passes};
use crate::support::{Outcome, Placement, Rig, Samples, Suite, assert_refused, floats, huge, named};

const PACKED: Placement = Placement::PACKED;
const LOW: f32 = f32::NEG_INFINITY;

pub fn register(suite: &mut Suite) {
    for_floats!(suite, every_width);
    for_floats!(suite, ties_and_extremes);
    suite.add("a_bad_chosen_column_is_reported", a_bad_chosen_column_is_reported);
    suite.add("bad_arguments", bad_arguments);
    suite.add_huge("top_k_past_i32", top_k_past_i32);
    samples!(suite, samples);
    suite.add_bench(benches);
}

/// Holds the indices against the reference, and each kind of value against its definition.
fn check<T: Float>(rig: &Rig, logits: View<T, 2>, k: usize) -> Outcome<Vec<i32>> {
    let (stream, [rows, columns]) = (&rig.stream, logits.shape());
    let may_run_naive = columns * k <= 200_000;
    let blank = || rig.blank([rows, k], Placement::STRIDED);
    let (indices, all) =
        (rig.check_kernels(&TopK::new(logits), blank, may_run_naive)?, floats(&stream.download(logits)?));
    let ids = Vec::from_iter((0..rows).map(|row| (row * 7919 % columns) as i32));
    let (chosen, mut output) = (stream.upload(&ids, [rows])?, stream.zeros([rows, k])?);
    for (normalizes, naive) in [(false, false), (true, false), (true, may_run_naive)] {
        let (mut values, mut chosen_values) =
            (rig.blank([rows, k], Placement::RAGGED), stream.zeros([rows])?);
        let op = TopK::new(logits).values(values.view_mut()).chosen(&chosen, &mut chosen_values);
        let op = if normalizes { op.log_probabilities() } else { op };
        if naive { op.launch_naive(stream, &mut output) } else { op.launch(stream, &mut output) }?;
        assert_eq!(stream.download(&output)?, indices);
        let (values, chosen_values) = (values.download(rig)?, stream.download(&chosen_values)?);
        for (row, logits) in all.chunks(columns).enumerate() {
            let top = f64::from(logits[indices[row * k] as usize]);
            let log_mass = logits.iter().map(|&logit| (f64::from(logit) - top).exp()).sum::<f64>().ln();
            let pairs = (row * k..(row + 1) * k).map(|i| (indices[i], values[i]));
            for (id, got) in pairs.chain([(ids[row], chosen_values[row])]) {
                let expected = f64::from(logits[id as usize]) - if normalizes { top + log_mass } else { 0.0 };
                if normalizes && expected.is_finite() {
                    assert_abs_diff_eq!(f64::from(got), expected, epsilon = 1e-5 + 2e-7 * expected.abs());
                } else {
                    assert!(
                        f64::from(got) == expected || got.is_nan() && expected.is_nan(),
                        "{got} for {expected}"
                    );
                }
            }
        }
    }
    Ok(indices)
}

fn every_width<T: Float>(rig: &Rig) -> Outcome {
    // The longest row that one warp picks from.
    let short = 32 * 512 / size_of::<T>();
    let small = [[3, 1, 1], [5, 7, 7], [3, 130, 20], [2, short, 3], [2, short + 1, 4], [1, 50_257, 2]];
    let large = [[27, 128_256, 20], [3, 600_001, 300], [2000, 256, 8]];
    for (index, [rows, columns, k]) in rig.cases(&small, &large).into_iter().enumerate() {
        let placement = [PACKED, Placement::RAGGED, Placement::STRIDED][index % 3];
        check(rig, rig.random::<T, 2>([rows, columns], placement).view(), k)?;
    }
    Ok(())
}

fn ties_and_extremes<T: Float>(rig: &Rig) -> Outcome {
    let rows =
        [[0.0, -0.0, 0.0, -1.0, -0.0], [LOW, 2.0, LOW, 2.0, LOW], [1.0, f32::NAN, 5.0, -f32::NAN, 1.0]];
    let indices = check(rig, rig.values::<T, 2>([3, 5], rows.as_flattened()).view(), 4)?;
    assert_eq!(indices, [0, 1, 2, 4, 1, 3, 0, 2, 1, 3, 2, 0]);
    let rows = [[f32::NAN, 1.0, 2.0], [f32::NAN; 3], [1.0, f32::INFINITY, LOW], [LOW; 3]];
    let indices = check(rig, rig.values::<T, 2>([4, 3], rows.as_flattened()).view(), 3)?;
    assert_eq!(indices, [0, 2, 1, 0, 1, 2, 1, 0, 2, 0, 1, 2]);
    // Equal logits in many segments, of which whole ones are masked.
    let spread = Vec::from_iter((0..9000).map(|id| if id % 1000 == 999 { 1.0 } else { LOW }));
    let indices = check(rig, rig.values::<T, 2>([1, 9000], &spread).view(), 11)?;
    assert_eq!(indices, Vec::from_iter((999..9000).step_by(1000).chain([0, 1])));
    assert_eq!(check(rig, rig.values::<T, 2>([1, 9000], &spread).view(), 4)?, [999, 1999, 2999, 3999]);
    // More ties than a shortlist holds, and just as many.
    for ties in [257, 256] {
        let tied = Vec::from_iter((0..9000).map(|id| f32::from(id >= 9000 - ties)));
        assert_eq!(check(rig, rig.values::<T, 2>([1, 9000], &tied).view(), 2)?, [9000 - ties, 9001 - ties]);
    }
    Ok(())
}

fn a_bad_chosen_column_is_reported(rig: &Rig) -> Outcome {
    let (stream, logits) = (&rig.stream, rig.constant::<f32, 2>([3, 4], 2.0));
    let (chosen, mut indices) = (stream.upload(&[4, 3, -1], [3])?, stream.zeros([3, 1])?);
    for naive in [false, true] {
        let mut values = stream.zeros([3])?;
        let op = TopK::new(&logits).chosen(&chosen, &mut values);
        if naive { op.launch_naive(stream, &mut indices) } else { op.launch(stream, &mut indices) }?;
        let (values, bad) = stream.download_with_bad_rows(&values)?;
        assert_eq!(named(&bad), [("chosen", 0, 4.0), ("chosen", 2, -1.0)]);
        assert!(values[0].is_nan() && values[1] == 2.0 && values[2].is_nan());
    }
    Ok(())
}

fn bad_arguments(rig: &Rig) -> Outcome {
    let (stream, logits) = (&rig.stream, rig.constant::<f32, 2>([3, 4], 2.0));
    let op = TopK::new(&logits);
    for shape in [[3, 0], [3, 5], [2, 1]] {
        assert_refused(
            op.launch(stream, &mut stream.zeros(shape)?),
            "Shape",
            &["TopK", "`output`", "1 to 4"],
        );
    }
    let mut output = stream.zeros([3, 2])?;
    assert_refused(op.values(&mut stream.zeros([3, 3])?).launch(stream, &mut output), "Shape", &["`values`"]);
    let (short, mut values) = (stream.zeros([2])?, stream.zeros([3])?);
    assert_refused(op.chosen(&short, &mut values).launch(stream, &mut output), "Shape", &["`chosen`"]);
    let turned = TopK::new(logits.view().transpose());
    assert_refused(turned.launch(stream, &mut stream.zeros([4, 1])?), "Layout", &["`logits`"]);
    Ok(())
}

fn top_k_past_i32(rig: &Rig) -> Outcome {
    let logits = huge::ending_in(rig, |column| f32::from(column == 77))?;
    let mut indices = rig.stream.zeros([huge::ROWS, 2])?;
    TopK::new(&logits).launch(&rig.stream, &mut indices)?;
    let indices = rig.stream.download(&indices)?;
    assert_eq!([&indices[..2], &indices[indices.len() - 2..]], [[0, 1], [77, 0]]);
    Ok(())
}

fn samples<T: Float>(samples: &Samples) -> Outcome {
    for columns in [300, 9001] {
        let rows = samples.rows(2);
        let (logits, mut values) =
            (samples.rig.random::<T, 2>([rows, columns], PACKED), samples.rig.stream.zeros([rows, 3])?);
        samples.run(TopK::new(&logits).values(&mut values).log_probabilities(), [rows, 3])?;
    }
    Ok(())
}

fn benches(bench: &mut Bench) -> Result<()> {
    let (logits, mut values) = (bench.random([512, 131_072])?, bench.stream.zeros([512, 5])?);
    bench.compare(
        "top_k/512x131072",
        TopK::new(&logits).values(&mut values).log_probabilities(),
        [512, 5],
        passes(1),
    )
}
