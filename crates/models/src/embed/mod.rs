//! Sentence embeddings: tokenize, encode, pool.

mod pipeline;
mod pooling;

use std::fmt;

use ferrokern::{Float, MeanPool, Op, Stream, Tensor};
use pipeline::Pipeline;

use crate::architectures::{self, Bert};
use crate::tokenizer::Tokenizer;
use crate::{Error, ModelFiles, Result};

/// Enough sentences to fill a large GPU, and few enough long texts to fit a small one.
const BATCH_TEXTS: usize = 128;

/// A sentence-transformers model with a BERT encoder, running in `T`.
///
/// It applies the model's default prompt, its pooling, its Normalize module if it has one, and its `truncate_dim`.
pub struct Embedder<T> {
    stream: Stream,
    encoder: Bert<T>,
    tokenizer: Tokenizer,
    pipeline: Pipeline,
    normalize: bool,
}

/// The embedding of one text.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TextEmbedding {
    /// The vector.
    pub values: Vec<f32>,
    /// How many tokens the encoder saw, with the prompt's and the special ones.
    pub tokens: usize,
    /// Whether the text was longer than the model takes, and was cut.
    pub truncated: bool,
}

impl<T: Float> Embedder<T> {
    /// Loads the model onto the device of `stream`, which it will run on.
    pub fn load(files: &ModelFiles, stream: &Stream) -> Result<Self> {
        // The small files come first, so that a refusal costs no download of weights.
        files.refuse_gguf("GGUF files are read only for generating text")?;
        architectures::model_type(files, &["bert"])?;
        let pipeline = Pipeline::load(files)?;
        let mut tokenizer = Tokenizer::load(files)?;
        if pipeline.lower_case {
            tokenizer.lower_case()?;
        }
        let encoder = Bert::load(files, stream)?;
        tokenizer
            .cut_at(pipeline.max_tokens.unwrap_or(tokenizer.model_max_length()).min(encoder.max_tokens()))?;
        Ok(Self { stream: stream.clone(), encoder, tokenizer, pipeline, normalize: false })
    }

    /// Scales each embedding to length 1 at the end, whether or not the model would.
    #[must_use]
    pub fn normalize(self) -> Self {
        Self { normalize: true, ..self }
    }

    /// Puts `prompt` before each text, in place of the model's default prompt.
    #[must_use]
    pub fn prompt(mut self, prompt: impl Into<String>) -> Self {
        self.pipeline.prompt = prompt.into();
        self
    }

    /// The ids that the encoder sees for `text`, with the prompt's.
    ///
    /// A long text is cut to the `max_seq_length` of sentence_bert_config.json, or failing that the
    /// `model_max_length` of tokenizer_config.json, and always to the encoder's positions.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text).map(|(ids, _)| ids)
    }

    /// The embedding of `text`.
    pub fn embed(&self, text: &str) -> Result<Vec<f32>> {
        Ok(self.embed_all(&[text])?.remove(0))
    }

    /// The embedding of each of `texts`. They run in packed batches, which is much faster than one by one.
    pub fn embed_all(&self, texts: &[impl AsRef<str>]) -> Result<Vec<Vec<f32>>> {
        Ok(self.encode(texts)?.into_iter().map(|embedding| embedding.values).collect())
    }

    /// As [`embed_all`](Self::embed_all), and also tells which texts were cut.
    pub fn encode(&self, texts: &[impl AsRef<str>]) -> Result<Vec<TextEmbedding>> {
        let mut embeddings = Vec::with_capacity(texts.len());
        for batch in texts.chunks(BATCH_TEXTS) {
            let (sequences, truncated): (Vec<_>, Vec<_>) =
                batch.iter().map(|text| self.ids(text.as_ref())).collect::<Result<_>>()?;
            let vectors = self.pool(&self.encoder.forward(&self.stream, &sequences)?.states, &sequences)?;
            for ((values, ids), truncated) in vectors.into_iter().zip(sequences).zip(truncated) {
                embeddings.push(TextEmbedding { values, tokens: ids.len(), truncated });
            }
        }
        Ok(embeddings)
    }

    /// Also whether they were cut.
    fn ids(&self, text: &str) -> Result<(Vec<u32>, bool)> {
        self.tokenizer.encode_cut(&format!("{}{text}", self.pipeline.prompt))
    }

    /// How many tokens at the start of each text the pooling leaves out.
    fn skipped_tokens(&self) -> Result<usize> {
        if self.pipeline.prompt.is_empty() || !self.pipeline.pooling.excludes_prompt {
            return Ok(0);
        }
        let ids = self.tokenize("")?;
        Ok(ids.len() - usize::from(ids.last().is_some_and(|&id| self.tokenizer.is_special(id))))
    }

    fn pool(&self, states: &Tensor<T, 2>, sequences: &[Vec<u32>]) -> Result<Vec<Vec<f32>>> {
        // `MeanPool` takes runs that follow each other, so it also averages the gaps, which are then dropped.
        let (mut bounds, mut start, skipped) = (Vec::new(), 0, self.skipped_tokens()?);
        for sequence in sequences {
            let tokens = self.pipeline.pooling.tokens(sequence.len(), skipped);
            bounds.extend([tokens.start, tokens.end].map(|token| (start + token) as i32));
            start += sequence.len();
        }
        let bounds = self.stream.upload(&bounds, [bounds.len()])?;

        // A Normalize module sees the whole vector, but `normalize` only what `truncate_dim` keeps.
        let [_, hidden] = states.shape();
        let kept = self.pipeline.truncate_dim.map_or(hidden, |dim| dim.get().min(hidden));
        let width = if self.normalize { kept } else { hidden };
        let pool = MeanPool::new(states.view().slice(1, ..width)?, &bounds);
        let mut means = self.stream.zeros([2 * sequences.len() - 1, width])?;
        if self.normalize || self.pipeline.normalize { pool.normalize() } else { pool }
            .launch(&self.stream, &mut means)?;

        let means = self.stream.download(&means)?;
        if !means.iter().all(|mean| mean.is_finite()) {
            return Err(Error::Overflow { element: T::NAME });
        }
        Ok(means.chunks(width).step_by(2).map(|mean| mean[..kept].to_vec()).collect())
    }
}

impl<T> fmt::Debug for Embedder<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Embedder").field("stream", &self.stream).finish_non_exhaustive()
    }
}
