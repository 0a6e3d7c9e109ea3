//! Weights in the safetensors format.

mod shard;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use ferrokern::{Float, Stream, Tensor, bf16, f16};
use safetensors::Dtype;
use serde::Deserialize;
use shard::Shard;

use crate::{Error, JsonFile, ModelFiles, Result};

/// A model's weights, in one file or several. They may be stored as f32, f16 or bf16, and read as any of those.
pub struct Checkpoint {
    /// The one file, or the index.
    path: PathBuf,
    shards: Vec<Shard>,
}

impl Checkpoint {
    /// The name of the file that holds the weights.
    pub const FILE: &str = "model.safetensors";
    /// The name of the file that lists the shards of a model without a [`FILE`](Self::FILE).
    pub const INDEX: &str = "model.safetensors.index.json";

    /// Finds the model's weights, and checks that each file is whole.
    pub fn open(files: &ModelFiles) -> Result<Self> {
        if files.find(Self::FILE)?.is_none()
            && let Some(index) = files.optional_json(Self::INDEX)?
        {
            let shards = shard_names(&index)?.into_iter().map(|name| Shard::open(files.require(&name)?));
            return Ok(Self { path: index.path().to_owned(), shards: shards.collect::<Result<_>>()? });
        }
        let path = files.require(Self::FILE)?;
        Ok(Self { shards: vec![Shard::open(path.clone())?], path })
    }

    /// Whether it has a tensor of this name.
    pub fn contains(&self, tensor: &str) -> bool {
        self.shards.iter().any(|shard| shard.header.info(tensor).is_some())
    }

    /// The name and shape of each tensor of f32, f16 or bf16, in no fixed order.
    pub fn float_tensors(&self) -> impl Iterator<Item = (String, &[usize])> {
        let tensors = self.shards.iter().flat_map(|shard| shard.header.tensors());
        tensors
            .filter(|(_, info)| matches!(info.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16))
            .map(|(name, info)| (name, &info.shape[..]))
    }

    /// The elements of `tensor`, rounded to `T`. It must have this `shape`, and be finite as `T`.
    pub fn read<T: Float>(&self, tensor: &str, shape: &[usize]) -> Result<Vec<T>> {
        let found = self.shards.iter().find_map(|shard| Some((shard, shard.header.info(tensor)?)));
        let Some((shard, info)) = found else {
            return Err(Error::MissingTensor { path: self.path.clone(), tensor: tensor.to_owned() });
        };
        let (path, tensor) = (shard.path.clone(), tensor.to_owned());
        if info.shape != shape {
            return Err(Error::TensorShape {
                path,
                tensor,
                found: info.shape.clone(),
                expected: shape.to_vec(),
            });
        }
        let bytes = &shard.bytes(info)?;
        let elements = match info.dtype {
            Dtype::F32 => convert(bytes, f32::from_le_bytes),
            Dtype::F16 => convert(bytes, f16::from_le_bytes),
            Dtype::BF16 => convert(bytes, bf16::from_le_bytes),
            other => {
                let (found, expected) = (format!("stored as {other}"), "F32, F16 or BF16".to_owned());
                return Err(Error::Unsupported { path, name: tensor, found, expected });
            }
        };
        elements.map_err(|value| Error::NonFiniteWeight { path, tensor, value, element: T::NAME })
    }

    /// [Reads](Self::read) `tensor`, and puts it on the device of `stream`.
    pub fn upload<T: Float, const R: usize>(
        &self,
        stream: &Stream,
        tensor: &str,
        shape: [usize; R],
    ) -> Result<Tensor<T, R>> {
        Ok(stream.upload(&self.read(tensor, &shape)?, shape)?)
    }
}

/// Fails with the first value that is not finite as `T`.
fn convert<Stored: Float, T: Float, const BYTES: usize>(
    bytes: &[u8],
    decode: impl Fn([u8; BYTES]) -> Stored,
) -> Result<Vec<T>, f32> {
    let round = |&element| {
        let value = decode(element).to_f32();
        Some(T::from_f32(value)).filter(|rounded| rounded.to_f32().is_finite()).ok_or(value)
    };
    bytes.as_chunks().0.iter().map(round).collect()
}

fn shard_names(index: &JsonFile) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let names: BTreeSet<String> = index.parse::<Index>()?.weight_map.into_values().collect();
    match names.iter().find(|name| Path::new(name).file_name() != Some(name.as_ref())) {
        Some(name) => Err(index.unsupported("weight_map", name, "the name of a file beside the index")),
        None => Ok(names),
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Checkpoint").field("path", &self.path).finish_non_exhaustive()
    }
}
