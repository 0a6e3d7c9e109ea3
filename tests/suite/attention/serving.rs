//! Mixed batches over a paged cache, and their work lists.

use ferrokern::{Arch, Attention, Float, Op, WorkList, bf16, f16};

use super::PACKED;
use super::batch::{Batch, Cache, Case, starts};
use crate::support::{Outcome, Rig, Suite, assert_refused, bits, named};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, long_and_short_sequences_together; f16 bf16);
    suite.add("any_number_of_heads_to_a_kv_head", any_number_of_heads_to_a_kv_head);
    suite.add("many_sequences", many_sequences);
    suite.add("a_block_reads_more_pages_than_its_lanes_hold", a_block_reads_more_pages_than_its_lanes_hold);
    suite.add("an_empty_call_takes_a_list", an_empty_call_takes_a_list);
    suite.add("pages_behind_the_window_are_never_read", pages_behind_the_window_are_never_read);
    suite.add("one_graph_serves_every_batch", one_graph_serves_every_batch);
    suite.add("a_stale_or_foreign_list_is_an_error", a_stale_or_foreign_list_is_an_error);
    suite.add("bad_rows_leave_the_others_right", bad_rows_leave_the_others_right);
    suite.add(
        "an_offset_out_of_range_hides_no_other_sequence",
        an_offset_out_of_range_hides_no_other_sequence,
    );
    suite.add("a_sequence_without_queries_needs_no_pages", a_sequence_without_queries_needs_no_pages);
    suite.add("overlapping_sequences_stay_inside_the_list", overlapping_sequences_stay_inside_the_list);
}

fn output_of<T: Float>(rig: &Rig, op: Attention<T>, shape: [usize; 4]) -> Outcome<Vec<T>> {
    let mut output = rig.stream.zeros(shape)?;
    op.launch(&rig.stream, &mut output)?;
    Ok(rig.stream.download(&output)?)
}

fn long_and_short_sequences_together<T: Float>(rig: &Rig) -> Outcome {
    let long = if rig.on_gpu { 30_000 } else { 2100 };
    let case = Case::serving(&[(1, 30), (1, long), (0, 9), (30, long), (4, 200), (40, 40)], [4, 1], 64);
    let batch = Batch::<T>::new(rig, Case { sinks: true, ..case })?;
    let (op, shape) = (batch.op(), batch.shape);
    let kernels =
        Vec::from_iter(op.plan(&rig.blank(shape, PACKED))?.launches.iter().map(|launch| launch.kernel));
    // Hopper's kernel takes the decodes too.
    let (count, decoder) = if rig.arch == Arch::Sm90 { (3, "sm90") } else { (4, "decode") };
    assert!(
        kernels.len() == count && kernels[0].contains("work_list") && kernels[count - 2].contains(decoder),
        "{kernels:?}"
    );
    rig.check(&op, shape, PACKED)?;
    rig.repeats(&op, shape, rig.runs(2, 20))?;

    let mut list = WorkList::new(&rig.stream, &op)?;
    list.update(&rig.stream, &op)?;
    assert_eq!(op.work_list(&list).plan(&rig.blank(shape, PACKED))?.launches.len(), count - 1);
    assert!(bits(&output_of(rig, op.work_list(&list), shape)?) == bits(&output_of(rig, op, shape)?));
    Ok(())
}

/// Groups that fill a tile, leave padding in it, or take several with a ragged last one.
fn any_number_of_heads_to_a_kv_head(rig: &Rig) -> Outcome {
    for (group, queries) in [(3, 50), (7, 20), (16, 9), (17, 8), (64, 3), (71, 2), (130, 2)] {
        let batch =
            Batch::<bf16>::new(rig, Case::serving(&[(queries, 140), (1, 20), (2, 33)], [group, 2], 64))?;
        rig.check(&batch.op(), batch.shape, PACKED)?;
    }
    Ok(())
}

/// More sequences than the kernel that writes the list has threads.
fn many_sequences(rig: &Rig) -> Outcome {
    let lengths = Vec::from_iter(
        (0..600).map(|index| (usize::from(index % 9 == 0) + 20 * usize::from(index % 290 == 0), index % 50)),
    );
    let batch = Batch::<f16>::new(rig, Case::serving(&lengths, [1, 1], 64))?;
    rig.check(&batch.op(), batch.shape, PACKED).map(drop)
}

