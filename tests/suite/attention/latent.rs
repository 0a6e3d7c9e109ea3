//! Attention over a latent cache, and over the heads that it expands to.

use std::ops::Range;

use ferrokern::{Arch, Attention, Float, Op, Result, WorkList, bf16, e4m3, f16};
use proptest::prelude::*;
use proptest::sample::select;

use super::PACKED;
use super::batch::{Batch, Cache, Case, starts};
use super::caches::{assert_reported, vector};
use super::properties::{cases, log_sums_agree};
use super::serving::replay_over;
use crate::support::bench::{Bench, operations};
use crate::support::{Outcome, Placement, Rig, Samples, Suite, assert_all, bits, floats, huge};

const DIMS: [usize; 2] = [576, 512];
const EXPANDED: [usize; 2] = [192, 128];

pub fn register(suite: &mut Suite) {
    for_floats!(suite, latent_decodes; f16 bf16);
    suite.add("latent_mixed_batches", latent_mixed_batches);
    suite.add("latent_any_call_f16", |rig| latent_any_call::<f16>(rig, 1));
    suite.add("latent_any_call_bf16", |rig| latent_any_call::<bf16>(rig, 2));
    suite.add("latent_naive_kernels_and_log_sums", latent_naive_kernels_and_log_sums);
    suite.add("latent_nan_stays_in_its_row", latent_nan_stays_in_its_row);
    suite.add("latent_chunks_are_invariant", |rig| chunks_are_invariant(rig, DIMS));
    suite.add("latent_expanded_chunks_are_invariant", |rig| chunks_are_invariant(rig, EXPANDED));
    suite.add("latent_graph_serves_every_batch", latent_graph_serves_every_batch);
    suite.add("latent_bad_indices", latent_bad_indices);
    suite.add("latent_bad_arguments", latent_bad_arguments);
    suite.add("latent_plans", latent_plans);
    suite.add("latent_expanded_any_call", latent_expanded_any_call);
    samples!(suite, latent_samples; f16 bf16);
    suite.add_huge("latent_past_i32", latent_past_i32);
    suite.add_bench(benches);
}

/// A packed, causal call over pages of 64.
fn serving(lengths: &[(usize, usize)], heads: usize) -> Case {
    Case { dims: DIMS, cache: Cache::Paged(64), ..Case::serving(lengths, [heads, 1], 0) }
}

/// The naive kernels are slow on the simulator at these widths, so they have a test of their own.
fn check_tuned<T: Float>(
    rig: &Rig,
    op: &Attention<T>,
    shape: [usize; 4],
    placement: Placement,
) -> Outcome<Vec<T>> {
    rig.check_kernels(op, || rig.blank(shape, placement), false)
}

fn latent_decodes<T: Float>(rig: &Rig) -> Outcome {
    // The sequences, the queries of each, the heads, and the most keys. The first is split.
    let small = [[2, 1, 16, 520], [1, 1, 128, 200], [3, 2, 40, 130]];
    for [count, queries, heads, keys] in rig.cases(&small, &[[64, 1, 16, 4096], [70, 2, 128, 2000]]) {
        let lengths = Vec::from_iter((0..count).map(|index| (queries, keys - index * keys / count)));
        for fp8 in [None, Some(false)] {
            let batch = Batch::<T>::new(rig, Case { packed: false, fp8, ..serving(&lengths, heads) })?;
            // At this scale a row's max keeps moving, so its output is rescaled.
            check_tuned(rig, &batch.op().scale(0.4), batch.shape, PACKED)?;
        }
    }
    Ok(())
}

/// Decodes, a tree of drafts, a chunk, and sequences without queries or keys.
fn latent_mixed_batches(rig: &Rig) -> Outcome {
    let lengths = [(1, 900), (4, 70), (0, 9), (11, 130), (1, 0), (1, 64)];
    for (fp8, page) in [(None, 64), (None, 16), (Some(false), 1)] {
        let case = Case { fp8, cache: Cache::Paged(page), tree: Some(1), ..serving(&lengths, 16) };
        let batch = Batch::<bf16>::new(rig, case)?;
        check_tuned(rig, &batch.op(), batch.shape, PACKED)?;
    }
    // Each query is several tiles, and the long sequence is split.
    let batch = Batch::<f16>::new(rig, serving(&[(1, 700), (2, 30)], 128))?;
    check_tuned(rig, &batch.op(), batch.shape, PACKED)?;
    rig.repeats(&batch.op(), batch.shape, rig.runs(2, 20))
}

