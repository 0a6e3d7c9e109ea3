//! Plans the product of one row.

use ferrokern_kernels::gemm::gemv::{COLUMNS, Norm, NormParams, Params, SUMS_BYTES, THREADS};
use ferrokern_kernels::gemm::{Access, Format, GEMV, NORM_GEMV, Problem};
use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Address, Kernel};

use super::problem::Call;
use super::tiling::Shape;
use crate::ops::Launcher;
use crate::ops::launcher::Launch;
use crate::{Arch, Result};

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
    let (kernel, params) = (call.custom.map_or(&GEMV, |custom| &custom.gemv), params(call, launcher));
    // SAFETY: the problem describes the checked views, or operands in scratch memory.
    unsafe { launcher.launch(grid(kernel, call, &params, launcher), &params) }
}

/// The call has no custom epilogue.
pub fn launch_with_norm(call: &Call, norm: Norm, launcher: &mut Launcher) -> Result<()> {
    let product = params(call, launcher);
    // SAFETY: the problem and the norm's weight describe the checked views.
    unsafe { launcher.launch(grid(&NORM_GEMV, call, &product, launcher), &NormParams { product, norm }) }
}

fn params(call: &Call, launcher: &Launcher) -> Params {
    let (Problem { a, b, k, epilogue, .. }, per_vector) = (call.problem, 16 / call.element_bytes as usize);
    let sizes = [k / per_vector, b.row_stride / per_vector, epilogue.columns].map(|size| size as u32);
    let gated = u32::from(epilogue.gated);
    let warps = (sizes[0].div_ceil(LANES) << gated).min(THREADS / LANES);
    let [first, second] = epilogue.addends.map(|addend| addend.matrix);
    let has_operands =
        epilogue.is_affine || epilogue.gated || second.address.is_some() || call.custom.is_some();
    let has_one_type = [epilogue.output, first]
        .iter()
        .all(|matrix| !matrix.address.is_some() || matrix.is_f32 == (per_vector == 4));
    let is_bare = epilogue.activation == Default::default() && has_one_type && !has_operands;
    let has_settled_weight = launcher.is_settled(b.address);
    let bare_output = if is_bare { epilogue.output.address } else { Address::NULL };
    Params {
        operands: [a.address, b.address],
        bare_output,
        sizes,
        warps,
        gated,
        has_settled_weight,
        epilogue,
    }
}

fn grid<P>(kernel: &Kernel<P>, call: &Call, params: &Params, launcher: &Launcher) -> Launch<P> {
    let (blocks, device) = (params.sizes[2].div_ceil(COLUMNS as u32), launcher.properties());
    // Blocks that start early all go to the SMs that are free first. A few would then leave the rest idle, so they ask
    // for a third of an SM's shared memory. That saves a decode step up to 3%.
    let is_few = params.has_settled_weight && device.arch == Arch::Sm90 && blocks <= 2 * device.sm_count;
    let shared_bytes = if is_few { device.shared_bytes_per_block / 3 + (1 << 10) } else { SUMS_BYTES };
    let launch = launcher.blocks_of(kernel, call.kind, 1).with_blocks(blocks);
    launch.with_threads(params.warps * LANES).with_shared_bytes(shared_bytes)
}
