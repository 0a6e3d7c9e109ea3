//! The tensors that safetensors files list in their headers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;

use super::{Checkpoint, Stored};
use crate::{Error, JsonFile, ModelFiles, Result};

/// The header's length comes before the header, as a `u64`.
const HEADER_START: u64 = 8;
/// The format's own limit.
const LARGEST_HEADER: u64 = 100_000_000;

/// The one file or the index, and the tensors of all shards.
pub fn open(files: &ModelFiles) -> Result<(PathBuf, Vec<Stored>)> {
    if let Some(path) = files.find("adapter_config.json")? {
        return Err(Error::Adapter { path });
    }
    if let Some(path) = files.find(Checkpoint::FILE)? {
        return tensors(&path).map(|tensors| (path, tensors));
    }
    let Some(index) = files.optional_json(Checkpoint::INDEX)? else {
        return Err(Error::MissingFile { place: files.to_string(), file: Checkpoint::FILE.to_owned() });
    };
    let mut all = Vec::new();
    for name in shard_names(&index)? {
        all.append(&mut tensors(&files.require(&name)?)?);
    }
    Ok((index.path().to_owned(), all))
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

/// Reads the header, and checks that the file is whole.
fn tensors(path: &Path) -> Result<Vec<Stored>> {
    let unreadable = |cause| Error::Unreadable { path: path.to_owned(), cause };
    let malformed = |cause| Error::Malformed { path: path.to_owned(), cause };
    let mut file = File::open(path).map_err(unreadable)?;
    let size = file.metadata().map_err(unreadable)?.len();
    let mut read = |len: u64| match read_exactly(&mut file, len as usize) {
        Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {
            Err(malformed(format!("it is truncated: it ends inside its header, after {size} bytes")))
        }
        outcome => outcome.map_err(unreadable),
    };
    let header_bytes = u64::from_le_bytes(read(HEADER_START)?.try_into().expect("eight bytes were read"));
    if header_bytes > LARGEST_HEADER {
        return Err(malformed(
            "it does not start as a safetensors file does (is it a Git LFS pointer?)".into(),
        ));
    }
    let header: Metadata = serde_json::from_slice(&read(header_bytes)?)
        .map_err(|cause| malformed(format!("its header is invalid: {cause}")))?;
    let data_start = HEADER_START + header_bytes;
    if data_start.checked_add(header.data_len() as u64) != Some(size) {
        let ends = header.tensors().into_iter().map(|(name, info)| (info.data_offsets.1 as u64, name));
        return Err(malformed(match ends.filter(|(end, _)| *end > size - data_start).min() {
            Some((_, name)) => format!("it is truncated: its {size} bytes end before tensor {name} does"),
            None => format!("it is padded: its {size} bytes go on after its last tensor"),
        }));
    }
    let path = Arc::<Path>::from(path);
    let stored = |(name, info): (_, &TensorInfo)| Stored {
        path: path.clone(),
        name,
        shape: info.shape.clone(),
        dtype: info.dtype.to_string(),
        bytes: data_start + info.data_offsets.0 as u64..data_start + info.data_offsets.1 as u64,
        runs: None,
    };
    Ok(header.tensors().into_iter().map(stored).collect())
}

fn read_exactly(file: &mut File, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    file.read_exact(&mut bytes).map(|()| bytes)
}
