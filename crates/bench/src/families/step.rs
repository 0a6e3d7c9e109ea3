//! One greedy token of a Llama with random weights, through the code that `ferrokern-models generate` runs.
//!
//! The shape is layers x hidden x heads x kv_heads x ffn x vocabulary x tokens in the cache.

use std::sync::Arc;

use ferrokern::{BiasActivation, Float, Op, Result, RopeFrequencies, Stream, Tensor};
use ferrokern_models::architectures::{Llama, LlamaSettings};
use ferrokern_models::decoder::{Dimensions, Sampling, Sequence, Weights};

use super::Found;
use crate::case::Case;
use crate::inputs::Tensors;
use crate::workload::{Action, BufferSet, Failure, FloatOp, Workload};

/// Only this many rows of a matrix are drawn, and the device repeats them: the host would take a minute over
/// billions of weights. A prime falls into step with no tile or head.
const DRAWN_ROWS: usize = 251;
/// Unrelated logits are √2 of their length apart, while each rounding to bf16 moves them by some 2⁻⁹.
const LARGEST_DISTANCE: f64 = 0.1;

pub fn find(case: &Case) -> Found {
    if case.op != "step" || case.option.is_some() {
        return Ok(None);
    }
    let [layers, hidden, heads, kv_heads, expanded, vocabulary, context] = case.sizes()?;
    let head_dim = hidden / heads;
    let dimensions = Dimensions { layers, hidden, heads, kv_heads, head_dim, expanded, vocabulary, context };
    Ok(Workload::of_floats(case.dtype, Step(dimensions)))
}

struct Step(Dimensions);

impl FloatOp for Step {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let (dimensions @ Dimensions { layers, kv_heads, head_dim, vocabulary, context, .. }, stream) =
            (self.0, tensors.stream());
        let frequencies = RopeFrequencies::new(head_dim, 500_000.0).upload(stream)?;
        let settings = LlamaSettings::new(dimensions, frequencies, 1e-5).tied();
        let model = Arc::new(Llama::<T>::new(settings, &mut RandomWeights(tensors))?);
        let mut sequence = Sequence::new(model, stream, context, Sampling::default())?;
        tensors.count::<T>(2 * layers * context * kv_heads * head_dim);

        // The prompt fills the cache, and every step takes in its last position again.
        let prompt: Vec<u32> = (0..sequence.room()).map(|index| (index * 7919 % vocabulary) as u32).collect();
        sequence.prefill(&prompt).map_err(device_error)?;
        let prefilled = stream.download(sequence.logits())?;
        let last = prompt[prompt.len() - 1];
        sequence.truncate(prompt.len() - 1);
        sequence.force(last).and_then(|()| sequence.advance()).map_err(device_error)?;
        Ok(Box::new(move |stream, action| {
            let verdict = match action {
                Action::Launch => Ok(sequence.launch_step()?),
                Action::LaunchNaive => Err(Failure::NoNaive),
                Action::Plan(_) => Ok(()),
                Action::Check => check(stream, &mut sequence, last, &prefilled),
            };
            Ok(Box::new(|| verdict))
        }))
    }
}

fn device_error(error: ferrokern_models::Error) -> ferrokern::Error {
    match error {
        ferrokern_models::Error::Device(error) => error,
        other => unreachable!("the prompt is made to fit the model: {other}"),
    }
}

/// No f64 reference could run the whole model. The prefill is a second opinion, from other kernels.
fn check<T: Float>(
    stream: &Stream,
    sequence: &mut Sequence<T>,
    last: u32,
    prefilled: &[f32],
) -> Result<(), Failure> {
    let mut logits_after = |id: u32| {
        sequence.force(id).map_err(device_error)?;
        sequence.launch_step()?;
        stream.download(sequence.logits())
    };
    // Another token goes first, or a step that wrote nothing would pass with what the prefill left.
    let (other, logits) = (logits_after((last + 1) % prefilled.len() as u32)?, logits_after(last)?);
    let token = stream.download(sequence.token())?[0];

    let [distance, from_other] = [&logits, &other].map(|logits| relative_distance(logits, prefilled));
    let is_argmax = logits.get(token as usize).is_some_and(|best| logits.iter().all(|logit| logit <= best));
    match (distance <= LARGEST_DISTANCE && distance < from_other, is_argmax) {
        (true, true) => Ok(()),
        (true, false) => Err(Failure::Inconsistent(format!("token {token} is not the likeliest"))),
        (false, _) => Err(Failure::Inconsistent(format!(
            "the logits are {distance:.3} from the prefill's, and those of another token {from_other:.3}"
        ))),
    }
}

fn relative_distance(actual: &[f32], expected: &[f32]) -> f64 {
    let error: f64 = actual.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    (error / expected.iter().map(|&b| f64::from(b).powi(2)).sum::<f64>()).sqrt()
}

/// Matrices keep the size of their inputs, as the peers' do, and gains are one.
struct RandomWeights<'a, 'b>(&'a mut Tensors<'b>);

impl<T: Float> Weights<T> for RandomWeights<'_, '_> {
    type Error = ferrokern::Error;

    fn vector(&mut self, _: &str, len: usize) -> Result<Tensor<T, 1>> {
        let mut vector = self.0.output([len])?;
        self.0.stream().write(&mut vector, &vec![T::from_f32(1.0); len]).map(|()| vector)
    }

    fn stacked(&mut self, parts: &[(&str, usize)], columns: usize) -> Result<Tensor<T, 2>> {
        let rows = parts.iter().fold(0usize, |rows, part| rows.saturating_add(part.1));
        let (stream, mut matrix) = (self.0.stream(), self.0.output([rows, columns])?);
        let drawn = self.0.scaled_normal::<T>([DRAWN_ROWS, columns], (columns as f32).sqrt().recip())?;
        for first in (0..rows).step_by(DRAWN_ROWS) {
            let len = DRAWN_ROWS.min(rows - first);
            let target = matrix.view_mut().slice(0, first..first + len)?;
            BiasActivation::new(drawn.view().slice(0, ..len)?).launch(stream, target)?;
        }
        Ok(matrix)
    }
}

#[cfg(test)]
mod tests {
    use ferrokern::{Arch, Device};

    use super::{Action, Tensors};

    #[test]
    fn a_step_passes_its_check_and_counts_its_weights_and_cache() {
        let workload = super::find(&"step/bf16/2x64x2x1x96x300x20".parse().unwrap()).unwrap().unwrap();
        let layer = 128 * 64 + 64 * 64 + 3 * 96 * 64 + 2 * 64 + 2 * 20 * 32;
        for arch in [Arch::Sm80, Arch::Sm90] {
            let stream = Device::simulated(arch).stream().unwrap();
            let mut tensors = Tensors::new(&stream);
            let mut set = (workload.buffer_set)(&mut tensors).unwrap();
            set(&stream, Action::Check).unwrap()().unwrap();
            assert_eq!(tensors.bytes(), 2 * (2 * layer + 300 * 64 + 64));
        }
    }
}
