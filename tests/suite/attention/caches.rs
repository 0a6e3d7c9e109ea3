//! Packed batches and caches, whose lengths and page ids are on the device.

use approx::abs_diff_eq;
use ferrokern::{Attention, Float, Op, Tensor, bf16, f16};

use super::PACKED;
use crate::support::{Outcome, Place, Rig, Suite, assert_all, assert_refused, floats};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, nan_in_unused_cache);
    for_floats!(suite, empty_sequences);
    for_floats!(suite, bad_indices_are_reported; bf16 f32);
    for_floats!(suite, long_caches_are_split; f16 bf16);
    suite.add("many_tiles_from_ragged_pages", many_tiles_from_ragged_pages);
    suite.add("one_graph_serves_every_step", one_graph_serves_every_step);
    suite.add("bad_layouts", bad_layouts);
    suite.add_where("a_very_long_sequence", Place::gpu, a_very_long_sequence);
    suite.add("each_checked_argument_names_its_row", each_checked_argument_names_its_row);
}

pub fn vector(rig: &Rig, entries: &[i32]) -> Tensor<i32, 1> {
    rig.stream.upload(entries, [entries.len()]).unwrap()
}

fn nan_in_unused_cache<T: Float>(rig: &Rig) -> Outcome {
    let is_used = |slot: usize| slot == 0 || (32..48).contains(&slot);
    let cache =
        rig.tensor::<T, 4>([4, 16, 1, 128], PACKED, |i| if is_used(i / 128) { 2.0 } else { f32::NAN });
    let (table, lengths) = (rig.stream.upload(&[2, 0, -7], [1, 3])?, vector(rig, &[17]));
    for shape in [[1, 1, 2, 128], [1, 17, 2, 128]] {
        let q = rig.constant(shape, 0.0);
        let output =
            floats(&rig.check(&Attention::new(&q, &cache, &cache).paged(&table, &lengths), shape, PACKED)?);
        assert!(output.iter().all(|&y| abs_diff_eq!(y, 2.0, epsilon = 1e-6)), "{output:?}");
    }
    Ok(())
}

/// Each block takes several tiles, so its producers run on into the next while stale values are cleared.
fn many_tiles_from_ragged_pages(rig: &Rig) -> Outcome {
    const PAGES: usize = 26;
    let (batch, heads) = if rig.on_gpu { (20, 8) } else { (3, 2) };
    let lengths: Vec<usize> = (0..batch).map(|sequence| 16 * PAGES - 3 - 19 * sequence).collect();
    // Each sequence has its pages in reverse.
    let ids: Vec<i32> =
        (0..batch * PAGES).map(|at| (at / PAGES * PAGES + PAGES - 1 - at % PAGES) as i32).collect();
    let is_used = |slot: usize| (PAGES - 1 - slot / 16 % PAGES) * 16 + slot % 16 < lengths[slot / 16 / PAGES];
    let table = rig.stream.upload(&ids, [batch, PAGES])?;
    let counts = vector(rig, &lengths.iter().map(|&length| length as i32).collect::<Vec<_>>());
    for dim in [64, 128] {
        let value = |index: usize| if is_used(index / dim) { (index as f32).sin() } else { f32::NAN };
        let (cache, shape) =
            (rig.tensor::<bf16, 4>([batch * PAGES, 16, 1, dim], PACKED, value), [batch, 140, heads, dim]);
        let q = rig.random(shape, PACKED);
        let op = Attention::new(&q, &cache, &cache).paged(&table, &counts);
        rig.check(&op.causal(), shape, PACKED)?;
        rig.repeats(&op, shape, rig.runs(2, 20))?;
    }
    Ok(())
}

fn empty_sequences<T: Float>(rig: &Rig) -> Outcome {
    let (query_starts, key_starts) = (vector(rig, &[0, 0, 1, 1, 2, 3]), vector(rig, &[0, 0, 3, 5, 10, 10]));
    let (q, kv) = (rig.constant::<T, 4>([1, 3, 1, 64], 0.0), rig.constant([1, 10, 1, 64], 1.0));
    let op = Attention::new(&q, &kv, &kv).packed_queries(&query_starts).packed_keys(&key_starts);
    let output = rig.check(&op, [1, 3, 1, 64], PACKED)?;
    assert_all(&output[..128], 1.0);
    assert_all(&output[128..], 0.0);
    Ok(())
}

