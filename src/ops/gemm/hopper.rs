//! The parameters of the Hopper kernels: tensor maps, and the boxes that fill a stage.

use ferrokern_kernels::gemm::STEP_UNITS;
use ferrokern_kernels::gemm::sm90::{
    self, Axes, BUFFER_BYTES, BoxLayout, CONSUMER_ROWS, NextWeight, PART_COLUMNS,
};
use ferrokern_kernels::gemm::{self, Access, Format, FunctionParams, Operand, Problem, Schedule};
use ferrokern_kernels::parts::activation::Activation;
use ferrokern_kernels::parts::weight::{Part, Weight};
use ferrokern_simt::tma::{ROW_BYTES, TensorMap, TensorSpec};

use super::lookahead;
use super::problem::Call;
use super::tiling::{Deferral, FEW_ROWS, HALF_AN_SM, Memory, Shape, Tiling};
use crate::Result;
use crate::ops::{Launcher, slow_path};

/// An MN-major operand comes in square boxes of this side.
const SQUARE: u32 = 64;

/// A tensor of `sizes`, from the innermost, with elements of `bytes`, in boxes of `box_rows`.
pub fn spec(address: u64, bytes: u32, sizes: [usize; 4], strides: [usize; 3], box_rows: u32) -> TensorSpec {
    let (sizes, strides) = (sizes.map(|size| size as u64), strides.map(|it| it as u64 * u64::from(bytes)));
    TensorSpec { address, sizes, strides, element_bytes: bytes, box_rows, box_atoms: 1, tf32: false }
}

/// An operand for TMA, with boxes of `box_rows` by `box_atoms`.
fn boxes(call: &Call, operand: &Operand, axes: Axes, [box_rows, box_atoms]: [u32; 2]) -> TensorSpec {
    let (&Problem { k, batches: [outer, inner], .. }, bytes) = (&call.problem, call.element_bytes);
    let (atom, [outer_stride, inner_stride]) = ((ROW_BYTES / bytes) as usize, operand.batch_strides);
    let (sizes, strides) = match axes {
        Axes::KMajor => ([k, operand.rows, inner, outer], [operand.row_stride, inner_stride, outer_stride]),
        Axes::MnMajor => ([operand.rows, k, inner, outer], [operand.k_stride, inner_stride, outer_stride]),
        Axes::Atoms => ([atom, operand.rows, k / atom, outer], [operand.row_stride, atom, outer_stride]),
    };
    TensorSpec { box_atoms, tf32: bytes == 4, ..spec(operand.address.0, bytes, sizes, strides, box_rows) }
}

/// The 4-bit values, and their scales and zero points, both as 32-bit words.
fn int4_boxes(weight: &Weight) -> [TensorSpec; 2] {
    let (Part { low, coarse, rows, stride, group, .. }, units) = (weight.parts[0], weight.units);
    let shift = group.log2();
    [
        spec(low.0, 4, [4 * units, rows, 1, 1], [4 * units, 0, 0], sm90::int4::HALF_COLUMNS),
        spec(coarse.0, 4, [stride, units >> shift, 1, 1], [stride, 0, 0], STEP_UNITS >> shift),
    ]
}

/// The output for TMA, which stores only whole vectors.
pub fn output_boxes(Problem { epilogue, batches: [outer, inner], .. }: &Problem) -> Option<TensorSpec> {
    let (output, sizes) = (&epilogue.output, [epilogue.columns, epilogue.rows, *inner, *outer]);
    let strides = [output.row_stride, output.batch_strides[1], output.batch_strides[0]];
    let spec = spec(output.address.0, 2, sizes, strides, BUFFER_BYTES / ROW_BYTES);
    let is_16_bit = !output.is_f32 && epilogue.output_factor == 0.0;
    (is_16_bit && epilogue.columns.is_multiple_of(8) && spec.is_addressable()).then_some(spec)
}

pub fn can_address(call: &Call) -> bool {
    let Problem { a, b, k, epilogue, format, weight, .. } = &call.problem;
    let takes = |operand: &Operand| {
        let axes = if operand.access == Access::MnMajor { Axes::MnMajor } else { Axes::KMajor };
        operand.access != Access::Gathered && boxes(call, operand, axes, [1, 1]).is_addressable()
    };
    // A box of scales and zero points must start at a multiple of 16 bytes, in a gated product's second half too.
    let takes_int4 = || {
        (!epilogue.gated || epilogue.columns.is_multiple_of(4))
            && int4_boxes(weight).iter().all(TensorSpec::is_addressable)
    };
    match format {
        // Beside a quantized weight, the input comes in whole atoms.
        _ if format.has_weight() && !(2 * k).is_multiple_of(ROW_BYTES as usize) => false,
        // Each encoding has a main loop of its own, and a warpgroup's warps must run the same `wgmma`.
        Format::WeightOnly => takes(a) && weight.is_regular(CONSUMER_ROWS as usize, epilogue.gated),
        Format::Int4 => takes(a) && takes_int4(),
        _ => takes(a) && takes(b),
    }
}

