//! Downloads from the Hugging Face Hub.

use std::error::Error as _;
use std::iter;
use std::path::PathBuf;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFResult};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::{Error, Result};

#[derive(Debug)]
pub struct Repository {
    name: String,
    client: HFClientSync,
}

impl Repository {
    pub fn open(name: &str) -> Result<Self> {
        let client = HFClientSync::new().map_err(|cause| download_error(name, "files", &cause))?;
        Ok(Self { name: name.to_owned(), client })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The path of `file` in the cache, or `None` if the repository has no such file.
    pub fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        match self.cached_or_downloaded(file) {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(cause) => Err(download_error(&self.name, file, &cause)),
        }
    }

    /// The cache comes first, so that a model that has run once starts without the network.
    fn cached_or_downloaded(&self, file: &str) -> HFResult<PathBuf> {
        let (owner, name) = hf_hub::split_id(&self.name);
        let repository = self.client.model(owner, name);
        let request = || repository.download_file().filename(file);
        match request().local_files_only(true).send() {
            Err(HFError::LocalEntryNotFound { .. }) => request().progress(DownloadBar::new(file)).send(),
            cached => cached,
        }
    }
}

fn download_error(model: &str, file: &str, error: &HFError) -> Error {
    // Only the innermost error says why a connection failed: a name, a certificate, a refusal.
    let cause = match iter::successors(error.source(), |&cause| cause.source()).last() {
        Some(root) => format!("{error}: {root}"),
        None => error.to_string(),
    };
    Error::Download { model: model.to_owned(), file: file.to_owned(), cause }
}

/// Shows a download on stderr: as a bar on a terminal, and as one line elsewhere.
struct DownloadBar(ProgressBar);

impl DownloadBar {
    fn new(file: &str) -> Self {
        let template = "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        Self(bar.with_message(format!("Downloading {file}")))
    }
}

impl ProgressHandler for DownloadBar {
    fn on_progress(&self, event: &ProgressEvent) {
        let (Self(bar), ProgressEvent::Download(event)) = (self, event) else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } if bar.is_hidden() => {
                eprintln!("{} ({})", bar.message(), HumanBytes(*total_bytes));
            }
            DownloadEvent::Start { total_bytes, .. } => bar.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| bar.set_position(file.bytes_completed));
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => bar.set_position(*bytes_completed),
            DownloadEvent::Complete => bar.finish_and_clear(),
        }
    }
}
