//! Which of a text's tokens make its embedding.

use std::ops::Range;

use serde_json::Value;

use crate::Result;
use crate::files::Settings;

/// The settings of sentence-transformers' Pooling module. The default is the mean of all the tokens.
#[derive(Default)]
pub struct Pooling {
    is_cls: bool,
    pub excludes_prompt: bool,
}

impl Pooling {
    /// The mode is written as a name, or in older files as one flag for each mode.
    pub fn parse(mut config: Settings) -> Result<Self> {
        let is_cls = match config.optional::<Value>("pooling_mode")? {
            Some(modes) => match modes.as_array().map_or(std::slice::from_ref(&modes), Vec::as_slice) {
                [mode] if mode == "mean" || mode == "cls" => mode == "cls",
                _ => return Err(config.unsupported("pooling_mode", modes, r#""mean" or "cls""#)),
            },
            None => {
                let is_cls = config.or("pooling_mode_cls_token", false)?;
                if config.or("pooling_mode_mean_tokens", false)? && is_cls {
                    let expected = "false beside `pooling_mode_mean_tokens`: only one mode can be on";
                    return Err(config.unsupported("pooling_mode_cls_token", true, expected));
                }
                config.names("pooling_mode_*").iter().try_for_each(|name| config.only(name, false))?;
                is_cls
            }
        };
        let excludes_prompt = !config.or("include_prompt", true)?;
        // A name overrides the flags, and the width is always the encoder's.
        config.finish(&["pooling_mode_*", "embedding_dimension", "word_embedding_dimension"])?;
        Ok(Self { is_cls, excludes_prompt })
    }

    /// The tokens to average, of a text that has `len` and whose first `skipped` are excluded.
    pub fn tokens(&self, len: usize, skipped: usize) -> Range<usize> {
        match self.is_cls {
            true if skipped < len => skipped..skipped + 1,
            true => 0..1,
            false => skipped.min(len)..len,
        }
    }
}
