//! The model of Hopper's K-major products of 16 bits with more than 64 rows, which choose among the most kernels.
//!
//! It was fitted to 332 products on an H100 and 303 on an H200. On each, its pick was on average 0.9% slower than the
//! best, and in one product of 40 over 5% slower. Most of those have narrow tiles, which L2 limits.

use ferrokern_kernels::gemm::sm90::CONSUMER_ROWS;

use super::{Load, Rates, gelu_microseconds, slowest};
use crate::ops::gemm::tiling::{Cluster, HALF_AN_SM, Memory, Shape, Tiling};

pub(super) fn rates(shape: &Shape) -> Rates {
    Rates { memory: peak_rate(shape), lone_memory: 58.9e3, split_microseconds: 2.37, split: 13.9e3 }
}

/// An SM's share of memory's bytes a microsecond. The floor, below any Hopper's, is for a driver that reports no clock.
fn peak_rate(shape: &Shape) -> f64 {
    (shape.memory_bytes_per_second as f64 / 1e6 / f64::from(shape.sm_count)).max(10e3)
}

/// What the limits of a tiling depend on, besides its [`Load`].
struct Layout {
    /// The mean rows of a tile, and the rows of `wgmma`'s A operand in one.
    rows: f64,
    left_rows: u32,
    /// Rows and columns of blocks in a cluster.
    cluster: [u32; 2],
    /// The clusters that read the same part of B.
    readers: f64,
    stages: f64,
}

pub(super) fn microseconds(shape: &Shape, tiling: &Tiling, load: &Load, memory: f64) -> f64 {
    /// A tile's start and end, and what a swapped one of 128 × 256 adds, since TMA does not store it.
    const TILE: [f64; 2] = [1.37, 1.43];
    /// What a cluster costs: once, and for each atom of a tile of 64 rows that is not swapped.
    const CLUSTER: [f64; 2] = [0.0859, 0.00228];
    /// What the kernel for a single wave saves, and a block that leaves half of its SM to the next kernel.
    const SINGLE_WAVE_GAIN: f64 = 0.487;
    const HALF_SM_GAIN: f64 = 0.253;
    /// The shares by which memory is slower: over the atoms in the pipeline, if B is read again, and if it is not
    /// multicast.
    const SHALLOW_LOSS: f64 = 0.618;
    const REREAD_LOSS: f64 = 0.06;
    const UNSHARED_LOSS: f64 = 0.076;

    let (down, cluster) = (shape.rows.div_ceil(tiling.height(shape) as usize), tiling.cluster.shape());
    let (m, n, k) = (shape.rows as f64, shape.columns as f64, shape.k as f64);
    let layout = &Layout {
        rows: m / down as f64,
        left_rows: if tiling.is_swapped { tiling.width } else { tiling.rows },
        cluster,
        readers: down.div_ceil(cluster[0] as usize) as f64,
        stages: f64::from(Memory::new(shape, tiling).stages),
    };
    let stores = only_if(tiling.is_swapped, TILE[1] * layout.rows * load.width / 32768.0);
    let tile = load.atoms * atom_microseconds(shape, tiling, load, layout) + TILE[0] + stores;
    let memory_loss = SHALLOW_LOSS / (layout.stages * f64::from(tiling.atoms))
        + only_if(layout.readers > 1.0, REREAD_LOSS)
        + only_if(cluster[0] == 1, UNSHARED_LOSS);
    let memory = memory * (1.0 + m * n / ((m + n) * k)) * (1.0 + memory_loss);
    let is_thin = tiling.rows == CONSUMER_ROWS && !tiling.is_swapped;
    let time = slowest(5, [load.waves * tile + gelu_microseconds(shape, tiling, load), memory])
        + only_if(tiling.cluster != Cluster::Single, CLUSTER[0] + only_if(is_thin, CLUSTER[1] * load.atoms))
        - only_if(tiling.is_single_wave(shape), SINGLE_WAVE_GAIN)
        - only_if(tiling.shared_bytes == HALF_AN_SM, HALF_SM_GAIN);
    time * (1.0 + multicast_loss(shape, tiling, load, layout))
}

