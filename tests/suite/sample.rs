mod calls;
mod grammars;
mod probabilities;

use ferrokern::{Float, Op, Sample, Tensor, View, bf16, f16};
use ferrokern_kernels::sample::random::Draw;

use crate::support::{Outcome, Placement, Rig, Suite, assert_refused};

const PACKED: Placement = Placement::PACKED;
const LOW: f32 = f32::NEG_INFINITY;
const SEED: u64 = 0x1234_5678_9abc;

pub fn register(suite: &mut Suite) {
    calls::register(suite);
    grammars::register(suite);
    probabilities::register(suite);
    for_floats!(suite, every_rule_at_every_width);
    for_floats!(suite, rows_without_a_finite_logit);
    suite.add("argmax_takes_the_first_of_the_largest", argmax_takes_the_first_of_the_largest);
    suite.add("frequencies_pass_chi_squared", frequencies_pass_chi_squared);
    suite.add("the_extreme_random_words", the_extreme_random_words);
    suite.add("narrow_settings_take_the_argmax", narrow_settings_take_the_argmax);
    suite.add("the_hottest_temperatures_are_alike", the_hottest_temperatures_are_alike);
    suite.add("each_replay_draws_afresh", each_replay_draws_afresh);
    suite.add("a_seeded_request_draws_alike_in_any_batch", a_seeded_request_draws_alike_in_any_batch);
    suite.add("rows_past_the_scratch_memory", rows_past_the_scratch_memory);
    suite.add("idle_rows_raise_no_error", idle_rows_raise_no_error);
    suite.add("a_bad_row_setting_is_reported", a_bad_row_setting_is_reported);
    suite.add("bad_arguments", bad_arguments);
}

/// A temperature, top-k, top-p and min-p.
type Rule = (f32, i32, f32, f32);

const PLAIN: Rule = (1.0, 0, 1.0, 0.0);
const RULES: [Rule; 9] = [
    (0.8, 50, 0.9, 0.0),
    (1.5, 0, 0.3, 0.0),
    (0.0, 5, 0.5, 0.5),
    PLAIN,
    (2.0, 3, 1.0, 0.0),
    (3.0, 0, 1.0, 0.4),
    (5.0, 1500, 0.7, 0.01),
    (100.0, 0, 0.01, 0.0),
    (1.0, i32::MAX, 0.0, 1.0),
];

struct Settings(Tensor<f32, 1>, Tensor<i32, 1>, Tensor<f32, 1>, Tensor<f32, 1>);

impl Settings {
    /// Gives `rules` to the rows in turn.
    fn new(rig: &Rig, rows: usize, rules: &[Rule]) -> Outcome<Self> {
        let (stream, each) = (&rig.stream, rules.iter().copied().cycle().take(rows));
        let (a, b, c, d): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) = each.collect();
        let floats = |values: Vec<f32>| stream.upload(&values, [rows]);
        Ok(Self(floats(a)?, stream.upload(&b, [rows])?, floats(c)?, floats(d)?))
    }

    fn on<'a, T: Float>(&'a self, op: Sample<'a, T>) -> Sample<'a, T> {
        op.row_temperature(&self.0).row_top_k(&self.1).row_top_p(&self.2).row_min_p(&self.3)
    }
}

/// The ids that both kernels and the reference give, with every row's generator at `offset`.
fn draw<T: Float>(
    rig: &Rig,
    logits: View<T, 2>,
    rules: &[Rule],
    seed: u64,
    offset: i32,
) -> Outcome<Vec<i32>> {
    draw_reporting(rig, logits, rules, (seed, offset), None)
}

