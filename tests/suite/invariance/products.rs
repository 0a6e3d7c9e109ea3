//! The matrix products. Their outputs are `f32` where they can be, since rounding would hide most differences.

use std::cell::Cell;
use std::fmt::Debug;
use std::num::NonZeroU32;
use std::ops::Range;
use std::rc::Rc;

use ferrokern::conformance::{Shape, Tiling, with_chooser};
use ferrokern::{
    Activation, Float, Linear, MatMul, Op, QuantizedLinear, Simulator, View, WeightOnlyLinear, bf16, e4m3,
    f16,
};

use super::{PACKED, assert_invariant};
use crate::quantized::int4::Plain;
use crate::quantized::{QuantizedElement, QuantizedTensor, scales};
use crate::support::{Outcome, Placement, Rig, Suite, bits};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, linear);
    suite.add("linear_in_tf32", linear_in_tf32);
    suite.add("linear_differs_without_the_switch", linear_differs_without_the_switch);
    suite.add("linear_of_any_input_layout", linear_of_any_input_layout);
    suite.add("the_split_ignores_the_outputs_layout", the_split_ignores_the_outputs_layout);
    suite.add("linear_past_the_scratch_memory", linear_past_the_scratch_memory);
    suite.add("every_tiling_gives_the_same_bits", every_tiling_gives_the_same_bits);
    suite.add("batched_matmul", batched_matmul);
    suite.add("quantized_linear_i8", quantized_linear::<i8>);
    suite.add("quantized_linear_e4m3", quantized_linear::<e4m3>);
    for_floats!(suite, int4_linear; f16 bf16);
    suite.add("one_row_keeps_most_sms_busy", one_row_keeps_most_sms_busy);
}

/// Layers of Llama 3.2 1B and of GPT-2, as M, N and K.
const LARGE: [[usize; 3]; 4] =
    [[1200, 2048, 8192], [1200, 3072, 2048], [300, 16384, 2048], [1200, 768, 3072]];

/// [`assert_invariant`] for the op of each part of the rows. Some of the rows are held against the reference too.
#[track_caller]
fn check<O: Float, P: Op<O, 2> + Debug>(
    rig: &Rig,
    shape @ [rows, columns]: [usize; 2],
    op: impl Fn(Range<usize>) -> ferrokern::Result<P>,
) -> Outcome<Vec<O>> {
    let whole = assert_invariant(rig, shape, |part, output| op(part)?.launch(&rig.stream, output))?;
    let last = rows.saturating_sub(4)..rows;
    let reference = op(last.clone())?.reference(&rig.stream, &rig.blank([last.len(), columns], PACKED))?;
    let comparison = reference.compare(&whole[last.start * columns..])?;
    assert!(comparison.passed(), "{comparison}");
    Ok(whole)
}

/// The small cases are split, unsplit, and ragged along every axis.
fn linear<T: Float>(rig: &Rig) -> Outcome {
    let rig = &rig.batch_invariant()?;
    for [m, n, k] in rig.cases(&[[70, 16, 12288], [70, 520, 512], [20, 38, 1001]], &LARGE) {
        let (x, weight) = (rig.random::<T, 2>([m, k], PACKED), rig.random([n, k], PACKED));
        let (bias, residual) = (rig.random([n], PACKED), rig.random([m, n / 2], PACKED));
        let plain = |rows| Ok(Linear::new(x.view().slice(0, rows)?, &weight));
        let launches = plain(0..m)?.plan(&rig.blank([m, n], PACKED))?.launches;
        assert!(n > 16 || launches.iter().any(|it| it.kernel.contains("split_k")), "{launches:?}");
        check(rig, [m, n], |rows| Ok(plain(rows)?.f32_output()))?;
        let gains = rig.random([k], PACKED);
        check(rig, [m, n], |rows| Ok(plain(rows)?.rms_norm(&gains, 1e-5).f32_output()))?;
        check(rig, [m, n / 2], |rows| {
            let gated = plain(rows.clone())?.alpha(0.02).bias(&bias).activation(Activation::Silu).gated();
            Ok(gated.residual(residual.view().slice(0, rows)?))
        })?;
    }
    Ok(())
}

fn linear_in_tf32(rig: &Rig) -> Outcome {
    let rig = &rig.batch_invariant()?;
    for [m, n, k] in rig.cases(&[[70, 16, 2048]], &LARGE[..1]) {
        for placement in [PACKED, Placement::RAGGED] {
            let (x, weight) = (rig.random::<f32, 2>([m, k], placement), rig.random([n, k], PACKED));
            check(rig, [m, n], |rows| Ok(Linear::new(x.view().slice(0, rows)?, &weight).tf32()))?;
        }
    }
    Ok(())
}

