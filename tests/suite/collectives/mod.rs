//! Collectives. Simulated ranks are threads or processes. On a GPU, NCCL runs one rank, or two processes on that card.

mod failures;
mod processes;

use std::thread;
use std::time::Duration;

use ferrokern::{
    BiasActivation, Communicator, Device, Embedding, Float, Op, Rendezvous, Stream, Tensor, bf16, e4m3, f16,
};

use crate::streams::stall;
use crate::support::{Outcome, Place, Rig, Suite, assert_refused, bits, floats};

/// No test should wait this long, even on a busy machine.
const LONG: Duration = Duration::from_secs(60);

/// What every rank does, however many there are.
type Program = fn(&Rig, &Communicator) -> Outcome;

const PROGRAMS: [(&str, Program); 7] = [
    ("sums_f16", sums::<f16>),
    ("sums_bf16", sums::<bf16>),
    ("sums_f32", sums::<f32>),
    ("gathers_move_any_bits", gathers_move_any_bits),
    ("a_graph_replays_them_among_ops", a_graph_replays_them_among_ops),
    ("they_follow_other_streams_and_pass_on_bad_rows", they_follow_other_streams_and_pass_on_bad_rows),
    ("bad_arguments", bad_arguments),
];

pub fn register(suite: &mut Suite) {
    for (name, program) in PROGRAMS {
        suite.add_where(name, Place::simulator, move |rig| {
            [1, 2, 3].into_iter().try_for_each(|ranks| on_threads(rig, ranks, LONG, program))
        });
        let name = format!("nccl::one_rank::{name}");
        suite.add_ignored(&name, Place::gpu, move |rig| on_threads(rig, 1, LONG, program));
    }
    failures::register(suite);
    processes::register(suite);
}

/// Runs `program` on a thread and a device for each rank.
fn on_threads(
    rig: &Rig,
    ranks: usize,
    timeout: Duration,
    program: impl Fn(&Rig, &Communicator) -> Outcome + Sync,
) -> Outcome {
    let rigs = (0..ranks).map(|_| rig.on_another_device()).collect::<Outcome<Vec<_>>>()?;
    let devices: Vec<Device> = rigs.iter().map(|rig| rig.device.clone()).collect();
    let (communicators, program) = (Rendezvous::new().timeout(timeout).local(&devices)?, &program);
    thread::scope(|scope| {
        let ranks = rigs.into_iter().zip(communicators);
        let threads = Vec::from_iter(ranks.map(|(rig, it)| scope.spawn(move || program(&rig, &it))));
        threads.into_iter().try_for_each(|thread| thread.join().expect("a rank panicked"))
    })
}

/// Small whole numbers, whose sums are exact in every type and order.
fn value(rank: usize, index: usize) -> f32 {
    ((index * 7 + rank * 11) % 23) as f32 - 9.0
}

fn total(ranks: usize, index: usize) -> f32 {
    (0..ranks).map(|rank| value(rank, index)).sum()
}

fn values<T: Float>(stream: &Stream, rank: usize, shape: [usize; 2]) -> Outcome<Tensor<T, 2>> {
    let values = Vec::from_iter((0..shape[0] * shape[1]).map(|index| T::from_f32(value(rank, index))));
    Ok(stream.upload(&values, shape)?)
}

/// Each view has a row of other values before and after it, and so an odd address too.
fn sums<T: Float>(rig: &Rig, communicator: &Communicator) -> Outcome {
    let (stream, rank, ranks) = (&rig.stream, communicator.rank(), communicator.ranks());
    for [rows, columns] in rig.cases(&[[0, 3], [1, 1], [3, 37]], &[[513, 4099]]) {
        let mut x = values::<T>(stream, rank, [ranks * rows + 2, columns])?;
        let (mut share, inner) = (stream.zeros::<T, 2>([rows + 2, columns])?, 1..=ranks * rows);
        let output = share.view_mut().slice(0, 1..=rows)?;
        communicator.reduce_scatter(stream, x.view().slice(0, inner.clone())?, output)?;
        communicator.all_reduce(stream, x.view_mut().slice(0, inner.clone())?)?;

        let summed =
            |at: usize| if inner.contains(&(at / columns)) { total(ranks, at) } else { value(rank, at) };
        assert!(floats(&stream.download(&x)?).into_iter().eq((0..(ranks * rows + 2) * columns).map(summed)));
        let own = |at: usize| match (1..=rows).contains(&(at / columns)) {
            true => total(ranks, rank * rows * columns + at),
            false => 0.0,
        };
        assert!(floats(&stream.download(&share)?).into_iter().eq((0..(rows + 2) * columns).map(own)));
    }
    Ok(())
}

