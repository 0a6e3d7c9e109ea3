use std::sync::atomic::AtomicBool;
use std::thread;
use std::time::Duration;

use super::*;
use crate::Arch;

const READ: bool = false;
const WRITE: bool = true;

fn timelines() -> [Arc<Timeline>; 2] {
    let device = Device::simulated(Arch::Sm80);
    [(); 2].map(|()| Timeline::new(&device).unwrap())
}

fn touch(timeline: &Arc<Timeline>, history: &History, write: bool) {
    timeline.submit([(history, write)], |_, _| Ok(())).unwrap();
}

fn has_awaited(timeline: &Timeline, other: &Arc<Timeline>, step: u64) -> bool {
    lock(&timeline.awaited).0.iter().any(|(t, last)| t.as_ptr() == Arc::as_ptr(other) && *last >= step)
}

#[test]
fn only_conflicts_wait() {
    for (first, second, waits) in
        [(READ, READ, false), (READ, WRITE, true), (WRITE, READ, true), (WRITE, WRITE, true)]
    {
        let ([a, b], history) = (timelines(), History::default());
        touch(&a, &history, first);
        touch(&b, &history, second);
        assert_eq!(has_awaited(&b, &a, 1), waits, "{first} then {second}");
    }
}

#[test]
fn an_explicit_wait_is_not_widened_to_later_work() {
    let ([a, b], shared, private) = (timelines(), History::default(), History::default());
    touch(&a, &shared, WRITE);
    let mark = a.mark().unwrap();
    touch(&a, &private, WRITE);
    b.wait(&mark).unwrap();
    touch(&b, &shared, READ);
    assert!(has_awaited(&b, &a, 1) && !has_awaited(&b, &a, 2));
}

#[test]
fn a_step_that_is_being_queued_is_waited_for() {
    let ([a, b], history) = (timelines(), History::default());
    thread::scope(|scope| {
        let slowly = |_: &dyn Backend, _| {
            scope.spawn(|| touch(&b, &history, WRITE));
            thread::sleep(Duration::from_millis(100));
            Ok(())
        };
        a.submit([(&history, WRITE)], slowly).unwrap();
    });
    assert!(has_awaited(&b, &a, 1));
}

#[test]
fn claims_in_opposite_orders_take_turns() {
    let ([a, b], [x, y], inside) = (timelines(), [(); 2].map(|()| History::default()), Mutex::new(()));
    let alone = |_: &dyn Backend, _| {
        let _inside = inside.try_lock().expect("two writers at once");
        thread::yield_now();
        Ok(())
    };
    thread::scope(|scope| {
        for (timeline, accesses) in [(&a, [(&x, WRITE), (&y, WRITE)]), (&b, [(&y, WRITE), (&x, WRITE)])] {
            scope.spawn(move || (0..5000).for_each(|_| timeline.submit(accesses, alone).unwrap()));
        }
    });
}

#[test]
fn finished_work_is_not_waited_for() {
    let ([a, b], history) = (timelines(), History::default());
    touch(&a, &history, WRITE);
    a.synchronize().unwrap();
    touch(&b, &history, WRITE);
    assert!(!has_awaited(&b, &a, 1));
}

#[test]
fn readers_do_not_starve_a_writer() {
    const MOST_READS: usize = 2000;
    let ([writer, _], history, written) = (timelines(), History::default(), AtomicBool::new(false));
    let slowly = |_: &dyn Backend, _| {
        thread::sleep(Duration::from_millis(2));
        Ok(())
    };
    let read_until_written = || {
        let reader = Timeline::new(&writer.device).unwrap();
        let reads = (0..MOST_READS).map(|_| reader.submit([(&history, READ)], slowly).unwrap());
        reads.take_while(|()| !written.load(Ordering::Relaxed)).count()
    };
    thread::scope(|scope| {
        let readers = [(); 3].map(|()| scope.spawn(read_until_written));
        thread::sleep(Duration::from_millis(20));
        touch(&writer, &history, WRITE);
        written.store(true, Ordering::Relaxed);
        assert!(readers.into_iter().all(|reader| reader.join().unwrap() < MOST_READS));
    });
}