/// So the tests here can tell.
fn linear_differs_without_the_switch(rig: &Rig) -> Outcome {
    let (x, weight) = (rig.random::<bf16, 2>([70, 512], PACKED), rig.random([520, 512], PACKED));
    let first_row = |rows: usize| -> Outcome<Vec<f32>> {
        let op = Linear::new(x.view().slice(0, ..rows)?, &weight).f32_output();
        Ok(rig.check(&op, [rows, 520], PACKED)?[..520].to_vec())
    };
    assert!(first_row(1)? != first_row(70)?);
    Ok(())
}

/// An output that TMA can store makes some unsplit tilings cheaper. With 8 or 132 SMs, that would tip these weights.
fn the_split_ignores_the_outputs_layout(rig: &Rig) -> Outcome {
    let rig = &rig.batch_invariant()?;
    for [n, k] in rig.cases(&[[16, 3392], [32, 7680]], &[[1536, 6592]]) {
        let (x, weight) = (rig.random::<bf16, 2>([3, k], PACKED), rig.random([n, k], PACKED));
        let op = Linear::new(&x, &weight);
        let kernels = |placement| op.plan(&rig.blank([3, n], placement)).map(|plan| plan.launches.len());
        assert_eq!(kernels(PACKED)?, kernels(Placement::RAGGED)?);
        assert!(bits(&rig.check(&op, [3, n], PACKED)?) == bits(&rig.check(&op, [3, n], Placement::RAGGED)?));
    }
    Ok(())
}

/// Only some parts of the ragged input are aligned, and only some of the transposed ones.
fn linear_of_any_input_layout(rig: &Rig) -> Outcome {
    let rig = &rig.batch_invariant()?;
    for [m, n, k] in rig.cases(&[[48, 24, 2052]], &[[1200, 768, 3076]]) {
        let element = |row: usize, column: usize| ((row * k + column) as f32).sin();
        let weight = rig.random([n, k], Placement::padding(k));
        let by_rows = [Placement::padding(k), PACKED, Placement::RAGGED]
            .map(|placement| rig.tensor::<bf16, 2>([m, k], placement, |i| element(i / k, i % k)));
        let by_columns = rig.tensor([k, m], PACKED, |i| element(i % m, i / m));
        let of = |x: View<bf16, 2>| {
            check(rig, [m, n], |rows| Ok(Linear::new(x.slice(0, rows)?, &weight).f32_output()))
        };
        let expected = of(by_columns.view().transpose())?;
        for x in &by_rows {
            assert!(bits(&of(x.view())?) == bits(&expected));
        }
    }
    Ok(())
}

/// Each part has its own rows of the input, the scales, the residual and the old output.
fn linear_past_the_scratch_memory(rig: &Rig) -> Outcome {
    let rig = &rig.batch_invariant()?;
    let [m, n, k] = if rig.on_gpu { [20_000, 256, 4096] } else { [600, 128, 4096] };
    let x = QuantizedTensor::<i8>::random(rig, [m, k], Placement::SHIFTED);
    let weight = QuantizedTensor::random(rig, [n, k], PACKED);
    let ([x_scales, weight_scales], residual) =
        ([m, n].map(|rows| scales::<i8>(rig, rows)), rig.random([m, n], PACKED));
    let op = QuantizedLinear::<i8, f32, 2>::new(x.view(), &x_scales, weight.view(), &weight_scales);
    let op = op.residual(&residual).beta(0.5);
    let old = || rig.tensor([m, n], Placement::STRIDED, |index| index as f32);
    let launches = op.plan(&old())?.launches;
    let products = launches.iter().filter(|it| it.kernel.contains("gemm_sm")).count();
    assert!(products > 1, "{launches:?}");
    rig.check_kernels(&op, old, false).map(drop)
}

