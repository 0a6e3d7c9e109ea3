//! Hopper's products whose weight is `wgmma`'s A operand.

use ferrokern::conformance::{Cluster, Shape, Tiling, with_chooser};
use ferrokern::{Activation, Float, Linear, MatMul, Op, bf16, f16};

use super::PACKED;
use crate::support::{Outcome, Place, Placement, Rig, Suite};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, every_height_is_swapped, Place::hopper; f16 bf16);
    suite.add_where("swapped_tiles_take_their_epilogues", Place::hopper, swapped_tiles_take_their_epilogues);
}

fn in_tiles<U>(rows: u32, cluster: Cluster, work: impl FnOnce() -> U) -> U {
    with_chooser(move |shape: &Shape, _| Tiling::swapped(shape, rows, cluster), work)
}

/// The last tile is ragged both ways, and in a cluster one block has none.
fn every_height_is_swapped<T: Float>(rig: &Rig) -> Outcome {
    for (index, rows) in (72..=200).step_by(8).enumerate() {
        let cluster = [Cluster::Single, Cluster::SharingA, Cluster::SharingB, Cluster::SharingB][index % 4];
        let [m, n, k] = [[2 * rows as usize + 3, 40, 328], [rows as usize - 3, 520, 72]][index % 2];
        let (x, weight) = (rig.random::<T, 2>([m, k], PACKED), rig.random([n, k], PACKED));
        let op = Linear::new(&x, &weight);
        in_tiles(rows, cluster, || {
            let plan = op.plan(&rig.blank([m, n], PACKED))?;
            assert!(plan.launches[0].kernel.starts_with("swapped"), "{plan}");
            rig.check(&op, [m, n], Placement::STRIDED)
        })?;
    }
    Ok(())
}

/// Blocks take several tiles.
fn swapped_tiles_take_their_epilogues(rig: &Rig) -> Outcome {
    let [m, n, k] = [150, 256 * (rig.device.properties().sm_count as usize / 2 + 1) - 48, 72];
    let (x, weight) = (rig.random::<bf16, 2>([m, k], PACKED), rig.random([n, k], PACKED));
    let bias = rig.random([n], PACKED);
    let op = Linear::new(&x, &weight).alpha(0.2).bias(&bias);
    for cluster in [Cluster::Single, Cluster::SharingA, Cluster::SharingB] {
        in_tiles(80, cluster, || {
            rig.check(&op.activation(Activation::Gelu), [m, n], PACKED)?;
            rig.check(&op.activation(Activation::Silu).gated(), [m, n / 2], Placement::STRIDED)
        })?;
    }
    // The tallest tiles store their last rows apart. Where they share A, its boxes have more rows than they multiply.
    for (m, rows, cluster) in [(197, 208, Cluster::SharingA), (390, 200, Cluster::Single)] {
        let x = rig.random::<bf16, 2>([m, k], PACKED);
        let op = Linear::new(&x, &weight).alpha(0.2).bias(&bias).activation(Activation::Silu);
        in_tiles(rows, cluster, || {
            rig.check(&op, [m, n], PACKED)?;
            rig.check(&op.gated(), [m, n / 2], Placement::STRIDED)
        })?;
    }
    let [a, b] = [100, 264].map(|rows| rig.random::<bf16, 4>([2, 3, rows, 72], PACKED));
    let op = MatMul::new(a.view().permute([1, 0, 2, 3])?, b.view().permute([1, 0, 3, 2])?);
    in_tiles(72, Cluster::Single, || rig.check(&op, [3, 2, 100, 264], Placement::STRIDED)).map(drop)
}
