//! How long a tiling takes: a model of waves and traffic.
//!
//! Its constants were fitted to timings on an H200 from the `tilings` example of `ferrokern-bench`, so as to rank one
//! product's tilings rightly. The fit's pick was on average 1% slower than the best. Constants that name an H100 were
//! set from its timings. Rates are for one SM, so other GPUs scale with their number of SMs.

use super::shape::{Family, Shape};
use super::tiles::{Cluster, Memory, Tiling};

/// Bytes a microsecond from memory, with every SM loading.
const MEMORY_RATE: f64 = 32.2e3;
/// The same for an SM that has the memory to itself.
const LONE_MEMORY_RATE: f64 = 167e3;
/// What the second kernel of a split product costs. The fit gave 1.6, but on an H100 it takes up to 3 between a model's
/// other kernels, and splits lose near ties.
const SPLIT_MICROSECONDS: f64 = 3.6;
/// Bytes a microsecond of partial sums that it adds up.
const SPLIT_RATE: f64 = 16.6e3;

/// A tiling's work, in floating point.
struct Load {
    sms: f64,
    blocks: f64,
    /// Atoms of K in a block's tile.
    atoms: f64,
    /// Rows of A in a tile that exist.
    rows: f64,
    width: f64,
}

impl Tiling {
    /// The time that the cost model expects, in microseconds.
    pub fn cost(&self, shape: &Shape) -> f64 {
        let ([down, across], matrices) = (self.grid(shape), shape.matrices() as f64);
        let load = Load {
            sms: f64::from(shape.sm_count),
            blocks: matrices * down as f64 * across as f64 * f64::from(self.splits * self.cluster.blocks()),
            atoms: self.steps(shape).div_ceil(self.splits as usize) as f64 * f64::from(self.atoms),
            rows: shape.rows.min(self.rows as usize) as f64,
            width: f64::from(self.width),
        };
        let elements = matrices * (shape.rows + shape.columns) as f64 * shape.k as f64;
        let busy_sms = load.blocks / (load.blocks / load.sms).ceil();
        let rate = (MEMORY_RATE * load.sms).min(LONE_MEMORY_RATE * busy_sms);
        let model = if shape.family == Family::Hopper { hopper } else { portable };
        let products = model(shape, self, &load, elements * f64::from(shape.element_bytes) / rate);
        let reduction = f64::from(self.splits) * shape.partial_bytes() as f64 / (SPLIT_RATE * load.sms);
        products + if self.splits > 1 { SPLIT_MICROSECONDS + reduction } else { 0.0 }
    }
}

/// A smooth maximum of `limits`: their p-norm, with `sharpness` as p.
fn slowest<const N: usize>(sharpness: i32, limits: [f64; N]) -> f64 {
    limits.iter().map(|limit| limit.powi(sharpness)).sum::<f64>().powf(f64::from(sharpness).recip())
}

/// Cycles are those of the tensor cores. The limits overlap in [`slowest`], so each rate is above the real one.
fn hopper(shape: &Shape, tiling: &Tiling, load: &Load, memory: f64) -> f64 {
    const CYCLES_A_MICROSECOND: f64 = 2303.0;
    /// The rate that the power limit allows when all the SMs multiply.
    const POWERED_CYCLES_A_MICROSECOND: f64 = 2938.0;
    /// Cycles of shared memory for each row that is loaded into it, or that a product reads from it.
    const ROW_CYCLES: f64 = 0.7;
    /// The least cycles of a step, and of one pass through all the pipeline's stages.
    const STEP_CYCLES: f64 = 287.0;
    const PIPELINE_CYCLES: f64 = 1833.0;
    /// An epilogue's microseconds: fixed, for a whole tile of 128 × 256, and extra for a ragged last part.
    const EPILOGUE: [f64; 3] = [0.38, 2.74, 0.124];
    /// Bytes a microsecond from L2.
    const L2_RATE: f64 = 185.6e3;
    /// L2 merges the reads of neighbouring SMs anyway, so a multicast operand still costs most of its traffic.
    const MULTICAST_SHARE: f64 = 0.943;
    const CLUSTER_MICROSECONDS: f64 = 0.053;
    /// What a single wave loses if its clusters multicast the smaller operand, which separates the blocks that read
    /// the same part of the larger one.
    const WRONG_OPERAND_LOSS: f64 = 0.081;

    let Load { sms, blocks, atoms, rows, width } = *load;
    let (m, n, consumers) = (shape.rows as f64, shape.columns as f64, f64::from(tiling.rows) / 64.0);
    let (unshared, l2_shares) = match tiling.cluster {
        Cluster::Single => (0.0, [1.0, 1.0]),
        Cluster::SharingA => (n / (m + n), [MULTICAST_SHARE, 1.0]),
        Cluster::SharingB => (m / (m + n), [1.0, MULTICAST_SHARE]),
    };
    let shared_memory = ROW_CYCLES * (rows + width + consumers * (64.0 + width));
    let pipeline = PIPELINE_CYCLES / f64::from(tiling.atoms * Memory::new(shape, tiling).stages);
    let step = STEP_CYCLES / f64::from(tiling.atoms);
    let atom_cycles = slowest(8, [consumers * 2.0 * width, shared_memory, step, pipeline]);
    let waves = (blocks / sms).ceil();
    let main_loop = atoms * atom_cycles / CYCLES_A_MICROSECOND
        * if waves == 1.0 { 1.0 + WRONG_OPERAND_LOSS * unshared } else { 1.0 };
    let is_ragged = tiling.splits == 1 && !tiling.width.is_multiple_of(64);
    let epilogue =
        EPILOGUE[0] + EPILOGUE[1] * rows * width / 32768.0 + if is_ragged { EPILOGUE[2] } else { 0.0 };

    let (down, across) = ((m / f64::from(tiling.rows)).ceil(), (n / width).ceil());
    let atoms_per_sm = shape.matrices() as f64 * shape.atoms() as f64 / sms;
    let l2 = atoms_per_sm * 128.0 * (m * across * l2_shares[0] + n * down * l2_shares[1]) / L2_RATE;
    let power = atoms_per_sm * (m / 64.0).ceil() * across * 2.0 * width / POWERED_CYCLES_A_MICROSECOND;
    slowest(2, [waves * (main_loop + epilogue), l2, memory, power])
        + CLUSTER_MICROSECONDS * f64::from(tiling.cluster.blocks())
}

fn portable(shape: &Shape, tiling: &Tiling, load: &Load, memory: f64) -> f64 {
    // `own` is the microseconds of a step for each block on the SM, and `common` those that resident blocks overlap.
    // `ends` is a tile's prologue and epilogue. `most` is the blocks that an SM's registers hold.
    let (own, common, ends, most) = match (shape.family == Family::Exact, tiling.rows) {
        // These are from an H100.
        _ if tiling.is_wide() => (0.9, 0.125, 6.2, 1),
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
    let per_sm = (load.blocks / load.sms).ceil();
    let rounds = (per_sm / f64::from(resident)).ceil();
    slowest(4, [load.atoms * (per_sm * own + rounds * common) + rounds * ends, memory])
}
