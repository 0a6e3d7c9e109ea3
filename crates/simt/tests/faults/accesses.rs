//! Accesses out of bounds, out of alignment, or too early. Corrected, each kernel copies its input.

use ferrokern_simt::sim::Cause;
use ferrokern_simt::{Address, Shared, thread};

use crate::{BLOCKS, CULPRIT, Params, THREADS, TestCase, faulty_kernels, input};

faulty_kernels! {
    READ_PAST_THE_END = read_past_the_end, Portable, 0;
    WRITE_PAST_THE_END = write_past_the_end, Portable, 0;
    PREFETCH_PAST_THE_END = prefetch_past_the_end, Hopper, 0;
    WRITE_TO_THE_INPUT = write_to_the_input, Portable, 0;
    WRITE_BETWEEN_ROWS = write_between_rows, Portable, 0;
    READ_PAST_SHARED = read_past_shared, Portable, 4 * THREADS;
    WRITE_PAST_SHARED = write_past_shared, Portable, 4 * THREADS;
    MISALIGN_GLOBAL = misalign_global, Portable, 0;
    MISALIGN_SHARED = misalign_shared, Portable, 4 * THREADS;
    SKIP_AWAIT_INPUTS = skip_await_inputs, Both, 0;
    WRITE_AHEAD_OF_INPUTS = write_ahead_of_inputs, Both, 0;
    READ_BETWEEN_EARLY_LOADS_AND_INPUTS = read_between_early_loads_and_inputs, Both, 0;
}

const LAST_THREAD: (u32, u32) = (BLOCKS - 1, THREADS - 1);

fn read_past_the_end(params: &Params) {
    params.own_output().store(params.own_input().at(params.faulty.into()).load());
}

#[test]
fn a_global_read_out_of_bounds() {
    TestCase::correct(&READ_PAST_THE_END).assert_gives(input);
    let cause = TestCase::faulty(&READ_PAST_THE_END).cause_at(LAST_THREAD);
    assert!(matches!(cause, Cause::OutsideViews { access: "read", bytes: 4, .. }), "{cause}");
}

fn write_past_the_end(params: &Params) {
    params.own_output().at(params.faulty.into()).store(params.own_input().load());
}

#[test]
fn a_global_write_out_of_bounds() {
    TestCase::correct(&WRITE_PAST_THE_END).assert_gives(input);
    let cause = TestCase::faulty(&WRITE_PAST_THE_END).cause_at(LAST_THREAD);
    assert!(matches!(cause, Cause::OutsideViews { access: "write", bytes: 4, .. }), "{cause}");
}

fn prefetch_past_the_end(params: &Params) {
    thread::await_inputs();
    if thread::index() == THREADS - 4 {
        params.own_input().prefetch_bulk(16 << u32::from(params.faulty));
    }
    params.own_output().store(params.own_input().load());
}

#[test]
fn a_bulk_prefetch_out_of_bounds() {
    TestCase::correct(&PREFETCH_PAST_THE_END).assert_gives(input);
    let cause = TestCase::faulty(&PREFETCH_PAST_THE_END).cause_at((BLOCKS - 1, THREADS - 4));
    assert!(matches!(cause, Cause::OutsideViews { access: "read", bytes: 32, .. }), "{cause}");
}

fn write_to_the_input(params: &Params) {
    let target = if params.is_culprit() { params.own_input() } else { params.own_output() };
    target.store(params.own_input().load());
}

#[test]
fn a_write_to_a_view_that_is_only_read() {
    TestCase::correct(&WRITE_TO_THE_INPUT).assert_gives(input);
    let cause = TestCase::faulty(&WRITE_TO_THE_INPUT).cause_at(CULPRIT);
    assert!(matches!(cause, Cause::OutsideViews { access: "write", .. }), "{cause}");
}

/// The culprit's column is the first one outside the view.
const COLUMNS: usize = CULPRIT.1 as usize % 32;

fn write_between_rows(params: &Params) {
    if thread::index() as usize % 32 < COLUMNS || params.is_culprit() {
        params.own_output().store(params.own_input().load());
    }
}

