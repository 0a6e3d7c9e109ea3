//! Times a case under a load that lasts, once heat and power have had their say in the clocks.

use std::fmt;
use std::time::{Duration, Instant};

use ferrokern::{Result, Stream};
use serde::{Deserialize, Serialize};

use crate::sensors::{Reading, Sensors};

/// The GPU always has one window queued, so reading the sensors must take less than this.
const WINDOW: Duration = Duration::from_millis(50);
/// Two for each quarter of the run.
const LEAST_WINDOWS: usize = 8;
/// Bursts differ by as much from run to run.
const STEADY_DRIFT: f64 = 0.02;

/// A stretch of launches, and the sensors at its end.
#[derive(Clone, Copy)]
struct Window {
    microseconds: f64,
    reading: Reading,
}

/// The last quarter of a run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sustained {
    /// The median time of a launch.
    pub microseconds: f64,
    /// How much longer that is than in the quarter before, as a share.
    pub drift: f64,
    /// At the median clock, with every cause of throttling that showed.
    pub reading: Reading,
}

/// Work that can be queued again and again.
pub struct Load<'a> {
    pub stream: &'a Stream,
    pub replay: &'a dyn Fn() -> Result<()>,
    /// Of one replay.
    pub launches: usize,
    /// About how long a launch takes.
    pub microseconds: f64,
}

impl Load<'_> {
    pub fn sustain(&self, duration: Duration, sensors: Option<&Sensors>) -> Result<Sustained> {
        let replay_seconds = self.microseconds.max(1.0) * self.launches as f64 / 1e6;
        let replays = (WINDOW.as_secs_f64() / replay_seconds).ceil();
        let queue_window = || {
            (0..replays as usize).try_for_each(|_| (self.replay)())?;
            self.stream.record()
        };
        let (began, mut windows) = (Instant::now(), Vec::new());
        let (mut start, mut end) = (queue_window()?, queue_window()?);
        while windows.len() < LEAST_WINDOWS || began.elapsed() < duration {
            let next = queue_window()?;
            let microseconds =
                end.elapsed_since(&start)?.as_secs_f64() * 1e6 / replays / self.launches as f64;
            windows.push(Window { microseconds, reading: sensors.map(Sensors::read).unwrap_or_default() });
            (start, end) = (end, next);
        }
        self.stream.synchronize()?;
        Ok(Sustained::of(&windows))
    }
}

fn median_by(windows: &[Window], key: impl Fn(&Window) -> f64) -> Window {
    let mut sorted = windows.to_vec();
    sorted.sort_by(|a, b| key(a).total_cmp(&key(b)));
    sorted[sorted.len() / 2]
}

impl Sustained {
    fn of(windows: &[Window]) -> Self {
        let (end, quarter) = (windows.len(), windows.len() / 4);
        let (before, last) = windows[end - 2 * quarter..].split_at(quarter);
        let [earlier, microseconds] =
            [before, last].map(|part| median_by(part, |window| window.microseconds).microseconds);
        let typical = median_by(last, |window| window.reading.sm_mhz.map_or(0.0, f64::from)).reading;
        let throttling = last.iter().filter_map(|window| window.reading.throttling).reduce(|a, b| a | b);
        Self { microseconds, drift: microseconds / earlier - 1.0, reading: Reading { throttling, ..typical } }
    }
}

impl fmt::Display for Sustained {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "sustained {:.2} µs{}", self.microseconds, self.reading)?;
        if self.drift.abs() > STEADY_DRIFT {
            write!(f, ", NOT STEADY ({:+.0}% in the last quarter): run it longer", 100.0 * self.drift)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::thread;

    use ferrokern::{Arch, Device};

    use super::*;

    fn window(microseconds: f64, sm_mhz: u32, throttling: u64) -> Window {
        let reading = Reading { sm_mhz: Some(sm_mhz), throttling: Some(throttling), ..Reading::default() };
        Window { microseconds, reading }
    }

    #[test]
    fn only_the_end_of_a_run_counts() {
        const POWER: u64 = 4;
        const HEAT: u64 = 32;
        let mut windows = vec![window(100.0, 1980, HEAT); 7];
        windows.extend([window(120.0, 1500, 0); 3]);
        windows.extend([window(500.0, 1400, 0), window(121.0, 1500, 0), window(119.0, 1600, POWER)]);
        assert_eq!(
            Sustained::of(&windows).to_string(),
            "sustained 121.00 µs, SMs at 1500 MHz, THROTTLED by its power limit"
        );
    }

    #[test]
    fn a_time_that_still_moves_is_not_steady() {
        let windows = [100.0, 100.0, 100.0, 110.0].map(|time| [window(time, 1980, 0); 2]);
        let line = Sustained::of(windows.as_flattened()).to_string();
        assert!(line.contains("NOT STEADY (+10% in the last quarter)"), "{line}");
    }

    /// The simulator's events read the host's clock, so a sleep can stand for a replay.
    #[test]
    fn a_load_lasts_as_long_as_asked_and_is_timed_by_the_launch() {
        let (stream, replays) = (Device::simulated(Arch::Sm80).stream().unwrap(), Cell::new(0));
        let replay = || {
            thread::sleep(Duration::from_millis(2));
            replays.set(replays.get() + 1);
            Ok(())
        };
        let load = Load { stream: &stream, replay: &replay, launches: 100, microseconds: 260.0 };
        let (began, duration) = (Instant::now(), Duration::from_millis(200));
        let sustained = load.sustain(duration, None).unwrap();
        let elapsed = began.elapsed();
        assert!(elapsed >= duration && replays.get() >= 2 * LEAST_WINDOWS);
        // A busy host may stretch any sleep, but no window outlasts the run.
        let longest = elapsed.as_secs_f64() * 1e6 / 200.0;
        assert!((20.0..longest).contains(&sustained.microseconds), "{sustained}");
    }
}
