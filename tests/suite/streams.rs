//! Streams, events and graphs.

use std::thread;
use std::time::Duration;

use ferrokern::{
    BiasActivation, Device, Error, Event, Graph, LayerNorm, Linear, Op, Stream, Tensor, Transpose, f16,
};

use crate::support::{Outcome, Place, Placement, Rig, Suite, assert_all, assert_refused, bits};

pub fn register(suite: &mut Suite) {
    suite.add("a_graph_gives_the_bits_of_plain_launches", a_graph_gives_the_bits_of_plain_launches);
    suite.add("a_graph_keeps_its_memory", a_graph_keeps_its_memory);
    suite.add("a_replay_clears_what_the_capture_zeroed", a_replay_clears_what_the_capture_zeroed);
    suite.add("a_capture_refuses_what_it_cannot_record", a_capture_refuses_what_it_cannot_record);
    suite.add("a_chain_of_launches_keeps_its_order", a_chain_of_launches_keeps_its_order);
    suite.add("memory_outlives_another_streams_work", memory_outlives_another_streams_work);
    suite.add_where("replays_onto_one_tensor_take_turns", Place::gpu, replays_onto_one_tensor_take_turns);
    suite.add("events_time_and_order_work", events_time_and_order_work);
    suite.add("handles_work_on_any_thread", handles_work_on_any_thread);
    suite.add("devices_do_not_mix", devices_do_not_mix);
    suite.add("every_kernel_loads", |rig| Ok(rig.device.preload()?));
}

/// Keeps a GPU's stream busy for milliseconds, so that a missing wait shows.
pub fn stall(rig: &Rig, stream: &Stream) -> Outcome {
    let side = if rig.on_gpu { 4096 } else { 8 };
    let (x, mut y) = (stream.zeros::<f32, 2>([side, side])?, stream.zeros([side, side])?);
    Ok(Linear::new(&x, &x).launch(stream, &mut y)?)
}

fn a_graph_gives_the_bits_of_plain_launches(rig: &Rig) -> Outcome {
    let (stream, mut x) = (&rig.stream, rig.random::<f16, 2>([40, 64], Placement::PACKED));
    let (weight, gain) = (rig.random([96, 64], Placement::PACKED), rig.random([96], Placement::PACKED));
    let layers = |stream: &Stream, x: ferrokern::View<f16, 2>, output: &mut Tensor<f16, 2>| {
        let (mut hidden, mut normed) = (stream.zeros([40, 96])?, stream.zeros([40, 96])?);
        Linear::new(x, &weight).launch(stream, &mut hidden)?;
        LayerNorm::new(&hidden, &gain).launch_naive(stream, &mut normed)?;
        Transpose::new(&normed).launch(stream, output)
    };
    let (mut replayed, mut plain) = (stream.zeros([96, 40])?, stream.zeros([96, 40])?);
    let graph = stream.capture(|stream| layers(stream, x.view(), &mut replayed))?;
    assert_all(&stream.download(&replayed)?, 0.0);
    for _ in 0..2 {
        stream.write(x.view_mut(), &rig.random([40, 64], Placement::PACKED).download(rig)?)?;
        graph.replay()?;
        layers(stream, x.view(), &mut plain)?;
        assert!(bits(&stream.download(&replayed)?) == bits(&stream.download(&plain)?));
    }
    Ok(())
}

fn a_graph_keeps_its_memory(rig: &Rig) -> Outcome {
    let (stream, mut output) = (&rig.stream, rig.stream.zeros([1, 16])?);
    let graph = {
        let (x, weight) = (rig.constant::<f16, 2>([1, 16384], 1.0), rig.constant([16, 16384], 0.0625));
        assert_eq!(Linear::new(&x, &weight).plan(&output)?.launches.len(), 2, "the product is not split");
        stream.capture(|stream| Linear::new(&x, &weight).launch(stream, &mut output))?
    };
    let (x, weight) = (rig.constant::<f16, 2>([2, 16384], 0.25), rig.constant([32, 16384], 2.0));
    let mut larger = stream.zeros([2, 32])?;
    Linear::new(&x, &weight).launch(stream, &mut larger)?;
    graph.replay()?;
    drop(graph);
    assert_all(&stream.download(&output)?, 1024.0);
    assert_all(&stream.download(&larger)?, 8192.0);
    assert_all(&weight.download(rig)?, 2.0);
    Ok(())
}

fn a_replay_clears_what_the_capture_zeroed(rig: &Rig) -> Outcome {
    let (ones, mut output) = (rig.constant::<f32, 1>([8], 1.0), rig.stream.zeros([8])?);
    let graph = rig.stream.capture(|stream| {
        let mut sum = stream.zeros([8])?;
        BiasActivation::in_place().bias(&ones).launch(stream, &mut sum)?;
        BiasActivation::new(&sum).launch(stream, &mut output)
    })?;
    (0..3).try_for_each(|_| graph.replay())?;
    assert_all(&rig.stream.download(&output)?, 1.0);
    Ok(())
}

