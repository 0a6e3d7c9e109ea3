//! The files that sentence-transformers keeps beside an encoder.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Component, Path};

use serde_json::{Map, json};

use super::pooling::Pooling;
use crate::files::Settings;
use crate::{JsonFile, ModelFiles, Result};

/// The settings of the Transformer module are in the first of these that exists.
const TRANSFORMER_FILES: [&str; 7] = [
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
    "sentence_distilbert_config.json",
    "sentence_camembert_config.json",
    "sentence_albert_config.json",
    "sentence_xlm-roberta_config.json",
    "sentence_xlnet_config.json",
];

/// The modules that are implemented, in their order. The last is optional.
const MODULES: [&str; 3] = ["Transformer", "Pooling", "Normalize"];

/// What happens to a text before and after the encoder. The default is what a bare encoder gets.
#[derive(Default)]
pub struct Pipeline {
    pub prompt: String,
    pub lower_case: bool,
    pub max_tokens: Option<usize>,
    pub pooling: Pooling,
    pub normalize: bool,
    pub truncate_dim: Option<NonZeroUsize>,
}

impl Pipeline {
    /// Without a modules.json, sentence-transformers reads none of its other files either.
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let mut pipeline = Self::default();
        let Some(modules) = files.optional_json("modules.json")? else { return Ok(pipeline) };
        let folders = module_folders(&modules)?;
        if let Some(config) = files.optional_settings("config_sentence_transformers.json")? {
            pipeline.read_model(config)?;
        }
        if let Some(config) =
            TRANSFORMER_FILES.iter().find_map(|file| files.optional_settings(file).transpose())
        {
            pipeline.read_transformer(config?)?;
        }
        pipeline.pooling = Pooling::parse(files.settings(&format!("{}/config.json", folders[1]))?)?;
        if let Some(folder) = folders.get(2) {
            pipeline.normalize = true;
            // Its folder used to be empty, so most models on the Hub lack it.
            if let Some(mut config) = files.optional_settings(&format!("{folder}/config.json"))? {
                config.only("module_input_name", "sentence_embedding")?;
                config.only("module_output_name", "sentence_embedding")?;
                config.finish(&[])?;
            }
        }
        Ok(pipeline)
    }

    fn read_model(&mut self, mut config: Settings) -> Result<()> {
        config.only("model_type", "SentenceTransformer")?;
        let mut prompts: BTreeMap<String, Option<String>> = config.optional("prompts")?.unwrap_or_default();
        if let Some(name) = config.optional::<String>("default_prompt_name")? {
            self.prompt = match prompts.remove(&name) {
                Some(prompt) => prompt.unwrap_or_default(),
                // Every model has these two, which are empty unless it sets them.
                None if name == "query" || name == "document" => String::new(),
                None => return Err(config.unsupported("default_prompt_name", name, "a name in `prompts`")),
            };
        }
        self.truncate_dim = config.optional("truncate_dim")?;
        config.finish(&["__version__", "requirements", "similarity_fn_name"])
    }

    fn read_transformer(&mut self, mut config: Settings) -> Result<()> {
        self.max_tokens = config.optional("max_seq_length")?;
        self.lower_case = config.optional("do_lower_case")?.unwrap_or(false);
        config.only("transformer_task", "feature-extraction")?;
        config.only("module_output_name", "token_embeddings")?;
        let text = json!({"method": "forward", "method_output_name": "last_hidden_state"});
        config.only("modality_config", json!({"text": text}))?;
        for name in [config.names("*_args"), config.names("*_kwargs")].concat() {
            config.section(&name)?.finish(&["trust_remote_code"])?;
        }
        config.finish(&["unpad_inputs"])
    }
}

/// The folder of each of the [`MODULES`] that the model has.
fn module_folders(file: &JsonFile) -> Result<Vec<String>> {
    let expected = "the Transformer and Pooling of sentence-transformers, and then perhaps its Normalize";
    let mut folders = Vec::new();
    for (index, module) in file.parse::<Vec<Map<_, _>>>()?.into_iter().enumerate() {
        let mut module = Settings::new(file.path(), module);
        let (class, folder): (String, String) = (module.required("type")?, module.required("path")?);
        let name = class.strip_prefix("sentence_transformers.").and_then(|path| path.rsplit('.').next());
        if name.is_none() || name != MODULES.get(index).copied() {
            return Err(module.unsupported("type", class, expected));
        }
        let is_inside = Path::new(&folder).components().all(|part| matches!(part, Component::Normal(_)));
        if !is_inside || folder.is_empty() != (index == 0) {
            let expected =
                if index == 0 { r#""" for the Transformer"# } else { "a folder inside the model's" };
            return Err(module.unsupported("path", folder, expected));
        }
        // `kwargs` only names arguments that a caller in Python may pass on.
        module.finish(&["idx", "name", "kwargs"])?;
        folders.push(folder);
    }
    if folders.len() < 2 {
        return Err(file.unsupported("type", &MODULES[..folders.len()], expected));
    }
    Ok(folders)
}
