//! Sampling. The shape is rows x vocabulary. Normal logits are flatter than a model's, which is hard on top-p.
//!
//! The option `all` is top-k and top-p with all that a server adds: a seed, biases, penalties and a bitmask for each
//! row, and the log-probabilities of the chosen token and of the likeliest.

use ferrokern::{AdjustLogits, Float, Result, Sample};
use rand::Rng;

use super::Found;
use crate::case::Case;
use crate::inputs::Tensors;
use crate::workload::{BufferSet, FloatOp, Workload};

const TEMPERATURE: f32 = 0.8;
const TOP_K: usize = 50;
const TOP_P: f32 = 0.9;
/// Of each row under `all`: its biases, the tokens of its history, and its likeliest tokens.
const BIASES: usize = 16;
const HISTORY: usize = 1024;
const TOP_N: usize = 5;
/// For repetition, frequency and presence.
const PENALTIES: [f32; 3] = [1.1, 0.1, 0.1];

pub fn find(case: &Case) -> Found {
    let (temperature, top_k, top_p) = match (case.op.as_str(), case.option.as_deref()) {
        ("sample", None) => (TEMPERATURE, 0, 1.0),
        ("sample", Some("argmax")) => (0.0, 0, 1.0),
        ("sample", Some("top_p")) => (TEMPERATURE, 0, TOP_P),
        ("sample", Some("top_k_top_p")) => (TEMPERATURE, TOP_K, TOP_P),
        ("sample", Some("all")) => return Ok(Workload::of_floats(case.dtype, AllOptions(case.sizes()?))),
        _ => return Ok(None),
    };
    Ok(Workload::of_floats(case.dtype, SampleCase { shape: case.sizes()?, temperature, top_k, top_p }))
}

#[derive(Clone, Copy)]
struct SampleCase {
    shape: [usize; 2],
    temperature: f32,
    top_k: usize,
    top_p: f32,
}

impl FloatOp for SampleCase {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let Self { shape: shape @ [rows, _], temperature, top_k, top_p } = *self;
        let logits = tensors.normal::<T, 2>(shape)?;
        let (mut offsets, mut ids) = (tensors.stream().zeros([rows])?, tensors.stream().zeros([rows])?);
        Ok(Box::new(move |stream, action| {
            let op = Sample::new(&logits, 0, &mut offsets).temperature(temperature).top_k(top_k).top_p(top_p);
            action.apply_over(stream, op, &mut ids, Some(-1))
        }))
    }
}

struct AllOptions([usize; 2]);

impl FloatOp for AllOptions {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let (shape @ [rows, vocabulary], stream) = (self.0, tensors.stream());
        let (mut logits, end) =
            (tensors.normal::<T, 2>(shape)?, i32::try_from(vocabulary).unwrap_or(i32::MAX));
        let mut tokens = |count: usize| tensors.drawn([rows, count], |random| random.random_range(0..end));
        let (bias_ids, history) = (tokens(BIASES)?, tokens(HISTORY)?);
        // Each launch adjusts the same logits again. Biases that raised them would soon make top-p easy.
        let biases = tensors.drawn([rows, BIASES], |random| -random.random::<f32>())?;
        let mut words = |count: usize| tensors.drawn([rows, count], |random| random.random::<i32>());
        let (bitmask, seeds, lengths) =
            (words(vocabulary.div_ceil(32))?, words(2)?, tensors.lengths(rows, HISTORY)?);
        let [repetition, frequency, presence] = PENALTIES.map(|it| stream.upload(&vec![it; rows], [rows]));
        let (repetition, frequency, presence) = (repetition?, frequency?, presence?);
        let (mut offsets, mut ids, mut chosen) =
            (stream.zeros([rows])?, stream.zeros([rows])?, stream.zeros([rows])?);
        let (mut top_ids, mut top_values) = (stream.zeros([rows, TOP_N])?, stream.zeros([rows, TOP_N])?);
        Ok(Box::new(move |stream, action| {
            let adjust = AdjustLogits::new().biases(&bias_ids, &biases).history(&history, &lengths);
            let adjust = adjust.row_repetition_penalty(&repetition).row_frequency_penalty(&frequency);
            let adjusted =
                action.apply_over(stream, adjust.row_presence_penalty(&presence), &mut logits, None)?;

            let sample = Sample::new(&logits, 0, &mut offsets).row_seed(&seeds).temperature(TEMPERATURE);
            let sample = sample.top_k(TOP_K).top_p(TOP_P).bitmask(&bitmask);
            let sample = sample.log_probability(&mut chosen).likeliest(&mut top_ids, &mut top_values);
            let sampled = action.apply_over(stream, sample, &mut ids, Some(-1))?;
            Ok(Box::new(|| adjusted().and_then(|()| sampled())))
        }))
    }
}
