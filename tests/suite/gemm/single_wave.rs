//! Hopper's products with a block for each tile.

use ferrokern::conformance::{Cluster, Shape, Tiling, with_chooser};
use ferrokern::{Activation, Float, Linear, Op, bf16, f16};

use super::PACKED;
use super::plans::with_tile;
use crate::support::{Outcome, Place, Placement, Rig, Suite, bits};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, every_width_has_a_single_wave, Place::hopper; f16 bf16);
    suite.add_where("a_single_wave_ends_in_any_warp", Place::hopper, a_single_wave_ends_in_any_warp);
    suite.add_where("a_single_wave_changes_no_bit", Place::hopper, a_single_wave_changes_no_bit);
}

const CLUSTERS: [Cluster; 3] = [Cluster::Single, Cluster::SharingA, Cluster::SharingB];

fn check<T: Float>(
    rig: &Rig,
    op: impl Op<T, 2> + std::fmt::Debug,
    shape: [usize; 2],
    (width, cluster): (u32, Cluster),
) -> Outcome<Vec<T>> {
    let chooser = move |shape: &Shape, _| Tiling { atoms: 1, ..Tiling::new(shape, [128, width], 1, cluster) };
    with_chooser(chooser, || {
        let plan = op.plan(&rig.blank(shape, Placement::STRIDED))?;
        assert!(plan.launches[0].kernel.starts_with("single_wave"), "{plan}");
        rig.check(&op, shape, Placement::STRIDED)
    })
}

/// K has fewer steps than the second consumer lags by, just more, and more than there are stages.
fn every_width_has_a_single_wave<T: Float>(rig: &Rig) -> Outcome {
    for (index, width) in (16..=256).step_by(16).enumerate() {
        let [m, n, k] = [[120, 150][index % 2], 2 * width as usize - 8, [40, 192, 200, 840][index / 2 % 4]];
        let (x, weight) = (rig.random::<T, 2>([m, k], PACKED), rig.random([n, k], PACKED));
        let (op, bias) = (Linear::new(&x, &weight), rig.random([n], PACKED));
        let op = if index % 5 < 3 { op } else { op.alpha(0.5).bias(&bias) };
        check(rig, op, [m, n], (width, CLUSTERS[index % 3]))?;
    }
    Ok(())
}

/// A warp stages its output over its rows of the input, which the weight follows. In a cluster, one block has no tile.
fn a_single_wave_ends_in_any_warp(rig: &Rig) -> Outcome {
    let weight = rig.random::<bf16, 2>([248, 328], PACKED);
    for (index, m) in [3, 24, 56, 64, 65, 72, 104, 128].into_iter().enumerate() {
        let x = rig.random([m, 328], PACKED);
        check(rig, Linear::new(&x, &weight), [m, 248], (256, CLUSTERS[index % 3]))?;
    }
    Ok(())
}

/// Batch invariance relies on this.
fn a_single_wave_changes_no_bit(rig: &Rig) -> Outcome {
    let [m, n, k] = [130, 384, 328];
    let (x, weight) = (rig.random::<bf16, 2>([m, k], PACKED), rig.random([n, k], PACKED));
    let (bias, residual) = (rig.random([n], PACKED), rig.random([m, n], Placement::RAGGED));
    let plain = Linear::new(&x, &weight).alpha(0.05);
    for op in [plain, plain.bias(&bias).activation(Activation::Gelu), plain.residual(&residual)] {
        let general = with_tile([64, 64], || rig.check(&op, [m, n], PACKED))?;
        assert!(bits(&check(rig, op, [m, n], (192, Cluster::SharingB))?) == bits(&general));
    }
    Ok(())
}
