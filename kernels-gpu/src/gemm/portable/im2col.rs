//! The portable convolution. A thread keeps the windows of its rows, and finds its tap and channel once for each step.

use core::array;

use ferrokern_simt::{Address, Float, Global, Shared, copy, thread, warp};

use super::driver::{Driver, MainLoop, Params};
use super::engine::{PANEL_ROWS, STEP_BYTES, Side};
use super::loader::Loader;
use super::panels::Panels;
use super::tensor_cores::{PASS_ROWS, TensorCores, VECTORS, own_place};
use crate::gemm::convolution::Patches;
use crate::gemm::epilogue::{Convolving, Epilogue, Fusion};
use crate::gemm::problem::{Access, Operand, Problem};
use crate::gemm::schedule::Work;
use crate::parts::image::NOWHERE;
use crate::parts::rows::Scales;
use crate::parts::tile::{SharedTile, Tile};
use crate::parts::vectors::{load_bits, opaque_pointer};

pub(in crate::gemm) type Rows128<E, F> = Kernel<E, F, 4, 8>;
pub(in crate::gemm) type Rows96<E, F> = Kernel<E, F, 3, 6>;
pub(in crate::gemm) type Rows64<E, F> = Kernel<E, F, 2, 4>;
type Kernel<E, F, const M: usize, const PASSES: usize> =
    Driver<Panels<TensorCores<E>, M, 4, Im2col<E, PASSES>>, Convolving<F>>;

/// The kernels' parameters.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct ConvolutionParams {
    /// Its A has only its number of rows.
    pub params: Params,
    pub patches: Patches,
}

impl<E: Float, F: Fusion, const M: usize, const PASSES: usize> Kernel<E, F, M, PASSES> {
    pub(in crate::gemm) fn convolve(ConvolutionParams { params, patches }: &ConvolutionParams) {
        let Params { schedule, problem: Problem { a, b, epilogue, .. } } = params;
        // With these as constants, the kernel has just one main loop.
        let access = if b.access == Access::KMajor { Access::KMajor } else { Access::Gathered };
        let problem = &Problem {
            a: Operand { access: Access::KMajor, ..*a },
            b: Operand { access, k_stride: 1, line_stride: b.row_stride, ..*b },
            epilogue: Epilogue { gated: false, ..*epilogue },
            ..params.problem
        };
        let work = schedule.work(thread::block(), 0);
        let mut tile = Panels::<TensorCores<E>, M, 4, Im2col<E, PASSES>>::new(problem, work);
        tile.loaders.0.find_windows(patches, problem, work);
        let tile = Self::run_steps(tile, problem, work);
        // The shuffle hides from ptxas that it is the same, which spares the main loop its registers.
        let work = schedule.work(warp::broadcast(thread::block(), 0), 0);
        let (first, [rows, filters]) = (work.batch[0] * epilogue.columns, epilogue.scales);
        let bias = epilogue.bias.of::<F::Output>().at(if epilogue.bias.is_some() { first } else { 0 });
        let scales = [rows, Scales { address: Address(filters.at(first).address()), ..filters }];
        let epilogue = Epilogue { bias: Address(bias.address()), scales, ..problem.epilogue };
        tile.finish::<Convolving<F>>(&epilogue, work.origin);
    }
}

/// Loads a tile of 16 × `PASSES` rows, once it has [found their windows](Self::find_windows).
pub struct Im2col<E, const PASSES: usize> {
    patches: Patches,
    /// For each row that this thread copies a vector of, its window's corner and that pixel's place.
    corners: [[u32; 2]; PASSES],
    places: [Global<E>; PASSES],
    /// The K of the next step.
    start: u32,
}

impl<E: Float, const PASSES: usize> Loader for Im2col<E, PASSES> {
    fn new(_: &Problem, _: Side, work: Work) -> Self {
        let (corners, places) = ([[NOWHERE; 2]; PASSES], [Address::NULL.of(); PASSES]);
        Self { patches: Patches::default(), corners, places, start: work.first_step * Self::STEP_K }
    }

    /// The panels follow each other with no gap, so they are filled as one.
    fn load(&mut self, problem: &Problem, side: Side, first: Shared<u8>, _: u32) {
        let (line, vector, _) = own_place(side);
        let own = first.cast::<Tile<E, { PANEL_ROWS as usize }>>().vector(line, vector);
        let (first_k, bytes) = (self.start + vector * E::PER_VECTOR as u32, self.patches.piece_bytes);
        self.start += Self::STEP_K;
        if bytes == 16 {
            let source = self.sources(first_k, problem);
            for pass in 0..PASSES {
                let (place, exists) = source(pass);
                copy::start(
                    own.at(pass as u32 * PASS_ROWS * VECTORS),
                    place.cast(),
                    if exists { 16 } else { 0 },
                );
            }
            return;
        }
        let mut done = 0;
        while done < 16 {
            thread::keep_rolled();
            let source = self.sources(first_k + done / size_of::<E>() as u32, problem);
            let target = |pass: usize| own.at(pass as u32 * PASS_ROWS * VECTORS).bytes_on::<u32>(done);
            match bytes {
                8 => (0..PASSES).for_each(|pass| {
                    copy::start_word::<[u32; 2]>(target(pass).cast(), source(pass).0.cast(), source(pass).1)
                }),
                4 => (0..PASSES)
                    .for_each(|pass| copy::start_word(target(pass), source(pass).0.cast(), source(pass).1)),
                _ => {
                    let bits: [_; PASSES] = array::from_fn(|pass| load_bits(source(pass).0, source(pass).1));
                    (0..PASSES).for_each(|pass| match size_of::<E>() {
                        1 => target(pass).cast().store(bits[pass] as u8),
                        _ => target(pass).cast().store(bits[pass] as u16),
                    });
                }
            }
            done += bytes;
        }
    }
}

impl<E: Float, const PASSES: usize> Im2col<E, PASSES> {
    const STEP_K: u32 = (STEP_BYTES / size_of::<E>()) as u32;

    fn find_windows(&mut self, patches: &Patches, problem: &Problem, work: Work) {
        let (first, rows) = (work.origin.row as u32 + thread::index() / VECTORS, problem.a.rows as u32);
        let channel = work.batch[0] * patches.tap_length.value() as usize;
        self.patches = *patches;
        for pass in 0..PASSES {
            let row = first + pass as u32 * PASS_ROWS;
            let (image, corner) = patches.window(row.min(rows - 1));
            self.corners[pass] =
                [if row < rows { corner[0] } else { NOWHERE }, corner[1]].map(thread::opaque);
            self.places[pass] = opaque_pointer(patches.input.at(image as usize, corner, channel));
        }
    }

    /// For each pass, where its element at `k` lies, and whether that is in the image.
    fn sources(&self, k: u32, problem: &Problem) -> impl Fn(usize) -> (Global<E>, bool) {
        let (patches, shift) = (&self.patches, self.patches.shift(k));
        let offset = patches.input.offset(shift).wrapping_add(patches.tap_length.div_rem(k).1 as usize);
        let is_in_k = k < problem.k as u32;
        move |pass| {
            let pixel = [0, 1].map(|axis| self.corners[pass][axis].wrapping_add(shift[axis]));
            (self.places[pass].at(offset), is_in_k & patches.geometry.contains(pixel))
        }
    }
}
