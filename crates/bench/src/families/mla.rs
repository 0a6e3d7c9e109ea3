//! Latent attention. The shape is batch x heads x keys.
//!
//! Each sequence decodes one query from shuffled pages. The type is the cache's; over `e4m3`, the queries are `bf16`.
//! With the option `prefill`, every key has a query instead, over expanded heads and under a causal mask.

use ferrokern::{Attention, Float, Result, Tensor, bf16, e4m3};
use rand::Rng;
use rand::rngs::SmallRng;
use rand_distr::StandardNormal;

use super::Found;
use crate::case::{Case, Dtype};
use crate::inputs::Tensors;
use crate::workload::{BufferSet, FloatOp, Workload};

const PAGE_TOKENS: usize = 64;
/// The head dims of the key and the value, in the cache and once it is expanded.
const LATENT_DIMS: [usize; 2] = [576, 512];
const EXPANDED_DIMS: [usize; 2] = [192, 128];
/// That of `workloads.py`.
const SCALE: f32 = 0.07;

pub fn find(case: &Case) -> Found {
    Ok(match (case.op.as_str(), case.option.as_deref()) {
        ("mla", None) if case.dtype == Dtype::E4m3 => {
            let decode = Decode(case.sizes()?);
            let operations = decode.operations();
            Some(Workload { operations, buffer_set: Box::new(move |tensors| decode.over_fp8(tensors)) })
        }
        ("mla", None) => Workload::of_floats(case.dtype, Decode(case.sizes()?)),
        ("mla", Some("prefill")) => Workload::of_floats(case.dtype, Prefill(case.sizes()?)),
        _ => None,
    })
}

/// Those of both products, if each head of each sequence has so many `scores`.
fn operations([batch, heads, _]: [usize; 3], scores: f64, [key_dim, value_dim]: [usize; 2]) -> f64 {
    2.0 * batch as f64 * heads as f64 * scores * (key_dim + value_dim) as f64
}

struct Decode([usize; 3]);

/// All that a decode has besides its cache.
struct Batch<T: Float> {
    query: Tensor<T, 4>,
    table: Tensor<i32, 2>,
    lengths: Tensor<i32, 1>,
    output: Tensor<T, 4>,
}

impl Decode {
    fn pool(&self) -> [usize; 4] {
        let [batch, _, keys] = self.0;
        [batch.saturating_mul(keys.div_ceil(PAGE_TOKENS)), PAGE_TOKENS, 1, LATENT_DIMS[0]]
    }

    fn batch<T: Float>(&self, tensors: &mut Tensors) -> Result<Batch<T>> {
        let [batch, heads, keys] = self.0;
        Ok(Batch {
            query: tensors.normal([batch, 1, heads, LATENT_DIMS[0]])?,
            table: tensors.shuffled_ids([batch, keys.div_ceil(PAGE_TOKENS)])?,
            lengths: tensors.lengths(batch, keys)?,
            output: tensors.output([batch, 1, heads, LATENT_DIMS[1]])?,
        })
    }

    fn over_fp8(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let pool @ [pages, tokens, _, dim] = self.pool();
        let draw = |random: &mut SmallRng| e4m3::from_f32(random.sample(StandardNormal));
        let codes = tensors.drawn([pages.saturating_mul(tokens), dim], draw)?;
        let Batch { query, table, lengths, mut output } = self.batch::<bf16>(tensors)?;
        let scale = tensors.stream().upload(&[1.0], [1])?;
        Ok(Box::new(move |stream, action| {
            let cache = codes.view().reshape(pool)?;
            let op = Attention::quantized(&query, cache, cache.slice(3, ..LATENT_DIMS[1])?, &scale, &scale);
            action.apply(stream, op.scale(SCALE).paged(&table, &lengths), &mut output)
        }))
    }
}

impl FloatOp for Decode {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let cache = tensors.normal(self.pool())?;
        let Batch { query, table, lengths, mut output } = self.batch::<T>(tensors)?;
        Ok(Box::new(move |stream, action| {
            let op = Attention::new(&query, &cache, cache.view().slice(3, ..LATENT_DIMS[1])?);
            action.apply(stream, op.scale(SCALE).paged(&table, &lengths), &mut output)
        }))
    }

    fn operations(&self) -> Option<f64> {
        Some(operations(self.0, self.0[2] as f64, LATENT_DIMS))
    }
}

struct Prefill([usize; 3]);

impl FloatOp for Prefill {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let [batch, heads, keys] = self.0;
        let [wide, narrow] = EXPANDED_DIMS.map(|dim| [batch, keys, heads, dim]);
        let (q, k, v) = (tensors.normal(wide)?, tensors.normal(wide)?, tensors.normal(narrow)?);
        let mut output = tensors.output::<T, 4>(narrow)?;
        Ok(Box::new(move |stream, action| {
            action.apply(stream, Attention::new(&q, &k, &v).causal(), &mut output)
        }))
    }

    /// By convention, a causal mask halves them.
    fn operations(&self) -> Option<f64> {
        Some(operations(self.0, (self.0[2] as f64).powi(2) / 2.0, EXPANDED_DIMS))
    }
}
