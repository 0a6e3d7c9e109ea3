//! What [`Attention`] refuses.

use std::ops::RangeInclusive;

use ferrokern_kernels::attention::{MAX_TOKENS, latent};

use super::{Attention, Keys, MAX_HEAD_DIM, with_tensors};
use crate::error::Argument;
use crate::ops::axes::require_rows;
use crate::{Element, Error, Float, Result, View};

/// A tree mask has a bit for at most as many queries as there can be.
const MOST_MASK_WORDS: usize = MAX_TOKENS as usize / 32;

fn argument(name: &'static str) -> Argument {
    Argument("Attention", name)
}

pub fn inputs<T: Float>(op: &Attention<T>) -> Result<()> {
    if let Some(method) = op.displaced {
        let expected = "only one of `key_lengths`, `packed_keys` and `paged`";
        return Err(Error::Value(
            argument(method).has("another kind of keys set after it".to_owned(), expected),
        ));
    }
    heads(op)?;
    scales(op)?;
    queries(op)?;
    keys(op)?;
    per_row_tensors(op)?;
    tree(op)?;
    within("scale", op.scale, 1e-30..=1e30)?;
    within("soft_cap", op.soft_cap, 1e-6..=1e6)?;
    match op.window {
        Some(0) => Err(argument("window").bad_value(0, "at least 1, for the token itself")),
        _ => Ok(()),
    }
}

fn within(name: &'static str, value: Option<f32>, range: RangeInclusive<f32>) -> Result<()> {
    match value {
        Some(value) if !range.contains(&value) => Err(argument(name)
            .bad_value(value, format!("a number from {:e} to {:e}", range.start(), range.end()))),
        _ => Ok(()),
    }
}

pub fn output<T: Float>(op: &Attention<T>, output: View<T, 4>) -> Result<()> {
    argument("output").require_shape(&output.shape(), &op.output_shape(), ("query", &op.query.shape()))?;
    tokens("output", output)
}

fn tokens<T: Element>(name: &'static str, view: View<T, 4>) -> Result<()> {
    if view.shape()[1].max(view.shape()[2]) > MAX_TOKENS as usize {
        return Err(argument(name)
            .bad_shape(&view.shape(), format!("at most {MAX_TOKENS} tokens, and as many heads")));
    }
    require_rows(argument(name), view)
}

fn heads<T: Float>(op: &Attention<T>) -> Result<()> {
    let (query @ [_, _, heads, dim], [key @ [batch, keys, kv_heads, _], value]) =
        (op.query.shape(), op.cache.shapes());
    for (name, shape, if_latent) in [("query", query, latent::KEY_DIM), ("value", value, latent::VALUE_DIM)] {
        let widest = if op.cache.is_latent() { if_latent } else { MAX_HEAD_DIM };
        if !(8..=widest as usize).contains(&shape[3]) || !shape[3].is_multiple_of(8) {
            let expected = format!(
                "[batch, tokens, heads, head_dim] with a head dim that is a multiple of 8 up to {MAX_HEAD_DIM}, or up \
                 to {if_latent} if `value` is a view of the first columns of `key`"
            );
            return Err(argument(name).bad_shape(&shape, expected));
        }
    }
    argument("key").require_shape(&key, &[batch, keys, kv_heads, dim], ("query", &query))?;
    if !heads.is_multiple_of(kv_heads) {
        return Err(
            argument("key").bad_shape(&key, format!("a number of heads that divides the {heads} of `query`"))
        );
    }
    argument("value").require_shape(&value, &[batch, keys, kv_heads, value[3]], ("key", &key))?;
    if dim > MAX_HEAD_DIM as usize && size_of::<T>() != 2 {
        let expected = format!("f16 or bf16, for a head dim above {MAX_HEAD_DIM}");
        return Err(Error::Value(argument("query").has(format!("the type {}", T::NAME), expected)));
    }
    tokens("query", op.query)?;
    with_tensors!(op.cache, |[key, value]| tokens("key", key).and_then(|()| tokens("value", value)))
}

fn scales<T: Float>(op: &Attention<T>) -> Result<()> {
    let (Some(scales), [[_, _, kv_heads, _], _]) = (op.cache.scales(), op.cache.shapes()) else {
        return Ok(());
    };
    if size_of::<T>() != 2 {
        return Err(Error::Value(
            argument("query").has(format!("the type {}", T::NAME), "f16 or bf16, beside an FP8 cache"),
        ));
    }
    for (name, scales) in ["key_scales", "value_scales"].into_iter().zip(scales) {
        if ![1, kv_heads].contains(&scales.len()) {
            return Err(argument(name)
                .bad_shape(&scales.shape(), format!("[{kv_heads}], one for each KV head, or [1]")));
        }
    }
    Ok(())
}

