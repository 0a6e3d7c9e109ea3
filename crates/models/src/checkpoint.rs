//! Weights in the safetensors format.

use std::path::PathBuf;

use ferrokern::{Float, Stream, Tensor, bf16, f16};
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::{Error, ModelFiles, Result, files};

/// The header's length comes before the header, as a `u64`.
const HEADER_START: usize = size_of::<u64>();

/// A model's weights, in host memory. They may be stored as f32, f16 or bf16, and read as any of those.
pub struct Checkpoint {
    path: PathBuf,
    header: Metadata,
    bytes: Vec<u8>,
    data_start: usize,
}

impl Checkpoint {
    /// The name of the file that holds the weights.
    pub const FILE: &str = "model.safetensors";

    /// Reads the model's weights, and checks that the file is whole.
    pub fn open(files: &ModelFiles) -> Result<Self> {
        let path = files.require(Self::FILE)?;
        let bytes = files::read(&path)?;
        match SafeTensors::read_metadata(&bytes) {
            Ok((header_bytes, header)) => {
                Ok(Self { path, header, bytes, data_start: HEADER_START + header_bytes })
            }
            Err(error) => Err(Error::Malformed { path, cause: explain(&error, bytes.len()) }),
        }
    }

    /// The name and shape of each tensor of f32, f16 or bf16, in no fixed order.
    pub fn float_tensors(&self) -> impl Iterator<Item = (String, &[usize])> {
        let tensors = self.header.tensors().into_iter();
        tensors
            .filter(|(_, info)| matches!(info.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16))
            .map(|(name, info)| (name, &info.shape[..]))
    }

    /// The elements of `tensor`, rounded to `T`. It must have this `shape`, and be finite as `T`.
    pub fn read<T: Float>(&self, tensor: &str, shape: &[usize]) -> Result<Vec<T>> {
        let (path, tensor) = (self.path.clone(), tensor.to_owned());
        let Some(info) = self.header.info(&tensor) else {
            return Err(Error::MissingTensor { path, tensor });
        };
        if info.shape != shape {
            return Err(Error::TensorShape {
                path,
                tensor,
                found: info.shape.clone(),
                expected: shape.to_vec(),
            });
        }
        let bytes = &self.bytes[self.data_start..][info.data_offsets.0..info.data_offsets.1];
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

fn explain(error: &SafeTensorError, file_bytes: usize) -> String {
    match error {
        SafeTensorError::HeaderTooSmall | SafeTensorError::InvalidHeaderLength => {
            format!("it is truncated: it ends inside its header, after {file_bytes} bytes")
        }
        SafeTensorError::MetadataIncompleteBuffer => {
            format!(
                "it is truncated or padded: its {file_bytes} bytes are not the size that its header gives"
            )
        }
        SafeTensorError::HeaderTooLarge => {
            "it does not start as a safetensors file does (is it a Git LFS pointer?)".to_owned()
        }
        other => other.to_string(),
    }
}