fn any_call<T: Float>(rig: &Rig, (seed, count): (u64, u32), cases: impl Strategy<Value = Case>) -> Outcome {
    rig.for_all(seed, rig.runs(1, 8) as u32 * count, cases, |case| {
        let batch = Batch::<T>::new(rig, case.clone())?;
        let (op, shape) = (batch.op(), batch.shape);
        if case.placement.shift == 0 && rig.random.borrow_mut().u8(..3) == 0 {
            let mut list = WorkList::new(&rig.stream, &op)?;
            list.update(&rig.stream, &op)?;
            return check_tuned(rig, &op.work_list(&list), shape, PACKED).map(drop);
        }
        check_tuned(rig, &op, shape, case.placement).map(drop)
    })
}

fn lengths(most_queries: usize) -> impl Strategy<Value = Vec<(usize, usize)>> {
    prop::collection::vec((0..=most_queries, prop_oneof![0..70usize, 100..300usize]), 1..=3)
}

fn latent_any_call<T: Float>(rig: &Rig, seed: u64) -> Outcome {
    let dims = prop_oneof![2 => Just(DIMS), 1 => select(&[[320, 256], [264, 8], [520, 504], [512, 512]][..])];
    any_call::<T>(
        rig,
        (seed, 16),
        (cases(lengths(5), 24), dims).prop_map(|(case, dims)| Case { dims, ..case }),
    )
}

fn latent_expanded_any_call(rig: &Rig) -> Outcome {
    let dims = prop_oneof![3 => Just(EXPANDED), 1 => select(&[[136, 128], [192, 40]][..])];
    let cases = (cases(lengths(140), 2), dims).prop_map(|(case, dims)| Case { dims, fp8: None, ..case });
    any_call::<bf16>(rig, (3, 12), cases)
}

fn latent_naive_kernels_and_log_sums(rig: &Rig) -> Outcome {
    for fp8 in [None, Some(false)] {
        let batch = Batch::<f16>::new(rig, Case { fp8, sinks: true, ..serving(&[(1, 70), (2, 5)], 2) })?;
        rig.check(&batch.op(), batch.shape, PACKED)?;
        log_sums_agree(rig, batch.op(), batch.shape)?;
    }
    Ok(())
}

fn latent_nan_stays_in_its_row(rig: &Rig) -> Outcome {
    let query =
        rig.tensor::<bf16, 4>([2, 1, 3, 576], PACKED, |i| if i == 576 + 570 { f32::NAN } else { 0.0 });
    let cache = rig.tensor([2, 20, 1, 576], PACKED, |i| if i / 576 % 20 < 16 { 2.0 } else { f32::NAN });
    let lengths = vector(rig, &[16, 16]);
    let op = Attention::new(&query, &cache, cache.view().slice(3, ..512)?).key_lengths(&lengths);
    let output = check_tuned(rig, &op, [2, 1, 3, 512], PACKED)?;
    assert!(floats(&output[512..1024]).iter().all(|y| y.is_nan()));
    [&output[..512], &output[1024..]].into_iter().for_each(|rows| assert_all(rows, 2.0));
    Ok(())
}