#[test]
fn a_write_between_the_rows_of_a_strided_view() {
    TestCase { output_columns: COLUMNS, ..TestCase::correct(&WRITE_BETWEEN_ROWS) }
        .assert_gives(|index| if index % 32 < COLUMNS { input(index) } else { 0 });
    let cause =
        TestCase { output_columns: COLUMNS, ..TestCase::faulty(&WRITE_BETWEEN_ROWS) }.cause_at(CULPRIT);
    assert!(matches!(cause, Cause::OutsideViews { access: "write", .. }), "{cause}");
}

/// Passes the thread's word through shared memory, at these offsets in bytes.
fn stage(params: &Params, written: u32, read: u32) {
    let start = Shared::<u32>::base();
    start.bytes_on(written).store(params.own_input().load());
    params.own_output().store(start.bytes_on(read).load());
}

/// The offset of the thread's own word, or for the culprit `wrong`.
fn offset(params: &Params, wrong: u32) -> u32 {
    if params.is_culprit() { wrong } else { 4 * thread::index() }
}

fn read_past_shared(params: &Params) {
    stage(params, 4 * thread::index(), offset(params, 4 * THREADS));
}

fn write_past_shared(params: &Params) {
    stage(params, offset(params, 4 * THREADS), 4 * thread::index());
}

#[test]
fn a_shared_access_out_of_bounds() {
    for kernel in [&READ_PAST_SHARED, &WRITE_PAST_SHARED] {
        TestCase::correct(kernel).assert_gives(input);
        let cause = TestCase::faulty(kernel).cause_at(CULPRIT);
        assert_eq!(cause, Cause::OutsideShared { address: 512, bytes: 4, size: 512 });
    }
}

fn misalign_global(params: &Params) {
    let source = Address(params.own_input().address() + 2 * u64::from(params.is_culprit()));
    params.own_output().store(source.of().load());
}

fn misalign_shared(params: &Params) {
    stage(params, offset(params, 6), 4 * thread::index());
}

#[test]
fn a_misaligned_access() {
    for kernel in [&MISALIGN_GLOBAL, &MISALIGN_SHARED] {
        TestCase::correct(kernel).assert_gives(input);
        let cause = TestCase::faulty(kernel).cause_at(CULPRIT);
        assert!(matches!(cause, Cause::Misaligned { address, alignment: 4 } if address % 4 == 2), "{cause}");
    }
}

fn skip_await_inputs(params: &Params) {
    if !params.is_culprit() {
        thread::await_inputs();
    }
    params.own_output().store(params.own_input().load());
}

#[test]
fn a_read_before_the_previous_kernel_has_ended() {
    TestCase::correct(&SKIP_AWAIT_INPUTS).assert_gives(input);
    let cause = TestCase::faulty(&SKIP_AWAIT_INPUTS).cause_at(CULPRIT);
    assert_eq!(cause, Cause::Misuse("touches global memory before `await_inputs`"));
}

fn write_ahead_of_inputs(params: &Params) {
    let value = thread::ahead_of_inputs(|| params.own_input().load());
    if params.is_culprit() {
        thread::ahead_of_inputs(|| params.own_output().store(value));
    }
    thread::await_inputs();
    params.own_output().store(value);
}

fn read_between_early_loads_and_inputs(params: &Params) {
    let mut value = thread::ahead_of_inputs(|| params.own_input().load());
    if params.is_culprit() {
        value = params.own_input().load();
    }
    thread::await_inputs();
    params.own_output().store(value);
}

#[test]
fn only_marked_loads_may_precede_the_previous_kernels_end() {
    for kernel in [&WRITE_AHEAD_OF_INPUTS, &READ_BETWEEN_EARLY_LOADS_AND_INPUTS] {
        TestCase::correct(kernel).assert_gives(input);
        let cause = TestCase::faulty(kernel).cause_at(CULPRIT);
        assert_eq!(cause, Cause::Misuse("touches global memory before `await_inputs`"));
    }
}
