//! SentencePiece's BPE, which merges the two neighbours that make the token with the highest score.

use std::cmp::Reverse;

use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::decoders::strip::Strip;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::{Prepend, Replace};
use tokenizers::{Tokenizer, decoders, normalizers};

use super::{Kind, Model, Vocabulary};
use crate::Result;
use crate::files::Settings;
use crate::tokenizer::class::SPACE;

const SCORES: &str = "ggml.scores";
/// SentencePiece's trainer allows no more. Finding a token's merges takes time that grows with the square of its
/// length.
const LONGEST_TOKEN: usize = 512;

pub fn model(file: &mut Settings, vocabulary: &Vocabulary) -> Result<Model> {
    // llama.cpp reads neither for this kind.
    file.optional::<String>("ggml.pre")?;
    file.optional::<Vec<String>>("ggml.merges")?;
    let (ids, scores) = (vocabulary.ids(file)?, file.required::<Vec<f32>>(SCORES)?);
    vocabulary.require_one_each(file, SCORES, scores.len())?;
    let is_too_long = |text: &str| text.chars().count() > LONGEST_TOKEN;
    if let Some((id, ..)) =
        vocabulary.iter().find(|&(_, text, kind)| kind == Kind::Normal && is_too_long(text))
    {
        return Err(
            file.malformed("ggml.tokens", format!("has over {LONGEST_TOKEN} characters in token {id}"))
        );
    }

    let merges = merges(vocabulary, &ids, &scores);
    let mut bpe = BPE::builder().vocab_and_merges(ids, merges).byte_fallback(true).fuse_unk(true);
    if let Some(unknown) = &vocabulary.unknown {
        bpe = bpe.unk_token(unknown.clone());
    }
    let mut inner = Tokenizer::new(bpe.build().expect("each merge makes a token of two others"));

    // Each stretch between two whole tokens is normalized alone, and so gets the space, as in llama.cpp.
    let has_prefix = file.or("ggml.add_space_prefix", true)?;
    let replace =
        |from: char, to: char| Replace::new(from.to_string(), to).expect("a plain string is a valid pattern");
    let prefix = has_prefix.then(|| Prepend::new(SPACE.into()).into());
    let steps = prefix.into_iter().chain([replace(' ', SPACE).into()]).collect();
    inner
        .with_normalizer(Some(normalizers::Sequence::new(steps)))
        .expect("there is no added token to normalize yet");

    let mut steps = vec![replace(SPACE, ' ').into(), ByteFallback::new().into(), Fuse::new().into()];
    steps.extend(has_prefix.then(|| Strip::new(' ', 1, 0).into()));
    inner.with_decoder(Some(decoders::sequence::Sequence::new(steps)));
    Ok(Model { inner, adds_bos: true })
}

/// Each way to make a token of two others, by falling score.
fn merges(vocabulary: &Vocabulary, ids: &Vocab, scores: &[f32]) -> Merges {
    let mut merges = Vec::new();
    for (id, text, _) in vocabulary.iter().filter(|(.., kind)| *kind == Kind::Normal) {
        let pairs = text.char_indices().skip(1).map(|(middle, _)| text.split_at(middle));
        let pairs = pairs.filter(|(left, right)| ids.contains_key(*left) && ids.contains_key(*right));
        merges.extend(pairs.map(|(left, right)| (scores[id as usize], left, right)));
    }
    // SentencePiece breaks a tie from the left, so in a run of spaces the token at the start is the one that grows.
    let lengths = |left: &str, right: &str| Reverse((left.len(), right.len()));
    merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(lengths(a.1, a.2).cmp(&lengths(b.1, b.2))));
    merges.into_iter().map(|(_, left, right)| (left.to_owned(), right.to_owned())).collect()
}
