//! The sample calls, the calls on huge tensors, and the benchmarks.

use ferrokern::{Float, LayerNorm, Op, Result, RmsNorm, Softmax, bf16, e4m3, f16};

use super::PACKED;
use crate::support::bench::{Bench, SHAPE, passes};
use crate::support::{Outcome, Placement, Rig, Samples, Suite, huge};

pub fn register(suite: &mut Suite) {
    samples!(suite, samples);
    suite.add_huge("layer_norm_past_i32", layer_norm_past_i32);
    suite.add_huge("rms_norm_and_softmax_past_i32", rms_norm_and_softmax_past_i32);
    suite.add_bench(benches);
}

/// Short, in registers, and long. Rows that are aligned unlike their output take a persistent kernel, and are
/// more than the resident blocks take at once.
fn samples<T: Float>(samples: &Samples) -> Outcome {
    let (rig, shifted) = (samples.rig, Placement { shift: 1, gap: 0 });
    let packed =
        [[70, 61], [3, 4096], [3, 4001], [2, 40_000], [2, 40_001], [1, 131_080]].map(|shape| (shape, PACKED));
    let many = 257 * rig.device.properties().sm_count as usize;
    for ([rows, width], placement) in packed.into_iter().chain([([many, 3], shifted), ([2, 40_001], shifted)])
    {
        let shape = [samples.rows(rows), width];
        let (x, weight) = (rig.random::<T, 2>(shape, placement), rig.random([width], PACKED));
        samples.run(LayerNorm::new(&x, &weight).bias(&weight), shape)?;
        samples.run(RmsNorm::new(&x, &weight).residual(&x), shape)?;
        samples.run(Softmax::new(&x), shape)?;
    }
    let shape = [samples.rows(3), 1001];
    samples.run(RmsNorm::new(&rig.random::<T, 2>(shape, PACKED), &rig.random([1001], PACKED)), shape)?;
    let shape = [samples.rows(3), 4096];
    let (x, weight, mut scales) =
        (rig.random::<T, 2>(shape, PACKED), rig.random([4096], PACKED), rig.stream.zeros([shape[0]])?);
    samples.run(Softmax::new(&x).mask(&x), shape)?;
    samples.run::<i8, 2>(LayerNorm::new(&x, &weight).quantize_dynamic(&mut scales), shape)?;
    samples.run::<e4m3, 2>(RmsNorm::new(&x, &weight).quantize_dynamic(&mut scales), shape)
}

fn layer_norm_past_i32(rig: &Rig) -> Outcome {
    let sign = |column: usize| [1.0, -1.0][column % 2];
    let (x, mut y) =
        (huge::ending_in(rig, |column| 2.0 * sign(column))?, rig.stream.zeros([huge::ROWS, huge::WIDTH])?);
    let (weight, bias) = (rig.constant([huge::WIDTH], 1.0), rig.constant([huge::WIDTH], 3.0));
    LayerNorm::new(&x, &weight).bias(&bias).launch(&rig.stream, &mut y)?;
    huge::assert_rows(rig, y.view(), 3.0, |column| 3.0 + sign(column))
}

fn rms_norm_and_softmax_past_i32(rig: &Rig) -> Outcome {
    let (x, mut y) = (huge::ending_in(rig, |_| 2.0)?, huge::ending_in(rig, |_| f32::NAN)?);
    RmsNorm::new(&x, &rig.constant([huge::WIDTH], 1.0)).launch(&rig.stream, &mut y)?;
    huge::assert_rows(rig, y.view(), 0.0, |_| 1.0)?;

    let (one_hot, mut y) = (|column: usize| f32::from(column == 7), x);
    Softmax::new(&huge::ending_in(rig, one_hot)?).scale(100.0).launch(&rig.stream, &mut y)?;
    huge::assert_rows(rig, y.view(), 1.0 / huge::WIDTH as f32, one_hot)
}

fn benches(bench: &mut Bench) -> Result<()> {
    let (x, weight, bias) = (bench.random(SHAPE)?, bench.random([SHAPE[1]])?, bench.random([SHAPE[1]])?);
    bench.compare("layer_norm/16384x4096", LayerNorm::new(&x, &weight).bias(&bias), SHAPE, passes(2))?;
    bench.compare("rms_norm/16384x4096", RmsNorm::new(&x, &weight), SHAPE, passes(2))?;
    bench.compare("softmax/16384x4096", Softmax::new(&x), SHAPE, passes(2))
}