/// The simulator stops a kernel that leaves its views, and on a GPU the guards show a stray write.
pub fn assert_reported<T: Float>(rig: &Rig, op: Attention<T>, shape: [usize; 4], words: &[&str]) -> Outcome {
    let mut output = rig.blank(shape, PACKED);
    op.launch(&rig.stream, output.view_mut())?;
    assert_refused(rig.stream.synchronize(), "Index", words);
    op.launch_naive(&rig.stream, output.view_mut())?;
    assert_refused(rig.stream.download(&output), "Index", words);
    assert_refused(op.reference(&rig.stream, &output), "Index", words);
    output.download(rig).map(drop)
}

fn bad_indices_are_reported<T: Float>(rig: &Rig) -> Outcome {
    let cache = rig.random::<T, 4>([2, 16, 1, 64], PACKED);
    for shape in [[2, 1, 1, 64], [2, 10, 1, 64]] {
        let q = rig.random(shape, PACKED);
        let op = Attention::new(&q, &cache, &cache);
        for (page, length, words) in [
            (1, 33, ["`key_lengths`", "33"]),
            (1, -1, ["`key_lengths`", "-1"]),
            (2, 17, ["`page_table`", "entry 2"]),
            (-5, 32, ["`page_table`", "-5"]),
        ] {
            let (table, lengths) = (rig.stream.upload(&[0, 1, 0, page], [2, 2])?, vector(rig, &[20, length]));
            assert_reported(rig, op.paged(&table, &lengths), shape, &words)?;
        }
        assert_reported(rig, op.key_lengths(&vector(rig, &[17, 3])), shape, &["`key_lengths`", "17"])?;
    }
    let (tokens, good) = (cache.view().reshape([1, 32, 1, 64])?, vector(rig, &[0, 9, 32]));
    for (starts, entry) in
        [([0, 9, 33], "33"), ([0, 9, 4], "entry 4"), ([-2, 9, 32], "-2"), ([0, i32::MAX, 32], "2147483647")]
    {
        let (op, bad) = (Attention::new(tokens, tokens, tokens), vector(rig, &starts));
        assert_reported(
            rig,
            op.packed_queries(&bad).packed_keys(&good),
            tokens.shape(),
            &["`query_starts`", entry],
        )?;
        assert_reported(
            rig,
            op.packed_queries(&good).packed_keys(&bad),
            tokens.shape(),
            &["`key_starts`", entry],
        )?;
    }
    Ok(())
}

fn long_caches_are_split<T: Float>(rig: &Rig) -> Outcome {
    // Queries, heads, room for keys, keys, head dim.
    let small = [[1, 4, 1100, 1093, 128], [3, 7, 600, 20, 64], [8, 1, 300, 300, 256]];
    for [queries, heads, room, keys, dim] in rig.cases(&small, &[[1, 8, 40_000, 39_001, 128]]) {
        let (shape, lengths) = ([1, queries, heads, dim], vector(rig, &[keys as i32]));
        let q = rig.random::<T, 4>(shape, PACKED);
        let [k, v] = [(); 2].map(|()| rig.random([1, room, 1, dim], PACKED));
        let op = Attention::new(&q, &k, &v).causal().key_lengths(&lengths);
        assert_eq!(op.plan(&q)?.launches.len(), 2);
        rig.check(&op, shape, PACKED)?;
        rig.repeats(&op, shape, 2)?;
    }
    Ok(())
}

