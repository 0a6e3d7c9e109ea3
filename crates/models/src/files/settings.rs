//! Settings files, read so that no setting can pass unnoticed.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result, names};

/// A JSON object. Reading a setting removes it, and [`finish`](Self::finish) refuses those that remain.
#[must_use = "settings that nothing has read must be refused"]
pub struct Settings {
    path: PathBuf,
    /// What messages put before the name of a setting in a nested object.
    prefix: String,
    unread: Map<String, Value>,
}

impl Settings {
    pub fn new(path: &Path, unread: Map<String, Value>) -> Self {
        Self { path: path.to_owned(), prefix: String::new(), unread }
    }

    /// Has messages put `prefix` before each name.
    pub fn prefixed(self, prefix: &str) -> Self {
        Self { prefix: prefix.to_owned(), ..self }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_empty(&self) -> bool {
        self.unread.is_empty()
    }

    /// The names of the unread settings that fit `pattern`.
    pub fn names(&self, pattern: &str) -> Vec<String> {
        self.unread.keys().filter(|name| names::fits(name, pattern)).cloned().collect()
    }

    /// The value of `name`, or `default` if it is absent.
    pub fn or<T: DeserializeOwned>(&mut self, name: &str, default: T) -> Result<T> {
        let Some(value) = self.unread.remove(name) else { return Ok(default) };
        serde_json::from_value(value).map_err(|cause| self.malformed(name, format!("is invalid: {cause}")))
    }

    /// The value of `name`, unless it is absent or null.
    pub fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.or(name, None)
    }

    /// The value of `name`, which has no default.
    pub fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| self.malformed(name, "is missing"))
    }

    /// The settings in the object `name`, which has none if it is absent or null.
    pub fn section(&mut self, name: &str) -> Result<Self> {
        let unread = self.optional(name)?.unwrap_or_default();
        Ok(Self { path: self.path.clone(), prefix: format!("{}{name}.", self.prefix), unread })
    }

    /// Sets `name`, if it is absent or null.
    pub fn or_insert(&mut self, name: &str, value: impl Into<Value>) {
        let held = self.unread.entry(name).or_insert(Value::Null);
        if held.is_null() {
            *held = value.into();
        }
    }

    /// Takes in the settings of `other`, which win, and whose section messages then name.
    pub fn overlay(&mut self, other: Self) {
        if !other.is_empty() {
            self.prefix = other.prefix;
            self.unread.extend(other.unread);
        }
    }

    /// Removes `name` if it has this `value`.
    pub fn accept(&mut self, name: &str, value: &Value) {
        // JSON writers differ on whether a whole number has a decimal point.
        let is_same =
            |found: &Value| found == value || (value.is_number() && found.as_f64() == value.as_f64());
        if self.unread.get(name).is_some_and(is_same) {
            self.unread.remove(name);
        }
    }

    /// Requires that `name`, if it is set, has the one `value` that is implemented.
    pub fn only(&mut self, name: &str, value: impl Into<Value>) -> Result<()> {
        let value = value.into();
        self.accept(name, &value);
        self.optional::<Value>(name)?.map_or(Ok(()), |found| Err(self.unsupported(name, found, value)))
    }

    /// The error for a setting whose value is not supported.
    pub fn unsupported(&self, name: &str, found: impl Into<Value>, expected: impl Display) -> Error {
        Error::Unsupported {
            path: self.path.clone(),
            name: format!("{}{name}", self.prefix),
            found: found.into().to_string(),
            expected: expected.to_string(),
        }
    }

    /// The names of the settings that are unread, not null, and fit none of the `harmless` patterns.
    pub fn unknown(&self, harmless: &[&str]) -> Vec<String> {
        let unknown =
            self.unread.iter().filter(|(name, value)| !value.is_null() && !names::fits_any(name, harmless));
        unknown.map(|(name, _)| format!("{}{name}", self.prefix)).collect()
    }

    /// Refuses the [unknown](Self::unknown) settings.
    pub fn finish(self, harmless: &[&str]) -> Result<()> {
        let settings = self.unknown(harmless);
        if settings.is_empty() { Ok(()) } else { Err(Error::UnknownSettings { path: self.path, settings }) }
    }

    /// The error for a setting that has a `fault`, such as "is missing".
    pub fn malformed(&self, name: &str, fault: impl Display) -> Error {
        Error::Malformed { path: self.path.clone(), cause: format!("`{}{name}` {fault}", self.prefix) }
    }
}