/// The lanes of the decode kernel hold the page ids of 2048 keys, or with the widest heads 1024. With a sequence for
/// each SM, none is split. In a graph the ids are settled, and so are read before the previous kernel has ended.
fn a_block_reads_more_pages_than_its_lanes_hold(rig: &Rig) -> Outcome {
    let sequences = rig.stream.device().properties().sm_count as usize;
    for (keys, dim, page, window, fp8) in [
        (2400, 64, 16, None, None),
        (2400, 16, 48, Some(700), Some(false)),
        (2400, 16, 5, Some(700), None),
        (1100, 136, 16, Some(400), None),
    ] {
        let case = Case::serving(&vec![(1, keys); sequences], [2, 1], dim);
        let batch =
            Batch::<bf16>::new(rig, Case { cache: Cache::Paged(page), packed: false, window, fp8, ..case })?;
        let (op, mut replayed) = (batch.op(), rig.stream.zeros(batch.shape)?);
        assert_eq!(op.plan(&replayed)?.launches.len(), 1);
        rig.check(&op, batch.shape, PACKED)?;
        rig.stream.capture(|stream| op.launch(stream, &mut replayed))?.replay()?;
        assert_eq!(bits(&rig.stream.download(&replayed)?), bits(&output_of(rig, op, batch.shape)?));
    }
    Ok(())
}

/// The batch gives such pages an id of -1, and the pool's spare pages hold NaN.
fn pages_behind_the_window_are_never_read(rig: &Rig) -> Outcome {
    for (page, packed, queries) in
        [(16, true, 30), (1, true, 30), (48, true, 30), (16, false, 2), (48, false, 30)]
    {
        let case = Case::serving(&[(1, 333), (queries, 400)], [2, 1], 64);
        let batch =
            Batch::<bf16>::new(rig, Case { cache: Cache::Paged(page), packed, window: Some(50), ..case })?;
        assert_eq!(rig.stream.download(&batch.table)?[..250 / page], vec![-1; 250 / page]);
        rig.check(&batch.op(), batch.shape, PACKED)?;
    }
    Ok(())
}

fn an_empty_call_takes_a_list(rig: &Rig) -> Outcome {
    for [batch, queries] in [[0, 1], [1, 0], [3, 0]] {
        let query = rig.stream.zeros::<bf16, 4>([batch, queries, 8, 128])?;
        let (cache, mut output) = (rig.stream.zeros([batch, 40, 2, 128])?, rig.stream.zeros(query.shape())?);
        let op = Attention::new(&query, &cache, &cache);
        let mut list = WorkList::new(&rig.stream, &op)?;
        list.update(&rig.stream, &op)?;
        op.work_list(&list).launch(&rig.stream, &mut output)?;
        assert_eq!(rig.stream.download(&output)?, []);
    }
    Ok(())
}

fn one_graph_serves_every_batch(rig: &Rig) -> Outcome {
    let batches = [
        ([1, 1, 1], [1200, 5, 70]),
        ([60, 0, 0], [1100, 0, 0]),
        ([0; 3], [9; 3]),
        ([9, 50, 1], [1200, 50, 900]),
    ];
    replay_over(rig, Case::serving(&[(20, 1200); 3], [2, 1], 64), &batches)
}

/// Captures a call within the bounds of `case`, and checks its replay on each of `batches` of queries and keys.
pub fn replay_over<const N: usize>(rig: &Rig, case: Case, batches: &[([usize; N], [i32; N])]) -> Outcome {
    let mut batch = Batch::<bf16>::new(rig, case)?;
    let (mut list, mut output) = (WorkList::new(&rig.stream, &batch.op())?, rig.stream.zeros(batch.shape)?);
    let graph = rig.stream.capture(|stream| {
        list.update(stream, &batch.op())?;
        batch.op().work_list(&list).launch(stream, &mut output)
    })?;
    for (queries, keys) in batches {
        rig.stream.write(&mut batch.query_starts, &starts(queries))?;
        rig.stream.write(&mut batch.lengths, keys)?;
        let reference = batch.op().reference(&rig.stream, &output)?;
        graph.replay()?;
        let comparison = reference.compare(&rig.stream.download(&output)?)?;
        assert!(comparison.passed(), "{queries:?} over {keys:?}: {comparison}");
    }
    Ok(())
}

