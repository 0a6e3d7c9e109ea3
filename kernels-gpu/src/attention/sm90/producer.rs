//! The producer. In the plain kernel it is one thread. The general kernel has a warp for Q and K and another for V,
//! with a lane for each page, since one warp cannot issue the TMA loads of small pages fast enough.

use ferrokern_simt::tma::{CachePolicy, ROW_BYTES, Tensor};
use ferrokern_simt::{Half, warp};

use super::{POSTED, Params, Pipelines, Queries};
use crate::attention::loader::KvLoader;
use crate::attention::work::Work;
use crate::parts::pipeline::Pipeline;
use crate::parts::tile::{SharedTile, Tile};

/// What one producer loads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    All,
    QueriesAndKeys,
    Values,
}

pub fn produce<
    T: Half,
    const KEYS: usize,
    const ATOMS: usize,
    const VALUE_ATOMS: usize,
    const GENERAL: bool,
>(
    params: &Params,
    mut pipelines: Pipelines<T, KEYS, ATOMS, VALUE_ATOMS>,
    role: Role,
) {
    let [q, k, v] = params.inputs();
    let (has_keys, has_values) = (role != Role::Values, role != Role::QueriesAndKeys);
    let (posted, mut tiles) = (pipelines.posted, 0);
    let mut post = |work: Work| {
        if warp::elect() {
            work.post(posted.get(tiles % POSTED as u32));
        }
        warp::sync();
        tiles += 1;
    };
    for work in params.own_work::<KEYS, GENERAL>() {
        if GENERAL && work.is_padding() {
            continue;
        }
        let (first_key, mut key) = (work.split.keys[0], work.last_step(KEYS as u32));
        let mut page = 0;
        // Loads follow the order in which the consumers free the stages: K before Q, and K a step ahead of V.
        if has_keys {
            load_step::<T, KEYS, _, GENERAL>(params, &mut pipelines.k, k, (&work, key), &mut page);
            if GENERAL {
                post(work);
            }
            load_queries::<T, ATOMS, GENERAL>(params, &mut pipelines.q, q, &work);
        }
        while key > first_key {
            if has_keys {
                load_step::<T, KEYS, _, GENERAL>(
                    params,
                    &mut pipelines.k,
                    k,
                    (&work, key - KEYS as u32),
                    &mut page,
                );
            }
            if has_values {
                load_step::<T, KEYS, _, GENERAL>(params, &mut pipelines.v, v, (&work, key), &mut page);
            }
            key -= KEYS as u32;
        }
        if has_values {
            load_step::<T, KEYS, _, GENERAL>(params, &mut pipelines.v, v, (&work, first_key), &mut page);
        }
    }
    if GENERAL && has_keys {
        // Padding tells the consumers that no tile follows.
        post(Work::default());
        pipelines.q.acquire_part(0, warp::elect);
    }
}

/// Q has one stage, so the consumers wait for its load between two tiles. Prefetching it into L2 first saves causal
/// attention over 512 tokens a tenth on an H100.
///
/// Padding rows at the end of a tile keep what they held. Their results are never stored.
fn load_queries<T: Half, const ATOMS: usize, const GENERAL: bool>(
    params: &Params,
    pipeline: &mut Pipeline<Queries<T, ATOMS>>,
    tensor: Tensor,
    Work { split, head, .. }: &Work,
) {
    if !GENERAL {
        let batch = split.sequence.index as u32;
        (0..ATOMS as u32).for_each(|atom| tensor.prefetch([64 * atom, split.query, *head, batch]));
        let (tile, full) = pipeline.acquire();
        return tile.load_boxes(tensor, [0, split.query, *head, batch], full);
    }
    let (shape, batch) = (&params.schedule.tile, split.sequence.batch(params.problem.sequences.query_starts));
    let bytes = shape.heads.value() * shape.queries.value() * ATOMS as u32 * ROW_BYTES;
    let (query, column) = (split.sequence.first_query + split.query, 64 * warp::lane());
    if warp::lane() < ATOMS as u32 {
        tensor.prefetch([column, *head, query, batch]);
    }
    let (tile, full) = pipeline.acquire_part(bytes, warp::elect);
    if warp::elect() {
        tile.load_boxes(tensor, [0, *head, query, batch], full);
    }
}

/// Loads the step of K or V from `key`.
fn load_step<T: Half, const KEYS: usize, const ATOMS: usize, const GENERAL: bool>(
    params: &Params,
    pipeline: &mut Pipeline<Tile<T, KEYS, ATOMS>>,
    tensor: Tensor,
    (work, key): (&Work, u32),
    page: &mut u32,
) {
    if GENERAL {
        return load_keys(params, pipeline, tensor, (work, key), page);
    }
    let (tile, full) = pipeline.acquire();
    tile.load_boxes(tensor, [0, key, work.kv_head, work.split.sequence.index as u32], full);
}

/// The general kernel's step of K or V, with a lane for each box.
///
/// A load of page ids takes about as long as a step. So the lanes take the steps in turn, and all load their `page` at
/// once.
fn load_keys<T: Half, const KEYS: usize, const ATOMS: usize>(
    params: &Params,
    pipeline: &mut Pipeline<Tile<T, KEYS, ATOMS>>,
    tensor: Tensor,
    (work, key): (&Work, u32),
    page: &mut u32,
) {
    let loader = KvLoader { problem: &params.problem, sequence: &work.split.sequence, kv_head: work.kv_head };
    // Keys from the step that loads the ids back to this step, and to this lane's.
    let back = (work.last_step(KEYS as u32) - key) & ((warp::LANES << params.box_shift) - 1);
    let row = (warp::lane() << params.box_shift) % KEYS as u32;
    let own_back = (warp::lane() << params.box_shift) - row;
    if back == 0 {
        *page = loader.page_of(key.saturating_sub(own_back) + row);
    }
    let (tile, full) = pipeline.acquire_part(size_of::<Tile<T, KEYS, ATOMS>>() as u32, warp::elect);
    warp::sync();
    if own_back == back {
        let policy =
            if params.schedule.reads_once(work) { CachePolicy::EvictFirst } else { CachePolicy::Normal };
        loader.load_box((tile, row), tensor, [*page, key + row], full, policy);
    }
    warp::sync();
}
