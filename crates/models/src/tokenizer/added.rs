//! The tokens that a model adds outside tokenizer.json. Each is kept whole wherever it stands in a text.

use std::collections::BTreeMap;

use serde::Deserialize;
use tokenizers::AddedToken;

use super::Tokenizer;
use super::class::Class;
use crate::files::Settings;
use crate::{ModelFiles, Result};

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token, as a string or as an object with a `content`")]
enum Token {
    Text(String),
    Object {
        content: String,
        #[serde(default)]
        single_word: bool,
        #[serde(default)]
        lstrip: bool,
        #[serde(default)]
        rstrip: bool,
        normalized: Option<bool>,
        special: Option<bool>,
    },
}

impl Token {
    fn added(self, is_special: bool) -> AddedToken {
        match self {
            Self::Text(content) => AddedToken::from(content, is_special),
            Self::Object { content, single_word, lstrip, rstrip, normalized, special } => {
                let special = is_special || special == Some(true);
                let normalized = normalized.unwrap_or(!special);
                AddedToken { content, single_word, lstrip, rstrip, normalized, special }
            }
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of tokens, or an object of them")]
enum Tokens {
    List(Vec<Token>),
    Named(BTreeMap<String, Token>),
}

/// The special tokens that a model's settings name.
#[derive(Default)]
pub struct SpecialTokens {
    named: BTreeMap<String, AddedToken>,
    others: Vec<AddedToken>,
}

impl SpecialTokens {
    /// The text of a token such as `cls_token`.
    pub fn named(&self, name: &str) -> Option<&str> {
        self.named.get(name).map(|token| token.content.as_str())
    }

    pub fn name(&mut self, name: &str, text: &str) {
        self.named.insert(name.to_owned(), AddedToken::from(text, true));
    }

    pub fn names_and_texts(&self) -> impl Iterator<Item = (&str, &str)> {
        self.named.iter().map(|(name, token)| (name.as_str(), token.content.as_str()))
    }

    fn read(&mut self, config: &mut Settings) -> Result<()> {
        for name in config.names("*_token").into_iter().filter(|name| !name.starts_with("add_")) {
            match config.optional::<Token>(&name)? {
                Some(token) => self.named.insert(name, token.added(true)),
                None => self.named.remove(&name),
            };
        }
        for name in ["additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"] {
            let tokens = match config.optional(name)? {
                Some(Tokens::List(tokens)) => tokens,
                Some(Tokens::Named(tokens)) => tokens.into_values().collect(),
                None => continue,
            };
            self.others.extend(tokens.into_iter().map(|token| token.added(true)));
        }
        Ok(())
    }

    fn all(&self) -> impl Iterator<Item = &AddedToken> {
        self.named.values().chain(&self.others)
    }
}

/// Gives `tokenizer` the tokens of `config`, and of the two files that older versions of transformers wrote.
pub fn add_tokens(
    files: &ModelFiles,
    config: &mut Settings,
    class: Class,
    tokenizer: &mut Tokenizer,
) -> Result<SpecialTokens> {
    let defaults = class.special_tokens().iter();
    let named = defaults.map(|&(name, text)| (name.to_owned(), AddedToken::from(text, true))).collect();
    let mut special = SpecialTokens { named, others: Vec::new() };
    special.read(config)?;

    // They are added in the order of their ids, since a new token gets the next free id.
    if let Some(by_id) = config.optional::<BTreeMap<u32, Token>>("added_tokens_decoder")? {
        tokenizer.add(by_id.into_values().map(|token| token.added(false)))?;
    } else {
        if let Some(mut map) = files.optional_settings("special_tokens_map.json")? {
            special.read(&mut map)?;
            map.finish(&[])?;
        }
        if let Some(file) = files.optional_json("added_tokens.json")? {
            let by_id: BTreeMap<u32, String> =
                file.parse::<BTreeMap<String, u32>>()?.into_iter().map(|(text, id)| (id, text)).collect();
            let is_special = |text: &str| special.all().any(|token| token.content == text);
            tokenizer.add_new(by_id.into_values().map(|text| AddedToken::from(&text, is_special(&text))))?;
        }
    }
    tokenizer.add_new(special.all().cloned())?;
    Ok(special)
}
