//! What the plan chooses, and that everything it could choose is right.

use std::num::NonZeroU32;

use ferrokern::conformance::{Cluster, Family, Shape, Tiling, with_chooser};
use ferrokern::{Activation, Arch, Float, Linear, MatMul, Op, Plan, Simulator, Stream, View, bf16, f16};

use super::PACKED;
use crate::support::{Guarded, Outcome, Place, Placement, Rig, Suite};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, every_width_and_layout, Place::hopper; f16 bf16);
    suite.add_where("lone_activations_on_whole_parts", Place::hopper, lone_activations_on_whole_parts);
    suite.add_where("every_width_in_tf32", Place::hopper, every_width_in_tf32);
    for_floats!(suite, the_portable_tiles_that_load_ahead, |place: Place| place.arch == Arch::Sm80; f16 bf16);
    suite.add("awkward_rows_stay_on_the_tensor_cores", awkward_rows_stay_on_the_tensor_cores);
    for_floats!(suite, two_batch_axes_take_one_launch);
    suite.add("two_batch_axes_in_every_kind_of_tiling", two_batch_axes_in_every_kind_of_tiling);
    suite.add("one_row_keeps_the_sms_busy", one_row_keeps_the_sms_busy);
    suite.add_where("a_few_hundred_rows_get_their_tiles", Place::hopper, a_few_hundred_rows_get_their_tiles);
    suite.add_where("large_clusters_fit_in_one_wave", Place::hopper, large_clusters_fit_in_one_wave);
    suite.add("too_many_tiles_are_refused", too_many_tiles_are_refused);
    suite.add("scratch_memory_is_bounded", scratch_memory_is_bounded);
}

pub fn with_tile<U>(tile: [u32; 2], work: impl FnOnce() -> U) -> U {
    with_chooser(move |shape, _| Tiling::new(shape, tile, 1, Cluster::Single), work)
}

pub fn tiles(step: usize) -> impl Iterator<Item = [u32; 2]> {
    [64, 128]
        .into_iter()
        .flat_map(move |rows| (step as u32..=2 * rows).step_by(step).map(move |width| [rows, width]))
}

/// Each has a main loop of its own. A batch keeps them from the kernel for a single wave.
fn every_width_and_layout<T: Float>(rig: &Rig) -> Outcome {
    let [a, a_turned, b, b_turned] =
        [[2, 72, 80], [2, 80, 72], [2, 264, 80], [2, 80, 264]].map(|shape| rig.random::<T, 3>(shape, PACKED));
    for (a, a_across) in [(a.view(), false), (a_turned.view().transpose(), true)] {
        for (b, b_across) in [(b.view().transpose(), false), (b_turned.view(), true)] {
            for tile in tiles(if a_across || b_across { 64 } else { 16 }) {
                with_tile(tile, || rig.check(&MatMul::new(a, b), [2, 72, 264], PACKED))?;
            }
        }
    }
    Ok(())
}

/// Each part of a wide tile has biases of its own.
fn lone_activations_on_whole_parts(rig: &Rig) -> Outcome {
    let (x, weight) = (rig.random::<bf16, 2>([72, 16], PACKED), rig.random([768, 16], PACKED));
    let (bias, turned) = (rig.random([768], PACKED), rig.random([16, 72], PACKED));
    for activation in [Activation::Relu, Activation::Gelu, Activation::GeluTanh, Activation::Silu] {
        let op = Linear::new(&x, &weight).bias(&bias).activation(activation);
        // Rows that lie across K take the general kernel, however few the tiles.
        let general = Linear::new(turned.view().transpose(), &weight).bias(&bias).activation(activation);
        for (op, tile) in tiles(64).flat_map(|tile| [(op, tile), (general, tile)]) {
            with_tile(tile, || rig.check(&op, [72, 768], PACKED))?;
        }
    }
    Ok(())
}

fn every_width_in_tf32(rig: &Rig) -> Outcome {
    let (x, weight) = (rig.random::<f32, 2>([72, 40], PACKED), rig.random([264, 40], PACKED));
    tiles(16).try_for_each(|tile| {
        with_tile(tile, || rig.check(&Linear::new(&x, &weight).tf32(), [72, 264], PACKED)).map(drop)
    })
}

