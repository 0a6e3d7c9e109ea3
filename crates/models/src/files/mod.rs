//! A model's files, and reading the small ones.

#[cfg(feature = "hub")]
mod hub;
mod json;
mod settings;
mod source;

use std::fmt;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use encoding_rs_io::DecodeReaderBytesBuilder;
pub use json::JsonFile;
pub(crate) use settings::Settings;
use source::{Source, hub_file, is_hub_name};

use crate::gguf::{Gguf, parts};
use crate::{Error, Result};

/// The files of one model.
#[derive(Debug)]
pub struct ModelFiles {
    source: Source,
    /// The names of a GGUF model's files, and otherwise none.
    gguf_parts: Vec<String>,
    gguf: OnceLock<Gguf>,
}

impl ModelFiles {
    /// The folder or the `.gguf` file `model` if there is one, or else the Hugging Face model of that name. A GGUF file
    /// there is `owner/name/file.gguf`. Any part of a split file stands for all of them.
    ///
    /// A file of the Hub is downloaded when it is first asked for, into the cache that Hugging Face's own
    /// tools use, and all come from one commit. `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN`,
    /// `HF_HUB_OFFLINE`, `HF_HUB_ETAG_TIMEOUT` and `HF_HUB_DOWNLOAD_TIMEOUT` apply.
    pub fn open(model: impl AsRef<Path>) -> Result<Self> {
        let model = model.as_ref();
        let no_model = |reason| Err(Error::NoModel { model: model.display().to_string(), reason });
        let new = |source, gguf_parts| Self { source, gguf_parts, gguf: OnceLock::new() };
        let gguf_name = model.file_name().and_then(|name| name.to_str()).filter(|name| parts::is_gguf(name));
        match (model.to_str(), gguf_name) {
            _ if model.is_dir() => Ok(new(Source::Folder(model.to_owned()), Vec::new())),
            (_, Some(file)) if model.is_file() => {
                Ok(new(Source::Folder(model.with_file_name("")), parts::all(file)))
            }
            _ if model.is_file() => no_model(
                "only a .gguf file is a whole model: give the folder that holds its config.json and weights",
            ),
            (name, Some(_)) => match name.and_then(hub_file) {
                Some((name, file)) => {
                    let parts = parts::all(file);
                    Ok(new(Source::hub(name, &parts[0])?, parts))
                }
                None => no_model("not a file, nor one on Hugging Face such as `owner/name/model.gguf`"),
            },
            (Some(name), None) if is_hub_name(name) => Ok(new(Source::hub(name, "config.json")?, Vec::new())),
            _ => no_model("not a Hugging Face name such as `sentence-transformers/all-MiniLM-L6-v2`"),
        }
    }

    /// Where `file` is on this machine, if the model has it. What lies beside a GGUF file is no part of its model.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        if self.gguf_parts.is_empty() { self.source.find(file) } else { Ok(None) }
    }

    /// Where `file` is on this machine. The model must have it.
    pub fn require(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.ok_or_else(|| Error::MissingFile { place: self.to_string(), file: file.to_owned() })
    }

    /// Reads `file`, which the model must have.
    pub fn json(&self, file: &str) -> Result<JsonFile> {
        JsonFile::read(self.require(file)?)
    }

    /// Reads `file`, if the model has it.
    pub fn optional_json(&self, file: &str) -> Result<Option<JsonFile>> {
        self.find(file)?.map(JsonFile::read).transpose()
    }

    /// The model, if it is in GGUF. The first call fetches its files and reads their headers.
    pub(crate) fn gguf(&self) -> Result<Option<&Gguf>> {
        if !self.gguf_parts.is_empty() && self.gguf.get().is_none() {
            let missing =
                |file: &str| Error::MissingFile { place: self.source.to_string(), file: file.to_owned() };
            let gguf =
                Gguf::open(&self.gguf_parts, |file| self.source.find(file)?.ok_or_else(|| missing(file)))?;
            self.gguf.get_or_init(|| gguf);
        }
        Ok(self.gguf.get())
    }

    /// Fails for this `reason` if the model is in GGUF, and fetches nothing.
    pub(crate) fn refuse_gguf(&self, reason: &'static str) -> Result<()> {
        self.gguf_parts.first().map_or(Ok(()), |file| Err(Error::NoModel { model: file.clone(), reason }))
    }

    pub(crate) fn settings(&self, file: &str) -> Result<Settings> {
        self.json(file)?.settings()
    }

    pub(crate) fn optional_settings(&self, file: &str) -> Result<Option<Settings>> {
        self.optional_json(file)?.map(|file| file.settings()).transpose()
    }
}

impl fmt::Display for ModelFiles {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.gguf_parts.first() {
            Some(file) => write!(f, "{file} of {}", self.source),
            None => write!(f, "{}", self.source),
        }
    }
}

/// The text of a file in UTF-8, or in UTF-16 with a byte-order mark.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let (mut text, path) = (String::new(), path.to_owned());
    let decoded = |file| DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
    match File::open(&path).and_then(|file| decoded(file).read_to_string(&mut text)) {
        Ok(_) => Ok(text),
        Err(cause) if cause.kind() == ErrorKind::InvalidData => {
            Err(Error::Malformed { path, cause: "it is not UTF-8 text".to_owned() })
        }
        Err(cause) => Err(Error::Unreadable { path, cause }),
    }
}
