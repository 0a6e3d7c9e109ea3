//! Sentence embeddings: tokenize, encode, average, normalise.

mod settings;

use ferrokern::{Float, Stream};
use settings::Settings;

use crate::architectures::Bert;
use crate::tokenizer::Tokenizer;
use crate::{Error, ModelFiles, Result};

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
        let states = self.encoder.forward(&self.stream, &self.tokenize(text)?)?;
        let [_, hidden] = states.shape();
        normalised_mean(&self.stream.download(&states)?, hidden)
    }
}

fn normalised_mean<T: Float>(rows: &[T], width: usize) -> Result<Vec<f32>> {
    // The sum points the same way as the mean.
    let mut sums = vec![0.0; width];
    for row in rows.chunks(width) {
        sums.iter_mut().zip(row).for_each(|(sum, element)| *sum += f64::from(element.to_f32()));
    }
    let length = sums.iter().map(|sum| sum * sum).sum::<f64>().sqrt();
    if !length.is_finite() {
        return Err(Error::Overflow { element: T::NAME });
    }
    Ok(sums.iter().map(|sum| (sum / length.max(f64::MIN_POSITIVE)) as f32).collect())
}
