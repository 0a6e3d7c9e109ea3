//! Launches that a GPU would refuse. The kernel is correct; the mistake is the host's.

use ferrokern_simt::sim::{Cause, Launch};
use ferrokern_simt::{Variant, kernels, thread};

use crate::{BLOCKS, Params, THREADS, TestCase, input};

kernels! {
    pub static LARGEST: Params = largest<T in [u32]> {
        body: copy, targets: Hopper, threads: THREADS, blocks_per_sm: 1, cluster: BLOCKS,
        shared_bytes: Variant::HOPPER_SHARED_BYTES,
    }
}

fn copy(params: &Params) {
    thread::await_inputs();
    params.own_output().store(params.own_input().load());
}

#[track_caller]
fn refusal(change: fn(&mut Launch)) -> Cause {
    TestCase { change, ..TestCase::correct(&LARGEST) }.cause_at((0, 0))
}

#[test]
fn a_launch_at_the_limits_runs() {
    TestCase { change: |launch| launch.cluster = BLOCKS, ..TestCase::correct(&LARGEST) }.assert_gives(input);
}

#[test]
fn too_much_shared_memory() {
    let past = |asked, allowed| Cause::PastLimit { what: "bytes of shared memory", asked, allowed };
    assert_eq!(refusal(|launch| launch.shared_bytes += 1), past(227 * 1024 + 1, 227 * 1024));
    let on_a_smaller_device = refusal(|launch| launch.shared_limit = Variant::PORTABLE_SHARED_BYTES);
    assert_eq!(on_a_smaller_device, past(227 * 1024, 99 * 1024));
}

#[test]
fn too_many_threads() {
    let expected = Cause::PastLimit { what: "threads in a block", asked: THREADS + 32, allowed: THREADS };
    assert_eq!(refusal(|launch| launch.threads += 32), expected);
}

#[test]
fn too_many_blocks() {
    let expected = Cause::PastLimit { what: "blocks", asked: 1 << 31, allowed: (1 << 31) - 1 };
    assert_eq!(refusal(|launch| launch.blocks = 1 << 31), expected);
}

#[test]
fn too_large_a_cluster() {
    let expected = Cause::PastLimit { what: "blocks in a cluster", asked: BLOCKS + 1, allowed: BLOCKS };
    assert_eq!(refusal(|launch| launch.cluster = BLOCKS + 1), expected);
}

#[test]
fn a_grid_that_is_not_whole_clusters() {
    let expected = Cause::Misuse("the grid is not whole clusters");
    assert_eq!(refusal(|launch| launch.cluster = 2), expected);
    assert_eq!(refusal(|launch| launch.blocks = 0), expected);
}