fn a_capture_refuses_what_it_cannot_record(rig: &Rig) -> Outcome {
    let (stream, mut x) = (&rig.stream, rig.stream.upload(&[1.0f32], [1])?);
    let empty = stream.capture(|stream| {
        assert_refused(stream.download(&x), "Capturing", &["Stream::download"]);
        assert_refused(stream.upload(&[1.0f32], [1]), "Capturing", &["Stream::upload"]);
        assert_refused(stream.synchronize(), "Capturing", &["Stream::synchronize"]);
        assert_refused(stream.record(), "Capturing", &["Stream::record"]);
        assert_refused(stream.capture(|_| Ok(())), "Capturing", &["Stream::capture"]);
        let foreign =
            thread::scope(|scope| scope.spawn(|| BiasActivation::in_place().launch(stream, &mut x)).join());
        assert_refused(foreign.unwrap(), "Capturing", &["another thread"]);
        Ok::<(), Error>(())
    })?;
    empty.replay()?;
    assert_refused(stream.capture(|stream| stream.synchronize()), "Capturing", &[]);
    assert_eq!(stream.download(&x)?, [1.0]);
    Ok(())
}

/// On Hopper each kernel starts before the previous one ends.
fn a_chain_of_launches_keeps_its_order(rig: &Rig) -> Outcome {
    let (rounds, side) = if rig.on_gpu { (500, 512) } else { (2, 16) };
    let (stream, ones) = (&rig.stream, rig.constant::<f16, 1>([side], 1.0));
    let identity = rig.tensor([side, side], Placement::PACKED, |index| f32::from(index % (side + 1) == 0));
    let (mut a, mut b) = (stream.zeros([side, side])?, stream.zeros([side, side])?);
    let mut chain = |stream: &Stream| {
        (0..rounds).try_for_each(|_| {
            Linear::new(&identity, &a).bias(&ones).launch(stream, &mut b)?;
            Transpose::new(&b).launch(stream, &mut a)?;
            BiasActivation::in_place().bias(&ones).launch(stream, &mut a)
        })
    };
    chain(stream)?;
    stream.capture(chain)?.replay()?;
    assert_all(&stream.download(&a)?, 4.0 * rounds as f32);
    Ok(())
}

fn memory_outlives_another_streams_work(rig: &Rig) -> Outcome {
    let (home, other) = (&rig.stream, rig.device.stream()?);
    let (x, mut y) = (home.upload(&[7.0f32; 4096], [4096])?, other.zeros([4096])?);
    stall(rig, &other)?;
    BiasActivation::new(&x).launch(&other, &mut y)?;
    drop(x);
    let reused = home.zeros::<f32, 1>([4096])?;
    assert_all(&home.download(&y)?, 7.0);
    assert_all(&home.download(&reused)?, 0.0);
    Ok(())
}

/// The simulator runs one launch at a time anyway.
fn replays_onto_one_tensor_take_turns(rig: &Rig) -> Outcome {
    let (len, replays) = (1 << 22, rig.runs(20, 500));
    let (ones, mut total) = (rig.constant::<f32, 1>([len], 1.0), rig.stream.zeros([len])?);
    let mut count_up = || {
        let add = BiasActivation::in_place().residual(&ones);
        rig.device.stream()?.capture(|stream| add.launch(stream, &mut total))
    };
    let graphs = [count_up()?, count_up()?];
    thread::scope(|scope| {
        for graph in &graphs {
            scope.spawn(move || (0..replays).for_each(|_| graph.replay().unwrap()));
        }
    });
    assert_all(&rig.stream.download(&total)?, 2.0 * replays as f32);
    Ok(())
}

fn events_time_and_order_work(rig: &Rig) -> Outcome {
    let (first, second) = (&rig.stream, rig.device.stream()?);
    let start = first.record()?;
    stall(rig, first)?;
    let stalled = first.record()?;
    second.wait(&stalled)?;
    let after = second.record()?;
    assert!(stalled.elapsed_since(&start)? > Duration::from_micros(10));
    assert!(after.elapsed_since(&start)? >= stalled.elapsed_since(&start)?);
    assert_eq!(start.elapsed_since(&stalled)?, Duration::ZERO);
    Ok(())
}

fn handles_work_on_any_thread(rig: &Rig) -> Outcome {
    fn is_shareable<T: Send + Sync>() {}
    is_shareable::<(Device, Stream, Event, Graph, Tensor<f16, 2>, Error)>();

    let device = rig.second_device()?;
    let stream = device.stream()?;
    let x = stream.upload(&[1.0f32, 2.0], [2])?;
    let worker = thread::spawn(move || {
        let mut y = stream.zeros([2])?;
        BiasActivation::new(&x).bias(&x).launch(&stream, &mut y)?;
        drop((device, x));
        stream.download(&y)
    });
    assert_eq!(worker.join().unwrap()?, [2.0, 4.0]);
    Ok(())
}

fn devices_do_not_mix(rig: &Rig) -> Outcome {
    let other = rig.second_device()?.stream()?;
    let foreign = other.upload(&[1.0f32], [1])?;
    rig.refuses(&BiasActivation::new(&foreign), [1], "WrongDevice", &["BiasActivation", "`input`"])?;
    assert_refused(rig.stream.download(&foreign), "WrongDevice", &["`source`"]);
    assert_refused(rig.stream.wait(&other.record()?), "WrongDevice", &["`event`"]);
    assert_refused(rig.stream.record()?.elapsed_since(&other.record()?), "WrongDevice", &["`start`"]);
    Ok(())
}
