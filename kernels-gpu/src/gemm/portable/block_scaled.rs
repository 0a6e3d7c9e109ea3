//! The main loop of block-scaled FP8. A step is one block of K: it is summed apart, and then scaled into the total.

use ferrokern_simt::math::accumulate;
use ferrokern_simt::{Shared, e4m3};

use super::driver::{Driver, MainLoop};
use super::engine::{PANEL_ROWS, STEP_BYTES};
use super::panels::Panels;
use super::tensor_cores::TensorCores;
use crate::gemm::block_scales::{WarpScales, b_row};
use crate::gemm::epilogue::{Epilogue, Fusion};
use crate::gemm::problem::Problem;
use crate::gemm::schedule::{TileOrigin, Work};
use crate::parts::rows::SCALE_BLOCK;

const _: () = assert!(STEP_BYTES == SCALE_BLOCK);

/// Tiles of 64 rows.
pub type Rows64<F> = Driver<BlockScaled<2, 4>, F>;
/// Tiles of 16 rows.
pub type Rows16<F> = Driver<BlockScaled<1, 2>, F>;

type Unscaled<const M: usize, const N: usize> = Panels<TensorCores<e4m3>, M, N>;

/// `M` and `N` are as in [`Panels`]. Each panel of B lies in one block, and is a group of the scales.
pub struct BlockScaled<const M: usize, const N: usize> {
    panels: Unscaled<M, N>,
    scales: WarpScales<M>,
}

impl<const M: usize, const N: usize> MainLoop for BlockScaled<M, N> {
    const THREADS: u32 = Unscaled::<M, N>::THREADS;
    const BLOCKS_PER_SM: u32 = Unscaled::<M, N>::BLOCKS_PER_SM;
    const STAGES: u32 = Unscaled::<M, N>::STAGES;
    const STAGE_BYTES: u32 = Unscaled::<M, N>::STAGE_BYTES;

    fn new(problem: &Problem, work: Work) -> Self {
        let (panels, epilogue) = (Unscaled::new(problem, work), &problem.epilogue);
        if problem.k == 0 {
            return Self { panels, scales: WarpScales::EMPTY };
        }
        let start = (work.origin.row + panels.own[0] as usize, work.first_step);
        let scales = WarpScales::new((&problem.block_scaling, epilogue), start, true, |panel| {
            let offset = if epilogue.gated { 0 } else { panel * PANEL_ROWS };
            b_row(epilogue, work.origin.column + offset as usize, epilogue.gated && panel == 1)
        });
        Self { panels, scales }
    }

    fn load(&mut self, problem: &Problem, stage: Shared<u8>) {
        self.panels.load(problem, stage);
    }

    #[inline(always)]
    fn multiply(&mut self, problem: &Problem, stage: Shared<u8>) {
        let totals = core::mem::replace(&mut self.panels.acc, [[[[0.0; 4]; N]; 2]; M]);
        self.panels.multiply(problem, stage);
        let columns = [0, 1].map(|panel| self.scales.of_group(panel));
        for m in 0..M {
            let rows = [self.scales.of_row(m, 0), self.scales.of_row(m, 1)];
            for (panel, tile, i) in (0..8 * N).map(|index| (index / (4 * N), index / 4 % N, index % 4)) {
                let sum = &mut self.panels.acc[m][panel][tile][i];
                *sum = accumulate(totals[m][panel][tile][i], *sum, rows[i / 2] * columns[panel]);
            }
        }
        self.scales.advance((&problem.block_scaling, &problem.epilogue));
    }

    fn finish<F: Fusion>(self, epilogue: &Epilogue, origin: TileOrigin) {
        self.panels.finish::<F>(epilogue, origin);
    }
}
