//! The launches of a layer of experts: route, sort, two grouped products, and the combination.

use ferrokern_kernels::experts::{self, QuantizeParams, combine, dispatch, route, sort};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::rows::{self, BlockScales, Gather, RowSpace, SCALE_BLOCK};
use ferrokern_kernels::quantize::{Encoding, blocks};
use ferrokern_simt::Address;
use ferrokern_simt::warp::LANES;

use super::workspace::Workspace;
use super::{Choice, MixtureOfExperts};
use crate::ops::Launcher;
use crate::ops::axes::{self, optional, stride_of};
use crate::ops::gemm::grouped::Gating;
use crate::ops::gemm::grouped::plan::{Product, Rows, RowsAt};
use crate::{Float, Result, View};

/// The pairs that a block of the sort places, for as many as it has SMs: two for each thread.
const LEAST_CHUNK: usize = 2048;

/// Everything is planned before the first launch, so a refused call writes nothing.
pub fn launch<T: Float, L: Float>(
    op: &MixtureOfExperts<T, L>,
    launcher: &mut Launcher,
    output: View<T, 2>,
    is_naive: bool,
) -> Result<()> {
    let ([tokens, k], (local, experts)) = (op.pairs(), op.experts());
    let (pairs, weights) = (tokens * k, [&op.gate_up, &op.down]);
    let space = Workspace::new(op.workspace.address(), pairs, weights);
    let router = match op.choice {
        Choice::Routed(route) => route.params((space.ids, k), (space.weights, k)),
        Choice::Given(ids, weights) => route::Params {
            ids: ids.address(),
            id_stride: stride_of(ids, 0),
            weights: weights.address(),
            weight_stride: stride_of(weights, 0),
            tokens,
            experts: experts as u32,
            ..Default::default()
        },
    };
    let gather = Gather { sources: space.sources, last: tokens as u32 - 1 };
    let inputs =
        [((op.input.address(), stride_of(op.input, 0)), gather), (space.outputs[0], Gather::default())];
    let product = |index: usize, input: (RowsAt, Gather)| {
        let (input, gather) =
            if weights[index].is_block_scaled() { (space.quantized, Gather::default()) } else { input };
        let (input_scales, output) = (scales(&space, weights[index].shape()[2]), space.outputs[index]);
        let rows = Rows {
            input,
            input_scales,
            gather,
            output,
            count: pairs,
            per_group: [pairs.div_ceil(experts), tokens],
        };
        Product::new(weights[index], [op.gating, Gating::default()][index], rows, launcher, is_naive)
    };
    // The tokens can lie in order where the down product will write.
    let in_order = product(0, (space.outputs[1], Gather::default()))?;
    let (up, down) =
        (if in_order.is_swapped() { in_order } else { product(0, inputs[0])? }, product(1, inputs[1])?);
    let products = [up, if op.gate_up.shape()[1] > 0 { down.after_another() } else { down }];
    let mut lists = [0, 1].map(|index| products[index].list(space.lists[index]));
    if lists[0].height == lists[1].height {
        lists[1] = lists[0];
    }
    let sorting = sort::Params {
        router,
        k: Divisor::<u32>::new(k as u32),
        pairs: pairs as u32,
        chunk: pairs.div_ceil(launcher.properties().sm_count as usize).max(LEAST_CHUNK) as u32,
        local: [local.start as u32, local.len() as u32],
        sources: space.sources,
        places: space.places,
        used_rows: space.used_rows,
        lists,
        // The router's own ids are never bad.
        faults: if router.logits.is_some() { Default::default() } else { launcher.faults() },
    };
    let (columns, residual_stride) = (output.shape()[1], op.residual.map_or(0, |it| stride_of(it, 0)));
    let combination = combine::Params {
        rows: space.outputs[1].0,
        places: space.places,
        weights: router.weights,
        weight_stride: router.weight_stride,
        residual: optional(op.residual),
        residual_stride,
        output: output.address(),
        output_stride: stride_of(output, 0),
        tokens,
        k,
        columns,
        vectors: Divisor::<usize>::new(space.outputs[1].1 / T::PER_VECTOR),
        vectorized: axes::is_aligned::<T>(output.address(), [stride_of(output, 0), columns, 0])
            && axes::is_aligned::<T>(optional(op.residual), [residual_stride, 0, 0]),
    };
    // SAFETY: the parameters describe the checked views, and parts of the workspace, which is large enough. Kernels
    // check the ids, and each index that they read from the workspace.
    unsafe {
        sort_pairs::<L>(sorting, launcher, is_naive)?;
        for index in (0..2).filter(|&index| weights[index].shape()[1] > 0) {
            if weights[index].is_block_scaled() {
                quantize::<T>(inputs[index], [pairs, weights[index].shape()[2]], &space, launcher)?;
            } else if index == 0 && products[0].is_swapped() {
                dispatch(op.input, k, &space, launcher)?;
            }
            products[index].launch(lists[index].address, launcher)?;
        }
        launcher.launch(
            launcher.threads::<T, _>(&experts::COMBINE, tokens * combination.vectors.value()),
            &combination,
        )
    }
}

