//! A model's weights on disk, by name.

mod cut;
mod format;
mod matrix;
mod quantized;
mod safetensors;
mod scheme;
mod stacks;
mod stored;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

pub(crate) use cut::{Axis, Cut};
use ferrokern::{Float, Stream, Tensor};
pub(crate) use format::gguf_names;
pub(crate) use matrix::QuantizedMatrix;
pub(crate) use scheme::{MXFP4_BLOCK, Scheme};
pub(crate) use stacks::Stack;
pub(crate) use stored::Stored;

use crate::{Error, ModelFiles, Result, names};

/// A model's weights, in safetensors or GGUF, in one file or several. Those of f32, f16 or bf16 may be read as
/// any of the three. A [`Loader`](crate::decoder::Loader) also takes quantized matrices.
pub struct Checkpoint {
    /// The one file, or the index.
    path: PathBuf,
    tensors: BTreeMap<String, Entry>,
    /// How a safetensors checkpoint stores its quantized matrices.
    schemes: Vec<Scheme>,
    /// The weights of which only a part is read, each by a pattern of names.
    cuts: Vec<(String, Cut)>,
}

struct Entry {
    stored: Stored,
    /// What is added to each element that is read.
    shift: Option<f32>,
    is_used: AtomicBool,
}

impl Checkpoint {
    /// The name of the file that holds the weights.
    pub const FILE: &str = "model.safetensors";
    /// The name of the file that lists the shards of a model without a [`FILE`](Self::FILE).
    pub const INDEX: &str = "model.safetensors.index.json";

    /// Finds the model's weights, and checks that each file is whole.
    pub fn open(files: &ModelFiles) -> Result<Self> {
        let (path, tensors) = match files.gguf()? {
            Some(gguf) => (gguf.path().to_owned(), gguf.tensors.clone()),
            None => safetensors::open(files)?,
        };
        let tensors = tensors.into_iter().map(|stored| Entry { stored, shift: None, is_used: false.into() });
        Ok(Self {
            tensors: by_name(&path, tensors, str::to_owned)?,
            path,
            schemes: Vec::new(),
            cuts: Vec::new(),
        })
    }

    pub(crate) fn with_schemes(self, schemes: Vec<Scheme>) -> Self {
        Self { schemes, ..self }
    }

