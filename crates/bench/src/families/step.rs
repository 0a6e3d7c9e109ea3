//! One greedy token for each sequence of a Llama with random weights, through the code that
//! `ferrokern-models generate` runs.
//!
//! The shape is layers x hidden x heads x kv_heads x ffn x vocabulary x tokens in the cache. The option is the number
//! of sequences, which is otherwise 1.

use std::num::NonZeroUsize;
use std::sync::Arc;

use ferrokern::{BiasActivation, Float, Op, Result, RopeFrequencies, Stream, Tensor};
use ferrokern_models::architectures::{Llama, LlamaSettings};
use ferrokern_models::decoder::{
    self, Batch, Chunk, Dimensions, Limits, PAGE_TOKENS, Projection, Sampling, Table, Weights,
};

use super::Found;
use crate::case::{Case, Dtype};
use crate::formats::Format;
use crate::inputs::Tensors;
use crate::workload::{Action, BufferSet, Failure, FloatOp, Workload};

/// Only this many rows of a matrix are drawn, and the device repeats them: the host would take a minute over
/// billions of weights. A prime falls into step with no tile or head.
const DRAWN_ROWS: usize = 251;
/// Unrelated logits are √2 of their length apart, while each rounding to bf16 moves them by some 2⁻⁹.
const LARGEST_DISTANCE: f64 = 0.1;

pub fn find(case: &Case) -> Found {
    let sequences = case.option.as_deref().unwrap_or("1").parse().map(NonZeroUsize::get);
    let ("step", Ok(sequences)) = (case.op.as_str(), sequences) else { return Ok(None) };
    let [layers, hidden, heads, kv_heads, expanded, vocabulary, context] = case.sizes()?;
    let head_dim = hidden / heads;
    let dimensions = Dimensions { layers, hidden, heads, kv_heads, head_dim, expanded, vocabulary, context };
    let (dtype, format) = match case.dtype {
        Dtype::WeightOnly(format) => (Dtype::Bf16, Some(format)),
        other => (other, None),
    };
    Ok(Workload::of_floats(dtype, Step { dimensions, sequences, format }))
}

struct Step {
    dimensions: Dimensions,
    sequences: usize,
    /// That of every matrix, the table too.
    format: Option<Format>,
}

impl FloatOp for Step {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let (&Self { dimensions, sequences, format }, stream) = (self, tensors.stream());
        let Dimensions { layers, kv_heads, head_dim, vocabulary, context, .. } = dimensions;
        let frequencies = RopeFrequencies::new(head_dim, 500_000.0).upload(stream)?;
        let settings = LlamaSettings::new(dimensions, frequencies, 1e-5).tied();
        let model = Arc::new(Llama::<T>::new(settings, &mut RandomWeights(tensors, format))?);
        let sequence_pages = context.div_ceil(PAGE_TOKENS);
        let step_tokens = Limits::one_sequence(context).step_tokens.max(sequences);
        let cache_tokens = sequences.saturating_mul(sequence_pages).saturating_mul(PAGE_TOKENS);
        let mut batch =
            Batch::new(model, stream, Limits { sequences, step_tokens, context, cache_tokens }, None)?;
        tensors.count::<T>(2 * layers * sequences * context * kv_heads * head_dim);

        // Each sequence's prompt fills its pages, and every step takes in its last position again.
        let pages = stream.download(&tensors.shuffled_ids([sequences, sequence_pages])?)?;
        let mut prefilled = Vec::new();
        for (row, pages) in pages.chunks(sequence_pages).enumerate() {
            let prompt: Vec<u32> =
                (0..context).map(|index| ((row + index * 7919) % vocabulary) as u32).collect();
            for (index, ids) in prompt.chunks(step_tokens).enumerate() {
                let step = batch.load(&[Chunk::new(ids, index * step_tokens, pages)])?;
                batch.replay(step)?;
            }
            let logits = stream.download(batch.logits().view().slice(0, ..1)?)?;
            prefilled.push(Prefilled { last: prompt[context - 1] as i32, logits });
        }
        let chunk = |(row, pages)| Chunk::picked(row, context - 1, pages).pick(Sampling::default(), 0);
        let step = batch.load(&Vec::from_iter(pages.chunks(sequence_pages).enumerate().map(chunk)))?;
        Ok(Box::new(move |stream, action| {
            let verdict = match action {
                Action::Launch => Ok(batch.launch(step)?),
                Action::LaunchNaive => Err(Failure::NoNaive),
                Action::Prepare | Action::Plan(_) => Ok(()),
                Action::Check => check(stream, &mut batch, step, &prefilled),
            };
            Ok(Box::new(|| verdict))
        }))
    }
}

/// The last token of a prompt, and the logits after it.
struct Prefilled {
    last: i32,
    logits: Vec<f32>,
}

