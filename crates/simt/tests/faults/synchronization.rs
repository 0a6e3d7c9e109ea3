//! Barriers and waits that are missing, or that not everyone reaches.

use ferrokern_simt::sim::Cause;
use ferrokern_simt::{Shared, Vector, copy, thread, warp};

use crate::{CULPRIT, POISON, Params, SEEDS, THREADS, TestCase, faulty_kernels, input};

faulty_kernels! {
    SKIP_BLOCK_BARRIER = skip_block_barrier, Portable, 4 * THREADS;
    COUNT_ON_A_HEAD_START = count_on_a_head_start, Portable, 4;
    SKIP_WARP_BARRIER = skip_warp_barrier, Portable, 4 * THREADS;
    SKIP_COPY_WAIT = skip_copy_wait, Portable, 4 * THREADS;
    WAIT_FOR_TOO_FEW_COPIES = wait_for_too_few_copies, Portable, 4 * THREADS;
    MISCOUNT_BARRIER = miscount_barrier, Portable, 4 * THREADS;
    LEAVE_THE_WARP = leave_the_warp, Portable, 0;
    ASK_FOR_THE_WARP_ALONE = ask_for_the_warp_alone, Portable, 0;
}

/// Swaps words with the thread whose index differs in the bits of `mask`.
fn swap(params: &Params, mask: u32, barrier: impl FnOnce()) {
    let words = Shared::<u32>::base();
    words.at(thread::index()).store(params.own_input().load());
    barrier();
    params.own_output().store(words.at(thread::index() ^ mask).load());
}

fn skip_block_barrier(params: &Params) {
    swap(params, 32, if params.faulty { warp::sync } else { thread::sync_block });
}

#[test]
fn a_missing_block_barrier() {
    TestCase::correct(&SKIP_BLOCK_BARRIER).assert_gives(|index| input(index ^ 32));
    TestCase::faulty(&SKIP_BLOCK_BARRIER).assert_reads_poison();
}

/// The last warp writes a word at once, and the others read it after many barriers of their own.
fn count_on_a_head_start(params: &Params) {
    let (word, readers) = (Shared::<u32>::base(), thread::NamedBarrier { id: 1, threads: THREADS - 32 });
    if thread::index() >= readers.threads {
        word.store(7);
    } else {
        (0..100).for_each(|_| readers.sync());
    }
    if !params.faulty {
        thread::sync_block();
    }
    params.own_output().store(word.load());
}

#[test]
fn a_warp_that_falls_far_behind() {
    TestCase::correct(&COUNT_ON_A_HEAD_START).assert_gives(|_| 7);
    let mut outputs =
        SEEDS.map(|seed| TestCase { seed, ..TestCase::faulty(&COUNT_ON_A_HEAD_START) }.run().unwrap());
    assert!(outputs.any(|output| output.contains(&POISON)));
}

fn skip_warp_barrier(params: &Params) {
    swap(params, 1, if params.faulty { || () } else { warp::sync });
}

#[test]
fn a_missing_warp_barrier() {
    TestCase::correct(&SKIP_WARP_BARRIER).assert_gives(|index| input(index ^ 1));
    TestCase::faulty(&SKIP_WARP_BARRIER).assert_reads_poison();
}

/// Copies the block's words asynchronously, in one group.
fn copy_through_shared(params: &Params, wait: fn()) {
    let word = Shared::<u32>::base().at(thread::index());
    if thread::index().is_multiple_of(4) {
        copy::start(word.cast::<Vector<u32>>(), params.own_input().cast(), 16);
    }
    copy::commit();
    wait();
    thread::sync_block();
    params.own_output().store(word.load());
}

fn skip_copy_wait(params: &Params) {
    copy_through_shared(params, if params.faulty { || () } else { copy::wait::<0> });
}

fn wait_for_too_few_copies(params: &Params) {
    copy_through_shared(params, if params.faulty { copy::wait::<1> } else { copy::wait::<0> });
}

#[test]
fn a_missing_cp_async_wait() {
    for kernel in [&SKIP_COPY_WAIT, &WAIT_FOR_TOO_FEW_COPIES] {
        TestCase::correct(kernel).assert_gives(input);
        TestCase::faulty(kernel).assert_reads_poison();
    }
}

/// Each pair of warps has a barrier. One pair counts a third warp.
fn miscount_barrier(params: &Params) {
    let pair = warp::index() / 2;
    let errs = params.faulty && (thread::block(), pair) == (1, 1);
    let barrier = thread::NamedBarrier { id: 1 + pair, threads: if errs { 96 } else { 64 } };
    swap(params, 32, || barrier.sync());
}

#[test]
fn a_deadlock_at_a_barrier() {
    TestCase::correct(&MISCOUNT_BARRIER).assert_gives(|index| input(index ^ 32));
    assert_eq!(TestCase::faulty(&MISCOUNT_BARRIER).cause_at((1, 64)), Cause::Deadlock("a block barrier"));
}

fn leave_the_warp(params: &Params) {
    if params.is_culprit() {
        warp::sync();
    }
    params.own_output().store(warp::broadcast(params.own_input().load(), warp::lane() ^ 1));
}

#[test]
fn lanes_at_different_instructions() {
    TestCase::correct(&LEAVE_THE_WARP).assert_gives(|index| input(index ^ 1));
    let cause = TestCase::faulty(&LEAVE_THE_WARP).cause_at(CULPRIT);
    assert_eq!(cause, Cause::Diverged { reached: "a warp barrier", expected: "a shuffle" });
}

/// [`warp::index`] is a shuffle, so on a GPU a lane that calls it alone waits for ever.
fn ask_for_the_warp_alone(params: &Params) {
    if params.is_culprit() {
        params.own_output().store(warp::index());
    }
    warp::sync();
    params.own_output().store(warp::index());
}

#[test]
fn the_index_of_a_warp_in_one_lane() {
    TestCase::correct(&ASK_FOR_THE_WARP_ALONE).assert_gives(|index| index as u32 % THREADS / warp::LANES);
    let cause = TestCase::faulty(&ASK_FOR_THE_WARP_ALONE).cause_at(CULPRIT);
    assert_eq!(cause, Cause::Diverged { reached: "a shuffle", expected: "a warp barrier" });
}
