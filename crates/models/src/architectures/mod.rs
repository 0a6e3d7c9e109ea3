//! The networks. Each is one module that holds its configuration, its weights and its forward pass.

mod bert;
mod config;
mod gpt2;
mod layers;
mod llama;
mod resnet;
mod rope;
mod vision;
mod vit;

use std::sync::Arc;

pub use bert::{Bert, Encoded};
pub(crate) use config::{model_type, one_of};
use ferrokern::{Communicator, Float, Stream};
pub use gpt2::Gpt2;
pub use llama::{Llama, LlamaSettings};
pub use resnet::{Part, ResNet, ResNetLayout};
pub use vision::{ImageBatch, PIXEL_CHANNELS, Pixels};
pub use vit::Vit;

use crate::decoder::{Decoder, Quantization, Shard};
use crate::{ModelFiles, Result};

/// Whether the model is of the Llama family, or else a GPT-2. Any other is refused.
pub(crate) fn is_llama(files: &ModelFiles) -> Result<bool> {
    if let Some(gguf) = files.gguf()? {
        return llama::gguf::architecture(gguf).map(|_| true);
    }
    Ok(config::model_type(files, &[llama::MODEL_TYPES, &["gpt2"]].concat())? != "gpt2")
}

/// Loads the language model that config.json names onto the device of `stream`.
pub fn load_decoder<T: Float>(
    files: &ModelFiles,
    stream: &Stream,
    quantization: Option<Quantization>,
) -> Result<Arc<dyn Decoder<T>>> {
    if is_llama(files)? {
        Ok(Arc::new(Llama::load(files, stream, quantization)?))
    } else {
        Ok(Arc::new(Gpt2::load(files, stream, quantization)?))
    }
}

/// Loads one rank's part of that model, for tensor parallelism. Every rank of `communicator` calls this at once.
pub fn load_parallel_decoder<T: Float>(
    files: &ModelFiles,
    stream: &Stream,
    quantization: Option<Quantization>,
    communicator: &Communicator,
) -> Result<Arc<dyn Decoder<T>>> {
    if !is_llama(files)? {
        return Err(
            Shard::of(communicator).refuse("it is a GPT-2, and only the Llama family is split".to_owned())
        );
    }
    Ok(Arc::new(Llama::load_rank(files, stream, quantization, Some(communicator))?))
}
