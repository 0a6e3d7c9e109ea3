//! One tensor in a file. It is read in pieces, so the host never holds all of it.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use ferrokern::Float;

use super::format::Format;
use crate::{Error, Result};

/// Enough to hide the start of a read and of a copy to the device.
const PIECE_ELEMENTS: usize = 1 << 20;

/// Its reader has checked that `bytes` lie in the file, and are as many as its shape and type take.
#[derive(Clone, Debug)]
pub struct Stored {
    pub path: Arc<Path>,
    /// The name in the file, which messages give.
    pub name: String,
    /// The outermost axis comes first.
    pub shape: Vec<usize>,
    /// The name of its type, which may be one that does not load.
    pub dtype: String,
    pub bytes: Range<u64>,
}

impl Stored {
    pub fn format(&self) -> Result<Format> {
        Format::named(&self.dtype).ok_or_else(|| self.unknown_type())
    }

    pub fn unknown_type(&self) -> Error {
        Error::Unsupported {
            path: self.path.to_path_buf(),
            name: self.name.clone(),
            found: format!("stored as {}", self.dtype),
            expected: Format::NAMES.to_owned(),
        }
    }

    /// Hands `take` the elements plus `shift`, in order and a piece at a time. They must be finite as `T`.
    pub fn read<T: Float>(&self, shift: Option<f32>, mut take: impl FnMut(&[T]) -> Result<()>) -> Result<()> {
        let (format, mut values, mut rounded) = (self.format()?, Vec::new(), Vec::new());
        let mut pieces = self.pieces(format.bytes(PIECE_ELEMENTS))?;
        while let Some(bytes) = pieces.next()? {
            values.clear();
            format.decode(bytes, &mut values);
            if let Some(shift) = shift {
                values.iter_mut().for_each(|value| *value += shift);
            }
            rounded.clear();
            rounded.extend(values.iter().map(|&value| T::from_f32(value)));
            if let Some(index) = rounded.iter().position(|it| !it.to_f32().is_finite()) {
                let (path, tensor) = (self.path.to_path_buf(), self.name.clone());
                return Err(Error::NonFiniteWeight { path, tensor, value: values[index], element: T::NAME });
            }
            take(&rounded)?;
        }
        Ok(())
    }

    /// Whether `other` has the same type, shape and bytes.
    pub fn equals(&self, other: &Self) -> Result<bool> {
        if (&self.dtype, &self.shape) != (&other.dtype, &other.shape) {
            return Ok(false);
        }
        let (mut ours, mut theirs) = (self.pieces(PIECE_ELEMENTS)?, other.pieces(PIECE_ELEMENTS)?);
        while let Some(piece) = ours.next()? {
            if Some(piece) != theirs.next()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn pieces(&self, piece_bytes: usize) -> Result<Pieces<'_>> {
        let open = |mut file: File| file.seek(SeekFrom::Start(self.bytes.start)).map(|_| file);
        let file = File::open(&self.path).and_then(open).map_err(|cause| self.unreadable(cause))?;
        let left = self.bytes.end - self.bytes.start;
        Ok(Pieces { tensor: self, file, left, buffer: vec![0; left.min(piece_bytes as u64) as usize] })
    }

    fn unreadable(&self, cause: io::Error) -> Error {
        Error::Unreadable { path: self.path.to_path_buf(), cause }
    }
}

struct Pieces<'a> {
    tensor: &'a Stored,
    file: File,
    left: u64,
    buffer: Vec<u8>,
}

impl Pieces<'_> {
    fn next(&mut self) -> Result<Option<&[u8]>> {
        self.buffer.truncate(self.left.try_into().unwrap_or(usize::MAX));
        self.file.read_exact(&mut self.buffer).map_err(|cause| self.tensor.unreadable(cause))?;
        self.left -= self.buffer.len() as u64;
        Ok(Some(&self.buffer[..]).filter(|piece| !piece.is_empty()))
    }
}
