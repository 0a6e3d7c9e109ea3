//! Mistakes with mbarriers, TMA and `wgmma`.

use ferrokern_simt::sim::Cause;
use ferrokern_simt::wgmma::{self, Accumulator, Descriptor};
use ferrokern_simt::{Half, Mbarrier, Shared, Vector, f16, thread, tma, warp};

use crate::{BOX_ROWS, CULPRIT, Params, THREADS, TestCase, faulty_kernels, input};

const BOX_BYTES: u32 = 4 * THREADS;
/// 64 rows, which serve as both operands.
const OPERAND_BYTES: u32 = 64 * tma::ROW_BYTES;

faulty_kernels! {
    SKIP_LOAD_WAIT = skip_load_wait, Hopper, BOX_BYTES + 8;
    EXIT_DURING_A_LOAD = exit_during_a_load, Hopper, BOX_BYTES + 8;
    WAIT_ON_THE_WRONG_PARITY = wait_on_the_wrong_parity, Hopper, BOX_BYTES + 8;
    EXPECT_TOO_MANY_BYTES = expect_too_many_bytes, Hopper, BOX_BYTES + 8;
    EXPECT_TOO_MANY_ARRIVALS = expect_too_many_arrivals, Hopper, BOX_BYTES + 8;
    RELOAD_WITHOUT_A_FENCE = reload_without_a_fence, Hopper, BOX_BYTES + 8;
    SKIP_STORE_WAIT = skip_store_wait, Hopper, BOX_BYTES;
    SKIP_PROXY_FENCE = skip_proxy_fence, Hopper, BOX_BYTES;
    OVERWRITE_AN_OPERAND = overwrite_an_operand, Hopper, OPERAND_BYTES;
    READ_ACCUMULATOR_EARLY = read_accumulator_early, Hopper, OPERAND_BYTES;
    FENCE_ALONE = fence_alone, Hopper, 0;
    COMMIT_ALONE = commit_alone, Hopper, 0;
    WAIT_ALONE = wait_alone, Hopper, 0;
    RELEASE_REGISTERS_ALONE = release_registers_alone, Hopper, 0;
}

/// Where the thread's word lies in its block's box.
fn own_word() -> Shared<u32> {
    Shared::base().at(thread::index() ^ (thread::index() / 32 * 4))
}

fn own_origin() -> [u32; 4] {
    [0, thread::block() * BOX_ROWS, 0, 0]
}

/// Copies the block's words by way of a TMA load.
fn load(
    params: &Params,
    arrivals: u32,
    announced_bytes: u32,
    wait: impl FnOnce(Shared<Mbarrier>),
) -> Shared<Mbarrier> {
    let (target, full) = (Shared::<u32>::base(), Shared::<u32>::base().bytes_on::<Mbarrier>(BOX_BYTES));
    thread::await_inputs();
    if thread::index() == 0 {
        full.init(arrivals);
        Mbarrier::fence_init();
        full.arrive_expecting(announced_bytes);
        params.input_boxes.within(params).load(target, own_origin(), full, tma::CachePolicy::Normal);
    }
    thread::sync_block();
    wait(full);
    params.own_output().store(own_word().load());
    full
}

fn wait_unless_faulty(params: &Params, full: Shared<Mbarrier>) {
    if !params.faulty {
        full.wait(0);
    }
}

fn exit_during_a_load(params: &Params) {
    load(params, 1, BOX_BYTES, |full| wait_unless_faulty(params, full));
}

#[test]
fn an_exit_during_a_tma_load() {
    TestCase::correct(&EXIT_DURING_A_LOAD).assert_gives(input);
    let cause = TestCase::faulty(&EXIT_DURING_A_LOAD).run().unwrap_err().cause;
    assert_eq!(cause, Cause::Misuse("is the last to exit while a copy is on its way to its block"));
}

/// Reads the words after `wait`, and only then waits properly.
fn load_and_wait_late(params: &Params, wait: impl FnOnce(Shared<Mbarrier>)) {
    let full = load(params, 1, BOX_BYTES, wait);
    thread::sync_block();
    full.wait(0);
}

