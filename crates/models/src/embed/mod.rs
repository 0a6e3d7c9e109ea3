//! Sentence embeddings: tokenize, encode, average, normalise.

mod settings;

use std::fmt;

use ferrokern::{Float, MeanPool, Op, Stream};
use settings::Settings;

use crate::architectures::{Bert, Encoded};
use crate::tokenizer::Tokenizer;
use crate::{Error, ModelFiles, Result};

/// Enough sentences to fill a large GPU, and few enough long texts to fit a small one.
const BATCH_TEXTS: usize = 128;

/// A sentence-transformers model with a BERT encoder and mean pooling, running in `T`.
pub struct Embedder<T> {
    stream: Stream,
    encoder: Bert<T>,
    tokenizer: Tokenizer,
    lower_case: bool,
}

impl<T: Float> Embedder<T> {
    /// Loads the model onto the device of `stream`, which it will run on.
    pub fn load(files: &ModelFiles, stream: &Stream) -> Result<Self> {
        let settings = Settings::load(files)?;
        let encoder = Bert::load(files, stream)?;
        let mut tokenizer = Tokenizer::load(files)?;
        tokenizer.cut_at(settings.max_tokens.min(encoder.max_tokens()))?;
        Ok(Self { stream: stream.clone(), encoder, tokenizer, lower_case: settings.lower_case })
    }

    /// The ids that the encoder sees for `text`.
    ///
    /// A long text is cut to the `max_seq_length` of sentence_bert_config.json, or failing that the
    /// `model_max_length` of tokenizer_config.json, and always to the encoder's positions.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        let text = text.trim();
        if self.lower_case {
            self.tokenizer.encode(&text.to_lowercase())
        } else {
            self.tokenizer.encode(text)
        }
    }

    /// The embedding of `text`, scaled to length 1.
    pub fn embed(&self, text: &str) -> Result<Vec<f32>> {
        Ok(self.embed_all(&[text])?.remove(0))
    }

    /// The embedding of each of `texts`. They run in packed batches, which is much faster than one by one.
    pub fn embed_all(&self, texts: &[impl AsRef<str>]) -> Result<Vec<Vec<f32>>> {
        let mut embeddings = Vec::with_capacity(texts.len());
        for batch in texts.chunks(BATCH_TEXTS) {
            let sequences: Vec<_> =
                batch.iter().map(|text| self.tokenize(text.as_ref())).collect::<Result<_>>()?;
            let Encoded { states, starts } = self.encoder.forward(&self.stream, &sequences)?;
            let [_, hidden] = states.shape();
            let mut means = self.stream.zeros([batch.len(), hidden])?;
            MeanPool::new(&states, &starts).normalize().launch(&self.stream, &mut means)?;
            let means = self.stream.download(&means)?;
            if !means.iter().all(|mean| mean.is_finite()) {
                return Err(Error::Overflow { element: T::NAME });
            }
            embeddings.extend(means.chunks(hidden).map(<[f32]>::to_vec));
        }
        Ok(embeddings)
    }
}

impl<T> fmt::Debug for Embedder<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Embedder").field("stream", &self.stream).finish_non_exhaustive()
    }
}