fn gathers_move_any_bits(rig: &Rig, communicator: &Communicator) -> Outcome {
    let (stream, rank, ranks) = (&rig.stream, communicator.rank(), communicator.ranks());
    let ids = |rank: usize| [i32::MIN, -1, rank as i32, 7, 8, i32::MAX];
    let mut all = stream.zeros([2 * ranks, 3])?;
    communicator.all_gather(stream, &stream.upload(&ids(rank), [2, 3])?, &mut all)?;
    assert_eq!(stream.download(&all)?, Vec::from_iter((0..ranks).flat_map(ids)));

    let bytes = |rank: usize| [0x7f, 0x80, rank as u8];
    let (own, mut all) = (stream.upload(&bytes(rank).map(e4m3::from_bits), [3])?, stream.zeros([3 * ranks])?);
    communicator.all_gather(stream, &own, &mut all)?;
    assert_eq!(bits(&stream.download(&all)?), Vec::from_iter((0..ranks).flat_map(bytes)));
    Ok(())
}

fn a_graph_replays_them_among_ops(rig: &Rig, communicator: &Communicator) -> Outcome {
    let (stream, rank, ranks) = (&rig.stream, communicator.rank(), communicator.ranks());
    let (mut x, mut y) = (stream.zeros::<f32, 2>([ranks, 4])?, stream.zeros::<f32, 2>([ranks, 4])?);
    let one = stream.upload(&[1.0f32; 4], [4])?;
    let mut layer = |stream: &Stream| {
        // Only the graph keeps this alive.
        let mut share = stream.zeros([1, 4])?;
        communicator.reduce_scatter(stream, &x, &mut share)?;
        BiasActivation::in_place().bias(&one).launch(stream, &mut share)?;
        communicator.all_gather(stream, &share, &mut y)?;
        communicator.all_reduce(stream, &mut y)
    };
    // A preload involves no other rank.
    if rank == 0 {
        stream.preload(&mut layer)?;
    }
    let graph = stream.capture(layer)?;
    assert_eq!(stream.download(&y)?, vec![0.0; 4 * ranks]);
    for round in 0..3 {
        stream.write(&mut x, &Vec::from_iter((0..4 * ranks).map(|at| value(rank, at + round))))?;
        graph.replay()?;
        communicator.all_reduce(stream, &mut y)?;
        let expected = (0..4 * ranks).map(|at| (total(ranks, at + round) + 1.0) * (ranks * ranks) as f32);
        assert_eq!(stream.download(&y)?, Vec::from_iter(expected));
    }
    Ok(())
}

fn they_follow_other_streams_and_pass_on_bad_rows(rig: &Rig, communicator: &Communicator) -> Outcome {
    let ([first, second, third], ranks) =
        ([&rig.stream, &rig.device.stream()?, &rig.device.stream()?], communicator.ranks());
    let (table, ids) = (first.upload(&[5.0f32, 6.0], [2, 1])?, first.upload(&[1, 9], [2])?);
    let (mut rows, mut all) = (first.zeros([2, 1])?, first.zeros([2 * ranks, 1])?);
    stall(rig, first)?;
    Embedding::new(&table, &ids).launch(first, &mut rows)?;
    communicator.all_gather(second, &rows, &mut all)?;
    drop(rows);
    communicator.all_reduce(third, &mut all)?;
    let (values, bad) = first.download_with_bad_rows(&all)?;
    assert_eq!(values, [6.0 * ranks as f32, 0.0].repeat(ranks));
    assert_eq!(Vec::from_iter(bad.iter().map(|bad| (bad.argument, bad.row))), [("ids", 1)]);
    Ok(())
}

fn bad_arguments(rig: &Rig, communicator: &Communicator) -> Outcome {
    let (stream, ranks, other) = (&rig.stream, communicator.ranks(), rig.second_device()?.stream()?);
    let (mut x, mut all) = (stream.upload(&[1.0f32; 6], [2, 3])?, stream.zeros::<f32, 2>([2 * ranks, 3])?);
    let mut odd = stream.zeros::<f32, 2>([2 * ranks + 1, 3])?;
    assert_refused(communicator.all_reduce(stream, x.view_mut().transpose()), "Layout", &["`values`"]);
    let repeated = x.view().slice(0, ..1)?.broadcast([2, 3])?;
    assert_refused(communicator.all_gather(stream, repeated, &mut all), "Layout", &["`input`", "contiguous"]);
    assert_refused(communicator.all_gather(stream, &x, &mut odd), "Shape", &["`output`", "[2, 3]"]);
    assert_refused(communicator.reduce_scatter(stream, &odd, &mut x), "Shape", &["`input`", "[2, 3]"]);
    assert_refused(communicator.all_reduce(&other, &mut x), "WrongDevice", &["`stream`"]);
    let mut foreign = other.zeros::<f32, 1>([2])?;
    assert_refused(communicator.all_reduce(stream, &mut foreign), "WrongDevice", &["`values`"]);

    rig.device.set_batch_invariant(true);
    communicator.all_gather(stream, &x, &mut all)?;
    let summed = communicator.all_reduce(stream, &mut x);
    rig.device.set_batch_invariant(false);
    match ranks {
        ..=2 => summed?,
        _ => assert_refused(summed, "Value", &["3 ranks", "batch invariance"]),
    }
    assert_eq!(stream.download(&x)?, [if ranks == 2 { 2.0 } else { 1.0 }; 6]);
    Ok(())
}
