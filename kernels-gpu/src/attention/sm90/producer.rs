//! The producer. In the plain kernel it is one thread. The general kernel has a warp for Q and K and another for V,
//! with a lane for each page, since one warp cannot issue the TMA loads of small pages fast enough.

use ferrokern_simt::tma::{CachePolicy, Tensor};
use ferrokern_simt::{Half, warp};

use super::work::Work;
use super::{Params, Pipelines};
use crate::parts::pipeline::Pipeline;
use crate::parts::tile::{SharedTile, Tile};

/// What one producer loads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    All,
    QueriesAndKeys,
    Values,
}

pub fn produce<T: Half, const KEYS: usize, const ATOMS: usize, const GENERAL: bool>(
    params: &Params,
    mut pipelines: Pipelines<T, KEYS, ATOMS>,
    role: Role,
) {
    let ([q, k, v], sequences) = (params.inputs(), &params.problem.sequences);
    let (has_keys, has_values) = (role != Role::Values, role != Role::QueriesAndKeys);
    for work in params.own_work::<KEYS, GENERAL>() {
        if GENERAL && work.is_padding() {
            continue;
        }
        let (kv_head, mut key) = (params.group.div_rem(work.head).0, work.last_key);
        let load = |pipeline: &mut Pipeline<Tile<T, KEYS, ATOMS>>, tensor: Tensor, key: u32| {
            if GENERAL && sequences.pages.table.is_some() {
                load_pages(params, pipeline, tensor, &work, [key, kv_head]);
            } else {
                let batch = work.batch(GENERAL && sequences.key_starts.is_some());
                load_tile::<_, _, _, GENERAL>(
                    pipeline,
                    tensor,
                    [0, work.sequence.first_key + key, kv_head, batch],
                );
            }
        };
        // Loads follow the order in which the consumers free the stages: K before Q, and K a step ahead of V.
        if has_keys {
            load(&mut pipelines.k, k, key);
            let batch = work.batch(GENERAL && sequences.query_starts.is_some());
            let origin = [0, work.sequence.first_query + work.query, work.head, batch];
            load_tile::<_, _, _, GENERAL>(&mut pipelines.q, q, origin);
        }
        while key > work.first_key {
            if has_keys {
                load(&mut pipelines.k, k, key - KEYS as u32);
            }
            if has_values {
                load(&mut pipelines.v, v, key);
            }
            key -= KEYS as u32;
        }
        if has_values {
            load(&mut pipelines.v, v, work.first_key);
        }
    }
}

fn load_tile<T: Half, const ROWS: usize, const ATOMS: usize, const WHOLE_WARP: bool>(
    pipeline: &mut Pipeline<Tile<T, ROWS, ATOMS>>,
    tensor: Tensor,
    origin: [u32; 4],
) {
    let chosen = || !WHOLE_WARP || warp::elect();
    let (tile, full) = if WHOLE_WARP {
        pipeline.acquire_part(size_of::<Tile<T, ROWS, ATOMS>>() as u32, chosen)
    } else {
        pipeline.acquire()
    };
    if chosen() {
        tile.load_boxes(tensor, origin, full);
    }
}

/// A page past the sequence's end, or with a bad id, lies outside the tensor and so loads as zeros.
fn load_pages<T: Half, const KEYS: usize, const ATOMS: usize>(
    params: &Params,
    pipeline: &mut Pipeline<Tile<T, KEYS, ATOMS>>,
    tensor: Tensor,
    work: &Work,
    [key, kv_head]: [u32; 2],
) {
    let pages = &params.problem.sequences.pages;
    let row = warp::lane() << pages.shift.min(KEYS.ilog2());
    // The page ids are loaded first, so that the wait for the stage hides their latency.
    let page = if row < KEYS as u32 { params.problem.page_of(&work.sequence, key + row) } else { 0 };
    let (tile, full) = pipeline.acquire_part(size_of::<Tile<T, KEYS, ATOMS>>() as u32, warp::elect);
    warp::sync();
    if row < KEYS as u32 {
        for atom in 0..ATOMS as u32 {
            let origin = [64 * atom, pages.slot(key + row), kv_head, page.min(pages.count)];
            tensor.load(tile.atom_row(atom, row), origin, full, CachePolicy::Normal);
        }
    }
    warp::sync();
}
