//! JSON files whose errors name the file.

use std::fmt::{Debug, Display};
use std::path::{Path, PathBuf};

use serde::de::{DeserializeOwned, IgnoredAny};

use super::{Settings, read_text};
use crate::{Error, Result};

/// Enough to recognise a comment, a code fence or a web page by.
const SHOWN_CHARACTERS: usize = 20;

/// A file of well-formed JSON.
#[derive(Debug)]
pub struct JsonFile {
    path: PathBuf,
    text: String,
}

impl JsonFile {
    pub(super) fn read(path: PathBuf) -> Result<Self> {
        let file = Self { text: read_text(&path)?, path };
        // `tokenizers` panics on a syntax error in some sections, so the syntax is checked on its own.
        match serde_json::from_str(&file.text) {
            Ok(IgnoredAny) => Ok(file),
            Err(cause) => Err(file.syntax_error(&cause)),
        }
    }

    fn syntax_error(self, cause: &serde_json::Error) -> Error {
        let line = self.text.lines().nth(cause.line().saturating_sub(1)).unwrap_or_default();
        let rest = &line[line.floor_char_boundary(cause.column().saturating_sub(1))..];
        let shown: String = rest.chars().take(SHOWN_CHARACTERS).collect();
        let place = if cause.is_eof() { String::new() } else { format!(", where it has {shown:?}") };
        Error::Malformed { path: self.path, cause: format!("it is not valid JSON: {cause}{place}") }
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its contents, as a `T`.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(&self.text)
            .map_err(|cause| Error::Malformed { path: self.path.clone(), cause: cause.to_string() })
    }

    pub(super) fn settings(&self) -> Result<Settings> {
        Ok(Settings::new(&self.path, self.parse()?))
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
