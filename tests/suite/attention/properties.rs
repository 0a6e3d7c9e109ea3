//! Attention with arbitrary lengths, head dims, caches and options.

use ferrokern::{Attention, Float, Op, bf16, f16};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;

use super::PACKED;
use super::caches::vector;
use super::options::assert_close;
use crate::support::{Outcome, Placement, Rig, Suite};

pub fn register(suite: &mut Suite) {
    suite.add("any_prefill_f16", |rig| run::<f16>(rig, 1, 150, 20));
    suite.add("any_prefill_bf16", |rig| run::<bf16>(rig, 2, 150, 20));
    suite.add("any_prefill_f32", |rig| run::<f32>(rig, 3, 70, 8));
    suite.add("any_decode_f16", |rig| run::<f16>(rig, 4, 8, 24));
    suite.add("any_decode_bf16", |rig| run::<bf16>(rig, 5, 8, 24));
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cache {
    Whole,
    Counted,
    Packed,
    Paged(usize),
}

#[derive(Clone, Debug)]
struct Case {
    /// The queries and keys of each sequence. Where the layout has one length for all, it is the longest.
    lengths: Vec<(usize, usize)>,
    group: usize,
    kv_heads: usize,
    dim: usize,
    cache: Cache,
    placement: Placement,
    window: Option<usize>,
    soft_cap: Option<f32>,
    /// Whether the bias has an entry of its own along the batch, the heads and the queries.
    bias: Option<[bool; 3]>,
    /// Packed queries, the causal mask, ALiBi.
    options: [bool; 3],
}

fn cases(most_queries: usize) -> impl Strategy<Value = Case> {
    let lengths = vec((0..=most_queries, prop_oneof![0..40usize, 100..330usize]), 1..=3);
    let heads = (1..=if most_queries > 8 { 2 } else { 5usize }, 1..=2usize);
    let dim = prop_oneof![select(&[64, 128, 256][..]), (1..=32usize).prop_map(|eighths| 8 * eighths)];
    let cache = select(vec![
        Cache::Whole,
        Cache::Counted,
        Cache::Packed,
        Cache::Paged(16),
        Cache::Paged(32),
        Cache::Paged(256),
    ]);
    let placement =
        prop_oneof![4 => Just(PACKED), 2 => Just(Placement::STRIDED), 1 => Just(Placement::RAGGED)];
    let scoring =
        (option::of(1..200usize), option::weighted(0.3, 0.5..50f32), option::of(any::<[bool; 3]>()));
    (lengths, heads, dim, cache, placement, scoring, [0.4, 0.5, 0.3].map(prop::bool::weighted)).prop_map(
        |(lengths, (group, kv_heads), dim, cache, placement, (window, soft_cap, bias), options)| Case {
            lengths,
            group,
            kv_heads,
            dim,
            cache,
            placement,
            window,
            soft_cap,
            bias,
            options,
        },
    )
}

fn run<T: Float>(rig: &Rig, seed: u64, most_queries: usize, count: u32) -> Outcome {
    let count = if rig.on_gpu { 4 * count } else { count };
    rig.for_all(seed, count, cases(most_queries), |case| check::<T>(rig, case))
}

/// Offsets that leave a token out at the start.
fn starts(lengths: &[usize]) -> Vec<i32> {
    (0..=lengths.len()).map(|index| 1 + lengths[..index].iter().sum::<usize>() as i32).collect()
}

/// The first two axes of the cache, its page table, and the slot of each key that is in use.
fn lay_out(rig: &Rig, cache: Cache, lengths: &[usize]) -> ([usize; 2], Vec<i32>, Vec<usize>) {
    let (count, longest, total) =
        (lengths.len(), *lengths.iter().max().unwrap(), lengths.iter().sum::<usize>());
    let used = |room: usize| (0..count).flat_map(move |index| index * room..index * room + lengths[index]);
    match cache {
        Cache::Whole => ([count, longest], Vec::new(), (0..count * longest).collect()),
        Cache::Counted => ([count, longest + 3], Vec::new(), used(longest + 3).collect()),
        Cache::Packed => ([1, total + 2], Vec::new(), (1..=total).collect()),
        Cache::Paged(size) => {
            let width = longest / size + 1;
            let mut table = Vec::from_iter(0..(count * width) as i32);
            rig.random.borrow_mut().shuffle(&mut table);
            let slots =
                used(width * size).map(|key| table[key / size] as usize * size + key % size).collect();
            ([count * width, size], table, slots)
        }
    }
}

fn check<T: Float>(rig: &Rig, case: &Case) -> Outcome {
    let Case { kv_heads, dim, cache, placement, options: [packed, causal, alibi], .. } = *case;
    let (queries, keys): (Vec<usize>, Vec<usize>) = case.lengths.iter().copied().unzip();
    let (count, heads) = (keys.len(), case.group * kv_heads);
    let [batch, tokens] =
        if packed { [1, queries.iter().sum::<usize>() + 3] } else { [count, *queries.iter().max().unwrap()] };
    let (shape, ([pool, room], table, used)) = ([batch, tokens, heads, dim], lay_out(rig, cache, &keys));

    let q = rig.random::<T, 4>(shape, placement);
    let mut is_used = vec![false; pool * room];
    used.into_iter().for_each(|slot| is_used[slot] = true);
    let cached = |i: usize| {
        if is_used[i / dim / kv_heads] { 4.0 * rig.random.borrow_mut().f32() - 2.0 } else { f32::NAN }
    };
    let [k, v] = [(); 2].map(|()| rig.tensor([pool, room, kv_heads, dim], placement, cached));
    let lengths = vector(rig, &Vec::from_iter(keys.iter().map(|&keys| keys as i32)));
    let (query_starts, key_starts) = (vector(rig, &starts(&queries)), vector(rig, &starts(&keys)));
    let table = rig.stream.upload(&table, [count, table.len() / count])?;
    let slopes = rig.tensor([heads], PACKED, |head| 0.25 / (head + 1) as f32);
    let bias = case.bias.filter(|_| !packed && cache != Cache::Packed).map(|own| {
        let [batch, heads, tokens] =
            [0, 1, 2].map(|axis| if own[axis] { [batch, heads, tokens][axis] } else { 1 });
        let entry = |i: usize| if i % 7 == 3 { f32::NEG_INFINITY } else { (i % 11) as f32 / 4.0 };
        rig.tensor([batch, heads, tokens, room * table.shape()[1].max(1)], placement, entry)
    });

    let mut op = Attention::new(&q, &k, &v);
    op = match cache {
        Cache::Whole => op,
        Cache::Counted => op.key_lengths(&lengths),
        Cache::Packed => op.packed_keys(&key_starts),
        Cache::Paged(_) => op.paged(&table, &lengths),
    };
    op = if packed { op.packed_queries(&query_starts) } else { op };
    op = if causal { op.causal() } else { op };
    op = if alibi { op.alibi(&slopes) } else { op };
    op = case.window.map_or(op, |tokens| op.window(tokens));
    op = case.soft_cap.map_or(op, |cap| op.soft_cap(cap));
    op = bias.as_ref().map_or(op, |bias| op.bias(bias));
    rig.check(&op, shape, placement)?;
    if rig.on_gpu || batch * tokens * heads * dim <= 4096 { log_sums_agree(rig, op, shape) } else { Ok(()) }
}

/// Holds the tuned kernel's log-sum-exp against the naive one's.
fn log_sums_agree<T: Float>(rig: &Rig, op: Attention<T>, shape: [usize; 4]) -> Outcome {
    let [mut tuned, mut naive] = [(); 2].map(|()| rig.constant([shape[0], shape[1], shape[2]], 7.0));
    let mut output = rig.stream.zeros(shape)?;
    op.log_sum_exp(tuned.view_mut()).launch(&rig.stream, &mut output)?;
    op.log_sum_exp(naive.view_mut()).launch_naive(&rig.stream, &mut output)?;
    assert_close(&tuned.download(rig)?, &naive.download(rig)?, 2e-4);
    Ok(())
}
