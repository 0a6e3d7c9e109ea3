//! The sample calls, the calls on huge tensors, and the benchmarks.

use std::fmt::Debug;

use ferrokern::conformance::{Cluster, Shape, Tiling, with_chooser};
use ferrokern::{Activation, Arch, Float, Linear, MatMul, Op, Result, bf16, f16};

use super::PACKED;
use crate::support::bench::{Bench, operations};
use crate::support::{Outcome, Placement, Purpose, Rig, Samples, Suite, huge};

/// A sample product's K in bytes: ten swizzle atoms and a vector.
pub const K_BYTES: usize = 1296;

pub fn register(suite: &mut Suite) {
    samples!(suite, samples);
    suite.add_huge("linear_past_i32", linear_past_i32);
    suite.add_bench(benches);
}

/// Makes `call` in the tiling that `choose` picks. A chooser allocates, so a count of allocations goes without it.
fn in_tiling(
    samples: &Samples,
    choose: impl Fn(&Shape, Vec<Tiling>) -> Tiling + 'static,
    call: impl Fn() -> Outcome,
) -> Outcome {
    if matches!(samples.purpose, Purpose::Allocations) { call() } else { with_chooser(choose, call) }
}

/// Picks the tallest of the widest unsplit tiles of up to `width`.
fn largest_up_to(width: u32) -> impl Fn(&Shape, Vec<Tiling>) -> Tiling {
    move |_, all| {
        let narrow = all.into_iter().filter(|it| it.width <= width && it.splits == 1 && !it.is_swapped);
        narrow.max_by_key(|it| (it.width, it.rows)).unwrap()
    }
}

/// Runs a product of `shape` in the widest tiles of each height, then split, and in each kind of cluster.
pub fn in_each_tiling<T: Float>(
    samples: &Samples,
    op: impl Op<T, 2> + Debug + Copy,
    shape: [usize; 2],
) -> Outcome {
    use Cluster::{SharingA, SharingB, Single};
    for wanted in [
        (16, 1, Single),
        (64, 1, Single),
        (128, 1, Single),
        (64, 2, Single),
        (64, 1, SharingA),
        (64, 1, SharingB),
    ] {
        let choose = move |_: &Shape, all: Vec<Tiling>| {
            let matching = all.iter().filter(|tiling| (tiling.rows, tiling.splits, tiling.cluster) == wanted);
            *matching.max_by_key(|tiling| tiling.width).unwrap_or(&all[0])
        };
        in_tiling(samples, choose, || samples.run(op, shape))?;
    }
    Ok(())
}

