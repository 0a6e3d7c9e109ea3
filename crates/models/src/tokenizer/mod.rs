//! Text to token ids, by a model's tokenizer.json and the settings of its tokenizer_config.json, or by a GGUF file.

mod added;
mod class;
mod file;
mod gguf;

use std::path::PathBuf;

use added::SpecialTokens;
use class::Class;
use tokenizers::normalizers::{Lowercase, Sequence};
use tokenizers::{
    AddedToken, Encoding, NormalizerWrapper, PostProcessor, TruncationDirection, TruncationParams,
    step_decode_stream,
};

use crate::files::Settings;
use crate::{Error, ModelFiles, Result};

const REPLACEMENT: char = char::REPLACEMENT_CHARACTER;
const CONFIG: &str = "tokenizer_config.json";

/// Settings of tokenizer_config.json that change no id of a single text.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    // Where it came from, and how other programs load it.
    "_*", "*_file", "*_version", "auto_map", "backend", "from_slow", "is_local", "local_files_only", "name_or_path",
    "processor_class", "use_fast", "vocab_size",
    // Padding, windows and offsets, and the arguments of the last call.
    "max_length", "model_input_names", "pad_to_multiple_of", "pad_token_type_id", "padding", "padding_side",
    "stride", "trim_offsets", "truncation", "truncation_strategy",
    // Chat and infilling. `ChatTemplate` reads the first.
    "chat_template", "response_schema", "suffix_first", "use_default_system_prompt",
    // transformers ignores these beside a tokenizer.json.
    "add_bos_token", "add_eos_token", "do_basic_tokenize", "errors", "never_split", "sp_model_kwargs",
    // Tidying of decoded text, which is given here as the tokens spell it.
    "clean_up_tokenization_spaces", "spaces_between_special_tokens",
];

pub struct Tokenizer {
    path: PathBuf,
    inner: tokenizers::Tokenizer,
    model_max_length: usize,
    truncation_side: TruncationDirection,
    max_tokens: usize,
    special: SpecialTokens,
    end_ids: Vec<u32>,
}

impl Tokenizer {
    /// A tokenizer that neither pads nor cuts.
    pub fn load(files: &ModelFiles) -> Result<Self> {
        if let Some(file) = files.gguf()? {
            return gguf::load(file);
        }
        let file = files.json("tokenizer.json")?;
        let mut inner = file::parse(&file)?;
        let mut config = files
            .optional_settings(CONFIG)?
            .unwrap_or_else(|| Settings::new(CONFIG.as_ref(), Default::default()));
        let truncation_side = match config.optional::<String>("truncation_side")?.as_deref() {
            None => inner.get_truncation().map(|truncation| truncation.direction).unwrap_or_default(),
            Some("left") => TruncationDirection::Left,
            Some("right") => TruncationDirection::Right,
            Some(other) => return Err(config.unsupported("truncation_side", other, r#""left" or "right""#)),
        };
        // It is a float, since "no limit" is written as 10³⁰.
        let limit: Option<f64> = config.optional("model_max_length")?.or(config.optional("max_len")?);
        let model_max_length = limit.map_or(usize::MAX, |limit| limit as usize);
        config.only("fix_mistral_regex", false)?;
        inner.set_encode_special_tokens(config.or("split_special_tokens", false)?);
        // The file keeps whatever its last user set: MiniLM's pads and cuts every text to 128 tokens.
        inner.with_padding(None);
        let path = file.path().to_owned();
        let mut tokenizer = Self {
            path,
            inner,
            model_max_length,
            truncation_side,
            max_tokens: usize::MAX,
            special: Default::default(),
            end_ids: Vec::new(),
        };
        tokenizer.set_truncation(None)?;

        let class = Class::of(files, &mut config, tokenizer.inner.get_model())?;
        let special = added::add_tokens(files, &mut config, class, &mut tokenizer)?;
        class.apply(&mut config, &special, &mut tokenizer)?;
        config.finish(HARMLESS).map(|()| Self { special, ..tokenizer })
    }

    /// The limit in tokenizer_config.json, or `usize::MAX`.
    pub fn model_max_length(&self) -> usize {
        self.model_max_length
    }

    /// The tokens that end a text. Only a GGUF file's tokenizer knows them.
    pub fn end_ids(&self) -> &[u32] {
        &self.end_ids
    }

    /// Lowers the case of each text first, except for its special tokens.
    pub fn lower_case(&mut self) -> Result<()> {
        let steps = [Some(Lowercase.into()), self.inner.get_normalizer().cloned()];
        self.set_normalizer(Some(Sequence::new(steps.into_iter().flatten().collect()).into()))
    }

    /// Cuts any text that would have more than `max_tokens`, special tokens included, on the model's side.
    pub fn cut_at(&mut self, max_tokens: usize) -> Result<()> {
        let special = self.inner.get_post_processor().map_or(0, |processor| processor.added_tokens(false));
        if max_tokens <= special {
            return Err(self.error(format!(
                "it adds {special} special tokens, and the model's `max_seq_length` is only {max_tokens}"
            )));
        }
        self.max_tokens = max_tokens;
        // `tokenizers` does not always tell whether it has cut, so it leaves one token too many as a sign.
        let (max_length, direction) = (max_tokens.saturating_add(1), self.truncation_side);
        self.set_truncation(Some(TruncationParams { max_length, direction, ..Default::default() }))
    }

    /// The ids of `text`, with the special tokens around it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_cut(text).map(|(ids, _)| ids)
    }

    /// The ids of `text`, with no special tokens but those that it spells.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encoding(text, false)?.get_ids().to_vec())
    }

    /// The name and the text of each token such as `bos_token`.
    pub fn special_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        self.special.names_and_texts()
    }

    /// As [`encode`](Self::encode), and whether the text was [cut](Self::cut_at).
    pub fn encode_cut(&self, text: &str) -> Result<(Vec<u32>, bool)> {
        let encoding = self.encoding(text, true)?;
        let mut ids = encoding.get_ids().to_vec();
        let mut of_text = (0..ids.len()).filter(|&index| encoding.get_special_tokens_mask()[index] == 0);
        let outermost = match self.truncation_side {
            TruncationDirection::Left => of_text.next(),
            TruncationDirection::Right => of_text.next_back(),
        };
        let removed = outermost.filter(|_| ids.len() > self.max_tokens).map(|index| ids.remove(index));
        Ok((ids, removed.is_some()))
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.inner
            .id_to_token(id)
            .is_some_and(|token| self.inner.get_added_vocabulary().is_special_token(&token))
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

    fn encoding(&self, text: &str, adds_special_tokens: bool) -> Result<Encoding> {
        file::catching(|| self.inner.encode_fast(text, adds_special_tokens))
            .map_err(|cause| self.error(cause))?
            .map_err(|cause| self.error(cause))
    }

    /// Adds `tokens`, in place of any of the same text.
    fn add(&mut self, tokens: impl Iterator<Item = AddedToken>) -> Result<()> {
        self.inner.add_tokens(tokens).map(drop).map_err(|cause| self.error(cause))
    }

    /// Adds those of `tokens` whose text is not an added token yet.
    fn add_new(&mut self, tokens: impl Iterator<Item = AddedToken>) -> Result<()> {
        let known = self.inner.get_added_vocabulary().get_vocab();
        let new: Vec<_> = tokens.filter(|token| !known.contains_key(&token.content)).collect();
        self.add(new.into_iter())
    }

    fn set_normalizer(&mut self, normalizer: Option<NormalizerWrapper>) -> Result<()> {
        self.inner.with_normalizer(normalizer).map(drop).map_err(|cause| self.error(cause))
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
