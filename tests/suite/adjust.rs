use ferrokern::{AdjustLogits, Float, Op, Result, Sample, Tensor, bf16, f16};

use crate::support::bench::{Bench, passes};
use crate::support::{Guarded, Outcome, Placement, Rig, Samples, Suite, assert_refused, huge};

const PACKED: Placement = Placement::PACKED;
const LOW: f32 = f32::NEG_INFINITY;

pub fn register(suite: &mut Suite) {
    for_floats!(suite, every_setting_at_every_width);
    suite.add("the_steps_have_their_order", the_steps_have_their_order);
    suite.add("bad_entries_are_skipped_and_reported", bad_entries_are_skipped_and_reported);
    suite.add("bad_arguments", bad_arguments);
    suite.add_huge("adjust_past_i32", adjust_past_i32);
    samples!(suite, samples);
    suite.add_bench(benches);
}

/// Random settings, whose tokens repeat and lie at both ends of the vocabulary.
struct Requests {
    lists: [Tensor<i32, 2>; 2],
    biases: Tensor<f32, 2>,
    lengths: [Tensor<i32, 1>; 2],
    penalties: [Tensor<f32, 1>; 3],
}

impl Requests {
    fn new(rig: &Rig, [rows, columns]: [usize; 2], room: usize) -> Result<Self> {
        let (stream, random, last) = (&rig.stream, &mut *rig.random.borrow_mut(), columns as i32 - 1);
        let mut tokens = |len: usize| {
            let token = |_| [-1, random.i32(0..=last), random.i32(0..=last.min(5)), last][random.usize(..4)];
            stream.upload(&Vec::from_iter((0..rows * len).map(token)), [rows, len])
        };
        let (bias_ids, history) = (tokens(9)?, tokens(room)?);
        let biases =
            Vec::from_iter((0..rows * 9).map(|i| if i % 20 == 7 { LOW } else { 8.0 * random.f32() - 4.0 }));
        let lengths = Vec::from_iter((0..rows).map(|row| [room, room / 3, 0][row % 3] as i32));
        let prompts = Vec::from_iter(lengths.iter().map(|&len| random.i32(0..=len)));
        let mut floats =
            |low: f32| stream.upload(&Vec::from_iter((0..rows).map(|_| low + random.f32())), [rows]);
        Ok(Self {
            lists: [bias_ids, history],
            biases: stream.upload(&biases, [rows, 9])?,
            lengths: [stream.upload(&lengths, [rows])?, stream.upload(&prompts, [rows])?],
            penalties: [floats(0.7)?, floats(-0.3)?, floats(-0.3)?],
        })
    }

    fn op(&self) -> AdjustLogits<'_> {
        let [repetition, frequency, presence] = &self.penalties;
        AdjustLogits::new()
            .biases(&self.lists[0], &self.biases)
            .history(&self.lists[1], &self.lengths[0])
            .prompt_lengths(&self.lengths[1])
            .row_repetition_penalty(repetition)
            .row_frequency_penalty(frequency)
            .row_presence_penalty(presence)
    }
}

/// The same logits each time.
fn logits<T: Float>(rig: &Rig, shape: [usize; 2], placement: Placement) -> Guarded<T, 2> {
    let mut random = fastrand::Rng::with_seed(1);
    rig.tensor(shape, placement, |_| 10.0 * random.f32() - 5.0)
}

fn every_setting_at_every_width<T: Float>(rig: &Rig) -> Outcome {
    let small = [
        [3, 1, 4],
        [4, 33, 600],
        [3, 16_384, 40],
        [2, 16_385, 1100],
        [3, 40_000, 4200],
        [0, 5, 2],
        [2, 9, 0],
    ];
    for (index, [rows, columns, room]) in rig.cases(&small, &[[128, 128_256, 5000]]).into_iter().enumerate() {
        let (requests, placement) =
            (Requests::new(rig, [rows, columns], room)?, [PACKED, Placement::RAGGED][index % 2]);
        rig.check_kernels(&requests.op(), || logits::<T>(rig, [rows, columns], placement), columns < 100)?;
    }
    Ok(())
}

fn the_steps_have_their_order(rig: &Rig) -> Outcome {
    let stream = &rig.stream;
    let (ids, biases) = (stream.upload(&[0, 4, 0], [1, 3])?, stream.upload(&[-7.0, 100.0, -1.0], [1, 3])?);
    let history = stream.upload(&[1, 0, 2, 2, 3], [1, 5])?;
    let [length, prompt] = [4, 1].map(|len| stream.upload(&[len], [1]).unwrap());
    let [repetition, frequency, presence] = [2.0, 0.25, 1.0].map(|it| stream.upload(&[it], [1]).unwrap());
    let op = AdjustLogits::new().biases(&ids, &biases).history(&history, &length).prompt_lengths(&prompt);
    let op = op
        .row_repetition_penalty(&repetition)
        .row_frequency_penalty(&frequency)
        .row_presence_penalty(&presence);
    let result: Vec<f32> = rig.check_over(&op, || rig.constant([1, 6], 6.0))?;
    assert_eq!(result, [-2.0 * 2.0 - 1.25, 3.0, 3.0 - 1.5, 6.0, 106.0, 6.0]);

    let (id, ban) = (stream.upload(&[1], [1, 1])?, stream.upload(&[LOW], [1, 1])?);
    let op = AdjustLogits::new().biases(&id, &ban);
    let result: Vec<f32> = rig.check_over(&op, || rig.constant([1, 2], f32::INFINITY))?;
    assert_eq!(result, [f32::INFINITY, LOW]);
    Ok(())
}

