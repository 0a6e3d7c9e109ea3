//! Plans the product of one row.

use ferrokern_kernels::gemm::gemv::{COLUMNS, Params, THREADS};
use ferrokern_kernels::gemm::{Access, Format, GEMV, Problem};
use ferrokern_simt::Address;
use ferrokern_simt::warp::LANES;

use super::problem::Call;
use super::tiling::Shape;
use crate::Result;
use crate::ops::Launcher;

/// With a shorter K, a block has too little to do beside its reduction across threads.
const LEAST_ROW_BYTES: usize = 1 << 10;
/// With a longer K, split-K is faster, unless the columns alone keep the SMs busy.
const UNSPLIT_ROW_BYTES: usize = 8 << 10;

pub fn suits(call: &Call, shape: &Shape) -> bool {
    let Problem { a, b, k, epilogue, .. } = &call.problem;
    let (row_bytes, blocks) = (k * call.element_bytes as usize, epilogue.columns.div_ceil(COLUMNS));
    (shape.format, shape.rows, shape.matrices()) == (Format::Float, 1, 1)
        && [a.access, b.access] == [Access::KMajor; 2]
        && row_bytes >= LEAST_ROW_BYTES
        && row_bytes.is_multiple_of(16)
        && (row_bytes <= UNSPLIT_ROW_BYTES || blocks >= shape.sm_count as usize)
        // The kernel counts these in 32 bits.
        && [row_bytes, epilogue.columns, b.row_stride].iter().all(|&count| count < 1 << 30)
}

pub fn launch(call: &Call, launcher: &mut Launcher) -> Result<()> {
    let (Problem { a, b, k, epilogue, .. }, per_vector) = (call.problem, 16 / call.element_bytes as usize);
    let sizes = [k / per_vector, b.row_stride / per_vector, epilogue.columns].map(|size| size as u32);
    let gated = u32::from(epilogue.gated);
    let warps = (sizes[0].div_ceil(LANES) << gated).min(THREADS / LANES);
    let has_operands = epilogue.is_affine || epilogue.gated || epilogue.has_addends || call.custom.is_some();
    let is_plain = epilogue.activation == Default::default() && epilogue.output.is_f32 == (per_vector == 4);
    let bare_output = if is_plain && !has_operands { epilogue.output.address } else { Address::NULL };
    let kernel = call.custom.map_or(&GEMV, |custom| &custom.gemv);
    let launch = launcher.blocks_of(kernel, call.kind, 1).with_blocks(sizes[2].div_ceil(COLUMNS as u32));
    let params = Params { operands: [a.address, b.address], bare_output, sizes, warps, gated, epilogue };
    // SAFETY: the problem describes the checked views, or weights in scratch memory.
    unsafe { launcher.launch(launch.with_threads(warps * LANES), &params) }
}