/// Routes the tokens, if there are logits, and sorts the pairs. For a few tokens that is one launch.
///
/// # Safety
/// `params` describe the launcher's operands.
unsafe fn sort_pairs<L: Float>(
    mut params: sort::Params,
    launcher: &mut Launcher,
    is_naive: bool,
) -> Result<()> {
    let sort::Params { router, pairs, chunk, local: [_, local], .. } = params;
    let routes = router.logits.is_some() && !is_naive && router.tokens <= sort::ROUTED_TOKENS as usize;
    let key_bytes = if routes { router.tokens as u32 * route::key_bytes(router.experts) } else { 0 };
    // SAFETY: the caller vouches for them.
    unsafe {
        if router.logits.is_some() && !routes {
            super::route::launch::<L>(&router, launcher, is_naive)?;
            params.router.logits = Address::NULL;
        }
        if is_naive {
            return launcher
                .launch(launcher.threads::<u32, _>(&experts::NAIVE_LIST, pairs as usize), &params);
        }
        let threads = match (routes, router.tokens as u32) {
            (true, 1) => LANES,
            (true, tokens) => (tokens * LANES).max(local),
            (false, _) => pairs.min(route::MAX_EXPERTS).max(local),
        };
        let launch = launcher.blocks::<L, _>(&experts::SORT, pairs.div_ceil(chunk) as usize);
        let launch = launch.with_threads(threads.next_multiple_of(LANES));
        launcher.launch(launch.with_shared_bytes(sort::KEYS + key_bytes), &params)
    }
}

/// Copies each token of `input` to the rows of its `k` pairs.
///
/// # Safety
/// The input and the workspace lie in the launcher's operands.
unsafe fn dispatch<T: Float>(
    input: View<T, 2>,
    k: usize,
    space: &Workspace,
    launcher: &mut Launcher,
) -> Result<()> {
    let ([tokens, columns], input_stride, (rows, width)) =
        (input.shape(), stride_of(input, 0), space.outputs[1]);
    let params = dispatch::Params {
        input: input.address(),
        input_stride,
        places: space.places,
        rows,
        tokens,
        k,
        columns,
        vectors: Divisor::<usize>::new(width / T::PER_VECTOR),
        vectorized: axes::is_aligned::<T>(input.address(), [input_stride, columns, 0]),
    };
    // SAFETY: the caller vouches for the memory, and the kernel checks each place.
    unsafe {
        launcher
            .launch(launcher.threads::<u16, _>(&experts::DISPATCH, tokens * params.vectors.value()), &params)
    }
}

/// The scales of quantized rows of `columns`.
fn scales(space: &Workspace, columns: usize) -> BlockScales {
    BlockScales { address: space.scales, strides: [columns.div_ceil(SCALE_BLOCK), 1] }
}

/// Quantizes a product's input, of this `shape` once it is gathered.
///
/// # Safety
/// The input and the workspace lie in the launcher's operands.
unsafe fn quantize<T: Float>(
    (input, gather): (RowsAt, Gather),
    [count, columns]: [usize; 2],
    space: &Workspace,
    launcher: &mut Launcher,
) -> Result<()> {
    let (rows, per_row) = (
        |(address, stride): RowsAt| rows::Rows { address, strides: [stride, 0, 0] },
        columns.div_ceil(SCALE_BLOCK),
    );
    let all = blocks::Params {
        input: rows(input),
        up: rows::Rows::default(),
        output: rows(space.quantized),
        scales: scales(space, columns),
        space: RowSpace::new([count, 1, 1]),
        columns,
        count: count * per_row,
        per_row: Divisor::<usize>::new(per_row),
        first: 0,
        activation: Default::default(),
        encoding: Encoding::E4m3,
    };
    let each = blocks::scales_per_block::<T>();
    launcher.one_block_each::<T, _>(&experts::QUANTIZE, all.count.div_ceil(each)).try_for_each(
        |(first, launch)| {
            let params = QuantizeParams {
                blocks: blocks::Params { first: first * each, ..all },
                gather,
                used_rows: space.used_rows,
            };
            // SAFETY: the caller vouches for the memory.
            unsafe { launcher.launch(launch, &params) }
        },
    )
}
