//! Blocking requests to the Hub that time out. hf-hub sets no timeout, and its blocking client cannot cancel.

use std::error::Error as _;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt, fs, iter, panic, thread};

use hf_hub::progress::ProgressHandler;
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use tokio::runtime::{self, Runtime};
use tokio::sync::watch;

use super::progress::{self, Progress};

/// The default of Hugging Face's own client, for both of its timeouts.
const TIMEOUT_SECONDS: u64 = 10;

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{}", explained(.0))]
    Hub(#[from] HFError),
    #[error(
        "nothing came for {0:?} (HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT set the limits, in seconds)"
    )]
    Stalled(Duration),
    #[error("only {found} of its {expected} bytes came")]
    Short { found: u64, expected: u64 },
}

/// The requests for one model.
pub struct Client {
    repository: HFRepository<RepoTypeModel>,
    /// It is `None` only during the drop.
    runtime: Option<Runtime>,
    answer_timeout: Duration,
    data_timeout: Duration,
}

impl Client {
    pub fn new(model: &str) -> Result<Self, Failure> {
        let (owner, name) = hf_hub::split_id(model);
        Ok(Self {
            repository: HFClient::new()?.model(owner, name),
            runtime: Some(runtime::Builder::new_current_thread().enable_all().build().map_err(HFError::Io)?),
            answer_timeout: timeout("HF_HUB_ETAG_TIMEOUT"),
            data_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
        })
    }

    /// Looks for `file` in the cache alone.
    pub fn cached(&self, revision: &str, file: &str) -> Result<PathBuf, Failure> {
        let request = self.repository.download_file().revision(revision).filename(file);
        Ok(self.block_on(request.local_files_only(true).send())?)
    }

    /// Asks the Hub whether it has `file`, which is an error if not.
    pub fn probe(&self, revision: &str, file: &str) -> Result<(), Failure> {
        let request = self.repository.get_file_metadata().revision(revision).filepath(file).send();
        let answer = self.block_on(async { tokio::time::timeout(self.answer_timeout, request).await });
        Ok(answer.map_err(|_| Failure::Stalled(self.answer_timeout))?.map(drop)?)
    }

    /// Puts `file` in the cache.
    pub fn download(&self, revision: &str, file: &str) -> Result<PathBuf, Failure> {
        let (sender, due) = watch::channel(self.answer_timeout);
        let progress = Arc::new(Progress::new(file, self.data_timeout, sender.clone()));
        let download = async {
            loop {
                let request = self.repository.download_file().revision(revision).filename(file);
                match request.progress(progress.clone() as Arc<dyn ProgressHandler>).send().await {
                    // Another process is downloading it. The lock ends with that process at the latest.
                    Err(HFError::CacheLockTimeout { .. }) => sender.send_replace(self.answer_timeout),
                    outcome => return outcome,
                };
            }
        };
        let path = self.block_on(async {
            tokio::select! {
                outcome = download => outcome.map_err(Failure::Hub),
                limit = progress::stall(due) => Err(Failure::Stalled(limit)),
            }
        })?;

        // hf-hub checks only its HEAD request's status, so it caches the error page of a failed GET as the file.
        let (found, expected) = (fs::metadata(&path).map_err(HFError::Io)?.len(), progress.announced_bytes());
        if found < expected {
            fs::canonicalize(&path).and_then(fs::remove_file).map_err(HFError::Io)?;
            return Err(Failure::Short { found, expected });
        }
        Ok(path)
    }

    /// It takes a thread of its own, since tokio refuses to block one that belongs to a caller's runtime.
    fn block_on<T: Send>(&self, future: impl Future<Output = T> + Send) -> T {
        let runtime = self.runtime.as_ref().expect("only the drop takes the runtime");
        let outcome = thread::scope(|scope| scope.spawn(|| runtime.block_on(future)).join());
        outcome.unwrap_or_else(|cause| panic::resume_unwind(cause))
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // A plain drop would wait for a stalled name lookup, and panic inside a caller's runtime.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}

/// As in Hugging Face's own client, anything but a positive whole number gives the default.
fn timeout(variable: &str) -> Duration {
    let seconds = env::var(variable).ok().and_then(|value| value.parse().ok());
    Duration::from_secs(seconds.filter(|&seconds| seconds > 0).unwrap_or(TIMEOUT_SECONDS))
}

fn explained(error: &HFError) -> String {
    // Only the innermost error says why a connection failed: a name, a certificate, a refusal.
    let root = iter::successors(error.source(), |&cause| cause.source()).last();
    let root = root.map(|root| format!(": {root}")).unwrap_or_default();
    let advice = match error {
        // The Hub answers so for a wrong name too, to keep private names secret.
        HFError::AuthRequired { .. } => {
            "\nThe name is wrong, or the model is private or gated and needs HF_TOKEN."
        }
        HFError::Request { .. } => "\nTo use only the files in the cache, set HF_HUB_OFFLINE=1.",
        _ => "",
    };
    format!("{error}{root}{advice}")
}