/// For a product of 16-bit operands with a K-major A, whose output TMA stores.
pub fn deferral(Problem { b, epilogue, .. }: &Problem) -> Deferral {
    match epilogue.activation {
        _ if epilogue.gated || epilogue.has_addends => Deferral::None,
        Activation::IDENTITY => Deferral::Stores,
        Activation::GELU | Activation::GELU_TANH if b.access == Access::KMajor => Deferral::Gelu,
        _ => Deferral::None,
    }
}

/// An operand's boxes in a stage, and its maps for whole boxes and for the one at the edge.
type Boxes = (BoxLayout, [TensorMap; 2]);

/// Cuts a strided operand's `extent` in a stage, of rows by atoms, into boxes. `part` has the rest of the layout.
pub fn cut(
    call: &Call,
    operand: &Operand,
    part: BoxLayout,
    extent: [u32; 2],
    on: &Launcher,
) -> Result<Boxes> {
    let [tile_rows, atoms] = extent;
    let (axes, [box_rows, box_atoms]) = match operand.access {
        Access::MnMajor => (Axes::MnMajor, [SQUARE, 1]),
        _ if part.paired == 1 => (Axes::KMajor, [PART_COLUMNS, 1]),
        _ if atoms > 1 => (Axes::Atoms, [tile_rows, atoms >> part.multicast]),
        _ => (Axes::KMajor, [tile_rows >> part.multicast, 1]),
    };
    let step_k = if axes == Axes::Atoms { atoms } else { ROW_BYTES / call.element_bytes };
    let rows = part.rows >> part.paired;
    let map = |rows: u32| on.tensor_map(&boxes(call, operand, axes, [rows, box_atoms]));
    let maps = match rows % box_rows {
        edge if edge == 0 || axes == Axes::MnMajor => [map(box_rows)?; 2],
        edge if edge == rows => [map(edge)?; 2],
        edge => [map(box_rows)?, map(edge)?],
    };
    let boxes = tile_rows * atoms / (box_rows * box_atoms);
    Ok((BoxLayout { rows, boxes, box_rows, box_atoms, step_k, axes, ..part }, maps))
}

/// [`cut`], for so many `rows` of a dense `tiling`. The blocks of a swapped one take turns to load whole boxes.
fn cut_for(
    tiling: &Tiling,
    call: &Call,
    (operand, part): (&Operand, BoxLayout),
    rows: u32,
    on: &Launcher,
) -> Result<Boxes> {
    let multicast = if tiling.is_swapped { 0 } else { part.multicast };
    let (layout, maps) = cut(call, operand, BoxLayout { multicast, ..part }, [rows, tiling.atoms], on)?;
    Ok((BoxLayout { multicast: part.multicast, ..layout }, maps))
}

/// What differs between the kernels of a quantized weight and the others.
struct Setup {
    b: Boxes,
    /// The output's boxes, if TMA stores it.
    output: Option<TensorSpec>,
    /// Columns of a block's accumulator.
    width: u32,
    /// Whether it takes the taller of its format's two kernels.
    is_tall: bool,
    clusters: u32,
}

impl Setup {
    /// The accumulator is transposed, and is stored from the registers.
    fn transposed(
        call: &Call,
        tiling: &Tiling,
        b: BoxLayout,
        tiles: u32,
        launcher: &Launcher,
    ) -> Result<Self> {
        let maps = match call.problem.format {
            Format::Int4 => {
                let [values, scale_zero] = int4_boxes(&call.problem.weight);
                [launcher.tensor_map(&values)?, launcher.tensor_map(&scale_zero)?]
            }
            _ => Default::default(),
        };
        Ok(Self {
            b: (b, maps),
            output: None,
            width: tiling.rows,
            is_tall: tiling.rows > 16,
            clusters: tiles
                .min(launcher.properties().sm_count << u32::from(tiling.shared_bytes == HALF_AN_SM)),
        })
    }

    fn strided(
        call: &Call,
        shape: &Shape,
        tiling: &Tiling,
        b: BoxLayout,
        tiles: u32,
        launcher: &mut Launcher,
    ) -> Result<Self> {
        let (problem, output) = (&call.problem, output_boxes(&call.problem));
        let is_unaligned = output.is_none() && !problem.epilogue.output.is_f32;
        launcher.slow_if(is_unaligned && problem.a.rows > FEW_ROWS, &slow_path::UNALIGNED_PRODUCT);
        Ok(Self {
            b: cut_for(tiling, call, (&problem.b, b), tiling.width, launcher)?,
            output: output.filter(|_| !tiling.is_swapped),
            width: tiling.width,
            is_tall: tiling.rows > CONSUMER_ROWS,
            clusters: tiling.clusters(tiles, shape),
        })
    }
}

