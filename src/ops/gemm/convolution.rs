//! Plans a convolution as a product whose rows are the output's pixels. Its tiles and splits are a dense product's.

use ferrokern_kernels::conv;
use ferrokern_kernels::gemm::convolution::{self as kernels, Patches};
use ferrokern_kernels::gemm::sm90::{self, BoxLayout, CONSUMER_ROWS};
use ferrokern_kernels::gemm::{
    Access, Addend, Epilogue, Format, Matrix, Problem, Schedule, few_channels, portable,
};
use ferrokern_kernels::parts::activation::Activation;
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::image::{Geometry, Image};
use ferrokern_kernels::parts::rows::Scales;
use ferrokern_simt::tma::{Im2col, ROW_BYTES, TensorMap, TensorSpec};
use ferrokern_simt::warp::LANES;

use super::hopper::{output_boxes, spec};
use super::plan::shape_of;
use super::problem::{Call, Strided};
use super::split_k::in_splits;
use super::tiling::{self, Family, Memory, Shape, Tiling};
use crate::ops::axes::Leading;
use crate::ops::image::LONGEST_SIDE;
use crate::ops::{Launcher, slow_path};
use crate::{Arch, Element, Float, Result};

/// With fewer bytes of channels, over half of each of TMA's steps would be zeros. The portable kernels pack several
/// taps into a step.
const FEWEST_TMA_BYTES: usize = ROW_BYTES as usize / 2;

/// With more, a tap is whole sectors, which the other kernels copy well.
const MOST_FEW_CHANNELS: u32 = 8;

/// A convolution that the tensor cores can take.
pub struct Implicit {
    call: Call,
    patches: Patches,
    images: usize,
}

/// The elements from one to the next of these three axes together, if they lie evenly apart.
fn pitch(sizes: [usize; 3], Image { address, strides }: Image) -> Option<usize> {
    let leading = Leading::new(&sizes, [(address, strides)]);
    (leading.sizes[1] == 1).then_some(leading.tensors[0].strides[0])
}

/// Whether Hopper's kernels have a short way through this epilogue, to an output of `i8`.
fn can_fold_factor(epilogue @ Epilogue { addends: [residual, _], .. }: &Epilogue) -> bool {
    // A product of extreme factors could leave the range of `f32`, where the results do not.
    let is_moderate = |factor: f32| (1e-10..1e10).contains(&factor.abs());
    let takes_residual = || {
        residual.is_i8
            && residual.matrix.vectorized
            && is_moderate(residual.scale)
            && (residual.is_early || epilogue.activation == Activation::IDENTITY)
    };
    [epilogue.output_factor, epilogue.alpha].into_iter().all(is_moderate)
        && epilogue.output.vectorized
        && [Activation::IDENTITY, Activation::RELU].contains(&epilogue.activation)
        && (!epilogue.has_addends || takes_residual())
}