/// The last tile ends in each half of the block in turn, and K has fewer and more steps than there are stages. An
/// output of whole vectors with only a bias goes through shared memory.
fn the_portable_tiles_that_load_ahead<T: Float>(rig: &Rig) -> Outcome {
    let small = [([140, 282, 64], 1), ([70, 456, 192], 1), ([133, 296, 320], 1), ([9, 280, 256], 2)];
    for ([m, n, k], splits) in rig.cases(&small, &[([1000, 5000, 2048], 1)]) {
        let (x, weight, bias) =
            (rig.random::<T, 2>([m, k], PACKED), rig.random([n, k], PACKED), rig.random([n], PACKED));
        let (op, residual) = (Linear::new(&x, &weight).bias(&bias), rig.random([m, n], Placement::RAGGED));
        for (width, kernel) in [(128, "square"), (256, "wide")] {
            with_chooser(
                move |shape, _| Tiling::new(shape, [128, width], splits, Cluster::Single),
                || {
                    assert!(op.plan(&residual)?.launches[0].kernel.contains(kernel));
                    rig.check(&op.alpha(0.5), [m, n], Placement::STRIDED)?;
                    rig.check(&op.residual(&residual), [m, n], PACKED)?;
                    rig.check(&op.activation(Activation::Silu).gated(), [m, n / 2], Placement::RAGGED)
                },
            )?;
        }
    }
    Ok(())
}

fn awkward_rows_stay_on_the_tensor_cores(rig: &Rig) -> Outcome {
    for (placement, [n, k]) in [(PACKED, [257, 64]), (PACKED, [256, 63]), (Placement::SHIFTED, [256, 64])] {
        let (x, weight) = (rig.random::<f16, 2>([8, k], placement), rig.random([n, k], placement));
        let family = if rig.arch == Arch::Sm90 && n == 257 { Family::Hopper } else { Family::Portable };
        let first = move |shape: &Shape, candidates: Vec<Tiling>| {
            assert_eq!(shape.family, family);
            candidates[0]
        };
        with_chooser(first, || rig.check(&Linear::new(&x, &weight), [8, n], placement))?;
    }
    Ok(())
}

/// `[batch, tokens, heads, dim]` as `[batch, heads, tokens, dim]`, whose batch axes cannot be joined.
fn heads_first<T: Float>(tensor: &Guarded<T, 4>) -> View<'_, T, 4> {
    tensor.view().permute([0, 2, 1, 3]).unwrap()
}

fn two_batch_axes_take_one_launch<T: Float>(rig: &Rig) -> Outcome {
    for shape @ [batch, tokens, heads, dim] in rig.cases(&[[3, 20, 5, 64]], &[[64, 32, 32, 64]]) {
        let ([q, k], weight) =
            ([(); 2].map(|()| rig.random::<T, 4>(shape, PACKED)), rig.random([24, dim], PACKED));
        let (scores, projected) = ([batch, heads, tokens, tokens], [batch, heads, tokens, 24]);
        let (matmul, linear) = (
            MatMul::new(heads_first(&q), heads_first(&k).transpose()),
            Linear::new(heads_first(&q), &weight),
        );
        assert_eq!(matmul.plan(&rig.blank(scores, PACKED))?.launches.len(), 1);
        assert_eq!(linear.plan(&rig.blank(projected, PACKED))?.launches.len(), 1);
        rig.check(&matmul, scores, PACKED)?;
        rig.check(&linear, projected, PACKED)?;
    }
    let x = rig.stream.zeros::<T, 4>([64, 32, 32, 64])?;
    let (x, output) = (x.view().permute([0, 2, 1, 3])?, rig.stream.zeros([64, 32, 32, 32])?);
    assert_eq!(MatMul::new(x, x.transpose()).plan(&output)?.launches.len(), 1);
    Ok(())
}

/// Each tensor lies otherwise along the two axes, and `b` is shared along the outer one.
fn two_batch_axes_in_every_kind_of_tiling(rig: &Rig) -> Outcome {
    let (shape, a) = ([2, 3, 24, 72], rig.random::<bf16, 4>([2, 24, 3, 256], PACKED));
    let (b, b_turned) = (rig.random([1, 256, 3, 72], PACKED), rig.random([1, 72, 3, 256], PACKED));
    let residual = rig.random([2, 24, 3, 72], PACKED);
    let kinds = [(1, Cluster::Single), (2, Cluster::Single), (1, Cluster::SharingA), (2, Cluster::SharingB)];
    for (splits, cluster) in
        kinds.into_iter().filter(|kind| rig.arch == Arch::Sm90 || kind.1 == Cluster::Single)
    {
        for b in [heads_first(&b), heads_first(&b_turned).transpose()] {
            let op = MatMul::new(heads_first(&a), b);
            let chooser = move |shape: &Shape, _| Tiling::new(shape, [64, 128], splits, cluster);
            with_chooser(chooser, || -> Outcome {
                let launches = op.plan(&rig.blank(shape, Placement::STRIDED))?.launches.len();
                assert_eq!(launches, 1 + usize::from(splits > 1));
                rig.check(&op, shape, Placement::STRIDED)?;
                rig.check(&op.residual(heads_first(&residual)), shape, Placement::RAGGED).map(drop)
            })?;
        }
    }
    Ok(())
}

