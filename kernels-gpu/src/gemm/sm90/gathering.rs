//! The producer of a grouped product's input. TMA takes rows that lie in order, and `cp.async` any others.
//!
//! A proxy fence must come between those copies and `wgmma`. So the warp waits for a stage itself, some steps after it
//! has started the copies, and only then fences and arrives.

use core::array;
use core::marker::PhantomData;

use ferrokern_simt::tma::{self, ROW_BYTES};
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Address, Scalar, Shared, copy, thread};

use super::params::Params;
use super::producer::{Loader, Strided};
use crate::gemm::problem::{Access, Operand};
use crate::gemm::schedule::{TileOrigin, Work};
use crate::parts::fragment;
use crate::parts::pipeline::Pipeline;
use crate::parts::tile::{SharedTile, Tile};

/// Vectors in an atom's row, and the rows that the warp copies at once.
const VECTORS: u32 = ROW_BYTES / 16;
const PASS_ROWS: u32 = LANES / VECTORS;
/// The most steps that are in flight.
const MOST_STEPS: usize = 4;

/// The input of a grouped product.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Input {
    pub operand: Operand,
    pub k: usize,
    /// Whether TMA loads it.
    pub has_boxes: bool,
    pub next: NextWeights,
}

/// The weights of the next product. A tile prefetches its share once its own loads are under way, so that memory does
/// not idle between the two kernels.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct NextWeights {
    /// It may be null.
    pub address: Address,
    /// Bytes from one group's to the next's.
    pub stride: usize,
    /// Bytes for each column of this product's output, and for each lane of a tile's producer. Both are whole vectors.
    pub shares: [u32; 2],
}

impl NextWeights {
    fn prefetch(&self, work: Work) {
        let ([per_column, per_lane], group) =
            (self.shares, self.address.of::<u8>().at(work.batch[0] * self.stride));
        if self.address.is_some() {
            group
                .at(work.origin.column * per_column as usize)
                .at((warp::lane() * per_lane) as usize)
                .prefetch_bytes(per_lane);
        }
    }
}

/// For a tile of up to 32 × `CHUNKS` rows of `E`. `PENDING` + 1 steps are in flight, so the pipeline needs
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
        // A cluster's second block may have no rows, and then takes a box that does not exist.
        let row = if work.origin.row < work.end_row { work.origin.row } else { params.a.rows as usize };
        let boxes = Strided::new(
            params,
            &(),
            Work { batch: [0; 2], origin: TileOrigin { row, ..work.origin }, ..work },
        );
        Self { boxes, input: *input, work, sources, element: PhantomData }
    }

    fn prefetch(&self, _: &Params, _: u32) {}

    fn load<const IS_THIN: bool>(&self, params: &Params, steps: u32, pipeline: &mut Pipeline<u8>) {
        if self.input.has_boxes {
            self.boxes.load::<IS_THIN>(params, steps, pipeline)
        } else {
            self.gather(params, steps, pipeline)
        }
        if IS_THIN {
            self.input.next.prefetch(self.work);
        }
    }
}

impl<E: Scalar, const CHUNKS: usize, const PENDING: usize> Gathering<E, CHUNKS, PENDING> {
    fn gather(&self, params: &Params, steps: u32, pipeline: &mut Pipeline<u8>) {
        const { assert!(PENDING < MOST_STEPS) };
        // The full barriers of the steps in flight, from the oldest.
        let mut barriers = [Shared::base(); MOST_STEPS];
        for step in 0..steps + PENDING as u32 + 1 {
            thread::keep_rolled();
            if step > PENDING as u32 {
                copy::wait::<PENDING>();
                tma::fence_proxy_async();
                warp::sync();
                barriers[0].arrive_if(warp::lane() == 0);
            }
            (0..PENDING).for_each(|i| barriers[i] = barriers[i + 1]);
            if step < steps {
                let stage;
                (stage, barriers[PENDING]) = pipeline.acquire_part(0, || false);
                for atom in 0..params.atoms {
                    self.fill(stage.at(atom * params.a.box_rows * ROW_BYTES), step * params.atoms + atom);
                }
            }
            copy::commit();
        }
    }

    /// Starts filling `target` with an `atom` of K. Rows past the tile's last repeat it, or keep stale data.
    fn fill(&self, target: Shared<u8>, atom: u32) {
        let (Self { input: Input { operand, k, .. }, work, .. }, lane) = (self, fragment::opaque_lane());
        let (line, vector, rows) =
            (lane / VECTORS, lane % VECTORS, work.end_row.saturating_sub(work.origin.row) as u32);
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
