use criterion::Throughput;
use ferrokern::{Calibration, Float, Observe, Op, Result, View, bf16, f16};

use super::{PACKED, channels, random};
use crate::support::bench::Bench;
use crate::support::{Outcome, Placement, Rig, Samples, Suite, assert_refused};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, any_observation);
    suite.add(
        "a_percentile_clips_outliers_over_several_samples",
        a_percentile_clips_outliers_over_several_samples,
    );
    suite.add("counts_carry_past_32_bits", counts_carry_past_32_bits);
    suite.add("bad_calibrations", bad_calibrations);
    samples!(suite, observe_samples);
    suite.add_bench(benches);
}

fn histogram_shape(stream: &ferrokern::Stream) -> Result<[usize; 2]> {
    Ok(View::from(&Calibration::new(stream)?).shape())
}

fn any_observation<T: Float>(rig: &Rig) -> Outcome {
    let shape = histogram_shape(&rig.stream)?;
    rig.for_all(
        T::NAME.len() as u64,
        6,
        ([0..3usize, 1..9, 1..9], channels(), Placement::any()),
        |&([a, b, c], channels, at)| {
            let x = random::<T, 4>(rig, [a, b, c, channels], at);
            rig.check_over(&Observe::new(&x), || rig.constant(shape, 0.0)).map(drop)
        },
    )
}

fn a_percentile_clips_outliers_over_several_samples(rig: &Rig) -> Outcome {
    let mut calibration = Calibration::new(&rig.stream)?;
    let ramp = rig.tensor::<f32, 4>([1, 1, 111, 9], PACKED, |i| -(i as f32 + 1.0));
    Observe::new(&ramp).launch(&rig.stream, &mut calibration)?;
    Observe::new(&rig.constant::<f16, 4>([1; 4], 5e4)).launch_naive(&rig.stream, &mut calibration)?;
    for (percentile, magnitude) in [(100.0, 5e4), (99.85, 999.0), (50.0, 500.0)] {
        let ratio = calibration.i8_scale(&rig.stream, percentile)? * 127.0 / magnitude;
        assert!((0.9999..1.016).contains(&ratio), "{ratio} at {percentile}");
    }
    Ok(())
}

fn counts_carry_past_32_bits(rig: &Rig) -> Outcome {
    let shape @ [_, bins] = histogram_shape(&rig.stream)?;
    let mut counts = rig.stream.upload(&[vec![-2; bins], vec![0; bins]].concat(), shape)?;
    Observe::new(&rig.constant::<f32, 4>([1, 1, 1, 5], 0.0)).launch(&rig.stream, &mut counts)?;
    assert_eq!(rig.stream.download(counts.view().slice(1, ..1)?)?, [3, 1]);
    Ok(())
}

fn bad_calibrations(rig: &Rig) -> Outcome {
    let (mut calibration, x) =
        (Calibration::new(&rig.stream)?, rig.values::<f16, 4>([1, 1, 1, 2], &[1.0, f32::NAN]));
    assert_refused(calibration.i8_scale(&rig.stream, 100.0), "Value", &["at least one element"]);
    Observe::new(&x).launch(&rig.stream, &mut calibration)?;
    assert_refused(calibration.i8_scale(&rig.stream, 50.0), "Value", &["finite"]);
    assert_refused(calibration.i8_scale(&rig.stream, 101.0), "Value", &["`percentile`"]);
    assert_refused(
        Observe::new(&x).launch(&rig.stream, &mut rig.stream.zeros([2, 5])?),
        "Shape",
        &["`Calibration`"],
    );
    Ok(())
}

fn observe_samples<T: Float>(samples: &Samples) -> Outcome {
    let (rig, shape) = (samples.rig, histogram_shape(&samples.rig.stream)?);
    samples.run_over(Observe::new(&random::<T, 4>(rig, [samples.rows(2), 9, 9, 24], PACKED)), || {
        rig.constant(shape, 0.0)
    })
}

fn benches(bench: &mut Bench) -> Result<()> {
    let (x, shape) = (bench.random([32, 56, 56, 256])?, histogram_shape(&bench.stream)?);
    bench.compare("observe/32x56x56x256", Observe::new(&x), shape, Throughput::Bytes(2 * 32 * 56 * 56 * 256))
}
