//! The append with no rotation.

use super::{plan, reference, require_heads};
use crate::device::{Operand, Operands, Role};
use crate::error::Argument;
use crate::ops::sealed::Steps;
use crate::ops::{Launcher, axes};
use crate::{Element, Float, Op, Reference, Result, Stream, View, ViewMut, e4m3};

/// Copies each token's key into its slot of the output, a cache, and its value into a second cache.
///
/// The key is `[tokens, kv_heads, head_dim]` and the cache `[pages, page_size, kv_heads, head_dim]`, both with a
/// contiguous head dim. Slot `s` is token `s % page_size` of page `s / page_size`; a dense cache has a page for
/// each sequence. [`Rope::append`](crate::Rope::append) does the same after a rotation. The caches hold `C`: the
/// key's type, or [`e4m3`] after [`quantized`](Self::quantized).
///
/// Slots are read on the device. A token with slot -1 is padding, and is skipped. So is one with any other
/// slot outside the cache, and then reading the cache, or what is computed from it, gives
/// [`Error::Index`](crate::Error::Index). A slot that two tokens name gets each element from either.
///
/// ```
/// use ferrokern::{CacheAppend, Op};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let (key, value) = (stream.upload(&[1.0f32, 2.0], [2, 1, 1])?, stream.upload(&[3.0, 4.0], [2, 1, 1])?);
/// let slots = stream.upload(&[2, -1], [2])?;
/// let (mut keys, mut values) = (stream.zeros([2, 2, 1, 1])?, stream.zeros([2, 2, 1, 1])?);
///
/// CacheAppend::new(&key, &slots).values(&value, &mut values).launch(&stream, &mut keys)?;
/// assert_eq!(stream.download(&keys)?, [0.0, 0.0, 1.0, 0.0]);
/// assert_eq!(stream.download(&values)?, [0.0, 0.0, 3.0, 0.0]);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct CacheAppend<'a, T: Float, C: Element = T> {
    pub(super) key: View<'a, T, 3>,
    pub(super) slots: View<'a, i32, 1>,
    /// The value and its cache.
    pub(super) values: Option<(View<'a, T, 3>, View<'a, C, 4>)>,
    /// Of the keys and the values, if their caches are `e4m3`.
    pub(super) scales: [Option<View<'a, f32, 1>>; 2],
}

/// A [`CacheAppend`] with its output.
#[derive(Clone, Copy, Debug)]
pub(super) struct Append<'a, T: Float, C: Element> {
    pub op: CacheAppend<'a, T, C>,
    pub key_cache: View<'a, C, 4>,
}

impl<'a, T: Float> CacheAppend<'a, T> {
    /// Appends `key` to the output. `slots` is `[tokens]`.
    pub fn new(key: impl Into<View<'a, T, 3>>, slots: impl Into<View<'a, i32, 1>>) -> Self {
        Self { key: key.into(), slots: slots.into(), values: None, scales: [None; 2] }
    }

    /// Also appends `value`, of the key's shape, to `value_cache`, of the output's.
    pub fn values(self, value: impl Into<View<'a, T, 3>>, value_cache: impl Into<ViewMut<'a, T, 4>>) -> Self {
        Self { values: Some((value.into(), value_cache.into().into_written())), ..self }
    }
}

impl<'a, T: Float> CacheAppend<'a, T, e4m3> {
    /// Appends `key / key_scales` to an FP8 output, rounded to nearest and saturating at ±448.
    ///
    /// `key_scales` is `[kv_heads]`, or `[1]` for all heads, and is read on the device. A head whose scale is not
    /// finite and above 0 is skipped, and then reading the cache gives [`Error::Index`](crate::Error::Index).
    ///
    /// ```
    /// use ferrokern::{CacheAppend, Op, e4m3};
    ///
    /// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
    /// let (key, slots) = (stream.upload(&[3.0f32, 1000.0], [1, 1, 2])?, stream.upload(&[0], [1])?);
    /// let (scales, mut keys) = (stream.upload(&[0.5], [1])?, stream.zeros([1, 1, 1, 2])?);
    ///
    /// CacheAppend::quantized(&key, &slots, &scales).launch(&stream, &mut keys)?;
    /// assert_eq!(stream.download(&keys)?, [6.0, 448.0].map(e4m3::from_f32));
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    pub fn quantized(
        key: impl Into<View<'a, T, 3>>,
        slots: impl Into<View<'a, i32, 1>>,
        key_scales: impl Into<View<'a, f32, 1>>,
    ) -> Self {
        Self { key: key.into(), slots: slots.into(), values: None, scales: [Some(key_scales.into()), None] }
    }

