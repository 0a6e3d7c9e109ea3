//! The sample calls, the calls on huge tensors, and the benchmarks.

use criterion::Throughput;
use ferrokern::{
    Dequantize, Float, Op, Quantize, Quantized, QuantizedLinear, QuantizedWeight, Result, RmsNorm,
    WeightOnlyLinear, bf16, e4m3, f16,
};

use super::int4::Plain;
use super::{PACKED, QuantizedElement, QuantizedTensor, scales};
use crate::gemm::calls::{K_BYTES, in_each_tiling};
use crate::support::bench::{Bench, SHAPE, operations};
use crate::support::{Outcome, Placement, Rig, Samples, Suite, huge};

pub fn register(suite: &mut Suite) {
    samples!(suite, conversions);
    samples!(suite, byte_products; f16 bf16);
    samples!(suite, int4_products; f16 bf16);
    suite.add_huge("quantized_past_i32", quantized_past_i32);
    suite.add_bench(byte_benches::<i8>);
    suite.add_bench(byte_benches::<e4m3>);
    suite.add_bench(int4_benches);
}

fn conversions<T: Float>(samples: &Samples) -> Outcome {
    fn both_ways<Q: QuantizedElement, T: Float>(samples: &Samples, width: usize) -> Outcome {
        let (rig, shape) = (samples.rig, [samples.rows(3), width]);
        let (x, mut scales) = (rig.random::<T, 2>(shape, PACKED), scales::<Q>(rig, shape[0]));
        let quantized = QuantizedTensor::<Q>::random(rig, shape, PACKED);
        samples.run::<T, 2>(Dequantize::new(quantized.view(), &scales), shape)?;
        samples.run::<Q, 2>(Quantize::dynamic(&x, &mut scales), shape)
    }
    for width in [4096, 77] {
        both_ways::<i8, T>(samples, width)?;
        both_ways::<e4m3, T>(samples, width)?;
    }
    Ok(())
}

fn byte_products<T: Float>(samples: &Samples) -> Outcome {
    fn product<Q: QuantizedElement, T: Float>(samples: &Samples) -> Outcome {
        let shape = [samples.rows(24), 136];
        let [x, weight] =
            shape.map(|rows| QuantizedTensor::<Q>::random(samples.rig, [rows, K_BYTES], PACKED));
        let [x_scales, weight_scales] = shape.map(|rows| scales::<Q>(samples.rig, rows));
        in_each_tiling::<T>(
            samples,
            QuantizedLinear::new(x.view(), &x_scales, weight.view(), &weight_scales),
            shape,
        )
    }
    product::<i8, T>(samples)?;
    product::<e4m3, T>(samples)?;

    // Under batch invariance, Hopper copies a misaligned input.
    let (rig, shape @ [m, n]) = (&samples.rig.batch_invariant()?, [samples.rows(24), 136]);
    let x = QuantizedTensor::<i8>::random(rig, [m, K_BYTES], Placement::RAGGED);
    let (weight, scale) = (QuantizedTensor::random(rig, [n, K_BYTES], PACKED), scales::<i8>(rig, 1));
    Samples { rig, ..*samples }
        .run::<T, 2>(QuantizedLinear::new(x.view(), &scale, weight.view(), &scale), shape)
}

/// Each height of tile, with and without a split, and then weights that are expanded first.
fn int4_products<T: Float>(samples: &Samples) -> Outcome {
    for [m, n, k] in [[3, 72, 3200], [3, 72, 1536], [24, 72, 1536], [513, 8, 64]] {
        let m = samples.rows(m);
        let (x, weight) =
            (samples.rig.random::<T, 2>([m, k], PACKED), Plain::random(samples.rig, [n, k], 64));
        samples.run(WeightOnlyLinear::new(&x, &weight.pack(samples.rig)?), [m, n])?;
    }
    Ok(())
}

