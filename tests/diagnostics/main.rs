//! What ops tell the log and a profiler. Both belong to the whole process, so these stand outside the suite.

mod logging;
#[cfg(all(feature = "nvtx", target_os = "linux"))]
mod ranges;
mod slow_paths;
