//! Measures how far each quantized format moves the products of SmolLM2's layers.
//!
//! ```text
//! cargo run --release -p ferrokern-models --example quantization_errors -- --device sim
//! ```
//!
//! The model runs on a text in bf16, so each matrix meets its real inputs, and no error carries over to the next.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::Parser;
use ferrokern::{
    Activation, Attention, Embedding, Linear, Op, Quantize, Quantized, QuantizedLinear, QuantizedWeight,
    RmsNorm, Rope, RopeFrequencies, Stream, Tensor, WeightOnlyLinear, bf16, e4m3,
};
use ferrokern_models::decoder::{Loader, Weights};
use ferrokern_models::{Checkpoint, DeviceKind, ModelFiles};
use serde::Deserialize;

const TEXT: &str = "The ferry leaves at dawn, when the river is still low enough to pass under the old bridge. \
    It carries 120 passengers, 14 cars and the morning's mail. \"Will we be late?\" asked a child. The pilot \
    checked the tide table, shook her head, and eased the boat away from the quay.";
const FORMATS: [&str; 5] = ["int8", "fp8", "int4/32", "int4/64", "int4/128"];

type Matrix = Tensor<bf16, 2>;

/// Measures the output error of each quantized format on a Llama's weight matrices
#[derive(Parser)]
struct Options {
    /// A Llama with plain rotary embeddings: a Hugging Face name, or a folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: PathBuf,

    /// Where to run
    #[arg(long, value_enum, default_value_t)]
    device: DeviceKind,
}

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    rms_norm_eps: f32,
    rope_theta: f64,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let (files, stream) = (ModelFiles::open(&options.model)?, options.device.open()?.stream()?);
    let tokenizer: tokenizers::Tokenizer = files.json("tokenizer.json")?.parse()?;
    let encoding = tokenizer.encode_fast(TEXT, true).map_err(|error| anyhow!(error))?;
    let ids: Vec<i32> = encoding.get_ids().iter().map(|&id| id as i32).collect();

    let mut errors = Errors { stream: &stream, by_matrix: BTreeMap::new() };
    run_model(&files, &stream, &ids, |name, input, weight| errors.measure(name, input, weight))?;
    println!("{} tokens on {}", ids.len(), stream.device().properties());
    errors.print();
    Ok(())
}

