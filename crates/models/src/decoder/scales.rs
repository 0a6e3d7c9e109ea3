//! The scales of an FP8 KV cache.

use std::ops::Range;
use std::sync::Arc;

use ferrokern::{Float, Stream};

use super::{Decoder, Dimensions, PAGE_TOKENS, Sampling, Sequence};
use crate::{Checkpoint, Error, Result};

const LARGEST_E4M3: f32 = 448.0;
/// Other texts reach larger values than a calibration's. e4m3 is a float, so room for them costs almost no precision.
const HEADROOM: f32 = 4.0;

/// The names of the scales of keys and of values in an attention block. Tools and their versions differ.
const NAMES: [[&str; 2]; 4] = [
    ["k_scale", "v_scale"],
    ["attn.k_scale", "attn.v_scale"],
    ["k_proj.k_scale", "v_proj.v_scale"],
    ["kv_scale", "kv_scale"],
];

/// What the stored keys and values of each layer are multiplied by: one scale for each KV head, or one for all.
#[derive(Clone, Debug, PartialEq)]
pub struct CacheScales(pub(super) Vec<[Vec<f32>; 2]>);

impl CacheScales {
    /// Runs `model` on `ids`, cut to its context, and scales each head by the largest value that it meets.
    pub fn calibrate<T: Float>(model: Arc<dyn Decoder<T>>, stream: &Stream, ids: &[u32]) -> Result<Self> {
        let Dimensions { kv_heads, head_dim, context, .. } = model.dimensions();
        let ids = &ids[..ids.len().min(context)];
        let mut sequence = Sequence::new(model, stream, ids.len(), Sampling::default())?;
        sequence.prefill(ids)?;
        if !stream.download_with_bad_rows(sequence.token())?.1.is_empty() {
            return Err(Error::Overflow { element: T::NAME });
        }
        let scales = |pool| -> Result<Vec<f32>> {
            let mut largest = vec![0f32; kv_heads];
            for (head, values) in
                (0..kv_heads).cycle().zip(stream.download::<T, 4>(pool)?.chunks(PAGE_TOKENS * head_dim))
            {
                largest[head] =
                    values.iter().fold(largest[head], |most, value| most.max(value.to_f32().abs()));
            }
            let scale = |largest: f32| Some(largest / (LARGEST_E4M3 / HEADROOM)).filter(|it| it.is_normal());
            Ok(largest.into_iter().map(|largest| scale(largest).unwrap_or(1.0)).collect())
        };
        let layers =
            sequence.batch.cache.float_pools().map(|[keys, values]| Ok([scales(keys)?, scales(values)?]));
        layers.collect::<Result<_>>().map(Self)
    }

    /// Those of `checkpoint`, if its first layer has any. `block` gives the name of a layer's attention block.
    pub(crate) fn read(
        checkpoint: &Checkpoint,
        Dimensions { layers, kv_heads, .. }: Dimensions,
        block: impl Fn(usize) -> String,
    ) -> Result<Option<Self>> {
        let name = |layer, part: &str| format!("{}.{part}", block(layer));
        let is_stored = |parts: &[&str; 2]| parts.iter().any(|part| checkpoint.contains(&name(0, part)));
        let Some([key, value]) = NAMES.into_iter().find(is_stored) else { return Ok(None) };
        let read = |layer, part| checkpoint.read_scales(&name(layer, part), kv_heads);
        let layers = (0..layers).map(|layer| Ok([read(layer, key)?, read(layer, value)?]));
        layers.collect::<Result<_>>().map(|layers| Some(Self(layers)))
    }

    /// Those of some KV `heads`.
    pub(crate) fn of_heads(mut self, heads: Range<usize>) -> Self {
        for scales in self.0.iter_mut().flatten().filter(|scales| scales.len() > 1) {
            *scales = scales[heads.clone()].to_vec();
        }
        self
    }
}