/// No f64 reference could run the whole model. The prefill is a second opinion, from other kernels.
fn check<T: Float>(
    stream: &Stream,
    batch: &mut Batch<T>,
    step: decoder::Step,
    prefilled: &[Prefilled],
) -> Result<(), Failure> {
    let [_, vocabulary] = batch.logits().shape();
    let mut logits_after = |shift: i32| {
        batch.replace_picks(&Vec::from_iter(
            prefilled.iter().map(|it| (it.last + shift) % vocabulary as i32),
        ))?;
        batch.launch(step)?;
        stream.download(batch.logits())
    };
    // Other tokens go first, or a step that wrote nothing would pass with what the prefill left.
    let (others, all) = (logits_after(1)?, logits_after(0)?);
    for (row, token) in stream.download(batch.picks())?.into_iter().enumerate() {
        let [logits, other] = [&all, &others].map(|rows| &rows[row * vocabulary..][..vocabulary]);
        let [distance, from_other] = [logits, other].map(|it| relative_distance(it, &prefilled[row].logits));
        let is_argmax =
            logits.get(token as usize).is_some_and(|best| logits.iter().all(|logit| logit <= best));
        let fault = match (distance <= LARGEST_DISTANCE && distance < from_other, is_argmax) {
            (true, true) => continue,
            (true, false) => format!("token {token} is not the likeliest"),
            (false, _) => {
                format!(
                    "the logits are {distance:.3} from the prefill's, and those of another token {from_other:.3}"
                )
            }
        };
        return Err(Failure::Inconsistent(format!("in sequence {row}, {fault}")));
    }
    Ok(())
}

pub fn relative_distance(actual: &[f32], expected: &[f32]) -> f64 {
    let error: f64 = actual.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    (error / expected.iter().map(|&b| f64::from(b).powi(2)).sum::<f64>()).sqrt()
}

/// Matrices keep the size of their inputs, as the peers' do, and gains are one.
struct RandomWeights<'a, 'b>(&'a mut Tensors<'b>, Option<Format>);

impl<T: Float> Weights<T> for RandomWeights<'_, '_> {
    type Error = ferrokern::Error;

    fn vector(&mut self, _: &str, len: usize) -> Result<Tensor<T, 1>> {
        let mut vector = self.0.output([len])?;
        self.0.stream().write(&mut vector, &vec![T::from_f32(1.0); len]).map(|()| vector)
    }

    fn stacked(&mut self, parts: &[(&str, usize)], columns: usize) -> Result<Tensor<T, 2>> {
        let rows = rows(parts);
        let (stream, mut matrix) = (self.0.stream(), self.0.output([rows, columns])?);
        let drawn = self.0.scaled_normal::<T>([DRAWN_ROWS, columns], (columns as f32).sqrt().recip())?;
        for first in (0..rows).step_by(DRAWN_ROWS) {
            let len = DRAWN_ROWS.min(rows - first);
            let target = matrix.view_mut().slice(0, first..first + len)?;
            BiasActivation::new(drawn.view().slice(0, ..len)?).launch(stream, target)?;
        }
        Ok(matrix)
    }

    fn projection(&mut self, parts: &[(&str, usize)], columns: usize) -> Result<Projection<T>> {
        match self.1 {
            Some(format) => self.0.stored_weight(format, [rows(parts), columns]).map(Projection::weight_only),
            None => self.stacked(parts, columns).map(Projection::new),
        }
    }

    fn table(&mut self, name: &str, shape: [usize; 2]) -> Result<Table<T>> {
        match self.1 {
            Some(format) => self.0.stored_weight(format, shape).map(Table::Quantized),
            None => self.matrix(name, shape).map(Table::Float),
        }
    }
}

fn rows(parts: &[(&str, usize)]) -> usize {
    parts.iter().fold(0, |rows, part| rows.saturating_add(part.1))
}

#[cfg(test)]
mod tests {
    use ferrokern::{Arch, Device};

    use super::{Action, Tensors};

    #[test]
    fn a_step_passes_its_check_and_counts_its_weights_and_cache() {
        for (arch, option, sequences) in [(Arch::Sm80, "", 1), (Arch::Sm90, "", 1), (Arch::Sm90, "/3", 3)] {
            let case = format!("step/bf16/2x64x2x1x96x300x20{option}").parse().unwrap();
            let workload = super::find(&case).unwrap().unwrap();
            let layer = 128 * 64 + 64 * 64 + 3 * 96 * 64 + 2 * 64 + sequences * 2 * 20 * 32;
            let stream = Device::simulated(arch).stream().unwrap();
            let mut tensors = Tensors::new(&stream);
            let mut set = (workload.buffer_set)(&mut tensors).unwrap();
            set(&stream, Action::Check).unwrap()().unwrap();
            assert_eq!(tensors.bytes(), 2 * (2 * layer + 300 * 64 + 64));
        }
    }

    #[test]
    fn a_quantized_step_passes_its_check_and_counts_its_stored_bytes() {
        let workload = super::find(&"step/q4_k/1x256x4x1x256x100x5".parse().unwrap()).unwrap().unwrap();
        let stream = Device::simulated(Arch::Sm90).stream().unwrap();
        let mut tensors = Tensors::new(&stream);
        let mut set = (workload.buffer_set)(&mut tensors).unwrap();
        set(&stream, Action::Check).unwrap()().unwrap();
        let (rows, floats) = (384 + 4 * 256 + 100, 3 * 256 + 2 * 5 * 64);
        assert_eq!(tensors.bytes(), 144 * rows + 2 * floats);
    }
}