/// Each chunk of a prompt's last tokens is a sequence of its own, on the same pages.
fn chunks_are_invariant(rig: &Rig, [dim, value_dim]: [usize; 2]) -> Outcome {
    const HEADS: usize = 6;
    const PAGES: usize = 5;
    const FIRST: usize = 64 * PAGES - 70;
    let rig = &rig.batch_invariant()?;
    let queries = rig.random::<bf16, 2>([70, HEADS * dim], PACKED).download(rig)?;
    let (plain, codes) = (rig.random([PAGES, 64, 1, dim], PACKED), rig.random([PAGES, 64, 1, dim], PACKED));
    let (plain, codes, unit) = (plain.view(), codes.view(), rig.constant([1], 0.7));
    let rows = |all: &[bf16], chunks: &[Range<usize>]| {
        let width = all.len() / 70;
        Vec::from_iter(chunks.iter().flat_map(|chunk| &all[chunk.start * width..chunk.end * width]).copied())
    };
    for is_fp8 in [false, true] {
        let run = |chunks: &[Range<usize>]| -> Outcome<Vec<bf16>> {
            let offsets = Vec::from_iter(
                starts(&Vec::from_iter(chunks.iter().map(Range::len))).iter().map(|at| at - 1),
            );
            let tokens = offsets[chunks.len()] as usize;
            let query = rig.stream.upload(&rows(&queries, chunks), [1, tokens, HEADS, dim])?;
            let ids = Vec::from_iter(chunks.iter().flat_map(|_| 0..PAGES as i32));
            let (table, offsets) = (rig.stream.upload(&ids, [chunks.len(), PAGES])?, vector(rig, &offsets));
            let lengths = vector(rig, &Vec::from_iter(chunks.iter().map(|chunk| (FIRST + chunk.end) as i32)));
            let op = match is_fp8 {
                true => Attention::quantized(&query, codes, codes.slice(3, ..value_dim)?, &unit, &unit),
                false => Attention::new(&query, plain, plain.slice(3, ..value_dim)?),
            };
            let mut output = rig.stream.zeros([1, tokens, HEADS, value_dim])?;
            op.causal()
                .scale(0.3)
                .paged(&table, &lengths)
                .packed_queries(&offsets)
                .launch(&rig.stream, &mut output)?;
            Ok(rig.stream.download(&output)?)
        };
        let (prompt, decode, mixed) = (0..70, 69..70, [69..70, 3..9, 0..1, 50..61]);
        let whole = run(&[prompt])?;
        for chunks in [&[decode][..], &mixed] {
            assert!(bits(&run(chunks)?) == bits(&rows(&whole, chunks)), "{chunks:?}, FP8: {is_fp8}");
        }
    }
    Ok(())
}

fn latent_graph_serves_every_batch(rig: &Rig) -> Outcome {
    let batches = [([1, 1], [600, 5]), ([0, 0], [9, 9]), ([0, 5], [0, 90])];
    replay_over(rig, serving(&[(2, 600); 2], 16), &batches)
}

fn latent_bad_indices(rig: &Rig) -> Outcome {
    let (plain, codes) = (rig.random([2, 8, 1, 576], PACKED), rig.random::<e4m3, 4>([2, 8, 1, 576], PACKED));
    let (query, unit) = (rig.random::<bf16, 4>([2, 1, 1, 576], PACKED), rig.constant([1], 1.0));
    for op in [
        Attention::new(&query, &plain, plain.view().slice(3, ..512)?),
        Attention::quantized(&query, &codes, codes.view().slice(3, ..512)?, &unit, &unit),
    ] {
        for (page, length, words) in [
            (1, 17, ["`key_lengths`", "17"]),
            (1, -1, ["`key_lengths`", "-1"]),
            (2, 9, ["`page_table`", "entry 2"]),
            (-5, 16, ["`page_table`", "-5"]),
        ] {
            let (table, lengths) = (rig.stream.upload(&[0, 1, 0, page], [2, 2])?, vector(rig, &[10, length]));
            assert_reported(rig, op.paged(&table, &lengths), [2, 1, 1, 512], &words)?;
        }
    }
    let (tokens, offsets) = (query.view().reshape([1, 2, 1, 576])?, vector(rig, &[0, 3, 2]));
    let op = Attention::new(tokens, &plain, plain.view().slice(3, ..512)?).packed_queries(&offsets);
    assert_reported(rig, op, [1, 2, 1, 512], &["`query_starts`"])
}

fn latent_bad_arguments(rig: &Rig) -> Outcome {
    let tensor = |dim| rig.constant::<bf16, 4>([1, 2, 1, dim], 1.0);
    let (cache, apart, wider, shape) = (tensor(576), tensor(512), tensor(584), [1, 2, 1, 512]);
    for value in [apart.view(), cache.view().slice(3, 64..)?] {
        rig.refuses(
            &Attention::new(&cache, &cache, value),
            shape,
            "Shape",
            &["`query`", "first columns of `key`"],
        )?;
    }
    rig.refuses(&Attention::new(&cache, &cache, &cache), [1, 2, 1, 576], "Shape", &["`value`", "up to 512"])?;
    let op = Attention::new(&wider, &wider, wider.view().slice(3, ..512)?);
    rig.refuses(&op, shape, "Shape", &["`query`", "584", "up to 576"])?;
    let exact = rig.constant::<f32, 4>([1, 2, 1, 576], 1.0);
    let op = Attention::new(&exact, &exact, exact.view().slice(3, ..512)?);
    rig.refuses(&op, shape, "Value", &["`query`", "f32", "f16 or bf16"])
}