fn skip_load_wait(params: &Params) {
    load_and_wait_late(params, |full| wait_unless_faulty(params, full));
}

fn wait_on_the_wrong_parity(params: &Params) {
    load_and_wait_late(params, |full| full.wait(params.faulty.into()));
}

#[test]
fn a_missing_wait_for_a_tma_load() {
    for kernel in [&SKIP_LOAD_WAIT, &WAIT_ON_THE_WRONG_PARITY] {
        TestCase::correct(kernel).assert_gives(input);
        TestCase::faulty(kernel).assert_reads_poison();
    }
}

/// One in the culprit's block, if it is to err.
fn excess(params: &Params) -> u32 {
    (params.faulty && thread::block() == CULPRIT.0).into()
}

fn expect_too_many_bytes(params: &Params) {
    load(params, 1, BOX_BYTES + 16 * excess(params), |full| full.wait(0));
}

fn expect_too_many_arrivals(params: &Params) {
    load(params, 1 + excess(params), BOX_BYTES, |full| full.wait(0));
}

#[test]
fn a_deadlock_at_an_mbarrier() {
    for kernel in [&EXPECT_TOO_MANY_BYTES, &EXPECT_TOO_MANY_ARRIVALS] {
        TestCase::correct(kernel).assert_gives(input);
        assert_eq!(TestCase::faulty(kernel).cause_at((CULPRIT.0, 0)), Cause::Deadlock("an mbarrier"));
    }
}

/// Loads the box again, over the words that every thread has just read.
fn reload_without_a_fence(params: &Params) {
    let full = load(params, 1, BOX_BYTES, |full| full.wait(0));
    thread::sync_block();
    if thread::index() == CULPRIT.1 {
        if !params.is_culprit() {
            tma::order_after_reads();
        }
        full.arrive_expecting(BOX_BYTES);
        let (boxes, target) = (params.input_boxes.within(params), Shared::<u32>::base());
        boxes.load(target, own_origin(), full, tma::CachePolicy::Normal);
        full.wait(1);
    }
}

#[test]
fn a_tma_load_over_unfenced_reads() {
    TestCase::correct(&RELOAD_WITHOUT_A_FENCE).assert_gives(input);
    let cause = TestCase::faulty(&RELOAD_WITHOUT_A_FENCE).cause_at(CULPRIT);
    assert_eq!(
        cause,
        Cause::Misuse("a bulk load overwrites an ordinary read with no proxy fence between them")
    );
}

/// Copies the block's words by way of a TMA store, which the culprit's namesake in each block starts.
fn store(params: &Params, fences: bool, waits: bool) {
    thread::await_inputs();
    own_word().store(params.own_input().load());
    if fences {
        tma::fence_proxy_async();
    }
    thread::sync_block();
    if thread::index() == CULPRIT.1 {
        params.output_boxes.within(params).store(Shared::<u32>::base(), own_origin());
        tma::commit_stores();
        if waits {
            tma::wait_stores::<0>();
        }
    }
}

fn skip_store_wait(params: &Params) {
    store(params, true, !params.is_culprit());
}

#[test]
fn an_exit_during_a_tma_store() {
    TestCase::correct(&SKIP_STORE_WAIT).assert_gives(input);
    let cause = TestCase::faulty(&SKIP_STORE_WAIT).cause_at(CULPRIT);
    assert_eq!(cause, Cause::Misuse("exits while a bulk store reads shared memory"));
}

fn skip_proxy_fence(params: &Params) {
    store(params, excess(params) == 0, true);
}

#[test]
fn a_tma_store_of_unpublished_writes() {
    TestCase::correct(&SKIP_PROXY_FENCE).assert_gives(input);
    let cause = TestCase::faulty(&SKIP_PROXY_FENCE).cause_at(CULPRIT);
    assert_eq!(cause, Cause::Misuse("a bulk store or wgmma reads a write with no proxy fence after it"));
}

