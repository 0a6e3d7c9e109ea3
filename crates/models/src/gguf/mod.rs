//! A model in GGUF, in one file or several: its metadata as [`Settings`], and the list of its tensors.

mod header;
pub mod parts;

use std::fmt;
use std::path::{Path, PathBuf};

use header::Header;
use serde_json::{Map, Value};

use crate::checkpoint::Stored;
use crate::files::Settings;
use crate::{Error, Result, names};

/// Keys that say where a file came from. The readers of `split.` and `tokenizer.` answer for those.
const HARMLESS: &[&str] = &["general.*", "mradermacher.*", "quantize.*", "split.*", "tokenizer.*"];

pub struct Gguf {
    /// The first part, which has the metadata.
    path: PathBuf,
    metadata: Map<String, Value>,
    pub tensors: Vec<Stored>,
}

impl Gguf {
    /// Reads the headers of the model's [`parts`], which `find` gives the paths of.
    pub fn open(parts: &[String], find: impl Fn(&str) -> Result<PathBuf>) -> Result<Self> {
        let mut model = Self::part(find(&parts[0])?, 0, parts.len())?;
        for (index, part) in parts.iter().enumerate().skip(1) {
            model.tensors.append(&mut Self::part(find(part)?, index, parts.len())?.tensors);
        }
        let (mut split, found) = (model.settings("split."), model.tensors.len());
        match split.optional::<usize>("tensors.count")?.filter(|&count| parts.len() > 1 && count != found) {
            Some(count) => {
                Err(split.malformed("tensors.count", format!("is {count}, but the parts have {found}")))
            }
            None => Ok(model),
        }
    }

    /// Reads one file, whose name says that it is part `index` of `count`.
    fn part(path: PathBuf, index: usize, count: usize) -> Result<Self> {
        let Header { metadata, tensors } = Header::read(&path)?;
        // A type that does not load is refused now, before further parts are fetched or any memory is taken.
        tensors.iter().try_for_each(Stored::check_gguf_type)?;
        let part = Self { path, metadata, tensors };
        let mut split = part.settings("split.");
        // Merging the parts leaves a count of 0.
        let (its_index, its_count) = (split.or("no", 0usize)?, split.or("count", 1usize)?.max(1));
        if (its_index, its_count) == (index, count) {
            return Ok(part);
        }
        let (number, its_number) = (index + 1, its_index.saturating_add(1));
        let cause = format!(
            "it is part {its_number} of {its_count}, but is named as part {number} of {count} \
             (parts have names such as model-00001-of-00003.gguf)"
        );
        Err(Error::Malformed { path: part.path, cause })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The metadata whose keys start with `prefix`, under the rest of their keys.
    pub fn settings(&self, prefix: &str) -> Settings {
        let within =
            |(key, value): (&String, &Value)| Some((key.strip_prefix(prefix)?.to_owned(), value.clone()));
        Settings::new(&self.path, self.metadata.iter().filter_map(within).collect()).prefixed(prefix)
    }

    /// The tokens of its tokenizer.
    pub fn token_count(&self) -> Option<usize> {
        Some(self.metadata.get("tokenizer.ggml.tokens")?.as_array()?.len())
    }

    /// Refuses the keys that are neither those of `architecture` nor known to be harmless.
    pub fn refuse_other_keys(&self, architecture: &str) -> Result<()> {
        let own = format!("{architecture}.");
        let is_unknown = |key: &&String| !key.starts_with(&own) && !names::fits_any(key, HARMLESS);
        let settings = Vec::from_iter(self.metadata.keys().filter(is_unknown).cloned());
        if settings.is_empty() {
            Ok(())
        } else {
            Err(Error::UnknownSettings { path: self.path.clone(), settings })
        }
    }
}

impl fmt::Debug for Gguf {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Gguf").field("path", &self.path).finish_non_exhaustive()
    }
}
