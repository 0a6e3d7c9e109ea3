//! Text to token ids, by a model's tokenizer.json.

use std::path::PathBuf;

use tokenizers::{PostProcessor, TruncationParams, step_decode_stream};

use crate::{Error, ModelFiles, Result};

const REPLACEMENT: char = char::REPLACEMENT_CHARACTER;

pub struct Tokenizer {
    path: PathBuf,
    inner: tokenizers::Tokenizer,
}

impl Tokenizer {
    /// A tokenizer that neither pads nor cuts.
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let file = files.json("tokenizer.json")?;
        let mut tokenizer = Self { path: file.path().to_owned(), inner: file.parse()? };
        // The file keeps whatever its last user set: MiniLM's pads and cuts every text to 128 tokens.
        tokenizer.inner.with_padding(None);
        tokenizer.set_truncation(None)?;
        Ok(tokenizer)
    }

    /// Cuts the end off any text that would have more than `max_tokens`, special tokens included.
    pub fn cut_at(&mut self, max_tokens: usize) -> Result<()> {
        let special = self.inner.get_post_processor().map_or(0, |processor| processor.added_tokens(false));
        if max_tokens <= special {
            return Err(self.error(format!(
                "it adds {special} special tokens, and the model's `max_seq_length` is only {max_tokens}"
            )));
        }
        self.set_truncation(Some(TruncationParams { max_length: max_tokens, ..Default::default() }))
    }

    /// The ids of `text`, with the special tokens around it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.inner.encode_fast(text, true).map_err(|cause| self.error(cause))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// Turns the tokens that follow `prompt` into text, one at a time. A token's text may wait for the next
    /// ones to complete a character, unless it is flagged as the last. Special tokens have none.
    pub fn text_after(&self, prompt: &[u32]) -> impl FnMut(u32, bool) -> Result<String> + use<'_> {
        // Some tokenizers spell a token differently at the start of a text, so the prompt comes first.
        let (mut ids, mut prefix, mut prefix_index) = (prompt.to_vec(), String::new(), 0);
        // The stream takes a last U+FFFD for part of a character, and then gives the prompt with its first text.
        let mut echo = self.inner.decode(prompt, true).ok().filter(|text| text.ends_with(REPLACEMENT));
        move |id, is_last| {
            let failed = |cause: tokenizers::Error| Error::Detokenize {
                path: self.path.clone(),
                id,
                cause: cause.to_string(),
            };
            let mut text =
                step_decode_stream(&self.inner, vec![id], true, &mut ids, &mut prefix, &mut prefix_index)
                    .map_err(failed)?;
            if text.is_none() && is_last {
                let held = self.inner.decode(&ids, true).map_err(failed)?;
                text = held.strip_prefix(&prefix).map(str::to_owned);
            }
            Ok(text.map(|text| without(echo.take(), text)).unwrap_or_default())
        }
    }

    fn set_truncation(&mut self, truncation: Option<TruncationParams>) -> Result<()> {
        self.inner.with_truncation(truncation).map(drop).map_err(|cause| self.error(cause))
    }

    fn error(&self, cause: impl ToString) -> Error {
        Error::Tokenize { path: self.path.clone(), cause: cause.to_string() }
    }
}

/// What `text` adds to the `prompt` that it starts with, whose last character it may have completed.
fn without(prompt: Option<String>, text: String) -> String {
    let Some(prompt) = prompt else { return text };
    let rest = text.strip_prefix(&prompt).or_else(|| text.strip_prefix(prompt.trim_end_matches(REPLACEMENT)));
    rest.unwrap_or(&text).to_owned()
}

/// `id` as the kernels take it, if a table of `vocab_size` rows has one for it.
pub(crate) fn known_id(id: u32, vocab_size: usize) -> Result<i32> {
    i32::try_from(id)
        .ok()
        .filter(|_| (id as usize) < vocab_size)
        .ok_or(Error::UnknownToken { id, vocab_size })
}
