//! The checkpoints and logits that transformers made, by `tests/fixtures/make_checkpoints.py`.

use std::fs;
use std::path::{Path, PathBuf};

use ferrokern::bf16;
use safetensors::SafeTensors;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::with_tokenizer;
use crate::reference::Rows;
use crate::tiny::{TinyModel, Weight};

pub fn path(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(file)
}

/// A copy of the checkpoint `name`.
pub fn saved(name: &str) -> TinyModel {
    let read = |file| fs::read(path(&format!("checkpoints/{name}/{file}"))).unwrap();
    let bytes = read("model.safetensors");
    let weights = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(|(name, tensor)| {
        let values = tensor.data().as_chunks().0.iter().map(|&it| bf16::from_le_bytes(it).to_f32()).collect();
        (name, Weight { shape: tensor.shape().to_vec(), values, dtype: tensor.dtype() })
    });
    let model = with_tokenizer(TinyModel::of(weights.collect()));
    model.write("config.json", read("config.json"));
    model
}

/// The logits of a `model` that `make_quantized.py` wrote.
pub fn quantized_logits_of(model: &str) -> Rows {
    let lines = fs::read_to_string(path("quantized/logits.jsonl")).unwrap();
    let mut cases = lines.lines().map(|line| serde_json::from_str::<Case>(line).unwrap());
    cases.find(|case| case.model == model).unwrap().logits
}

/// A checkpoint, some changes to its config.json, and the logits at the places of `forward::logits`.
#[derive(Deserialize)]
pub struct Case {
    pub model: String,
    #[serde(default)]
    set: Map<String, Value>,
    #[serde(default)]
    unset: Vec<String>,
    pub logits: Rows,
}

impl Case {
    pub fn all() -> Vec<Self> {
        let lines = fs::read_to_string(path("logits.jsonl")).unwrap();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// That of the checkpoint `name` as it was saved.
    pub fn of(name: &str) -> Self {
        Self::all()
            .into_iter()
            .find(|case| case.model == name && case.set.is_empty() && case.unset.is_empty())
            .unwrap()
    }

    /// The first of the checkpoint `name` that changes `setting`.
    pub fn setting(name: &str, setting: &str) -> Self {
        Self::all().into_iter().find(|case| case.model == name && case.set.contains_key(setting)).unwrap()
    }

    pub fn checkpoint(&self) -> TinyModel {
        let model = saved(&self.model);
        self.set.iter().for_each(|(setting, value)| model.set("config.json", setting, value.clone()));
        self.unset.iter().for_each(|setting| model.unset("config.json", setting));
        model
    }

    pub fn name(&self) -> String {
        format!("{} with {:?} and without {:?}", self.model, self.set, self.unset)
    }
}
