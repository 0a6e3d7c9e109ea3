//! The append to a latent cache, as a part of [`Rope`].

use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::rope::latent::{MAX_WIDTH, Params};
use ferrokern_kernels::rope::{self as kernels, Heads, Norm};
use ferrokern_simt::Address;

use super::{Rope, plan};
use crate::device::{Operand, Role};
use crate::error::Argument;
use crate::ops::Launcher;
use crate::ops::axes::{self, is_aligned, stride_of};
use crate::{Element, Error, Float, Result, View, ViewMut, e4m3};

#[derive(Clone, Copy, Debug)]
pub(super) struct LatentAppend<'a, T: Float> {
    latent: View<'a, T, 2>,
    weight: View<'a, T, 1>,
    slots: View<'a, i32, 1>,
    cache: Cache<'a, T>,
}

#[derive(Clone, Copy, Debug)]
enum Cache<'a, T: Float> {
    Plain(View<'a, T, 4>),
    Quantized { codes: View<'a, e4m3, 4>, scale: View<'a, f32, 1> },
}

impl<'a, T: Float> Rope<'a, T> {
    /// Also appends each token to a cache for [latent attention](crate::Attention#latent-attention), in place of
    /// [`append`](Self::append).
    ///
    /// `latent` is `[tokens, width + 2n]`, for `n` frequencies and a `width` of up to 512. The first `width` columns
    /// are stored under an [`RmsNorm`](crate::RmsNorm) with `weight`, which [`epsilon`](Self::epsilon) and
    /// [`one_plus_weight`](Self::one_plus_weight) apply to. The rest are the key, and rotate as the input does. `cache`
    /// is `[pages, page_size, 1, width + 2n]`, and `slots` are those of [`CacheAppend`](crate::CacheAppend).
    ///
    /// All this is one kernel, unless the input or the output is misaligned or there is a [`norm`](Self::norm).
    ///
    /// ```
    /// use ferrokern::{Op, Rope, RopeFrequencies, bf16};
    ///
    /// # let stream = ferrokern::Device::simulated(ferrokern::Arch::Sm90).stream()?;
    /// // One token, with 16 heads whose last 64 elements rotate.
    /// let projected = stream.upload(&[bf16::ONE; 16 * 192], [1, 16, 192])?;
    /// let latent = stream.upload(&[bf16::from_f32(3.0); 576], [1, 576])?;
    /// let weight = stream.upload(&[bf16::from_f32(2.0); 512], [512])?;
    /// let (frequencies, zero) = (RopeFrequencies::new(64, 10_000.0).upload(&stream)?, stream.zeros([1])?);
    /// let (mut cache, mut query) = (stream.zeros([1, 64, 1, 576])?, stream.zeros([1, 16, 576])?);
    ///
    /// Rope::new(projected.view().slice(2, 128..)?, &frequencies, &zero)
    ///     .append_latent(&latent, &weight, &zero, &mut cache)
    ///     .interleaved()
    ///     .epsilon(1e-6)
    ///     .launch(&stream, query.view_mut().slice(2, 512..)?)?;
    /// assert_eq!(stream.download(&cache)?[511..513], [2.0, 3.0].map(bf16::from_f32));
    /// # Ok::<(), ferrokern::Error>(())
    /// ```
    pub fn append_latent(
        self,
        latent: impl Into<View<'a, T, 2>>,
        weight: impl Into<View<'a, T, 1>>,
        slots: impl Into<View<'a, i32, 1>>,
        cache: impl Into<ViewMut<'a, T, 4>>,
    ) -> Self {
        let cache = Cache::Plain(cache.into().into_written());
        let append =
            LatentAppend { latent: latent.into(), weight: weight.into(), slots: slots.into(), cache };
        Self { latent: Some(append), ..self }
    }

    /// [`append_latent`](Self::append_latent) to an FP8 cache, as
    /// [`CacheAppend::quantized`](crate::CacheAppend::quantized) does. `cache_scale` is `[1]`, and is both scales of
    /// [`Attention::quantized`](crate::Attention::quantized).
    ///
    /// The norm's result is first rounded to `T`. The rotated key is rounded only once, straight from `f32`.
    pub fn append_latent_quantized(
        self,
        latent: impl Into<View<'a, T, 2>>,
        weight: impl Into<View<'a, T, 1>>,
        slots: impl Into<View<'a, i32, 1>>,
        cache: impl Into<ViewMut<'a, e4m3, 4>>,
        cache_scale: impl Into<View<'a, f32, 1>>,
    ) -> Self {
        let cache = Cache::Quantized { codes: cache.into().into_written(), scale: cache_scale.into() };
        let append =
            LatentAppend { latent: latent.into(), weight: weight.into(), slots: slots.into(), cache };
        Self { latent: Some(append), ..self }
    }
}

