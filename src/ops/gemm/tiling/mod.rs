//! Chooses how to cut a product into tiles. The choice is a pure function of a [`Shape`].

mod cache;
mod candidates;
#[cfg(feature = "conformance")]
mod chooser;
mod cluster;
mod cost;
mod invariant;
mod shape;
mod swapped;
mod tiles;
mod weight_only;

#[cfg(feature = "conformance")]
pub use chooser::with_chooser;
pub use cluster::Cluster;
pub(super) use invariant::splits as invariant_splits;
pub use shape::{Deferral, Family, Shape};
pub(super) use shape::{FEW_ROWS, TALLEST_TILE, scratch_row};
pub use tiles::Tiling;
pub(super) use tiles::{HALF_AN_SM, Memory};

pub(super) fn choose(shape: &Shape) -> Tiling {
    if shape.format.has_weight() {
        return weight_only::tiling(shape);
    }
    #[cfg(feature = "conformance")]
    if let Some(tiling) = chooser::chosen(shape) {
        return tiling;
    }
    cache::get_or_insert_with(shape, || {
        cheapest(shape).expect("a tile of 64 × 128 always fits").1.trimmed(shape)
    })
}

/// The tiling that the cost model likes best, with its cost. There is none only if the fixed splits do not fit.
fn cheapest(shape: &Shape) -> Option<(f64, Tiling)> {
    let mut best: Option<(f64, Tiling)> = None;
    candidates::for_each(shape, &mut |tiling| {
        let cost = tiling.cost(shape);
        if best.is_none_or(|(least, _)| cost < least) {
            best = Some((cost, tiling));
        }
    });
    best
}
