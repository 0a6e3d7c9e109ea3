//! Under batch invariance, a query's bits do not depend on its batch, on its place there, or on its chunk.

use std::ops::Range;

use ferrokern::{Attention, Float, Op, WorkList, bf16, e4m3, f16};

use super::PACKED;
use super::caches::vector;
use crate::support::{Outcome, Place, Rig, Suite, bits};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, any_chunks_in_any_batch);
    for_floats!(suite, the_ordered_kernel_gives_a_prefills_bits, Place::hopper; f16 bf16);
    suite.add("one_list_serves_any_page_size", one_list_serves_any_page_size);
}

const HEADS: usize = 3;

fn any_chunks_in_any_batch<T: Float>(rig: &Rig) -> Outcome {
    let (rig, tokens) = (&rig.batch_invariant()?, if rig.on_gpu && !rig.sanitized { 4800 } else { 288 });
    // The head dim, the window, whether the cache is FP8, and the scale. The largest scale takes the softmax's other
    // path for some rows only.
    let small = [(64, usize::MAX, false, 0.2), (128, 150, false, 20.0), (64, 100, true, 0.2)];
    let large = [(32, usize::MAX, false, 0.2), (128, usize::MAX, true, 0.1), (256, 1000, false, 0.1)];
    for (dim, window, is_fp8, scale) in rig.cases(&small, &large) {
        if T::NAME == "f32" && (is_fp8 || dim > 64 && !rig.on_gpu) {
            continue;
        }
        let (pages, shape) = ([tokens / 16, 16, 1, dim], [1, tokens, HEADS, dim]);
        let (q, plain, codes) = (
            rig.random::<T, 4>(shape, PACKED),
            rig.random(pages, PACKED),
            rig.random::<e4m3, 4>(pages, PACKED),
        );
        let (all_queries, unit, sinks) =
            (q.download(rig)?, rig.constant([1], 0.7), rig.random([HEADS], PACKED));
        let run = |q: &[T],
                   [batch, tokens]: [usize; 2],
                   cache: [usize; 4],
                   lay_out: &dyn Fn(Attention<T>) -> Outcome<Vec<T>>| {
            let q = rig.stream.upload(q, [batch, tokens, HEADS, dim])?;
            let (plain, codes) = (plain.view().reshape(cache)?, codes.view().reshape(cache)?);
            let op = if is_fp8 {
                Attention::quantized(&q, codes, codes, &unit, &unit)
            } else {
                Attention::new(&q, plain, plain)
            };
            let op = op.causal().scale(scale);
            lay_out(if window < usize::MAX { op.window(window).sinks(&sinks) } else { op })
        };
        let launch = |op: Attention<T>, [batch, tokens]: [usize; 2]| -> Outcome<Vec<T>> {
            let mut output = rig.stream.zeros([batch, tokens, HEADS, dim])?;
            op.launch(&rig.stream, &mut output)?;
            Ok(rig.stream.download(&output)?)
        };
        let whole = run(&all_queries, [1, tokens], [1, tokens, 1, dim], &|op| launch(op, [1, tokens]))?;
        let rows = |all: &[T], chunks: &[Range<usize>]| {
            Vec::from_iter(
                chunks
                    .iter()
                    .flat_map(|chunk| &all[chunk.start * HEADS * dim..chunk.end * HEADS * dim])
                    .copied(),
            )
        };

        // Each chunk of the prompt is a sequence of its own, on the same pages.
        let end = tokens - 1;
        let batches: [(bool, &[Range<usize>]); 3] = [
            (false, &[end..tokens, 0..1, 128..129]),
            (true, &[end..tokens, 120..170, 3..7, 255..257]),
            (true, &[end - 60..end, 16..17]),
        ];
        for (is_packed, chunks) in batches {
            let ids = Vec::from_iter(chunks.iter().flat_map(|_| 0..pages[0] as i32));
            let table = rig.stream.upload(&ids, [chunks.len(), pages[0]])?;
            let lengths = vector(rig, &Vec::from_iter(chunks.iter().map(|chunk| chunk.end as i32)));
            let start = |index: usize| chunks[..index].iter().map(Range::len).sum::<usize>();
            let starts = vector(rig, &Vec::from_iter((0..=chunks.len()).map(|index| start(index) as i32)));
            let size = if is_packed { [1, start(chunks.len())] } else { [chunks.len(), 1] };
            let output = run(&rows(&all_queries, chunks), size, pages, &|op| {
                let op = op.paged(&table, &lengths);
                launch(if is_packed { op.packed_queries(&starts) } else { op }, size)
            })?;
            assert!(bits(&output) == bits(&rows(&whole, chunks)), "{chunks:?} with heads of {dim}");
        }
    }
    Ok(())
}