#[test]
fn a_tma_store_to_rows_that_end_within_a_vector() {
    TestCase { output_columns: 28, ..TestCase::correct(&SKIP_STORE_WAIT) }
        .assert_gives(|index| if index % 32 < 28 { input(index) } else { 0 });
    let ragged = TestCase {
        output_columns: 27,
        change: |launch| launch.blocks = 1,
        ..TestCase::correct(&SKIP_STORE_WAIT)
    };
    let cause = ragged.cause_at((0, CULPRIT.1));
    assert!(matches!(cause, Cause::OutsideViews { access: "write", bytes: 112, .. }), "{cause}");
}

/// Multiplies matrices of ones. `touch` runs after the wait, except that the culprit runs it before.
fn multiply(params: &Params, touch: fn(&mut Accumulator<8>)) {
    thread::await_inputs();
    let vectors = Shared::<Vector<f16>>::base();
    for index in (thread::index()..OPERAND_BYTES / 16).step_by(THREADS as usize) {
        vectors.at(index).store(Vector::from_words([f16::pack(1.0, 1.0); 4]));
    }
    tma::fence_proxy_async();
    thread::sync_block();
    let (mut accumulator, operand) = (Accumulator::ZERO, Descriptor::new(vectors, 0));
    wgmma::fence();
    accumulator.multiply::<f16, false, false>(operand, operand, false);
    wgmma::commit();
    if params.is_culprit() {
        touch(&mut accumulator);
    }
    thread::sync_block();
    wgmma::wait::<0>();
    thread::sync_block();
    touch(&mut accumulator);
    params.own_output().store(accumulator.fragments()[7][3] as u32);
}

fn overwrite_an_operand(params: &Params) {
    multiply(params, |_| Shared::base().store(0u32));
}

#[test]
fn a_write_to_a_wgmma_operand_before_its_wait() {
    TestCase::correct(&OVERWRITE_AN_OPERAND).assert_gives(|_| 16);
    let cause = TestCase::faulty(&OVERWRITE_AN_OPERAND).cause_at(CULPRIT);
    assert_eq!(cause, Cause::Misuse("writes an operand of a wgmma that has not been waited for"));
}

fn read_accumulator_early(params: &Params) {
    multiply(params, |accumulator| accumulator.fragments()[7][3] += 1.0);
}

#[test]
fn a_use_of_a_wgmma_accumulator_before_its_wait() {
    TestCase::correct(&READ_ACCUMULATOR_EARLY).assert_gives(|_| 17);
    let cause = TestCase::faulty(&READ_ACCUMULATOR_EARLY).cause_at(CULPRIT);
    assert_eq!(cause, Cause::Misuse("touches the accumulator of a wgmma before its wait"));
}

/// Runs an `instruction` that PTX wants of every lane, by mistake in only one.
fn run_alone(params: &Params, instruction: fn()) {
    thread::await_inputs();
    if !params.faulty || params.is_culprit() {
        instruction();
    }
    warp::sync();
    params.own_output().store(1);
}

fn fence_alone(params: &Params) {
    run_alone(params, wgmma::fence);
}

fn commit_alone(params: &Params) {
    run_alone(params, wgmma::commit);
}

fn wait_alone(params: &Params) {
    run_alone(params, wgmma::wait::<0>);
}

fn release_registers_alone(params: &Params) {
    run_alone(params, thread::release_registers::<24>);
}

#[test]
fn an_instruction_of_the_whole_warp_in_one_lane() {
    for (kernel, reached) in [
        (&FENCE_ALONE, "a wgmma fence"),
        (&COMMIT_ALONE, "a wgmma commit"),
        (&WAIT_ALONE, "a wgmma wait"),
        (&RELEASE_REGISTERS_ALONE, "setmaxnreg"),
    ] {
        TestCase::correct(kernel).assert_gives(|_| 1);
        let cause = TestCase::faulty(kernel).cause_at(CULPRIT);
        assert_eq!(cause, Cause::Diverged { reached, expected: "a warp barrier" });
    }
}
