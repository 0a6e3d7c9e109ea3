//! How long a tiling takes: a model of waves and traffic.

use super::hopper::Memory;
use super::tiling::{Cluster, Family, Shape, Tiling};

pub fn microseconds(shape: &Shape, tiling: &Tiling) -> f64 {
    let ([down, across], sms) = (tiling.grid(shape), f64::from(shape.sm_count));
    let blocks = (shape.batches * down * across) as f64 * f64::from(tiling.splits * tiling.cluster.blocks());
    let slabs = (tiling.steps(shape).div_ceil(tiling.splits as usize) as u32 * tiling.slabs) as f64;
    let (rows, width) = (f64::from(tiling.rows), f64::from(tiling.width));
    let a_rows =
        if shape.family == Family::Hopper { f64::from(Memory::new(shape, tiling).a_rows) } else { rows };
    let products = match shape.family {
        Family::Hopper => (rows / 32.0 * width)
            .max(0.93 * (a_rows + width + rows / 64.0 * (64.0 + width)))
            .max(60.0 + 190.0 / f64::from(tiling.slabs)),
        Family::Portable => rows * 7.0 + 200.0,
        Family::Exact => rows * 40.0 + 200.0,
    };
    let step = products / 1800.0;
    let epilogue = 0.3 + rows * width / 32768.0;
    let half = |cluster| if tiling.cluster == cluster { 0.5 } else { 1.0 };
    let l2 = blocks * slabs * 128.0 * (a_rows * half(Cluster::SharingA) + width * half(Cluster::SharingB))
        / (1e5 * sms);
    let dram = (shape.batches * (shape.rows + shape.columns) * shape.depth) as f64
        * f64::from(shape.element_bytes)
        / (3.2e4 * sms);
    let split = if tiling.splits > 1 {
        2.5 + f64::from(tiling.splits) * shape.partial_bytes() as f64 / (2e4 * sms)
    } else {
        0.0
    };
    let cluster = 0.1 * f64::from(tiling.cluster.blocks());
    let terms = [(blocks / sms).ceil() * (slabs * step + epilogue), l2, dram];
    terms.iter().map(|term| term.powi(4)).sum::<f64>().powf(0.25) + split + cluster
}
