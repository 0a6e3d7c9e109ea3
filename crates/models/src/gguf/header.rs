//! What comes before the data in one GGUF file: its metadata, and where its tensors are.

use std::fs::File;
use std::io::{BufReader, ErrorKind, Read, Seek};
use std::path::Path;
use std::sync::Arc;

use gguf_rs_lib::GGUFError;
use gguf_rs_lib::format::{
    GGUF_MAGIC, GGUF_MAX_DIMENSIONS, GGUF_MAX_TENSOR_COUNT, GGUF_MAX_TENSOR_NAME_LENGTH, GGUFTensorType,
    Metadata, MetadataValue, TensorInfo,
};
use serde_json::{Map, Number, Value};

use crate::checkpoint::{Stored, gguf_names};
use crate::{Error, Result};

pub struct Header {
    pub metadata: Map<String, Value>,
    pub tensors: Vec<Stored>,
}

impl Header {
    /// Reads it, and checks that the file holds each tensor.
    pub fn read(path: &Path) -> Result<Self> {
        let unreadable = |cause| Error::Unreadable { path: path.to_owned(), cause };
        let file = File::open(path).map_err(unreadable)?;
        let size = file.metadata().map_err(unreadable)?.len();
        let mut reader = Reader { path: path.into(), file: BufReader::new(file), size };

        let [tensor_count, key_count] = reader.counts()?;
        let metadata = Metadata::read_from(&mut reader.file, key_count);
        let metadata = metadata.map_err(|cause| reader.fault("its metadata", cause))?;
        let alignment =
            metadata.tensor_alignment().map_err(|cause| reader.fault("its metadata", cause))? as u64;
        let infos = (0..tensor_count).map(|_| reader.tensor_info()).collect::<Result<Vec<_>>>()?;

        let data_start = reader.file.stream_position().map_err(unreadable)?.next_multiple_of(alignment);
        let tensors = infos.into_iter().map(|info| reader.locate(info, data_start, alignment));
        let mut tensors = tensors.collect::<Result<Vec<_>>>()?;
        tensors.sort_by_key(|tensor| (tensor.bytes.start, tensor.bytes.end));
        if let Some([a, b]) = tensors.array_windows().find(|[a, b]| a.bytes.end > b.bytes.start) {
            return Err(reader.malformed(format!("the tensors `{}` and `{}` overlap", a.name, b.name)));
        }
        Ok(Self {
            metadata: metadata.data.into_iter().map(|(key, value)| (key, json(value))).collect(),
            tensors,
        })
    }
}

/// The crate's own reader takes only version 3, and its errors do not name the tensor.
struct Reader {
    path: Arc<Path>,
    file: BufReader<File>,
    size: u64,
}

impl Reader {
    /// Those of the tensors and of the keys.
    fn counts(&mut self) -> Result<[u64; 2]> {
        if u32::from_le_bytes(self.bytes()?) != GGUF_MAGIC {
            return Err(
                self.malformed("it does not start as a GGUF file does (is it a Git LFS pointer?)".into())
            );
        }
        // Version 3 only added big-endian files, whose version reads as a large number here.
        let version = u32::from_le_bytes(self.bytes()?);
        if !(2..=3).contains(&version) {
            let (path, expected) = (self.path.to_path_buf(), "2 or 3, in a little-endian file".to_owned());
            return Err(Error::Unsupported {
                path,
                name: "version".into(),
                found: version.to_string(),
                expected,
            });
        }
        match [self.u64()?, self.u64()?] {
            [tensors, _] if tensors > GGUF_MAX_TENSOR_COUNT => {
                Err(self.malformed(format!("it claims to have {tensors} tensors")))
            }
            counts => Ok(counts),
        }
    }

    fn tensor_info(&mut self) -> Result<TensorInfo> {
        let len = self.u64()?;
        if len > GGUF_MAX_TENSOR_NAME_LENGTH as u64 {
            return Err(self.malformed(format!("the name of a tensor claims to have {len} bytes")));
        }
        let mut name = vec![0; len as usize];
        self.fill(&mut name)?;
        let name = String::from_utf8_lossy(&name).escape_debug().to_string();
        let rank = u32::from_le_bytes(self.bytes()?);
        if rank as usize > GGUF_MAX_DIMENSIONS {
            return Err(self.malformed(format!("`{name}` claims to have {rank} axes")));
        }
        let sizes = (0..rank).map(|_| self.u64()).collect::<Result<_>>()?;
        Ok(TensorInfo::new(name, sizes, u32::from_le_bytes(self.bytes()?), self.u64()?))
    }

    fn locate(&self, info: TensorInfo, data_start: u64, alignment: u64) -> Result<Stored> {
        let (name, size) = (&info.name, self.size);
        let mut stored = Stored {
            path: self.path.clone(),
            name: name.clone(),
            // GGUF lists the innermost axis first.
            shape: info.dimensions.iter().rev().map(|&size| size.try_into().unwrap_or(usize::MAX)).collect(),
            dtype: format!("type {}", info.tensor_type),
            bytes: 0..0,
            runs: None,
        };
        let Ok(dtype) = GGUFTensorType::from_u32(info.tensor_type) else {
            return Err(stored.wrong_type(gguf_names()));
        };
        info.validate().map_err(|cause| self.fault(&format!("`{name}`"), cause))?;
        if !info.offset.is_multiple_of(alignment) {
            return Err(self.malformed(format!("the offset of `{name}` is no multiple of {alignment}")));
        }
        let start = data_start.saturating_add(info.offset);
        let len = dtype.checked_calculate_size(info.element_count()).unwrap_or(u64::MAX);
        (stored.dtype, stored.bytes) = (dtype.name().to_owned(), start..start.saturating_add(len));
        if stored.bytes.end > size {
            return Err(
                self.malformed(format!("it is truncated: `{name}` does not end within its {size} bytes"))
            );
        }
        Ok(stored)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.file.read_exact(bytes).map_err(|cause| self.fault("its header", cause.into()))
    }

    fn fault(&self, place: &str, cause: GGUFError) -> Error {
        match cause {
            GGUFError::Io(cause) if cause.kind() == ErrorKind::UnexpectedEof => {
                self.malformed(format!("it is truncated: it ends inside {place}, after {} bytes", self.size))
            }
            GGUFError::Io(cause) => Error::Unreadable { path: self.path.to_path_buf(), cause },
            cause => self.malformed(format!("in {place}: {cause}")),
        }
    }

    fn malformed(&self, cause: String) -> Error {
        Error::Malformed { path: self.path.to_path_buf(), cause }
    }
}

fn json(value: MetadataValue) -> Value {
    // As null, a float that JSON lacks would pass for a missing setting.
    let float = |value: f64| Number::from_f64(value).map_or_else(|| value.to_string().into(), Value::Number);
    match value {
        MetadataValue::U8(value) => value.into(),
        MetadataValue::I8(value) => value.into(),
        MetadataValue::U16(value) => value.into(),
        MetadataValue::I16(value) => value.into(),
        MetadataValue::U32(value) => value.into(),
        MetadataValue::I32(value) => value.into(),
        MetadataValue::U64(value) => value.into(),
        MetadataValue::I64(value) => value.into(),
        MetadataValue::F32(value) => float(value.into()),
        MetadataValue::F64(value) => float(value),
        MetadataValue::Bool(value) => value.into(),
        MetadataValue::String(value) => value.into(),
        MetadataValue::Array(array) => array.values.into_iter().map(json).collect(),
    }
}