impl Implicit {
    /// The operands are `E`, and the output has `shape`.
    pub fn new<T: Float, E: Element>(params: &conv::Params, shape: [usize; 4]) -> Option<Self> {
        let &conv::Params { input, filters, geometry, group_channels: channels, bias, .. } = params;
        let ([images, height, width, all_filters], columns) = (shape, params.group_filters.value());
        let (window, bytes) = (geometry.window.map(|it| it as usize), size_of::<E>());
        let (rows, groups, k) =
            (images * height * width, all_filters / columns, (window[0] * window[1]).checked_mul(channels)?);
        // The kernels count rows, K and tiles in 32 bits. No tile is smaller than this.
        let tiles = groups * rows.div_ceil(64) * columns.div_ceil(16);
        let filter = Image { strides: [filters.strides[1], filters.strides[2], 1], ..filters };
        let is_contiguous = pitch([window[0], window[1], channels], filter) == Some(usize::from(k > 1));
        if bytes == 4 || !(1..=LONGEST_SIDE).contains(&k) || rows.max(tiles) > LONGEST_SIDE || !is_contiguous
        {
            return None;
        }
        let group_stride = |stride: usize| if groups > 1 { stride } else { 0 };
        let matrix = |image: Image, is_i8: bool| {
            let (stride, bytes) = (pitch([images, height, width], image)?, if is_i8 { 1 } else { 2 });
            let rows = Strided::rows(image.address, stride, bytes).batched(group_stride(columns));
            let is_aligned = (image.address.0 as usize | ((stride | columns) * bytes)).is_multiple_of(16);
            Some(Matrix { vectorized: image.address.is_some() && is_aligned, ..rows.matrix() })
        };
        let residual = Addend {
            matrix: matrix(params.residual, params.is_residual_i8)?,
            scale: params.residual_scale,
            is_early: params.is_residual_early,
            is_i8: params.is_residual_i8,
        };
        let epilogue = Epilogue {
            bias,
            alpha: params.input_scale,
            activation: params.activation,
            is_affine: bias.is_some() || bytes == 1,
            has_i32_sums: bytes == 1,
            has_addends: params.residual.address.is_some(),
            output_factor: params.output_factor,
            addends: [residual, Addend::default()],
            scales: [Scales::default(), params.scales],
            ..Epilogue::plain(matrix(params.output, params.output_factor > 0.0)?, rows, columns)
        };
        let b = Strided::rows(filters.address, filters.strides[0], bytes)
            .batched(group_stride(columns * filters.strides[0]));
        let problem = Problem {
            a: Strided::rows(input.address, 0, bytes).operand(rows, k, 0),
            b: b.operand(columns, k, 0),
            k,
            batches: [groups, 1],
            epilogue,
            format: if bytes == 1 { Format::I8 } else { Format::Float },
            weight: Default::default(),
            block_scaling: Default::default(),
        };
        let steps = input.strides.into_iter().fold(channels, |all, stride| all | stride) * bytes;
        let alignment = 1 << (input.address.0 | steps as u64 | 16).trailing_zeros();
        let divisor = |value: usize| Divisor::<u32>::new(value as u32);
        let patches = Patches {
            input,
            geometry,
            output: [height, width].map(divisor),
            filter_columns: divisor(window[1]),
            tap_length: divisor(channels),
            piece_bytes: if alignment < 4 { bytes as u32 } else { alignment },
        };
        let call = Call {
            problem,
            kind: T::KIND,
            element_bytes: bytes as u32,
            tf32: false,
            custom: None,
            is_convolution: true,
        };
        Some(Self { call, patches, images })
    }

    pub fn launch(&self, launcher: &mut Launcher) -> Result<()> {
        let (Self { call, patches, .. }, device) = (self, launcher.properties());
        // Splits follow the batch, and whether TMA can address an image follows where it lies.
        let can_vary = !launcher.is_batch_invariant || call.problem.format == Format::I8;
        if let Some(params) = self.few_channels().filter(|_| can_vary) {
            return self.launch_few_channels(params, launcher);
        }
        // The reduction has one bias for all the matrices.
        let can_split = can_vary && call.problem.batches[0] == 1;
        let dense = shape_of(call, if can_split { device.scratch_bytes() } else { 0 }, device);
        let shape = Shape { family: Family::Portable, mn_major: [false; 2], ..dense };
        let shape = if device.arch == Arch::Sm90 && can_vary && self.suits_tma() {
            let taps = shape.k / patches.tap_length.value() as usize;
            Shape { family: Family::Hopper, k: taps * (self.tap_steps() * self.step_k()) as usize, ..shape }
        } else {
            shape
        };
        launcher.slow_if(patches.piece_bytes < 4, &slow_path::UNALIGNED_CHANNELS);
        launcher.slow_if(call.problem.b.access != Access::KMajor, &slow_path::GATHERED_OPERAND);
        let tiling = tiling::choose(&shape);
        in_splits(call, tiling.splits as usize, launcher, |Call { problem, .. }, launcher| {
            let output = [problem.epilogue.rows, problem.epilogue.columns];
            let schedule = Schedule::new(problem.batches, output, tiling.partition(&shape));
            match shape.family {
                Family::Hopper => self.launch_hopper(problem, schedule, (&shape, &tiling), launcher),
                _ => self.launch_portable(problem, schedule, &tiling, launcher),
            }
        })
    }