/// [`draw`], for logits of which every row is reported with the value `bad`, if there is one.
fn draw_reporting<T: Float>(
    rig: &Rig,
    logits: View<T, 2>,
    rules: &[Rule],
    (seed, offset): (u64, i32),
    bad: Option<f32>,
) -> Outcome<Vec<i32>> {
    let (stream, [rows, columns]) = (&rig.stream, logits.shape());
    let (settings, mut ids) = (Settings::new(rig, rows, rules)?, Vec::new());
    let mut expected = None;
    // One thread takes seconds over a longer row, and holds up the other tests.
    for naive in [true, false].into_iter().filter(|naive| !naive || columns <= 50_257) {
        let mut offsets = stream.upload(&vec![offset; rows], [rows])?;
        let mut output = stream.upload(&vec![-1; rows], [rows])?;
        let op = settings.on(Sample::new(logits, seed, &mut offsets));
        let expected = match &mut expected {
            Some(known) => known,
            unknown => unknown.insert(op.reference(stream, &output)?.values()),
        };
        if naive {
            op.launch_naive(stream, &mut output)?
        } else {
            op.launch(stream, &mut output)?
        }
        let reported;
        (ids, reported) = stream.download_with_bad_rows(&output)?;
        let reported: Vec<_> =
            reported.iter().map(|it| (it.argument, it.row, it.value.to_string())).collect();
        let each_row = |value: f32| (0..rows).map(move |row| ("logits", row, value.to_string()));
        assert_eq!(reported, Vec::from_iter(bad.into_iter().flat_map(each_row)));
        let wrong: Vec<_> = (0..rows).filter(|&row| f64::from(ids[row]) != expected[row]).collect();
        // About one draw in a million is within rounding of another token.
        assert!(wrong.len() <= rows / 20_000, "rows {wrong:?} of {rows} by {columns}, naive: {naive}");
        assert_eq!(stream.download(&offsets)?, vec![offset.wrapping_add(1); rows]);
    }
    Ok(ids)
}

fn a_seeded_request_draws_alike_in_any_batch(rig: &Rig) -> Outcome {
    let (stream, row) = (&rig.stream, rig.constant::<bf16, 2>([1, 5000], 0.0));
    // Each request is the two words of its seed, and its count of draws.
    let tokens = |requests: &[[i32; 3]]| -> Outcome<Vec<i32>> {
        let (rows, words) = (requests.len(), Vec::from_iter(requests.iter().flat_map(|it| [it[0], it[1]])));
        let (seeds, mut output) = (stream.upload(&words, [rows, 2])?, stream.zeros([rows])?);
        let mut offsets = stream.upload(&Vec::from_iter(requests.iter().map(|it| it[2])), [rows])?;
        let op = Sample::new(row.view().broadcast([rows, 5000])?, SEED, &mut offsets).row_seed(&seeds);
        let reference = op.reference(stream, &output)?;
        op.launch(stream, &mut output)?;
        let tokens = stream.download(&output)?;
        assert!(reference.compare(&tokens)?.passed());
        Ok(tokens)
    };
    let alone = tokens(&[[-7, 1, 3]])?[0];
    let batch = tokens(&[[-6, 1, 3], [-7, 2, 3], [-7, 1, 3], [-7, 1, 4], [-7, 1, 3]])?;
    assert_eq!(Vec::from_iter(batch.iter().map(|&token| token == alone)), [false, false, true, false, true]);
    Ok(())
}

fn every_rule_at_every_width<T: Float>(rig: &Rig) -> Outcome {
    // The longest row that one warp picks from.
    let short = 8 * 512 / size_of::<T>();
    let small = [[0, 128], [9, 1], [18, 7], [9, 130], [9, short], [9, short + 1], [2, 50_257]];
    let large = [[27, 128_256], [18, 131_073], [9, 262_145], [9, 600_000], [4000, 1000]];
    for (index, shape) in rig.cases(&small, &large).into_iter().enumerate() {
        let logits = rig.random::<T, 2>(shape, [PACKED, Placement::RAGGED, Placement::STRIDED][index % 3]);
        draw(rig, logits.view(), &RULES, SEED, index as i32 - 2)?;
    }
    Ok(())
}

fn rows_without_a_finite_logit<T: Float>(rig: &Rig) -> Outcome {
    const NAN: f32 = f32::NAN;
    // The others' logit, the seventh, and the value that is reported.
    let rows = [
        (NAN, NAN, Some(NAN)),
        (LOW, LOW, Some(LOW)),
        (LOW, -3.0, None),
        (NAN, -3.0, Some(NAN)),
        (1.0, NAN, Some(NAN)),
        (5.0, -LOW, None),
        (LOW, -LOW, Some(-LOW)),
    ];
    // A warp picks from the shorter rows, and a block from the longer.
    for (columns, (others, seventh, value)) in [300, 4500].into_iter().flat_map(|n| rows.map(|row| (n, row)))
    {
        let row = rig.tensor::<T, 1>([columns], PACKED, |id| if id == 7 { seventh } else { others });
        let rules = &RULES[..if columns > 300 { 1 } else { RULES.len() }];
        for id in draw_reporting(rig, row.view().broadcast([rules.len(), columns])?, rules, (SEED, 0), value)?
        {
            assert!(if seventh > LOW { id == 7 } else { (0..columns as i32).contains(&id) }, "{id}");
        }
    }
    Ok(())
}

