//! Describes a checked call to the kernels.

use std::f64::consts::LOG2_E;

use ferrokern_kernels::attention::{Heads, MAX_TOKENS, Pages, Problem, Scoring, Sequences};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::faults::Faults;

use super::{Attention, Keys};
use crate::ops::Launcher;
use crate::ops::axes::{is_aligned, optional, stride_of};
use crate::{Element, Float, View};

pub fn describe<T: Float>(op: &Attention<T>, launcher: &mut Launcher, output: View<T, 4>) -> Problem {
    let [query, key, value, output] = [op.query, op.key, op.value, output].map(|view| heads(view, [0, 1, 2]));
    let [_, _, head_count, head_dim] = op.query.shape();
    Problem {
        query,
        key,
        value,
        output,
        lse: op.lse.map(|view| heads(view, [0, 1, 2])).unwrap_or_default(),
        sequences: sequences(op, launcher),
        scoring: scoring(op),
        heads: Divisor::<usize>::new(head_count),
        group: Divisor::<usize>::new(head_count / op.key.shape()[2]),
        head_dim: head_dim as u32,
    }
}

/// `axes` are those of the batch, the tokens and the heads.
fn heads<T: Element, const R: usize>(view: View<T, R>, axes: [usize; 3]) -> Heads {
    let strides @ [batch_stride, token_stride, head_stride] = axes.map(|axis| stride_of(view, axis));
    let address = view.address();
    Heads { address, batch_stride, token_stride, head_stride, aligned: is_aligned::<T>(address, strides) }
}

fn sequences<T: Float>(op: &Attention<T>, launcher: &mut Launcher) -> Sequences {
    let ([pool, page_size, ..], table) = (op.key.shape(), op.keys.table());
    let mut sequences = Sequences {
        count: op.sequences(),
        queries: op.query.shape()[1] as u32,
        keys: op.key_room() as u32,
        query_starts: optional(op.query_starts),
        key_starts: optional(op.keys.starts()),
        key_lengths: optional(op.keys.lengths()),
        pages: Pages {
            table: optional(table),
            row_stride: table.map_or(0, |table| table.strides()[0]),
            width: Divisor::<usize>::new(table.map_or(1, |table| table.shape()[1])),
            count: pool as u32,
            shift: if matches!(op.keys, Keys::Paged { .. }) { page_size.ilog2() } else { 0 },
        },
        faults: Faults::default(),
    };
    if sequences.are_ragged() {
        sequences.faults = launcher.faults();
    }
    sequences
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
    }
}
