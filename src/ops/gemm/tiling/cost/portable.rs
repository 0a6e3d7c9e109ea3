//! The model of the portable kernels.

use super::{Load, Rates, slowest};
use crate::ops::gemm::tiling::{Family, Shape, Tiling};

pub(super) const RATES: Rates =
    Rates { memory: 32.2e3, lone_memory: 167e3, split_microseconds: 3.6, split: 16.6e3 };

pub(super) fn microseconds(shape: &Shape, tiling: &Tiling, load: &Load, memory: f64) -> f64 {
    // `own` is the microseconds of a step for each block on the SM, and `common` those that resident blocks overlap.
    // `ends` is a tile's prologue and epilogue. `most` is the blocks that an SM's registers hold.
    let (own, common, ends, most) = match (shape.family == Family::Exact, tiling.rows) {
        // These are from an H100.
        _ if tiling.is_wide() => (0.9, 0.125, 4.6, 1),
        (false, 128) if shape.can_load_ahead => (0.5, 0.07, 4.0, 2),
        (false, 128) => (0.5, 0.3, 4.0, 2),
        (false, 96) => (0.4, 0.32, 3.5, 2),
        (false, 64) => (0.3, 0.35, 3.0, 2),
        (false, _) => (0.17, 0.3, 2.0, 3),
        (true, 128) => (2.7, 0.7, 4.0, 2),
        (true, 64) => (1.5, 0.6, 3.0, 2),
        (true, _) => (0.7, 0.45, 2.0, 3),
    };
    let resident =
        (shape.shared_bytes / tiling.portable_kernel(shape).variants()[0].shared_bytes).clamp(1, most);
    let per_sm = load.waves;
    let rounds = (per_sm / f64::from(resident)).ceil();
    slowest(4, [load.atoms * (per_sm * own + rounds * common) + rounds * ends, memory])
}
