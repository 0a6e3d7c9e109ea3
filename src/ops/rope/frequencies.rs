//! The usual frequencies of rotary position embeddings.

use std::f64::consts::TAU;

use crate::error::Argument;
use crate::{Result, Stream, Tensor};

const NAME: &str = "RopeFrequencies";
/// Far beyond any model's head, and small enough to compute on the host.
const MAX_DIMS: usize = 1 << 20;

/// The frequencies that [`Rope`](crate::Rope) takes: `base^(-2i / dims)` for pair `i`, scaled or not.
///
/// Any other scheme is a tensor of your own.
///
/// ```
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let frequencies = ferrokern::RopeFrequencies::new(4, 100.0).upload(&stream)?;
/// assert_eq!(stream.download(&frequencies)?, [1.0, 0.1]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RopeFrequencies {
    dims: usize,
    base: f64,
    llama3: Option<Llama3>,
}

#[derive(Clone, Copy, Debug)]
struct Llama3 {
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_context: usize,
}

impl RopeFrequencies {
    /// For the first `dims` elements of each head, an even number. `base`, often called theta, is at least 1.
    pub fn new(dims: usize, base: f64) -> Self {
        Self { dims, base, llama3: None }
    }

    /// Llama 3's scaling. A pair that makes fewer than `low_freq_factor` turns in `original_context` tokens is
    /// slowed by `factor`, one that makes more than `high_freq_factor` is kept, and those between are blended.
    pub fn llama3(
        self,
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        original_context: usize,
    ) -> Self {
        Self { llama3: Some(Llama3 { factor, low_freq_factor, high_freq_factor, original_context }), ..self }
    }

    /// A tensor of `[dims / 2]`.
    pub fn upload(&self, stream: &Stream) -> Result<Tensor<f32, 1>> {
        self.check()?;
        let frequency = |pair: usize| {
            let plain = self.base.powf(-2.0 * pair as f64 / self.dims as f64);
            self.llama3.map_or(plain, |llama3| llama3.scale(plain)) as f32
        };
        stream.upload(&(0..self.dims / 2).map(frequency).collect::<Vec<_>>(), [self.dims / 2])
    }

    fn check(&self) -> Result<()> {
        if !self.dims.is_multiple_of(2) || self.dims > MAX_DIMS {
            return Err(
                Argument(NAME, "dims").bad_value(self.dims, format!("an even number up to {MAX_DIMS}"))
            );
        }
        let at_least = |name, value: f64, least: f64| match value.is_finite() && value >= least {
            true => Ok(()),
            false => Err(Argument(NAME, name).bad_value(value, format!("a finite number from {least}"))),
        };
        at_least("base", self.base, 1.0)?;
        let Some(llama3) = self.llama3 else { return Ok(()) };
        at_least("factor", llama3.factor, 1.0)?;
        at_least("low_freq_factor", llama3.low_freq_factor, 0.0)?;
        at_least("high_freq_factor", llama3.high_freq_factor, llama3.low_freq_factor)?;
        at_least("original_context", llama3.original_context as f64, 1.0)
    }
}

impl Llama3 {
    fn scale(self, frequency: f64) -> f64 {
        let (low, high) = (self.low_freq_factor, self.high_freq_factor);
        let turns = self.original_context as f64 * frequency / TAU;
        let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
        frequency * (kept + (1.0 - kept) / self.factor)
    }
}
