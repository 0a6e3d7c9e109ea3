//! Rotary position embeddings, and appends to a KV cache.

mod append;
mod frequencies;
mod latent;
mod norm;
mod plan;
mod reference;
mod yarn;

use append::Append;
pub use append::CacheAppend;
use ferrokern_kernels::rope::MAX_HEAD_DIM;
pub use frequencies::RopeFrequencies;
use latent::LatentAppend;
use norm::Norms;
pub use yarn::Yarn;

use super::sealed::Steps;
use super::{Launcher, axes};
use crate::device::Operands;
use crate::error::Argument;
use crate::{Element, Float, Op, Reference, Result, Stream, View, ViewMut, e4m3};

/// Rotary position embeddings: turns pair `i` of each head by its token's position times `frequencies[i]`.
///
/// The input and the output are `[tokens, heads, head_dim]`, with a contiguous head dim. With `n` frequencies,
/// pair `i` is elements `i` and `n + i`, as in Llama. Elements from `2n` on are copied, which is partial RoPE.
/// Positions are read on the device, so one captured graph serves every step. `C` is the type of the caches
/// that it [appends](Self::append) to, if any.
///
/// A result is within a unit in its last place of the reference, plus a few roundings to `f32` of its pair,
/// at any position up to 2²⁴. Beyond, the angle's error grows to 10⁻⁴ times the frequency.
///
/// ```
/// use ferrokern::{Op, Rope};
///
/// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
/// let x = stream.upload(&[1.0f32, 0.0], [1, 1, 2])?;
/// let (frequencies, positions) = (stream.upload(&[0.5], [1])?, stream.upload(&[2], [1])?);
/// let mut y = stream.zeros([1, 1, 2])?;
///
/// Rope::new(&x, &frequencies, &positions).launch(&stream, &mut y)?;
/// let y = stream.download(&y)?;
/// assert!((y[0] - 1f32.cos()).abs() < 1e-6 && (y[1] - 1f32.sin()).abs() < 1e-6);
/// # Ok::<(), ferrokern::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "an op does nothing until it is launched"]
pub struct Rope<'a, T: Float, C: Element = T> {
    /// Without one, the output is the input.
    input: Option<View<'a, T, 3>>,
    norms: Norms<'a, T>,
    rotation: Rotation<'a>,
    append: Option<Append<'a, T, C>>,
    latent: Option<LatentAppend<'a, T>>,
}

#[derive(Clone, Copy, Debug)]
struct Rotation<'a> {
    frequencies: View<'a, f32, 1>,
    positions: View<'a, i32, 1>,
    interleaved: bool,
    scale: f32,
}

impl<'a, T: Float> Rope<'a, T> {
    /// Rotates `input`. `frequencies` are in radians, as from [`RopeFrequencies`]; `positions` is `[tokens]`.
    pub fn new(
        input: impl Into<View<'a, T, 3>>,
        frequencies: impl Into<View<'a, f32, 1>>,
        positions: impl Into<View<'a, i32, 1>>,
    ) -> Self {
        Self { input: Some(input.into()), ..Self::in_place(frequencies, positions) }
    }

    /// Rotates the output itself.
    pub fn in_place(
        frequencies: impl Into<View<'a, f32, 1>>,
        positions: impl Into<View<'a, i32, 1>>,
    ) -> Self {
        let rotation = Rotation {
            frequencies: frequencies.into(),
            positions: positions.into(),
            interleaved: false,
            scale: 1.0,
        };
        Self { input: None, norms: Norms::NONE, rotation, append: None, latent: None }
    }

    /// In the same kernel, rotates `key` too, and appends it and `value` to their caches as [`CacheAppend`] does.
    ///
    /// ```
    /// use ferrokern::{Op, Rope, RopeFrequencies, bf16};
    ///
    /// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
    /// // One token of a fused projection: four query heads, a key and a value.
    /// let qkv = stream.upload(&[bf16::ONE; 6 * 64], [1, 6, 64])?;
    /// let [q, k, v] = [0..4, 4..5, 5..6].map(|heads| qkv.view().slice(1, heads));
    /// let frequencies = RopeFrequencies::new(64, 10_000.0).upload(&stream)?;
    /// let (positions, slots) = (stream.upload(&[3], [1])?, stream.upload(&[19], [1])?);
    /// let (mut keys, mut values) = (stream.zeros([2, 16, 1, 64])?, stream.zeros([2, 16, 1, 64])?);
    /// let mut query = stream.zeros([1, 4, 64])?;
    ///
    /// Rope::new(q?, &frequencies, &positions)
    ///     .append(k?, v?, &slots, &mut keys, &mut values)
    ///     .launch(&stream, &mut query)?;
    /// assert_eq!(stream.download(&keys)?[19 * 64..][..64], stream.download(&query)?[..64]);
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    pub fn append(
        self,
        key: impl Into<View<'a, T, 3>>,
        value: impl Into<View<'a, T, 3>>,
        slots: impl Into<View<'a, i32, 1>>,
        key_cache: impl Into<ViewMut<'a, T, 4>>,
        value_cache: impl Into<ViewMut<'a, T, 4>>,
    ) -> Self {
        let op = CacheAppend::new(key, slots).values(value, value_cache);
        Self { append: Some(Append { op, key_cache: key_cache.into().into_written() }), ..self }
    }