/// Cycles are those of the tensor cores. The power's delay adds to their time, so their rate is above the real clock.
fn atom_microseconds(shape: &Shape, tiling: &Tiling, load: &Load, layout: &Layout) -> f64 {
    const CYCLES_A_MICROSECOND: f64 = 2210.0;
    /// The least cycles of a step, and of one pass through all the pipeline's stages.
    const STEP_CYCLES: f64 = 232.0;
    const PIPELINE_CYCLES: f64 = 2040.0;
    /// The cycles in which a row reaches its SM, and those that an H200's L2 takes over it with every SM loading.
    const ROW_CYCLES: [f64; 2] = [1.56, 2.72];
    /// L2 takes longer by these powers of the share of SMs that load, and of how much slower memory is than an H200's.
    const L2_POWERS: [f64; 2] = [0.291, 0.607];
    const H200_RATE: f64 = 36.4e3;
    /// The clock falls as the power rises. With every SM busy, so many cycles' energy delays a block by a microsecond.
    const POWERED_CYCLES_A_MICROSECOND: f64 = 12.7e3;
    /// The energy of a row that passes through shared memory, and of one from L2, in those cycles.
    const ROW_ENERGIES: [f64; 2] = [0.733, 2.82];

    let (busy, step_atoms) = (load.blocks / load.waves / load.sms, f64::from(tiling.atoms));
    let (products, loaded_rows) = (f64::from(tiling.rows) * load.width / 32.0, layout.rows + load.width);
    let l2_rows = l2_rows(load, layout);
    // The fit says nothing of memory that is faster than an H200's, or slower than an H100's.
    let slowness = (H200_RATE / peak_rate(shape)).clamp(1.0, 1.5);
    let l2 = l2_rows * ROW_CYCLES[1] * busy.powf(L2_POWERS[0]) * slowness.powf(L2_POWERS[1]);
    let (step, pipeline) = (STEP_CYCLES / step_atoms, PIPELINE_CYCLES / step_atoms / layout.stages);
    // Each 64 rows of `wgmma`'s A operand read all of its B from shared memory.
    let shared_rows = products / 2.0 + f64::from(layout.left_rows) + loaded_rows;
    let energy = products + ROW_ENERGIES[0] * shared_rows + ROW_ENERGIES[1] * l2_rows;
    slowest(8, [products, step, pipeline, loaded_rows * ROW_CYCLES[0], l2]) / CYCLES_A_MICROSECOND
        + busy * energy / POWERED_CYCLES_A_MICROSECOND
}

/// The rows of an atom that L2 serves for each block, after multicast and its own merging of neighbours' reads.
fn l2_rows(load: &Load, &Layout { rows, cluster: [down, across], readers, .. }: &Layout) -> f64 {
    /// B's share falls by these powers of the blocks that multicast it, and of the clusters that follow each other
    /// down a column. A's rises by the second.
    const POWERS: [f64; 2] = [0.839, 0.314];
    /// A's share if the clusters follow each other along a row, and if down a column.
    const A_SHARES: [f64; 2] = [0.526, 0.382];
    /// What is left of that if two blocks multicast it, and if more do.
    const MULTICAST_SHARES: [f64; 2] = [0.777, 0.556];
    /// A multicast of A separates the blocks that read the same part of B.
    const SEPARATED: f64 = 1.36;

    let b = load.width / f64::from(down).powf(POWERS[0]);
    let a = if across == 1 { rows } else { rows * MULTICAST_SHARES[usize::from(across > 2)] };
    if load.waves == 1.0 && down > 1 {
        return a * A_SHARES[0] + b;
    }
    let merging = readers.min(16.0).powf(POWERS[1]);
    a * A_SHARES[1] * merging + b / merging * if across > 1 { SEPARATED } else { 1.0 }
}

/// The share of its time that a tiling loses by multicasting the wrong operand, or none.
fn multicast_loss(shape: &Shape, tiling: &Tiling, load: &Load, layout: &Layout) -> f64 {
    /// For a tile of one consumer that shares A with one other block, and for a split that does not multicast B.
    const THIN_LOSS: f64 = 0.0379;
    const SPLIT_LOSS: f64 = 0.0467;
    /// The most for multicasting B where A is the larger, in one wave and in several.
    const TALL_LOSSES: [f64; 2] = [0.25, 0.025];

    let [down, across] = layout.cluster;
    let tallness = shape.rows.saturating_sub(shape.columns) as f64 / (shape.rows + shape.columns) as f64;
    only_if(across == 2 && layout.readers > 1.0 && layout.left_rows == CONSUMER_ROWS, THIN_LOSS)
        + only_if(tiling.splits > 1 && down == 1, SPLIT_LOSS)
        + only_if(down > 1, tallness * TALL_LOSSES[usize::from(load.waves > 1.0)])
}

fn only_if(applies: bool, cost: f64) -> f64 {
    if applies { cost } else { 0.0 }
}
