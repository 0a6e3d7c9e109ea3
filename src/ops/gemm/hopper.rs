//! The parameters of the Hopper kernels: tensor maps, and the boxes that fill a stage.

use ferrokern_kernels::gemm::sm90::{self, Axes, BUFFER_BYTES, BoxLayout, CONSUMER_ROWS, PART_COLUMNS};
use ferrokern_kernels::gemm::{Access, Format, Operand, Problem, SM90_64, SM90_128, Schedule, scaled};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_simt::tma::{ROW_BYTES, TensorMap, TensorSpec};

use super::kernel_types::KernelTypes;
use super::tiling::{Cluster, FEW_ROWS, Memory, Shape, Tiling};
use crate::Result;
use crate::ops::{Launcher, slow_path};

/// An MN-major operand comes in square boxes of this side.
const SQUARE: u32 = 64;

/// An operand for TMA, with boxes of `box_rows` by `box_atoms`.
fn boxes(
    problem: &Problem,
    operand: &Operand,
    element_bytes: u32,
    axes: Axes,
    [box_rows, box_atoms]: [u32; 2],
) -> TensorSpec {
    let (k, atom) = (problem.k, (ROW_BYTES / element_bytes) as usize);
    let ([outer, inner], [outer_stride, inner_stride]) = (problem.batches, operand.batch_strides);
    let (sizes, strides) = match axes {
        Axes::KMajor => ([k, operand.rows, inner], [operand.row_stride, inner_stride]),
        Axes::MnMajor => ([operand.rows, k, inner], [operand.k_stride, inner_stride]),
        Axes::Atoms => ([atom, operand.rows, k / atom], [operand.row_stride, atom]),
    };
    TensorSpec {
        address: operand.address.0,
        sizes: [sizes[0], sizes[1], sizes[2], outer].map(|size| size as u64),
        strides: [strides[0], strides[1], outer_stride]
            .map(|stride| stride as u64 * u64::from(element_bytes)),
        element_bytes,
        box_rows,
        box_atoms,
        tf32: element_bytes == 4,
    }
}

pub fn can_address(problem: &Problem, element_bytes: u32) -> bool {
    // The kernel counts its tiles in 32 bits, and splits only when they are few.
    let smallest_tiles = problem.matrices()
        * problem.a.rows.div_ceil(CONSUMER_ROWS as usize)
        * problem.b.rows.div_ceil(sm90::WIDTH_STEP as usize);
    smallest_tiles < 1 << 30
        && [&problem.a, &problem.b].into_iter().all(|operand| {
            let axes = if operand.access == Access::MnMajor { Axes::MnMajor } else { Axes::KMajor };
            operand.access != Access::Gathered
                && boxes(problem, operand, element_bytes, axes, [1, 1]).is_addressable()
        })
}

/// One operand's part of a stage.
struct Part<'a> {
    operand: &'a Operand,
    offset: u32,
    rows: u32,
    multicast: bool,
    /// Whether the operand is the gates and the values of a gated product.
    paired: bool,
    streamed: bool,
}

impl Part<'_> {
    fn layout(
        &self,
        problem: &Problem,
        element_bytes: u32,
        atoms: u32,
        launcher: &Launcher,
    ) -> Result<(BoxLayout, [TensorMap; 2])> {
        let Self { operand, offset, rows, multicast, paired, streamed } = *self;
        let halves = 1 + u32::from(multicast);
        let (axes, [box_rows, box_atoms]) = match operand.access {
            Access::MnMajor => (Axes::MnMajor, [SQUARE, 1]),
            _ if paired => (Axes::KMajor, [PART_COLUMNS, 1]),
            _ if atoms > 1 => (Axes::Atoms, [rows, atoms / halves]),
            _ => (Axes::KMajor, [rows / halves, 1]),
        };
        let layout = BoxLayout {
            offset,
            rows: operand.rows as u32 >> u32::from(paired),
            boxes: rows * atoms / (box_rows * box_atoms),
            box_rows,
            box_atoms,
            step_k: if axes == Axes::Atoms { atoms } else { ROW_BYTES / element_bytes },
            axes,
            paired: paired.into(),
            multicast: multicast.into(),
            streamed: streamed.into(),
        };
        let map =
            |rows: u32| launcher.tensor_map(&boxes(problem, operand, element_bytes, axes, [rows, box_atoms]));
        let maps = match layout.rows % box_rows {
            edge if edge == 0 || axes == Axes::MnMajor => [map(box_rows)?; 2],
            edge if edge == layout.rows => [map(edge)?; 2],
            edge => [map(box_rows)?, map(edge)?],
        };
        Ok((layout, maps))
    }
}

