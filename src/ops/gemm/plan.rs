//! Launches a call's kernels.

use ferrokern_kernels::gemm::{
    self, Access, Epilogue, Matrix, Problem, Schedule, naive, portable, scaled, split_k,
};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::schedule::Rasterization;
use ferrokern_simt::{Address, Kernel, ScalarKind};

use super::problem::Call;
use super::tiling::{self, Family, Shape, Tiling};
use super::{gemv, hopper};
use crate::ops::launcher::Launch;
use crate::ops::{Launcher, slow_path};
use crate::{Arch, Float, Properties, Result};

/// A product of so few rows waits for its weights, however it multiplies and stores.
pub const FEW_ROWS: usize = 16;

pub fn tuned(call: &Call, launcher: &mut Launcher) -> Result<()> {
    product(call, call.problem(), launcher.properties().scratch_bytes(), launcher)
}

/// The call's problem or a part of it, whose splits may take `scratch_bytes`.
pub fn product(call: &Call, problem: Problem, scratch_bytes: usize, launcher: &mut Launcher) -> Result<()> {
    if gemv::suits(call, &problem, launcher.properties()) {
        return gemv::launch(call, problem, launcher);
    }
    let shape = shape(call, &problem, scratch_bytes, launcher.properties());
    let (tiling, is_exact) = (tiling::choose(&shape), shape.family == Family::Exact);
    let is_gathered = [problem.a.access, problem.b.access].contains(&Access::Gathered);
    launcher.slow_if(is_exact && shape.rows > FEW_ROWS, &slow_path::EXACT_PRODUCT);
    launcher.slow_if(is_gathered && !is_exact, &slow_path::GATHERED_OPERAND);
    in_splits(call, problem, tiling.splits as usize, launcher, |problem, launcher| {
        let scaling =
            call.scaling.map(|scaling| if tiling.splits > 1 { scaling.deferred() } else { scaling });
        multiply(KernelTypes { kind: call.kind, scaling }, problem, &shape, &tiling, launcher)
    })
}

fn shape(call: &Call, problem: &Problem, scratch_bytes: usize, device: &Properties) -> Shape {
    let (Problem { a, b, epilogue, .. }, element_bytes) = (problem, call.operand_bytes());
    let family = match device.arch {
        _ if element_bytes == 4 && !call.settings.tf32 => Family::Exact,
        Arch::Sm90 if hopper::can_address(problem, element_bytes) => Family::Hopper,
        _ => Family::Portable,
    };
    Shape {
        family,
        batches: problem.batches,
        rows: a.rows,
        columns: b.rows,
        k: problem.k,
        element_bytes,
        output_bytes: if epilogue.output.is_f32 { 4 } else { 2 },
        mn_major: [a, b].map(|operand| operand.access == Access::MnMajor),
        gated: epilogue.gated,
        format: call.scaling.map(|scaling| scaling.format),
        sm_count: device.sm_count,
        blocks_per_cluster: device.blocks_per_cluster,
        shared_bytes: device.shared_bytes_per_block,
        scratch_bytes,
    }
}

/// What picks a kernel out of those for one job: the epilogue's type, and whether the operands are quantized values.
#[derive(Clone, Copy)]
pub struct KernelTypes {
    kind: ScalarKind,
    scaling: Option<scaled::Scaling>,
}

/// The kernels for one job: of floats, and of 8-bit quantized values.
pub type KernelPair<P> = (&'static Kernel<P>, &'static Kernel<scaled::Params<P>>);

impl KernelTypes {
    pub fn format(&self) -> Option<scaled::Format> {
        self.scaling.map(|scaling| scaling.format)
    }

    /// Launches one of the twins, in `clusters` of some blocks with some shared memory if they are given.
    ///
    /// # Safety
    /// As for [`Launcher::launch`], and the scaling must describe checked views.
    pub unsafe fn launch<P: Copy + Send + Sync + 'static>(
        self,
        (plain, quantized): KernelPair<P>,
        blocks: usize,
        clusters: Option<[u32; 2]>,
        params: P,
        launcher: &mut Launcher,
    ) -> Result<()> {
        fn arranged<P>(launch: Launch<P>, clusters: Option<[u32; 2]>) -> Launch<P> {
            let Some([blocks, shared_bytes]) = clusters else { return launch };
            launch.in_clusters_of(blocks).with_shared_bytes(shared_bytes)
        }

        let Some(scaling) = self.scaling else {
            let launch = arranged(launcher.blocks_of(plain, self.kind, blocks), clusters);
            // SAFETY: the caller vouches for the parameters.
            return unsafe { launcher.launch(launch, &params) };
        };
        // Both variants take an `f32` epilogue.
        let kind = if self.kind == ScalarKind::F32 { ScalarKind::Bf16 } else { self.kind };
        let launch = arranged(launcher.blocks_of(quantized, kind, blocks), clusters);
        // SAFETY: the caller vouches for the parameters.
        unsafe { launcher.launch(launch, &scaled::Params { plain: params, scaling }) }
    }
}

