//! Clusters of up to eight blocks, which take turns to multicast a whole step of an operand that they share.
//!
//! The low bits of a block's rank are its column in the cluster, and the others its row.

use ferrokern_simt::tma::CachePolicy;
use ferrokern_simt::{Variant, cluster, thread, warp};

use super::BoxLayout;
use super::params::Params;
use super::producer::{Loader, Strided};
use crate::gemm::schedule::Work;
use crate::parts::pipeline::Pipeline;

/// This block's tiles of a dense product.
pub(super) fn own_tiles(params: &Params) -> impl Iterator<Item = Work> {
    let (shift, rank) = ((params.cluster() - 1).count_ones(), cluster::rank());
    let down = (rank >> params.a.multicast.count_ones()) * u32::from(params.height);
    let across = (rank & params.a.multicast) * params.tile_columns();
    let tiles = params.schedule.walk(thread::block() >> shift, thread::blocks() >> shift, 0);
    tiles.map(move |work| Work { origin: work.origin.moved(down, across), ..work })
}

/// The loader of a strided operand.
pub(in crate::gemm) struct InTurns<const IS_B: bool>(Strided<IS_B>);

impl<const IS_B: bool> Loader for InTurns<IS_B> {
    type Source = ();

    fn new(params: &Params, (): &(), work: Work) -> Self {
        Self(Strided::new(&unshared(params), &(), work))
    }

    fn prefetch(&self, params: &Params, step: u32) {
        self.0.prefetch(&unshared(params), step);
    }

    fn load<const IS_THIN: bool>(&self, params: &Params, steps: u32, pipeline: &mut Pipeline<u8>) {
        let (Params { a, b, .. }, rank) = (&unshared(params), cluster::rank());
        let (layout, policy) = if IS_B { (b, b.policy()) } else { (a, CachePolicy::Normal) };
        // The ranks that share the operand differ in these bits, the lowest of which is `pitch`.
        let (bits, pitch) =
            if IS_B { (params.b.multicast, 1 + params.a.multicast) } else { (params.a.multicast, 1) };
        let shares = |other: u32| u16::from((other ^ rank) & !bits == 0) << other;
        let sharers = (0..Variant::MAX_CLUSTER).fold(0, |all, other| all | shares(other));
        let is_settled = IS_B && params.has_settled_b;
        if !is_settled {
            thread::await_previous_kernel();
        }
        thread::admit_next_kernel();
        for step in 0..steps {
            thread::keep_rolled();
            let (stage, full) = pipeline.acquire_part(self.0.bytes, warp::elect);
            if ((step * pitch) ^ rank) & bits == 0 {
                self.0.for_each::<true>(layout, step, |tensor, origin, offset| {
                    thread::ahead_of_inputs_if(is_settled, || match bits {
                        0 => tensor.load(stage.at(offset), origin, full, policy),
                        _ => tensor.multicast(stage.at(offset), origin, full, sharers, policy),
                    })
                });
            }
        }
    }
}

/// In its turn, a block loads the boxes that it would without a cluster.
fn unshared(params: &Params) -> Params {
    let [a, b] = [params.a, params.b].map(|layout| BoxLayout { multicast: 0, ..layout });
    Params { a, b, ..*params }
}
