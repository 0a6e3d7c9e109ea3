//! The producer: one thread in the plain kernel. The general one has a warp for Q and K and another for V, with a
//! lane for each page: one warp cannot start the boxes of small pages fast enough.

use ferrokern_simt::tma::{Retention, Tensor};
use ferrokern_simt::{Half, warp};

use super::work::Work;
use super::{Params, Rings};
use crate::parts::pipeline::Ring;
use crate::parts::tile::{SharedTile, Tile};

/// What one producer loads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Share {
    All,
    QueriesAndKeys,
    Values,
}

pub fn produce<T: Half, const KEYS: usize, const SLABS: usize, const GENERAL: bool>(
    params: &Params,
    mut rings: Rings<T, KEYS, SLABS>,
    share: Share,
) {
    let ([q, k, v], sequences) = (params.inputs(), &params.problem.sequences);
    let (has_keys, has_values) = (share != Share::Values, share != Share::QueriesAndKeys);
    for work in params.own_work::<KEYS, GENERAL>() {
        if GENERAL && work.is_spare() {
            continue;
        }
        let (kv_head, mut key) = (params.group.split(work.head).0, work.last_key);
        let load = |ring: &mut Ring<Tile<T, KEYS, SLABS>>, tensor: Tensor, key: u32| {
            if GENERAL && sequences.pages.table.is_some() {
                load_pages(params, ring, tensor, &work, [key, kv_head]);
            } else {
                let batch = work.batch(GENERAL && sequences.key_starts.is_some());
                load_tile::<_, _, _, GENERAL>(
                    ring,
                    tensor,
                    [0, work.sequence.first_key + key, kv_head, batch],
                );
            }
        };
        // K's stage comes free before Q's does, and K stays a step ahead of V, as the consumers use them.
        if has_keys {
            load(&mut rings.k, k, key);
            let batch = work.batch(GENERAL && sequences.query_starts.is_some());
            let corner = [0, work.sequence.first_query + work.query, work.head, batch];
            load_tile::<_, _, _, GENERAL>(&mut rings.q, q, corner);
        }
        while key > work.first_key {
            if has_keys {
                load(&mut rings.k, k, key - KEYS as u32);
            }
            if has_values {
                load(&mut rings.v, v, key);
            }
            key -= KEYS as u32;
        }
        if has_values {
            load(&mut rings.v, v, work.first_key);
        }
    }
}

fn load_tile<T: Half, const ROWS: usize, const SLABS: usize, const WHOLE_WARP: bool>(
    ring: &mut Ring<Tile<T, ROWS, SLABS>>,
    tensor: Tensor,
    corner: [u32; 4],
) {
    let chosen = || !WHOLE_WARP || warp::elect();
    let (tile, full) = if WHOLE_WARP {
        ring.acquire_part(size_of::<Tile<T, ROWS, SLABS>>() as u32, chosen)
    } else {
        ring.acquire()
    };
    if chosen() {
        tile.load_boxes(tensor, corner, full);
    }
}

/// A page past the sequence's end, or with a bad id, lies outside the tensor and so loads as zeros.
fn load_pages<T: Half, const KEYS: usize, const SLABS: usize>(
    params: &Params,
    ring: &mut Ring<Tile<T, KEYS, SLABS>>,
    tensor: Tensor,
    work: &Work,
    [key, kv_head]: [u32; 2],
) {
    let pages = &params.problem.sequences.pages;
    let row = warp::lane() << pages.shift.min(KEYS.ilog2());
    // The ids arrive during the wait for the stage.
    let page = if row < KEYS as u32 { params.problem.page_of(&work.sequence, key + row) } else { 0 };
    let (tile, full) = ring.acquire_part(size_of::<Tile<T, KEYS, SLABS>>() as u32, warp::elect);
    warp::sync();
    if row < KEYS as u32 {
        for slab in 0..SLABS as u32 {
            let corner = [64 * slab, pages.slot(key + row), kv_head, page.min(pages.count)];
            tensor.load(tile.slab_row(slab, row), corner, full, Retention::Normal);
        }
    }
    warp::sync();
}