fn argument(name: &'static str) -> Argument {
    Argument("Rope", name)
}

impl<'a, T: Float> LatentAppend<'a, T> {
    pub fn operands(&self) -> impl Iterator<Item = Operand<'a>> + use<'a, T> {
        let (cache, scale) = match self.cache {
            Cache::Plain(cache) => (cache.operand("cache"), None),
            Cache::Quantized { codes, scale } => (codes.operand("cache"), Some(scale.operand("cache_scale"))),
        };
        // Only the new tokens' slots are written.
        let cache = cache.written(Role::Updated).touching(self.latent.len());
        let inputs =
            [self.latent.operand("latent"), self.weight.operand("weight"), self.slots.operand("slots")];
        inputs.into_iter().chain([cache]).chain(scale)
    }

    /// For an `input` of this shape, in whose heads so many `pairs` rotate.
    pub fn check(&self, input @ [tokens, ..]: [usize; 3], pairs: usize, appends: bool) -> Result<()> {
        if appends {
            let expected = "only one of `append` and `append_latent`";
            return Err(Error::Value(
                argument("latent").has("a key's append beside it".to_owned(), expected),
            ));
        }
        let (latent @ [_, dim], key_dim) = (self.latent.shape(), 2 * pairs);
        argument("latent").require_shape(&latent, &[tokens, dim], ("input", &input))?;
        if !(key_dim + 1..=key_dim + MAX_WIDTH).contains(&dim) {
            let expected =
                format!("rows of 1 to {MAX_WIDTH} latent values, and then the {key_dim} that rotate");
            return Err(argument("latent").bad_shape(&latent, expected));
        }
        axes::require_rows(argument("latent"), self.latent)?;
        axes::require_vector(argument("weight"), self.weight, dim - key_dim, ("latent", &latent))?;
        axes::require_vector(argument("slots"), self.slots, tokens, ("latent", &latent))?;
        // An empty output launches nothing.
        if input[1..].contains(&0) && tokens > 0 {
            return Err(
                argument("input").bad_shape(&input, "at least one element for each token of `latent`")
            );
        }
        match self.cache {
            Cache::Plain(cache) => self.check_cache(cache),
            Cache::Quantized { scale, .. } if scale.len() != 1 => {
                Err(argument("cache_scale").bad_shape(&scale.shape(), "[1]"))
            }
            Cache::Quantized { codes, .. } => self.check_cache(codes),
        }
    }

    fn check_cache<C: Element>(&self, cache: View<C, 4>) -> Result<()> {
        let (shape @ [pages, page_size, ..], latent @ [tokens, dim]) = (cache.shape(), self.latent.shape());
        argument("cache").require_shape(&shape, &[pages, page_size, 1, dim], ("latent", &latent))?;
        if cache.len() == 0 && tokens > 0 {
            return Err(argument("cache").bad_shape(&shape, "at least one slot"));
        }
        axes::require_rows(argument("cache"), cache)
    }

    /// The kernels' parameters, given those of the `rope` of the queries. They take none of its items.
    pub fn params(&self, rope: kernels::Params, launcher: &mut Launcher) -> Params {
        match self.cache {
            Cache::Plain(cache) => self.params_for(cache, Address::NULL, rope, launcher),
            Cache::Quantized { codes, scale } => self.params_for(codes, scale.address(), rope, launcher),
        }
    }

    fn params_for<C: Element>(
        &self,
        cache: View<C, 4>,
        scale: Address,
        rope: kernels::Params,
        launcher: &mut Launcher,
    ) -> Params {
        let ([pages, page_size, ..], cache, width) = (cache.shape(), plan::heads(cache), self.weight.len());
        let source = Heads {
            address: self.latent.address(),
            token_stride: stride_of(self.latent, 0),
            ..Heads::default()
        };
        Params {
            rope,
            query_items: 0,
            source,
            cache,
            weight: self.weight.address(),
            slots: self.slots.address(),
            scale,
            room: pages * page_size,
            page_size: Divisor::<usize>::new(page_size),
            faults: launcher.faults(),
            norm: Norm { inverse_head_dim: 1.0 / width as f32, ..rope.norm },
            width: width as u32,
            vectorized: width.is_multiple_of(T::PER_VECTOR)
                && is_aligned::<T>(source.address, [source.token_stride, 0, 0])
                && is_aligned::<T>(self.weight.address(), [0; 3])
                && is_aligned::<C>(cache.address, [cache.page_stride, cache.token_stride, 0]),
        }
    }
}