/// The plan for an `m` × `n` × `k` layer, whose tensors are one row repeated.
fn plan(stream: &Stream, [m, n, k]: [usize; 3]) -> Outcome<Plan> {
    let row = stream.zeros::<bf16, 1>([n.max(k)])?;
    let rows = |shape: [usize; 2]| row.view().slice(0, ..shape[1])?.broadcast(shape);
    Ok(Linear::new(rows([m, k])?, rows([n, k])?).plan(rows([m, n])?)?)
}

fn too_many_tiles_are_refused(rig: &Rig) -> Outcome {
    let error = format!("{:?}", plan(&rig.stream, [1 << 22, 1 << 20, 8]).unwrap_err());
    assert!(error.contains("`output`") && error.contains("tiles"), "{error}");
    Ok(())
}

fn simulated(rig: &Rig, sms: u32) -> Outcome<Stream> {
    Ok(Simulator::new(rig.arch).sm_count(NonZeroU32::new(sms).unwrap()).open().stream()?)
}

fn one_row_keeps_the_sms_busy(rig: &Rig) -> Outcome {
    for sms in [8, 108, 132] {
        let stream = simulated(rig, sms)?;
        for [n, k] in [[4096, 4096], [1024, 16384], [14336, 4096]] {
            let plan = plan(&stream, [1, n, k])?;
            // On an H100, 64 blocks read a weight as fast as a split that fills every SM.
            assert!(plan.launches[0].blocks >= (3 * sms).div_ceil(4).min(64), "{plan} on {sms} SMs");
        }
    }
    Ok(())
}

/// Each of these was the fastest tiling, or within 3% of it, on that GPU.
fn a_few_hundred_rows_get_their_tiles(rig: &Rig) -> Outcome {
    let (stream, [h100, h200]) = (simulated(rig, 132)?, [3_350_000_000_000, 4_800_000_000_000]);
    for (rate, sizes, expected) in [
        (h100, [315, 12352, 4608], (true, [160, 192], 1, 2)),
        (h100, [341, 7936, 25536], (true, [176, 128], 1, 2)),
        (h100, [570, 1920, 7616], (true, [72, 128], 1, 4)),
        (h100, [512, 4096, 4096], (false, [128, 128], 1, 2)),
        // A driver that reports no clock changes little.
        (0, [512, 4096, 4096], (false, [128, 128], 1, 2)),
        (h100, [200, 28672, 4096], (false, [128, 224], 1, 2)),
        (h200, [200, 28672, 4096], (true, [200, 128], 1, 1)),
        (h200, [205, 5632, 23424], (true, [104, 256], 3, 2)),
    ] {
        let cheapest = move |shape: &Shape, all: Vec<Tiling>| {
            let shape = &Shape { memory_bytes_per_second: rate, ..*shape };
            let best = all.into_iter().min_by(|a, b| a.cost(shape).total_cmp(&b.cost(shape))).unwrap();
            let (swapped, tile, splits, _) = expected;
            assert_eq!(
                (best.is_swapped, [best.rows, best.width], best.splits),
                (swapped, tile, splits),
                "{sizes:?}"
            );
            best
        };
        assert_eq!(
            with_chooser(cheapest, || plan(&stream, sizes))?.launches[0].cluster,
            expected.3,
            "{sizes:?}"
        );
    }
    Ok(())
}

/// A cluster that found no room would start only when another has ended.
fn large_clusters_fit_in_one_wave(rig: &Rig) -> Outcome {
    let all_fit = |shape: &Shape, all: Vec<Tiling>| {
        assert!((shape.sm_count * 3 / 4..=shape.sm_count).contains(&shape.clustered_sm_count));
        let mut large = all.iter().filter_map(|it| match it.cluster {
            Cluster::Large([down, across]) => {
                let clusters = 570_u32.div_ceil(it.rows * down) * 256_u32.div_ceil(it.width * across);
                Some(clusters * down * across * it.splits)
            }
            _ => None,
        });
        assert!(large.clone().count() > 0 && large.all(|blocks| blocks <= shape.clustered_sm_count));
        all[0]
    };
    for stream in [rig.stream.clone(), simulated(rig, 132)?] {
        with_chooser(all_fit, || plan(&stream, [570, 256, 7616]))?;
    }
    Ok(())
}

fn scratch_memory_is_bounded(rig: &Rig) -> Outcome {
    for stream in [rig.stream.clone(), simulated(rig, 1000)?] {
        let bytes = stream.device().properties().scratch_bytes();
        assert!(bytes <= 64 << 20);
        let all_fit = move |shape: &Shape, candidates: Vec<Tiling>| {
            let needed = |tiling: &Tiling| tiling.splits as usize * shape.rows * shape.columns * 4;
            assert!(candidates.iter().all(|tiling| tiling.splits == 1 || needed(tiling) <= bytes));
            candidates[0]
        };
        for shape in [[128, 4096, 1 << 20], [2048, 2048, 1 << 20], [1 << 19, 1 << 19, 4096]] {
            with_chooser(all_fit, || plan(&stream, shape))?;
        }
    }
    Ok(())
}
