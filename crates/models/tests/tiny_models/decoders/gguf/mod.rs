//! Models in GGUF, from the files that `tests/fixtures/make_gguf.py` had llama.cpp's converter write.

mod errors;
mod models;
mod quantized;

use std::fs;
use std::path::{Path, PathBuf};

use ferrokern::{Arch, Device, Float};
use ferrokern_models::{Generator, ModelFiles, Result};
use gguf_rs_lib::format::{GGUFHeader, Metadata, MetadataArray, MetadataValue, TensorInfo};
use tempfile::TempDir;

use super::fixtures;

const ALIGNMENT: usize = 32;
const BLOCKS: &str = "../quantized/blocks.gguf";
const MISTRAL: [&str; 2] = ["mistral-00001-of-00002.gguf", "mistral-00002-of-00002.gguf"];

fn fixture(name: &str) -> PathBuf {
    fixtures::path("converted").join(name)
}

fn load<T: Float>(path: &Path) -> Result<Generator<T>> {
    Generator::load(&ModelFiles::open(path)?, &Device::simulated(Arch::Sm80).stream()?)
}

/// A fixture, taken apart to be edited.
struct Edited {
    metadata: Metadata,
    tensors: Vec<TensorInfo>,
    data: Vec<u8>,
    folder: TempDir,
}

impl Edited {
    fn new(name: &str) -> Self {
        let bytes = fs::read(fixture(name)).unwrap();
        let rest = &mut &bytes[..];
        let header = GGUFHeader::read_from(rest).unwrap();
        let metadata = Metadata::read_from(rest, header.metadata_kv_count).unwrap();
        let tensors = (0..header.tensor_count).map(|_| TensorInfo::read_from(rest).unwrap()).collect();
        let data = bytes[(bytes.len() - rest.len()).next_multiple_of(ALIGNMENT)..].to_vec();
        Self { metadata, tensors, data, folder: TempDir::new().unwrap() }
    }

    fn set(mut self, key: &str, value: MetadataValue) -> Self {
        self.metadata.insert(key.into(), value);
        self
    }

    fn unset(mut self, key: &str) -> Self {
        self.metadata.remove(key).unwrap();
        self
    }

    fn tensor(mut self, name: &str, edit: impl FnOnce(&mut TensorInfo)) -> Self {
        edit(self.tensors.iter_mut().find(|tensor| tensor.name == name).unwrap());
        self
    }

    /// The crate's writer would refuse a faulty tensor.
    fn bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        GGUFHeader::new(self.tensors.len() as u64, self.metadata.len() as u64).write_to(&mut bytes).unwrap();
        self.metadata.write_to(&mut bytes).unwrap();
        for TensorInfo { name, dimensions, tensor_type, offset, .. } in &self.tensors {
            bytes.extend((name.len() as u64).to_le_bytes().into_iter().chain(name.bytes()));
            bytes.extend((dimensions.len() as u32).to_le_bytes());
            bytes.extend(dimensions.iter().flat_map(|size| size.to_le_bytes()));
            bytes.extend(tensor_type.to_le_bytes().into_iter().chain(offset.to_le_bytes()));
        }
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        [&bytes[..], &self.data].concat()
    }

    fn write(&self, name: &str, bytes: &[u8]) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::write(&path, bytes).unwrap();
        path
    }

    fn save(&self) -> PathBuf {
        self.write("edited.gguf", &self.bytes())
    }

    fn load(&self) -> Result<Generator<f32>> {
        load(&self.save())
    }
}

fn string(text: &str) -> MetadataValue {
    MetadataValue::String(text.into())
}

fn list(values: impl IntoIterator<Item = MetadataValue>) -> MetadataValue {
    let values = Vec::from_iter(values);
    MetadataValue::Array(MetadataArray::new(values[0].value_type(), values).unwrap().into())
}
