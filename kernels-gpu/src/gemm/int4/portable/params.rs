//! The shape of a block's tile, and the parameters of the kernels.

use ferrokern_simt::warp;

use crate::gemm::epilogue::Epilogue;
use crate::gemm::int4::weight::Weight;
use crate::gemm::problem::Operand;
use crate::gemm::schedule::Schedule;

/// Columns of a block's accumulator.
pub const COLUMNS: u32 = 2 * HALF_COLUMNS;
pub(super) const HALF_COLUMNS: u32 = 8 * TILES as u32;
pub(crate) const THREADS: u32 = 2 * QUARTERS * warp::LANES;
pub(super) const QUARTERS: u32 = 4;
pub(super) const TILES: usize = 4;

/// The kernels' parameters.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    /// One matrix, contiguous along K.
    pub input: Operand,
    pub weight: Weight,
    pub epilogue: Epilogue,
    pub schedule: Schedule<u32>,
}
