//! Byte-level BPE. The file has its merges, but only a name for how a text is split into words.

use tokenizers::models::bpe::BPE;
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{SplitDelimiterBehavior, Tokenizer};

use super::{Model, Vocabulary};
use crate::Result;
use crate::files::Settings;

const MERGES: &str = "ggml.merges";

/// What the tokenizer.json of a family of models does before it merges.
struct PreTokenizer {
    names: &'static [&'static str],
    /// The alternatives of a regular expression. Each match is a word, and so is each gap between two.
    words: &'static [&'static str],
    /// GPT-2's own expression then splits those words further.
    splits_as_gpt2: bool,
    has_nfc: bool,
    /// A word that is a token is not built up by merges.
    ignores_merges: bool,
    adds_bos: bool,
}

const GPT2: PreTokenizer = PreTokenizer {
    names: &["gpt-2"],
    words: &[],
    splits_as_gpt2: true,
    has_nfc: false,
    ignores_merges: false,
    adds_bos: false,
};
const CONTRACTION: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const LETTERS: &str = r"[^\r\n\p{L}\p{N}]?\p{L}+";
const DIGIT: &str = r"\p{N}";
const SYMBOLS: &str = r" ?[^\s\p{L}\p{N}]+[\r\n]*";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

const PRE_TOKENIZERS: [PreTokenizer; 5] = [
    GPT2,
    PreTokenizer { names: &["smollm"], words: &[DIGIT], ..GPT2 },
    PreTokenizer {
        names: &["llama-bpe", "llama3", "llama-v3"],
        words: &[CONTRACTION, LETTERS, r"\p{N}{1,3}", SYMBOLS, SPACES],
        splits_as_gpt2: false,
        has_nfc: false,
        ignores_merges: true,
        adds_bos: true,
    },
    PreTokenizer {
        names: &["qwen2", "deepseek-r1-qwen"],
        words: &[CONTRACTION, LETTERS, DIGIT, SYMBOLS, SPACES],
        splits_as_gpt2: false,
        has_nfc: true,
        ignores_merges: false,
        adds_bos: false,
    },
    PreTokenizer {
        names: &["tekken"],
        words: &[
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
            DIGIT,
            r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
            SPACES,
        ],
        splits_as_gpt2: false,
        has_nfc: false,
        ignores_merges: true,
        adds_bos: true,
    },
];

pub fn model(file: &mut Settings, vocabulary: &Vocabulary) -> Result<Model> {
    let name: String = file.required("ggml.pre")?;
    let Some(pre) = PRE_TOKENIZERS.iter().find(|pre| pre.names.contains(&name.as_str())) else {
        let known = Vec::from_iter(PRE_TOKENIZERS.iter().flat_map(|pre| pre.names).copied());
        return Err(file.unsupported("ggml.pre", name, format!("one of {}", known.join(", "))));
    };
    file.only("ggml.add_space_prefix", false)?;
    // Old converters wrote scores too, which mean nothing here.
    file.optional::<Vec<f32>>("ggml.scores")?;

    let (ids, merges) = (vocabulary.ids(file)?, file.required::<Vec<String>>(MERGES)?);
    // `tokenizers` panics on some merges that give no token.
    let pair = |merge: String| {
        let is_known =
            |(a, b): &(&str, &str)| [a, b, &*format!("{a}{b}")].iter().all(|it| ids.contains_key(*it));
        let pair = merge.split_once(' ').filter(is_known).map(|(a, b)| (a.to_owned(), b.to_owned()));
        pair.ok_or_else(|| {
            file.malformed(MERGES, format!("has {merge:?}, which is not two tokens that make a third"))
        })
    };
    let merges = merges.into_iter().map(pair).collect::<Result<_>>()?;
    let bpe = BPE::builder().vocab_and_merges(ids, merges).ignore_merges(pre.ignores_merges).build();
    let mut inner =
        Tokenizer::new(bpe.map_err(|cause| file.malformed(MERGES, format!("is invalid: {cause}")))?);

    let bytes = ByteLevel::new(false, false, pre.splits_as_gpt2);
    let words = (!pre.words.is_empty()).then(|| {
        let pattern = SplitPattern::Regex(pre.words.join("|"));
        Split::new(pattern, SplitDelimiterBehavior::Isolated, false).expect("the expression is valid").into()
    });
    inner.with_pre_tokenizer(Some(Sequence::new(words.into_iter().chain([bytes.into()]).collect())));
    inner.with_decoder(Some(bytes));
    let has_nfc = file.or("ggml.normalizer.nfc", pre.has_nfc)?;
    inner.with_normalizer(has_nfc.then_some(NFC)).expect("there is no added token to normalize yet");
    Ok(Model { inner, adds_bos: pre.adds_bos })
}
