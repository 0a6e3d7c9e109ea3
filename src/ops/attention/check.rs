//! What [`Attention`] refuses.

use std::ops::RangeInclusive;

use ferrokern_kernels::attention::{MAX_TOKENS, SMALLEST_PAGE};

use super::{Attention, Keys};
use crate::error::Argument;
use crate::ops::axes::require_rows;
use crate::{Error, Float, Result, View};

fn argument(name: &'static str) -> Argument {
    Argument("Attention", name)
}

pub fn all<T: Float>(op: &Attention<T>, output: View<T, 4>) -> Result<()> {
    if let Some(method) = op.displaced {
        let expected = "only one of `key_lengths`, `packed_keys` and `paged`";
        return Err(Error::Value(
            argument(method).has("another kind of keys set after it".to_owned(), expected),
        ));
    }
    heads(op, output)?;
    queries(op)?;
    keys(op)?;
    per_row_tensors(op)?;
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

fn heads<T: Float>(op: &Attention<T>, output: View<T, 4>) -> Result<()> {
    let (query @ [_, _, heads, dim], key @ [batch, keys, kv_heads, _]) = (op.query.shape(), op.key.shape());
    if !(8..=256).contains(&dim) || !dim.is_multiple_of(8) {
        let expected = "[batch, queries, heads, head_dim] with a head dim that is a multiple of 8 up to 256";
        return Err(argument("query").bad_shape(&query, expected));
    }
    argument("key").require_shape(&key, &[batch, keys, kv_heads, dim], ("query", &query))?;
    if !heads.is_multiple_of(kv_heads) {
        return Err(
            argument("key").bad_shape(&key, format!("a number of heads that divides the {heads} of `query`"))
        );
    }
    argument("value").require_shape(&op.value.shape(), &key, ("key", &key))?;
    argument("output").require_shape(&output.shape(), &query, ("query", &query))?;
    for (name, view) in [("query", op.query), ("key", op.key), ("value", op.value), ("output", output)] {
        require_rows(argument(name), view)?;
        if view.shape()[1] > MAX_TOKENS as usize {
            return Err(argument(name).bad_shape(&view.shape(), format!("at most {MAX_TOKENS} tokens")));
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
        (op.key.shape(), op.sequences(), op.query.shape());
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
            if !tokens.is_power_of_two() || tokens < SMALLEST_PAGE as usize || pool > i32::MAX as usize {
                let expected = "fewer than 2^31 pages, whose size is a power of two from 16";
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
    if let Some(slopes) = op.slopes {
        argument("slopes").require_shape(&slopes.shape(), &[heads], ("query", &query))?;
        require_rows(argument("slopes"), slopes)?;
    }
    if let Some(lse) = op.lse {
        argument("log_sum_exp").require_shape(&lse.shape(), &[batch, queries, heads], ("query", &query))?;
    }
    let Some(bias) = op.bias else { return Ok(()) };
    if op.query_starts.is_some() || matches!(op.keys, Keys::Packed(_)) {
        return Err(argument("bias").bad_shape(&bias.shape(), "no bias for packed sequences"));
    }
    let whole = [batch, heads, queries, op.key_room()];
    if (0..4).any(|axis| bias.shape()[axis] != whole[axis] && (axis == 3 || bias.shape()[axis] != 1)) {
        let expected = format!("{whole:?}, or 1 along any but the last axis");
        return Err(argument("bias").bad_shape(&bias.shape(), expected));
    }
    require_rows(argument("bias"), bias)
}
