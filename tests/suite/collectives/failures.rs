//! Simulated ranks that disagree, stall or die.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use ferrokern::{Communicator, Device, Rendezvous, f16};

use super::{LONG, on_threads};
use crate::support::{Outcome, Place, Rig, Suite, assert_refused};

/// Set-up has the same timeout, so it leaves a busy machine time to start the threads.
const SHORT: Duration = Duration::from_secs(2);

pub fn register(suite: &mut Suite) {
    let once = |place: Place| place.simulator() && place.hopper();
    suite.add_where("ranks_that_disagree_can_go_on", once, |rig| on_threads(rig, 3, LONG, disagree));
    suite.add_where("a_stalled_rank_times_out", once, a_stalled_rank_times_out);
    suite.add_where("a_dead_rank_ends_the_waits_at_once", once, a_dead_rank_ends_the_waits_at_once);
    suite.add_where("any_thread_can_abort", once, any_thread_can_abort);
    suite.add_where(
        "a_graph_has_one_communicator_and_keeps_it",
        once,
        a_graph_has_one_communicator_and_keeps_it,
    );
    suite.add_where("bad_set_ups", once, bad_set_ups);
}

/// The last rank differs from the others, of which there is at least one.
pub fn disagree(rig: &Rig, communicator: &Communicator) -> Outcome {
    let (stream, ranks) = (&rig.stream, communicator.ranks());
    let (is_odd, odd) = (communicator.rank() == ranks - 1, format!("on rank {}", ranks - 1));
    let refused =
        |outcome, words: &[&str]| assert_refused(outcome, "Disagreement", &[words, &[&odd]].concat());
    let mut x = stream.upload(&[1.0f32; 6], [6])?;
    let shape = if is_odd { [3, 2] } else { [2, 3] };
    refused(communicator.all_reduce(stream, x.view_mut().reshape(shape)?), &["`values`", "[3, 2]", "[2, 3]"]);
    refused(communicator.require_same("layers", if is_odd { 7 } else { 8 }), &["`layers`", "7", "8"]);

    let (mut halves, mut all) = (stream.zeros::<f16, 1>([6])?, stream.zeros([6 * ranks])?);
    if is_odd {
        refused(communicator.all_reduce(stream, &mut halves), &["f16", "f32"]);
        refused(communicator.all_gather(stream, &x, &mut all), &["in all_gather", "in all_reduce"]);
        refused(stream.capture(|stream| communicator.all_reduce(stream, &mut x)).map(drop), &["capture"]);
    } else {
        (0..3).for_each(|_| refused(communicator.all_reduce(stream, &mut x), &[]));
    }

    let mut capture = || stream.capture(|stream| communicator.all_reduce(stream, &mut x));
    let graphs = [capture()?, capture()?];
    refused(graphs[usize::from(is_odd)].replay(), &["Graph::replay"]);
    graphs[1].replay()?;
    assert_eq!(stream.download(&x)?, [ranks as f32; 6]);
    Ok(())
}

fn a_stalled_rank_times_out(rig: &Rig) -> Outcome {
    let gave_up = Barrier::new(3);
    on_threads(rig, 3, SHORT, |rig, communicator| {
        let (stream, begun) = (&rig.stream, Instant::now());
        let mut x = stream.upload(&[1.0f32], [1])?;
        let graph = stream.capture(|stream| communicator.all_reduce(stream, &mut x))?;
        let waited = (communicator.rank() != 1).then(|| graph.replay());
        gave_up.wait();
        assert!((SHORT..LONG).contains(&begun.elapsed()));
        for outcome in waited.into_iter().chain([graph.replay(), communicator.all_reduce(stream, &mut x)]) {
            assert_refused(outcome, "Aborted", &["timed out", "for rank 1"]);
        }
        assert_eq!(stream.download(&x)?, [1.0]);
        Ok(())
    })
}

fn a_dead_rank_ends_the_waits_at_once(rig: &Rig) -> Outcome {
    on_threads(rig, 3, LONG, |rig, communicator| {
        let mut x = rig.stream.upload(&[1.0f32], [1])?;
        communicator.all_reduce(&rig.stream, &mut x)?;
        if communicator.rank() != 2 {
            assert_refused(communicator.all_reduce(&rig.stream, &mut x), "Aborted", &["rank 2 has left"]);
        }
        assert_eq!(rig.stream.download(&x)?, [3.0]);
        Ok(())
    })
}

fn any_thread_can_abort(rig: &Rig) -> Outcome {
    let ranks =
        Rendezvous::new().timeout(Duration::MAX).local(&[rig.device.clone(), rig.second_device()?])?;
    let (stream, mut x) = (&rig.stream, rig.stream.zeros::<f32, 1>([1])?);
    thread::scope(|scope| {
        let waiting = scope.spawn(|| ranks[0].all_reduce(stream, &mut x));
        thread::sleep(Duration::from_millis(50));
        ranks[0].abort();
        assert_refused(waiting.join().unwrap(), "Aborted", &["rank 0 asked"]);
    });
    assert_refused(ranks[1].require_same("anything", 0), "Aborted", &["rank 0 asked"]);
    Ok(())
}

fn a_graph_has_one_communicator_and_keeps_it(rig: &Rig) -> Outcome {
    let alone = || Rendezvous::new().local(std::slice::from_ref(&rig.device)).map(|mut all| all.remove(0));
    let (stream, first, second) = (&rig.stream, alone()?, alone()?);
    let (x, mut y) = (stream.upload(&[4.0f32], [1])?, stream.zeros([1])?);
    let both =
        stream.capture(|it| first.all_gather(it, &x, &mut y).and_then(|()| second.all_reduce(it, &mut y)));
    assert_refused(both, "Value", &["another communicator"]);
    let graph = stream.capture(|stream| first.all_gather(stream, &x, &mut y))?;
    drop((first, x));
    graph.replay()?;
    assert_eq!(stream.download(&y)?, [4.0]);
    Ok(())
}

fn bad_set_ups(rig: &Rig) -> Outcome {
    let devices: &[Device] = &vec![rig.device.clone(); 513];
    assert_refused(Rendezvous::new().local(&[]), "Value", &["`devices`", "0 ranks"]);
    assert_refused(Rendezvous::new().local(devices), "Value", &["`devices`", "513 ranks"]);
    assert_refused(Rendezvous::new().timeout(Duration::ZERO).local(&devices[..1]), "Value", &["`timeout`"]);
    Ok(())
}
