//! Mistakes between the two blocks of a cluster.

use ferrokern_simt::sim::Cause;
use ferrokern_simt::{Kernel, Mbarrier, Shared, Vector, cluster, kernels, thread};

use crate::{Params, THREADS, TestCase};

kernels! {
    pub static EXIT_BEFORE_AN_ARRIVAL: Params = exit_before_an_arrival<T in [u32]> {
        body: exit_before_an_arrival, targets: Hopper, threads: THREADS, blocks_per_sm: 1, cluster: 2, shared_bytes: 32,
    }
    pub static RECEIVE_AT_BLOCK_SCOPE: Params = receive_at_block_scope<T in [u32]> {
        body: receive_at_block_scope, targets: Hopper, threads: THREADS, blocks_per_sm: 1, cluster: 2, shared_bytes: 32,
    }
}

/// A barrier for one arrival, which the partner can reach.
fn set_up() -> Shared<Mbarrier> {
    let barrier = Shared::<Mbarrier>::base();
    if thread::index() == 0 {
        barrier.init(1);
        Mbarrier::fence_init();
    }
    cluster::sync_relaxed();
    thread::await_inputs();
    barrier
}

/// Requires that the correct kernel has each of two blocks write its partner's rank plus one, and returns the
/// faulty one's cause.
fn cause(kernel: &Kernel<Params>) -> Cause {
    let paired =
        |case: TestCase| TestCase { change: |launch| (launch.blocks, launch.cluster) = (2, 2), ..case };
    paired(TestCase::correct(kernel)).assert_gives(|index| [2, 1, 0][index / THREADS as usize]);
    paired(TestCase::faulty(kernel)).run().expect_err("the mistake went unnoticed").cause
}

fn exit_before_an_arrival(params: &Params) {
    let barrier = set_up();
    barrier.arrive_at_if(cluster::rank() ^ 1, thread::index() == 0);
    if params.faulty {
        cluster::sync_relaxed()
    } else {
        barrier.wait(0)
    }
    params.own_output().store(2 - cluster::rank());
}

#[test]
fn an_exit_that_only_a_relaxed_barrier_guards() {
    let expected = Cause::Misuse("is the last to exit while an arrival may be on its way to its block");
    assert_eq!(cause(&EXIT_BEFORE_AN_ARRIVAL), expected);
}

fn receive_at_block_scope(params: &Params) {
    let (barrier, message) = (set_up(), Shared::<Vector<u32>>::base().at(1));
    if thread::index() == 0 {
        barrier.arrive_expecting(16);
        cluster::send(cluster::rank() ^ 1, message, Vector::from_words([1 + cluster::rank(); 4]), barrier);
    }
    if params.faulty {
        barrier.wait(0)
    } else {
        barrier.wait_for_cluster(0)
    }
    params.own_output().store(message.load().words[0]);
}

#[test]
fn a_wait_of_too_narrow_a_scope() {
    let expected = Cause::Misuse("waits at the block's scope for what the cluster sent");
    assert_eq!(cause(&RECEIVE_AT_BLOCK_SCOPE), expected);
}
