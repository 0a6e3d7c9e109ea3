//! The networks. Each is one file that holds its configuration, its weights and its forward pass.

mod bert;

pub use bert::{Bert, Encoded};
use serde::Deserialize;

use crate::{JsonFile, Result};

/// Comes before the rest of a config.json is parsed, so that another architecture is reported as that,
/// and not as a missing field.
fn require_model_type(config: &JsonFile, expected: &str) -> Result<()> {
    #[derive(Deserialize)]
    struct Header {
        model_type: String,
    }
    match config.parse::<Header>()?.model_type {
        found if found == expected => Ok(()),
        found => Err(config.unsupported("model_type", found, format!("{expected:?}"))),
    }
}
