//! The files that sentence-transformers keeps beside an encoder. A model may lack any of them.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{JsonFile, ModelFiles, Result};

pub struct Settings {
    /// `usize::MAX` if the model sets no limit.
    pub max_tokens: usize,
    pub lower_case: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SentenceConfig {
    max_seq_length: Option<usize>,
    do_lower_case: bool,
}

#[derive(Default, Deserialize)]
struct TokenizerConfig {
    /// A float, since "no limit" is written as 10³⁰.
    model_max_length: Option<f64>,
}

#[derive(Deserialize)]
struct Module {
    #[serde(rename = "type")]
    class: String,
    path: String,
}

impl Settings {
    /// Also refuses a model that pools or projects in another way, whose embeddings would come out wrong.
    pub fn load(files: &ModelFiles) -> Result<Self> {
        if let Some(file) = files.optional_json("modules.json")? {
            check_modules(&file)?;
        }
        if let Some(file) = files.optional_json("1_Pooling/config.json")? {
            check_pooling(&file)?;
        }
        let sentence: SentenceConfig = parse_or_default(files, "sentence_bert_config.json")?;
        let max_tokens = match sentence.max_seq_length {
            Some(limit) => limit,
            None => parse_or_default::<TokenizerConfig>(files, "tokenizer_config.json")?
                .model_max_length
                .map_or(usize::MAX, |limit| limit as usize),
        };
        Ok(Self { max_tokens, lower_case: sentence.do_lower_case })
    }
}

fn parse_or_default<T: serde::de::DeserializeOwned + Default>(files: &ModelFiles, file: &str) -> Result<T> {
    files.optional_json(file)?.map_or_else(|| Ok(T::default()), |file| file.parse())
}

fn check_modules(file: &JsonFile) -> Result<()> {
    for Module { class, path } in file.parse::<Vec<Module>>()? {
        let expected_path = match class.rsplit('.').next() {
            Some("Transformer") => "",
            Some("Pooling") => "1_Pooling",
            Some("Normalize") => continue,
            _ => return Err(file.unsupported("type", class, "Transformer, Pooling or Normalize")),
        };
        if path != expected_path {
            return Err(file.unsupported("path", path, format!("{expected_path:?} for {class}")));
        }
    }
    Ok(())
}

/// The mode is written either as a name, or as one flag for each mode.
fn check_pooling(file: &JsonFile) -> Result<()> {
    for (setting, value) in file.parse::<Map<String, Value>>()? {
        let expected = match setting.strip_prefix("pooling_mode") {
            Some("") => Value::from("mean"),
            Some(mode) => Value::from(mode == "_mean_tokens"),
            None => continue,
        };
        if value != expected {
            let expected = format!("{expected}: only mean pooling is implemented");
            return Err(file.unsupported(&setting, format_args!("{value}"), expected));
        }
    }
    Ok(())
}
