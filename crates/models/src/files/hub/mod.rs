//! A model on the Hugging Face Hub, at one commit.

mod client;
mod progress;

use std::path::PathBuf;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{env, fmt};

use client::{Client, Failure};
use hf_hub::HFError;

use crate::gguf::parts;
use crate::{Error, Result};

#[derive(Debug)]
pub struct Repository {
    name: String,
    /// A file that the model must have, so it shows that the model or a commit exists.
    anchor: String,
    client: Client,
    is_offline: bool,
    commit: OnceLock<String>,
    /// The ranks of a split model all ask for each file, which only the first should download.
    fetching: Mutex<()>,
}

impl Repository {
    pub fn open(name: &str, anchor: &str) -> Result<Self> {
        let client = Client::new(name).map_err(|cause| download_error(name, "files", cause))?;
        let offline = env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        let is_offline = ["1", "on", "yes", "true"].contains(&offline.as_str());
        Ok(Self {
            name: name.to_owned(),
            anchor: anchor.to_owned(),
            client,
            is_offline,
            commit: OnceLock::new(),
            fetching: Mutex::default(),
        })
    }

    /// The path of `file` in the cache, or `None` if the model has no such file.
    ///
    /// The cache comes first, so that a model that has run once starts without the network.
    pub fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        let _alone = self.fetching.lock().unwrap_or_else(PoisonError::into_inner);
        let commit = self.commit()?;
        let outcome = match self.client.cached(commit, file) {
            // Python's client records that a file is absent only if it has asked for that file.
            Err(Failure::Hub(HFError::LocalEntryNotFound { .. })) if self.is_offline => return Ok(None),
            Err(Failure::Hub(HFError::LocalEntryNotFound { .. })) => match self.client.download(commit, file)
            {
                Err(Failure::Hub(HFError::EntryNotFound { .. })) => {
                    return self.require_commit(commit, file).map(|()| None);
                }
                outcome => outcome,
            },
            Err(Failure::Hub(HFError::EntryNotFound { .. })) => return Ok(None),
            outcome => outcome,
        };
        outcome.map(Some).map_err(|cause| download_error(&self.name, file, cause))
    }

    /// The commit of the first anchor found, so that an old configuration never meets new weights.
    fn commit(&self) -> Result<&str> {
        if let Some(commit) = self.commit.get() {
            return Ok(commit);
        }
        let anchor = &self.anchor;
        let is_gguf = parts::is_gguf(anchor);
        let model = || if is_gguf { format!("{}/{anchor}", self.name) } else { self.name.clone() };
        let found = match self.client.cached("main", anchor) {
            Err(_) if self.is_offline => {
                let reason = "not in the Hugging Face cache, and HF_HUB_OFFLINE forbids a download";
                return Err(Error::NoModel { model: model(), reason });
            }
            Err(_) => self.client.download("main", anchor),
            cached => cached,
        };
        let found = found.map_err(|cause| match cause {
            Failure::Hub(HFError::EntryNotFound { .. }) => {
                let reason = if is_gguf {
                    "Hugging Face has no model of that name, or none with that file"
                } else {
                    "Hugging Face has no model of that name, or none with a config.json \
                     (for GGUF, name the file too: `owner/name/model.gguf`)"
                };
                Error::NoModel { model: model(), reason }
            }
            _ => download_error(&self.name, anchor, cause),
        })?;
        let folder = found.ancestors().nth(anchor.split('/').count()).and_then(|folder| folder.file_name());
        let commit = folder.expect("the cache names a snapshot's folder after its commit");
        Ok(self.commit.get_or_init(|| commit.to_string_lossy().into_owned()))
    }

    /// hf-hub reports any 404 as a missing `file`, also if the whole model or commit is gone.
    fn require_commit(&self, commit: &str, file: &str) -> Result<()> {
        self.client.probe(commit, &self.anchor).map_err(|cause| match cause {
            Failure::Hub(HFError::EntryNotFound { .. }) => {
                let cause =
                    format!("it no longer has the cached commit {commit}: delete the model from the cache");
                download_error(&self.name, file, cause)
            }
            _ => download_error(&self.name, file, cause),
        })
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the Hugging Face model `{}`", self.name)?;
        if self.is_offline {
            write!(f, " as it is cached (HF_HUB_OFFLINE is set)")?;
        }
        Ok(())
    }
}

fn download_error(model: &str, file: &str, cause: impl ToString) -> Error {
    Error::Download { model: model.to_owned(), file: file.to_owned(), cause: cause.to_string() }
}
