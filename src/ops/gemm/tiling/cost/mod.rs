//! How long a tiling takes: models of waves and traffic.
//!
//! Hopper's constants were fitted to timings from the `tilings` example of `ferrokern-bench`, so as to rank one
//! product's tilings rightly. Rates are for one SM, so other GPUs scale with their number of SMs.

mod hopper;
mod many_rows;
mod portable;

use ferrokern_kernels::gemm::sm90::CONSUMER_ROWS;

use super::shape::{Deferral, Family, Shape};
use super::tiles::Tiling;

/// How fast a model takes memory to be.
struct Rates {
    /// Bytes a microsecond from memory, with every SM loading.
    memory: f64,
    /// The same for an SM that has the memory to itself.
    lone_memory: f64,
    /// What the second kernel of a split product costs, and the bytes a microsecond of partial sums that it adds up.
    split_microseconds: f64,
    split: f64,
}

/// A tiling's work, in floating point.
struct Load {
    sms: f64,
    blocks: f64,
    waves: f64,
    /// Atoms of K in a block's tile.
    atoms: f64,
    /// Rows of A in a tile that exist.
    rows: f64,
    width: f64,
}

/// The microseconds of a tiling's first kernel, given those that memory needs.
type Model = fn(&Shape, &Tiling, &Load, f64) -> f64;

impl Tiling {
    /// The time that the cost model expects, in microseconds.
    pub fn cost(&self, shape: &Shape) -> f64 {
        let tiles = self.tiles(shape);
        let load = Load {
            sms: f64::from(shape.sm_count),
            blocks: tiles as f64,
            waves: tiles.div_ceil(self.cluster.blocks_per_wave(shape)) as f64,
            atoms: self.steps(shape).div_ceil(self.splits as usize) as f64 * f64::from(self.atoms),
            rows: shape.rows.min(self.height(shape) as usize) as f64,
            width: f64::from(self.width),
        };
        let (model, rates): (Model, _) = match shape.family {
            Family::Hopper if shape.has_plain_boxes && shape.rows > CONSUMER_ROWS as usize => {
                (many_rows::microseconds, many_rows::rates(shape))
            }
            Family::Hopper => (hopper::microseconds, hopper::RATES),
            Family::Portable | Family::Exact => (portable::microseconds, portable::RATES),
        };
        let elements = shape.matrices() as f64 * (shape.rows + shape.columns) as f64 * shape.k as f64;
        let busy_sms = load.blocks / load.waves;
        let rate = (rates.memory * load.sms).min(rates.lone_memory * busy_sms);
        let products = model(shape, self, &load, elements * f64::from(shape.element_bytes) / rate);
        let reduction = f64::from(self.splits) * shape.partial_bytes() as f64 / (rates.split * load.sms);
        products + if self.splits > 1 { rates.split_microseconds + reduction } else { 0.0 }
    }
}

/// A smooth maximum of `limits`: their p-norm, with `sharpness` as p.
fn slowest<const N: usize>(sharpness: i32, limits: [f64; N]) -> f64 {
    limits.iter().map(|limit| limit.powi(sharpness)).sum::<f64>().powf(f64::from(sharpness).recip())
}

/// What GELU adds to a Hopper block's epilogues.
fn gelu_microseconds(shape: &Shape, tiling: &Tiling, load: &Load) -> f64 {
    /// For a whole tile of 128 × 256, from a single timing.
    const WHOLE_TILE: f64 = 2.4;
    if tiling.splits > 1 || shape.deferral != Deferral::Gelu {
        return 0.0;
    }
    WHOLE_TILE * (load.rows * load.width / 32768.0) * if tiling.defers(shape) { 1.0 } else { load.waves }
}
