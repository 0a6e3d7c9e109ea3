//! How long a tiling takes: a model of waves and traffic.
//!
//! Hopper's constants were fitted to timings from the `tilings` example of `ferrokern-bench`, of 253 products on an
//! H100 and an H200, so as to rank one product's tilings rightly. The fit's pick was on average 2% slower than the
//! best. The costs of GELU, of a deferred epilogue and of an atom are estimates from single timings. Rates are for one
//! SM, so other GPUs scale with their number of SMs.

use super::shape::{Deferral, Family, Shape};
use super::tiles::{Cluster, Memory, Tiling};

/// The constants that every family's model has.
struct Rates {
    /// Bytes a microsecond from memory, with every SM loading.
    memory: f64,
    /// The same for an SM that has the memory to itself.
    lone_memory: f64,
    /// What the second kernel of a split product costs, and the bytes a microsecond of partial sums that it adds up.
    split_microseconds: f64,
    split: f64,
}

/// The fit gives a split 3.2 µs, but between a model's other kernels it costs more.
const HOPPER: Rates = Rates { memory: 48.2e3, lone_memory: 247e3, split_microseconds: 4.5, split: 8.57e3 };
const PORTABLE: Rates = Rates { memory: 32.2e3, lone_memory: 167e3, split_microseconds: 3.6, split: 16.6e3 };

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
            rows: shape.rows.min(self.height(shape) as usize) as f64,
            width: f64::from(self.width),
        };
        let elements = matrices * (shape.rows + shape.columns) as f64 * shape.k as f64;
        let busy_sms = load.blocks / (load.blocks / load.sms).ceil();
        let is_hopper = shape.family == Family::Hopper;
        let rates = if is_hopper { HOPPER } else { PORTABLE };
        let rate = (rates.memory * load.sms).min(rates.lone_memory * busy_sms);
        let model = if is_hopper { hopper } else { portable };
        let products = model(shape, self, &load, elements * f64::from(shape.element_bytes) / rate);
        let reduction = f64::from(self.splits) * shape.partial_bytes() as f64 / (rates.split * load.sms);
        products + if self.splits > 1 { rates.split_microseconds + reduction } else { 0.0 }
    }
}

/// A smooth maximum of `limits`: their p-norm, with `sharpness` as p.
fn slowest<const N: usize>(sharpness: i32, limits: [f64; N]) -> f64 {
    limits.iter().map(|limit| limit.powi(sharpness)).sum::<f64>().powf(f64::from(sharpness).recip())
}

/// Cycles are those of the tensor cores. The fit adds up limits that really overlap, so each rate is far above the
/// real one.
fn hopper(shape: &Shape, tiling: &Tiling, load: &Load, memory: f64) -> f64 {
    const CYCLES_A_MICROSECOND: f64 = 4560.0;
    /// The rate that the power limit allows when all the SMs multiply.
    const POWERED_CYCLES_A_MICROSECOND: f64 = 6150.0;
    /// The least cycles of a step, and of one pass through all the pipeline's stages.
    const STEP_CYCLES: f64 = 144.0;
    const PIPELINE_CYCLES: f64 = 2950.0;
    /// An epilogue's microseconds: fixed, for a whole tile of 128 × 256, and extra for a ragged last part.
    const EPILOGUE: [f64; 3] = [0.189, 0.811, 0.185];
    /// What GELU adds to such a tile, and the share of an epilogue that still counts if it is deferred.
    const GELU_MICROSECONDS: f64 = 2.4;
    const DEFERRED_SHARE: f64 = 0.5;
    /// Bytes a microsecond that an SM loads from L2, and the shares of them that a multicast A and B still cost.
    const L2_RATE: f64 = 273e3;
    const MULTICAST_SHARES: [f64; 2] = [0.69, 0.453];
    /// L2 also merges the reads of blocks that follow each other down a column. B's share falls by this power of them.
    const MERGING: f64 = -0.206;
    /// What a cluster costs: once, and for each atom of a tile that has one consumer.
    const CLUSTER_MICROSECONDS: [f64; 2] = [0.121, 0.0046];
    /// What a single wave loses if its clusters multicast the smaller operand, which separates the blocks that read
    /// the same part of the larger one.
    const WRONG_OPERAND_LOSS: f64 = 0.234;
    /// An atom's four products wait for each other. That limits a few narrow tiles, which the fit did not have.
    const LEAST_ATOM_MICROSECONDS: f64 = 0.065;
    /// The same in a convolution, whose loader takes a step for each atom.
    const LEAST_CONVOLUTION_ATOM_MICROSECONDS: f64 = 0.16;

    let Load { sms, blocks, atoms, rows, width } = *load;
    let (m, n, consumers) = (shape.rows as f64, shape.columns as f64, f64::from(tiling.rows) / 64.0);
    let merged = (m / f64::from(tiling.rows)).ceil().min(16.0).powf(MERGING);
    let (unshared, loaded_rows) = match tiling.cluster {
        Cluster::Single => (0.0, rows + width * merged),
        Cluster::SharingA => (n / (m + n), rows * MULTICAST_SHARES[0] + width * merged),
        Cluster::SharingB => (m / (m + n), rows + width * MULTICAST_SHARES[1]),
    };
    let pipeline = PIPELINE_CYCLES / f64::from(tiling.atoms * Memory::new(shape, tiling).stages);
    let atom_cycles = slowest(8, [consumers * 2.0 * width, STEP_CYCLES / f64::from(tiling.atoms), pipeline]);
    let waves = (blocks / sms).ceil();
    let main_loop = atoms * atom_cycles / CYCLES_A_MICROSECOND
        * if waves == 1.0 { 1.0 + WRONG_OPERAND_LOSS * unshared } else { 1.0 };

    let (is_whole, area) = (tiling.splits == 1, rows * width / 32768.0);
    let is_ragged = is_whole && !tiling.width.is_multiple_of(64);
    let stores = EPILOGUE[0] + EPILOGUE[1] * area + if is_ragged { EPILOGUE[2] } else { 0.0 };
    let gelu = if is_whole && shape.deferral == Deferral::Gelu { GELU_MICROSECONDS * area } else { 0.0 };
    let epilogues = stores
        + gelu
        + (waves - 1.0) * if tiling.defers(shape) { DEFERRED_SHARE * stores } else { stores + gelu };

    let least =
        if shape.is_convolution { LEAST_CONVOLUTION_ATOM_MICROSECONDS } else { LEAST_ATOM_MICROSECONDS };
    let l2 = waves * atoms * 128.0 * loaded_rows / L2_RATE;
    let atoms_per_sm = shape.matrices() as f64 * shape.atoms() as f64 / sms;
    let power =
        atoms_per_sm * (m / 64.0).ceil() * (n / width).ceil() * 2.0 * width / POWERED_CYCLES_A_MICROSECOND;
    let cluster =
        CLUSTER_MICROSECONDS[0] + if consumers == 1.0 { CLUSTER_MICROSECONDS[1] * atoms } else { 0.0 };
    (waves * main_loop + epilogues + l2 + memory + power).max(waves * atoms * least)
        + if tiling.cluster == Cluster::Single { 0.0 } else { cluster }
}

fn portable(shape: &Shape, tiling: &Tiling, load: &Load, memory: f64) -> f64 {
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
    let per_sm = (load.blocks / load.sms).ceil();
    let rounds = (per_sm / f64::from(resident)).ceil();
    slowest(4, [load.atoms * (per_sm * own + rounds * common) + rounds * ends, memory])
}
