//! The producer of a grouped product's input. TMA takes rows that lie in order, or a few of any order. `cp.async` takes
//! the others.
//!
//! A proxy fence must come between those copies and `wgmma`. So a warp waits for a stage itself, and only then fences
//! and arrives.

use core::array;
use core::marker::PhantomData;

use ferrokern_simt::tma::{self, CachePolicy, ROW_BYTES};
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Scalar, Shared, copy, thread};

use super::params::Params;
use super::producer::{Loader, Strided};
use crate::gemm::problem::{Access, Operand};
use crate::gemm::schedule::Work;
use crate::parts::fragment;
use crate::parts::pipeline::Pipeline;
use crate::parts::tile::{SharedTile, Tile};

/// Vectors in an atom's row, and the rows that the warp copies at once.
const VECTORS: u32 = ROW_BYTES / 16;
const PASS_ROWS: u32 = LANES / VECTORS;
/// The most steps that are in flight.
const MOST_STEPS: usize = 4;
/// The most rows of a tile that get a box each. A warp issues its boxes one after another.
const MOST_ROW_BOXES: usize = 8;

/// The input of a grouped product.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Input {
    pub operand: Operand,
    pub k: usize,
    /// Whether TMA loads it.
    pub has_boxes: bool,
    /// If not, whether A's map has boxes of one row of it.
    pub has_row_boxes: bool,
}

/// For a tile of up to 32 × `CHUNKS` rows of `E`. `PENDING` + 1 steps of a warp are in flight, so the pipeline needs
/// `PENDING` + 2 stages.
pub struct Gathering<E, const CHUNKS: usize, const PENDING: usize> {
    boxes: Strided<false>,
    input: Input,
    work: Work,
    /// `sources[c]` is the input's row for row 32 · c + lane of the tile.
    sources: [u32; CHUNKS],
    element: PhantomData<E>,
}

impl<E: Scalar, const CHUNKS: usize, const PENDING: usize> Loader for Gathering<E, CHUNKS, PENDING> {
    type Source = Input;

    fn new(params: &Params, input: &Input, work: Work) -> Self {
        let row = |chunk: usize| {
            (work.origin.row as u32 + chunk as u32 * LANES + warp::lane()).min(work.end_row as u32 - 1)
        };
        let sources = array::from_fn(|chunk| work.gather.source(row(chunk) as usize) as u32);
        let boxes = Strided::new(params, &(), Work { batch: [0; 2], ..work });
        Self { boxes, input: *input, work, sources, element: PhantomData }
    }

    fn prefetch(&self, _: &Params, _: u32) {}

    fn load<const IS_THIN: bool>(&self, params: &Params, steps: u32, pipeline: &mut Pipeline<u8>) {
        let rows = self.work.end_row - self.work.origin.row;
        if self.input.has_boxes {
            self.boxes.load::<IS_THIN>(params, steps, pipeline);
        } else if IS_THIN && self.input.has_row_boxes && rows <= MOST_ROW_BOXES {
            self.load_rows(params, [steps, rows as u32], pipeline);
        } else {
            self.gather(params, steps, pipeline);
        }
    }
}

impl<E: Scalar, const CHUNKS: usize, const PENDING: usize> Gathering<E, CHUNKS, PENDING> {
    /// Has a lane load each of so many `rows` by TMA, which needs no fence.
    fn load_rows(&self, params: &Params, [steps, rows]: [u32; 2], pipeline: &mut Pipeline<u8>) {
        let (tensor, lane) = (params.a_maps[0].within(params), warp::lane());
        for step in 0..steps {
            thread::keep_rolled();
            let (stage, full) = pipeline.acquire_part(rows * ROW_BYTES, warp::elect);
            warp::sync();
            if lane < rows {
                let origin = [step * (ROW_BYTES / size_of::<E>() as u32), self.sources[0], 0, 0];
                tensor.load(stage.at(lane * ROW_BYTES), origin, full, CachePolicy::Normal);
            }
            warp::sync();
        }
    }

    fn gather(&self, params: &Params, steps: u32, pipeline: &mut Pipeline<u8>) {
        const { assert!(PENDING < MOST_STEPS) };
        // The full barriers of the steps in flight, from the oldest.
        let mut barriers = [Shared::base(); MOST_STEPS];
        for step in 0..steps + PENDING as u32 {
            thread::keep_rolled();
            (0..PENDING).for_each(|i| barriers[i] = barriers[i + 1]);
            if step < steps {
                let stage;
                (stage, barriers[PENDING]) = pipeline.acquire_part(0, || false);
                for atom in 0..params.atoms {
                    self.fill(stage.at(atom * params.a.box_rows * ROW_BYTES), step * params.atoms + atom);
                }
            }
            copy::commit();
            if step >= PENDING as u32 {
                copy::wait::<PENDING>();
                tma::fence_proxy_async();
                warp::sync();
                barriers[0].arrive_if(warp::lane() == 0);
            }
        }
    }

    /// Starts filling `target` with an `atom` of K. Rows past the tile's last repeat it, or keep stale data.
    fn fill(&self, target: Shared<u8>, atom: u32) {
        let (Self { input: Input { operand, k, .. }, work, .. }, lane) = (self, fragment::opaque_lane());
        let (line, vector, rows) = (lane / VECTORS, lane % VECTORS, (work.end_row - work.origin.row) as u32);
        let (tile, atom_k) = (target.cast::<Tile<E, 8>>(), ROW_BYTES as usize / size_of::<E>());
        let column = atom as usize * atom_k + vector as usize * E::PER_VECTOR;
        if operand.access != Access::KMajor || (atom as usize + 1) * atom_k > *k {
            for pass in 0..rows.div_ceil(PASS_ROWS) {
                thread::keep_rolled();
                let row = (line + pass * PASS_ROWS).min(rows - 1);
                let source = work.gather.source(work.origin.row + row as usize);
                tile.vector(row, vector).store(operand.unaligned(source, [column, *k]));
            }
            return warp::sync();
        }
        // The swizzle repeats every two passes.
        let (place, targets) =
            (operand.address.of::<E>().at(column), [0, PASS_ROWS].map(|row| tile.vector(row + line, vector)));
        for pass in 0..CHUNKS as u32 * VECTORS {
            let first = pass * PASS_ROWS;
            if first.is_multiple_of(16) && first > 0 && first >= rows {
                return;
            }
            let source = warp::broadcast(self.sources[(first / LANES) as usize], first % LANES + line);
            let target = targets[pass as usize % 2].bytes_on(first / 8 * 8 * ROW_BYTES);
            copy::start_if(target, operand.rows_on(place, source), true);
        }
    }
}