fn quantized_past_i32(rig: &Rig) -> Outcome {
    let (mut x, mut thin) = (huge::ending_in(rig, |_| 127.0 / 16.0)?, rig.stream.zeros([huge::ROWS, 8])?);
    let (mut quantized, mut scales) =
        (rig.stream.zeros::<i8, 2>([huge::ROWS, huge::WIDTH])?, rig.stream.zeros([huge::ROWS])?);
    Quantize::dynamic(&x, &mut scales).launch(&rig.stream, &mut quantized)?;
    let (ones, one) = (rig.constant([8, huge::WIDTH], 1.0), rig.constant([1], 1.0));
    QuantizedLinear::new(&quantized, &scales, &ones, &one).launch(&rig.stream, &mut thin)?;
    huge::assert_rows(rig, thin.view(), 0.0, |_| 32512.0)?;

    Dequantize::new(&quantized, &rig.constant([1], 2.0 / 127.0)).launch(&rig.stream, &mut x)?;
    huge::assert_rows(rig, x.view(), 0.0, |_| 2.0)?;

    let gain = rig.constant([huge::WIDTH], 254.0);
    RmsNorm::new(&x, &gain).quantize_dynamic(&mut scales).launch(&rig.stream, &mut quantized)?;
    QuantizedLinear::new(&quantized, &scales, &ones, &one)
        .alpha(1.0 / 4096.0)
        .launch(&rig.stream, &mut thin)?;
    huge::assert_rows(rig, thin.view(), 0.0, |_| 254.0)?;

    let weight = QuantizedWeight::pack(
        &rig.stream,
        &[1; 8 * huge::WIDTH],
        &[f16::ONE; 256],
        &[0; 256],
        [8, huge::WIDTH],
        128,
    )?;
    WeightOnlyLinear::new(&x, &weight).launch(&rig.stream, &mut thin)?;
    huge::assert_rows(rig, thin.view(), 0.0, |_| 8192.0)
}

fn byte_benches<Q: Quantized>(bench: &mut Bench) -> Result<()> {
    let (x, mut scales, mut quantized) =
        (bench.random(SHAPE)?, bench.stream.zeros([SHAPE[0]])?, bench.stream.zeros::<Q, 2>(SHAPE)?);
    let (name, bytes) = (Q::NAME, Throughput::BytesDecimal((3 * SHAPE[0] * SHAPE[1]) as u64));
    let op = Quantize::dynamic(&x, &mut scales);
    op.launch(&bench.stream, &mut quantized)?;
    bench.compare::<Q, 2>(&format!("quantize_{name}/16384x4096"), op, SHAPE, bytes.clone())?;
    let gain = bench.random([SHAPE[1]])?;
    let op = RmsNorm::new(&x, &gain).quantize_dynamic(&mut scales);
    bench.compare::<Q, 2>(&format!("rms_norm_to_{name}/16384x4096"), op, SHAPE, bytes.clone())?;
    bench.compare::<bf16, 2>(
        &format!("dequantize_{name}/16384x4096"),
        Dequantize::new(&quantized, &scales),
        SHAPE,
        bytes,
    )?;

    let [m, n, k] = [2048, 2048, SHAPE[1]];
    let (quantized, scales) = (quantized.view(), scales.view());
    let op = QuantizedLinear::new(
        quantized.slice(0, ..m)?,
        scales.slice(0, ..m)?,
        quantized.slice(0, m..m + n)?,
        scales.slice(0, m..m + n)?,
    );
    bench.compare::<bf16, 2>(&format!("linear_{name}/{m}x{n}x{k}"), op, [m, n], operations(2 * m * n * k))
}

fn int4_benches(bench: &mut Bench) -> Result<()> {
    let [m, n, k] = [16, 14336, 4096];
    let (x, values) = (bench.random([m, k])?, bench.stream.download(&bench.random([n, k])?)?);
    let weight = QuantizedWeight::quantize(&bench.stream, &values, [n, k], 128)?;
    bench.compare(
        &format!("linear_int4/{m}x{n}x{k}"),
        WeightOnlyLinear::new(&x, &weight),
        [m, n],
        operations(2 * m * n * k),
    )
}
