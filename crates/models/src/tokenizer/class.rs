//! The settings of tokenizer_config.json that each of transformers' tokenizer classes lays over tokenizer.json.

use tokenizers::normalizers::{BertNormalizer, Replace};
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::whitespace::WhitespaceSplit;
use tokenizers::processors::bert::BertProcessing;
use tokenizers::{ModelWrapper, PreTokenizerWrapper};

use super::Tokenizer;
use super::added::SpecialTokens;
use crate::files::Settings;
use crate::{ModelFiles, Result};

/// What SentencePiece writes for a space.
pub const SPACE: char = '▁';

#[derive(Clone, Copy)]
pub enum Class {
    Bert,
    Gemma,
    Gpt2,
    Llama,
    XlmRoberta,
    /// It takes tokenizer.json as it stands.
    Plain,
}

impl Class {
    /// The class that `config` names, or else config.json, or else the usual one for the architecture.
    pub fn of(files: &ModelFiles, config: &mut Settings, model: &ModelWrapper) -> Result<Self> {
        let mut model_config = files.settings("config.json")?;
        let named = match Self::named_in(config)? {
            None => Self::named_in(&mut model_config)?,
            named => named,
        };
        let class = match (named, model_config.required::<String>("model_type")?.as_str()) {
            // transformers overrules the class that these name.
            (_, "mistral" | "mixtral") => Self::Plain,
            (_, "qwen2") => Self::Gpt2,
            (Some(class), _) => class,
            (None, "bert") => Self::Bert,
            (None, "gemma3" | "gemma3_text") => Self::Gemma,
            (None, "gpt2" | "qwen3" | "qwen3_moe") => Self::Gpt2,
            (None, _) => Self::Plain,
        };
        // Many models name the class of their architecture beside a vocabulary of another kind.
        Ok(match (class, model) {
            (Self::Bert, ModelWrapper::WordPiece(_))
            | (Self::Gpt2, ModelWrapper::BPE(_))
            | (Self::XlmRoberta, ModelWrapper::Unigram(_)) => class,
            (Self::Gemma | Self::Llama, ModelWrapper::BPE(bpe)) if bpe.byte_fallback => class,
            _ => Self::Plain,
        })
    }

    fn named_in(config: &mut Settings) -> Result<Option<Self>> {
        let Some(name) = config.optional::<String>("tokenizer_class")? else { return Ok(None) };
        Ok(Some(match name.trim_end_matches("Fast") {
            "BertTokenizer" | "DistilBertTokenizer" | "ElectraTokenizer" => Self::Bert,
            "GemmaTokenizer" => Self::Gemma,
            "GPT2Tokenizer" | "GPTNeoXTokenizer" | "Qwen2Tokenizer" => Self::Gpt2,
            "LlamaTokenizer" | "CodeLlamaTokenizer" => Self::Llama,
            "XLMRobertaTokenizer" => Self::XlmRoberta,
            "PreTrainedTokenizer" | "TokenizersBackend" => Self::Plain,
            _ => {
                let expected =
                    "the class of BERT, Gemma, GPT-2, Llama, Qwen2 or XLM-RoBERTa, or TokenizersBackend";
                return Err(config.unsupported("tokenizer_class", name, expected));
            }
        }))
    }

    /// The special tokens that it has unless the model names others.
    pub fn special_tokens(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Bert => &[
                ("cls_token", "[CLS]"),
                ("mask_token", "[MASK]"),
                ("pad_token", "[PAD]"),
                ("sep_token", "[SEP]"),
                ("unk_token", "[UNK]"),
            ],
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("mask_token", "<mask>"),
                ("pad_token", "<pad>"),
                ("unk_token", "<unk>"),
            ],
            Self::Gpt2 => &[("eos_token", "<|endoftext|>")],
            Self::Llama | Self::XlmRoberta => {
                &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")]
            }
            Self::Plain => &[],
        }
    }

    /// Reads the settings of every class, and applies its own. transformers ignores the others too.
    pub fn apply(
        self,
        config: &mut Settings,
        special: &SpecialTokens,
        tokenizer: &mut Tokenizer,
    ) -> Result<()> {
        let (chinese, accents) =
            (config.or("tokenize_chinese_chars", true)?, config.optional("strip_accents")?);
        let bert_normalizer = BertNormalizer::new(true, chinese, accents, config.or("do_lower_case", true)?);
        let (prefix_space, legacy) = (config.optional("add_prefix_space")?, config.optional("legacy")?);
        let metaspace = |scheme, split| {
            Metaspace::new(
                SPACE,
                if prefix_space == Some(false) { PrependScheme::Never } else { scheme },
                split,
            )
        };
        match self {
            Self::Bert => {
                tokenizer.set_normalizer(Some(bert_normalizer.into()))?;
                let token = |name| {
                    let token = special
                        .named(name)
                        .and_then(|text| Some((text.to_owned(), tokenizer.inner.token_to_id(text)?)));
                    token.ok_or_else(|| config.unsupported(name, special.named(name), "a token"))
                };
                let processor = BertProcessing::new(token("sep_token")?, token("cls_token")?);
                tokenizer
                    .inner
                    .with_pre_tokenizer(Some(BertPreTokenizer))
                    .with_post_processor(Some(processor));
            }
            Self::Gemma => {
                let spaces = Replace::new(" ", SPACE).expect("a plain string is a valid pattern");
                tokenizer.set_normalizer(Some(spaces.into()))?;
                tokenizer.inner.with_pre_tokenizer(None::<PreTokenizerWrapper>);
            }
            Self::Gpt2 => {
                // The file's other steps stay, such as a split of digits: the model was trained with them.
                let mut steps = tokenizer.inner.get_pre_tokenizer().cloned();
                steps.iter_mut().for_each(|step| set_prefix_space(step, prefix_space == Some(true)));
                tokenizer.inner.with_pre_tokenizer(steps);
            }
            Self::Llama => {
                let scheme = if legacy == Some(true) { PrependScheme::Always } else { PrependScheme::First };
                tokenizer.set_normalizer(None)?;
                tokenizer.inner.with_pre_tokenizer(Some(metaspace(scheme, false)));
            }
            Self::XlmRoberta => {
                let steps = vec![WhitespaceSplit.into(), metaspace(PrependScheme::Always, true).into()];
                tokenizer.inner.with_pre_tokenizer(Some(Sequence::new(steps)));
            }
            Self::Plain => {}
        }
        Ok(())
    }
}

fn set_prefix_space(step: &mut PreTokenizerWrapper, add: bool) {
    match step {
        PreTokenizerWrapper::ByteLevel(bytes) => bytes.add_prefix_space = add,
        PreTokenizerWrapper::Sequence(steps) => {
            steps.as_mut().iter_mut().for_each(|step| set_prefix_space(step, add))
        }
        _ => {}
    }
}