fn every_tiling_gives_the_same_bits(rig: &Rig) -> Outcome {
    let rig = &rig.batch_invariant()?;
    // The first K is no whole number of the deepest stages in each split.
    for [m, n, k] in rig.cases(&[[5, 16, 4480], [20, 72, 256]], &[[200, 2048, 8192], [40, 1024, 11_008]]) {
        let (x, weight) = (rig.random::<bf16, 2>([m, k], PACKED), rig.random([n, k], PACKED));
        let op = Linear::new(&x, &weight).alpha(0.02).activation(Activation::Silu).f32_output();
        let expected = rig.check_kernels(&op, || rig.blank([m, n], PACKED), false)?;
        let (count, mut index) = (Rc::new(Cell::new(1)), 0);
        while index < count.get() {
            let (mut output, counted) = (rig.blank([m, n], PACKED), count.clone());
            let choose = move |_: &Shape, all: Vec<Tiling>| {
                counted.set(all.len());
                all[index]
            };
            with_chooser(choose, || op.launch(&rig.stream, output.view_mut()))?;
            assert!(bits(&output.download(rig)?) == bits(&expected), "tiling {index} of {m} × {n} × {k}");
            // A step of 5 still meets every height and kind of cluster.
            index += if rig.on_gpu || count.get() < 10 { 1 } else { 5 };
        }
        assert!(count.get() >= 3);
    }
    Ok(())
}

/// Here a row of the batch is a whole product, with operands of its own.
fn batched_matmul(rig: &Rig) -> Outcome {
    let rig = &rig.batch_invariant()?;
    for [batch, m, n, k] in rig.cases(&[[5, 3, 16, 2048]], &[[300, 64, 128, 2048]]) {
        let (a, b) =
            (rig.random::<f16, 3>([batch, m, k], Placement::RAGGED), rig.random([batch, k, n], PACKED));
        assert_invariant(rig, [batch, m * n], |part, output| {
            let (a, b) = (a.view().slice(0, part.clone())?, b.view().slice(0, part.clone())?);
            MatMul::new(a, b).f32_output().launch(&rig.stream, output.reshape([part.len(), m, n])?)
        })?;
    }
    Ok(())
}

fn quantized_linear<Q: QuantizedElement>(rig: &Rig) -> Outcome {
    let rig = &rig.batch_invariant()?;
    for [m, n, k] in rig.cases(&[[70, 16, 8192], [20, 264, 256]], &LARGE[..2]) {
        let weight = QuantizedTensor::<Q>::random(rig, [n, k], PACKED);
        let [x_scales, weight_scales] = [m, n].map(|rows| scales::<Q>(rig, rows));
        for placement in [PACKED, Placement { shift: 0, gap: 8 }] {
            let x = QuantizedTensor::<Q>::random(rig, [m, k], placement);
            check::<f32, _>(rig, [m, n], |rows| {
                let (x, x_scales) = (x.view().slice(0, rows.clone())?, x_scales.view().slice(0, rows)?);
                Ok(QuantizedLinear::new(x, x_scales, weight.view(), &weight_scales)
                    .activation(Activation::Silu))
            })?;
        }
    }
    Ok(())
}

/// Without the switch, the second case's weight would be expanded for all its rows.
fn int4_linear<T: Float>(rig: &Rig) -> Outcome {
    let rig = &rig.batch_invariant()?;
    for [m, n, k] in rig.cases(&[[70, 72, 3200], [520, 40, 256], [20, 24, 2080]], &LARGE[..2]) {
        let (x, weight) = (rig.random::<T, 2>([m, k], PACKED), Plain::random(rig, [n, k], 32).pack(rig)?);
        let op = |rows| Ok(WeightOnlyLinear::new(x.view().slice(0, rows)?, &weight));
        check(rig, [m, n], op)?;
        // A 16-bit output hides most differences, but one split of K shows in the kernels.
        let is_split = |rows: usize| -> Outcome<bool> {
            let plan = op(0..rows)?.plan(&rig.blank([rows, n], PACKED))?;
            assert!(plan.launches[0].kernel.starts_with("int4_gemm"), "{plan}");
            Ok(plan.launches.len() > 1)
        };
        assert_eq!(is_split(1)?, is_split(m)?);
    }
    Ok(())
}

fn one_row_keeps_most_sms_busy(rig: &Rig) -> Outcome {
    let device = Simulator::new(rig.arch).sm_count(NonZeroU32::new(132).unwrap()).open();
    device.set_batch_invariant(true);
    let row = device.stream()?.zeros::<bf16, 1>([1 << 15])?;
    let rows = |shape: [usize; 2]| row.view().slice(0, ..shape[1])?.broadcast(shape);
    for [n, k] in
        [[3072, 2048], [2048, 2048], [16384, 2048], [2048, 8192], [6144, 4096], [4096, 4096], [4096, 14336]]
    {
        let plan = Linear::new(rows([1, k])?, rows([n, k])?).plan(rows([1, n])?)?;
        assert!(plan.launches[0].blocks >= 64, "{plan}");
    }
    Ok(())
}
