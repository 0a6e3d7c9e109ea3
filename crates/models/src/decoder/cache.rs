//! The KV cache: one pool of pages that all sequences share, and the ops that write and read it.

use ferrokern::{
    Attention, CacheAppend, Element, Float, Op, Result, Rope, Stream, Tensor, View, ViewMut, e4m3,
};

use super::{CacheScales, Decoder, Input, Places};

/// The tokens of a page. Small pages waste little memory at the end of each sequence.
pub const PAGE_TOKENS: usize = 16;

/// The keys and the values of every layer. A page has the same id in all of them.
pub struct PagedCache<T> {
    layers: Vec<Layer<T>>,
    /// That of each layer.
    windows: Vec<Option<usize>>,
    sinks: Vec<Option<Tensor<f32, 1>>>,
    attention_scale: Option<f32>,
    /// Under latent attention, the values are so many of the keys' columns, and their own pools are empty.
    latent_width: Option<usize>,
}

/// Each pair is for the keys and for the values. A pool is `[pages, kv_heads, PAGE_TOKENS, head_dim]`, so that each
/// block of attention reads long runs of memory.
enum Layer<T> {
    Float([Tensor<T, 4>; 2]),
    Fp8 { pools: [Tensor<e4m3, 4>; 2], scales: [Tensor<f32, 1>; 2] },
}

/// The ops take a page's tokens before its heads.
const TOKENS_FIRST: [usize; 4] = [0, 2, 1, 3];

fn read<C: Element>(pool: &Tensor<C, 4>) -> Result<View<'_, C, 4>> {
    pool.view().permute(TOKENS_FIRST)
}

fn write<C: Element>(pool: &mut Tensor<C, 4>) -> Result<ViewMut<'_, C, 4>> {
    pool.view_mut().permute(TOKENS_FIRST)
}

impl<T: Float> PagedCache<T> {
    pub(super) fn new(
        stream: &Stream,
        model: &dyn Decoder<T>,
        pages: usize,
        scales: Option<&CacheScales>,
    ) -> Result<Self> {
        let dimensions = model.dimensions();
        let (shape, latent_width) = (
            [pages, dimensions.kv_heads, PAGE_TOKENS, dimensions.head_dim],
            model.latent().map(|it| it.width),
        );
        let value_shape = if latent_width.is_some() { [0; 4] } else { shape };
        let sinks = |layer| model.sinks(layer).map(|sinks| stream.upload(sinks, [sinks.len()])).transpose();
        let layer = |index: usize| {
            let Some(CacheScales(scales)) = scales else {
                return Ok(Layer::Float([stream.zeros(shape)?, stream.zeros(value_shape)?]));
            };
            let [keys, values] = scales[index].each_ref().map(|scales| stream.upload(scales, [scales.len()]));
            Ok(Layer::Fp8 {
                pools: [stream.zeros(shape)?, stream.zeros(value_shape)?],
                scales: [keys?, values?],
            })
        };
        Ok(Self {
            layers: (0..dimensions.layers).map(layer).collect::<Result<_>>()?,
            windows: (0..dimensions.layers).map(|layer| model.window(layer)).collect(),
            sinks: (0..dimensions.layers).map(sinks).collect::<Result<_>>()?,
            attention_scale: model.attention_scale(),
            latent_width,
        })
    }

    /// Each window, with the first layer that has it.
    pub(super) fn windows(&self) -> impl Iterator<Item = (usize, Option<usize>)> {
        self.windows
            .iter()
            .copied()
            .enumerate()
            .filter(|(layer, window)| !self.windows[..*layer].contains(window))
    }

    /// The keys and the values of each layer, unless they are FP8.
    pub(super) fn float_pools(&self) -> impl Iterator<Item = &[Tensor<T, 4>; 2]> {
        self.layers
            .iter()
            .filter_map(|layer| if let Layer::Float(pools) = layer { Some(pools) } else { None })
    }

    /// Queues the append of each token's key and value to the cache of `layer`.
    pub fn append(
        &mut self,
        stream: &Stream,
        layer: usize,
        [k, v]: [View<T, 3>; 2],
        places: &Places,
    ) -> Result<()> {
        match &mut self.layers[layer] {
            Layer::Float([keys, values]) => {
                CacheAppend::new(k, places.slots).values(v, write(values)?).launch(stream, write(keys)?)
            }
            Layer::Fp8 { pools: [keys, values], scales } => {
                CacheAppend::quantized(k, places.slots, &scales[0])
                    .quantized_values(v, write(values)?, &scales[1])
                    .launch(stream, write(keys)?)
            }
        }
    }

