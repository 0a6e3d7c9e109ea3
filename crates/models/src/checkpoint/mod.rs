//! Weights in the safetensors format.

mod shard;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use ferrokern::{Float, Stream, Tensor, bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use serde::Deserialize;
use shard::Shard;

use crate::{Error, JsonFile, ModelFiles, Result, names};

/// A model's weights, in one file or several. They may be stored as f32, f16 or bf16, and read as any of those.
pub struct Checkpoint {
    /// The one file, or the index.
    path: PathBuf,
    shards: Vec<Shard>,
    tensors: BTreeMap<String, Stored>,
}

struct Stored {
    /// The name in the file, which messages give.
    name: String,
    shard: usize,
    info: TensorInfo,
    is_used: AtomicBool,
}

impl Checkpoint {
    /// The name of the file that holds the weights.
    pub const FILE: &str = "model.safetensors";
    /// The name of the file that lists the shards of a model without a [`FILE`](Self::FILE).
    pub const INDEX: &str = "model.safetensors.index.json";

    /// Finds the model's weights, and checks that each file is whole.
    pub fn open(files: &ModelFiles) -> Result<Self> {
        if let Some(path) = files.find("adapter_config.json")? {
            return Err(Error::Adapter { path });
        }
        let (path, shards) = if let Some(path) = files.find(Self::FILE)? {
            (path.clone(), vec![Shard::open(path)?])
        } else if let Some(index) = files.optional_json(Self::INDEX)? {
            let shards = shard_names(&index)?.into_iter().map(|name| Shard::open(files.require(&name)?));
            (index.path().to_owned(), shards.collect::<Result<_>>()?)
        } else {
            return Err(Error::MissingFile { place: files.to_string(), file: Self::FILE.to_owned() });
        };
        let tensors = shards.iter().enumerate().flat_map(|(shard, file)| {
            let stored = move |(name, info): (_, &TensorInfo)| Stored {
                name,
                shard,
                info: info.clone(),
                is_used: false.into(),
            };
            file.header.tensors().into_iter().map(stored)
        });
        Ok(Self { tensors: by_name(&path, tensors, str::to_owned)?, path, shards })
    }

    /// Gives each tensor the name that `rename` makes of its stored one, so that a model asks for one spelling.
    pub(crate) fn renamed(self, rename: impl Fn(&str) -> String) -> Result<Self> {
        Ok(Self { tensors: by_name(&self.path, self.tensors.into_values(), rename)?, ..self })
    }

    /// Leaves out the tensors that fit one of `patterns`.
    pub(crate) fn without(mut self, patterns: &[&str]) -> Self {
        self.tensors.retain(|name, _| !names::fits_any(name, patterns));
        self
    }

    /// Whether `table` can serve as `head` too, in a model that is configured to tie them.
    ///
    /// As in transformers, either one alone serves as both, and a stored head that differs is kept.
    pub(crate) fn tie(&mut self, table: &str, head: &str) -> Result<bool> {
        if let (Some(table), Some(head)) = (self.tensors.get(table), self.tensors.get(head)) {
            let bytes = |tensor: &Stored| self.shards[tensor.shard].bytes(&tensor.info);
            let is_alike = (table.info.dtype, &table.info.shape) == (head.info.dtype, &head.info.shape);
            if !is_alike || bytes(table)? != bytes(head)? {
                return Ok(false);
            }
        }
        if let Some(head) = self.tensors.remove(head) {
            self.tensors.entry(table.to_owned()).or_insert(head);
        }
        Ok(true)
    }

    /// Refuses the tensors that were never read, except those that fit one of the `harmless` patterns.
    pub(crate) fn finish(&self, harmless: &[&str]) -> Result<()> {
        let unknown = self.tensors.iter().filter(|(name, tensor)| {
            !tensor.is_used.load(Ordering::Relaxed) && !names::fits_any(name, harmless)
        });
        let tensors: Vec<_> = unknown.map(|(_, tensor)| tensor.name.clone()).collect();
        if tensors.is_empty() {
            Ok(())
        } else {
            Err(Error::UnknownTensors { path: self.path.clone(), tensors })
        }
    }

    /// Whether it has a tensor of this name.
    pub fn contains(&self, tensor: &str) -> bool {
        self.tensors.contains_key(tensor)
    }

    /// The name and shape of each tensor of f32, f16 or bf16.
    pub fn float_tensors(&self) -> impl Iterator<Item = (String, &[usize])> {
        self.tensors
            .iter()
            .filter(|(_, tensor)| matches!(tensor.info.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16))
            .map(|(name, tensor)| (name.clone(), &tensor.info.shape[..]))
    }

    /// The elements of `tensor`, rounded to `T`. It must have this `shape`, and be finite as `T`.
    pub fn read<T: Float>(&self, tensor: &str, shape: &[usize]) -> Result<Vec<T>> {
        let Some(Stored { name, shard, info, is_used }) = self.tensors.get(tensor) else {
            return Err(Error::MissingTensor { path: self.path.clone(), tensor: tensor.to_owned() });
        };
        is_used.store(true, Ordering::Relaxed);
        let shard = &self.shards[*shard];
        let (path, tensor) = (shard.path.clone(), name.clone());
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

    /// The positive scales in `tensor`: one for each of `heads` or one for all, in any shape.
    pub(crate) fn read_scales(&self, tensor: &str, heads: usize) -> Result<Vec<f32>> {
        let stored = self.tensors.get(tensor).map(|tensor| &tensor.info.shape[..]);
        let fitting = stored.filter(|shape| [1, heads].contains(&shape.iter().product()));
        let scales = self.read::<f32>(tensor, fitting.unwrap_or(&[heads]))?;
        match scales.iter().find(|&&scale| scale < f32::MIN_POSITIVE) {
            None => Ok(scales),
            Some(scale) => Err(Error::Unsupported {
                path: self.path.clone(),
                name: tensor.to_owned(),
                found: scale.to_string(),
                expected: "a scale above 0".to_owned(),
            }),
        }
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

/// Refuses two tensors of one name, since only one could be used.
fn by_name(
    path: &Path,
    tensors: impl Iterator<Item = Stored>,
    rename: impl Fn(&str) -> String,
) -> Result<BTreeMap<String, Stored>> {
    let mut by_name = BTreeMap::new();
    for tensor in tensors {
        let name = tensor.name.clone();
        if let Some(other) = by_name.insert(rename(&name), tensor) {
            let cause = format!("it has one tensor twice, as `{}` and as `{name}`", other.name);
            return Err(Error::Malformed { path: path.to_owned(), cause });
        }
    }
    Ok(by_name)
}

/// Fails with the first value that is not finite as `T`.
fn convert<S: Float, T: Float, const BYTES: usize>(
    bytes: &[u8],
    decode: impl Fn([u8; BYTES]) -> S,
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