fn idle_rows_raise_no_error(rig: &Rig) -> Outcome {
    let (stream, nan) = (&rig.stream, f32::NAN);
    let logits = rig.values::<f32, 2>([4, 2], &[nan, nan, LOW, 1.0, LOW, LOW, 0.0, nan]);
    let temperatures = stream.upload(&[-1.0, 1.0, 1.0, 1.0], [4])?;
    for naive in [false, true] {
        let (mut offsets, mut ids) = (stream.upload(&[5; 4], [4])?, stream.upload(&[-1; 4], [4])?);
        for last in [0, 1] {
            let active = stream.upload(&[0, 1, 0, last], [4])?;
            let op =
                Sample::new(&logits, SEED, &mut offsets).row_temperature(&temperatures).row_active(&active);
            assert_eq!(op.reference(stream, &ids)?.values(), [0.0, 1.0, 0.0, 0.0]);
            if naive { op.launch_naive(stream, &mut ids) } else { op.launch(stream, &mut ids) }?;
            if last == 1 {
                assert_refused(stream.download(&ids), "Index", &["Sample", "`logits`", "NaN in row 3,"]);
            }
            assert_eq!(stream.download(&ids)?, [0, 1, 0, 0]);
        }
        assert_eq!(stream.download(&offsets)?, [5, 7, 5, 6]);
    }
    let (short, mut ids) = (stream.zeros([3])?, stream.zeros([4])?);
    assert_refused(
        Sample::argmax(&logits).row_active(&short).launch(stream, &mut ids),
        "Shape",
        &["`row_active`"],
    );
    Ok(())
}

/// The longer rows have more than one vector of a segment for each lane.
fn argmax_takes_the_first_of_the_largest(rig: &Rig) -> Outcome {
    for columns in [2, 1000, 140_001] {
        let peaks = [[0, columns - 1], [columns - 1; 2], [columns / 2, columns - 1]];
        let logit = |i: usize| if peaks[i / columns].contains(&(i % columns)) { -1.0 } else { -2.0 };
        let (logits, mut ids) = (rig.tensor::<f32, 2>([3, columns], PACKED, logit), rig.stream.zeros([3])?);
        Sample::argmax(&logits).top_k(2).launch(&rig.stream, &mut ids)?;
        assert_eq!(rig.stream.download(&ids)?, peaks.map(|[first, _]| first as i32));
    }
    Ok(())
}

/// The probabilities come from the definitions, and owe nothing to the Gumbel-max trick that the reference uses too.
fn frequencies_pass_chi_squared(rig: &Rig) -> Outcome {
    const WEIGHTS: [f32; 8] = [2.0, 8.0, 1.0, 4.0, 6.0, 3.0, 10.0, 2.0];
    // The 99.9th percentile of chi-squared, by degrees of freedom.
    const LIMITS: [f64; 8] = [0.0, 10.83, 13.82, 16.27, 18.47, 20.52, 22.46, 24.32];
    let (rows, spacing) = if rig.on_gpu && !rig.sanitized { (20_000, 131) } else { (600, 1) };
    let logit = |id: usize| if id.is_multiple_of(spacing) { WEIGHTS[id / spacing].ln() } else { LOW };
    let row = rig.tensor::<f32, 1>([8 * spacing], PACKED, logit);
    // Each rule, with the least weight that it keeps.
    let rules =
        [(PLAIN, 1.0), ((2.0, 6, 1.0, 0.0), 2.0), ((1.0, 0, 0.7, 0.0), 4.0), ((1.0, 4, 0.8, 0.0), 6.0)];
    for (rule, least) in rules.into_iter().chain([((0.5, 0, 1.0, 0.1), 4.0)]) {
        let shares = WEIGHTS.map(|weight| if weight >= least { weight.powf(rule.0.recip()) } else { 0.0 });
        let mut counts = [0.0; 8];
        for id in draw(rig, row.view().broadcast([rows, 8 * spacing])?, &[rule], SEED, 3)? {
            assert!(
                (id as usize).is_multiple_of(spacing) && shares[id as usize / spacing] > 0.0,
                "{rule:?}: {id}"
            );
            counts[id as usize / spacing] += 1.0;
        }
        let expected = shares.map(|share| rows as f64 * f64::from(share / shares.iter().sum::<f32>()));
        let kept = (0..8).filter(|&id| shares[id] > 0.0);
        let statistic: f64 = kept.clone().map(|id| (counts[id] - expected[id]).powi(2) / expected[id]).sum();
        assert!(statistic < LIMITS[kept.count() - 1], "{rule:?}: {counts:?} for {expected:?}");
    }
    Ok(())
}

