//! Following a download: to show it, and to notice that it has stalled.

use std::time::Duration;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use tokio::sync::watch;

/// How long hf-hub waits for another process's download, without an event, before it gives up.
const LOCK_WAIT: Duration = Duration::from_secs(10);

/// Shows a download on stderr: as a bar on a terminal, and as one line elsewhere.
pub struct Progress {
    bar: ProgressBar,
    timeout: Duration,
    /// Each event sends the time within which the next one is due.
    due: watch::Sender<Duration>,
}

impl Progress {
    /// `timeout` is the longest pause in the file's data.
    pub fn new(file: &str, timeout: Duration, due: watch::Sender<Duration>) -> Self {
        let template = "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        Self { bar: bar.with_message(format!("Downloading {file}")), timeout, due }
    }

    /// The size that the Hub gave for the file, or 0.
    pub fn announced_bytes(&self) -> u64 {
        self.bar.length().unwrap_or(0)
    }
}

impl ProgressHandler for Progress {
    fn on_progress(&self, event: &ProgressEvent) {
        let (bar, ProgressEvent::Download(event)) = (&self.bar, event) else { return };
        let mut due = self.timeout;
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                if bar.is_hidden() && bar.length().is_none() {
                    eprintln!("{} ({})", bar.message(), HumanBytes(*total_bytes));
                }
                bar.set_length(*total_bytes);
                due = due.saturating_add(LOCK_WAIT);
            }
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| bar.set_position(file.bytes_completed));
            }
            // Xet sends these on a timer, also while it stalls. It has a timeout of its own.
            DownloadEvent::AggregateProgress { bytes_completed, .. } => bar.set_position(*bytes_completed),
            DownloadEvent::Complete => bar.finish_and_clear(),
        }
        self.due.send_replace(due);
    }
}

/// Ends once an event is overdue, with the time that it was given.
pub async fn stall(mut due: watch::Receiver<Duration>) -> Duration {
    loop {
        let limit = *due.borrow_and_update();
        if !matches!(tokio::time::timeout(limit, due.changed()).await, Ok(Ok(()))) {
            return limit;
        }
    }
}
