//! Copies an embedding model into a folder with its weights in f16: half the size of f32, to carry to a
//! machine without a network.
//!
//! ```text
//! cargo run -p ferrokern-models --example to_f16 -- sentence-transformers/all-MiniLM-L6-v2 minilm-f16
//! ```

use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use ferrokern::f16;
use ferrokern_models::{Checkpoint, ModelFiles};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde::Deserialize;

const REQUIRED_FILES: [&str; 2] = ["config.json", "tokenizer.json"];
const OPTIONAL_FILES: [&str; 12] = [
    "added_tokens.json",
    "config_sentence_transformers.json",
    "modules.json",
    "sentence_albert_config.json",
    "sentence_bert_config.json",
    "sentence_camembert_config.json",
    "sentence_distilbert_config.json",
    "sentence_roberta_config.json",
    "sentence_xlm-roberta_config.json",
    "sentence_xlnet_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
];

/// Writes a model folder with f16 weights. Tensors of integers are left out
#[derive(Parser)]
struct Options {
    /// A Hugging Face name or a folder
    model: PathBuf,
    /// The folder to write, which is made if need be
    out_dir: PathBuf,
}

fn main() -> Result<()> {
    let Options { model, out_dir } = Options::parse();
    let files = ModelFiles::open(&model)?;
    let weights = f16_weights(&Checkpoint::open(&files)?)?;

    let module_files = module_files(&files)?;
    let mut contents = vec![(Checkpoint::FILE, weights)];
    let read = |path: PathBuf| fs::read(&path).with_context(|| format!("cannot read {}", path.display()));
    for name in REQUIRED_FILES {
        contents.push((name, read(files.require(name)?)?));
    }
    for name in OPTIONAL_FILES.into_iter().chain(module_files.iter().map(String::as_str)) {
        if let Some(path) = files.find(name)? {
            contents.push((name, read(path)?));
        }
    }

    let in_place =
        out_dir.canonicalize().is_ok_and(|out| model.canonicalize().is_ok_and(|model| model == out));
    ensure!(!in_place, "{} is the model's own folder: choose another", out_dir.display());
    for (name, bytes) in &contents {
        let path = out_dir.join(name);
        let written = fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(&path, bytes));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    let bytes: usize = contents.iter().map(|(_, bytes)| bytes.len()).sum();
    println!("wrote {} files, {:.1} MB, to {}", contents.len(), bytes as f64 / 1e6, out_dir.display());
    Ok(())
}

/// The settings of each module that has a folder of its own.
fn module_files(files: &ModelFiles) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Module {
        path: String,
    }
    let Some(file) = files.optional_json("modules.json")? else { return Ok(Vec::new()) };
    let mut names = Vec::new();
    for Module { path } in file.parse::<Vec<Module>>()?.into_iter().filter(|module| !module.path.is_empty()) {
        let is_inside = Path::new(&path).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_inside, "{}: {path:?} is not a folder inside the model's", file.path().display());
        names.push(format!("{path}/config.json"));
    }
    Ok(names)
}

fn f16_weights(checkpoint: &Checkpoint) -> Result<Vec<u8>> {
    let mut tensors = Vec::new();
    for (name, shape) in checkpoint.float_tensors() {
        let bytes: Vec<u8> = checkpoint.read(&name, shape)?.into_iter().flat_map(f16::to_le_bytes).collect();
        tensors.push((name, shape, bytes));
    }
    let views = tensors
        .iter()
        .map(|(name, shape, bytes)| Ok((name, TensorView::new(Dtype::F16, shape.to_vec(), bytes)?)));
    Ok(safetensors::serialize(views.collect::<Result<Vec<_>>>()?, None)?)
}
