//! A tiny BERT with random weights, laid out as sentence-transformers saves a model.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use ferrokern::{Arch, Device, Float, bf16, f16};
use ferrokern_models::{Embedder, ModelFiles, Result};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

pub const HIDDEN: usize = 64;
pub const HEADS: usize = 2;
pub const INTERMEDIATE: usize = 80;
pub const LAYERS: usize = 2;
pub const POSITIONS: usize = 24;
pub const MAX_SEQ_LENGTH: usize = 12;
/// Large enough that ignoring it shows.
pub const EPSILON: f64 = 0.01;

const VOCABULARY: [&str; 12] =
    ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "the", "river", "rose", "ferry", "leaves", "at", "dawn", "##s"];

/// The ids of `tokens`, which are separated by spaces.
pub fn ids(tokens: &str) -> Vec<u32> {
    let id = |token| VOCABULARY.iter().position(|&known| known == token).unwrap() as u32;
    tokens.split_whitespace().map(id).collect()
}

#[derive(Clone)]
pub struct Weight {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
    pub dtype: Dtype,
}

impl Weight {
    fn bytes(&self) -> Vec<u8> {
        let encode = |&value: &f32| match self.dtype {
            Dtype::F32 => value.to_le_bytes().to_vec(),
            Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::I64 => (value as i64).to_le_bytes().to_vec(),
            other => panic!("no test stores {other}"),
        };
        self.values.iter().flat_map(encode).collect()
    }
}

pub struct TinyModel {
    folder: TempDir,
    /// Exactly the values in the checkpoint.
    pub weights: BTreeMap<String, Weight>,
}

impl TinyModel {
    pub fn new() -> Self {
        Self::stored_as::<f32>(Dtype::F32)
    }

    pub fn stored_as<T: Float>(dtype: Dtype) -> Self {
        let model = Self::of(random_weights::<T>(dtype));
        fs::create_dir(model.path("1_Pooling")).unwrap();
        for (file, contents) in json_files() {
            model.write(file, contents.to_string());
        }
        model
    }

    /// A folder with only a checkpoint.
    pub fn of(weights: BTreeMap<String, Weight>) -> Self {
        let model = Self { folder: TempDir::new().unwrap(), weights };
        model.save_weights();
        model
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder().join(file)
    }

    pub fn write(&self, file: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(file), contents).unwrap();
    }

    pub fn remove(&self, file: &str) {
        fs::remove_file(self.path(file)).unwrap();
    }

    pub fn edit_json(&self, file: &str, edit: impl FnOnce(&mut Value)) {
        let mut contents = serde_json::from_slice(&fs::read(self.path(file)).unwrap()).unwrap();
        edit(&mut contents);
        self.write(file, contents.to_string());
    }

    pub fn set(&self, file: &str, setting: &str, value: impl Into<Value>) {
        self.edit_json(file, |contents| contents[setting] = value.into());
    }

    pub fn unset(&self, file: &str, setting: &str) {
        self.edit_json(file, |contents| drop(contents.as_object_mut().unwrap().remove(setting).unwrap()));
    }

    /// Stores a small tensor under each of `names`.
    pub fn add_weights(&mut self, names: &[&str]) {
        for &name in names {
            self.weights
                .insert(name.into(), Weight { shape: vec![2], values: vec![1.0; 2], dtype: Dtype::F32 });
        }
        self.save_weights();
    }

    pub fn rename_weights(&mut self, rename: impl Fn(&str) -> String) {
        let weights = std::mem::take(&mut self.weights).into_iter();
        self.weights = weights.map(|(name, weight)| (rename(&name), weight)).collect();
        self.save_weights();
    }

    pub fn edit_weight(&mut self, name: &str, edit: impl FnOnce(&mut Weight)) {
        edit(self.weights.get_mut(name).unwrap());
        self.save_weights();
    }

    pub fn save_weights(&self) {
        self.save_shard("model.safetensors", |_| true);
    }

    pub fn save_shard(&self, file: &str, holds: impl Fn(&str) -> bool) {
        let bytes: Vec<_> = self.weights.values().map(Weight::bytes).collect();
        let views = self.weights.iter().zip(&bytes).map(|((name, weight), bytes)| {
            (name, TensorView::new(weight.dtype, weight.shape.clone(), bytes).unwrap())
        });
        self.write(file, safetensors::serialize(views.filter(|(name, _)| holds(name)), None).unwrap());
    }

    pub fn load(&self) -> Result<Embedder<f16>> {
        self.load_as(Arch::Sm80)
    }

    pub fn load_as<T: Float>(&self, arch: Arch) -> Result<Embedder<T>> {
        Embedder::load(&ModelFiles::open(self.folder())?, &Device::simulated(arch).stream()?)
    }
}

