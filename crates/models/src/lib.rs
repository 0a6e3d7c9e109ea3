//! Real networks, written on ferrokern's public API alone.
//!
//! ```no_run
//! use ferrokern::f16;
//! use ferrokern_models::{DeviceKind, Embedder, ModelFiles};
//!
//! let stream = DeviceKind::Gpu.open()?.stream()?;
//! let files = ModelFiles::open("sentence-transformers/all-MiniLM-L6-v2")?;
//! let embedding = Embedder::<f16>::load(&files, &stream)?.embed("The ferry leaves at dawn.")?;
//! assert_eq!(embedding.len(), 384);
//! # Ok::<(), ferrokern_models::Error>(())
//! ```
//!
//! To run a network of your own, copy a module from [`architectures`].

pub mod architectures;
mod checkpoint;
mod classify;
pub mod decoder;
mod device;
mod embed;
mod error;
mod files;
mod generate;
mod gguf;
mod names;
mod tokenizer;

pub use checkpoint::Checkpoint;
pub use classify::{Classifier, Label, Picture};
pub use device::DeviceKind;
pub use embed::{Embedder, TextEmbedding};
pub use error::{Error, Result};
pub use files::{JsonFile, ModelFiles};
pub use generate::{
    ChatTemplate, Completions, Generation, GenerationConfig, Generator, Message, Precision, Token,
};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/serving.md")]
struct ServingPage;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/vision.md")]
struct VisionPage;
