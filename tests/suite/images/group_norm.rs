use std::num::NonZeroU32;

use criterion::Throughput;
use ferrokern::{Activation, Float, GroupNorm, Op, Result, Simulator, bf16, f16};
use proptest::prelude::*;
use proptest::sample::select;

use super::{PACKED, random};
use crate::support::bench::Bench;
use crate::support::{Outcome, Place, Placement, Rig, Samples, Suite, bits, floats};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, any_group_norm);
    suite.add("group_norm_of_one_row_or_column", group_norm_of_one_row_or_column);
    suite.add("group_norm_in_chunks_and_tiles", group_norm_in_chunks_and_tiles);
    suite.add("a_far_mean_or_an_outlier_costs_no_accuracy", a_far_mean_or_an_outlier_costs_no_accuracy);
    suite.add_where(
        "moments_that_outgrow_the_scratch_memory",
        Place::simulator,
        moments_that_outgrow_the_scratch_memory,
    );
    suite.add("bad_group_norms", bad_group_norms);
    samples!(suite, group_norm_samples);
    suite.add_bench(benches);
}

fn any_group_norm<T: Float>(rig: &Rig) -> Outcome {
    let sizes = [1..3usize, 1..12, 1..12, 1..5];
    let cases = (sizes, select(vec![1, 3, 8, 10, 40]), any::<bool>(), [Placement::any(), Placement::any()]);
    rig.for_all(
        T::NAME.len() as u64,
        20,
        cases,
        |&([batch, height, width, groups], own, is_affine, [from, to])| {
            let shape = [batch, height, width, groups * own];
            let (x, [weight, bias]) =
                (random::<T, 4>(rig, shape, from), [(); 2].map(|()| random(rig, [shape[3]], PACKED)));
            let op = GroupNorm::new(&x, groups);
            rig.check(
                &if is_affine { op.weight(&weight).bias(&bias).activation(Activation::Silu) } else { op },
                shape,
                to,
            )
            .map(drop)
        },
    )
}

fn group_norm_in_chunks_and_tiles(rig: &Rig) -> Outcome {
    for (shape, groups) in
        rig.cases(&[([2, 21, 19, 320], 4), ([2, 3, 7, 2568], 3)], &[([8, 128, 128, 320], 32)])
    {
        let x = random::<f16, 4>(rig, shape, PACKED);
        let all = rig.check_kernels(&GroupNorm::new(&x, groups), || rig.blank(shape, PACKED), false)?;
        let (last, one) = (x.view().slice(0, shape[0] - 1..)?, [1, shape[1], shape[2], shape[3]]);
        let alone = rig.check_kernels(&GroupNorm::new(last, groups), || rig.blank(one, PACKED), false)?;
        assert!(bits(&alone) == bits(&all[all.len() - alone.len()..]));
    }
    Ok(())
}

/// An axis of size 1 has no stride.
fn group_norm_of_one_row_or_column(rig: &Rig) -> Outcome {
    for shape in [[2, 50, 1, 64], [2, 1, 50, 64], [2, 1, 1, 64]] {
        for [from, to] in [[PACKED; 2], [Placement::STRIDED, PACKED], [PACKED, Placement::RAGGED]] {
            rig.check(&GroupNorm::new(&random::<f16, 4>(rig, shape, from), 8), shape, to)?;
        }
    }
    Ok(())
}

fn a_far_mean_or_an_outlier_costs_no_accuracy(rig: &Rig) -> Outcome {
    let shape = [1, 24, 32, 8];
    let far = rig.tensor::<f32, 4>(shape, PACKED, |i| if i / 8 % 3 == 0 { 10_002.0 } else { 9999.0 });
    let first = rig.check(&GroupNorm::new(&far, 2), shape, PACKED)?[0];
    assert!((first - 2f32.sqrt()).abs() < 2e-3, "{first}");
    for at in [0, 8 * 767] {
        let x = rig.tensor::<bf16, 4>(shape, PACKED, |i| if i == at { 4e18 } else { 0.0 });
        assert_eq!(floats(&rig.check(&GroupNorm::new(&x, 8), shape, PACKED)?)[at], 27.75);
    }
    Ok(())
}

fn moments_that_outgrow_the_scratch_memory(rig: &Rig) -> Outcome {
    let device = Simulator::new(rig.arch).sm_count(NonZeroU32::MIN).open();
    let rig = Rig { stream: device.stream()?, device, random: rig.random.clone(), ..*rig };
    let (shape, x) = ([3, 1, 2, 8192], random::<f16, 4>(&rig, [3, 1, 2, 8192], PACKED));
    assert_eq!(GroupNorm::new(&x, 2).plan(&x)?.launches.len(), 6);
    rig.check(&GroupNorm::new(&x, 2), shape, PACKED).map(drop)
}

fn bad_group_norms(rig: &Rig) -> Outcome {
    let (shape, x) = ([1, 2, 2, 6], rig.constant::<f32, 4>([1, 2, 2, 6], 1.0));
    rig.refuses(&GroupNorm::new(&x, 4), shape, "Value", &["GroupNorm", "`groups`", "6 channels"])?;
    rig.refuses(&GroupNorm::new(&x, 0), shape, "Value", &["`groups`"])?;
    rig.refuses(&GroupNorm::new(&x, 2).epsilon(-1.0), shape, "Value", &["`epsilon`"])?;
    rig.refuses(&GroupNorm::new(&x, 2).weight(&rig.constant([2], 1.0)), shape, "Shape", &["`weight`"])?;
    rig.refuses(&GroupNorm::new(&x, 2), [1, 2, 3, 6], "Shape", &["`output`"])
}

fn group_norm_samples<T: Float>(samples: &Samples) -> Outcome {
    let shape = [samples.rows(1), 10, 11, 320];
    [PACKED, Placement::RAGGED].into_iter().try_for_each(|placement| {
        let x = random::<T, 4>(samples.rig, shape, placement);
        samples.run(GroupNorm::new(&x, 4).activation(Activation::Silu), shape)
    })
}

fn benches(bench: &mut Bench) -> Result<()> {
    let x = bench.random([8, 32, 32, 640])?;
    let op = GroupNorm::new(&x, 32).activation(Activation::Silu);
    bench.compare("group_norm_silu/8x32x32x640", op, x.shape(), Throughput::Bytes(4 * 8 * 32 * 32 * 640))
}
