//! QK-norm, as a part of [`Rope`].

use ferrokern_simt::warp::LANES;

use super::{Rope, plan};
use crate::error::Argument;
use crate::ops::axes;
use crate::{Element, Error, Float, Result, View};

#[derive(Clone, Copy, Debug)]
pub(super) struct Norms<'a, T: Float> {
    pub weight: Option<View<'a, T, 1>>,
    pub key_weight: Option<View<'a, T, 1>>,
    pub epsilon: f32,
    pub weight_offset: f32,
}

impl<'a, T: Float, C: Element> Rope<'a, T, C> {
    /// In the same kernel, first takes the [`RmsNorm`](crate::RmsNorm) of each head of the input, as Qwen3 does.
    ///
    /// `weight` is `[head_dim]`. The norm's result is rounded to `T` before it rotates. A head takes at most 1 KiB,
    /// where the elements that rotate and the others each count in whole multiples of 32 bytes.
    ///
    /// ```
    /// use ferrokern::{Op, Rope, RopeFrequencies, bf16};
    ///
    /// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
    /// let qkv = stream.upload(&[bf16::from_f32(3.0); 6 * 64], [1, 6, 64])?;
    /// let [q, k, v] = [0..4, 4..5, 5..6].map(|heads| qkv.view().slice(1, heads));
    /// let [q_norm, k_norm] = [1.0, 2.0].map(|weight| stream.upload(&[bf16::from_f32(weight); 64], [64]));
    /// let (frequencies, zero) = (RopeFrequencies::new(64, 1e6).upload(&stream)?, stream.zeros([1])?);
    /// let (mut keys, mut values) = (stream.zeros([1, 16, 1, 64])?, stream.zeros([1, 16, 1, 64])?);
    /// let mut query = stream.zeros([1, 4, 64])?;
    ///
    /// Rope::new(q?, &frequencies, &zero)
    ///     .append(k?, v?, &zero, &mut keys, &mut values)
    ///     .norm(&q_norm?)
    ///     .key_norm(&k_norm?)
    ///     .epsilon(1e-6)
    ///     .launch(&stream, &mut query)?;
    /// let firsts = [stream.download(&query)?[0], stream.download(&keys)?[0], stream.download(&values)?[0]];
    /// assert_eq!(firsts.map(bf16::to_f32), [1.0, 2.0, 3.0]);
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    pub fn norm(mut self, weight: impl Into<View<'a, T, 1>>) -> Self {
        self.norms.weight = Some(weight.into());
        self
    }

    /// [`norm`](Self::norm), for the key of [`append`](Self::append).
    pub fn key_norm(mut self, weight: impl Into<View<'a, T, 1>>) -> Self {
        self.norms.key_weight = Some(weight.into());
        self
    }

    /// Sets what the norms add under the square root: finite and not negative. The default is 10⁻⁵.
    pub fn epsilon(mut self, epsilon: f32) -> Self {
        self.norms.epsilon = epsilon;
        self
    }

    /// Has the norms multiply by `1 + weight`, taken in `f32`, as Gemma does.
    pub fn one_plus_weight(mut self) -> Self {
        self.norms.weight_offset = 1.0;
        self
    }
}

impl<'a, T: Float> Norms<'a, T> {
    pub const NONE: Self = Self { weight: None, key_weight: None, epsilon: 1e-5, weight_offset: 0.0 };

    /// The weights that were given, with their names.
    pub fn weights(&self) -> impl Iterator<Item = (&'static str, View<'a, T, 1>)> + use<'a, T> {
        let named = [("norm", self.weight), ("key_norm", self.key_weight)];
        named.into_iter().filter_map(|(name, weight)| Some((name, weight?)))
    }

    pub fn any(&self) -> bool {
        self.weights().next().is_some()
    }

    /// For an input of `shape`, in whose heads so many `pairs` rotate.
    pub fn check(&self, op: &'static str, shape: [usize; 3], pairs: usize, appends: bool) -> Result<()> {
        if !(0.0..f32::INFINITY).contains(&self.epsilon) {
            return Err(
                Argument(op, "epsilon").bad_value(self.epsilon, "a finite number that is not negative")
            );
        }
        if self.key_weight.is_some() && !appends {
            let got = "no key to normalise".to_owned();
            return Err(Error::Value(Argument(op, "key_norm").has(got, "a call of `append` too")));
        }
        for (name, weight) in self.weights() {
            axes::require_vector(Argument(op, name), weight, shape[2], ("input", &shape))?;
        }
        if self.any() && plan::pieces::<T>(shape[2], pairs) > LANES as usize {
            let expected =
                "heads of at most 1 KiB for a norm, with what rotates and the rest each padded to 32 bytes";
            return Err(Argument(op, "input").bad_shape(&shape, expected));
        }
        Ok(())
    }
}