fn random_weights<T: Float>(dtype: Dtype) -> BTreeMap<String, Weight> {
    let (mut weights, mut random) = (BTreeMap::new(), fastrand::Rng::with_seed(1));
    let mut add = |name: String, shape: &[usize], centre: f32, spread: f32| {
        let value = |_| T::from_f32(centre + spread * (2.0 * random.f32() - 1.0)).to_f32();
        let values = (0..shape.iter().product()).map(value).collect();
        weights.insert(name, Weight { shape: shape.to_vec(), values, dtype });
    };
    for (table, rows) in [("word", VOCABULARY.len()), ("position", POSITIONS), ("token_type", 2)] {
        add(format!("embeddings.{table}_embeddings.weight"), &[rows, HIDDEN], 0.0, 0.5);
    }
    let mut norms = vec!["embeddings.LayerNorm".to_owned()];
    for layer in (0..LAYERS).map(|index| format!("encoder.layer.{index}")) {
        for (part, outputs, inputs) in [
            ("attention.self.query", HIDDEN, HIDDEN),
            ("attention.self.key", HIDDEN, HIDDEN),
            ("attention.self.value", HIDDEN, HIDDEN),
            ("attention.output.dense", HIDDEN, HIDDEN),
            ("intermediate.dense", INTERMEDIATE, HIDDEN),
            ("output.dense", HIDDEN, INTERMEDIATE),
        ] {
            // Outputs as large as inputs, so that every layer moves the result.
            add(format!("{layer}.{part}.weight"), &[outputs, inputs], 0.0, (3.0 / inputs as f32).sqrt());
            add(format!("{layer}.{part}.bias"), &[outputs], 0.0, 0.3);
        }
        norms.extend(["attention.output", "output"].map(|part| format!("{layer}.{part}.LayerNorm")));
    }
    for norm in norms {
        add(format!("{norm}.weight"), &[HIDDEN], 1.0, 0.3);
        add(format!("{norm}.bias"), &[HIDDEN], 0.0, 0.3);
    }
    // Real checkpoints carry this buffer of integers, which the loader must pass over.
    let values = (0..POSITIONS).map(|position| position as f32).collect();
    let position_ids = Weight { shape: vec![1, POSITIONS], values, dtype: Dtype::I64 };
    weights.insert("embeddings.position_ids".to_owned(), position_ids);
    weights
}

fn json_files() -> [(&'static str, Value); 6] {
    let config = json!({
        "model_type": "bert", "vocab_size": VOCABULARY.len(), "type_vocab_size": 2,
        "max_position_embeddings": POSITIONS, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "hidden_act": "gelu",
        "layer_norm_eps": EPSILON,
    });
    let vocabulary: Map<_, _> =
        VOCABULARY.iter().zip(0..).map(|(&token, id)| (token.into(), json!(id))).collect();
    // Like MiniLM's, it pads and cuts at a length of its own, which is not the model's.
    let tokenizer = json!({
        "version": "1.0",
        "truncation": {"max_length": 6, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
        "padding": {
            "strategy": {"Fixed": 6}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]",
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": {
            "type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100, "vocab": vocabulary,
        },
    });
    let modules = json!([
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
        {"path": "2_Normalize", "type": "sentence_transformers.models.Normalize"},
    ]);
    [
        ("config.json", config),
        ("tokenizer.json", tokenizer),
        ("tokenizer_config.json", json!({"do_lower_case": false})),
        ("modules.json", modules),
        ("sentence_bert_config.json", json!({"max_seq_length": MAX_SEQ_LENGTH, "do_lower_case": false})),
        ("1_Pooling/config.json", json!({"pooling_mode_cls_token": false, "pooling_mode_mean_tokens": true})),
    ]
}
