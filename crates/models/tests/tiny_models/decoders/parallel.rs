//! Tensor parallelism, with a thread and a simulated device for each rank.

use std::path::Path;
use std::thread;

use ferrokern::{Arch, Communicator, Device, Float, Rendezvous, Stream, f16};
use ferrokern_models::architectures::load_parallel_decoder;
use ferrokern_models::decoder::{Chunk, Limits, Quantization, Request};
use ferrokern_models::{Error, Generator, ModelFiles, Result};
use safetensors::Dtype;

use super::command::command;
use super::fixtures::{Case, path, quantized_logits_of};
use super::forward::{error_from, largest_error, logits_of, tolerance};
use super::{KV_HEADS, gpt2, llama, llama_of, llama_with, reference, text};
use crate::command::assert_refuses;
use crate::errors::assert_fails;
use crate::tiny::{LAYERS, Weight};

fn on_devices<R: Send>(archs: &[Arch], work: impl Fn(&Stream, &Communicator) -> R + Sync) -> Vec<R> {
    let devices = Vec::from_iter(archs.iter().copied().map(Device::simulated));
    let rank = |it: Communicator| work(&it.device().stream().unwrap(), &it);
    thread::scope(|scope| {
        let ranks = Rendezvous::new().local(&devices).unwrap().into_iter();
        let threads = Vec::from_iter(ranks.map(|it| scope.spawn(|| rank(it))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn on_ranks<R: Send>(ranks: usize, work: impl Fn(&Stream, &Communicator) -> R + Sync) -> Vec<R> {
    on_devices(&vec![Arch::Sm80; ranks], work)
}

/// Those of `forward::logits`. All ranks must have the same bits, or all must fail.
pub fn parallel_logits<T: Float>(
    model: &Path,
    quantization: Option<Quantization>,
    ranks: usize,
) -> Result<Vec<Vec<f32>>> {
    let files = ModelFiles::open(model)?;
    let mut all = on_ranks(ranks, |stream, communicator| {
        load_parallel_decoder::<T>(&files, stream, quantization, communicator)
            .map(|it| logits_of(it, stream, true))
    });
    assert!(all.iter().all(|logits| logits.as_ref().ok() == all[0].as_ref().ok()));
    all.remove(0)
}

/// With four ranks, each KV head is on two of them.
#[test]
fn two_and_four_ranks_give_the_tokens_of_one() {
    let model = llama();
    let printed = |ranks| {
        let sampled = ["--dtype", "f32", "--temperature", "0.8", "--step-tokens", "4"];
        let outcome = command(
            &model,
            &[&sampled[..], &["--json", "--tensor-parallel", ranks, "w5 w12 w19 w3 w8", "w7"]].concat(),
        );
        assert_eq!((outcome.code, outcome.stdout.lines().count()), (Some(0), 2), "{}", outcome.stderr);
        (outcome.stdout, outcome.stderr.lines().count())
    };
    let alone = printed("1");
    assert_eq!([printed("2"), printed("4")], [alone.clone(), alone]);
}

/// They have biases on all four projections, QK-norm, windows, and norms after the sum.
#[test]
fn the_variants_give_the_logits_of_transformers() {
    for (name, ranks) in [("qwen3-biased", 4), ("qwen2", 2), ("gemma3-multimodal", 2)] {
        let case = Case::of(name);
        let error = error_from(
            &parallel_logits::<f32>(case.checkpoint().folder(), None, ranks).unwrap(),
            &case.logits,
        );
        assert!(error < tolerance::<f32>(), "{name} is off by {error}");
    }
    let error = error_from(
        &parallel_logits::<f32>(&path("converted/llama.gguf"), None, 2).unwrap(),
        &Case::of("llama").logits,
    );
    assert!(error < tolerance::<f32>(), "GGUF is off by {error}");
}

/// Each rank has a whole group of the output projection's columns, and half of the down projection's only group.
#[test]
fn stored_formats_are_cut_between_their_groups_or_inside_one() {
    for format in ["gptq-v2", "awq", "packed", "int8", "float8", "block-fp8"] {
        let logits = parallel_logits::<f16>(&path(&format!("quantized/{format}")), None, 2).unwrap();
        let error = error_from(&logits, &quantized_logits_of(format));
        assert!(error < tolerance::<f16>(), "{format} is off by {error}");
    }
    for format in ["gptq", "packed-act-order"] {
        let refused = parallel_logits::<f16>(&path(&format!("quantized/{format}")), None, 2);
        assert_fails!(refused, TensorParallel, "2 ranks", "o_proj", "act-order");
    }
}

#[test]
fn each_rank_quantizes_its_own_part() {
    let model = llama_of(96);
    let logits = parallel_logits::<f16>(model.folder(), Some(Quantization::Int8), 2).unwrap();
    let error = largest_error(&logits, &model, reference::llama);
    assert!((0.01..0.05).contains(&error), "off by {error}");
}

/// The second KV head's values would saturate under the first one's scale.
#[test]
fn an_fp8_cache_takes_the_scales_of_its_own_heads() {
    let mut model = llama();
    model.edit_weight("model.layers.0.self_attn.v_proj.weight", |it| it.values[..16 * 64].fill(0.0));
    for (layer, name) in (0..LAYERS).flat_map(|layer| [(layer, "k_scale"), (layer, "v_scale")]) {
        let first = if (layer, name) == (0, "v_scale") { 1e-6 } else { 0.02 };
        let scales = Weight { shape: vec![KV_HEADS], values: vec![first, 0.02], dtype: Dtype::F32 };
        model.weights.insert(format!("model.layers.{layer}.self_attn.{name}"), scales);
    }
    model.save_weights();
    let (files, ids) = (ModelFiles::open(model.folder()).unwrap(), text(5));
    let logits = on_ranks(2, |stream, communicator| {
        let generator = Generator::<f16>::load_parallel(&files, stream, None, communicator).unwrap();
        let mut batch = generator.fp8_cache().unwrap().batch(Limits::one_sequence(ids.len())).unwrap();
        batch.load(&[Chunk::new(&ids, 0, &[0])]).and_then(|step| batch.replay(step)).unwrap();
        stream.download(batch.logits()).unwrap()
    });
    let error = error_from(&logits[..1], &reference::llama(&model, &ids)[4..]);
    assert!((0.008..0.12).contains(&error), "off by {error}");
}

#[test]
fn what_cannot_be_split_is_refused() {
    let refusal = |model: crate::tiny::TinyModel, ranks| parallel_logits::<f32>(model.folder(), None, ranks);
    assert_fails!(refusal(llama(), 3), TensorParallel, "3 ranks", "4 attention heads");
    assert_fails!(refusal(llama_of(81), 2), TensorParallel, "81 feed-forward columns");
    assert_fails!(refusal(llama_with(48, [6, 3], 8, 80), 2), TensorParallel, "3 KV heads");
    assert_refuses(&command(&gpt2(), &["--tensor-parallel", "2", "w5"]), "only the Llama family");
    let invariant = command(&llama(), &["--tensor-parallel", "4", "--batch-invariant", "w5"]);
    assert_refuses(&invariant, "`--batch-invariant` needs");
}

/// Only the second rank reads the last rows.
#[test]
fn the_command_reports_the_error_of_a_single_rank() {
    let mut model = llama();
    model.edit_weight("model.layers.1.mlp.up_proj.weight", |it| *it.values.last_mut().unwrap() = f32::NAN);
    assert_refuses(&command(&model, &["--tensor-parallel", "2", "w5"]), "up_proj.weight` holds NaN");
}

#[test]
fn ranks_that_differ_are_refused_before_a_step() {
    let models = [llama(), llama_of(96)];
    let files = models.each_ref().map(|model| ModelFiles::open(model.folder()).unwrap());
    let load =
        |files, stream: &Stream, it: &Communicator| Generator::<f32>::load_parallel(files, stream, None, it);
    on_devices(&[Arch::Sm80, Arch::Sm90], |stream, communicator| {
        assert_fails!(load(&files[0], stream, communicator), Device, "`device`", "Sm90", "on rank 1");
    });
    on_ranks(2, |stream, communicator| {
        let rank = communicator.rank();
        assert_fails!(load(&files[rank], stream, communicator), Device, "`model`", "expanded: 96");
        let generator = load(&files[0], stream, communicator).unwrap();
        let requests = vec![Request::new([rank as u32], 1)];
        assert_fails!(generator.generate_batch(requests, Limits::default()), Device, "`requests`");

        // Caches that differ are what free memory gives, so the smaller one counts.
        let limits = Limits { sequences: 1, step_tokens: 8, context: 16, cache_tokens: 64 - 32 * rank };
        assert_eq!(generator.batch(limits).unwrap().limits().cache_tokens, 32);
        assert_fails!(generator.batch(Limits { step_tokens: 8 + rank, ..limits }), Device, "`limits`");
    });
}