fn the_extreme_random_words(rig: &Rig) -> Outcome {
    for (seed, offset, word) in [(6, 480_833_744, 0), (6, 1_039_131_858, u32::MAX)] {
        assert_eq!(Draw { seed, row: 0, offset: offset as u32 }.words(0)[1], word);
        // The noise is largest at 0, and smallest at the other end: neither may lift -∞ or sink the only token.
        for (logits, expected) in [([LOW, 0.0, LOW], 1), ([0.0, LOW, LOW], 0)] {
            let logits = rig.values::<f32, 2>([1, 3], &logits);
            for rule in [PLAIN, RULES[0], RULES[1]] {
                assert_eq!(draw(rig, logits.view(), &[rule], seed, offset)?, [expected]);
            }
        }
    }
    Ok(())
}

fn narrow_settings_take_the_argmax(rig: &Rig) -> Outcome {
    let (stream, row) = (&rig.stream, rig.values::<f16, 1>([3], &[1.0, 12.0, 3.0]));
    let (mut offsets, mut ids) = (stream.zeros([16])?, stream.zeros([16])?);
    let hot = Sample::new(row.view().broadcast([16, 3])?, SEED, &mut offsets).temperature(f32::MAX);
    let cold = [1e-4, 1e-45, 0.0, -0.0].map(|temperature| hot.temperature(temperature));
    for op in cold.into_iter().chain([hot.top_p(1e-4), hot.top_p(0.0), hot.top_k(1), hot.min_p(1.0)]) {
        op.launch(stream, &mut ids)?;
        assert_eq!(stream.download(&ids)?, [1; 16], "{op:?}");
    }
    hot.top_k(usize::MAX).launch(stream, &mut ids)?;
    assert!((0..3).all(|id| stream.download(&ids).is_ok_and(|ids| ids.contains(&id))));
    Ok(())
}

fn the_hottest_temperatures_are_alike(rig: &Rig) -> Outcome {
    let row = rig.tensor::<f32, 1>([8], PACKED, |id| id as f32 * -5e29);
    let ids = |temperature, min_p| {
        draw(rig, row.view().broadcast([64, 8])?, &[(temperature, 0, 1.0, min_p)], SEED, 0)
    };
    for min_p in [0.0, 0.3] {
        assert_eq!(ids(f32::MAX, min_p)?, ids(1e30, min_p)?);
    }
    // The third token is e⁻¹ as likely as the first, and the fourth under 0.3.
    assert_eq!(ids(f32::MAX, 0.3)?.iter().max(), Some(&2));
    Ok(())
}

fn each_replay_draws_afresh(rig: &Rig) -> Outcome {
    let (stream, logits) = (&rig.stream, rig.random::<bf16, 2>([2, 500], PACKED));
    let (mut offsets, mut ids) = (stream.zeros([2])?, stream.zeros([2])?);
    let graph = stream.capture(|stream| Sample::new(&logits, SEED, &mut offsets).launch(stream, &mut ids))?;
    let mut earlier = vec![draw(rig, logits.view(), &[PLAIN], SEED + 1, 0)?];
    for offset in 0..4 {
        graph.replay()?;
        let replayed = stream.download(&ids)?;
        assert_eq!(replayed, draw(rig, logits.view(), &[PLAIN], SEED, offset)?);
        assert!(!earlier.contains(&replayed));
        earlier.push(replayed);
    }
    Ok(())
}