    /// [`append`](Self::append) to FP8 caches, as [`CacheAppend::quantized`] does. The rotated key is rounded only
    /// once, straight from `f32`.
    #[expect(clippy::too_many_arguments, reason = "they are those of `append`, and the scales")]
    pub fn append_quantized(
        self,
        key: impl Into<View<'a, T, 3>>,
        value: impl Into<View<'a, T, 3>>,
        slots: impl Into<View<'a, i32, 1>>,
        key_cache: impl Into<ViewMut<'a, e4m3, 4>>,
        value_cache: impl Into<ViewMut<'a, e4m3, 4>>,
        key_scales: impl Into<View<'a, f32, 1>>,
        value_scales: impl Into<View<'a, f32, 1>>,
    ) -> Rope<'a, T, e4m3> {
        let op =
            CacheAppend::quantized(key, slots, key_scales).quantized_values(value, value_cache, value_scales);
        let append = Some(Append { op, key_cache: key_cache.into().into_written() });
        Rope { input: self.input, norms: self.norms, rotation: self.rotation, append, latent: self.latent }
    }
}

impl<T: Float, C: Element> Rope<'_, T, C> {
    /// Takes pair `i` from elements `2i` and `2i + 1`, as in GPT-J.
    pub fn interleaved(mut self) -> Self {
        self.rotation.interleaved = true;
        self
    }

    /// Multiplies the elements that rotate by a finite `scale`, such as YaRN's
    /// [`attention_factor`](RopeFrequencies::attention_factor). That goes for the keys of [`append`](Self::append) too.
    pub fn scale(mut self, scale: f32) -> Self {
        self.rotation.scale = scale;
        self
    }
}

fn require_heads<T: Float>(argument: Argument, heads: View<T, 3>) -> Result<()> {
    if heads.shape()[2] > MAX_HEAD_DIM {
        return Err(argument.bad_shape(&heads.shape(), format!("a head dim of at most {MAX_HEAD_DIM}")));
    }
    axes::require_rows(argument, heads)
}

impl<T: Float, C: Element> Op<T, 3> for Rope<'_, T, C> {}

impl<T: Float, C: Element> Steps<T, 3> for Rope<'_, T, C> {
    const NAME: &'static str = "Rope";

    fn inputs(&self) -> Operands<'_> {
        let Rotation { frequencies, positions, .. } = self.rotation;
        let mut operands = self.append.as_ref().map_or_else(Operands::new, |append| append.op.inputs());
        operands.extend(self.append.map(|append| append.op.cache(append.key_cache.operand("key_cache"))));
        operands.extend(self.latent.iter().flat_map(LatentAppend::operands));
        operands.extend(self.input.map(|input| input.operand("input")));
        operands.extend([frequencies.operand("frequencies"), positions.operand("positions")]);
        operands.extend(self.norms.weights().map(|(name, weight)| weight.operand(name)));
        operands
    }

    fn updates_output(&self) -> bool {
        self.input.is_none()
    }

    fn check(&self, output: View<T, 3>) -> Result<()> {
        let (input, argument) = (self.input.unwrap_or(output), |name| Argument(Self::NAME, name));
        let (shape @ [tokens, heads, dim], frequencies) = (input.shape(), self.rotation.frequencies);
        argument("output").require_shape(&output.shape(), &shape, ("input", &shape))?;
        axes::require_rows(argument("output"), output)?;
        require_heads(argument("input"), input)?;
        axes::require_vector(argument("positions"), self.rotation.positions, tokens, ("input", &shape))?;
        if frequencies.len() > dim / 2 {
            let expected = format!("at most one for each pair in a head of {dim}");
            return Err(argument("frequencies").bad_shape(&frequencies.shape(), expected));
        }
        axes::require_rows(argument("frequencies"), frequencies)?;
        if !self.rotation.scale.is_finite() {
            return Err(argument("scale").bad_value(self.rotation.scale, "a finite number"));
        }
        self.norms.check(Self::NAME, shape, frequencies.len(), self.append.is_some())?;
        if let Some(latent) = self.latent {
            latent.check(shape, frequencies.len(), self.append.is_some())?;
        }
        let Some(append) = self.append else { return Ok(()) };
        let key = append.op.key.shape();
        argument("key").require_shape(&key, &[tokens, key[1], dim], ("input", &shape))?;
        // An empty output launches nothing.
        if heads == 0 && append.op.key.len() > 0 {
            return Err(argument("input").bad_shape(&shape, "at least one head, since `key` has some"));
        }
        append.check(Self::NAME, "key_cache")
    }

    fn tuned(&self, launcher: &mut Launcher, output: View<T, 3>) -> Result<()> {
        plan::Call::rotating(self, output).tuned(launcher)
    }

    fn naive(&self, launcher: &mut Launcher, output: View<T, 3>) -> Result<()> {
        plan::Call::rotating(self, output).naive(launcher)
    }

    fn specify(&self, stream: &Stream, output: View<T, 3>) -> Result<Reference> {
        reference::rotated(stream, self.input.unwrap_or(output), self.norms, self.rotation)
    }
}
