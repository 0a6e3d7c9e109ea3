//! The ops at the two ends of an encoder: look-up and pooling.

use ferrokern::{Embedding, Float, MeanPool, Op, bf16, f16};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::support::{Outcome, Placement, Rig, Suite, assert_all, assert_refused, floats};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, any_look_up);
    for_floats!(suite, any_pooling);
    for_floats!(suite, long_sequences_are_pooled_in_chunks);
    suite.add("a_bad_id_is_reported_and_not_read", a_bad_id_is_reported_and_not_read);
    suite.add("a_bad_offset_is_reported_and_not_read", a_bad_offset_is_reported_and_not_read);
    suite.add("zeros_stay_zeros_when_normalised", zeros_stay_zeros_when_normalised);
    suite.add("bad_arguments", bad_arguments);
}

fn widths() -> impl Strategy<Value = usize> {
    prop_oneof![0..20usize, 1..700usize, (1..100usize).prop_map(|n| 8 * n)]
}

fn any_look_up<T: Float>(rig: &Rig) -> Outcome {
    let cases = (0..20usize, widths(), vec((1..40usize, Placement::any()), 1..=3), Placement::any());
    rig.for_all(size_of::<T>() as u64, 80, cases, |&(tokens, width, ref tables, output)| {
        let look_up = |&(rows, placement): &(usize, Placement)| {
            let ids: Vec<i32> = (0..tokens).map(|_| rig.random.borrow_mut().i32(0..rows as i32)).collect();
            Ok((rig.random::<T, 2>([rows, width], placement), rig.stream.upload(&ids, [tokens])?))
        };
        let look_ups = tables.iter().map(look_up).collect::<Outcome<Vec<_>>>()?;
        let first = Embedding::new(&look_ups[0].0, &look_ups[0].1);
        let op = look_ups[1..].iter().fold(first, |op, (table, ids)| op.plus(table, ids));
        rig.check(&op, [tokens, width], output).map(drop)
    })
}

fn any_pooling<T: Float>(rig: &Rig) -> Outcome {
    let lengths = vec(prop_oneof![0..3, 0..150], 0..4);
    let cases = (0..3, lengths, widths(), any::<bool>(), [Placement::any(), Placement::any()]);
    rig.for_all(size_of::<T>() as u64, 40, cases, |&(first, ref lengths, width, normalize, [from, to])| {
        let mut starts = vec![first];
        lengths.iter().for_each(|length| starts.push(starts[starts.len() - 1] + length));
        let x = rig.random::<T, 2>([starts[lengths.len()] as usize + 1, width], from);
        let starts = rig.stream.upload(&starts, [starts.len()])?;
        let op = MeanPool::new(&x, &starts);
        rig.check(&if normalize { op.normalize() } else { op }, [lengths.len(), width], to).map(drop)
    })
}

fn long_sequences_are_pooled_in_chunks<T: Float>(rig: &Rig) -> Outcome {
    let small: [(&[i32], usize); 3] =
        [(&[0, 1024], 16), (&[3, 5, 700, 700, 720, 1300], 261), (&[64, 128, 640], 8)];
    let large: [(&[i32], usize); 2] = [(&[0, 32_768], 768), (&[1, 2, 30_001, 30_100, 70_000], 1001)];
    for (starts, width) in rig.cases(&small, &large) {
        let x = rig.random::<T, 2>([starts[starts.len() - 1] as usize, width], Placement::PACKED);
        let (shape, starts) = ([starts.len() - 1, width], rig.stream.upload(starts, [starts.len()])?);
        for op in [MeanPool::new(&x, &starts), MeanPool::new(&x, &starts).normalize()] {
            let plan = op.plan(&rig.stream.zeros(shape)?)?;
            assert!(plan.launches[0].blocks >= rig.device.properties().sm_count, "{plan}");
            rig.check(&op, shape, Placement::RAGGED)?;
        }
    }
    Ok(())
}

