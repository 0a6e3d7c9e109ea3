//! Turns a hang into a failure that says what each thread was doing.

use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{process, thread};

/// What a thread is doing and since when, or `None` once it is done.
#[derive(Debug, Default)]
pub struct Activity(Mutex<Option<(&'static str, Instant)>>);

impl Activity {
    pub fn begin(&self, what: &'static str) {
        *self.0.lock().unwrap() = Some((what, Instant::now()));
    }

    pub fn end(&self) {
        *self.0.lock().unwrap() = None;
    }

    fn now(&self) -> Option<(&'static str, Duration)> {
        self.0.lock().unwrap().map(|(what, since)| (what, since.elapsed()))
    }
}

/// Runs `work`, but aborts the process once any activity has lasted past `limit`: a thread that hangs in the driver
/// cannot be stopped.
pub fn watch<T>(name: &str, activities: &[Activity], limit: Duration, work: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        let (_working, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
                let states: Vec<_> = activities.iter().filter_map(Activity::now).collect();
                if states.iter().any(|&(_, time)| time > limit) {
                    eprintln!("{name} hangs. Its threads, and for how long: {states:.1?}");
                    process::abort();
                }
            }
        });
        work()
    })
}
