//! The tokenizer that a GGUF file describes.

mod byte_level;
mod sentence_piece;
#[cfg(test)]
mod tests;
mod vocabulary;

use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{AddedToken, TruncationDirection};
use vocabulary::{Kind, Vocabulary};

use super::Tokenizer;
use super::added::SpecialTokens;
use crate::Result;
use crate::files::Settings;
use crate::gguf::Gguf;

/// What a chat template calls each token, and the key of its id.
const NAMED: [(&str, &str); 4] = [
    ("bos_token", "ggml.bos_token_id"),
    ("eos_token", "ggml.eos_token_id"),
    ("pad_token", "ggml.padding_token_id"),
    ("unk_token", "ggml.unknown_token_id"),
];
const END_KEYS: [&str; 2] = ["ggml.eot_token_id", "ggml.eom_token_id"];
/// The converter keeps only one of a model's end-of-text tokens, so llama.cpp knows the others by their text.
const END_TEXTS: [&str; 7] =
    ["<end_of_turn>", "<eos>", "<|end_of_text|>", "<|endoftext|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>"];

/// `ChatTemplate` reads the first. The others are for infilling, for tidying decoded text, or for other programs.
const HARMLESS: &[&str] = &["chat_template*", "ggml.*_token_id", "ggml.clean_spaces", "huggingface.json"];

/// The steps from a text to its tokens and back, and whether a text starts with `bos_token` unless the file says.
struct Model {
    inner: tokenizers::Tokenizer,
    adds_bos: bool,
}

pub fn load(gguf: &Gguf) -> Result<Tokenizer> {
    let mut file = gguf.settings("tokenizer.");
    let build = match file.required::<String>("ggml.model")?.as_str() {
        "gpt2" => byte_level::model,
        "llama" => {
            // These are SentencePiece's own defaults.
            for (name, id) in [("unknown", 0), ("bos", 1), ("eos", 2)] {
                file.or_insert(&format!("ggml.{name}_token_id"), id);
            }
            sentence_piece::model
        }
        other => {
            let expected = r#""gpt2" (byte-level BPE) or "llama" (SentencePiece)"#;
            return Err(file.unsupported("ggml.model", other, expected));
        }
    };
    let mut vocabulary = Vocabulary::read(&mut file)?;
    let mut special = SpecialTokens::default();
    let mut named_ids = [None; NAMED.len()];
    for ((name, key), id) in NAMED.into_iter().zip(&mut named_ids) {
        *id = vocabulary.id(&mut file, key)?;
        id.iter().for_each(|&id| special.name(name, vocabulary.text(id)));
    }
    let [bos, eos, ..] = named_ids;

    let mut end_ids = Vec::from_iter(eos);
    for key in END_KEYS {
        end_ids.extend(vocabulary.id(&mut file, key)?);
    }
    end_ids.extend(vocabulary.iter().filter(|(_, text, _)| END_TEXTS.contains(text)).map(|(id, ..)| id));
    end_ids.iter().for_each(|&id| vocabulary.make_control(id));

    let Model { mut inner, adds_bos } = build(&mut file, &vocabulary)?;
    let first = added(&mut file, "bos", bos, adds_bos)?;
    inner.with_post_processor(Some(template(first, added(&mut file, "eos", eos, false)?)));
    file.only("ggml.add_sep_token", false)?;
    file.only("ggml.remove_extra_whitespaces", false)?;

    let mut tokenizer = Tokenizer {
        path: gguf.path().to_owned(),
        inner,
        model_max_length: usize::MAX,
        truncation_side: TruncationDirection::Right,
        max_tokens: usize::MAX,
        special,
        end_ids,
    };
    let whole = vocabulary.iter().filter(|(.., kind)| matches!(kind, Kind::Control | Kind::UserDefined));
    tokenizer
        .add(whole.map(|(_, text, kind)| AddedToken::from(text, kind == Kind::Control).normalized(false)))?;
    file.finish(HARMLESS).map(|()| tokenizer)
}

/// The `id` of the token `name`, if each text gets that.
fn added(file: &mut Settings, name: &str, id: Option<u32>, default: bool) -> Result<Option<u32>> {
    match (file.or(&format!("ggml.add_{name}_token"), default)?, id) {
        (true, None) => Err(file.malformed(&format!("ggml.{name}_token_id"), "is missing")),
        (is_added, id) => Ok(id.filter(|_| is_added)),
    }
}

/// Puts these around a text. They go by made-up names, since the template's syntax could misread their texts.
fn template(first: Option<u32>, last: Option<u32>) -> TemplateProcessing {
    let pieces = [first.map(|_| "first"), Some("$A"), last.map(|_| "last")];
    let tokens = [("first", first), ("last", last)].map(|(name, id)| Some(SpecialToken::from((name, id?))));
    TemplateProcessing::builder()
        .try_single(Vec::from_iter(pieces.into_iter().flatten()))
        .expect("the pieces are valid")
        .special_tokens(Vec::from_iter(tokens.into_iter().flatten()))
        .build()
        .expect("each piece has its token")
}
