//! Under batch invariance, a query's bits do not depend on its batch, on its place there, or on its chunk.

use std::ops::Range;

use ferrokern::{Attention, Float, Op, bf16, e4m3, f16};

use super::PACKED;
use super::caches::vector;
use crate::support::{Outcome, Rig, Suite, bits};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, any_chunks_in_any_batch);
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
