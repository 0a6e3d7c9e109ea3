//! The Hopper GEMM. Each block stays on its SM and takes tile after tile. One warpgroup feeds a ring of
//! stages by TMA, and two multiply 64 rows each with `wgmma`. In a cluster, two blocks take neighbouring
//! rows of tiles, and each fetches half of their common B for both.

use ferrokern_simt::thread::NamedBarrier;
use ferrokern_simt::tma::{self, TensorMap};
use ferrokern_simt::wgmma::{self, Accumulator};
use ferrokern_simt::{Half, Mbarrier, Shared, cluster, field, thread};

use super::{Problem, epilogue};
use crate::parts::fragment;
use crate::parts::pipeline::{Gates, Registers, Ring, Slot, in_warpgroup, strip_row, warpgroup};
use crate::parts::schedule::{BandOrder, every, remaining};
use crate::parts::tile::{SharedTile, Tile};

/// Rows of a block's tile, and of a box of A or B.
pub const ROWS: usize = 128;
/// Columns of a block's tile.
pub const COLUMNS: usize = 256;
/// Rows of a box of the output.
pub const OUTPUT_ROWS: usize = 64;
const DEPTH: usize = 64;
/// With the output's buffers, these fill shared memory.
const STAGES: usize = 4;
const CONSUMERS: u32 = 2;

type Budget = Registers<40, 232, CONSUMERS>;
pub(super) const THREADS: u32 = Budget::THREADS;

/// The kernel's parameters.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub a: TensorMap,
    pub b: TensorMap,
    /// Used only if `stores_boxes`.
    pub output: TensorMap,
    pub problem: Problem,
    /// A tile here is a whole cluster's.
    pub tiles: BandOrder,
    /// Blocks in a cluster: 1 or 2.
    pub cluster: u32,
    pub stores_boxes: bool,
}

#[repr(C)]
struct Stage<T> {
    a: Tile<T, ROWS>,
    b: Tile<T, COLUMNS>,
}

/// A consumer fills one of its buffers while the other is stored.
type OutputBuffers<T> = [Tile<T, OUTPUT_ROWS>; 2];

#[repr(C)]
pub(super) struct Storage<T> {
    stages: [Stage<T>; STAGES],
    output: [OutputBuffers<T>; CONSUMERS as usize],
    gates: Gates<STAGES>,
}

/// The corner of a block's tile.
#[derive(Clone, Copy)]
struct Corner {
    batch: u32,
    row: u32,
    column: u32,
}

impl Params {
    fn own_tiles(&self) -> impl Iterator<Item = Corner> {
        let shift = self.cluster - 1;
        every((thread::block() >> shift) as usize, (thread::blocks() >> shift) as usize, self.tiles.count)
            .map(|item| {
                let place = self.tiles.place(item);
                let row = (place.row as u32 * self.cluster + cluster::rank()) * ROWS as u32;
                Corner { batch: place.batch as u32, row, column: (place.column * COLUMNS) as u32 }
            })
    }

    /// At least one, since TMA cannot address an empty matrix.
    fn steps(&self) -> u32 {
        self.problem.a.columns.div_ceil(DEPTH) as u32
    }
}

pub(super) fn run<T: Half>(params: &Params) {
    let storage = Shared::<Storage<T>>::base();
    let ring = Ring::new(field!(storage => Storage<T>, stages), field!(storage => Storage<T>, gates));
    let role = warpgroup();
    if thread::index() == 0 {
        params.a.within(params).prepare();
        params.b.within(params).prepare();
        ring.init(CONSUMERS * params.cluster);
        Mbarrier::publish();
    }
    cluster::sync();
    thread::await_inputs();
    if role == 0 {
        Budget::become_producer();
        if thread::index() == 0 {
            produce(params, ring);
        }
    } else {
        Budget::become_consumer();
        consume(params, ring, role - 1, field!(storage => Storage<T>, output).get(role - 1));
    }
    // A block must outlive its partner's last arrival at its barriers.
    cluster::sync();
}

fn produce<T: Half>(params: &Params, mut ring: Ring<Stage<T>, STAGES>) {
    let (a, b) = (params.a.within(params), params.b.within(params));
    for Corner { batch, row, column } in params.own_tiles() {
        for step in 0..params.steps() {
            let ((stage, full), depth) = (ring.acquire(), step * DEPTH as u32);
            field!(stage => Stage<T>, a).load_boxes(a, [depth, row, batch, 0], full);
            let half = |index: u32| {
                let row = index * ROWS as u32;
                (field!(stage => Stage<T>, b).slab_row(0, row), [depth, column + row, 0, 0])
            };
            if params.cluster == 2 {
                let (target, corner) = half(cluster::rank());
                b.multicast(target, corner, full, 0b11);
            } else {
                [half(0), half(1)].into_iter().for_each(|(target, corner)| b.load(target, corner, full));
            }
        }
    }
}

fn consume<T: Half>(
    params: &Params,
    mut ring: Ring<Stage<T>, STAGES>,
    consumer: u32,
    buffers: Shared<OutputBuffers<T>>,
) {
    let (problem, own_row) = (&params.problem, consumer * OUTPUT_ROWS as u32);
    let mut accumulator = Accumulator::<{ COLUMNS / 8 }>::ZERO;
    let mut buffer = 0;
    for corner in params.own_tiles() {
        let mut start = |accumulate: bool| -> Slot<Stage<T>> {
            let slot = ring.wait();
            let (a, b) = (field!(slot.data => Stage<T>, a), field!(slot.data => Stage<T>, b));
            wgmma::fence();
            for k in 0..DEPTH as u32 / 16 {
                let (a, b) = (a.depth_along_rows(own_row, k), b.depth_along_rows(0, k));
                accumulator.multiply::<T, false, false>(a, b, accumulate || k > 0);
            }
            wgmma::commit();
            slot
        };
        // One batch always stays in flight, so the tensor cores never wait for this warpgroup.
        let mut oldest = start(false);
        for _ in 1..params.steps() {
            let newest = start(true);
            wgmma::wait::<1>();
            core::mem::replace(&mut oldest, newest).release_to_cluster(params.cluster);
        }
        wgmma::wait::<0>();
        oldest.release_to_cluster(params.cluster);

        let sums = accumulator.sums();
        let columns = remaining(corner.column as usize, problem.output.columns, COLUMNS as u32);
        for part in 0..thread::opaque(columns.div_ceil(64)) {
            let (row, column) = (corner.row + own_row, corner.column + 64 * part);
            let mut strip = fragment::select(sums, part);
            epilogue::finish::<T>(problem, &mut strip, column as usize);
            if params.stores_boxes {
                let (tile, barrier) =
                    (buffers.get(buffer), NamedBarrier { id: 1 + consumer, threads: wgmma::THREADS });
                tma::wait_stores::<1>();
                barrier.sync();
                fragment::stage(&strip, tile, strip_row());
                tma::publish_writes();
                barrier.sync();
                if in_warpgroup() == 0 {
                    params.output.within(params).store(tile, [column, row, corner.batch, 0]);
                    tma::commit_stores();
                }
                buffer ^= 1;
            } else {
                let row = (row + strip_row()) as usize;
                fragment::store::<T>(
                    &strip,
                    problem.output.window(corner.batch as usize, row, column as usize, [16, 64]),
                );
            }
        }
    }
    tma::wait_stores::<0>();
}
