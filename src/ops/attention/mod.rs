//! Attention.

mod plan;
mod reference;

use super::sealed::Steps;
use super::{Launcher, axes};
use crate::device::Operands;
use crate::error::Argument;
use crate::{Float, Op, Reference, Result, Stream, View};

/// `output = softmax(query · keyᵀ · scale) · value` for each head, without ever storing the scores.
///
/// The query and the output are `[batch, queries, heads, head_dim]`; the key and the value,
/// `[batch, keys, kv_heads, head_dim]`, where `kv_heads` divides `heads`. The head dim is 32, 64 or 128, and
/// is contiguous. The other strides are free, so all three can be views into one fused projection, and
/// `[batch, heads, length, head_dim]` needs only [`View::permute`]. A query that sees no key gives zeros.
///
/// A result is within a unit in its last place of the reference, plus twice the largest error of a plain
/// implementation that rounds its scores and weights to `T`.
///
/// ```
/// use ferrokern::{Attention, Op, f16};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// // Two tokens, each with a query, a key and a value of one head of 64.
/// let data: Vec<f16> = [0.0, 0.0, 1.0, 0.0, 0.0, 3.0].iter().flat_map(|&x| [f16::from_f32(x); 64]).collect();
/// let qkv = stream.upload(&data, [1, 2, 3, 64])?;
/// let [q, k, v] = [0, 1, 2].map(|i| qkv.view().slice(2, i..=i));
/// let mut output = stream.zeros([1, 2, 1, 64])?;
///
/// Attention::new(q?, k?, v?).causal().launch(&stream, &mut output)?;
/// let output = stream.download(&output)?;
/// assert_eq!([output[0].to_f32(), output[64].to_f32()], [1.0, 2.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct Attention<'a, T: Float> {
    query: View<'a, T, 4>,
    key: View<'a, T, 4>,
    value: View<'a, T, 4>,
    scale: Option<f32>,
    causal: bool,
}

impl<'a, T: Float> Attention<'a, T> {
    /// Lets every query see every key of its sequence.
    pub fn new(
        query: impl Into<View<'a, T, 4>>,
        key: impl Into<View<'a, T, 4>>,
        value: impl Into<View<'a, T, 4>>,
    ) -> Self {
        Self { query: query.into(), key: key.into(), value: value.into(), scale: None, causal: false }
    }

    /// Hides later keys from each query. The last query sees the last key, whatever the two lengths.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// Sets the scale of the scores, from 10⁻³⁰ to 10³⁰. The default is 1/√`head_dim`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    fn effective_scale(&self) -> f64 {
        self.scale.map_or((self.query.shape()[3] as f64).sqrt().recip(), f64::from)
    }
}

impl<T: Float> Op<T, 4> for Attention<'_, T> {}

impl<T: Float> Steps<T, 4> for Attention<'_, T> {
    const NAME: &'static str = "Attention";

    fn inputs(&self) -> Operands<'_> {
        [self.query.operand("query"), self.key.operand("key"), self.value.operand("value")]
            .into_iter()
            .collect()
    }

    fn check(&self, output: View<T, 4>) -> Result<()> {
        let (query, key, argument) =
            (self.query.shape(), self.key.shape(), |name| Argument(Self::NAME, name));
        let ([batch, _, heads, dim], [_, keys, kv_heads, _]) = (query, key);
        if ![32, 64, 128].contains(&dim) {
            return Err(argument("query")
                .bad_shape(&query, "[batch, queries, heads, head_dim] with a head dim of 32, 64 or 128"));
        }
        argument("key").require_shape(&key, &[batch, keys, kv_heads, dim], ("query", &query))?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(argument("key")
                .bad_shape(&key, format!("a number of heads that divides the {heads} of `query`")));
        }
        argument("value").require_shape(&self.value.shape(), &key, ("key", &key))?;
        argument("output").require_shape(&output.shape(), &query, ("query", &query))?;
        for (name, view) in
            [("query", self.query), ("key", self.key), ("value", self.value), ("output", output)]
        {
            axes::require_rows(argument(name), view)?;
        }
        match self.scale {
            Some(scale) if !(1e-30..=1e30).contains(&scale) => {
                Err(argument("scale").bad_value(scale, "a number from 1e-30 to 1e30"))
            }
            _ => Ok(()),
        }
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<T, 4>) -> Result<()> {
        plan::tuned(self, launcher, output)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<T, 4>) -> Result<()> {
        plan::naive(self, launcher, output)
    }

    fn specify(&self, stream: &Stream, _: View<T, 4>) -> Result<Reference> {
        reference::specify(self, stream)
    }
}
