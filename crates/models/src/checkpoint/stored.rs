//! One tensor in a file. Floats are read in pieces, so the host never holds all of them.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Take};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytemuck::Pod;
use ferrokern::Float;

use super::format::{self, Format};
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
    /// Set if only some of `bytes` are meant.
    pub runs: Option<Runs>,
}

/// The first `len` bytes of every `stride`. The last run ends where the tensor's bytes do.
#[derive(Clone, Copy, Debug)]
pub struct Runs {
    len: u64,
    stride: u64,
}

impl Stored {
    pub fn format(&self) -> Result<Format> {
        Format::named(&self.dtype).ok_or_else(|| self.wrong_type(Format::NAMES))
    }

    /// Refuses a type of GGUF that no tensor may have.
    pub fn check_gguf_type(&self) -> Result<()> {
        let is_known = Format::named(&self.dtype).is_some() || format::blocks(&self.dtype).is_some();
        if is_known { Ok(()) } else { Err(self.wrong_type(format::gguf_names())) }
    }

    pub fn wrong_type(&self, expected: impl Display) -> Error {
        self.unsupported(format!("stored as {}", self.dtype), expected)
    }

    pub fn unsupported(&self, found: impl Display, expected: impl Display) -> Error {
        let (found, expected) = (found.to_string(), expected.to_string());
        Error::Unsupported { path: self.path.to_path_buf(), name: self.name.clone(), found, expected }
    }

    pub fn size(&self) -> u64 {
        let span = self.bytes.end - self.bytes.start;
        self.runs.map_or(span, |Runs { len, stride }| span.div_ceil(stride) * len)
    }

    /// Takes a whole tensor as `rows` of `entries` that have one size, and keeps that `part` of each row.
    pub fn part(&self, rows: usize, entries: usize, part: Range<usize>) -> Self {
        let shape = vec![rows, part.len()];
        if self.size() == 0 {
            return Self { shape, ..self.clone() };
        }
        let stride = self.size() / rows as u64;
        let [start, end] = [part.start, part.end].map(|entry| entry as u64 * (stride / entries as u64));
        let bytes = self.bytes.start + start..self.bytes.end - (stride - end);
        Self { shape, bytes, runs: (rows > 1).then_some(Runs { len: end - start, stride }), ..self.clone() }
    }

    /// Its bytes as they are stored, at once. The last `E` is padded with zeros.
    pub fn read_whole<E: Pod>(&self) -> Result<Vec<E>> {
        let mut elements = vec![E::zeroed(); (self.size() as usize).div_ceil(size_of::<E>())];
        let bytes = &mut bytemuck::cast_slice_mut(&mut elements)[..self.size() as usize];
        self.open()?.read_exact(bytes).map_err(|cause| self.unreadable(cause))?;
        Ok(elements)
    }

    pub fn is_all_zeros(&self) -> Result<bool> {
        let mut pieces = self.pieces(PIECE_ELEMENTS)?;
        while let Some(piece) = pieces.next()? {
            if piece.iter().any(|&byte| byte != 0) {
                return Ok(false);
            }
        }
        Ok(true)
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

    fn open(&self) -> Result<Reader> {
        let seek = |mut file: File| file.seek(SeekFrom::Start(self.bytes.start)).map(|_| file);
        let file = File::open(&self.path).and_then(seek).map_err(|cause| self.unreadable(cause))?;
        let runs = self.runs.unwrap_or(Runs { len: self.size(), stride: self.size() });
        Ok(Reader { file: BufReader::new(file).take(runs.len), runs })
    }

    fn pieces(&self, piece_bytes: usize) -> Result<Pieces<'_>> {
        let (file, left) = (self.open()?, self.size());
        Ok(Pieces { tensor: self, file, left, buffer: vec![0; left.min(piece_bytes as u64) as usize] })
    }

    fn unreadable(&self, cause: io::Error) -> Error {
        Error::Unreadable { path: self.path.to_path_buf(), cause }
    }
}

/// Skips the gaps between runs.
struct Reader {
    /// Limited to the rest of a run. The buffer spares short runs a call to the system each.
    file: Take<BufReader<File>>,
    runs: Runs,
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.file.limit() == 0 {
            self.file.get_mut().seek_relative((self.runs.stride - self.runs.len) as i64)?;
            self.file.set_limit(self.runs.len);
        }
        self.file.read(buffer)
    }
}

struct Pieces<'a> {
    tensor: &'a Stored,
    file: Reader,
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
