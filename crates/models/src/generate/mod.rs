//! Text from a language model: its tokenizer and chat template around a [`Scheduler`].

mod chat;
mod completions;
mod config;
mod stop;

use std::fmt;
use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

pub use chat::{ChatTemplate, Message};
pub use completions::{Completions, Generation, Token};
pub use config::GenerationConfig;
pub(crate) use config::setting_names;
use ferrokern::{Communicator, Float, Stream};

use crate::decoder::{
    Batch, CacheScales, Decoder, Limits, Quantization, Request, Sampling, Scheduler, shard,
};
use crate::tokenizer::Tokenizer;
use crate::{ModelFiles, Result, architectures};

/// Prose, code and numbers. It is the same for all requests, so that none's result depends on another.
const CALIBRATION: &str = include_str!("calibration.txt");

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
        Ok(if architectures::is_llama(files)? { Self::Bf16 } else { Self::F16 })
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
    /// With these, the KV cache is FP8.
    cache_scales: Option<CacheScales>,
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
        Self::around(files, stream, || architectures::load_decoder(files, stream, quantization))
    }

    /// The same for one rank's part of a model that is split over several devices.
    ///
    /// Each rank of `communicator` does this on a thread or in a process of its own, and then makes the same calls with
    /// the same requests. All of them get the same tokens.
    pub fn load_parallel(
        files: &ModelFiles,
        stream: &Stream,
        quantization: Option<Quantization>,
        communicator: &Communicator,
    ) -> Result<Self> {
        Self::around(files, stream, || {
            architectures::load_parallel_decoder(files, stream, quantization, communicator)
        })
    }

    fn around(
        files: &ModelFiles,
        stream: &Stream,
        load: impl FnOnce() -> Result<Arc<dyn Decoder<T>>>,
    ) -> Result<Self> {
        // The small files come first, so that a refusal costs no download of weights.
        architectures::is_llama(files)?;
        let tokenizer = Tokenizer::load(files)?;
        let config = GenerationConfig::load(files, &tokenizer)?;
        Ok(Self { stream: stream.clone(), model: load()?, tokenizer, config, cache_scales: None })
    }

    /// Keeps keys and values in FP8. The scales are the checkpoint's, or else come from a run on a short built-in text.
    ///
    /// Attention takes such a cache only if `T` has 16 bits.
    pub fn fp8_cache(self) -> Result<Self> {
        let scales = match self.model.cache_scales() {
            Some(scales) => scales.clone(),
            None => CacheScales::calibrate(self.model.clone(), &self.stream, &self.tokenize(CALIBRATION)?)?,
        };
        Ok(Self { cache_scales: Some(scales), ..self })
    }

    /// How the model's authors would have it generate.
    pub fn config(&self) -> &GenerationConfig {
        &self.config
    }

    /// The ids of `prompt`, as it stands: no chat template is applied.
    pub fn tokenize(&self, prompt: &str) -> Result<Vec<u32>> {
        self.tokenizer.encode(prompt)
    }

    /// The ids of a chat, up to where the assistant's reply starts. The template writes all its special tokens.
    pub fn tokenize_chat(&self, template: &ChatTemplate, messages: &[Message]) -> Result<Vec<u32>> {
        self.tokenizer.encode_bare(&template.render(messages, self.tokenizer.special_tokens())?)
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
        let request = Request::new(prompt, max_tokens).sampling(sampling);
        request.cached_tokens(self.model.dimensions())?;
        self.generate_batch(vec![request], Limits::default()).map(Generation)
    }

    /// Runs `requests` by continuous batching. It lowers `limits` to what they need, and to the device's free memory.
    ///
    /// ```no_run
    /// use ferrokern_models::decoder::{Limits, Request};
    /// # fn run(generator: ferrokern_models::Generator<ferrokern::bf16>) -> ferrokern_models::Result<()> {
    ///
    /// let requests = vec![Request::new(generator.tokenize("1, 2,")?, 20), Request::new(generator.tokenize("A")?, 5)];
    /// let mut texts = [String::new(), String::new()];
    /// for update in generator.generate_batch(requests, Limits::default())? {
    ///     let update = update?;
    ///     texts[update.request].extend(update.token.map(|token| token.text));
    ///     update.end.transpose()?;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn generate_batch(&self, requests: Vec<Request>, limits: Limits) -> Result<Completions<'_, T>> {
        if let Some(communicator) = self.model.communicator() {
            // Other prompts of the same lengths would take the same steps, and be summed to nonsense.
            let mut digest = DefaultHasher::new();
            requests.iter().for_each(|request| digest.write(format!("{request:?}").as_bytes()));
            communicator.require_same("requests", format_args!("with the digest {:x}", digest.finish()))?;
        }
        let limits = limits.for_requests(&requests, self.model.dimensions());
        Ok(Completions::new(self.scheduler(limits)?, &self.tokenizer, requests))
    }

    /// A scheduler for requests that are not known yet. It lowers `limits` to the device's free memory.
    pub fn scheduler(&self, limits: Limits) -> Result<Scheduler<T>> {
        Scheduler::new(self.batch(limits)?, &self.config.stop_ids)
    }

    /// The same without the scheduler, for a program that has its own.
    pub fn batch(&self, limits: Limits) -> Result<Batch<T>> {
        let (stream, scales) = (&self.stream, self.cache_scales.as_ref());
        // The memory of an earlier batch counts as free only once its stream has been synchronised.
        stream.synchronize()?;
        let mut limits = limits.for_memory(stream.device(), &*self.model, scales.is_some())?;
        if let Some(communicator) = self.model.communicator() {
            // The ranks take the same steps only if their caches have one size, and their free memory differs.
            limits.cache_tokens = shard::least(communicator, stream, limits.cache_tokens)?;
            communicator.require_same("limits", limits)?;
        }
        Ok(Batch::new(self.model.clone(), stream, limits, scales)?)
    }
}

impl<T> fmt::Debug for Generator<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Generator").field("dimensions", &self.model.dimensions()).finish_non_exhaustive()
    }
}
