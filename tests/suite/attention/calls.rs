//! The sample calls, the calls on huge tensors, and the benchmarks.

use ferrokern::{Attention, Float, MergeAttention, Op, Result, bf16, e4m3, f16};

use super::PACKED;
use super::batch::{Batch, Case};
use crate::support::bench::{Bench, operations, passes};
use crate::support::{Outcome, Rig, Samples, Suite, huge};

pub fn register(suite: &mut Suite) {
    samples!(suite, samples);
    suite.add("the_plan_counts_past_u32", the_plan_counts_past_u32);
    suite.add_huge("decode_past_i32", decode_past_i32);
    suite.add_huge("prefill_and_merge_past_i32", prefill_and_merge_past_i32);
    suite.add_bench(benches);
}

fn samples<T: Float>(samples: &Samples) -> Outcome {
    const PAGES: usize = 25;
    let (rig, queries) = (samples.rig, samples.rows(if T::NAME == "f32" { 10 } else { 70 }));
    let table = rig.stream.upload(&Vec::from_iter((0..PAGES as i32).rev()), [1, PAGES])?;
    let lengths = rig.stream.upload(&[16 * PAGES as i32 - 3], [1])?;
    for dim in [32, 64, 128, 256] {
        let (shape, cache) = ([1, queries, 1, dim], rig.random::<T, 4>([PAGES, 16, 1, dim], PACKED));
        let (q, dense) = (rig.random(shape, PACKED), cache.view().reshape([1, 16 * PAGES, 1, dim])?);
        let dense = dense.slice(1, ..samples.rows(16 * PAGES))?;
        samples.run(Attention::new(&q, dense, dense).causal(), shape)?;
        samples.run(
            Attention::new(q.view().slice(1, ..samples.rows(1))?, dense, dense),
            [1, samples.rows(1), 1, dim],
        )?;
        for tokens in [samples.rows(2), queries] {
            let op = Attention::new(q.view().slice(1, ..tokens)?, &cache, &cache).paged(&table, &lengths);
            samples.run(op, [1, tokens, 1, dim])?;
            if T::NAME != "f32" && dim > 32 {
                let (codes, scale) =
                    (rig.random::<e4m3, 4>([PAGES, 16, 1, dim], PACKED), rig.constant([1], 0.5));
                let op = Attention::quantized(q.view().slice(1, ..tokens)?, &codes, &codes, &scale, &scale);
                samples.run(op.paged(&table, &lengths), [1, tokens, 1, dim])?;
            }
        }
    }
    if samples.rows(1) > 0 {
        // A decode and a chunk, both long enough to be split.
        let batch = Batch::<T>::new(rig, Case::serving(&[(1, 900), (20, 1100), (3, 40)], [2, 1], 64))?;
        samples.run_over(batch.op(), || rig.constant(batch.shape, 0.0))?;
    }
    let (invariant, tokens) = (Samples { rig: &rig.batch_invariant()?, ..*samples }, samples.rows(1));
    for dim in [64, 128].into_iter().filter(|_| T::NAME != "f32") {
        let (rig, shape) = (invariant.rig, [1, tokens, 2, dim]);
        let (q, cache) = (rig.random::<T, 4>(shape, PACKED), rig.random([1, 700, 1, dim], PACKED));
        invariant.run(Attention::new(&q, &cache, &cache), shape)?;
    }
    let rows = samples.rows(2);
    let (part, log_sums) = (rig.random::<T, 4>([1, rows, 3, 64], PACKED), rig.random([1, rows, 3], PACKED));
    samples.run(MergeAttention::new(&part, &log_sums, &part, &log_sums), [1, rows, 3, 64])
}

/// Attention takes a block for each sequence here, which is more than one grid holds.
fn the_plan_counts_past_u32(rig: &Rig) -> Outcome {
    let head = rig.constant::<f16, 1>([8], 1.0);
    let tokens = head.view().broadcast([1 << 32, 1, 1, 8])?;
    let launches = Attention::new(tokens, tokens, tokens).plan(tokens)?.launches;
    assert_eq!(launches.iter().map(|launch| u64::from(launch.blocks)).sum::<u64>(), 1 << 32);
    Ok(())
}

/// Sequences of one token, whose output is their value.
fn decode_past_i32(rig: &Rig) -> Outcome {
    const SHAPE: [usize; 4] = [huge::ROWS, 1, huge::WIDTH / 128, 128];
    let (x, mut y) = (huge::ending_in(rig, |_| 2.0)?, huge::ending_in(rig, |_| f32::NAN)?);
    let heads = x.view().reshape(SHAPE)?.slice(2, ..1)?;
    Attention::new(heads, heads, heads).launch(&rig.stream, y.view_mut().reshape(SHAPE)?.slice(2, ..1)?)?;
    huge::assert_rows(rig, y.view().slice(1, ..128)?, 0.0, |_| 2.0)
}

/// Under a causal mask, each token sees only zeros, but for the last, which sees little but itself.
fn prefill_and_merge_past_i32(rig: &Rig) -> Outcome {
    const SHAPE: [usize; 4] = [huge::ROWS.div_ceil(16), 16, huge::WIDTH / 128, 128];
    let rows = 16 * SHAPE[0];
    let x = huge::rows_ending_in(rig, rows, |_| 2.0)?;
    let (heads, log_sums) = (x.view().reshape(SHAPE)?.slice(2, ..1)?, rig.stream.zeros([SHAPE[0], 16, 1])?);
    let causal = Attention::new(heads, heads, heads).causal();
    for call in 0..3 {
        let mut y = huge::rows_ending_in(rig, rows, |_| f32::NAN)?;
        let output = y.view_mut().reshape(SHAPE)?.slice(2, ..1)?;
        match call {
            0 => causal.launch(&rig.stream, output),
            1 => causal.window(3).launch(&rig.stream, output),
            _ => MergeAttention::new(heads, &log_sums, heads, &log_sums).launch(&rig.stream, output),
        }?;
        huge::assert_rows(rig, y.view().slice(1, ..128)?, 0.0, |_| 2.0)?;
    }
    Ok(())
}

fn benches(bench: &mut Bench) -> Result<()> {
    let shape @ [batch, length, heads, dim] = [1, 2048, 16, 128];
    let (q, k, v) = (bench.random(shape)?, bench.random(shape)?, bench.random(shape)?);
    let (name, work) = (
        format!("attention/{batch}x{heads}x{heads}x{length}x{dim}"),
        4 * batch * heads * length * length * dim,
    );
    bench.compare(&name, Attention::new(&q, &k, &v), shape, operations(work))?;

    let shape = [1, 16384, 32, 128];
    let (a, b, log_sums) = (bench.random(shape)?, bench.random(shape)?, bench.stream.zeros([1, 16384, 32])?);
    bench.compare(
        "merge_attention/16384x32x128",
        MergeAttention::new(&a, &log_sums, &b, &log_sums),
        shape,
        passes(3),
    )
}
