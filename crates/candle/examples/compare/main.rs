//! Checks each op against candle's own on a GPU, and times the two. Any miss gives a non-zero status.

mod cases;
mod guards;

use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::cuda::cudarc::driver::sys::CUevent_flags;
use candle_core::{DType, Device, Tensor};
use cases::{Case, Function};

const ROUNDS: usize = 5;
const CALLS: usize = 20;

fn main() -> Result<()> {
    let (started, device) = (Instant::now(), Device::new_cuda(0)?);
    let cases = cases::all(&device)?;
    device.synchronize()?;
    // The driver compiles each kernel on its first use, so ours get a thread each while candle's run here.
    let (ours, theirs) = thread::scope(|scope| {
        let threads: Vec<_> =
            cases.iter().map(|case| scope.spawn(|| compute(case.ours, &case.inputs))).collect();
        let theirs: Vec<_> = cases.iter().map(by_candle).collect();
        (
            threads.into_iter().map(|thread| thread.join().expect("a case panicked")).collect::<Vec<_>>(),
            theirs,
        )
    });
    println!("The first calls took {:.1?}. Errors are the largest against candle in f32.", started.elapsed());

    println!(
        "{:48} {:>10} {:>10} {:>9} {:>9} {:>6}",
        "", "our error", "candle's", "our µs", "candle's", "speed"
    );
    let mut failures = 0;
    for ((case, ours), theirs) in cases.iter().zip(ours).zip(theirs) {
        if let Err(error) = ours.and_then(|ours| report(case, &ours, &theirs?)) {
            println!("{:48} FAILED: {error:#}", case.name);
            failures += 1;
        }
    }
    guards::check(&device)?;
    ensure!(failures == 0, "{failures} of {} cases failed", cases.len());
    println!("All {} cases and the guards passed in {:.1?}.", cases.len(), started.elapsed());
    Ok(())
}

/// A result, on the host.
struct Values {
    shape: Vec<usize>,
    elements: Vec<f32>,
}

fn compute(function: Function, inputs: &[Tensor]) -> Result<Values> {
    let result = function(inputs)?.to_device(&Device::Cpu)?;
    Ok(Values {
        shape: result.dims().to_vec(),
        elements: result.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?,
    })
}

/// candle's result in the inputs' type, and in `f32`.
fn by_candle(case: &Case) -> Result<[Values; 2]> {
    let wide: Vec<_> =
        case.inputs.iter().map(|input| input.to_dtype(DType::F32)).collect::<Result<_, _>>()?;
    Ok([compute(case.candle, &case.inputs)?, compute(case.candle, &wide)?])
}

/// NaN if any is.
fn largest(values: impl Iterator<Item = f32>) -> f32 {
    values.map(f32::abs).max_by(f32::total_cmp).unwrap_or(f32::NAN)
}

/// Allows twice candle's own error, plus one rounding of the largest element.
fn report(case: &Case, ours: &Values, [theirs, wide]: &[Values; 2]) -> Result<()> {
    ensure!(ours.shape == wide.shape, "the shape is {:?}, not {:?}", ours.shape, wide.shape);
    let error = |of: &Values| largest(of.elements.iter().zip(&wide.elements).map(|(got, wide)| got - wide));
    let rounding = match case.inputs[0].dtype() {
        DType::BF16 => 2f32.powi(-8),
        DType::F16 => 2f32.powi(-11),
        // Here candle is its own reference, so this has to cover the sums of both.
        _ => 2f32.powi(-18),
    };
    let (our_error, their_error) = (error(ours), error(theirs));
    let allowed = 2.0 * their_error + rounding * largest(wide.elements.iter().copied());
    ensure!(our_error < allowed, "the error is {our_error:e}, and {allowed:e} is allowed");

    let (our_time, their_time) =
        (microseconds(case.ours, &case.inputs)?, microseconds(case.candle, &case.inputs)?);
    let (name, speed) = (case.name, their_time / our_time);
    println!("{name:48} {our_error:10.2e} {their_error:10.2e} {our_time:9.1} {their_time:9.1} {speed:5.2}x");
    Ok(())
}

/// The median round's time for a call, by the device's clock. It includes allocating the result, and any time that
/// the device waits for the host. The inputs stay in L2 as far as they fit.
fn microseconds(function: Function, inputs: &[Tensor]) -> Result<f32> {
    let stream = inputs[0].device().as_cuda_device()?.cuda_stream();
    let round = || {
        (0..CALLS).try_for_each(|_| function(inputs).map(drop))?;
        anyhow::Ok(stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?)
    };
    // The first round only warms up.
    let ends: Vec<_> = (0..=ROUNDS).map(|_| round()).collect::<Result<_>>()?;
    let mut times: Vec<_> =
        ends.windows(2).map(|pair| pair[0].elapsed_ms(&pair[1])).collect::<Result<_, _>>()?;
    times.sort_by(f32::total_cmp);
    Ok(times[ROUNDS / 2] * 1e3 / CALLS as f32)
}