/// Runs both kernels, requires that each reports `words`, and returns their common output.
fn reported<T: Float>(rig: &Rig, op: &impl Op<T, 2>, shape: [usize; 2], words: &[&str]) -> Outcome<Vec<f32>> {
    let [mut tuned, mut naive] = [(); 2].map(|()| rig.blank(shape, Placement::PACKED));
    op.launch(&rig.stream, tuned.view_mut())?;
    assert_refused(rig.stream.synchronize(), "Index", words);
    op.launch_naive(&rig.stream, naive.view_mut())?;
    assert_refused(rig.stream.synchronize(), "Index", words);
    // Dropping the graph waits for it, but must leave the report.
    rig.stream.capture(|stream| op.launch(stream, tuned.view_mut()))?.replay()?;
    assert_refused(rig.stream.synchronize(), "Index", words);
    assert_eq!(tuned.download(rig)?, naive.download(rig)?);
    Ok(floats(&tuned.download(rig)?))
}

fn a_bad_id_is_reported_and_not_read(rig: &Rig) -> Outcome {
    let (table, good) = (rig.constant::<f16, 2>([4, 8], 1.0), rig.stream.upload(&[0, 1, 3], [3])?);
    for id in [4, -1, i32::MAX, i32::MIN] {
        let bad = rig.stream.upload(&[0, id, 3], [3])?;
        let op = Embedding::new(&table, &good).plus(&table, &bad);
        let output = reported(rig, &op, [3, 8], &["`ids`", &id.to_string()])?;
        assert_eq!(output, [[2.0; 8], [1.0; 8], [2.0; 8]].concat());
    }
    Ok(())
}

fn a_bad_offset_is_reported_and_not_read(rig: &Rig) -> Outcome {
    let x = rig.constant::<bf16, 2>([4, 2], 3.0);
    for (starts, bad, first) in [([0, 2, 5], 5, 3.0), ([0, 3, 1], 1, 3.0), ([-7, 2, 4], -7, 0.0)] {
        let starts = rig.stream.upload(&starts, [3])?;
        let output = reported(rig, &MeanPool::new(&x, &starts), [2, 2], &["`starts`", &bad.to_string()])?;
        assert_eq!(output, [first, first, 3.0 - first, 3.0 - first]);
    }
    Ok(())
}

fn zeros_stay_zeros_when_normalised(rig: &Rig) -> Outcome {
    let (x, starts) = (rig.constant::<f16, 2>([2, 9], 0.0), rig.stream.upload(&[0, 0, 2], [3])?);
    assert_all(&rig.check(&MeanPool::new(&x, &starts).normalize(), [2, 9], Placement::PACKED)?, 0.0);
    Ok(())
}

fn bad_arguments(rig: &Rig) -> Outcome {
    let (table, ids) = (rig.constant::<f32, 2>([4, 6], 1.0), rig.stream.upload(&[0, 1, 3], [3])?);
    let op = Embedding::new(&table, &ids);
    rig.refuses(&op, [3, 5], "Shape", &["Embedding", "`table`", "[4, 6]", "[3, 5]"])?;
    rig.refuses(&op, [2, 6], "Shape", &["`ids`", "[3]", "[2, 6]"])?;
    let four = (0..3).fold(op, |op, _| op.plus(&table, &ids));
    rig.refuses(&four, [3, 6], "Value", &["4 tables", "at most 3"])?;
    rig.refuses(&Embedding::new(table.view().transpose(), &ids), [3, 4], "Layout", &["`table`", "[1, 6]"])?;

    let op = MeanPool::new(&table, &ids);
    rig.refuses(&op, [2, 5], "Shape", &["MeanPool", "`output`", "[2, 5]", "[4, 6]"])?;
    rig.refuses(&op, [3, 6], "Shape", &["`starts`", "[3]", "[4]"])?;
    rig.refuses(&MeanPool::new(table.view().transpose(), &ids), [2, 4], "Layout", &["`input`", "[1, 6]"])
}
