//! One safetensors file. Only its header stays in memory, so a model need not fit the host.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;

use safetensors::tensor::{Metadata, TensorInfo};

use crate::{Error, Result};

/// The header's length comes before the header, as a `u64`.
const HEADER_START: u64 = 8;
/// The format's own limit.
const LARGEST_HEADER: u64 = 100_000_000;

pub struct Shard {
    pub path: PathBuf,
    pub header: Metadata,
    data_start: u64,
}

impl Shard {
    /// Reads the header, and checks that the file is whole.
    pub fn open(path: PathBuf) -> Result<Self> {
        let unreadable = |cause| Error::Unreadable { path: path.clone(), cause };
        let malformed = |cause| Error::Malformed { path: path.clone(), cause };
        let mut file = File::open(&path).map_err(unreadable)?;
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
            let cause =
                format!("it is truncated or padded: its {size} bytes are not the size that its header gives");
            return Err(malformed(cause));
        }
        Ok(Self { path, header, data_start })
    }

    pub fn bytes(&self, tensor: &TensorInfo) -> Result<Vec<u8>> {
        let (start, end) = tensor.data_offsets;
        let read = |mut file: File| {
            file.seek(SeekFrom::Start(self.data_start + start as u64))?;
            read_exactly(&mut file, end - start)
        };
        File::open(&self.path)
            .and_then(read)
            .map_err(|cause| Error::Unreadable { path: self.path.clone(), cause })
    }
}

fn read_exactly(file: &mut File, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    file.read_exact(&mut bytes).map(|()| bytes)
}
