//! Ranks that meet over sockets. In a test of two processes, rank 1 is this program, running the same test.

use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use ferrokern::{Communicator, Device, Rendezvous};

use super::failures::disagree;
use super::{LONG, PROGRAMS, Program};
use crate::streams::stall;
use crate::support::{Outcome, Place, Rig, Suite, assert_refused};

/// Gives rank 1 the address of rank 0.
const ADDRESS: &str = "FERROKERN_TEST_RANK_0";

unsafe extern "C" {
    /// Unlike `process::exit`, it gives the driver no chance to finish its work.
    safe fn _exit(status: i32) -> !;
}

pub fn register(suite: &mut Suite) {
    let once = |place: Place| place.simulator() && place.hopper();
    let programs: [(&str, Program); 2] = [("every_program", every_program), ("one_dies", one_dies)];
    for (name, program) in programs {
        let [simulated, real] = ["", "nccl::"].map(|prefix| format!("{prefix}two_processes::{name}"));
        let test = |name: String| move |rig: &Rig| in_two_processes(rig, &name, program);
        suite.add_where(&simulated, once, test(simulated.clone()));
        suite.add_ignored(&real, Place::gpu, test(real.clone()));
    }
    suite.add_where("rank_0_relays_and_passes_over_strangers", once, rank_0_relays_and_passes_over_strangers);
    suite.add_where("bad_meetings", once, bad_meetings);
}

fn listen() -> Outcome<(TcpListener, SocketAddr)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    Ok((listener, address))
}

fn in_two_processes(rig: &Rig, name: &str, program: Program) -> Outcome {
    let (rig, rendezvous) = (&rig.on_another_device()?, Rendezvous::new().timeout(LONG));
    if let Ok(address) = env::var(ADDRESS) {
        return program(rig, &rendezvous.join(&rig.device, 1, 2, address.parse()?)?);
    }
    let (listener, address) = listen()?;
    let place = Place { arch: rig.arch, on_gpu: rig.on_gpu };
    let child = Command::new(env::current_exe()?)
        .args(["--include-ignored", "--exact", &format!("{place}::collectives::{name}")])
        .env(ADDRESS, address.to_string())
        // NCCL refuses two ranks on one GPU of one host, so this rank claims another host.
        .env("NCCL_HOSTID", "ferrokern-rank-1")
        .env_remove("FERROKERN_SHARD")
        .stdout(Stdio::piped())
        .spawn()?;
    let outcome = rendezvous.host(&rig.device, 2, listener).map(|communicator| program(rig, &communicator));
    let output = child.wait_with_output()?;
    assert!(
        output.status.success(),
        "{outcome:?}, and on rank 1: {}",
        String::from_utf8_lossy(&output.stdout)
    );
    outcome?
}

fn every_program(rig: &Rig, communicator: &Communicator) -> Outcome {
    PROGRAMS.iter().try_for_each(|(_, program)| program(rig, communicator))?;
    disagree(rig, communicator)
}

/// On a GPU rank 1 dies with a replay in its queue, so that rank 0 is left waiting on the device.
fn one_dies(rig: &Rig, communicator: &Communicator) -> Outcome {
    let (stream, mut x) = (&rig.stream, rig.stream.zeros::<f32, 1>([1 << 16])?);
    let graph = stream.capture(|stream| communicator.all_reduce(stream, &mut x))?;
    graph.replay().and_then(|()| stream.synchronize())?;
    if communicator.rank() == 1 {
        if rig.on_gpu {
            // This is far more work than the GPU does while a process ends.
            (0..200).try_for_each(|_| stall(rig, stream))?;
            graph.replay()?;
        }
        _exit(0);
    }
    assert_refused(graph.replay().and_then(|()| stream.download(&x)), "Aborted", &[]);
    assert_refused(graph.replay(), "Aborted", &[]);
    assert_eq!(stream.download(&stream.upload(&[2.0f32], [1])?)?, [2.0]);
    Ok(())
}

fn rank_0_relays_and_passes_over_strangers(rig: &Rig) -> Outcome {
    let ((listener, address), rendezvous) = (listen()?, Rendezvous::new().timeout(LONG));
    TcpStream::connect(address)?.write_all(b"this is no rank, but it is long enough")?;
    thread::scope(|scope| {
        let join = |rank| {
            let rig = rig.on_another_device()?;
            Outcome::Ok(
                scope.spawn(move || every_program(&rig, &rendezvous.join(&rig.device, rank, 3, address)?)),
            )
        };
        let others = [join(2)?, join(1)?];
        every_program(rig, &rendezvous.host(&rig.device, 3, listener)?)?;
        others.into_iter().try_for_each(|thread| thread.join().expect("a rank panicked"))
    })
}

/// Rank 0 of three meets those that claim these ranks and numbers of ranks, and all must fail.
fn assert_no_meeting(
    device: &Device,
    claims: &[[usize; 2]],
    timeout: Duration,
    kind: &str,
    words: &[&str],
) -> Outcome {
    let ((listener, address), patient) = (listen()?, Rendezvous::new().timeout(LONG));
    thread::scope(|scope| {
        let join =
            |&[rank, ranks]: &[usize; 2]| scope.spawn(move || patient.join(device, rank, ranks, address));
        let others = Vec::from_iter(claims.iter().map(join));
        assert_refused(patient.timeout(timeout).host(device, 3, listener), kind, words);
        others.into_iter().for_each(|thread| assert_refused(thread.join().unwrap(), "Aborted", words));
    });
    Ok(())
}

fn bad_meetings(rig: &Rig) -> Outcome {
    let device = &rig.device;
    assert_no_meeting(device, &[[1, 4]], LONG, "Disagreement", &["`ranks`", "4 on rank 1"])?;
    assert_no_meeting(device, &[[1, 3], [1, 3]], LONG, "Disagreement", &["`rank`", "two processes"])?;
    assert_no_meeting(device, &[[1, 3]], Duration::from_secs(2), "Aborted", &["timed out", "rank 2"])?;

    let ((_silent, address), hasty) = (listen()?, Rendezvous::new().timeout(Duration::from_millis(100)));
    assert_refused(hasty.join(device, 1, 2, address), "Aborted", &["timed out"]);
    for rank in [0, 2] {
        assert_refused(hasty.join(device, rank, 2, address), "Value", &["`rank`"]);
    }
    Ok(())
}
