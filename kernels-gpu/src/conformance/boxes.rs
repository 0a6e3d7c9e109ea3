//! Hopper: TMA. Boxes pass between the probe and its test as raw images of shared memory.

use ferrokern_simt::tma::{self, CachePolicy, TensorMap};
use ferrokern_simt::{Address, Mbarrier, Shared, Vector, cluster, field, thread};

use super::{MARKER, dump_shared, fill_shared};

pub(super) const THREADS: u32 = 128;
/// Rows of the largest box: two periods of the swizzle.
pub const ROWS: u32 = 16;
/// Bytes in the largest box, and in each box's slot.
pub const BOX_BYTES: usize = (ROWS * tma::ROW_BYTES) as usize;
/// Times that the multicast probe fills its boxes.
pub const ROUNDS: u32 = 3;

/// The parameters of every probe here.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// Puts `tensor` at a nonzero offset in the parameters, as most of an op's maps are.
    pub padding: TensorMap,
    /// The tensor in global memory.
    pub tensor: TensorMap,
    /// Where the two boxes lie in it.
    pub origins: [[u32; 4]; 2],
    /// Images of both boxes: written by the probes that load, read by the one that stores.
    pub images: Address,
    /// For plain loads: the bytes in a box.
    pub box_bytes: u32,
    /// For plain loads: the row of its slot at which each box starts.
    pub first_rows: [u32; 2],
}

#[repr(C)]
pub(super) struct Storage {
    boxes: [[u8; BOX_BYTES]; 2],
    full: Mbarrier,
    empty: Mbarrier,
}

fn slot(index: u32) -> Shared<[u8; BOX_BYTES]> {
    field!(Shared::base() => Storage, boxes).get(index)
}

fn mark(boxes: usize) {
    fill_shared(boxes * BOX_BYTES, THREADS, |_| Vector::from_words([MARKER; 4]));
    tma::fence_proxy_async();
}

/// Loads both boxes with one barrier. Each of two threads announces the bytes of one box.
pub(super) fn load(params: &Params) {
    let (tensor, full) = (params.tensor.within(params), field!(Shared::base() => Storage, full));
    if thread::index() == 0 {
        tensor.prefetch_descriptor();
        full.init(2);
        Mbarrier::fence_init();
    }
    mark(2);
    thread::sync_block();
    if thread::index() == 0 {
        tensor.prefetch(params.origins[1]);
    }
    thread::await_inputs();
    for index in 0..2 {
        if thread::index() == 64 * index {
            let target = slot(index).bytes_on::<u8>(params.first_rows[index as usize] * tma::ROW_BYTES);
            full.arrive_expecting(params.box_bytes);
            tensor.load(
                target,
                params.origins[index as usize],
                full,
                if index % 2 == 1 { CachePolicy::EvictFirst } else { CachePolicy::Normal },
            );
        }
    }
    full.wait(0);
    dump_shared(2 * BOX_BYTES, THREADS, params.images, 0);
}

/// The parameters of the probe of im2col.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Im2colParams {
    /// Each box fills its slot.
    pub boxes: Params,
    /// Those of each box.
    pub offsets: [[u16; 2]; 2],
}

/// Loads both boxes in im2col mode.
pub(super) fn load_im2col(params @ Im2colParams { boxes, offsets }: &Im2colParams) {
    let full = field!(Shared::base() => Storage, full);
    if thread::index() == 0 {
        full.init(1);
        Mbarrier::fence_init();
    }
    mark(2);
    thread::sync_block();
    thread::await_inputs();
    if thread::index() == 0 {
        full.arrive_expecting(2 * BOX_BYTES as u32);
        for index in 0..2 {
            boxes.tensor.within(params).load_im2col(
                slot(index as u32),
                boxes.origins[index],
                offsets[index],
                full,
            );
        }
    }
    full.wait(0);
    dump_shared(2 * BOX_BYTES, THREADS, boxes.images, 0);
}

/// Block `rank` loads box `rank`, a box further down each round, for both blocks; in the last round, for
/// its partner alone. Each block reports an image a round.
pub(super) fn multicast(params: &Params) {
    let (storage, rank) = (Shared::base(), cluster::rank());
    let (full, empty) = (field!(storage => Storage, full), field!(storage => Storage, empty));
    if thread::index() == 0 {
        full.init(1);
        empty.init(2);
        Mbarrier::fence_init();
    }
    mark(2);
    cluster::sync();
    thread::await_inputs();
    let [column, row, z, w] =
        core::array::from_fn(|axis| params.origins[0][axis] * (1 - rank) + params.origins[1][axis] * rank);
    for round in 0..thread::opaque(ROUNDS) {
        if thread::index() == 0 {
            let ranks: u16 = if round + 1 < ROUNDS { 0b11 } else { 0b10 >> rank };
            empty.wait((round + 1) % 2);
            full.arrive_expecting(ranks.count_ones() * BOX_BYTES as u32);
            params.tensor.within(params).multicast(
                slot(rank),
                [column, row + round * ROWS, z, w],
                full,
                ranks,
                if rank == 1 { CachePolicy::EvictFirst } else { CachePolicy::Normal },
            );
        }
        full.wait(round % 2);
        dump_shared(2 * BOX_BYTES, THREADS, params.images, thread::block() * ROUNDS + round);
        tma::order_after_reads();
        thread::sync_block();
        empty.arrive_at_if(thread::index(), thread::index() < 2);
    }
    cluster::sync();
}

/// Stores both boxes, in a bulk group each, and overwrites each as soon as its wait allows.
pub(super) fn store(params: &Params) {
    thread::await_inputs();
    fill_shared(2 * BOX_BYTES, THREADS, |index| params.images.of().at(index).load());
    tma::fence_proxy_async();
    thread::sync_block();
    if thread::index() == 0 {
        for index in 0..2 {
            params.tensor.within(params).store(slot(index), params.origins[index as usize]);
            tma::commit_stores();
        }
    }
    tma::wait_stores::<1>();
    thread::sync_block();
    mark(1);
    tma::wait_stores::<0>();
    thread::sync_block();
    mark(2);
}
