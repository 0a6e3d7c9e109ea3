//! How long a tiling takes: a model of waves and traffic.
//!
//! Hopper's constants were fitted to timings from the `tilings` example of `ferrokern-bench`, of 394 products on an
//! H100 and 253 on an H200, so as to rank one product's tilings rightly. The fit's pick was on average 1.4% slower than
//! the best on the first, and 2.1% on the second. The costs of GELU and of an atom are estimates from single timings.
//! Rates are for one SM, so other GPUs scale with their number of SMs.

use ferrokern_kernels::gemm::sm90::CONSUMER_ROWS;

use super::shape::{Deferral, Family, Shape};
use super::tiles::{Cluster, MIN_STAGES, Memory, Tiling};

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

/// A split takes 3.2 µs alone, but between a model's other kernels it costs more.
const HOPPER: Rates = Rates { memory: 29.3e3, lone_memory: 211e3, split_microseconds: 4.5, split: 7.52e3 };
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
        let matrices = shape.matrices() as f64;
        let load = Load {
            sms: f64::from(shape.sm_count),
            blocks: self.tiles(shape) as f64,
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

/// Cycles are those of the tensor cores. The limits join in a 2-norm, so each rate is above the real one.
fn hopper(shape: &Shape, tiling: &Tiling, load: &Load, memory: f64) -> f64 {
    const CYCLES_A_MICROSECOND: f64 = 2420.0;
    /// The rate that the power limit allows when all the SMs multiply, and what a row past the edge counts for.
    const POWERED_CYCLES_A_MICROSECOND: f64 = 3210.0;
    const PADDING_SHARE: f64 = 0.25;
    /// The least cycles of a step, and of one pass through all the pipeline's stages.
    const STEP_CYCLES: f64 = 279.0;
    const PIPELINE_CYCLES: f64 = 3020.0;
    /// An epilogue's microseconds: fixed, for a whole tile of 128 × 256, and extra for a ragged last part.
    const EPILOGUE: [f64; 3] = [0.0536, 0.427, 0.269];
    /// Such a tile with swapped operands, which TMA does not store, and what GELU adds to either.
    const SWAPPED_MICROSECONDS: f64 = 2.08;
    const GELU_MICROSECONDS: f64 = 2.4;
    /// Bytes a microsecond that an SM loads from L2, and the shares of them that a multicast A and B still cost.
    const L2_RATE: f64 = 126e3;
    const MULTICAST_SHARES: [f64; 2] = [0.687, 0.565];
    /// L2 also merges the reads of blocks that follow each other down a column. B's share falls by this power of them.
    const MERGING: f64 = -0.0982;
    /// What a cluster costs: once, and for each atom of a tile that has one consumer.
    const CLUSTER_MICROSECONDS: [f64; 2] = [0.127, 0.00351];
    /// What a single wave loses if its clusters multicast A or B where that is the smaller operand, which separates the
    /// blocks that read the same part of the larger one.
    const WRONG_OPERAND_LOSSES: [f64; 2] = [0.265, 0.081];
    /// The microseconds that the kernel for a single wave saves, and what its tiles of under 96 columns lose if they
    /// multicast A. Both were fitted afterwards, to 67 products with rows for both consumers, on an H100.
    const SINGLE_WAVE_GAIN: f64 = 0.6;
    const NARROW_MULTICAST_LOSS: f64 = 0.06;
    /// The share of memory's peak rate that the three stages of the tallest tiles reach, on an H100.
    const SHALLOW_MEMORY_SHARE: f64 = 0.77;
    /// An atom's four products wait for each other. That limits a few narrow tiles, which the fit did not have.
    const LEAST_ATOM_MICROSECONDS: f64 = 0.065;
    /// The same in a convolution, whose loader takes a step for each atom.
    const LEAST_CONVOLUTION_ATOM_MICROSECONDS: f64 = 0.16;

    let Load { sms, blocks, atoms, rows, width } = *load;
    let (m, n) = (shape.rows as f64, shape.columns as f64);
    let height = f64::from(if tiling.is_swapped { tiling.height(shape) } else { tiling.rows });
    let merged = (m / height).ceil().min(16.0).powf(MERGING);
    let (loss, loaded_rows) = match tiling.cluster {
        Cluster::Single => (0.0, rows + width * merged),
        Cluster::SharingA => {
            (WRONG_OPERAND_LOSSES[0] * n / (m + n), rows * MULTICAST_SHARES[0] + width * merged)
        }
        Cluster::SharingB => (WRONG_OPERAND_LOSSES[1] * m / (m + n), rows + width * MULTICAST_SHARES[1]),
    };
    let stages = Memory::new(shape, tiling).stages;
    let pipeline = PIPELINE_CYCLES / f64::from(tiling.atoms * stages);
    let atom_cycles = slowest(8, [height * width / 32.0, STEP_CYCLES / f64::from(tiling.atoms), pipeline]);
    let waves = (blocks / sms).ceil();
    let main_loop = atoms * atom_cycles / CYCLES_A_MICROSECOND * if waves == 1.0 { 1.0 + loss } else { 1.0 };

    let (is_whole, area) = (tiling.splits == 1, rows * width / 32768.0);
    let is_ragged = is_whole && !tiling.width.is_multiple_of(64);
    let whole_tile = if tiling.is_swapped { SWAPPED_MICROSECONDS } else { EPILOGUE[1] };
    let stores = EPILOGUE[0] + whole_tile * area + if is_ragged { EPILOGUE[2] } else { 0.0 };
    let gelu = if is_whole && shape.deferral == Deferral::Gelu { GELU_MICROSECONDS * area } else { 0.0 };
    let epilogues = waves * stores + gelu * if tiling.defers(shape) { 1.0 } else { waves };

    let least =
        if shape.is_convolution { LEAST_CONVOLUTION_ATOM_MICROSECONDS } else { LEAST_ATOM_MICROSECONDS };
    let l2 = waves * atoms * 128.0 * loaded_rows / L2_RATE;
    let grain = if tiling.is_swapped { height } else { 64.0 };
    let powered_rows = m + PADDING_SHARE * ((m / grain).ceil() * grain - m);
    let atoms_per_sm = shape.matrices() as f64 * shape.atoms() as f64 / sms;
    let power =
        atoms_per_sm * powered_rows * (n / width).ceil() * width / 32.0 / POWERED_CYCLES_A_MICROSECOND;
    let cluster =
        CLUSTER_MICROSECONDS[0] + if tiling.rows == 64 { CLUSTER_MICROSECONDS[1] * atoms } else { 0.0 };
    let time = slowest(2, [waves * main_loop + epilogues, l2, memory, power]).max(waves * atoms * least)
        + if tiling.cluster == Cluster::Single { 0.0 } else { cluster };
    if tiling.is_single_wave(shape) && shape.rows > CONSUMER_ROWS as usize {
        let loses = tiling.cluster == Cluster::SharingA && tiling.width < 96;
        // The model leaves out what every launch costs, so the gain could outweigh a tiny product's whole time.
        (time - SINGLE_WAVE_GAIN).max(time / 2.0) * if loses { 1.0 + NARROW_MULTICAST_LOSS } else { 1.0 }
    } else if tiling.is_swapped && stages < MIN_STAGES {
        let bytes = 2.0 * shape.matrices() as f64 * ((m + n) * shape.k as f64 + m * n);
        time.max(1e6 * bytes / (SHALLOW_MEMORY_SHARE * shape.memory_bytes_per_second as f64))
    } else {
        time
    }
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