    /// Whether any of its matrices may be quantized.
    pub(crate) fn is_quantized(&self) -> bool {
        !self.schemes.is_empty() || self.tensors.values().any(|it| format::blocks(&it.stored.dtype).is_some())
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The bytes of all its tensors. For those that are cut, it is an estimate of the part's.
    pub(crate) fn size(&self) -> u64 {
        let size = |(name, entry): (&String, &Entry)| {
            let module = name.rsplit_once('.').map_or("", |(module, _)| module);
            let cut = self.cut_of(&format!("{module}.weight"));
            entry.stored.size() / cut.map_or(1, |cut| cut.len.checked_div(cut.part.len()).unwrap_or(1)) as u64
        };
        self.tensors.iter().map(size).sum()
    }

    /// Gives each tensor the name that `rename` makes of its stored one, so that a model asks for one spelling.
    pub(crate) fn renamed(self, rename: impl Fn(&str) -> String) -> Result<Self> {
        Ok(Self { tensors: by_name(&self.path, self.tensors.into_values(), rename)?, ..self })
    }

    /// Leaves out the tensors that fit one of `patterns`.
    pub(crate) fn without(mut self, patterns: &[&str]) -> Self {
        self.drop_where(|name| names::fits_any(name, patterns));
        self
    }

    /// Leaves out the tensors whose names `is_dropped` holds for.
    pub(crate) fn drop_where(&mut self, is_dropped: impl Fn(&str) -> bool) {
        self.tensors.retain(|name, _| !is_dropped(name));
    }

    /// Adds `shift` to the tensors that fit `pattern`, before they are rounded.
    pub(crate) fn shift(&mut self, pattern: &str, shift: f32) {
        let fitting = self.tensors.iter_mut().filter(|(name, _)| names::fits(name, pattern));
        fitting.for_each(|(_, tensor)| tensor.shift = Some(shift));
    }

    /// Makes each weight that fits `pattern` look like that part of itself, in whichever tensors it is stored.
    pub(crate) fn cut(&mut self, pattern: String, cut: Cut) {
        self.cuts.push((pattern, cut));
    }

    fn cut_of(&self, name: &str) -> Option<&Cut> {
        self.cuts.iter().find(|(pattern, _)| names::fits(name, pattern)).map(|(_, cut)| cut)
    }

    /// Whether `table` can serve as `head` too, in a model that is configured to tie them.
    ///
    /// As in transformers, either one alone serves as both, and a stored head that differs is kept.
    pub(crate) fn tie(&mut self, table: &str, head: &str) -> Result<bool> {
        if let (Some(table), Some(head)) = (self.tensors.get(table), self.tensors.get(head))
            && !table.stored.equals(&head.stored)?
        {
            return Ok(false);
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
        let tensors: Vec<_> = unknown.map(|(_, tensor)| tensor.stored.name.clone()).collect();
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
            .filter(|(_, tensor)| tensor.stored.format().is_ok())
            .map(|(name, tensor)| (name.clone(), &tensor.stored.shape[..]))
    }

    /// The elements of `tensor`, rounded to `T`. It must have this `shape`, and be finite as `T`.
    pub fn read<T: Float>(&self, tensor: &str, shape: &[usize]) -> Result<Vec<T>> {
        let mut elements = Vec::new();
        let (stored, shift) = self.find_floats(tensor, shape)?;
        stored.read(shift, |piece| {
            elements.extend_from_slice(piece);
            Ok(())
        })?;
        Ok(elements)
    }

    /// The positive scales in `tensor`: one for each of `heads` or one for all, in any shape.
    pub(crate) fn read_scales(&self, tensor: &str, heads: usize) -> Result<Vec<f32>> {
        let stored = self.tensors.get(tensor).map(|tensor| &tensor.stored.shape[..]);
        let fitting = stored.filter(|shape| [1, heads].contains(&shape.iter().product()));
        self.read_positive(tensor, fitting.unwrap_or(&[heads]))
    }

    /// [Reads](Self::read) a `tensor` of scales or divisors.
    pub(crate) fn read_positive(&self, tensor: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let scales = self.read::<f32>(tensor, shape)?;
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

    /// [Reads](Self::read) `tensor` onto the device of `stream`. The host holds only a few megabytes of it at a time.
    pub fn upload<T: Float, const R: usize>(
        &self,
        stream: &Stream,
        tensor: &str,
        shape: [usize; R],
    ) -> Result<Tensor<T, R>> {
        self.upload_stacked(stream, &[(tensor, shape)], |_| ())
    }

    /// The same for `parts` that differ only in their first axis, along which it joins them. It tells `progress` how
    /// many bytes each piece had.
    pub(crate) fn upload_stacked<T: Float, const R: usize>(
        &self,
        stream: &Stream,
        parts: &[(&str, [usize; R])],
        progress: impl Fn(u64),
    ) -> Result<Tensor<T, R>> {
        // All shapes are checked first, so that only sizes which the files hold are allocated.
        let found = parts
            .iter()
            .map(|(tensor, shape)| self.find_floats(tensor, shape))
            .collect::<Result<Vec<_>>>()?;
        let shape = std::array::from_fn(|axis| match axis {
            0 => parts.iter().fold(0usize, |rows, (_, shape)| rows.saturating_add(shape[0])),
            _ => parts.first().map_or(0, |(_, shape)| shape[axis]),
        });
        let (mut stacked, mut end) = (stream.zeros(shape)?, 0);
        let len = shape.iter().product();
        for (stored, shift) in found {
            stored.read(shift, |piece| {
                end += piece.len();
                stream.write(stacked.view_mut().reshape([len])?.slice(0, end - piece.len()..end)?, piece)?;
                progress(stored.format()?.bytes(piece.len()) as u64);
                Ok(())
            })?;
        }
        Ok(stacked)
    }

    /// What is to be read of `tensor`, and its shift.
    fn find_floats(&self, tensor: &str, shape: &[usize]) -> Result<(Stored, Option<f32>)> {
        let cut = self.cut_of(tensor);
        let whole = cut.map_or_else(|| shape.to_vec(), |cut| cut.whole(shape));
        let Entry { stored, shift, .. } = self.find(tensor, &whole)?;
        stored.format()?;
        Ok((cut.map_or_else(|| stored.clone(), |cut| cut.floats(stored)), *shift))
    }

    /// Marks `tensor` as used. It must have this `shape`.
    fn find(&self, tensor: &str, shape: &[usize]) -> Result<&Entry> {
        let Some(entry @ Entry { stored, is_used, .. }) = self.tensors.get(tensor) else {
            return Err(Error::MissingTensor { path: self.path.clone(), tensor: tensor.to_owned() });
        };
        is_used.store(true, Ordering::Relaxed);
        if stored.shape != shape {
            return Err(Error::TensorShape {
                path: stored.path.to_path_buf(),
                tensor: stored.name.clone(),
                found: stored.shape.clone(),
                expected: shape.to_vec(),
            });
        }
        Ok(entry)
    }
}

/// Refuses two tensors of one name, since only one could be used.
fn by_name(
    path: &Path,
    tensors: impl Iterator<Item = Entry>,
    rename: impl Fn(&str) -> String,
) -> Result<BTreeMap<String, Entry>> {
    let mut by_name = BTreeMap::new();
    for tensor in tensors {
        let name = tensor.stored.name.clone();
        if let Some(other) = by_name.insert(rename(&name), tensor) {
            let cause = format!("it has one tensor twice, as `{}` and as `{name}`", other.stored.name);
            return Err(Error::Malformed { path: path.to_owned(), cause });
        }
    }
    Ok(by_name)
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Checkpoint").field("path", &self.path).finish_non_exhaustive()
    }
}