    /// Also appends `value / value_scales` to `value_cache`. Each of the three is shaped as for the key.
    pub fn quantized_values(
        mut self,
        value: impl Into<View<'a, T, 3>>,
        value_cache: impl Into<ViewMut<'a, e4m3, 4>>,
        value_scales: impl Into<View<'a, f32, 1>>,
    ) -> Self {
        self.values = Some((value.into(), value_cache.into().into_written()));
        self.scales[1] = Some(value_scales.into());
        self
    }
}

impl<T: Float, C: Element> Append<'_, T, C> {
    pub fn check(&self, op: &'static str, key_cache_name: &'static str) -> Result<()> {
        let (argument, key @ [tokens, heads, dim]) = (|name| Argument(op, name), self.op.key.shape());
        let [pages, page_size, ..] = self.key_cache.shape();
        axes::require_vector(argument("slots"), self.op.slots, tokens, ("key", &key))?;
        let values = self.op.values.map(|pair| (["value", "value_cache"], pair));
        let keys = (["key", key_cache_name], (self.op.key, self.key_cache));
        for ([name, cache_name], (source, cache)) in [keys].into_iter().chain(values) {
            argument(name).require_shape(&source.shape(), &key, ("key", &key))?;
            argument(cache_name).require_shape(
                &cache.shape(),
                &[pages, page_size, heads, dim],
                ("key", &key),
            )?;
            require_heads(argument(name), source)?;
            axes::require_rows(argument(cache_name), cache)?;
        }
        for (name, scales) in self.op.named_scales() {
            if ![1, heads].contains(&scales.len()) {
                let expected = format!("[{heads}], a scale for each head of `key`, or [1], one for all");
                return Err(argument(name).bad_shape(&scales.shape(), expected));
            }
        }
        if self.key_cache.len() == 0 && self.op.key.len() > 0 {
            return Err(argument(key_cache_name).bad_shape(&self.key_cache.shape(), "at least one slot"));
        }
        Ok(())
    }
}

impl<T: Float, C: Element> CacheAppend<'_, T, C> {
    fn named_scales(&self) -> impl Iterator<Item = (&'static str, View<'_, f32, 1>)> {
        ["key_scales", "value_scales"].into_iter().zip(self.scales).filter_map(|(name, it)| Some((name, it?)))
    }

    /// A cache as an operand: only the new tokens' slots are written.
    pub(super) fn cache<'a>(&self, cache: Operand<'a>) -> Operand<'a> {
        cache.written(Role::Updated).touching(self.key.len())
    }
}

impl<T: Float, C: Element> Op<C, 4> for CacheAppend<'_, T, C> {}

impl<T: Float, C: Element> Steps<C, 4> for CacheAppend<'_, T, C> {
    const NAME: &'static str = "CacheAppend";

    fn inputs(&self) -> Operands<'_> {
        let values = self
            .values
            .map(|(value, cache)| [value.operand("value"), self.cache(cache.operand("value_cache"))]);
        [self.key.operand("key"), self.slots.operand("slots")]
            .into_iter()
            .chain(values.into_iter().flatten())
            .chain(self.named_scales().map(|(name, scales)| scales.operand(name)))
            .collect()
    }

    fn output<'a>(&self, output: Operand<'a>) -> Operand<'a> {
        self.cache(output)
    }

    fn check(&self, output: View<C, 4>) -> Result<()> {
        Append { op: *self, key_cache: output }.check(Self::NAME, "output")
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<C, 4>) -> Result<()> {
        plan::Call::appending(Append { op: *self, key_cache: output }).tuned(launcher)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<C, 4>) -> Result<()> {
        plan::Call::appending(Append { op: *self, key_cache: output }).naive(launcher)
    }

    fn specify(&self, stream: &Stream, output: View<C, 4>) -> Result<Reference> {
        reference::appended(stream, self, output)
    }
}
