//! The model of Hopper's convolutions, of the products that [`many_rows`](super::many_rows) does not take, and of the
//! split under batch invariance.
//!
//! It was fitted to 394 products on an H100 and 253 on an H200. Its pick was on average 1.4% slower than the best on
//! the first, and 2.1% on the second. The least costs of an atom are estimates from single timings.

use super::{Load, Rates, gelu_microseconds, slowest};
use crate::ops::gemm::tiling::{Cluster, Memory, Shape, Tiling};

/// A split takes 3.2 µs alone, but between a model's other kernels it costs more.
pub(super) const RATES: Rates =
    Rates { memory: 29.3e3, lone_memory: 211e3, split_microseconds: 4.5, split: 7.52e3 };

/// Cycles are those of the tensor cores. The limits join in a 2-norm, so each rate is above the real one.
pub(super) fn microseconds(shape: &Shape, tiling: &Tiling, load: &Load, memory: f64) -> f64 {
    const CYCLES_A_MICROSECOND: f64 = 2420.0;
    /// The rate that the power limit allows when all the SMs multiply, and what a row past the edge counts for.
    const POWERED_CYCLES_A_MICROSECOND: f64 = 3210.0;
    const PADDING_SHARE: f64 = 0.25;
    /// The least cycles of a step, and of one pass through all the pipeline's stages.
    const STEP_CYCLES: f64 = 279.0;
    const PIPELINE_CYCLES: f64 = 3020.0;
    /// An epilogue's microseconds: fixed, for a whole tile of 128 × 256, and extra for a ragged last part.
    const EPILOGUE: [f64; 3] = [0.0536, 0.427, 0.269];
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
    /// An atom's four products wait for each other. That limits a few narrow tiles, which the fit did not have.
    const LEAST_ATOM_MICROSECONDS: f64 = 0.065;
    /// The same in a convolution, whose loader takes a step for each atom.
    const LEAST_CONVOLUTION_ATOM_MICROSECONDS: f64 = 0.16;

    let Load { sms, waves, atoms, rows, width, .. } = *load;
    let (m, n) = (shape.rows as f64, shape.columns as f64);
    let height = f64::from(tiling.rows);
    let merged = (m / height).ceil().min(16.0).powf(MERGING);
    let (loss, loaded_rows) = match tiling.cluster {
        Cluster::Single | Cluster::Large(_) => (0.0, rows + width * merged),
        Cluster::SharingA => {
            (WRONG_OPERAND_LOSSES[0] * n / (m + n), rows * MULTICAST_SHARES[0] + width * merged)
        }
        Cluster::SharingB => (WRONG_OPERAND_LOSSES[1] * m / (m + n), rows + width * MULTICAST_SHARES[1]),
    };
    let stages = Memory::new(shape, tiling).stages;
    let pipeline = PIPELINE_CYCLES / f64::from(tiling.atoms * stages);
    let atom_cycles = slowest(8, [height * width / 32.0, STEP_CYCLES / f64::from(tiling.atoms), pipeline]);
    let main_loop = atoms * atom_cycles / CYCLES_A_MICROSECOND * if waves == 1.0 { 1.0 + loss } else { 1.0 };

    let (is_whole, area) = (tiling.splits == 1, rows * width / 32768.0);
    let is_ragged = is_whole && !tiling.width.is_multiple_of(64);
    let stores = EPILOGUE[0] + EPILOGUE[1] * area + if is_ragged { EPILOGUE[2] } else { 0.0 };
    let epilogues = waves * stores + gelu_microseconds(shape, tiling, load);

    let least =
        if shape.is_convolution { LEAST_CONVOLUTION_ATOM_MICROSECONDS } else { LEAST_ATOM_MICROSECONDS };
    let l2 = waves * atoms * 128.0 * loaded_rows / L2_RATE;
    let powered_rows = m + PADDING_SHARE * ((m / 64.0).ceil() * 64.0 - m);
    let atoms_per_sm = shape.matrices() as f64 * shape.atoms() as f64 / sms;
    let power =
        atoms_per_sm * powered_rows * (n / width).ceil() * width / 32.0 / POWERED_CYCLES_A_MICROSECOND;
    let cluster =
        CLUSTER_MICROSECONDS[0] + if tiling.rows == 64 { CLUSTER_MICROSECONDS[1] * atoms } else { 0.0 };
    slowest(2, [waves * main_loop + epilogues, l2, memory, power]).max(waves * atoms * least)
        + if tiling.cluster == Cluster::Single { 0.0 } else { cluster }
}
