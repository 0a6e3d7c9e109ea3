//! A consumer warpgroup, and what a main loop must give the driver.

use ferrokern_simt::thread;
use ferrokern_simt::wgmma::Accumulator;

use super::params::Params;
use super::producer::{Loader, Strided};
use super::store::Output;
use crate::gemm::epilogue::Fusion;
use crate::gemm::schedule::Work;
use crate::parts::pipeline::Pipeline;

/// A consumer warpgroup, with an accumulator of `TILES` × 8 columns.
pub struct Consumer<'a, const TILES: usize> {
    pub params: &'a Params,
    pub pipeline: Pipeline<u8>,
    pub index: u32,
    pub accumulator: Accumulator<TILES>,
}

impl<const TILES: usize> Consumer<'_, TILES> {
    /// Runs `visit` with this pipeline position and accumulator, but with one tile's `params`.
    pub fn under(&mut self, params: &Params, visit: impl FnOnce(&mut Consumer<TILES>)) {
        let accumulator = core::mem::replace(&mut self.accumulator, Accumulator::ZERO);
        let mut consumer =
            Consumer { params, pipeline: self.pipeline.clone(), index: self.index, accumulator };
        visit(&mut consumer);
        (self.pipeline, self.accumulator) = (consumer.pipeline, consumer.accumulator);
    }
}

pub trait MainLoop {
    type LoaderA: Loader<Source = ()>;
    type LoaderB: Loader;

    /// How many of the kernel's consumers have work, if not all do.
    fn consumers(_: &Params) -> Option<u32> {
        None
    }

    /// Waits for the previous kernel, multiplies a tile and stores it.
    fn consume<F: Fusion, const N: usize>(
        consumer: &mut Consumer<N>,
        b: &<Self::LoaderB as Loader>::Source,
        output: &mut Output<F>,
        work: Work,
    );
}

/// A main loop over two strided operands, whose accumulator lies as the output does.
pub trait Dense {
    /// Accumulates a tile's steps. The accumulator past the tile's width is left as it was.
    fn multiply<const TILES: usize>(consumer: &mut Consumer<TILES>, work: Work);
}

impl<M: Dense> MainLoop for M {
    type LoaderA = Strided<false>;
    type LoaderB = Strided<true>;

    fn consume<F: Fusion, const N: usize>(
        consumer: &mut Consumer<N>,
        (): &(),
        output: &mut Output<F>,
        work: Work,
    ) {
        thread::await_inputs();
        let origin = consumer.params.warp_origin::<F>(work.origin);
        let loaded = output.prepare::<N>(origin);
        Self::multiply(consumer, work);
        output.finish(consumer.accumulator.fragments(), loaded, origin);
    }
}
