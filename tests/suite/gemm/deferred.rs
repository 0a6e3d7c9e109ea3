//! Hopper's products of several waves, whose blocks store each tile during their next one.

use ferrokern::conformance::{Cluster, Shape, Tiling, with_chooser};
use ferrokern::{Activation, Float, Linear, MatMul, Op, bf16, f16};

use super::PACKED;
use crate::support::{Outcome, Place, Placement, Rig, Suite, bits};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, every_width_is_deferred, Place::hopper; f16 bf16);
    for_floats!(suite, gelu_is_deferred, Place::hopper; f16 bf16);
    suite.add_where("a_deferred_epilogue_changes_no_bit", Place::hopper, a_deferred_epilogue_changes_no_bit);
}

/// Columns for a little over one wave of tiles of `width`, if there are two rows of them. The last is ragged.
fn columns(rig: &Rig, width: u32) -> usize {
    (rig.device.properties().sm_count as usize / 2 + 1) * width as usize - 40
}

fn in_tiles<U>(width: u32, cluster: Cluster, work: impl FnOnce() -> U) -> U {
    with_chooser(move |shape: &Shape, _| Tiling::new(shape, [128, width], 1, cluster), work)
}

fn check<T: Float, const R: usize>(
    rig: &Rig,
    op: impl Op<T, R> + std::fmt::Debug,
    shape: [usize; R],
) -> Outcome<Vec<T>> {
    let plan = op.plan(&rig.blank(shape, Placement::STRIDED))?;
    assert!(plan.launches[0].kernel.starts_with("deferred"), "{plan}");
    rig.check(&op, shape, Placement::STRIDED)
}

/// The tiles are of 80 and 112 rows, and K has fewer and more steps than they have parts.
fn every_width_is_deferred<T: Float>(rig: &Rig) -> Outcome {
    for (index, width) in (128..=256).step_by(16).enumerate() {
        let ([m, k], n) = ([[130, 72], [200, 328]][index % 2], columns(rig, width));
        let cluster = [Cluster::Single, Cluster::SharingA, Cluster::SharingB][index % 3];
        let (x, weight) = (rig.random::<T, 2>([m, k], PACKED), rig.random([n, k], PACKED));
        let (op, bias) = (Linear::new(&x, &weight), rig.random([n], PACKED));
        in_tiles(width, cluster, || {
            check(rig, if index < 5 { op } else { op.alpha(0.5).bias(&bias) }, [m, n])
        })?;
        if width.is_multiple_of(64) {
            let (a, b) = (rig.random::<T, 3>([2, 72, k], PACKED), rig.random([2, k, n], PACKED));
            in_tiles(width, cluster, || check(rig, MatMul::new(&a, &b), [2, 72, n]))?;
        }
    }
    Ok(())
}

/// K has just as many steps as a tile has strips, and more.
fn gelu_is_deferred<T: Float>(rig: &Rig) -> Outcome {
    let n = columns(rig, 192);
    for (activation, k, cluster) in
        [(Activation::Gelu, 712, Cluster::SharingA), (Activation::GeluTanh, 896, Cluster::SharingB)]
    {
        let (x, weight) = (rig.random::<T, 2>([130, k], PACKED), rig.random([n, k], PACKED));
        let (op, bias) = (Linear::new(&x, &weight).activation(activation), rig.random([n], PACKED));
        let op = if k > 768 { op.alpha(0.05).bias(&bias) } else { op };
        in_tiles(192, cluster, || check(rig, op, [130, n]))?;
    }
    Ok(())
}

/// Batch invariance relies on this.
fn a_deferred_epilogue_changes_no_bit(rig: &Rig) -> Outcome {
    let n = columns(rig, 192);
    let (x, weight) = (rig.random::<bf16, 2>([130, 768], PACKED), rig.random([n, 768], PACKED));
    let bias = rig.random([n], PACKED);
    for activation in [Activation::Identity, Activation::GeluTanh] {
        let op = Linear::new(&x, &weight).alpha(0.03).bias(&bias).activation(activation);
        let deferred = in_tiles(192, Cluster::Single, || check(rig, op, [130, n]))?;
        let at_once = in_tiles(64, Cluster::Single, || rig.check(&op, [130, n], PACKED))?;
        assert!(bits(&deferred) == bits(&at_once));
    }
    Ok(())
}
