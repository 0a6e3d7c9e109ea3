//! Reading tokenizer.json. The `tokenizers` crate panics on some faults in it.

use std::panic::{self, AssertUnwindSafe};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use tokenizers::Tokenizer;
use tokenizers::normalizers::Precompiled;

use crate::{Error, JsonFile, Result};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Sections {
    version: IgnoredAny,
    truncation: IgnoredAny,
    padding: IgnoredAny,
    added_tokens: IgnoredAny,
    normalizer: Value,
    pre_tokenizer: IgnoredAny,
    model: IgnoredAny,
    post_processor: IgnoredAny,
    decoder: IgnoredAny,
}

pub fn parse(file: &JsonFile) -> Result<Tokenizer> {
    let malformed = |cause| Error::Malformed { path: file.path().to_owned(), cause };
    // Converters do write this fault, and a panic prints its message even if it is caught.
    check_charsmaps(&file.parse::<Sections>()?.normalizer)
        .map_err(|cause| malformed(format!("the normalizer's `precompiled_charsmap` is invalid: {cause}")))?;
    catching(|| file.parse()).map_err(malformed)?
}

/// Turns a panic in `call` into its message.
pub fn catching<T>(call: impl FnOnce() -> T) -> Result<T, String> {
    panic::catch_unwind(AssertUnwindSafe(call)).map_err(|cause| {
        let message = cause.downcast_ref::<String>().map(String::as_str).or(cause.downcast_ref().copied());
        format!("the tokenizer failed: {}", message.unwrap_or("no cause was given"))
    })
}

fn check_charsmaps(normalizer: &Value) -> serde_json::Result<()> {
    if normalizer["type"] == "Precompiled" {
        Precompiled::deserialize(normalizer)?;
    }
    normalizer["normalizers"].as_array().into_iter().flatten().try_for_each(check_charsmaps)
}