/// Only Hopper has a kernel to lose, and only a 16-bit cache loses it to small pages.
fn latent_plans(rig: &Rig) -> Outcome {
    for (fp8, page, can_take_hopper) in [(None, 8, true), (None, 3, false), (Some(false), 3, true)] {
        let batch =
            Batch::<f16>::new(rig, Case { fp8, cache: Cache::Paged(page), ..serving(&[(1, 9)], 16) })?;
        let (plan, is_hopper) = (batch.op().plan(&rig.blank(batch.shape, PACKED))?, rig.arch == Arch::Sm90);
        assert_eq!(plan.launches[0].kernel.contains("sm90"), is_hopper && can_take_hopper, "{plan}");
        let warns = plan.warnings.iter().any(|warning| warning.contains("page size"));
        assert_eq!(warns, is_hopper && !can_take_hopper, "{plan}");
    }
    Ok(())
}

/// The last page starts at element 2^31. Half of its tokens are zeros, and all have the same weight.
fn latent_past_i32(rig: &Rig) -> Outcome {
    let pages = huge::ROWS.div_ceil(2);
    let pool = huge::rows_ending_in(rig, 2 * pages, |_| 2.0)?;
    let cache = pool.view().reshape([pages, 8, 1, huge::WIDTH / 4])?.slice(3, ..DIMS[0])?;
    let (table, lengths) = (rig.stream.upload(&[pages as i32 - 1], [1, 1])?, vector(rig, &[8]));
    let (query, mut output) =
        (rig.stream.zeros([1, 1, 16, DIMS[0]])?, rig.stream.zeros([1, 1, 16, DIMS[1]])?);
    let op = Attention::new(&query, cache, cache.slice(3, ..DIMS[1])?).paged(&table, &lengths);
    op.launch(&rig.stream, &mut output)?;
    assert_all(&rig.stream.download(&output)?, 1.0);
    Ok(())
}

fn latent_samples<T: Float>(samples: &Samples) -> Outcome {
    const PAGES: usize = 13;
    let (rig, queries) = (samples.rig, samples.rows(2));
    let table = rig.stream.upload(&Vec::from_iter((0..PAGES as i32).rev()), [1, PAGES])?;
    let (lengths, scale) = (vector(rig, &[16 * PAGES as i32 - 3]), rig.constant([1], 0.5));
    let (query, pool) = (rig.random::<T, 4>([1, queries, 10, 576], PACKED), [PAGES, 16, 1, 576]);
    let (plain, codes) = (rig.random(pool, PACKED), rig.random::<e4m3, 4>(pool, PACKED));
    for op in [
        Attention::new(&query, &plain, plain.view().slice(3, ..512)?),
        Attention::quantized(&query, &codes, codes.view().slice(3, ..512)?, &scale, &scale),
    ] {
        samples.run(op.causal().paged(&table, &lengths), [1, queries, 10, 512])?;
    }
    let (queries, keys) = (samples.rows(130), samples.rows(270));
    let (q, k) = (rig.random::<T, 4>([1, queries, 1, 192], PACKED), rig.random([1, keys, 1, 192], PACKED));
    let v = rig.random([1, keys, 1, 128], PACKED);
    let op = Attention::new(&q, &k, &v).causal();
    samples.run(op, [1, queries, 1, 128])?;
    samples.run(op.window(260), [1, queries, 1, 128])
}

fn benches(bench: &mut Bench) -> Result<()> {
    let [batch, keys, heads] = [32, 4096, 16];
    let (query, cache) =
        (bench.random([batch, 1, heads, 576])?, bench.random([batch * keys / 64, 64, 1, 576])?);
    let (ids, lengths) =
        (bench.shuffled(batch * keys / 64)?, bench.stream.upload(&vec![keys as i32; batch], [batch])?);
    let op = Attention::new(&query, &cache, cache.view().slice(3, ..512)?);
    bench.compare(
        &format!("latent_attention/{batch}x{heads}x{keys}"),
        op.paged(ids.view().reshape([batch, keys / 64])?, &lengths),
        [batch, 1, heads, 512],
        operations(2 * batch * heads * keys * (DIMS[0] + DIMS[1])),
    )?;

    let [wide, narrow @ [_, length, ..]] = EXPANDED.map(|dim| [1, 2048, heads, dim]);
    let (q, k, v) = (bench.random(wide)?, bench.random(wide)?, bench.random(narrow)?);
    let work = operations(2 * heads * length * length * (EXPANDED[0] + EXPANDED[1]));
    bench.compare(&format!("expanded_attention/1x{heads}x{length}"), Attention::new(&q, &k, &v), narrow, work)
}