/// The output for TMA, which stores only whole vectors.
fn output_boxes(problem: &Problem) -> Option<TensorSpec> {
    let (epilogue, output) = (&problem.epilogue, &problem.epilogue.output);
    let ([outer, inner], [outer_stride, inner_stride]) = (problem.batches, output.batch_strides);
    let spec = TensorSpec {
        address: output.address.0,
        sizes: [epilogue.columns, epilogue.rows, inner, outer].map(|size| size as u64),
        strides: [output.row_stride, inner_stride, outer_stride].map(|stride| 2 * stride as u64),
        element_bytes: 2,
        box_rows: BUFFER_BYTES / ROW_BYTES,
        box_atoms: 1,
        tf32: false,
    };
    (!output.is_f32 && epilogue.columns.is_multiple_of(8) && spec.is_addressable()).then_some(spec)
}

pub fn launch(
    types: KernelTypes,
    problem: &Problem,
    shape: &Shape,
    tiling: &Tiling,
    launcher: &mut Launcher,
) -> Result<()> {
    let (Memory { a_rows, stages, stage_bytes, bytes }, epilogue) =
        (Memory::new(shape, tiling), problem.epilogue);
    let a = Part {
        operand: &problem.a,
        offset: 0,
        rows: a_rows,
        multicast: tiling.cluster == Cluster::SharingA,
        paired: false,
        streamed: false,
    };
    let b = Part {
        operand: &problem.b,
        offset: tiling.atoms * a_rows * ROW_BYTES,
        rows: tiling.width,
        multicast: tiling.cluster == Cluster::SharingB,
        paired: epilogue.gated,
        // Tiles of one column run together, so a few rows of tiles still read B only once.
        streamed: shape.rows <= 2 * tiling.rows as usize && shape.matrices() == 1,
    };
    let (a, a_maps) = a.layout(problem, shape.element_bytes, tiling.atoms, launcher)?;
    let (b, b_maps) = b.layout(problem, shape.element_bytes, tiling.atoms, launcher)?;
    let output = output_boxes(problem);
    let is_unaligned = output.is_none() && !epilogue.output.is_f32;
    launcher.slow_if(is_unaligned && shape.rows > FEW_ROWS, &slow_path::UNALIGNED_PRODUCT);
    let params = sm90::Params {
        a_maps,
        b_maps,
        output_map: output.map_or(Ok(TensorMap::default()), |output| launcher.tensor_map(&output))?,
        epilogue,
        schedule: Schedule::<u32>::new(tiling.counts(shape)),
        a,
        b,
        stages,
        stage_bytes,
        atoms: tiling.atoms,
        width: tiling.width,
        buffers: tiling.buffers,
        prefetched_steps: tiling.prefetched_bytes / stage_bytes,
        stores_boxes: output.is_some(),
        inner_batches: Divisor::<u32>::new(problem.batches[1] as u32),
    };
    let kernels = match (tiling.rows == CONSUMER_ROWS, types.format() == Some(Format::E4m3)) {
        (true, false) => (&SM90_64, &scaled::SM90_64),
        (true, true) => (&SM90_64, &scaled::PROMOTING_64),
        (false, false) => (&SM90_128, &scaled::SM90_128),
        (false, true) => (&SM90_128, &scaled::PROMOTING_128),
    };
    let cluster = tiling.cluster.blocks();
    // Launch the fewest clusters that need no more waves. Even waves share their operands better in L2.
    let tiles = params.schedule.tiles.count;
    let clusters = tiles.div_ceil(tiles.div_ceil(shape.sm_count / cluster));
    // SAFETY: the epilogue and the maps describe the checked views, or scratch memory that the sums fit.
    unsafe { types.launch(kernels, (clusters * cluster) as usize, Some([cluster, bytes]), params, launcher) }
}