/// Shows `observe` the name, the input and the weight of each product.
fn run_model(
    files: &ModelFiles,
    stream: &Stream,
    ids: &[i32],
    mut observe: impl FnMut(&'static str, &Matrix, &Matrix) -> Result<()>,
) -> Result<()> {
    let (config, checkpoint): (Config, _) = (files.json("config.json")?.parse()?, Checkpoint::open(files)?);
    let (weights, tokens) = (&mut Loader::new(&checkpoint, stream, None), ids.len());
    let (width, wide) = (config.hidden_size, config.intermediate_size);
    let (heads, kv_heads) = (config.num_attention_heads, config.num_key_value_heads);
    let (head_dim, all_heads) = (width / heads, heads + 2 * kv_heads);
    let frequencies = RopeFrequencies::new(head_dim, config.rope_theta).upload(stream)?;
    let positions = stream.upload(&(0..tokens as i32).collect::<Vec<_>>(), [tokens])?;
    let rows = |width| stream.zeros::<bf16, 2>([tokens, width]);
    let (mut hidden, mut normed, mut mixed) = (rows(width)?, rows(width)?, rows(width)?);
    let (mut qkv, mut expanded) = (rows(all_heads * head_dim)?, rows(wide)?);

    let table = weights.matrix("model.embed_tokens.weight", [config.vocab_size, width])?;
    Embedding::new(&table, &stream.upload(ids, [tokens])?).launch(stream, &mut hidden)?;
    for layer in 0..config.num_hidden_layers {
        let name = |part: &str| format!("model.layers.{layer}.{part}.weight");
        let [q, k, v, o] = ["q", "k", "v", "o"].map(|part| name(&format!("self_attn.{part}_proj")));
        let [gate, up, down] = ["gate", "up", "down"].map(|part| name(&format!("mlp.{part}_proj")));

        let gain = weights.vector(&name("input_layernorm"), width)?;
        RmsNorm::new(&hidden, &gain).epsilon(config.rms_norm_eps).launch(stream, &mut normed)?;
        let weight =
            weights.stacked(&[(&q, width), (&k, kv_heads * head_dim), (&v, kv_heads * head_dim)], width)?;
        observe("Q, K and V", &normed, &weight)?;
        Linear::new(&normed, &weight).launch(stream, &mut qkv)?;
        let turning = qkv.view_mut().reshape([tokens, all_heads, head_dim])?.slice(1, ..heads + kv_heads)?;
        Rope::in_place(&frequencies, &positions).launch(stream, turning)?;
        let all = qkv.view().reshape([1, tokens, all_heads, head_dim])?;
        let [q, k, v] =
            [0..heads, heads..heads + kv_heads, heads + kv_heads..all_heads].map(|part| all.slice(2, part));
        Attention::new(q?, k?, v?)
            .causal()
            .launch(stream, mixed.view_mut().reshape([1, tokens, heads, head_dim])?)?;
        let weight = weights.matrix(&o, [width, width])?;
        observe("attention output", &mixed, &weight)?;
        Linear::new(&mixed, &weight).beta(1.0).launch(stream, &mut hidden)?;

        let gain = weights.vector(&name("post_attention_layernorm"), width)?;
        RmsNorm::new(&hidden, &gain).epsilon(config.rms_norm_eps).launch(stream, &mut normed)?;
        let weight = weights.stacked(&[(&gate, wide), (&up, wide)], width)?;
        observe("gate and up", &normed, &weight)?;
        Linear::new(&normed, &weight).activation(Activation::Silu).gated().launch(stream, &mut expanded)?;
        let weight = weights.matrix(&down, [width, wide])?;
        observe("down", &expanded, &weight)?;
        Linear::new(&expanded, &weight).beta(1.0).launch(stream, &mut hidden)?;
    }
    Ok(())
}

struct Errors<'a> {
    stream: &'a Stream,
    /// By name and shape: for each format, each layer's error.
    by_matrix: BTreeMap<(&'static str, [usize; 2]), [Vec<f64>; FORMATS.len()]>,
}

impl Errors<'_> {
    fn measure(&mut self, name: &'static str, input: &Matrix, weight: &Matrix) -> Result<()> {
        let (stream, shape @ [outputs, k]) = (self.stream, weight.shape());
        let mut exact = stream.zeros([input.shape()[0], outputs])?;
        Linear::new(input, weight).f32_output().launch(stream, &mut exact)?;
        let (mut output, exact) = (stream.zeros(exact.shape())?, stream.download(&exact)?);
        let values = stream.download(weight)?;

        let [int8, fp8, int4 @ ..] = self.by_matrix.entry((name, shape)).or_default();
        in_bytes::<i8>(stream, input, weight, &mut output)?;
        int8.push(mean_error(&stream.download(&output)?, &exact, outputs));
        in_bytes::<e4m3>(stream, input, weight, &mut output)?;
        fp8.push(mean_error(&stream.download(&output)?, &exact, outputs));
        for (errors, group) in int4.iter_mut().zip([32, 64, 128]).filter(|(_, group)| k % group == 0) {
            let packed = QuantizedWeight::quantize(stream, &values, shape, group)?;
            WeightOnlyLinear::new(input, &packed).launch(stream, &mut output)?;
            errors.push(mean_error(&stream.download(&output)?, &exact, outputs));
        }
        Ok(())
    }

    fn print(&self) {
        println!("The error in percent: the mean of the layers, and in brackets the worst.\n");
        println!("| Matrix | N × K | {} |\n|{}", FORMATS.join(" | "), "---|".repeat(2 + FORMATS.len()));
        for ((name, [n, k]), formats) in &self.by_matrix {
            let cell = |errors: &Vec<f64>| match errors.iter().copied().reduce(f64::max) {
                Some(worst) => {
                    let mean = errors.iter().sum::<f64>() / errors.len() as f64;
                    format!("{:.1} ({:.1})", 100.0 * mean, 100.0 * worst)
                }
                None => "-".to_owned(),
            };
            println!("| {name} | {n} × {k} | {} |", formats.each_ref().map(cell).join(" | "));
        }
    }
}

fn in_bytes<Q: Quantized>(
    stream: &Stream,
    input: &Matrix,
    weight: &Matrix,
    output: &mut Matrix,
) -> Result<()> {
    let quantize = |floats: &Matrix| {
        let (mut quantized, mut scales) =
            (stream.zeros::<Q, 2>(floats.shape())?, stream.zeros([floats.shape()[0]])?);
        Quantize::dynamic(floats, &mut scales).launch(stream, &mut quantized).map(|()| (quantized, scales))
    };
    let (input, weight) = (quantize(input)?, quantize(weight)?);
    Ok(QuantizedLinear::new(&input.0, &input.1, &weight.0, &weight.1).launch(stream, output)?)
}

/// Each token's error as a share of its output's length, averaged: the few tokens with huge activations would
/// swamp a norm of the whole matrix.
fn mean_error(actual: &[bf16], exact: &[f32], width: usize) -> f64 {
    let errors = actual.chunks(width).zip(exact.chunks(width)).map(|(actual, exact)| {
        let error: f64 = actual.iter().zip(exact).map(|(a, b)| f64::from(a.to_f32() - b).powi(2)).sum();
        (error / exact.iter().map(|&b| f64::from(b).powi(2)).sum::<f64>()).sqrt()
    });
    errors.sum::<f64>() / (exact.len() / width) as f64
}
