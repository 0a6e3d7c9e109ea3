//! Where a model's files are: in a folder, or on the Hugging Face Hub.

use std::fmt;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

#[derive(Debug)]
pub enum Source {
    Folder(PathBuf),
    #[cfg(feature = "hub")]
    Hub(Box<super::hub::Repository>),
}

impl Source {
    /// The model `name`, at the commit of its file `anchor`.
    #[cfg(feature = "hub")]
    pub fn hub(name: &str, anchor: &str) -> Result<Self> {
        Ok(Self::Hub(super::hub::Repository::open(name, anchor)?.into()))
    }

    #[cfg(not(feature = "hub"))]
    pub fn hub(name: &str, _anchor: &str) -> Result<Self> {
        let reason = "this build cannot download: it lacks the feature `hub`";
        Err(Error::NoModel { model: name.to_owned(), reason })
    }

    /// Where `file` is on this machine, if it exists.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(folder) => {
                let path = folder.join(file);
                // A dangling link counts as present: reading it fails, where skipping it would hide a setting.
                match path.symlink_metadata() {
                    Ok(_) => Ok(Some(path)),
                    Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
                    Err(cause) => Err(Error::Unreadable { path, cause }),
                }
            }
            #[cfg(feature = "hub")]
            Self::Hub(repository) => repository.fetch(file),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Folder(folder) if folder.as_os_str().is_empty() => write!(f, "the current folder"),
            Self::Folder(folder) => write!(f, "the folder {}", folder.display()),
            #[cfg(feature = "hub")]
            Self::Hub(repository) => repository.fmt(f),
        }
    }
}

/// Tells `name` and `owner/name` from what can only be a mistyped path.
pub fn is_hub_name(model: &str) -> bool {
    model.splitn(2, '/').all(is_plain) && !Path::new(model).exists()
}

/// Splits `owner/name/file` into the model and the file, which may be in a folder.
pub fn hub_file(model: &str) -> Option<(&str, &str)> {
    let (end, _) = model.match_indices('/').nth(1)?;
    let (name, file) = (&model[..end], &model[end + 1..]);
    (is_hub_name(name) && file.split('/').all(is_plain)).then_some((name, file))
}

fn is_plain(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}
