//! The parameters of the Hopper kernel: its tensor maps, and the order of its tiles.

use ferrokern_kernels::attention::{self as kernels, Problem, Schedule, sm90};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_simt::tma::TensorSpec;

use super::choice::{Choice, is_expanded, tile_width};
use super::{Attention, Cache, problem};
use crate::ops::Launcher;
use crate::ops::axes::stride_of;
use crate::{Element, Float, Result, View};

/// The axes of a map between the head dim and the batch.
pub const TOKENS_FIRST: [usize; 2] = [1, 2];
pub const HEADS_FIRST: [usize; 2] = [2, 1];

/// `view` for TMA, with boxes of `extent` along the `middle` axes.
pub fn boxes<T: Element>(
    view: View<T, 4>,
    middle: [usize; 2],
    [box_rows, box_atoms]: [u32; 2],
) -> TensorSpec {
    TensorSpec {
        address: view.address().0,
        sizes: [3, middle[0], middle[1], 0].map(|axis| view.shape()[axis] as u64),
        strides: [middle[0], middle[1], 0].map(|axis| (stride_of(view, axis) * size_of::<T>()) as u64),
        element_bytes: size_of::<T>() as u32,
        box_rows,
        box_atoms,
        tf32: false,
    }
}

/// The tokens in a box of K or V, which lies in one page and one `step`. None if no such box is large enough.
pub fn box_keys(problem: &Problem, step: u32) -> Option<u32> {
    let pages = &problem.sequences.pages;
    let keys = if pages.table.is_some() { step.min(1 << pages.size.value().trailing_zeros()) } else { step };
    (keys >= sm90::LEAST_BOX_KEYS).then_some(keys)
}

/// Hopper's kernels count their tiles in 32 bits.
pub fn can_count_tiles<T: Float>(op: &Attention<T>) -> bool {
    let [batch, queries, heads, _] = op.query.shape();
    (op.sequences() as u128 + batch as u128 * queries as u128) * (heads as u128) < 1 << 30
}

pub fn is_addressable<T: Element>(view: View<T, 4>) -> bool {
    boxes(view, TOKENS_FIRST, [1, 1]).is_addressable()
}

pub fn can_address<T: Float>(op: &Attention<T>, problem: &Problem, output: Option<View<T, 4>>) -> bool {
    let Cache::Plain([key, value]) = op.cache else { return false };
    can_count_tiles(op)
        && box_keys(problem, sm90::step_keys(tile_width::<T>(problem))).is_some()
        && [op.query, key, value].into_iter().chain(output).all(is_addressable)
}

pub fn launch<T: Float>(
    op: &Attention<T>,
    output: View<T, 4>,
    (choice, schedule): (&Choice, Schedule),
    validates: bool,
    launcher: &mut Launcher,
) -> Result<()> {
    let (Cache::Plain([key, value]), Some(box_keys)) = (op.cache, box_keys(&choice.problem, choice.wide[1]))
    else {
        unreachable!("the call was chosen by `can_address`")
    };
    let (mut problem, sms) = (choice.problem, launcher.properties().sm_count);
    let (Problem { sequences, scoring, .. }, tile_heads) = (problem, schedule.tile.heads.value());
    // A work list's items, and those of packed sequences, go to the blocks in their order.
    let is_in_order = schedule.is_listed() || op.query_starts.is_some();
    let is_general = is_in_order
        || tile_heads > 1
        || sequences.are_ragged()
        || scoring.adjusted
        || op.window.is_some()
        || op.lse.is_some()
        || op.sinks.is_some()
        || op.tree.is_some();
    let stores_boxes = sm90::CONSUMER_ROWS.is_multiple_of(tile_heads);
    let rows = |view, rows: u32| match is_general {
        true => boxes(view, HEADS_FIRST, [tile_heads, (rows / tile_heads).max(1)]),
        false => boxes(view, TOKENS_FIRST, [rows, 1]),
    };

    let (query_tiles, head_tiles) = (schedule.query_tiles.value() as u32, schedule.tile.head_tiles() as u32);
    // Pairs even out causal work, once there are enough tiles that a block takes several anyway.
    let paired = op.causal && !is_in_order && schedule.items > sms as usize;
    let jobs_per_head = if paired { query_tiles.div_ceil(2) } else { query_tiles };
    let jobs =
        if is_in_order { schedule.items as u32 } else { sequences.count as u32 * head_tiles * jobs_per_head };
    if validates {
        problem.validation = problem::validation(op, (jobs.min(sms) * sm90::CHECKERS) as usize, launcher);
    }
    let params = sm90::Params {
        query: launcher.tensor_map(&rows(op.query, sm90::ROWS))?,
        key: launcher.tensor_map(&boxes(key, TOKENS_FIRST, [box_keys, 1]))?,
        value: launcher.tensor_map(&boxes(value, TOKENS_FIRST, [box_keys, 1]))?,
        output: launcher.tensor_map(&rows(output, sm90::CONSUMER_ROWS))?,
        heads: Divisor::<u32>::new(head_tiles),
        group: problem.group,
        query_tiles,
        jobs_per_head: Divisor::<u32>::new(jobs_per_head),
        jobs,
        keys: sequences.keys,
        diagonal: sequences.keys as i32 - if op.causal { sequences.queries as i32 - 1 } else { 0 },
        scale_log2: scoring.scale_log2,
        paired,
        stores_boxes,
        box_shift: box_keys.ilog2(),
        schedule,
        problem,
    };
    let kernel = match (is_general, is_expanded::<T>(&problem)) {
        (true, true) => &kernels::SM90_GENERAL_192,
        (false, true) => &kernels::SM90_192,
        (true, false) => choice.narrowest(&[
            &kernels::SM90_GENERAL_64,
            &kernels::SM90_GENERAL_128,
            &kernels::SM90_GENERAL_256,
        ]),
        (false, false) => choice.narrowest(&[&kernels::SM90_64, &kernels::SM90_128, &kernels::SM90_256]),
    };
    // SAFETY: the maps and the problem describe the checked views, the kernel checks the indices that it reads, a work
    // list was made for this layout, and the partial results fit the scratch memory.
    unsafe { launcher.launch(launcher.blocks::<T, _>(kernel, jobs.min(sms) as usize), &params) }
}
