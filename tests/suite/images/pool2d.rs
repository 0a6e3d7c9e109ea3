use criterion::Throughput;
use ferrokern::{Element, Op, Pool2d, Result, bf16, f16};
use proptest::prelude::*;
use proptest::sample::select;

use super::{PACKED, channels, random};
use crate::support::bench::Bench;
use crate::support::{Outcome, Placement, Rig, Samples, Suite, floats, huge};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, any_pool; f16 bf16 f32 i8);
    suite.add("a_maximum_ignores_padding_and_keeps_nan", a_maximum_ignores_padding_and_keeps_nan);
    suite.add("bad_pools", bad_pools);
    suite.add_huge("pool_past_i32", pool_past_i32);
    samples!(suite, pool_samples; f16 bf16 f32 i8);
    suite.add_bench(benches);
}

fn any_pool<T: Element>(rig: &Rig) -> Outcome {
    let axis = || (select(vec![1, 2, 3, 4, 7, 13]), 1..4usize, 0..4usize, 1..3usize, 0..6usize);
    let cases =
        ([axis(), axis()], 1..3usize, channels(), 0..5, any::<bool>(), [Placement::any(), Placement::any()]);
    rig.for_all(T::NAME.len() as u64, 40, cases, |&(axes, batch, channels, kind, rounds_up, [from, to])| {
        let (window, dilation) = (axes.map(|it| it.0), axes.map(|it| if kind == 0 { it.3 } else { 1 }));
        let padding = axes.map(|it| it.2.min(it.0 / 2));
        let side = |i: usize| ((window[i] - 1) * dilation[i] + 1 - 2 * padding[i]).max(1) + axes[i].4;
        let x = random::<T, 4>(rig, [batch, side(0), side(1), channels], from);
        let op = match kind {
            0 => Pool2d::max(&x, window).dilation(dilation),
            1 => Pool2d::average(&x, window),
            2 => Pool2d::average(&x, window).exclude_padding(),
            3 => Pool2d::global_max(&x),
            _ => Pool2d::global_average(&x),
        };
        let op = if kind < 3 { op.stride(axes.map(|it| it.1)).padding(padding) } else { op };
        let op = if rounds_up { op.ceil_mode() } else { op };
        rig.check(&op, op.output_shape()?, to).map(drop)
    })
}

fn a_maximum_ignores_padding_and_keeps_nan(rig: &Rig) -> Outcome {
    let x = rig.values::<f16, 4>([1, 1, 4, 1], &[-3.0, -2.0, -5.0, f32::NAN]);
    let output =
        floats(&rig.check(&Pool2d::max(&x, [3, 3]).stride([1, 1]).padding([1, 1]), [1, 1, 4, 1], PACKED)?);
    assert!(output[..2] == [-2.0; 2] && output[2..].iter().all(|it| it.is_nan()), "{output:?}");
    Ok(())
}

fn bad_pools(rig: &Rig) -> Outcome {
    let (x, shape) = (rig.constant::<f32, 4>([1, 4, 4, 2], 1.0), [1, 2, 2, 2]);
    rig.refuses(&Pool2d::max(&x, [5, 2]), shape, "Shape", &["Pool2d", "`window`", "[5, 2]"])?;
    rig.refuses(&Pool2d::max(&x, [0, 2]), shape, "Shape", &["`window`"])?;
    rig.refuses(&Pool2d::max(&x, [2, 2]).stride([0, 1]), shape, "Value", &["`stride`"])?;
    rig.refuses(&Pool2d::max(&x, [2, 2]).padding([2, 0]), shape, "Value", &["`padding`", "half"])?;
    rig.refuses(&Pool2d::average(&x, [2, 2]).dilation([2, 1]), shape, "Value", &["`dilation`"])?;
    rig.refuses(&Pool2d::global_average(x.view().slice(1, ..0)?), shape, "Shape", &["`input`"])?;
    rig.refuses(&Pool2d::global_max(&x), shape, "Shape", &["`output`", "[1, 1, 1, 2]"])
}

fn pool_past_i32(rig: &Rig) -> Outcome {
    let (x, mut y) = (huge::ending_in(rig, |_| 2.0)?, rig.stream.zeros([huge::ROWS, 8, 8, 64])?);
    Pool2d::max(x.view().reshape(y.shape())?, [3, 3])
        .stride([1, 1])
        .padding([1, 1])
        .launch(&rig.stream, &mut y)?;
    huge::assert_rows(rig, y.view().reshape([huge::ROWS, huge::WIDTH])?, 0.0, |_| 2.0)
}

fn pool_samples<T: Element>(samples: &Samples) -> Outcome {
    let x = random::<T, 4>(samples.rig, [samples.rows(2), 12, 13, 80], PACKED);
    for op in
        [Pool2d::max(&x, [3, 3]).padding([1, 1]), Pool2d::average(&x, [2, 2]), Pool2d::global_average(&x)]
    {
        samples.run(op, op.output_shape()?)?;
    }
    Ok(())
}

fn benches(bench: &mut Bench) -> Result<()> {
    let x = bench.random([32, 112, 112, 64])?;
    let op = Pool2d::max(&x, [3, 3]).stride([2, 2]).padding([1, 1]);
    bench.compare(
        "max_pool/32x112x112x64",
        op,
        op.output_shape()?,
        Throughput::Bytes(2 * 5 * 32 * 56 * 56 * 64),
    )
}
