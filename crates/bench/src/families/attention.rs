//! Attention. The shape is batch x heads x kv_heads x length x head_dim.
//!
//! The option is `causal`, or `causal_windowN`, or neither; and then `_paged` or `_mixed`, or neither.

use ferrokern::{Attention, Float, Result};

use super::Found;
use super::decode::PAGE_TOKENS;
use crate::case::Case;
use crate::inputs::Tensors;
use crate::workload::{BufferSet, FloatOp, Workload};

pub fn find(case: &Case) -> Found {
    if case.op != "attention" {
        return Ok(None);
    }
    let mut words = case.option.iter().flat_map(|option| option.split('_')).peekable();
    let causal = words.next_if_eq(&"causal").is_some();
    let size = |word: &str| word.strip_prefix("window")?.parse::<usize>().ok();
    let window = words.next_if(|word| causal && size(word).is_some()).and_then(size);
    let batch = match (words.next(), words.next()) {
        (None, _) => Batch::Dense,
        (Some("paged"), None) => Batch::Paged,
        (Some("mixed"), None) => Batch::Mixed,
        _ => return Ok(None),
    };
    Ok(Workload::of_floats(case.dtype, AttentionCase { sizes: case.sizes()?, causal, window, batch }))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Batch {
    Dense,
    /// The keys and values lie in shuffled pages.
    Paged,
    /// Packed, with lengths spread evenly from zero to twice the mean.
    Mixed,
}

#[derive(Clone, Copy)]
struct AttentionCase {
    sizes: [usize; 5],
    causal: bool,
    window: Option<usize>,
    batch: Batch,
}

impl AttentionCase {
    fn lengths(&self) -> impl Iterator<Item = usize> {
        let ([count, _, _, mean, _], mixed) = (self.sizes, self.batch == Batch::Mixed);
        (0..count).map(move |index| {
            // A short one and a long one in turn, which add up to twice the mean.
            let spread = if mixed { mean.saturating_mul(count - 1 - index / 2 * 2) / count } else { 0 };
            if index % 2 == 0 { mean - spread } else { mean.saturating_add(spread) }
        })
    }
}

impl FloatOp for AttentionCase {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let Self { sizes: [count, heads, kv_heads, length, dim], causal, window, batch } = *self;
        let (tokens, pages) = (count.saturating_mul(length), length.div_ceil(PAGE_TOKENS));
        let ([a, b], [c, d]) = match batch {
            Batch::Dense => ([count, length], [count, length]),
            Batch::Paged => ([count, length], [count.saturating_mul(pages), PAGE_TOKENS]),
            Batch::Mixed => ([1, tokens], [1, tokens]),
        };
        let (queries, keys) = ([a, b, heads, dim], [c, d, kv_heads, dim]);
        let (q, k, v) = (tensors.normal(queries)?, tensors.normal(keys)?, tensors.normal(keys)?);
        let mut output = tensors.output::<T, 4>(queries)?;
        let (lengths, starts) = (tensors.lengths(count, length)?, tensors.starts(self.lengths())?);
        let table = tensors.shuffled_ids([count, if batch == Batch::Paged { pages } else { 0 }])?;
        Ok(Box::new(move |stream, action| {
            let op = Attention::new(&q, &k, &v);
            let op = match batch {
                Batch::Dense => op,
                Batch::Paged => op.paged(&table, &lengths),
                Batch::Mixed => op.packed_queries(&starts).packed_keys(&starts),
            };
            let op = window.map_or(op, |tokens| op.window(tokens));
            action.apply(stream, if causal { op.causal() } else { op }, &mut output)
        }))
    }

    /// The two products, over the area that the mask leaves. By convention, a causal mask halves it.
    fn operations(&self) -> Option<f64> {
        let area = |length: usize| {
            let (length, beyond) =
                (length as f64, self.window.map_or(0, |tokens| length.saturating_sub(tokens)));
            if self.causal { (length * length - (beyond as f64).powi(2)) / 2.0 } else { length * length }
        };
        let [_, heads, _, _, dim] = self.sizes.map(|size| size as f64);
        Some(4.0 * heads * dim * self.lengths().map(area).sum::<f64>())
    }
}