/// Its steps are fewer and more than its stages, and the last is whole or has one key.
fn the_ordered_kernel_gives_a_prefills_bits<T: Float>(rig: &Rig) -> Outcome {
    let (rig, tokens) = (&rig.batch_invariant()?, if rig.on_gpu && !rig.sanitized { 4736 } else { 640 });
    // A tile holds some queries, some of a query's heads, or padding too.
    for (case, (heads, dim, queries)) in
        [(4, 64, 1), (3, 128, 3), (9, 40, 1), (1, 96, 9), (2, 64, 2)].into_iter().enumerate()
    {
        let (q, sinks) = (rig.random::<T, 4>([1, tokens, heads, dim], PACKED), rig.random([heads], PACKED));
        let slopes = rig.constant([heads], 0.013);
        let [k, v] = [(); 2].map(|()| rig.random::<T, 4>([1, tokens, 1, dim], PACKED));
        let results = |queries: Range<usize>, kernel: &str| -> Outcome<(Vec<T>, Vec<f32>)> {
            let [k, v] = [&k, &v].map(|it| it.view().slice(1, ..queries.end));
            let (mut output, mut log_sums) = (
                rig.stream.zeros([1, queries.len(), heads, dim])?,
                rig.stream.zeros([1, queries.len(), heads])?,
            );
            let op = Attention::new(q.view().slice(1, queries)?, k?, v?).causal().log_sum_exp(&mut log_sums);
            let op =
                [op, op.scale(20.0).sinks(&sinks), op.soft_cap(3.0), op.window(300), op.alibi(&slopes)][case];
            assert!(op.plan(&output)?.launches[0].kernel.contains(kernel), "{}", op.plan(&output)?);
            op.launch(&rig.stream, &mut output)?;
            Ok((rig.stream.download(&output)?, rig.stream.download(&log_sums)?))
        };
        let (whole, whole_log_sums) = results(0..tokens, "sm90")?;
        for end in [queries, 129, 257 + queries, tokens] {
            let (output, log_sums) = results(end - queries..end, "ordered")?;
            let rows = (end - queries) * heads..end * heads;
            assert!(bits(&output) == bits(&whole[rows.start * dim..rows.end * dim]), "{end} keys of {dim}");
            assert!(bits(&log_sums) == bits(&whole_log_sums[rows]), "{end} keys of {dim}");
        }
    }
    Ok(())
}

/// On Hopper only the larger pages suit the ordered kernel.
fn one_list_serves_any_page_size(rig: &Rig) -> Outcome {
    let (rig, shape) = (&rig.batch_invariant()?, [2, 1, HEADS, 64]);
    let (q, cache) = (rig.random::<bf16, 4>(shape, PACKED), rig.random::<bf16, 2>([2560, 64], PACKED));
    let (lengths, mut list, mut outputs) = (vector(rig, &[1200, 130]), None, Vec::new());
    for size in [16, 8] {
        let table = rig.stream.upload(&Vec::from_iter(0..(2560 / size) as i32), [2, 1280 / size])?;
        let (pages, mut output) =
            (cache.view().reshape([2560 / size, size, 1, 64])?, rig.stream.zeros(shape)?);
        let op = Attention::new(&q, pages, pages).paged(&table, &lengths);
        let list = list.get_or_insert(WorkList::new(&rig.stream, &op)?);
        list.update(&rig.stream, &op)?;
        op.work_list(list).launch(&rig.stream, &mut output)?;
        outputs.push(rig.stream.download(&output)?);
    }
    assert!(bits(&outputs[0]) == bits(&outputs[1]));
    Ok(())
}