fn bad_entries_are_skipped_and_reported(rig: &Rig) -> Outcome {
    const ROWS: usize = 10;
    let stream = &rig.stream;
    let (mut ids, mut biases, mut history) = ([[1, -1]; ROWS], [[2.0, f32::NAN]; ROWS], [[0, 0]; ROWS]);
    let (mut lengths, mut penalties) = ([[2; ROWS], [0; ROWS]], [[1.0; ROWS], [1.0; ROWS], [0.0; ROWS]]);
    (ids[0][1], ids[1][1], history[2][1], lengths[0][3], lengths[1][4]) = (3, 2, -2, 3, -1);
    (biases[1][1], penalties[0][5], penalties[1][6], penalties[2][7]) =
        (f32::INFINITY, 0.0, LOW, f32::INFINITY);
    // An idle row's settings raise nothing.
    (lengths[0][8], penalties[0][8]) = (0, -1.0);
    let [ids, history] = [ids, history].map(|it| stream.upload(it.as_flattened(), [ROWS, 2]).unwrap());
    let biases = stream.upload(biases.as_flattened(), [ROWS, 2])?;
    let (lengths, penalties) = (
        lengths.map(|it| stream.upload(&it, [ROWS]).unwrap()),
        penalties.map(|it| stream.upload(&it, [ROWS]).unwrap()),
    );
    let requests = Requests { lists: [ids, history], biases, lengths, penalties };
    let expected = [
        ("bias_ids", 0, 3.0),
        ("biases", 1, f64::INFINITY),
        ("history", 2, -2.0),
        ("lengths", 3, 3.0),
        ("prompt_lengths", 4, -1.0),
        ("row_repetition_penalty", 5, 0.0),
        ("row_frequency_penalty", 6, f64::NEG_INFINITY),
        ("row_presence_penalty", 7, f64::INFINITY),
    ];
    rig.names_rows(requests.op(), [ROWS, 3], &expected)?;

    let (mut logits, mut tokens) = (stream.zeros::<f32, 2>([ROWS, 3])?, stream.zeros([ROWS])?);
    requests.op().launch(stream, &mut logits)?;
    Sample::argmax(&logits).launch(stream, &mut tokens)?;
    assert_refused(stream.download(&tokens), "Index", &["AdjustLogits", "`bias_ids`", "row 0"]);
    let firsts = [-2.0, -2.0, -1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -2.0];
    assert_eq!(stream.download(&logits)?, firsts.map(|first| [first, 2.0, 0.0]).concat());
    Ok(())
}

fn bad_arguments(rig: &Rig) -> Outcome {
    let (stream, op) = (&rig.stream, AdjustLogits::new());
    let (ids, two, floats) = (stream.zeros([2, 3])?, stream.zeros([2])?, stream.zeros([2, 4])?);
    let penalty = stream.zeros([2])?;
    rig.refuses::<f32, 2>(
        &op.biases(&ids, &floats),
        [2, 64],
        "Shape",
        &["AdjustLogits", "`biases`", "[2, 3]"],
    )?;
    rig.refuses::<f32, 2>(&op.history(&ids, &two), [3, 64], "Shape", &["`history`", "[3, 3]"])?;
    rig.refuses::<f32, 2>(&op.history(&ids, &stream.zeros([1])?), [2, 64], "Shape", &["`lengths`"])?;
    rig.refuses::<f32, 2>(
        &op.row_presence_penalty(&penalty),
        [2, 64],
        "Value",
        &["`row_presence_penalty`", "`history`"],
    )
}

fn adjust_past_i32(rig: &Rig) -> Outcome {
    let (stream, mut logits) = (&rig.stream, huge::ending_in(rig, |_| 2.0)?);
    let (id, ban, shape) = (stream.upload(&[0], [1, 1])?, stream.upload(&[LOW], [1, 1])?, [huge::ROWS, 1]);
    AdjustLogits::new()
        .biases(id.view().broadcast(shape)?, ban.view().broadcast(shape)?)
        .launch(stream, &mut logits)?;
    let last = stream.download(logits.view().slice(0, huge::ROWS - 1..)?.slice(1, ..2)?)?;
    assert_eq!(last, [LOW, 2.0].map(f16::from_f32));
    Ok(())
}

fn samples<T: Float>(samples: &Samples) -> Outcome {
    let shape = [samples.rows(2), 17_000];
    let requests = Requests::new(samples.rig, shape, 4200)?;
    samples.run_over(requests.op(), || logits::<T>(samples.rig, shape, PACKED))
}

fn benches(bench: &mut Bench) -> Result<()> {
    let shape @ [rows, _] = [512, 131_072];
    let (history, lengths) = (bench.shuffled(rows * 16)?, bench.stream.upload(&vec![16; rows], [rows])?);
    let penalties = bench.stream.upload(&vec![0.5; rows], [rows])?;
    let op = AdjustLogits::new()
        .history(history.view().reshape([rows, 16])?, &lengths)
        .row_presence_penalty(&penalties);
    bench.compare::<bf16, 2>("adjust_logits/512x131072", op, shape, passes(1))
}