    /// The same in one launch with `rope`, which rotates the keys too, and writes the rotated `query`.
    pub fn rotate_and_append<'a>(
        &'a mut self,
        stream: &Stream,
        layer: usize,
        rope: Rope<'a, T>,
        [k, v]: [View<'a, T, 3>; 2],
        places: &Places<'a>,
        query: &mut Tensor<T, 3>,
    ) -> Result<()> {
        match &mut self.layers[layer] {
            Layer::Float([keys, values]) => {
                rope.append(k, v, places.slots, write(keys)?, write(values)?).launch(stream, query)
            }
            Layer::Fp8 { pools: [keys, values], scales } => rope
                .append_quantized(k, v, places.slots, write(keys)?, write(values)?, &scales[0], &scales[1])
                .launch(stream, query),
        }
    }

    /// The same under latent attention: `rope` also normalises each token's `latent` row with `weight`, and rotates its
    /// key.
    pub fn rotate_and_append_latent<'a>(
        &'a mut self,
        stream: &Stream,
        layer: usize,
        rope: Rope<'a, T>,
        (latent, weight): (View<'a, T, 2>, View<'a, T, 1>),
        places: &Places<'a>,
        query: ViewMut<T, 3>,
    ) -> Result<()> {
        match &mut self.layers[layer] {
            Layer::Float([pool, _]) => rope.append_latent(latent, weight, places.slots, write(pool)?),
            Layer::Fp8 { pools: [pool, _], scales: [scale, _] } => {
                rope.append_latent_quantized(latent, weight, places.slots, write(pool)?, &*scale)
            }
        }
        .launch(stream, query)
    }

    /// Queues causal attention of `query`, each sequence's last tokens, over the cache of `layer`. It has the
    /// model's [window](Decoder::window), [scale](Decoder::attention_scale) and [sinks](Decoder::sinks).
    pub fn attend(
        &self,
        stream: &Stream,
        layer: usize,
        query: View<T, 3>,
        places: &Places,
        output: &mut Input<T>,
    ) -> Result<()> {
        let ([tokens, heads, head_dim], attention) = (query.shape(), self.attention(layer, query, places)?);
        let shape = places.attention_shape([tokens, heads, self.latent_width.unwrap_or(head_dim)]);
        let list = places.work_lists.iter().find(|(window, _)| *window == self.windows[layer]);
        let attention = list.map_or(attention, |(_, list)| attention.work_list(list));
        output.fill(stream, |rows| attention.launch(stream, rows.view_mut().reshape(shape)?))
    }

    /// The call that [`attend`](Self::attend) launches, which a work list is made from.
    pub(super) fn attention<'a>(
        &'a self,
        layer: usize,
        query: View<'a, T, 3>,
        places: &Places<'a>,
    ) -> Result<Attention<'a, T>> {
        let query = query.reshape(places.attention_shape(query.shape()))?;
        let attention = match (&self.layers[layer], self.latent_width) {
            (Layer::Float([keys, values]), None) => Attention::new(query, read(keys)?, read(values)?),
            (Layer::Float([pool, _]), Some(width)) => {
                Attention::new(query, read(pool)?, read(pool)?.slice(3, ..width)?)
            }
            (Layer::Fp8 { pools: [keys, values], scales }, None) => {
                Attention::quantized(query, read(keys)?, read(values)?, &scales[0], &scales[1])
            }
            (Layer::Fp8 { pools: [pool, _], scales: [scale, _] }, Some(width)) => {
                Attention::quantized(query, read(pool)?, read(pool)?.slice(3, ..width)?, scale, scale)
            }
        };
        let attention = self.sinks[layer].as_ref().map_or(attention, |sinks| attention.sinks(sinks));
        let attention = attention.paged(places.table, places.lengths).causal();
        let attention = self.windows[layer].map_or(attention, |tokens| attention.window(tokens));
        let attention = self.attention_scale.map_or(attention, |scale| attention.scale(scale));
        Ok(if places.is_decode() { attention } else { attention.packed_queries(places.starts) })
    }
}
