//! The distribution that a row's token is drawn from.

use approx::assert_relative_eq;
use ferrokern::{Float, Op, Sample, VerifyDrafts, bf16, f16};

use super::{LOW, PACKED, RULES, Rule, SEED, Settings};
use crate::support::{Outcome, Placement, Rig, Suite, assert_refused, floats, named};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, probabilities_under_every_rule);
    suite.add("probabilities_of_unusual_rows", probabilities_of_unusual_rows);
    suite.add("drafts_of_the_targets_probabilities_all_stand", drafts_of_the_targets_probabilities_all_stand);
    suite.add("bad_probabilities", bad_probabilities);
}

/// By the definition of each filter: what is likelier than a token decides whether it stays.
fn expected(logits: &[f32], (temperature, top_k, top_p, min_p): Rule) -> Vec<f64> {
    let mut sorted = logits.to_vec();
    sorted.sort_by(|a, b| b.total_cmp(a));
    if temperature == 0.0 {
        let first = logits.iter().position(|&logit| logit == sorted[0]);
        return (0..logits.len()).map(|id| f64::from(Some(id) == first)).collect();
    }
    let weight = |logit: f32| ((f64::from(logit) - f64::from(sorted[0])) / f64::from(temperature)).exp();
    let likelier = |logit: f32| sorted.partition_point(|&other| other > logit);
    let mut masses = vec![0.0];
    sorted.iter().for_each(|&logit| masses.push(masses[masses.len() - 1] + weight(logit)));
    let is_in_top_k = |logit: f32| top_k == 0 || likelier(logit) < top_k as usize;
    let nucleus = f64::from(top_p) * masses[sorted.partition_point(|&logit| is_in_top_k(logit))];
    let is_kept = |logit: f32| {
        let is_in_nucleus = top_p == 1.0 || likelier(logit) == 0 || masses[likelier(logit)] < nucleus;
        is_in_top_k(logit) && is_in_nucleus && weight(logit) >= f64::from(min_p)
    };
    let kept = Vec::from_iter(logits.iter().map(|&logit| if is_kept(logit) { weight(logit) } else { 0.0 }));
    let total: f64 = kept.iter().sum();
    kept.iter().map(|weight| weight / total).collect()
}

/// Logits in steps of 1/16 tie often, and keep every token far from the edge of a filter.
fn probabilities_under_every_rule<T: Float>(rig: &Rig) -> Outcome {
    let (rows, small) =
        (RULES.len(), [(1, PACKED), (301, Placement::RAGGED), (2048, PACKED), (9001, PACKED)]);
    for (columns, placement) in rig.cases(&small, &[(128_256, PACKED), (300_001, Placement::RAGGED)]) {
        let logits = rig.tensor::<T, 2>([rows, columns], placement, |_| {
            (128.0 * rig.random.borrow_mut().f32().powi(8)).round() / 16.0 - 3.0
        });
        let (settings, values) = (Settings::new(rig, rows, &RULES)?, floats(&logits.download(rig)?));
        for naive in [false, true].into_iter().filter(|&naive| !naive || columns < 10_000) {
            let [mut offsets, mut ids] = [rig.stream.zeros([rows])?, rig.stream.zeros([rows])?];
            let mut written = rig.blank([rows, columns], placement);
            let op = settings.on(Sample::new(&logits, SEED, &mut offsets)).probabilities(written.view_mut());
            if naive { op.launch_naive(&rig.stream, &mut ids) } else { op.launch(&rig.stream, &mut ids) }?;
            let (written, ids) = (written.download(rig)?, rig.stream.download(&ids)?);
            for (row, rule) in RULES.into_iter().enumerate() {
                let (actual, logits) =
                    (&written[row * columns..][..columns], &values[row * columns..][..columns]);
                assert!(actual[ids[row] as usize] > 0.0, "{rule:?} drew a token that it dropped");
                for (&actual, expected) in actual.iter().zip(expected(logits, rule)) {
                    assert_relative_eq!(f64::from(actual), expected, epsilon = 1e-37, max_relative = 1e-4);
                }
            }
        }
    }
    Ok(())
}