/// Elements from one row of partial sums to the next: whole 32-byte sectors.
pub fn scratch_row(columns: usize) -> usize {
    columns.next_multiple_of(8)
}

/// Has `multiply` run the problem. With several `splits`, whose sums must fit the scratch memory, the parts of
/// K are a batch of plain products into it, which a second kernel adds up.
pub fn in_splits(
    call: &Call,
    problem: Problem,
    splits: usize,
    launcher: &mut Launcher,
    multiply: impl FnOnce(Problem, &mut Launcher) -> Result<()>,
) -> Result<()> {
    // The scaling comes before the epilogue, and takes over its start.
    let epilogue = match call.scaling {
        Some(_) => Epilogue { bias: Address::NULL, alpha: 1.0, ..problem.epilogue },
        None => problem.epilogue,
    };
    if splits == 1 {
        return multiply(Problem { epilogue, ..problem }, launcher);
    }
    let (rows, columns) = (problem.a.rows, problem.b.rows);
    let matrix = rows * scratch_row(columns);
    let partials = Matrix {
        address: launcher.scratch(),
        row_stride: scratch_row(columns),
        batch_strides: [problem.batches[1] * matrix, matrix],
        paired: true,
        is_f32: true,
    };
    multiply(
        Problem { epilogue: Epilogue::plain(partials, rows, columns.next_multiple_of(2)), ..problem },
        launcher,
    )?;

    let warp_tiles = Rasterization::<u32>::new(
        problem.matrices() as u32,
        epilogue.rows.div_ceil(16) as u32,
        epilogue.columns.div_ceil(split_k::COLUMNS) as u32,
        1,
    );
    let inner_batches = Divisor::<u32>::new(problem.batches[1] as u32);
    let params = split_k::Params { partials, splits, warp_tiles, inner_batches, epilogue };
    let blocks = (warp_tiles.count as usize).div_ceil(split_k::WARPS);
    let types = KernelTypes { kind: call.kind, scaling: call.scaling };
    // SAFETY: the epilogue describes the checked views, and the sums fit the scratch memory.
    unsafe { types.launch((&gemm::SPLIT_K_REDUCE, &scaled::SPLIT_K_REDUCE), blocks, None, params, launcher) }
}

fn multiply(
    types: KernelTypes,
    mut problem: Problem,
    shape: &Shape,
    tiling: &Tiling,
    launcher: &mut Launcher,
) -> Result<()> {
    if shape.family == Family::Hopper {
        return hopper::launch(types, &problem, shape, tiling, launcher);
    }
    let quantized = match (types.format() == Some(scaled::Format::I8), tiling.rows) {
        (true, 128) => &scaled::I8_SM80_128,
        (true, 64) => &scaled::I8_SM80_64,
        (true, _) => &scaled::I8_SM80_16,
        (false, 64) => &scaled::E4M3_SM80_64,
        (false, _) => &scaled::E4M3_SM80_16,
    };
    if tiling.rows < 64 && problem.a.access == Access::MnMajor {
        problem.a.access = Access::Gathered;
    }
    let params = portable::Params {
        problem,
        schedule: Schedule::<usize>::new(tiling.counts(shape)),
        inner_batches: Divisor::<usize>::new(problem.batches[1]),
    };
    let (kernels, blocks) = ((tiling.portable_kernel(shape), quantized), params.schedule.tiles.count);
    // SAFETY: the problem describes the checked views, or scratch memory that its sums fit.
    unsafe { types.launch(kernels, blocks, None, params, launcher) }
}

pub fn naive<T: Float>(call: &Call, launcher: &mut Launcher) -> Result<()> {
    // SAFETY: the parameters describe the checked views, and a temporary that holds every sum.
    naive_with::<T>(call, launcher, |plain, elements, launcher| unsafe {
        match call.scaling {
            None => launcher.launch(launcher.threads::<T, _>(&gemm::NAIVE_PRODUCT, elements), &plain),
            Some(scaling) => launcher.launch(
                launcher.threads::<f32, _>(&scaled::NAIVE_PRODUCT, elements),
                &scaled::Params { plain, scaling },
            ),
        }
    })
}

/// `store_product` launches one kernel, given its parameters and the number of sums. Another applies the epilogue.
pub fn naive_with<T: Float>(
    call: &Call,
    launcher: &mut Launcher,
    store_product: impl Fn(naive::Params, usize, &mut Launcher) -> Result<()>,
) -> Result<()> {
    let problem = call.problem();
    let (rows, columns, divisor) =
        (problem.matrices() * problem.a.rows, problem.epilogue.columns, Divisor::<usize>::new);
    let product = launcher.temporary(&[rows, problem.b.rows])?;
    let params = |columns| naive::Params {
        problem,
        product,
        inner_batches: divisor(problem.batches[1]),
        rows: divisor(problem.a.rows),
        columns: divisor(columns),
    };
    store_product(params(problem.b.rows), rows * problem.b.rows, launcher)?;
    // SAFETY: the problem describes the checked views, and the temporary holds every sum.
    unsafe {
        launcher.launch(launcher.threads::<T, _>(&gemm::NAIVE_EPILOGUE, rows * columns), &params(columns))
    }
}