    /// The parameters of the kernel for a first layer, if it takes this one.
    fn few_channels(&self) -> Option<few_channels::Params> {
        let (Problem { b: filters, k, batches, epilogue, .. }, patches) = (self.call.problem, self.patches);
        let bytes = self.call.element_bytes as usize;
        let (piece, steps) = (few_channels::PIECE * bytes, (k * bytes).div_ceil(few_channels::STEP_BYTES));
        let takes = batches[0] == 1
            && patches.tap_length.value() <= MOST_FEW_CHANNELS
            && steps <= few_channels::MOST_STEPS
            && patches.piece_bytes as usize >= piece
            && (filters.address.0 as usize | (filters.row_stride * bytes)).is_multiple_of(4)
            && epilogue.output.vectorized
            && !epilogue.has_addends;
        let filter_blocks = Divisor::<u32>::new(filters.rows.div_ceil(few_channels::FILTERS) as u32);
        let (k, steps) = (k as u32, steps as u32);
        takes.then_some(few_channels::Params { patches, filters, k, steps, filter_blocks, epilogue })
    }

    fn launch_few_channels(&self, params: few_channels::Params, launcher: &mut Launcher) -> Result<()> {
        let kernel =
            if self.call.element_bytes == 1 { &kernels::I8_FEW_CHANNELS } else { &kernels::FEW_CHANNELS };
        let (across, block_rows) =
            (params.filter_blocks.value(), few_channels::THREADS / LANES * few_channels::ROWS);
        let resident = launcher.properties().sm_count * few_channels::BLOCKS_PER_SM;
        let down = (params.epilogue.rows as u32).div_ceil(block_rows).min((resident / across).max(1));
        let launch = launcher.blocks_of(kernel, self.call.kind, 1).with_blocks(down * across);
        let launch = launch.with_shared_bytes(few_channels::shared_bytes(params.steps as usize));
        // SAFETY: the parameters describe the checked views.
        unsafe { launcher.launch(launch, &params) }
    }

    fn launch_portable(
        &self,
        &problem: &Problem,
        schedule: Schedule,
        tiling: &Tiling,
        launcher: &mut Launcher,
    ) -> Result<()> {
        let kernels = match problem.format {
            Format::I8 => [&kernels::I8_SM80_64, &kernels::I8_SM80_96, &kernels::I8_SM80_128],
            _ => [&kernels::SM80_64, &kernels::SM80_96, &kernels::SM80_128],
        };
        let launch = launcher.blocks_of(kernels[tiling.rows as usize / 32 - 2], self.call.kind, 1);
        let params = portable::im2col::ConvolutionParams {
            params: portable::Params { schedule, problem },
            patches: self.patches,
        };
        // SAFETY: the problem and the patches describe the checked views, or scratch memory that the sums fit.
        unsafe { launcher.launch(launch.with_blocks(schedule.tiles.count), &params) }
    }

    /// The channels in one of Hopper's steps.
    fn step_k(&self) -> u32 {
        ROW_BYTES / self.call.element_bytes
    }

    fn tap_steps(&self) -> u32 {
        self.patches.tap_length.value().div_ceil(self.step_k())
    }

