//! The producer. One warp loads a 16-bit cache by TMA. An FP8 cache goes through the registers of all four, which widen
//! it, so that the consumers' products and sums are those of 16 bits.

use core::array;

use ferrokern_simt::math::permute_bytes;
use ferrokern_simt::tma::{self, CachePolicy, ROW_BYTES};
use ferrokern_simt::{Global, Half, Shared, Vector, e4m3, thread, warp, wgmma};

use super::{ATOMS, Params, STEP, Stage, VALUE_ATOMS, pipeline, posted_work, stored};
use crate::attention::loader::{KvLoader, LINE_BYTES, Side};
use crate::attention::work::Work;
use crate::parts::pipeline::{Pipeline, in_warpgroup};
use crate::parts::tile::SharedTile;
use crate::parts::vectors::{self, opaque_pointer};

/// The atoms of a stage's second part.
const REST_ATOMS: usize = ATOMS - VALUE_ATOMS;
/// Lanes that share an FP8 key. Their vectors make one atom's row once they are widened.
const KEY_LANES: u32 = 4;
/// The keys of a step that each thread has a share in.
const OWN_KEYS: usize = (STEP * KEY_LANES / wgmma::THREADS) as usize;
/// How many atoms the loads of FP8 run ahead of the widening. More would not fit the registers.
const ATOMS_AHEAD: usize = 5;

/// Has a warp start loading Q. Padding rows at the end of the tile keep what they held, and are never stored.
fn load_queries<T: Half>(params: &Params, Work { split, head, .. }: &Work) {
    let (shape, starts) = (&params.common.schedule.tile, params.common.problem.sequences.query_starts);
    let origin = [0, *head, split.sequence.first_query + split.query, split.sequence.batch(starts)];
    if warp::elect() {
        stored!(q_full)
            .arrive_expecting(shape.heads.value() * shape.queries.value() * ATOMS as u32 * ROW_BYTES);
        stored!(q).load_boxes(params.query.within(params), origin, stored!(q_full));
    }
    warp::sync();
}

/// Has a warp load Q and then every step, with a lane for each box of keys.
pub fn load_keys<T: Half>(params: &Params) {
    let (work, row) = (&posted_work::<T>().uniform(), warp::lane() << params.box_shift);
    let (loader, [mut key, end]) = (params.common.loader(work), work.split.keys);
    let (mut page, mut parts) = (loader.page_of(key + row % STEP), [pipeline::<T>(0), pipeline::<T>(1)]);
    load_queries::<T>(params, work);
    while key < end {
        let next_page = loader.page_of(key + STEP + row % STEP);
        load_part::<T, VALUE_ATOMS>(params, work, (0, &mut parts[0]), [page, key, row]);
        load_part::<T, REST_ATOMS>(params, work, (1, &mut parts[1]), [page, key, row]);
        (key, page) = (key + STEP, next_page);
    }
}

/// Loads a `part` of the step from `key`. This lane's box is on `page`, and starts at `row`.
fn load_part<T: Half, const PART_ATOMS: usize>(
    params: &Params,
    work: &Work,
    (part, pipeline): (usize, &mut Pipeline<Stage<T, ATOMS>>),
    [page, key, row]: [u32; 3],
) {
    let (common, tensor) = (&params.common, params.key[part].within(params));
    let policy = if common.schedule.reads_once(work) { CachePolicy::EvictFirst } else { CachePolicy::Normal };
    let (stage, full) = pipeline.acquire_part(size_of::<Stage<T, PART_ATOMS>>() as u32, warp::elect);
    warp::sync();
    if row < STEP {
        let tile = stage.atom_row((part * VALUE_ATOMS) as u32, 0).cast::<Stage<T, PART_ATOMS>>();
        common.loader(work).load_box((tile, row), tensor, [page, key + row], full, policy);
    }
    warp::sync();
}

/// A thread's share of an FP8 key: a vector in each 64 columns.
#[derive(Clone, Copy)]
struct Share {
    first: Global<e4m3>,
    /// The columns from `first` on, or zero if the key is not to be read.
    columns: u32,
}

impl Share {
    /// The row in a stage of this thread's key `index`.
    fn row(index: usize) -> u32 {
        thread::opaque(in_warpgroup()) / KEY_LANES + index as u32 * (wgmma::THREADS / KEY_LANES)
    }

