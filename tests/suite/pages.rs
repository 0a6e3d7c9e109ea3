use ferrokern::{CopyPages, Element, Op, Result, Tensor, bf16, e4m3, f16};
use proptest::prelude::*;

use crate::support::bench::{Bench, passes};
use crate::support::{Guarded, Outcome, Placement, Rig, Samples, Suite, assert_refused, bits, huge, named};

const PACKED: Placement = Placement::PACKED;

pub fn register(suite: &mut Suite) {
    for_floats!(suite, any_copy; e4m3 f16 f32);
    suite.add("large_pages", large_pages);
    suite.add("all_layers_in_one_launch", all_layers_in_one_launch);
    suite.add("a_graph_reads_new_ids", a_graph_reads_new_ids);
    suite.add("a_bad_id_is_skipped_and_reported", a_bad_id_is_skipped_and_reported);
    suite.add("bad_arguments", bad_arguments);
    suite.add_huge("pages_past_i32", pages_past_i32);
    samples!(suite, samples; u8 f16 f32);
    suite.add_bench(benches);
}

/// A pool that is the same each time for one `seed`.
fn pool<T: Element>(rig: &Rig, shape: [usize; 4], placement: Placement, seed: u64) -> Guarded<T, 4> {
    let mut random = fastrand::Rng::with_seed(seed);
    rig.tensor(shape, placement, |_| 4.0 * random.f32() - 2.0)
}

/// Sources and targets of up to `pairs`. No target is named twice or is a source, and every third is padding.
fn ids(rig: &Rig, pages: usize, pairs: usize) -> Outcome<[Tensor<i32, 1>; 2]> {
    let (mut all, mut random) = (Vec::from_iter(0..pages as i32), rig.random.borrow_mut());
    random.shuffle(&mut all);
    let (targets, others) = all.split_at_mut(pairs.min(pages - 1));
    targets.iter_mut().skip(2).step_by(3).for_each(|target| *target = -1);
    let sources: Vec<i32> = targets.iter().map(|_| others[random.usize(..others.len())]).collect();
    Ok([rig.stream.upload(&sources, [sources.len()])?, rig.stream.upload(targets, [targets.len()])?])
}

/// Holds each pool against the reference alone, and requires the same values from a copy of both.
fn check<T: Element>(
    rig: &Rig,
    shape: [usize; 4],
    pairs: usize,
    [keys_at, values_at]: [Placement; 2],
) -> Outcome {
    let [sources, targets] = ids(rig, shape[0], pairs)?;
    let (op, mut values) = (CopyPages::<T>::new(&sources, &targets), pool(rig, shape, values_at, 2));
    let alone = rig.check_over(&op, || pool(rig, shape, values_at, 2))?;
    let (mut keys, both) = (pool(rig, shape, keys_at, 1), op.values(values.view_mut()));
    let reference = both.reference(&rig.stream, &keys)?;
    both.launch(&rig.stream, keys.view_mut())?;
    assert!(reference.compare(&keys.download(rig)?)?.passed(), "the keys of {shape:?}");
    assert!(bits(&values.download(rig)?) == bits(&alone), "the values of {shape:?}");
    Ok(())
}

fn any_copy<T: Element>(rig: &Rig) -> Outcome {
    let dims = prop_oneof![0..40usize, (1..6usize).prop_map(|n| 16 * n)];
    let cases = ((1..9usize, 1..18usize, 1..4usize, dims), 0..8usize, [Placement::any(), Placement::any()]);
    rig.for_all(size_of::<T>() as u64, rig.runs(60, 300) as u32, cases, |&(shape, pairs, placements)| {
        check::<T>(rig, shape.into(), pairs, placements)
    })
}

fn large_pages(rig: &Rig) -> Outcome {
    for (shape, pairs) in rig.cases(
        &[([4, 16, 8, 128], 2), ([3, 48, 2, 64], 2), ([9, 1, 8, 128], 4)],
        &[([600, 16, 8, 128], 400), ([70_001, 1, 1, 64], 50_000)],
    ) {
        check::<f16>(rig, shape, pairs, [PACKED; 2])?;
        check::<e4m3>(rig, shape, pairs, [PACKED; 2])?;
    }
    Ok(())
}

fn all_layers_in_one_launch(rig: &Rig) -> Outcome {
    let stream = &rig.stream;
    let mut layers = stream.upload(&Vec::from_iter(0..12), [2, 3, 2, 1, 1])?;
    let pages = layers.view_mut().reshape([2, 3, 2, 1])?.permute([1, 0, 2, 3])?;
    CopyPages::new(&stream.upload(&[2], [1])?, &stream.upload(&[0], [1])?).launch(stream, pages)?;
    assert_eq!(stream.download(&layers)?, [4, 5, 2, 3, 4, 5, 10, 11, 8, 9, 10, 11]);
    Ok(())
}

