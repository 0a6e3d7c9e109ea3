//! The tokens of a GGUF file.

use tokenizers::models::bpe::Vocab;

use crate::Result;
use crate::files::Settings;

const TOKENS: &str = "ggml.tokens";
const TYPES: &str = "ggml.token_type";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Normal,
    /// It is kept whole wherever it stands in a text, and has no text when it is decoded.
    Control,
    /// It is kept whole too.
    UserDefined,
    /// It pads the vocabulary to the rows of the model's table.
    Unused,
    Byte,
}

pub struct Vocabulary {
    texts: Vec<String>,
    kinds: Vec<Kind>,
    /// The token for what no other spells.
    pub unknown: Option<String>,
}

impl Vocabulary {
    pub fn read(file: &mut Settings) -> Result<Self> {
        let texts: Vec<String> = file.required(TOKENS)?;
        let types: Vec<i32> = file.optional(TYPES)?.unwrap_or_else(|| vec![1; texts.len()]);
        let kind = |&number| match number {
            1 => Ok(Kind::Normal),
            2 | 3 => Ok(Kind::Control),
            4 => Ok(Kind::UserDefined),
            5 => Ok(Kind::Unused),
            6 => Ok(Kind::Byte),
            other => Err(file.unsupported(TYPES, other, "1 to 6")),
        };
        let unknown =
            texts.iter().zip(&types).find(|&(_, &number)| number == 2).map(|(text, _)| text.clone());
        let vocabulary = Self { kinds: types.iter().map(kind).collect::<Result<_>>()?, texts, unknown };
        vocabulary.require_one_each(file, TYPES, types.len()).map(|()| vocabulary)
    }

    /// Requires that the list `key`, of `len` entries, has one for each token.
    pub fn require_one_each(&self, file: &Settings, key: &str, len: usize) -> Result<()> {
        match self.texts.len() {
            tokens if tokens == len => Ok(()),
            tokens => Err(file.malformed(key, format!("has {len} entries for {tokens} tokens"))),
        }
    }

    /// The token that `key` gives, if it is set.
    pub fn id(&self, file: &mut Settings, key: &str) -> Result<Option<u32>> {
        match (file.optional::<u32>(key)?, self.texts.len()) {
            (Some(id), tokens) if id as usize >= tokens => {
                Err(file.malformed(key, format!("is {id}, but there are only {tokens} tokens")))
            }
            (id, _) => Ok(id),
        }
    }

    pub fn text(&self, id: u32) -> &str {
        &self.texts[id as usize]
    }

    pub fn make_control(&mut self, id: u32) {
        self.kinds[id as usize] = Kind::Control;
    }

    /// The id, text and kind of each token.
    pub fn iter(&self) -> impl Iterator<Item = (u32, &str, Kind)> {
        (0..).zip(&self.texts).zip(&self.kinds).map(|((id, text), &kind)| (id, text.as_str(), kind))
    }

    /// The id of each text. Unused tokens are left out, so that they decode to nothing.
    pub fn ids(&self, file: &Settings) -> Result<Vocab> {
        let mut ids = Vocab::default();
        for (id, text, _) in self.iter().filter(|(_, text, kind)| *kind != Kind::Unused && !text.is_empty()) {
            if let Some(other) = ids.insert(text.to_owned(), id) {
                return Err(file.malformed(TOKENS, format!("has {text:?} twice, as {other} and as {id}")));
            }
        }
        Ok(ids)
    }
}