fn samples<T: Float>(samples: &Samples) -> Outcome {
    let (rig, m, k) = (samples.rig, samples.rows(24), K_BYTES / size_of::<T>());
    let [x, weight] = [m, 136].map(|rows| rig.random::<T, 2>([rows, k], PACKED));
    let (bias, one) = (rig.random([136], PACKED), samples.rows(1));
    in_each_tiling(samples, Linear::new(&x, &weight).bias(&bias).activation(Activation::Gelu), [m, 136])?;
    samples.run(Linear::new(x.view().slice(0, ..one)?, &weight).bias(&bias).gated(), [one, 68])?;
    let gains = rig.random([k], PACKED);
    for rows in [one, m] {
        let op = Linear::new(x.view().slice(0, ..rows)?, &weight).rms_norm(&gains, 1e-5);
        samples.run(op.residual(&rig.random([rows, 136], PACKED)), [rows, 136])?;
    }
    // The portable kernels that load ahead take only whole steps.
    let [whole_x, whole_weight] = [x.view(), weight.view()].map(|it| it.slice(1, ..k / 64 * 64));
    let op = Linear::new(whole_x?, whole_weight?);
    for width in [128, 256] {
        in_tiling(samples, largest_up_to(width), || samples.run(op, [m, 136]))?;
    }
    // One tile with a long K, which the plan splits by itself.
    let [a, b] = [m, 16].map(|columns| rig.random::<T, 2>([4096, columns], PACKED));
    samples.run(MatMul::new(a.view().transpose(), &b), [m, 16])?;
    // Under batch invariance, Hopper copies a misaligned input.
    let invariant = Samples { rig: &rig.batch_invariant()?, ..*samples };
    let [x, weight] = [(m, Placement::RAGGED), (136, PACKED)]
        .map(|(rows, placement)| invariant.rig.random::<T, 2>([rows, k], placement));
    invariant.run(Linear::new(&x, &weight), [m, 136])?;
    if T::NAME == "f32" {
        let [x, weight] = [(m, Placement::RAGGED), (136, PACKED)]
            .map(|(rows, placement)| invariant.rig.random::<f32, 2>([rows, k], placement));
        invariant.run(Linear::new(&x, &weight).tf32(), [m, 136])?;
        let [x, weight] = [m, 136].map(|rows| rig.random::<f32, 2>([rows, k], PACKED));
        return in_each_tiling(samples, Linear::new(&x, &weight).tf32(), [m, 136]);
    }
    if rig.arch == Arch::Sm90 {
        // Some blocks take a second tile, and store their first meanwhile.
        let shape = [samples.rows(8), 192 * (rig.device.properties().sm_count as usize + 1) - 40];
        let (x, weight) = (rig.random::<T, 2>([shape[0], 776], PACKED), rig.random([shape[1], 776], PACKED));
        for activation in [Activation::Identity, Activation::GeluTanh] {
            let op = Linear::new(&x, &weight).activation(activation);
            in_tiling(samples, largest_up_to(192), || samples.run(op, shape))?;
        }
        let shape = [samples.rows(196), 264];
        let [x, weight] = shape.map(|rows| rig.random::<T, 2>([rows, k], PACKED));
        let op = Linear::new(&x, &weight);
        for (tile, splits, cluster) in [
            ([80, 256], 1, Cluster::SharingB),
            ([200, 256], 1, Cluster::Single),
            ([200, 192], 1, Cluster::Single),
            ([104, 128], 1, Cluster::Large([2, 2])),
            ([112, 64], 1, Cluster::SharingA),
            ([104, 128], 2, Cluster::SharingB),
        ] {
            let swapped = move |shape: &Shape, _| Tiling::swapped(shape, tile, splits, cluster);
            in_tiling(samples, swapped, || samples.run(op, shape))?;
        }
        // One wave, in which both consumers have rows.
        let one_wave = |shape: &Shape, _| Tiling::new(shape, [128, 208], 1, Cluster::SharingB);
        in_tiling(samples, one_wave, || samples.run(op, shape))?;
        // An output of `f32` takes the general kernel, however few the tiles.
        in_tiling(samples, one_wave, || samples.run(op.f32_output(), shape))?;
    }
    // More of the narrowest tiles than SMs, so that a persistent block takes a second.
    let shape = [samples.rows(8), 16 * (rig.device.properties().sm_count as usize + 1)];
    let [x, weight] = shape.map(|rows| rig.random::<T, 2>([rows, 64], PACKED));
    in_tiling(samples, |_, all| all[0], || samples.run(Linear::new(&x, &weight), shape))
}

fn linear_past_i32(rig: &Rig) -> Outcome {
    let (mut tall, mut thin) = (huge::ending_in(rig, |_| 0.5)?, rig.stream.zeros([huge::ROWS, 8])?);
    let (ones, bias) = (rig.constant([8, huge::WIDTH], 1.0), rig.constant([8], 2.0));
    Linear::new(&tall, &ones).bias(&bias).launch(&rig.stream, &mut thin)?;
    huge::assert_rows(rig, thin.view(), 2.0, |_| 2050.0)?;

    let mut flat = rig.stream.zeros([8, huge::ROWS])?;
    Linear::new(&ones, &tall).launch(&rig.stream, &mut flat)?;
    huge::assert_rows(rig, flat.view().transpose(), 0.0, |_| 2048.0)?;

    Linear::new(&thin, &rig.constant([huge::WIDTH, 8], 0.125)).launch(&rig.stream, &mut tall)?;
    huge::assert_rows(rig, tall.view(), 2.0, |_| 2050.0)
}

fn benches(bench: &mut Bench) -> Result<()> {
    let [m, n, k] = [4096, 2048, 2048];
    let (x, weight) = (bench.random([m, k])?, bench.random([n, k])?);
    bench.compare(
        &format!("linear/{m}x{n}x{k}"),
        Linear::new(&x, &weight),
        [m, n],
        operations(2 * m * n * k),
    )?;
    bench.compare(&format!("matmul/{m}x{n}x{k}"), MatMul::new(&x, &weight), [m, n], operations(2 * m * n * k))
}