fn a_graph_reads_new_ids(rig: &Rig) -> Outcome {
    let stream = &rig.stream;
    let (mut cache, mut ids) = (stream.upload(&[10, 11, 12], [3, 1, 1, 1])?, stream.zeros([2])?);
    let op = CopyPages::new(ids.view().slice(0, ..1)?, ids.view().slice(0, 1..)?);
    let graph = stream.capture(|stream| op.launch(stream, &mut cache))?;
    for (pair, expected) in
        [([1, 1], [10, 11, 12]), ([0, 1], [10, 10, 12]), ([99, -1], [10, 10, 12]), ([2, 0], [12, 10, 12])]
    {
        stream.write(&mut ids, &pair)?;
        graph.replay()?;
        assert_eq!(stream.download(&cache)?, expected, "{pair:?}");
    }
    stream.write(&mut ids, &[0, 3])?;
    graph.replay()?;
    assert_refused(stream.download(&cache), "Index", &["CopyPages", "`targets`", "3", "row 0"]);
    Ok(())
}

fn a_bad_id_is_skipped_and_reported(rig: &Rig) -> Outcome {
    const PAGE: usize = 16 * 2 * 64;
    let (stream, shape) = (&rig.stream, [4, 16, 2, 64]);
    let pages = |values: [f32; 4]| values.map(|value| [value; PAGE]).concat();
    for (id, naive) in [(4, false), (4, true), (-2, false), (i32::MAX, false), (i32::MIN, false)] {
        let (sources, targets) = (stream.upload(&[id, 0, 0, -1], [4])?, stream.upload(&[1, id, 3, id], [4])?);
        let mut keys = stream.upload(&pages([0.0, 1.0, 2.0, 3.0]), shape)?;
        let mut values = stream.upload(&pages([4.0, 5.0, 6.0, 7.0]), shape)?;
        let op = CopyPages::new(&sources, &targets).values(&mut values);
        if naive { op.launch_naive(stream, &mut keys) } else { op.launch(stream, &mut keys) }?;

        let ((after, bad), id) = (stream.download_with_bad_rows(&values)?, f64::from(id));
        assert_eq!(
            named(&bad),
            [("sources", 0, id), ("targets", 1, id), ("sources", 3, -1.0), ("targets", 3, id)]
        );
        assert!(
            after == pages([4.0, 5.0, 6.0, 4.0]) && stream.download(&keys)? == pages([0.0, 1.0, 2.0, 0.0])
        );
    }
    Ok(())
}

fn bad_arguments(rig: &Rig) -> Outcome {
    const SHAPE: [usize; 4] = [3, 2, 2, 8];
    let (stream, two, three) = (&rig.stream, rig.stream.zeros([2])?, rig.stream.zeros([3])?);
    let (op, spread) = (CopyPages::<f16>::new(&two, &two), three.view().slice(0, ..1)?.broadcast([2])?);
    rig.refuses(
        &CopyPages::<f16>::new(&two, &three),
        SHAPE,
        "Shape",
        &["CopyPages", "`targets`", "[3]", "[2]"],
    )?;
    rig.refuses(&CopyPages::<f16>::new(spread, &two), SHAPE, "Layout", &["`sources`"])?;
    rig.refuses(
        &op.values(&mut stream.zeros([4, 2, 2, 8])?),
        SHAPE,
        "Shape",
        &["`value_cache`", "[4, 2, 2, 8]"],
    )?;
    let mut turned = stream.zeros([3, 2, 8, 2])?;
    rig.refuses(&op.values(turned.view_mut().transpose()), SHAPE, "Layout", &["`value_cache`"])?;
    rig.refuses(&op, [0, 2, 2, 8], "Shape", &["`output`", "one page"])
}

/// The last page goes to the second, and then the first goes to the last.
fn pages_past_i32(rig: &Rig) -> Outcome {
    const SHAPE: [usize; 4] = [huge::ROWS, 1, huge::WIDTH / 128, 128];
    let (stream, last, mut pool) = (&rig.stream, huge::ROWS as i32 - 1, huge::ending_in(rig, |_| 2.0)?);
    for (source, target) in [(last, 1), (0, last)] {
        CopyPages::new(&stream.upload(&[source], [1])?, &stream.upload(&[target], [1])?)
            .launch(stream, pool.view_mut().reshape(SHAPE)?)?;
    }
    assert!(stream.download(pool.view().slice(0, 1..2)?)? == [f16::from_f32(2.0); huge::WIDTH]);
    huge::assert_rows(rig, pool.view().slice(0, 2..)?, 0.0, |_| 0.0)
}

fn samples<T: Element>(samples: &Samples) -> Outcome {
    let (sources, targets) = (samples.indices(&[3, 0, 3])?, samples.indices(&[1, -1, 2])?);
    for dim in [64, 22] {
        samples.run_over(CopyPages::new(&sources, &targets), || {
            pool::<T>(samples.rig, [4, 15, 3, dim], PACKED, 1)
        })?;
    }
    Ok(())
}

/// Half of a pool goes to its other half, in a random order.
fn benches(bench: &mut Bench) -> Result<()> {
    let pages = bench.shuffled(8192)?;
    let op = CopyPages::<bf16>::new(pages.view().slice(0, ..4096)?, pages.view().slice(0, 4096..)?);
    bench.compare("copy_pages/4096x16x8x128", op, [8192, 16, 8, 128], passes(2))
}
