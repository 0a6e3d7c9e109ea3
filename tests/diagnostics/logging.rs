use std::cell::RefCell;

use ferrokern::{Arch, Device, Embedding, Linear, Op, Result, bf16};
use log::{Level, LevelFilter, Log, Metadata, Record};

thread_local! {
    static LINES: RefCell<Vec<(Level, String)>> = const { RefCell::new(Vec::new()) };
}

struct Collector;

impl Log for Collector {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target() == "ferrokern"
    }

    fn log(&self, record: &Record) {
        assert!(self.enabled(record.metadata()));
        LINES.with_borrow_mut(|lines| lines.push((record.level(), record.args().to_string())));
    }

    fn flush(&self) {}
}

#[test]
fn slow_paths_plans_and_unreturned_errors_are_logged() -> Result<()> {
    let stream = Device::simulated(Arch::Sm90).stream()?;
    let (storage, weight) = (stream.zeros::<bf16, 2>([4, 24])?, stream.zeros([8, 16])?);
    let mut y = stream.zeros([4, 8])?;
    let op = Linear::new(storage.view().slice(1, 1..17)?, &weight);
    let call =
        "Linear(input [4, 16] by [24, 1] from 16n+2, weight [8, 16] by [16, 1], output [4, 8] by [8, 1])";

    // Neither a launch that nobody hears, nor a plan, uses up the warning.
    op.launch(&stream, &mut y)?;
    log::set_logger(&Collector).unwrap();
    log::set_max_level(LevelFilter::Warn);
    let plan = op.plan(&y)?;
    assert_eq!(LINES.take(), []);

    for _ in 0..3 {
        op.launch(&stream, &mut y)?;
    }
    assert_eq!(LINES.take(), [(Level::Warn, format!("{call} is slow: {}", plan.warnings[0]))]);

    log::set_max_level(LevelFilter::Debug);
    for _ in 0..2 {
        op.launch(&stream, &mut y)?;
    }
    assert_eq!(LINES.take(), vec![(Level::Debug, format!("{call}: {plan}")); 2]);

    // A process has one logger, so this cannot be a test of its own.
    log::set_max_level(LevelFilter::Warn);
    let brief = stream.device().stream()?;
    Embedding::new(&weight, &stream.upload(&[77], [1])?).launch(&brief, &mut stream.zeros([1, 16])?)?;
    drop(brief);
    let lines = LINES.take();
    assert!(matches!(&lines[..], [(Level::Warn, line)] if line.contains("the entry 77")), "{lines:?}");
    Ok(())
}