/// Only a GPU has the time to run them.
fn rows_past_the_scratch_memory(rig: &Rig) -> Outcome {
    const COLUMNS: usize = 131_072;
    let (stream, rows) = (&rig.stream, rig.device.properties().scratch_bytes() / (16 << 10) + 1);
    let (mut logits, mut ids) = (stream.zeros::<f32, 2>([rows, COLUMNS])?, stream.zeros([rows])?);
    assert_eq!(Sample::argmax(&logits).plan(&ids)?.launches.len(), 4);
    if rig.on_gpu {
        stream.write(logits.view_mut().slice(0, rows - 2..)?.slice(1, 77..78)?, &[1.0; 2])?;
        Sample::argmax(&logits).launch(stream, &mut ids)?;
        assert_eq!(stream.download(&ids)?, [vec![0; rows - 2], vec![77; 2]].concat());
    }
    Ok(())
}

fn a_bad_row_setting_is_reported(rig: &Rig) -> Outcome {
    let (stream, logits) = (&rig.stream, rig.values::<f32, 2>([1, 3], &[1.0, 1.01, 1.0]));
    for (rule, words) in [
        ((f32::NAN, 0, 1.0, 0.0), ["`row_temperature`", "NaN"]),
        ((-0.5, 0, 1.0, 0.0), ["`row_temperature`", "-0.5"]),
        ((1.0, -3, 1.0, 0.0), ["`row_top_k`", "-3"]),
        ((1.0, 0, 1.5, 0.0), ["`row_top_p`", "1.5"]),
        ((1.0, 0, 1.0, f32::NAN), ["`row_min_p`", "NaN"]),
    ] {
        let (settings, mut offsets, mut ids) =
            (Settings::new(rig, 1, &[rule])?, stream.zeros([1])?, stream.zeros([1])?);
        settings.on(Sample::new(&logits, SEED, &mut offsets)).launch(stream, &mut ids)?;
        assert_refused(stream.synchronize(), "Index", &words);
        assert_eq!(stream.download(&ids)?, [1]);
    }
    Ok(())
}

fn bad_arguments(rig: &Rig) -> Outcome {
    let (stream, logits) = (&rig.stream, rig.constant::<f32, 2>([2, 5], 0.0));
    let (mut ids, mut offsets, mut three) =
        (stream.upload(&[-1; 2], [2])?, stream.zeros([2])?, stream.zeros([3])?);
    let op = Sample::new(&logits, SEED, &mut offsets);
    assert_refused(op.launch(stream, &mut three), "Shape", &["Sample", "`output`", "[3]", "[2]"]);
    assert_refused(op.row_top_k(&three).launch(stream, &mut ids), "Shape", &["`row_top_k`"]);
    for bad in [f32::NAN, -0.1, f32::INFINITY] {
        for (op, name) in
            [(op.temperature(bad), "`temperature`"), (op.top_p(bad), "`top_p`"), (op.min_p(bad), "`min_p`")]
        {
            assert_refused(op.launch(stream, &mut ids), "Value", &[name]);
        }
    }
    assert_refused(Sample::new(&logits, SEED, &mut three).launch(stream, &mut ids), "Shape", &["`offsets`"]);
    assert_refused(
        Sample::argmax(logits.view().slice(1, ..0)?).launch(stream, &mut ids),
        "Shape",
        &["`logits`"],
    );
    let (greedy, warm) = (Sample::argmax(&logits), rig.constant([2], 1.0));
    for (op, name) in
        [(greedy.temperature(1.0), "`temperature`"), (greedy.row_temperature(&warm), "`row_temperature`")]
    {
        assert_refused(op.launch(stream, &mut ids), "Value", &[name, "`Sample::new`"]);
    }
    let turned = logits.view().transpose().slice(0, ..2)?;
    assert_refused(Sample::argmax(turned).launch(stream, &mut ids), "Layout", &["`logits`"]);
    assert_eq!((stream.download(&ids)?, stream.download(&offsets)?), (vec![-1; 2], vec![0; 2]));
    Ok(())
}