fn queries<T: Float>(op: &Attention<T>) -> Result<()> {
    let (Some(starts), query @ [_, tokens, heads, dim]) = (op.query_starts, op.query.shape()) else {
        return Ok(());
    };
    // Without a sequence nothing would check the offsets, nor own a token.
    if starts.len() < if tokens == 0 { 1 } else { 2 } {
        return Err(
            argument("query_starts").bad_shape(&starts.shape(), "an offset for each sequence, and one more")
        );
    }
    argument("query").require_shape(&query, &[1, tokens, heads, dim], ("query_starts", &starts.shape()))?;
    require_rows(argument("query_starts"), starts)
}

fn keys<T: Float>(op: &Attention<T>) -> Result<()> {
    let (key @ [pool, tokens, kv_heads, dim], count, query) =
        (op.cache.shapes()[0], op.sequences(), op.query.shape());
    let starts = op.query_starts.map(|starts| starts.shape());
    let counter = starts.as_ref().map_or(("query", &query[..]), |shape| ("query_starts", shape));
    let vector = |name, vector: View<i32, 1>, len| {
        argument(name).require_shape(&vector.shape(), &[len], counter)?;
        require_rows(argument(name), vector)
    };
    op.keys.lengths().map_or(Ok(()), |lengths| vector("key_lengths", lengths, count))?;
    match op.keys {
        Keys::Whole | Keys::Counted(_) => {
            argument("key").require_shape(&key, &[count, tokens, kv_heads, dim], counter)
        }
        Keys::Packed(starts) => {
            vector("key_starts", starts, count + 1)?;
            argument("key").require_shape(&key, &[1, tokens, kv_heads, dim], ("key_starts", &starts.shape()))
        }
        Keys::Paged { table, .. } => {
            if tokens == 0 || pool > i32::MAX as usize {
                let expected = "fewer than 2^31 pages, each of at least one token";
                return Err(argument("key").bad_shape(&key, expected));
            }
            argument("page_table").require_shape(&table.shape(), &[count, table.shape()[1]], counter)?;
            if op.key_room() > MAX_TOKENS as usize {
                let expected = format!("pages for at most {MAX_TOKENS} tokens in a row");
                return Err(argument("page_table").bad_shape(&table.shape(), expected));
            }
            require_rows(argument("page_table"), table)
        }
    }
}

fn per_row_tensors<T: Float>(op: &Attention<T>) -> Result<()> {
    let query @ [batch, queries, heads, _] = op.query.shape();
    for (name, vector) in [("slopes", op.slopes), ("sinks", op.sinks)] {
        let Some(vector) = vector else { continue };
        argument(name).require_shape(&vector.shape(), &[heads], ("query", &query))?;
        require_rows(argument(name), vector)?;
    }
    if let Some(lse) = op.lse {
        argument("log_sum_exp").require_shape(&lse.shape(), &[batch, queries, heads], ("query", &query))?;
    }
    let Some(bias) = op.bias else { return Ok(()) };
    let keys = if op.keys.starts().is_some() { bias.shape()[3] } else { op.key_room() };
    let whole = [op.sequences(), heads, queries, keys];
    if (0..4).any(|axis| bias.shape()[axis] != whole[axis] && (axis == 3 || bias.shape()[axis] != 1)) {
        let expected = format!("{whole:?}, or 1 along any but the last axis");
        return Err(argument("bias").bad_shape(&bias.shape(), expected));
    }
    require_rows(argument("bias"), bias)
}

fn tree<T: Float>(op: &Attention<T>) -> Result<()> {
    let (Some(masks), query @ [batch, queries, ..]) = (op.tree, op.query.shape()) else { return Ok(()) };
    let words = masks.shape()[2].clamp(1, MOST_MASK_WORDS);
    argument("tree_mask").require_shape(&masks.shape(), &[batch, queries, words], ("query", &query))?;
    if op.slopes.is_some() {
        let expected = "no ALiBi beside a tree mask, since a draft token's place is not its position";
        return Err(Error::Value(argument("slopes").has("a tree mask beside it".to_owned(), expected)));
    }
    require_rows(argument("tree_mask"), masks)
}
