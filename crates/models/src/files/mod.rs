//! Finding a model's files, in a folder or on the Hugging Face Hub.

#[cfg(feature = "hub")]
mod hub;
mod json;
mod settings;

use std::fmt;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
pub use json::JsonFile;
pub(crate) use settings::Settings;

use crate::{Error, Result};

/// The files of one model.
#[derive(Debug)]
pub struct ModelFiles(Source);

#[derive(Debug)]
enum Source {
    Folder(PathBuf),
    #[cfg(feature = "hub")]
    Hub(Box<hub::Repository>),
}

impl ModelFiles {
    /// The folder `model` if there is one, or else the Hugging Face model of that name.
    ///
    /// A file of the Hub is downloaded when it is first asked for, into the cache that Hugging Face's own
    /// tools use, and all come from one commit. `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN`,
    /// `HF_HUB_OFFLINE`, `HF_HUB_ETAG_TIMEOUT` and `HF_HUB_DOWNLOAD_TIMEOUT` apply.
    pub fn open(model: impl AsRef<Path>) -> Result<Self> {
        let model = model.as_ref();
        let no_model = |reason| Err(Error::NoModel { model: model.display().to_string(), reason });
        match model.to_str() {
            _ if model.is_dir() => Ok(Self(Source::Folder(model.to_owned()))),
            _ if model.is_file() => no_model(
                "one file is not a whole model: give the folder that holds its config.json and weights",
            ),
            #[cfg(feature = "hub")]
            Some(name) if is_hub_name(name) => Ok(Self(Source::Hub(hub::Repository::open(name)?.into()))),
            #[cfg(not(feature = "hub"))]
            Some(name) if is_hub_name(name) => {
                no_model("this build cannot download: it lacks the feature `hub`")
            }
            _ => no_model("not a Hugging Face name such as `sentence-transformers/all-MiniLM-L6-v2`"),
        }
    }

    /// Where `file` is on this machine, if the model has it.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        match &self.0 {
            Source::Folder(folder) => {
                let path = folder.join(file);
                // A dangling link counts as present: reading it fails, where skipping it would hide a setting.
                match path.symlink_metadata() {
                    Ok(_) => Ok(Some(path)),
                    Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
                    Err(cause) => Err(Error::Unreadable { path, cause }),
                }
            }
            #[cfg(feature = "hub")]
            Source::Hub(repository) => repository.fetch(file),
        }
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

    pub(crate) fn settings(&self, file: &str) -> Result<Settings> {
        self.json(file)?.settings()
    }

    pub(crate) fn optional_settings(&self, file: &str) -> Result<Option<Settings>> {
        self.optional_json(file)?.map(|file| file.settings()).transpose()
    }
}

impl fmt::Display for ModelFiles {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.0 {
            Source::Folder(folder) => write!(f, "the folder {}", folder.display()),
            #[cfg(feature = "hub")]
            Source::Hub(repository) => repository.fmt(f),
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

/// Tells `name` and `owner/name` from what can only be a mistyped path.
fn is_hub_name(model: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model.splitn(2, '/').all(is_part) && !Path::new(model).exists()
}
