//! The loader of a [regular](Weight::is_regular) quantized weight. Eight warps decode it into
//! the stages, where the plain main loop multiplies it. Each arrives at a stage's full barrier once its rows are there.

use core::array;
use core::marker::PhantomData;

use ferrokern_simt::{Half, Vector, thread, tma, warp};

use super::Driver;
use super::consumer::{Consumer, MainLoop};
use super::params::Params;
use super::producer::{Loader, Strided};
use super::store::PART_COLUMNS;
use crate::gemm::epilogue::Fusion;
use crate::gemm::schedule::Work;
use crate::parts::pipeline::Pipeline;
use crate::parts::tile::{SharedTile, Tile};
use crate::parts::weight::{Row, UNIT, Unit, Weight};

/// Rows of the weight in a tile: two parts, which are neighbours, or the gates and the values of a gated product.
pub const COLUMNS: u32 = 2 * PART_COLUMNS;
/// Swizzle atoms in a step. Each covers two units of K. With more, too few stages would fit.
pub const ATOMS: usize = 2;
const STEP_UNITS: u32 = 2 * ATOMS as u32;
/// Six steps take longer than a load from memory.
const PREFETCHED_UNITS: u32 = 6 * STEP_UNITS;
const WARP_ROWS: u32 = warp::LANES / 2;

/// The kernel's parameters. Longer ones slow every launch, so the other kernels do without the weight.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct DecodingParams {
    pub params: Params,
    pub weight: Weight,
}

pub(in crate::gemm) type Kernel<T> = Driver<Decoded<T>, T, 1, { COLUMNS as usize / 8 }, 1>;

pub(in crate::gemm) fn run<T: Half + Fusion>(DecodingParams { params, weight }: &DecodingParams) {
    Kernel::<T>::run_with(params, weight);
}

/// For an input of type `T`.
pub struct Decoded<T>(PhantomData<T>);

impl<T: Half> MainLoop for Decoded<T> {
    type LoaderA = Strided<false>;
    type LoaderB = Decoder<T>;

    fn multiply<const TILES: usize>(consumer: &mut Consumer<TILES>, work: Work) {
        let atom_bytes = [consumer.params.a.atom_bytes(work.origin.row as u32), COLUMNS * tma::ROW_BYTES];
        consumer.main_loop::<T, TILES, false, false>(work.steps, atom_bytes);
    }
}

/// A lane takes one unit of one row in each atom.
pub struct Decoder<T> {
    row: Row,
    tile_row: u32,
    first_unit: u32,
    /// In a row.
    units: u32,
    element: PhantomData<T>,
}

impl<T: Half> Loader for Decoder<T> {
    const WARPS: u32 = COLUMNS / WARP_ROWS;

    type Source = Weight;

    fn new(Params { epilogue, .. }: &Params, weight: &Weight, work: Work) -> Self {
        let tile_row = thread::index() / 2 % COLUMNS;
        let gap = if epilogue.gated { epilogue.columns } else { PART_COLUMNS as usize };
        let row = work.origin.column
            + (tile_row / PART_COLUMNS) as usize * gap
            + (tile_row % PART_COLUMNS) as usize;
        // Rows past the weight's edge are clamped to it. Under split-K, the epilogue's columns may pass that edge too.
        let row = weight.row(row.min(weight.rows() - 1));
        let first = work.first_step * STEP_UNITS;
        let first_unit = first + warp::lane() % 2;
        (0..PREFETCHED_UNITS / 2).for_each(|atom| row.prefetch(first_unit + 2 * atom));
        row.prefetch_scales(first..(first + work.steps * STEP_UNITS).min(weight.units as u32));
        Self { row, tile_row, first_unit, units: weight.units as u32, element: PhantomData }
    }

    /// [`new`](Self::new) has prefetched, as it must for every tile.
    fn prefetch(&self, _: &Params, _: u32) {}

    fn load<const IS_THIN: bool>(&self, params: &Params, steps: u32, pipeline: &mut Pipeline<u8>) {
        thread::await_inputs();
        let units = self.units;
        self.row.specialize(|row| {
            let mut unit = self.first_unit;
            let load = |unit: u32, atom: usize| row.load((unit + 2 * atom as u32).min(units - 1));
            let mut stored: [Unit; ATOMS] = array::from_fn(|atom| load(unit, atom));
            for _ in 0..steps {
                thread::keep_rolled();
                let (stage, full) = pipeline.acquire_part(0, || false);
                let tile = stage.bytes_on::<Tile<T, { COLUMNS as usize }, ATOMS>>(params.b.offset);
                for atom in 0..ATOMS {
                    let (own, mut now) = (unit + 2 * atom as u32, stored[atom]);
                    stored[atom] = load(unit + STEP_UNITS, atom);
                    row.prefetch(own + PREFETCHED_UNITS);
                    // The input is zero past the end of K, but an infinite weight there would still make NaN.
                    if own >= units {
                        (now.coarse, now.fine) = (0, 0);
                    }
                    let pairs = row.encoding.decode::<T>(now);
                    for (i, &words) in pairs.as_chunks().0.iter().enumerate() {
                        let index = (2 * atom as u32 + warp::lane() % 2) * (UNIT / 8) as u32 + i as u32;
                        tile.vector(self.tile_row, index).store(Vector::from_words(words));
                    }
                }
                tma::fence_proxy_async();
                warp::sync();
                full.arrive_if(warp::lane() == 0);
                unit += STEP_UNITS;
            }
        });
    }
}