fn a_stale_or_foreign_list_is_an_error(rig: &Rig) -> Outcome {
    let mut batch = Batch::<f16>::new(rig, Case::serving(&[(1, 40), (20, 50)], [2, 1], 64))?;
    let (mut list, shape) = (WorkList::new(&rig.stream, &batch.op())?, batch.shape);
    let bad_rows = |op: Attention<f16>| -> Outcome<_> {
        let mut output = rig.stream.zeros(shape)?;
        op.launch(&rig.stream, &mut output)?;
        Ok(named(&rig.stream.download_with_bad_rows(&output)?.1))
    };
    assert_eq!(bad_rows(batch.op().work_list(&list))?, [("work_list", 0, 0.0), ("work_list", 1, 0.0)]);
    list.update(&rig.stream, &batch.op())?;
    assert_eq!(bad_rows(batch.op().work_list(&list))?, []);
    rig.stream.write(&mut batch.lengths, &[40, 49])?;
    assert_eq!(bad_rows(batch.op().work_list(&list))?, [("work_list", 1, 50.0)]);

    let (other, words) = (batch.op().window(9), ["`work_list`", "another call"]);
    assert_refused(
        other.work_list(&list).launch(&rig.stream, &mut rig.stream.zeros(shape)?),
        "Value",
        &words,
    );
    assert_refused(list.update(&rig.stream, &other), "Value", &words);
    assert_refused(WorkList::new(&rig.stream, &batch.op().window(0)), "Value", &["`window`"]);
    Ok(())
}

fn bad_rows_leave_the_others_right(rig: &Rig) -> Outcome {
    let mut batch =
        Batch::<bf16>::new(rig, Case::serving(&[(1, 40), (20, 50), (1, 60), (30, 70), (2, 80)], [2, 1], 64))?;
    let (good, mut output) = (output_of(rig, batch.op(), batch.shape)?, rig.stream.zeros(batch.shape)?);
    let (mut table, width) = (rig.stream.download(&batch.table)?, batch.table.shape()[1]);
    table[width + 2] = 1 << 20;
    rig.stream.write(&mut batch.table, &table)?;
    rig.stream.write(&mut batch.lengths, &[-3, 50, 60, 70, 80])?;
    batch.op().launch(&rig.stream, &mut output)?;
    let (actual, rows) = rig.stream.download_with_bad_rows(&output)?;
    assert_eq!(named(&rows), [("key_lengths", 0, -3.0), ("page_table", 1, f64::from(1 << 20))]);
    assert!(bits(&actual[22 * 128..]) == bits(&good[22 * 128..]));
    Ok(())
}

/// Offsets that fall let many sequences claim the same tokens, and so more tiles than the list has room for.
fn overlapping_sequences_stay_inside_the_list(rig: &Rig) -> Outcome {
    let mut batch = Batch::<bf16>::new(rig, Case::serving(&[(2, 16); 61], [128, 1], 8))?;
    let mut list = WorkList::new(&rig.stream, &batch.op())?;
    rig.stream.write(&mut batch.query_starts, &Vec::from_iter((0..62).map(|index| index % 2 * 125)))?;
    list.update(&rig.stream, &batch.op())?;
    assert_refused(
        batch
            .op()
            .work_list(&list)
            .launch(&rig.stream, &mut rig.stream.zeros(batch.shape)?)
            .and_then(|()| rig.stream.synchronize()),
        "Index",
        &["`query_starts`"],
    );
    Ok(())
}

fn an_offset_out_of_range_hides_no_other_sequence(rig: &Rig) -> Outcome {
    for cache in [Cache::Packed, Cache::Paged(16)] {
        let mut batch = Batch::<f16>::new(rig, Case { cache, ..Case::serving(&[(10, 20); 4], [1, 1], 64) })?;
        let (good, mut output) = (output_of(rig, batch.op(), batch.shape)?, rig.stream.zeros(batch.shape)?);
        rig.stream.write(&mut batch.query_starts, &[1, 11, -1, 31, 41])?;
        batch.op().launch(&rig.stream, &mut output)?;
        let (actual, rows) = rig.stream.download_with_bad_rows(&output)?;
        assert_eq!(named(&rows), [("query_starts", 1, -1.0), ("query_starts", 2, -1.0)]);
        assert!(
            [0..11 * 64, 31 * 64..good.len()]
                .into_iter()
                .all(|rows| bits(&actual[rows.clone()]) == bits(&good[rows]))
        );
    }
    Ok(())
}

fn a_sequence_without_queries_needs_no_pages(rig: &Rig) -> Outcome {
    let mut batch = Batch::<f16>::new(rig, Case::serving(&[(1, 40), (0, 0)], [1, 1], 64))?;
    rig.stream.write(&mut batch.lengths, &[40, 40])?;
    rig.check(&batch.op(), batch.shape, PACKED).map(drop)
}