    fn lane() -> u32 {
        thread::opaque(thread::index()) % KEY_LANES
    }

    /// Of `key`, which is on `page`.
    fn new(loader: &KvLoader, page: u32, key: u32) -> Self {
        let ((start, keys), column) = (loader.token::<e4m3>(Side::Keys, page, key), 16 * Self::lane());
        let columns = if keys > 0 { loader.problem.head_dim.saturating_sub(column) } else { 0 };
        Self { first: opaque_pointer(start.at(column as usize)), columns }
    }

    /// The key's lanes take its lines in turn.
    fn prefetch(self) {
        for round in 0..2 {
            let column = (round * KEY_LANES + Self::lane()) * LINE_BYTES as u32 - 16 * Self::lane();
            if column < self.columns {
                self.first.at(column as usize).prefetch();
            }
        }
    }

    fn load(self, atom: usize) -> Vector<e4m3> {
        vectors::load(self.first.at(64 * atom), self.columns.saturating_sub(64 * atom as u32), true)
    }
}

/// Has the warpgroup load Q, and then widen every step of an FP8 cache into the stages.
///
/// Registers hold too little to hide the latency of memory. So a step's keys are prefetched into L2 during the step
/// before it, and its page ids are loaded during the one before that.
pub fn widen_keys<T: Half>(params: &Params) {
    let (common, work) = (&params.common, &posted_work::<T>().uniform());
    let (loader, [mut key, end]) = (common.loader(work), work.split.keys);
    let pages_of = |key: u32| -> [u32; OWN_KEYS] { array::from_fn(|i| loader.page_of(key + Share::row(i))) };
    let shares_of = |pages: [u32; OWN_KEYS], key: u32| -> [Share; OWN_KEYS] {
        array::from_fn(|i| Share::new(&loader, pages[i], key + Share::row(i)))
    };
    let (mut pages, mut next_pages) = (pages_of(key), pages_of(key + STEP));
    if warp::index() == 0 {
        load_queries::<T>(params, work);
    }
    let mut parts = [pipeline::<T>(0), pipeline::<T>(1)];
    while key < end {
        let shares = shares_of(pages, key);
        let load = |atom: usize| -> [_; OWN_KEYS] { array::from_fn(|i| shares[i].load(atom)) };
        let mut loaded: [_; ATOMS_AHEAD] = array::from_fn(load);
        if key + STEP < end {
            let next = shares_of(next_pages, key + STEP);
            (0..OWN_KEYS).for_each(|i| next[i].prefetch());
        }
        (pages, next_pages) = (next_pages, pages_of(key + 2 * STEP));
        let mut fill = |part: usize, first_atom: usize, end_atom: usize| {
            let (stage, full) = parts[part].acquire_part(0, || false);
            for atom in first_atom..end_atom {
                (0..OWN_KEYS)
                    .for_each(|i| store_widened(stage, Share::row(i), atom, loaded[atom % ATOMS_AHEAD][i]));
                if atom + ATOMS_AHEAD < ATOMS {
                    loaded[atom % ATOMS_AHEAD] = load(atom + ATOMS_AHEAD);
                }
            }
            tma::fence_proxy_async();
            warp::sync();
            full.arrive_if(warp::lane() == 0);
        };
        fill(0, 0, VALUE_ATOMS);
        fill(1, VALUE_ATOMS, ATOMS);
        key += STEP;
    }
}

/// Stores this thread's vector of an atom's `row` as two vectors of `T`.
fn store_widened<T: Half>(stage: Shared<Stage<T, ATOMS>>, row: u32, atom: usize, bytes: Vector<e4m3>) {
    for half in 0..2 {
        // `widen` pairs a word's even bytes and its odd ones, so the middle two change places first.
        let widen = |word: usize| e4m3::widen::<T>(permute_bytes(bytes.words[2 * half + word], 0, 0x3120));
        let ([a, b], [c, d]) = (widen(0), widen(1));
        let place = stage.vector(row, 2 * Share::lane() + half as u32);
        place.bytes_on(atom as u32 * STEP * ROW_BYTES).store(Vector::<T>::from_words([a, b, c, d]));
    }
}