pub fn launch(call: &Call, shape: &Shape, tiling: &Tiling, launcher: &mut Launcher) -> Result<()> {
    let problem @ &Problem { mut epilogue, .. } = &call.problem;
    if shape.format == Format::E4m3Blocks {
        epilogue.function_params = FunctionParams::new(problem.block_scaling);
    }
    let Memory { a_rows, stages, stage_bytes, bytes } = Memory::new(shape, tiling);
    let &Tiling { cluster, atoms, buffers, .. } = tiling;
    let [down, across] = cluster.shape();
    let a = BoxLayout { rows: shape.rows as u32, multicast: across - 1, ..Default::default() };
    let b = BoxLayout {
        offset: atoms * a_rows * ROW_BYTES,
        rows: shape.columns as u32,
        paired: epilogue.gated.into(),
        multicast: (down - 1) * across,
        streamed: tiling.reads_b_once(shape).into(),
        ..a
    };
    let (a, a_maps) = cut_for(tiling, call, (&problem.a, a), a_rows, launcher)?;
    let schedule = Schedule::new(shape.batches, [shape.rows, epilogue.columns], tiling.partition(shape));
    let Setup { b: (b, b_maps), output, width, is_tall, clusters } = match shape.format.has_weight() {
        true => Setup::transposed(call, tiling, b, schedule.tiles.count, launcher)?,
        false => Setup::strided(call, shape, tiling, b, schedule.tiles.count, launcher)?,
    };
    let has_settled_b = launcher.is_settled(problem.b.address);
    let params = sm90::Params {
        a_maps,
        b_maps,
        output_map: output.map_or(Ok(TensorMap::default()), |output| launcher.tensor_map(&output))?,
        a,
        b,
        stages,
        stage_bytes,
        atoms,
        width,
        buffers,
        prefetched_steps: if has_settled_b && !shape.format.has_weight() {
            0
        } else {
            tiling.prefetched_bytes / stage_bytes
        },
        stores_boxes: output.is_some(),
        height: tiling.height(shape) as u8,
        has_settled_b,
        next_weight: NextWeight::new(tiling.lookahead(shape, stages)),
        group_shift: problem.weight.parts[0].group.log2(),
        ..sm90::Params::new(schedule, epilogue)
    };
    let kernels = match shape.format {
        Format::Float if tiling.is_swapped => [tiling.swapped_kernel(); 2],
        Format::Float if tiling.is_single_wave(shape) => [&gemm::SINGLE_WAVE_SM90; 2],
        Format::Float if tiling.defers(shape) && shape.deferral == Deferral::Gelu => {
            [&gemm::DEFERRED_GELU_SM90; 2]
        }
        Format::Float if tiling.defers(shape) => [&gemm::DEFERRED_SM90; 2],
        Format::Float => call.custom.map_or([&gemm::SM90_64, &gemm::SM90_128], |it| it.sm90.each_ref()),
        Format::I8 | Format::E4m3FastAccumulation => [&gemm::SCALED_SM90_64, &gemm::SCALED_SM90_128],
        Format::E4m3 => [&gemm::PROMOTING_SM90_64, &gemm::PROMOTING_SM90_128],
        Format::E4m3Blocks => [&gemm::BLOCK_SCALED_SM90_64, &gemm::BLOCK_SCALED_SM90_128],
        Format::Int4 => [&gemm::INT4_SM90_16, &gemm::INT4_SM90_64],
        Format::WeightOnly => {
            let kernel = [&gemm::WEIGHT_ONLY_SM90_16, &gemm::WEIGHT_ONLY_SM90_64][usize::from(is_tall)];
            let launch = launcher.blocks_of(kernel, call.kind, clusters as usize);
            let params = sm90::decoding::DecodingParams { params, weight: problem.weight };
            // SAFETY: as below.
            return unsafe { launcher.launch(launch.with_shared_bytes(bytes), &params) };
        }
    };
    let launch =
        launcher.blocks_of(kernels[usize::from(is_tall)], call.kind, (clusters * cluster.blocks()) as usize);
    // SAFETY: the epilogue and the maps describe the checked views, or scratch memory that the sums fit.
    unsafe { launcher.launch(launch.in_clusters_of(cluster.blocks()).with_shared_bytes(bytes), &params) }?;
    if has_settled_b {
        lookahead::request(call, launcher);
    }
    Ok(())
}
