//! How far an output is from its reference.

use std::fmt;

use crate::Element;

/// How an output compares with its [`Reference`](crate::Reference). Its `Display` names the worst element.
#[derive(Clone, Copy, Debug, Default)]
pub struct Comparison {
    pub(super) checked: usize,
    failures: usize,
    max_error: f64,
    worst: Verdict,
}

#[derive(Clone, Copy, Debug, Default)]
struct Verdict {
    index: usize,
    actual: f64,
    expected: f64,
    /// The error, as a share of what is allowed.
    share: f64,
}

impl Comparison {
    pub(super) fn of_one<T: Element>(index: usize, actual: f64, expected: f64, allowed: f64) -> Self {
        let overflowed = actual.is_infinite()
            && expected * actual.signum() + allowed >= T::LARGEST + T::last_place(T::LARGEST);
        let error = match (actual - expected).abs() {
            _ if actual == expected || overflowed || actual.is_nan() && expected.is_nan() => 0.0,
            error if error.is_nan() => f64::INFINITY,
            error => error,
        };
        let worst =
            Verdict { index, actual, expected, share: if error == 0.0 { 0.0 } else { error / allowed } };
        Self { checked: 1, failures: usize::from(error > allowed), max_error: error, worst }
    }

    pub(super) fn merge(self, other: Self) -> Self {
        Self {
            checked: self.checked + other.checked,
            failures: self.failures + other.failures,
            max_error: self.max_error.max(other.max_error),
            worst: if other.worst.share > self.worst.share { other.worst } else { self.worst },
        }
    }

    /// Whether every element compared is within its tolerance.
    pub fn passed(&self) -> bool {
        self.failures == 0
    }

    /// The largest absolute error.
    pub fn max_error(&self) -> f64 {
        self.max_error
    }

    /// The largest error as a share of its element's tolerance: at most 1 if the comparison passed.
    pub fn tolerance_used(&self) -> f64 {
        self.worst.share
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { checked, failures, worst: Verdict { index, actual, expected, share }, .. } = self;
        write!(f, "{failures} of {checked} elements are out of tolerance")?;
        if *share > 0.0 {
            write!(
                f,
                "; the worst, at index {index}, is {actual} for {expected}, {share:.2} of what is allowed"
            )?;
        }
        Ok(())
    }
}
