//! The checkpoints and logits that transformers made, by `tests/fixtures/make_checkpoints.py`.

use std::collections::BTreeMap;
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

/// The weights in `folder`, which are bf16.
pub fn read_weights(folder: &str) -> BTreeMap<String, Weight> {
    let bytes = fs::read(path(&format!("{folder}/model.safetensors"))).unwrap();
    let weights = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(|(name, tensor)| {
        let values = tensor.data().as_chunks().0.iter().map(|&it| bf16::from_le_bytes(it).to_f32()).collect();
        (name, Weight { shape: tensor.shape().to_vec(), values, dtype: tensor.dtype() })
    });
    weights.collect()
}

/// A copy of the checkpoint `name`.
pub fn saved(name: &str) -> TinyModel {
    let model = with_tokenizer(TinyModel::of(read_weights(&format!("checkpoints/{name}"))));
    model.write("config.json", fs::read(path(&format!("checkpoints/{name}/config.json"))).unwrap());
    model
}

/// The logits of a `model` that `make_quantized.py` wrote.
pub fn quantized_logits_of(model: &str) -> Rows {
    Case::listed("quantized/logits.jsonl").into_iter().find(|case| case.model == model).unwrap().logits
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
        Self::listed("logits.jsonl")
    }

    pub fn listed(file: &str) -> Vec<Self> {
        let lines = fs::read_to_string(path(file)).unwrap();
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
        self.applied_to(saved(&self.model))
    }

    pub fn applied_to(&self, model: TinyModel) -> TinyModel {
        self.set.iter().for_each(|(setting, value)| model.set("config.json", setting, value.clone()));
        self.unset.iter().for_each(|setting| model.unset("config.json", setting));
        model
    }

    pub fn name(&self) -> String {
        format!("{} with {:?} and without {:?}", self.model, self.set, self.unset)
    }
}
