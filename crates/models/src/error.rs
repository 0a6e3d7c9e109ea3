//! What can go wrong.

use std::io;
use std::path::PathBuf;

use crate::decoder::Quantization;
use crate::names;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be loaded or run. The message includes the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message shows what its fields are")]
pub enum Error {
    /// There is no GPU that can run the kernels.
    #[error("{0}\nTo run on the CPU simulator, which is far slower, pass `--device sim`.")]
    NoGpu(ferrokern::Error),

    /// The model is not a folder, and cannot be looked for on the Hub.
    #[error("`{model}` is not a folder, and {reason}")]
    #[non_exhaustive]
    NoModel { model: String, reason: &'static str },

    /// The Hub could not be reached, or refused.
    #[error("`{model}` is not a folder, and its {file} could not be fetched from Hugging Face: {cause}")]
    #[non_exhaustive]
    Download { model: String, file: String, cause: String },

    /// A file that the model needs is not there.
    #[error("there is no {file} in {place}")]
    #[non_exhaustive]
    MissingFile { place: String, file: String },

    /// A file is there, but the system cannot read it.
    #[error("cannot read {path}: {cause}")]
    #[non_exhaustive]
    Unreadable { path: PathBuf, cause: io::Error },

    /// A file is cut short, or is not what its name says.
    #[error("{path} is malformed: {cause}")]
    #[non_exhaustive]
    Malformed { path: PathBuf, cause: String },

    /// A setting or a tensor's element type asks for something that is not implemented.
    #[error("{path}: `{name}` is {found}, expected {expected}")]
    #[non_exhaustive]
    Unsupported { path: PathBuf, name: String, found: String, expected: String },

    /// A file has settings that are neither implemented nor known to be harmless.
    #[error("{path} has unknown settings, which might change the result: {}", names::list(settings))]
    #[non_exhaustive]
    UnknownSettings { path: PathBuf, settings: Vec<String> },

    /// The checkpoint has tensors that are neither used nor known to be harmless.
    #[error("{path} has tensors that the configured model has no place for: {}", names::list(tensors))]
    #[non_exhaustive]
    UnknownTensors { path: PathBuf, tensors: Vec<String> },

    /// The model has a PEFT adapter, which transformers would apply.
    #[error("{path} describes a PEFT adapter, which is not implemented: merge it into the weights")]
    #[non_exhaustive]
    Adapter { path: PathBuf },

    /// The checkpoint lacks a tensor.
    #[error("{path} has no tensor `{tensor}`")]
    #[non_exhaustive]
    MissingTensor { path: PathBuf, tensor: String },

    /// The checkpoint and the configuration disagree.
    #[error("{path}: `{tensor}` has shape {found:?}, but the configuration needs {expected:?}")]
    #[non_exhaustive]
    TensorShape { path: PathBuf, tensor: String, found: Vec<usize>, expected: Vec<usize> },

    /// A weight is NaN, or too large for the type that the model runs in.
    #[error("{path}: `{tensor}` holds {value}, which is not a finite {element}")]
    #[non_exhaustive]
    NonFiniteWeight { path: PathBuf, tensor: String, value: f32, element: &'static str },

    /// A weight's shape, or the type that the model runs in, does not go with the quantization.
    #[error("cannot quantize `{tensor}` to {quantization}: {cause}")]
    #[non_exhaustive]
    Quantize { tensor: String, quantization: Quantization, cause: Box<ferrokern::Error> },

    /// The library cannot take a quantized matrix, for its shape or its contents or in the type that the model runs in.
    #[error("{path}: cannot load {}: {cause}", names::list(tensors))]
    #[non_exhaustive]
    StoredWeight { path: PathBuf, tensors: Vec<String>, cause: Box<ferrokern::Error> },

    /// The weights were to be rounded at load, but are stored quantized.
    #[error("cannot quantize {path} to {quantization}: it is quantized already")]
    #[non_exhaustive]
    AlreadyQuantized { path: PathBuf, quantization: Quantization },

    /// A mixture of experts was to run in `f32`, or to be rounded at load.
    #[error(
        "cannot run {path} {how}: a mixture of experts runs in f16 or bf16, on its weights as they are stored"
    )]
    #[non_exhaustive]
    Experts { path: PathBuf, how: String },

    /// The model's architecture, sizes or quantized blocks do not allow so many ranks.
    #[error("cannot split the model over {ranks} ranks: {cause}")]
    #[non_exhaustive]
    TensorParallel { ranks: usize, cause: String },

    /// The tokenizer refused a text.
    #[error("{path} cannot encode the text: {cause}")]
    #[non_exhaustive]
    Tokenize { path: PathBuf, cause: String },

    /// The tokenizer could not spell a token.
    #[error("{path} cannot decode token {id}: {cause}")]
    #[non_exhaustive]
    Detokenize { path: PathBuf, id: u32, cause: String },

    /// A token has no row in the model's table.
    #[error("the tokenizer gave id {id}, but the model's `vocab_size` is {vocab_size}")]
    #[non_exhaustive]
    UnknownToken { id: u32, vocab_size: usize },

    /// A sequence is empty, or longer than the model's context.
    #[error("the text has {count} tokens, but the model takes 1 to {limit}")]
    #[non_exhaustive]
    TokenCount { count: usize, limit: usize },

    /// A request's prompt and new tokens would not fit the KV cache, even if it ran alone.
    #[error("the prompt and its new tokens need room for {tokens} tokens, but the KV cache has {limit}")]
    #[non_exhaustive]
    CacheTooSmall { tokens: usize, limit: usize },

    /// A kernel refused an entry of a step, such as a request's temperature.
    #[error("{op} refused {value} in `{argument}`")]
    #[non_exhaustive]
    BadEntry { op: &'static str, argument: &'static str, value: f64 },

    /// The model is not made for chat, or does not say how.
    #[error(
        "there is no chat template in {place}: none in chat_template.jinja, tokenizer_config.json or GGUF metadata"
    )]
    #[non_exhaustive]
    NoChatTemplate { place: String },

    /// The chat template refused the messages, or failed on them.
    #[error("the chat template of {path} cannot take the messages: {cause}")]
    #[non_exhaustive]
    Chat { path: PathBuf, cause: String },

    /// A file is no picture that can be decoded, or is too large a one.
    #[error("cannot use the image {path}: {cause}")]
    #[non_exhaustive]
    Image { path: PathBuf, cause: String },

    /// A classifier was to run in INT8, but is no ResNet in floats.
    #[error("only a ResNet can be quantized to INT8, and only once")]
    NoInt8,

    /// An activation left the range of the type that the model runs in.
    #[error("the model's activations overflowed {element}")]
    #[non_exhaustive]
    Overflow { element: &'static str },

    /// An op or a transfer failed.
    #[error(transparent)]
    Device(#[from] ferrokern::Error),
}
