//! Text from a language model: tokenize, prefill, then one replay of a graph for each token.

mod config;

use std::fmt;
use std::sync::Arc;

pub use config::GenerationConfig;
pub(crate) use config::setting_names;
use ferrokern::{Float, Graph, Pinned, Stream};

use crate::decoder::{Decoder, Quantization, Sampling, Sequence};
use crate::tokenizer::Tokenizer;
use crate::{Error, ModelFiles, Result, architectures};

/// The type that a model runs in. It is exhaustive, since a program has to name a type for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[expect(missing_docs)]
pub enum Precision {
    F16,
    Bf16,
    F32,
}

impl Precision {
    /// bf16 for the Llama family, which is trained in it and may overflow f16; else f16, for its three more digits.
    pub fn usual_for(files: &ModelFiles) -> Result<Self> {
        let is_llama = architectures::model_type(files, architectures::DECODERS)? == "llama";
        Ok(if is_llama { Self::Bf16 } else { Self::F16 })
    }
}

/// A language model with its tokenizer, running in `T`.
///
/// ```no_run
/// use ferrokern_models::{DeviceKind, Generator, ModelFiles};
///
/// let stream = DeviceKind::Gpu.open()?.stream()?;
/// let generator = Generator::<ferrokern::f16>::load(&ModelFiles::open("openai-community/gpt2")?, &stream)?;
/// for token in generator.generate(&generator.tokenize("1, 2, 3,")?, 20, Default::default())? {
///     print!("{}", token?.text);
/// }
/// # Ok::<(), ferrokern_models::Error>(())
/// ```
pub struct Generator<T> {
    stream: Stream,
    model: Arc<dyn Decoder<T>>,
    tokenizer: Tokenizer,
    config: GenerationConfig,
}

impl<T: Float> Generator<T> {
    /// Loads the model onto the device of `stream`, which it will run on.
    pub fn load(files: &ModelFiles, stream: &Stream) -> Result<Self> {
        Self::load_quantized(files, stream, None)
    }

    /// The same, and rounds the layers' weights to `quantization`, if there is one.
    pub fn load_quantized(
        files: &ModelFiles,
        stream: &Stream,
        quantization: Option<Quantization>,
    ) -> Result<Self> {
        // The small files come first, so that a refusal costs no download of weights.
        architectures::model_type(files, architectures::DECODERS)?;
        let (tokenizer, config) = (Tokenizer::load(files)?, GenerationConfig::load(files)?);
        let model = architectures::load_decoder(files, stream, quantization)?;
        Ok(Self { stream: stream.clone(), model, tokenizer, config })
    }

    /// How the model's authors would have it generate.
    pub fn config(&self) -> &GenerationConfig {
        &self.config
    }

    /// The ids of `prompt`, as it stands: no chat template is applied.
    pub fn tokenize(&self, prompt: &str) -> Result<Vec<u32>> {
        self.tokenizer.encode(prompt)
    }

    /// Runs the model on `prompt`, and returns the tokens that follow it.
    ///
    /// They end after `max_tokens`, with the model's end-of-text token, or when its context is full.
    pub fn generate(
        &self,
        prompt: &[u32],
        max_tokens: usize,
        sampling: Sampling,
    ) -> Result<Generation<'_, T>> {
        let (stream, limit) = (&self.stream, self.model.dimensions().context);
        if !(1..=limit).contains(&prompt.len()) {
            return Err(Error::TokenCount { count: prompt.len(), limit });
        }
        // The last token is never taken in, so it needs no room.
        let capacity = prompt.len().saturating_add(max_tokens.saturating_sub(1));
        let mut sequence = Sequence::new(self.model.clone(), stream, capacity, sampling)?;
        sequence.prefill(prompt)?;
        let mut picked = [stream.device().pinned(1)?, stream.device().pinned(1)?];
        stream.download_async(sequence.token(), &mut picked[0])?;
        let generation = Generation {
            generator: self,
            step: stream.capture(|_| sequence.launch_step())?,
            left: max_tokens.min(sequence.room() + 1),
            text: Box::new(self.tokenizer.text_after(prompt)),
            sequence,
            picked,
        };
        generation.require_finite_logits().map(|()| generation)
    }
}

/// A generated token.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// What it adds to the text. The bytes of a character that it only begins come with a later token, or
    /// as U+FFFD with the last.
    pub text: String,
}

/// The tokens of [`Generator::generate`], as they come. The device always runs one step ahead of them.
pub struct Generation<'a, T> {
    generator: &'a Generator<T>,
    sequence: Sequence<T>,
    step: Graph,
    /// The next token, and room for the one after it.
    picked: [Pinned<i32>; 2],
    left: usize,
    text: Box<dyn FnMut(u32, bool) -> Result<String> + Send + 'a>,
}

impl<T: Float> Generation<'_, T> {
    fn next_token(&mut self) -> Result<Token> {
        self.left -= 1;
        if self.left > 0 {
            self.sequence.advance()?;
            self.step.replay()?;
            self.generator.stream.download_async(self.sequence.token(), &mut self.picked[1])?;
        }
        let id = self.picked[0].as_slice().map_err(|error| self.explain(error))?[0] as u32;
        self.picked.swap(0, 1);
        if self.left == 0 || self.generator.config.stop_ids.contains(&id) {
            self.left = 0;
            self.require_finite_logits()?;
        }
        Ok(Token { id, text: (self.text)(id, self.left == 0)? })
    }

    /// Sampling refuses logits that are NaN, which come from an overflow in the layers.
    fn explain(&self, error: ferrokern::Error) -> Error {
        if !matches!(&error, ferrokern::Error::Index(bad) if bad.argument == "logits") {
            return error.into();
        }
        // The step that runs ahead has met the same NaN, and its error should not be left on the stream.
        let _ = self.generator.stream.download(self.sequence.token());
        Error::Overflow { element: T::NAME }
    }

    /// Checks the latest step, whose token may never be read. Sampling would also accept an infinite logit.
    fn require_finite_logits(&self) -> Result<()> {
        let stream = &self.generator.stream;
        stream.download(self.sequence.token()).map_err(|error| self.explain(error))?;
        let logits = stream.download(self.sequence.logits())?;
        if logits.iter().all(|logit| logit.is_finite()) {
            Ok(())
        } else {
            Err(Error::Overflow { element: T::NAME })
        }
    }
}

impl<T: Float> Iterator for Generation<'_, T> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Result<Token>> {
        (self.left > 0).then(|| self.next_token().inspect_err(|_| self.left = 0))
    }
}

impl<T> fmt::Debug for Generator<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Generator").field("dimensions", &self.model.dimensions()).finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Generation<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Generation").field("left", &self.left).finish_non_exhaustive()
    }
}
