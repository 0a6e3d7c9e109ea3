//! JSON files whose errors name the file.

use std::fmt::{Debug, Display};
use std::path::{Path, PathBuf};

use serde::de::{DeserializeOwned, IgnoredAny};

use crate::{Error, Result};

/// A file of well-formed JSON.
#[derive(Debug)]
pub struct JsonFile {
    path: PathBuf,
    bytes: Vec<u8>,
}

impl JsonFile {
    pub(super) fn read(path: PathBuf) -> Result<Self> {
        let file = Self { bytes: super::read(&path)?, path };
        // `tokenizers` panics on a syntax error in some sections, so the syntax is checked on its own.
        file.parse::<IgnoredAny>()?;
        Ok(file)
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its contents, as a `T`.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.bytes)
            .map_err(|cause| Error::Malformed { path: self.path.clone(), cause: cause.to_string() })
    }

    /// The error for a `setting` in it that has a value which is not supported.
    pub fn unsupported(&self, setting: &str, found: impl Debug, expected: impl Display) -> Error {
        Error::Unsupported {
            path: self.path.clone(),
            name: setting.to_owned(),
            found: format!("{found:?}"),
            expected: expected.to_string(),
        }
    }
}
