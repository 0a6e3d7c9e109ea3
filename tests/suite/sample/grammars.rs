//! Bitmasks, and the log-probabilities that they leave.

use approx::assert_abs_diff_eq;
use ferrokern::{Float, Op, Sample, TopK, bf16, f16};

use super::{LOW, PACKED, RULES, SEED, Settings};
use crate::support::{Outcome, Placement, Rig, Suite, assert_refused, bits, floats, named};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, a_bitmask_acts_as_logits_of_minus_infinity);
    suite.add("a_row_with_no_allowed_token_is_reported", a_row_with_no_allowed_token_is_reported);
    suite.add("bad_bitmasks_and_lists", bad_bitmasks_and_lists);
}

fn a_bitmask_acts_as_logits_of_minus_infinity<T: Float>(rig: &Rig) -> Outcome {
    let (stream, small) = (&rig.stream, [[9usize, 1, 1], [9, 37, 0], [9, 700, 40], [2, 9001, 3]]);
    for (index, [rows, columns, n]) in rig.cases(&small, &[[18, 128_256, 5]]).into_iter().enumerate() {
        let (shape, words) = ([rows, columns], columns.div_ceil(32));
        // Each row allows its first token, and some whole words nothing or everything.
        let word = |i: usize| {
            let random = &mut *rig.random.borrow_mut();
            [0, -1, random.i32(..), random.i32(..)][random.usize(..4)] | i32::from(i.is_multiple_of(words))
        };
        let mask = Vec::from_iter((0..rows * words).map(word));
        let is_allowed =
            |i: usize| mask[i / columns * words + i % columns / 32] >> (i % columns % 32) & 1 == 1;
        let numbers = floats(&stream.download(&rig.random::<T, 2>(shape, PACKED))?);
        let with = |hidden: f32| {
            Vec::from_iter(numbers.iter().enumerate().map(|(i, &it)| if is_allowed(i) { it } else { hidden }))
        };
        let (masked, poisoned) = (rig.values::<T, 2>(shape, &with(LOW)), with(f32::NAN));
        let placement = [Placement::RAGGED, PACKED][index % 2];
        let mut poisoned = poisoned.into_iter();
        let logits = rig.tensor::<T, 2>(shape, placement, |_| poisoned.next().unwrap());
        let (bitmask, settings) = (stream.upload(&mask, [rows, words])?, Settings::new(rig, rows, &RULES)?);

        let (mut offsets, mut tokens) = (stream.zeros([rows])?, stream.zeros([rows])?);
        let mut probabilities = stream.zeros(shape)?;
        let op = settings.on(Sample::new(&masked, SEED, &mut offsets));
        op.probabilities(&mut probabilities).launch(stream, &mut tokens)?;
        let (expected, shares) = (stream.download(&tokens)?, stream.download(&probabilities)?);
        let (mut ids, mut values) = (stream.zeros([rows, n.max(1)])?, stream.zeros([rows, n.max(1)])?);
        let mut chosen = stream.zeros([rows])?;
        let top = TopK::new(&masked).log_probabilities().values(&mut values).chosen(&tokens, &mut chosen);
        top.launch(stream, &mut ids)?;
        let expected_ids = stream.download(ids.view().slice(1, ..n)?)?;
        let logs = [stream.download(values.view().slice(1, ..n)?)?, stream.download(&chosen)?].concat();

        for naive in [false, columns < 1000] {
            let (mut offsets, mut tokens) = (stream.zeros([rows])?, stream.zeros([rows])?);
            let (mut ids, mut values) =
                (rig.blank([rows, n], Placement::STRIDED), rig.blank([rows, n], placement));
            let (mut chosen, mut probabilities) = (stream.zeros([rows])?, stream.zeros(shape)?);
            let op = settings.on(Sample::new(&logits, SEED, &mut offsets)).bitmask(&bitmask);
            let op = op.probabilities(&mut probabilities).log_probability(&mut chosen);
            let op = op.likeliest(ids.view_mut(), values.view_mut());
            let reference = op.reference(stream, &tokens)?;
            if naive { op.launch_naive(stream, &mut tokens) } else { op.launch(stream, &mut tokens) }?;
            assert_eq!(stream.download(&tokens)?, expected);
            assert!(reference.values().into_iter().eq(expected.iter().map(|&id| f64::from(id))));
            assert_eq!(ids.download(rig)?, expected_ids);
            assert!(naive || bits(&stream.download(&probabilities)?) == bits(&shares));
            for (got, &log) in
                [values.download(rig)?, stream.download(&chosen)?].concat().into_iter().zip(&logs)
            {
                if got != log {
                    assert_abs_diff_eq!(got, log, epsilon = 2e-5);
                }
            }
        }
    }
    Ok(())
}

fn a_row_with_no_allowed_token_is_reported(rig: &Rig) -> Outcome {
    let (stream, logits) = (&rig.stream, rig.constant::<f32, 2>([3, 4], 2.0));
    // The last row is idle, and bits past the vocabulary allow nothing.
    let (bitmask, active) = (stream.upload(&[0b1100, !0b1111, 0], [3, 1])?, stream.upload(&[1, 1, 0], [3])?);
    for naive in [false, true] {
        let (mut tokens, mut values) = (stream.zeros([3])?, stream.upload(&[7.0; 3], [3])?);
        let op = Sample::argmax(&logits).bitmask(&bitmask).row_active(&active).log_probability(&mut values);
        if naive { op.launch_naive(stream, &mut tokens) } else { op.launch(stream, &mut tokens) }?;
        let (tokens, bad) = stream.download_with_bad_rows(&tokens)?;
        assert_eq!((tokens, named(&bad)), (vec![2, 0, 0], vec![("logits", 1, f64::NEG_INFINITY)]));
        let (values, _) = stream.download_with_bad_rows(&values)?;
        assert_abs_diff_eq!(values[0], 0.5f32.ln(), epsilon = 1e-5);
        assert_eq!(values[2], 7.0);
    }
    Ok(())
}

fn bad_bitmasks_and_lists(rig: &Rig) -> Outcome {
    let (stream, logits) = (&rig.stream, rig.constant::<f32, 2>([2, 33], 2.0));
    let (op, mut tokens) = (Sample::argmax(&logits), stream.zeros([2])?);
    let short = stream.zeros([2, 1])?;
    assert_refused(op.bitmask(&short).launch(stream, &mut tokens), "Shape", &["`bitmask`", "[2, 2]"]);
    let one = op.log_probability(&mut stream.zeros([1])?).launch(stream, &mut tokens);
    assert_refused(one, "Shape", &["`log_probability`"]);
    for (ids, values, name) in
        [([2, 34], [2, 34], "`ids`"), ([1, 3], [1, 3], "`ids`"), ([2, 3], [2, 4], "`values`")]
    {
        let (mut ids, mut values) = (stream.zeros(ids)?, stream.zeros(values)?);
        assert_refused(op.likeliest(&mut ids, &mut values).launch(stream, &mut tokens), "Shape", &[name]);
    }
    Ok(())
}
