//! Describes a checked call to the kernels.

use std::f64::consts::LOG2_E;

use ferrokern_kernels::attention::{
    Heads, MAX_TOKENS, Pages, Problem, RUN_KEYS, Scoring, Sequences, Tree, Validation,
};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::faults::Faults;
use ferrokern_simt::Address;

use super::{Attention, EXPANDED_DIMS, MAX_HEAD_DIM, WorkList, with_tensors};
use crate::ops::Launcher;
use crate::ops::axes::{self, is_aligned, optional, stride_of};
use crate::{Element, Float, View};

/// With no `output`, it describes one that is aligned. The problem validates nothing, and has no partial results.
pub fn describe<T: Float>(op: &Attention<T>, output: Option<View<T, 4>>) -> Problem {
    let [key, value] = with_tensors!(op.cache, |tensors| tensors.map(|view| heads(view, [0, 1, 2])));
    let ([_, _, head_count, head_dim], [_, [_, _, kv_heads, value_dim]]) =
        (op.query.shape(), op.cache.shapes());
    let (sequences, team) = (sequences(op), Divisor::<usize>::new(1));
    let dims = [head_dim as u32, value_dim as u32];
    // The latent kernels load no values.
    let is_whole = (head_dim == value_dim || dims == EXPANDED_DIMS || dims[0] > MAX_HEAD_DIM)
        && key.aligned
        && value.aligned
        && sequences.pages.size.value().is_multiple_of(RUN_KEYS);
    Problem {
        query: heads(op.query, [0, 1, 2]),
        key,
        value,
        output: output.map_or(Heads { aligned: true, ..Heads::default() }, |view| heads(view, [0, 1, 2])),
        lse: op.lse.map(|view| heads(view, [0, 1, 2])).unwrap_or_default(),
        sequences,
        scoring: scoring(op),
        heads: Divisor::<u32>::new(head_count as u32),
        group: Divisor::<u32>::new((head_count / kv_heads.max(1)) as u32),
        head_dim: head_dim as u32,
        value_dim: value_dim as u32,
        whole_dim: if is_whole { head_dim as u32 } else { 0 },
        partials: Address::NULL,
        sinks: optional(op.sinks),
        scales: op.cache.scales().map(|scales| scales.map(axes::scales)).unwrap_or_default(),
        validation: Validation { team, members: 0, listed_spans: Address::NULL, faults: Faults::default() },
    }
}

/// Has a launch of `threads` check whatever the call has on the device. A call asks once.
pub fn validation<T: Float>(op: &Attention<T>, threads: usize, launcher: &mut Launcher) -> Validation {
    let is_needed = op.length_operands().next().is_some() || op.tree.is_some() || op.work_list.is_some();
    let team = (threads / op.sequences().max(1)).clamp(1, checks(op));
    Validation {
        team: Divisor::<usize>::new(team),
        members: if is_needed { team * op.sequences() } else { 0 },
        listed_spans: op.work_list.map_or(Address::NULL, WorkList::spans),
        faults: if is_needed { launcher.faults() } else { Faults::default() },
    }
}

/// The most checks of one sequence.
pub fn checks<T: Float>(op: &Attention<T>) -> usize {
    let drafts = op.tree.map_or(0, |masks| (32 * masks.shape()[2]).min(masks.shape()[1]));
    1 + drafts + op.keys.table().map_or(0, |table| table.shape()[1])
}

/// `axes` are those of the batch, the tokens and the heads.
fn heads<T: Element, const R: usize>(view: View<T, R>, axes: [usize; 3]) -> Heads {
    let strides @ [batch_stride, token_stride, head_stride] = axes.map(|axis| stride_of(view, axis));
    let address = view.address();
    Heads { address, batch_stride, token_stride, head_stride, aligned: is_aligned::<T>(address, strides) }
}

fn sequences<T: Float>(op: &Attention<T>) -> Sequences {
    let ([[pool, page_size, ..], _], table) = (op.cache.shapes(), op.keys.table());
    Sequences {
        count: op.sequences(),
        queries: op.query.shape()[1] as u32,
        keys: op.key_room() as u32,
        longest: op.bias.map_or(usize::MAX, |bias| bias.shape()[3]).min(op.key_room()) as u32,
        are_settled: false,
        query_starts: optional(op.query_starts),
        key_starts: optional(op.keys.starts()),
        key_lengths: optional(op.keys.lengths()),
        pages: Pages {
            table: optional(table),
            row_stride: table.map_or(0, |table| table.strides()[0]),
            size: Divisor::<u32>::new(table.map_or(RUN_KEYS, |_| page_size as u32)),
            count: pool as u32,
        },
    }
}

fn scoring<T: Float>(op: &Attention<T>) -> Scoring {
    let reach = op.window.map_or(usize::MAX, |window| window - 1).min(MAX_TOKENS as usize) as i32;
    let adjusted = op.soft_cap.is_some() || op.slopes.is_some() || op.bias.is_some();
    Scoring {
        behind: reach,
        ahead: if op.causal { 0 } else { reach },
        adjusted,
        scale: (op.effective_scale() / op.soft_cap.map_or(1.0, f64::from)) as f32,
        cap: op.soft_cap.unwrap_or(0.0),
        slopes: optional(op.slopes),
        bias: op.bias.map(|view| heads(view, [0, 2, 1])).unwrap_or_default(),
        scale_log2: (if adjusted { 1.0 } else { op.effective_scale() } * LOG2_E) as f32,
        tree: op.tree.map_or_else(Tree::default, |view| Tree {
            masks: heads(view, [0, 1, 2]),
            words: view.shape()[2] as u32,
        }),
    }
}