    /// The input, in boxes of so many `pixels`. The bounding box holds the corners of all the windows.
    fn input_boxes(&self, pixels: u32) -> (TensorSpec, Im2col) {
        let Patches { input: Image { address, strides }, geometry, output, tap_length, .. } = self.patches;
        let Geometry { size, stride, padding, .. } = geometry;
        let sizes = [tap_length.value() as usize, size[1] as usize, size[0] as usize, self.images];
        let lower = [1, 0].map(|axis| -(padding[axis] as i32));
        let upper =
            [1, 0].map(|i| ((output[i].value() - 1) * stride[i]) as i32 - (padding[i] + size[i]) as i32 + 1);
        let tensor =
            spec(address.0, self.call.element_bytes, sizes, [strides[2], strides[1], strides[0]], pixels);
        (tensor, Im2col { lower, upper, steps: [stride[1], stride[0]] })
    }

    /// The filters, in boxes of so many `rows` under one tap.
    fn filter_boxes(&self, rows: u32) -> TensorSpec {
        let (Problem { b, k, .. }, channels) = (&self.call.problem, self.patches.tap_length.value() as usize);
        spec(
            b.address.0,
            self.call.element_bytes,
            [channels, b.rows, k / channels, 1],
            [b.row_stride, channels, 0],
            rows,
        )
    }

    fn suits_tma(&self) -> bool {
        let (Patches { geometry, tap_length, .. }, (tensor, im2col)) = (&self.patches, self.input_boxes(1));
        self.call.problem.batches[0] == 1
            && (tap_length.value() * self.call.element_bytes) as usize >= FEWEST_TMA_BYTES
            && (0..2)
                .all(|axis| (geometry.window[axis] - 1) * geometry.dilation[axis] <= Im2col::LARGEST_OFFSET)
            && im2col.is_addressable(&tensor)
            && self.filter_boxes(1).is_addressable()
    }

    fn launch_hopper(
        &self,
        problem: &Problem,
        schedule: Schedule,
        (shape, tiling): (&Shape, &Tiling),
        launcher: &mut Launcher,
    ) -> Result<()> {
        let (Memory { a_rows, stages, stage_bytes, bytes }, width) =
            (Memory::new(shape, tiling), tiling.width);
        let (input, im2col) = self.input_boxes(a_rows);
        let output = output_boxes(problem);
        let a = BoxLayout { box_rows: a_rows, step_k: self.step_k(), ..Default::default() };
        let streamed = tiling.reads_b_once(shape).into();
        let folds_factor = !launcher.is_batch_invariant && can_fold_factor(&problem.epilogue);
        let params = sm90::Params {
            a_maps: [launcher.im2col_map(&input, im2col)?, TensorMap::default()],
            b_maps: [launcher.tensor_map(&self.filter_boxes(width))?, TensorMap::default()],
            output_map: output.map_or(Ok(TensorMap::default()), |output| launcher.tensor_map(&output))?,
            a,
            b: BoxLayout { offset: a_rows * ROW_BYTES, box_rows: width, streamed, ..a },
            stages,
            stage_bytes,
            atoms: 1,
            width,
            buffers: tiling.buffers,
            stores_boxes: output.is_some(),
            has_settled_b: launcher.is_settled(problem.b.address),
            ..sm90::Params::new(schedule, Epilogue { folds_factor, ..problem.epilogue })
        };
        let kernels = match problem.format {
            Format::I8 => [&kernels::I8_SM90_64, &kernels::I8_SM90_128],
            _ => [&kernels::SM90_64, &kernels::SM90_128],
        };
        let blocks = tiling.clusters(schedule.tiles.count, shape);
        let launch = launcher.blocks_of(
            kernels[usize::from(tiling.rows > CONSUMER_ROWS)],
            self.call.kind,
            blocks as usize,
        );
        let patches = Patches { tap_length: Divisor::<u32>::new(self.tap_steps()), ..self.patches };
        // SAFETY: the epilogue and the maps describe the checked views, or scratch memory that the sums fit.
        unsafe {
            launcher
                .launch(launch.with_shared_bytes(bytes), &sm90::im2col::ConvolutionParams { params, patches })
        }
    }
}