/// An idle row, a bad setting, NaN, infinities, and a row with nothing to draw. Each bad row is reported once.
fn probabilities_of_unusual_rows(rig: &Rig) -> Outcome {
    const HIGH: f32 = f32::INFINITY;
    let stream = &rig.stream;
    let rows =
        [[f32::NAN; 4], [1.0, 2.0, 2.0, 0.0], [f32::NAN, 1.0, LOW, 1.0], [HIGH, 5.0, HIGH, LOW], [LOW; 4]];
    let (logits, active) =
        (stream.upload(rows.as_flattened(), [5, 4])?, stream.upload(&[0, 1, 1, 1, 1], [5])?);
    let top_p = stream.upload(&[0.9, 7.0, 0.9, 0.9, 0.9], [5])?;
    for naive in [false, true] {
        let (mut offsets, mut ids, mut written) =
            (stream.zeros([5])?, stream.zeros([5])?, rig.blank([5, 4], PACKED));
        let op = Sample::new(&logits, SEED, &mut offsets).row_active(&active).row_top_p(&top_p);
        let op = op.probabilities(written.view_mut());
        if naive { op.launch_naive(stream, &mut ids) } else { op.launch(stream, &mut ids) }?;
        let (written, bad) = stream.download_with_bad_rows(written.view())?;
        let bad = Vec::from_iter(named(&bad).into_iter().map(|(argument, row, _)| (argument, row)));
        assert_eq!(bad, [("row_top_p", 1), ("logits", 2), ("logits", 4)]);
        let expected =
            [[0.0; 4], [0.0, 1.0, 0.0, 0.0], [0.0, 0.5, 0.0, 0.5], [0.5, 0.0, 0.5, 0.0], [0.25; 4]];
        assert_eq!(written, expected.as_flattened());
    }
    Ok(())
}

/// The draft model is the target here, so p equals q.
fn drafts_of_the_targets_probabilities_all_stand(rig: &Rig) -> Outcome {
    let (stream, shape @ [sequences, positions, columns]) = (&rig.stream, [6, 4, 500]);
    let rows = sequences * positions;
    let (logits, mut probabilities) =
        (rig.random::<bf16, 2>([rows, columns], PACKED), stream.zeros([rows, columns])?);
    let (mut offsets, mut ids) = (stream.zeros([rows])?, stream.zeros([rows])?);
    let op = Sample::new(&logits, SEED, &mut offsets).top_k(40).top_p(0.7);
    op.probabilities(&mut probabilities).launch(stream, &mut ids)?;

    let (target, mut tokens) = (probabilities.view().reshape(shape)?, stream.zeros([sequences, positions])?);
    let drafts = ids.view().reshape([sequences, positions])?.slice(1, ..positions - 1)?;
    VerifyDrafts::new(target, drafts, SEED + 1, offsets.view_mut().slice(0, ..sequences)?)
        .draft_probabilities(target.slice(1, ..positions - 1)?)
        .launch(stream, &mut tokens)?;
    assert_eq!(stream.download(tokens.view().slice(1, ..positions - 1)?)?, stream.download(drafts)?);
    Ok(())
}

fn bad_probabilities(rig: &Rig) -> Outcome {
    let (logits, mut ids) = (rig.constant::<f16, 2>([3, 3], 0.0), rig.stream.zeros([3])?);
    let (mut wide, mut square) = (rig.stream.zeros([3, 4])?, rig.stream.zeros([3, 3])?);
    let outcome = Sample::argmax(&logits).probabilities(&mut wide).launch(&rig.stream, &mut ids);
    assert_refused(outcome, "Shape", &["`probabilities`", "[3, 4]", "[3, 3]"]);
    let outcome =
        Sample::argmax(&logits).probabilities(square.view_mut().transpose()).launch(&rig.stream, &mut ids);
    assert_refused(outcome, "Layout", &["`probabilities`"]);
    Ok(())
}
