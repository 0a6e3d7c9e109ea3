//! How long a tiling takes: a model of waves and traffic.
//!
//! Its constants were fitted to timings on an H200 from the `tilings` example of `ferrokern-bench`, so as to
//! rank one product's tilings rightly. Rates are for one SM, so other GPUs scale with their number of SMs.

use super::tiling::{Cluster, Family, Shape, Tiling};

/// Bytes a microsecond from memory, with every SM loading.
const MEMORY_RATE: f64 = 31.7e3;
/// The same for an SM that has the memory to itself.
const LONE_MEMORY_RATE: f64 = 111e3;
/// What the second kernel of a split product takes to start and end.
const SPLIT_MICROSECONDS: f64 = 1.94;
/// Bytes a microsecond of partial sums that it adds up.
const SPLIT_RATE: f64 = 20.7e3;

/// A tiling's work, in floating point.
struct Load {
    sms: f64,
    blocks: f64,
    /// Slabs of depth in a block's tile.
    slabs: f64,
    /// Rows of A in a tile that exist.
    rows: f64,
    width: f64,
}

pub fn microseconds(shape: &Shape, tiling: &Tiling) -> f64 {
    let [down, across] = tiling.grid(shape);
    let load = Load {
        sms: f64::from(shape.sm_count),
        blocks: shape.batches as f64
            * down as f64
            * across as f64
            * f64::from(tiling.splits * tiling.cluster.blocks()),
        slabs: tiling.steps(shape).div_ceil(tiling.splits as usize) as f64 * f64::from(tiling.slabs),
        rows: shape.rows.min(tiling.rows as usize) as f64,
        width: f64::from(tiling.width),
    };
    let operand_bytes = shape.batches as f64
        * (shape.rows + shape.columns) as f64
        * shape.depth as f64
        * f64::from(shape.element_bytes);
    let busy_sms = load.blocks / (load.blocks / load.sms).ceil();
    let memory = operand_bytes / (MEMORY_RATE * load.sms).min(LONE_MEMORY_RATE * busy_sms);
    let products = if shape.family == Family::Hopper {
        hopper(shape, tiling, &load, memory)
    } else {
        portable(shape, tiling, &load, memory)
    };
    let partial_bytes = f64::from(tiling.splits) * shape.partial_bytes() as f64;
    products
        + if tiling.splits > 1 { SPLIT_MICROSECONDS + partial_bytes / (SPLIT_RATE * load.sms) } else { 0.0 }
}

/// The largest of `limits`, and more the closer the others come to it. A higher `sharpness` ignores them more.
fn slowest<const N: usize>(sharpness: i32, limits: [f64; N]) -> f64 {
    limits.iter().map(|limit| limit.powi(sharpness)).sum::<f64>().powf(f64::from(sharpness).recip())
}

fn hopper(shape: &Shape, tiling: &Tiling, load: &Load, memory: f64) -> f64 {
    const CYCLES_A_MICROSECOND: f64 = 2097.0;
    /// Cycles of shared memory for each row that is loaded into it, or that a product reads from it.
    const ROW_CYCLES: f64 = 0.733;
    /// The least cycles of a step.
    const STEP_CYCLES: f64 = 270.0;
    /// With all its SMs multiplying, the GPU has the power for only this many cycles a microsecond.
    const POWERED_CYCLES: f64 = 2500.0;
    /// An epilogue's microseconds: to begin with, for a whole tile of 128 × 256, and for a ragged last part.
    const EPILOGUE: [f64; 3] = [0.5, 2.76, 0.16];
    const CLUSTER_MICROSECONDS: f64 = 0.13;
    /// Bytes a microsecond from L2, and the share of them that an operand still costs when it is multicast.
    const L2: [f64; 2] = [183e3, 0.9];
    const SHARPNESS: i32 = 2;

    let Load { sms, blocks, slabs, rows, width } = *load;
    let consumers = f64::from(tiling.rows) / 64.0;
    let shared_memory = ROW_CYCLES * (rows + width + consumers * (64.0 + width));
    let slab_cycles =
        slowest(8, [consumers * 2.0 * width, shared_memory, STEP_CYCLES / f64::from(tiling.slabs)]);
    let is_ragged = tiling.splits == 1 && !tiling.width.is_multiple_of(64);
    let epilogue =
        EPILOGUE[0] + EPILOGUE[1] * rows * width / 32768.0 + if is_ragged { EPILOGUE[2] } else { 0.0 };
    let waves = (blocks / sms).ceil() * (slabs * slab_cycles / CYCLES_A_MICROSECOND + epilogue);

    let (down, across) = (
        shape.rows.div_ceil(tiling.rows as usize) as f64,
        shape.columns.div_ceil(tiling.width as usize) as f64,
    );
    let slabs_per_sm = shape.batches as f64 * shape.slabs() as f64 / sms;
    let share = |cluster: Cluster| if tiling.cluster == cluster { L2[1] } else { 1.0 };
    let l2_rows = shape.rows as f64 * across * share(Cluster::SharingA)
        + shape.columns as f64 * down * share(Cluster::SharingB);
    let power = slabs_per_sm * shape.rows.div_ceil(64) as f64 * across * 2.0 * width / POWERED_CYCLES;
    let cluster = CLUSTER_MICROSECONDS * f64::from(tiling.cluster.blocks());
    slowest(SHARPNESS, [waves, slabs_per_sm * l2_rows * 128.0 / L2[0], memory, power]) + cluster
}

fn portable(shape: &Shape, tiling: &Tiling, load: &Load, memory: f64) -> f64 {
    // Microseconds of a step for each block on the SM, and those that the blocks share; then of a tile's start
    // and end; then the blocks that an SM's registers hold.
    let (own, common, ends, most) = match (shape.family == Family::Exact, tiling.rows) {
        (false, 128) => (0.5, 0.3, 4.0, 2),
        (false, 64) => (0.3, 0.35, 3.0, 2),
        (false, _) => (0.17, 0.3, 2.0, 3),
        (true, 128) => (2.7, 0.7, 4.0, 2),
        (true, 64) => (1.5, 0.6, 3.0, 2),
        (true, _) => (0.7, 0.45, 2.0, 3),
    };
    let resident =
        (shape.shared_bytes / tiling.portable_kernel(shape).variants()[0].shared_bytes).clamp(1, most);
    let per_sm = (load.blocks / load.sms).ceil();
    let rounds = (per_sm / f64::from(resident)).ceil();
    slowest(4, [load.slabs * (per_sm * own + rounds * common) + rounds * ends, memory])
}
