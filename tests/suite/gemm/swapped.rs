//! Hopper's products whose weight is `wgmma`'s A operand.

use ferrokern::conformance::{Cluster, Shape, Tiling, with_chooser};
use ferrokern::{Activation, Float, Linear, MatMul, Op, bf16, f16};

use super::PACKED;
use crate::support::{Outcome, Place, Placement, Rig, Suite};

const CLUSTERS: [Cluster; 3] = [Cluster::Single, Cluster::SharingA, Cluster::SharingB];
const WIDTHS: [u32; 4] = [64, 128, 192, 256];

pub fn register(suite: &mut Suite) {
    for_floats!(suite, every_height_is_swapped, Place::hopper; f16 bf16);
    suite.add_where("swapped_tiles_take_their_epilogues", Place::hopper, swapped_tiles_take_their_epilogues);
    suite.add_where("swapped_tiles_are_split", Place::hopper, swapped_tiles_are_split);
    suite.add_where("large_clusters_take_turns", Place::hopper, large_clusters_take_turns);
    suite.add_where("swapped_tiles_take_batches", Place::hopper, swapped_tiles_take_batches);
}

fn in_tiles<U>(tile: [u32; 2], splits: u32, cluster: Cluster, work: impl FnOnce() -> U) -> U {
    with_chooser(move |shape: &Shape, _| Tiling::swapped(shape, tile, splits, cluster), work)
}

/// The last tile is ragged both ways, and in a cluster one block has none.
fn every_height_is_swapped<T: Float>(rig: &Rig) -> Outcome {
    for (index, rows) in (56..=200).step_by(8).enumerate() {
        let cluster = [Cluster::Single, Cluster::SharingA, Cluster::SharingB, Cluster::SharingB][index % 4];
        for width in [WIDTHS[index % 3], 256] {
            let [height, columns] = [rows, width].map(|it| it as usize);
            let [m, n, k] = [[2 * height + 3, 40, 328], [height - 3, 2 * columns + 8, 72]][index % 2];
            let (x, weight) = (rig.random::<T, 2>([m, k], PACKED), rig.random([n, k], PACKED));
            let op = Linear::new(&x, &weight);
            in_tiles([rows, width], 1, cluster, || {
                let plan = op.plan(&rig.blank([m, n], PACKED))?;
                assert!(plan.launches[0].kernel.contains("swapped"), "{plan}");
                rig.check(&op, [m, n], Placement::STRIDED)
            })?;
        }
    }
    Ok(())
}

/// A block with one tile stages it in the pipeline, after more steps than there are stages. The others have buffers.
fn swapped_tiles_take_their_epilogues(rig: &Rig) -> Outcome {
    let many = rig.device.properties().sm_count as usize / 2 + 1;
    for (width, (across, k)) in WIDTHS.into_iter().flat_map(|it| [(it, (2, 840)), (it, (many, 72))]) {
        let n = across * width as usize - 48;
        let (weight, bias) = (rig.random::<bf16, 2>([n, k], PACKED), rig.random([n], PACKED));
        // The tallest tiles store their last rows apart.
        for (cluster, (m, rows)) in CLUSTERS.into_iter().zip([(390, 200), (150, 80), (197, 104)]) {
            let x = rig.random([m, k], PACKED);
            let op = Linear::new(&x, &weight).alpha(0.2).bias(&bias);
            in_tiles([rows, width], 1, cluster, || -> Outcome {
                rig.check(&op.activation(Activation::Gelu), [m, n], PACKED)?;
                if width == 256 {
                    rig.check(&op.activation(Activation::Silu).gated(), [m, n / 2], Placement::STRIDED)?;
                }
                Ok(())
            })?;
        }
    }
    Ok(())
}

/// The reduction takes the gate and the residual, so every width has them.
fn swapped_tiles_are_split(rig: &Rig) -> Outcome {
    let [m, n, k] = [197, 272, 584];
    let (x, weight) = (rig.random::<bf16, 2>([m, k], PACKED), rig.random([n, k], PACKED));
    let (bias, residual) = (rig.random([n], PACKED), rig.random::<bf16, 2>([m, n], PACKED));
    let op = Linear::new(&x, &weight).bias(&bias);
    for (tile, splits, cluster) in [
        ([200, 256], 2, Cluster::Single),
        ([104, 256], 3, Cluster::SharingB),
        ([192, 192], 2, Cluster::SharingA),
        ([72, 128], 2, Cluster::Single),
        ([104, 64], 2, Cluster::SharingB),
    ] {
        in_tiles(tile, splits, cluster, || {
            rig.check(&op.residual(&residual), [m, n], PACKED)?;
            rig.check(&op.activation(Activation::Silu).gated(), [m, n / 2], Placement::STRIDED)
        })?;
    }
    Ok(())
}

/// K has more steps than there are stages, and ends before each block has had its turn again. Some blocks of the last
/// clusters have no tile, and on the simulator a cluster takes several.
fn large_clusters_take_turns(rig: &Rig) -> Outcome {
    let shapes = [[1, 4], [2, 2], [4, 1], [1, 8], [2, 4], [4, 2]];
    for (index, shape @ [down, across]) in shapes.into_iter().enumerate() {
        let (width, splits) = (WIDTHS[index % 4], 1 + u32::from(index == 5));
        let [m, n, k] = [56 * down + 5, width * across - 48, 1160].map(|it| it as usize);
        let (x, weight) = (rig.random::<bf16, 2>([m, k], PACKED), rig.random([n, k], PACKED));
        let op = Linear::new(&x, &weight);
        in_tiles([56, width], splits, Cluster::Large(shape), || -> Outcome {
            assert_eq!(op.plan(&rig.blank([m, n], PACKED))?.launches[0].cluster, down * across);
            rig.check(&op, [m, n], Placement::STRIDED)?;
            if width == 256 {
                rig.check(&op.activation(Activation::Silu).gated(), [m, n / 2], PACKED)?;
            }
            Ok(())
        })?;
    }
    Ok(())
}

fn swapped_tiles_take_batches(rig: &Rig) -> Outcome {
    let [a, b] = [76, 136].map(|rows| rig.random::<bf16, 4>([2, 3, rows, 72], PACKED));
    let op = MatMul::new(a.view().permute([1, 0, 2, 3])?, b.view().permute([1, 0, 3, 2])?);
    for (width, splits) in [(256, 1), (256, 2), (128, 1), (64, 2)] {
        in_tiles([72, width], splits, Cluster::Single, || {
            rig.check(&op, [3, 2, 76, 136], Placement::STRIDED)
        })?;
    }
    Ok(())
}
