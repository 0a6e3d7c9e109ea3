//! Attention with arbitrary lengths, head dims, caches and options.

use ferrokern::{Attention, Float, Op, WorkList, bf16, f16};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;

use super::PACKED;
use super::batch::{Batch, Cache, Case};
use super::options::assert_close;
use crate::support::{Outcome, Place, Placement, Rig, Suite};

pub fn register(suite: &mut Suite) {
    suite.add("any_prefill_f16", |rig| run::<f16>(rig, 1, 20, cases(lengths(150), 3)));
    suite.add("any_prefill_bf16", |rig| run::<bf16>(rig, 2, 20, cases(lengths(150), 3)));
    suite.add("any_prefill_f32", |rig| run::<f32>(rig, 3, 8, cases(lengths(70), 2)));
    suite.add("any_decode_f16", |rig| run::<f16>(rig, 4, 24, cases(lengths(8), 5)));
    suite.add("any_decode_bf16", |rig| run::<bf16>(rig, 5, 24, cases(lengths(8), 20)));
    suite.add("any_mixed_batch_f16", |rig| run::<f16>(rig, 6, 12, mixed([5, 60, 1200])));
    suite.add("any_mixed_batch_bf16", |rig| run::<bf16>(rig, 7, 12, mixed([5, 60, 1200])));
    suite
        .add_where("any_large_mixed_batch", Place::gpu, |rig| run::<bf16>(rig, 8, 4, mixed([40, 500, 9000])));
}

fn lengths(most_queries: usize) -> impl Strategy<Value = Vec<(usize, usize)>> {
    vec((0..=most_queries, prop_oneof![0..40usize, 100..330usize]), 1..=3)
}

/// Decodes, draft tokens and chunks, packed, over a paged cache.
fn mixed([sequences, queries, keys]: [usize; 3]) -> impl Strategy<Value = Case> {
    let queries = prop_oneof![3 => 0..=1usize, 2 => 2..=17usize, 1 => 18..=queries];
    let lengths = vec((queries, prop_oneof![3 => 0..keys / 8, 1 => keys / 2..keys]), 2..=sequences);
    (cases(lengths, 4), select(&[1, 8, 16, 16, 16, 48, 64][..])).prop_map(move |(case, page)| {
        // A bias for every query of every sequence would take most of the test's time.
        let bias = case.bias.map(|[batch, heads, queries]| [batch && !queries, heads && !queries, queries]);
        let window = case.window.map(|window| window * keys / 200);
        Case { cache: Cache::Paged(page), packed: true, bias, window, ..case }
    })
}

pub fn cases(
    lengths: impl Strategy<Value = Vec<(usize, usize)>>,
    largest_group: usize,
) -> impl Strategy<Value = Case> {
    let dim = || prop_oneof![select(&[64, 128, 256][..]), (1..=32usize).prop_map(|eighths| 8 * eighths)];
    let heads = (1..=largest_group, 1..=2usize, dim(), option::weighted(0.25, dim()));
    let pages = [1, 3, 16, 24, 32, 48, 256].map(Cache::Paged);
    let cache =
        prop_oneof![select(vec![Cache::Whole, Cache::Counted, Cache::Packed]), select(pages.to_vec())];
    let placement =
        prop_oneof![6 => Just(PACKED), 2 => Just(Placement::STRIDED), 1 => Just(Placement::RAGGED)];
    let scoring = (
        option::of(1..200usize),
        option::weighted(0.3, 0.5..50f32),
        option::weighted(0.4, any::<[bool; 3]>()),
    );
    let serving = (option::weighted(0.3, any::<bool>()), option::weighted(0.3, 1..=2usize));
    let flags = [0.4, 0.5, 0.3, 0.3].map(prop::bool::weighted);
    (lengths, heads, cache, placement, scoring, serving, flags).prop_map(
        |(lengths, (group, kv_heads, dim, value_dim), cache, placement, scoring, (fp8, tree), flags)| {
            let ((window, soft_cap, bias), [packed, causal, alibi, sinks]) = (scoring, flags);
            let (heads, dims) = ([group, kv_heads], [dim, value_dim.unwrap_or(dim)]);
            Case {
                lengths,
                heads,
                dims,
                cache,
                placement,
                window,
                soft_cap,
                bias,
                fp8,
                tree,
                packed,
                causal,
                alibi,
                sinks,
            }
        },
    )
}

fn run<T: Float>(rig: &Rig, seed: u64, count: u32, cases: impl Strategy<Value = Case>) -> Outcome {
    rig.for_all(seed, rig.runs(1, 4) as u32 * count, cases, |case| {
        let batch =
            Batch::<T>::new(rig, Case { fp8: case.fp8.filter(|_| T::NAME != "f32"), ..case.clone() })?;
        let (op, shape) = (batch.op(), batch.shape);
        // Some calls take a work list, whether or not they would make their own.
        if case.placement.shift == 0 && rig.random.borrow_mut().u8(..3) == 0 {
            let mut list = WorkList::new(&rig.stream, &op)?;
            list.update(&rig.stream, &op)?;
            rig.check(&op.work_list(&list), shape, PACKED)?;
        } else {
            rig.check(&op, shape, case.placement)?;
        }
        let is_quick = rig.on_gpu && !rig.sanitized || shape.iter().product::<usize>() <= 4096;
        if is_quick { log_sums_agree(rig, op, shape) } else { Ok(()) }
    })
}

/// Holds the tuned kernel's log-sum-exp against the naive one's.
pub fn log_sums_agree<T: Float>(rig: &Rig, op: Attention<T>, shape: [usize; 4]) -> Outcome {
    let [mut tuned, mut naive] = [(); 2].map(|()| rig.constant([shape[0], shape[1], shape[2]], 7.0));
    let mut output = rig.stream.zeros(shape)?;
    op.log_sum_exp(tuned.view_mut()).launch(&rig.stream, &mut output)?;
    op.log_sum_exp(naive.view_mut()).launch_naive(&rig.stream, &mut output)?;
    assert_close(&tuned.download(rig)?, &naive.download(rig)?, 2e-4);
    Ok(())
}
