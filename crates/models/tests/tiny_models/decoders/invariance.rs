//! Batch invariance, by the check that the example `check_invariance` runs on a GPU.

#[path = "../../../examples/check_invariance/batches.rs"]
mod batches;

use batches::{Sizes, Tally};
use ferrokern::{Arch, Device, Float, bf16, f16};
use ferrokern_models::ModelFiles;
use ferrokern_models::architectures::load_decoder;
use ferrokern_models::decoder::{CacheScales, Quantization};

use super::command::command;
use super::forward::{error_from, logits_of, tolerance};
use super::{CONTEXT, gpt2_of, llama_with, text};
use crate::tiny::TinyModel;

const WIDTH: usize = 512;

pub struct Case {
    pub arch: Arch,
    pub is_invariant: bool,
    pub quantization: Option<Quantization>,
    pub has_fp8_cache: bool,
    pub sizes: Sizes,
}

impl Case {
    pub fn new(arch: Arch, longest: usize, batches: usize) -> Self {
        let sizes = Sizes { texts: 4, longest, batches, chunks: [13, 48, 256] };
        Self { arch, is_invariant: true, quantization: None, has_fp8_cache: false, sizes }
    }

    pub fn different<T: Float>(&self, model: &TinyModel) -> usize {
        let stream = Device::simulated(self.arch).stream().unwrap();
        stream.device().set_batch_invariant(self.is_invariant);
        let model = load_decoder::<T>(&ModelFiles::open(model.folder()).unwrap(), &stream, self.quantization)
            .unwrap();
        let scales =
            self.has_fp8_cache.then(|| CacheScales::calibrate(model.clone(), &stream, &text(8)).unwrap());
        let Tally { rows, different } =
            batches::compare(model, &stream, scales.as_ref(), &self.sizes).unwrap();
        assert!(rows >= 3 * (3 + 2 * self.sizes.batches));
        different
    }
}

/// It is wide enough for the product of one row and for Hopper's attention, which have kernels of their own.
fn wide_llama() -> TinyModel {
    let model = llama_with(WIDTH, [2, 1], 64, 64);
    model.set("config.json", "head_dim", 64);
    model.set("config.json", "max_position_embeddings", 512);
    model
}

#[test]
fn logits_are_the_same_bits_alone_in_20_batches_and_under_three_chunk_sizes() {
    for arch in [Arch::Sm80, Arch::Sm90] {
        assert_eq!(Case::new(arch, 140, 20).different::<bf16>(&wide_llama()), 0, "{arch:?}");
    }
}

#[test]
fn without_the_switch_they_differ() {
    assert_ne!(
        Case { is_invariant: false, ..Case::new(Arch::Sm90, 20, 2) }.different::<bf16>(&wide_llama()),
        0
    );
}

/// Only by default do the products of one token take the norms and the additions.
#[test]
fn with_and_without_the_switch_they_are_close() {
    let model = wide_llama();
    model.set("config.json", "rms_norm_eps", 0.01);
    let [fused, invariant] = [false, true].map(|is_invariant| {
        let stream = Device::simulated(Arch::Sm90).stream().unwrap();
        stream.device().set_batch_invariant(is_invariant);
        let decoder = load_decoder::<f16>(&ModelFiles::open(model.folder()).unwrap(), &stream, None).unwrap();
        logits_of(decoder, &stream, true)
    });
    let expected: Vec<Vec<f64>> =
        invariant.iter().map(|row| row.iter().map(|&x| x.into()).collect()).collect();
    let error = error_from(&fused, &expected);
    assert!(error < tolerance::<f16>(), "off by {error}");
}

#[test]
fn quantized_weights_and_an_fp8_cache_keep_it() {
    use Quantization::{Fp8, Int4, Int8};
    for (arch, format) in [(Arch::Sm90, Fp8), (Arch::Sm80, Int8), (Arch::Sm90, Int4)] {
        let case = Case { quantization: Some(format), has_fp8_cache: true, ..Case::new(arch, 20, 2) };
        assert_eq!(case.different::<f16>(&wide_llama()), 0, "{format}");
    }
}

#[test]
fn gpt2_and_f32_keep_it() {
    assert_eq!(Case::new(Arch::Sm90, CONTEXT, 2).different::<f16>(&gpt2_of(96)), 0);
    assert_eq!(Case::new(Arch::Sm80, CONTEXT, 2).different::<f32>(&gpt2_of(96)), 0);
}

/// The hidden state is flat and the head's rows are shuffles of one, so only the order of a sum picks the token.
#[test]
fn the_flag_gives_a_request_the_same_tokens_alone_and_in_a_batch() {
    let (mut model, mut random) = (wide_llama(), fastrand::Rng::with_seed(3));
    for (name, weight) in &mut model.weights {
        weight.values.fill(if name.contains("_proj") { 0.0 } else { 1.0 });
    }
    let mut row = Vec::from_iter((0..WIDTH).map(|_| (random.f32() - 0.5) * 0.5f32.powi(random.i32(0..20))));
    model.edit_weight("lm_head.weight", |head| {
        for target in head.values.chunks_mut(WIDTH) {
            random.shuffle(&mut row);
            target.copy_from_slice(&row);
        }
    });
    let output = |flags: &[&str]| {
        let outcome = command(&model, &[flags, &["w1", "w2", "w3"]].concat());
        assert_eq!(outcome.code, Some(0), "{}", outcome.stderr);
        outcome.stdout
    };
    assert_ne!(output(&["--max-sequences", "1"]), output(&[]));
    assert_eq!(output(&["--batch-invariant", "--max-sequences", "1"]), output(&["--batch-invariant"]));
}