fn one_graph_serves_every_step(rig: &Rig) -> Outcome {
    let (shape, ids) = ([1, 1, 4, 64], Vec::from_iter((0..20).rev()));
    let (q, cache) = (rig.random::<bf16, 4>(shape, PACKED), rig.random([20, 16, 1, 64], PACKED));
    let (table, mut lengths) = (rig.stream.upload(&ids, [1, 20])?, vector(rig, &[0]));
    let mut output = rig.stream.zeros(shape)?;
    let graph = rig.stream.capture(|stream| {
        Attention::new(&q, &cache, &cache).paged(&table, &lengths).launch(stream, &mut output)
    })?;
    for length in [1, 321, 170, 320] {
        rig.stream.write(&mut lengths, &[length])?;
        graph.replay()?;
        if length > 320 {
            assert_refused(rig.stream.synchronize(), "Index", &["`key_lengths`", "321"]);
            continue;
        }
        let reference =
            Attention::new(&q, &cache, &cache).paged(&table, &lengths).reference(&rig.stream, &output)?;
        let comparison = reference.compare(&rig.stream.download(&output)?)?;
        assert!(comparison.passed(), "{length} keys: {comparison}");
    }
    Ok(())
}

fn bad_layouts(rig: &Rig) -> Outcome {
    let (shape, [two, three]) = ([2, 24, 1, 64], [2, 3].map(|len| vector(rig, &vec![0; len])));
    let (x, table) = (rig.constant::<f16, 4>(shape, 1.0), rig.stream.zeros([2, 1])?);
    let (op, pages) = (Attention::new(&x, &x, &x), x.view().slice(1, ..16)?);
    let empty = x.view().slice(1, ..0)?;
    rig.refuses(
        &Attention::new(&x, empty, empty).paged(&table, &two),
        shape,
        "Shape",
        &["`key`", "at least one token"],
    )?;
    let op_on_pages = Attention::new(&x, pages, pages).paged(table.view().transpose(), &two);
    rig.refuses(&op_on_pages, shape, "Shape", &["`page_table`", "[1, 2]", "[2, 2]"])?;
    rig.refuses(&op.key_lengths(&three), shape, "Shape", &["`key_lengths`", "[3]", "[2]"])?;
    rig.refuses(&op.packed_queries(&three), shape, "Shape", &["`query`", "[1, 24, 1, 64]"])?;
    rig.refuses(&op.packed_queries(&vector(rig, &[])), shape, "Shape", &["`query_starts`"])?;
    rig.refuses(&op.packed_keys(&two), shape, "Shape", &["`key_starts`", "[2]", "[3]"])?;
    let (tokens, bias) = (x.view().reshape([1, 48, 1, 64])?, rig.constant([1, 1, 48, 30], 0.0));
    rig.refuses(
        &Attention::new(&x, tokens, tokens).packed_keys(&three).bias(&bias),
        shape,
        "Shape",
        &["`bias`", "[2, 1, 24, 30]"],
    )
}

/// Its scores alone would take 64 GiB.
fn a_very_long_sequence(rig: &Rig) -> Outcome {
    let shape = [1, 131_072, 1, 64];
    let (x, mut output) = (rig.random::<bf16, 4>(shape, PACKED), rig.blank(shape, PACKED));
    let op = Attention::new(&x, &x, &x).causal().scale(0.02);
    op.launch(&rig.stream, output.view_mut())?;
    let comparison = op.reference(&rig.stream, &output)?.compare(&output.download(rig)?)?;
    assert!(comparison.passed(), "{comparison}");
    Ok(())
}

fn each_checked_argument_names_its_row(rig: &Rig) -> Outcome {
    let stream = &rig.stream;
    let vector = |entries: &[i32]| stream.upload(entries, [entries.len()]);
    let (query, cache) = (stream.zeros([3, 1, 1, 64])?, stream.zeros::<f32, 4>([2, 16, 1, 64])?);
    let (pages, lengths) = (stream.upload(&[0, 1, 0, 1, -4, 5], [3, 2])?, vector(&[32, 33, 20])?);
    let paged = Attention::new(&query, &cache, &cache).paged(&pages, &lengths);
    rig.names_rows(paged, query.shape(), &[("key_lengths", 1, 33.0), ("page_table", 2, -4.0)])?;

    let tokens = cache.view().reshape([1, 32, 1, 64])?;
    let (queries, keys) = (vector(&[0, 9, 33])?, vector(&[-2, 9, 32])?);
    let packed = Attention::new(tokens, tokens, tokens).packed_queries(&queries).packed_keys(&keys);
    rig.names_rows(packed, tokens.shape(), &[("key_starts", 0, -2.0), ("query_starts", 1, 33.0)])
}
