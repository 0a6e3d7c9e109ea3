//! The KV loader, which finds a sequence's keys and values in any kind of cache and brings them into shared memory.
//!
//! Whatever does not exist loads as zeros: keys past the sequence's end, pages with a bad id, and pages wholly behind
//! the window, whose ids are not even read.

use ferrokern_simt::tma::{CachePolicy, Tensor};
use ferrokern_simt::{Global, Mbarrier, Scalar, Shared, Vector, copy, e4m3, thread, warp};

use super::sequences::Sequence;
use super::{Heads, Problem};
use crate::parts::schedule::every;
use crate::parts::tile::SharedTile;
use crate::parts::vectors::opaque_pointer;
use crate::parts::{fragment, vectors};

/// The most keys that a warp copies at a time, from a multiple of their number.
pub const RUN_KEYS: u32 = 16;
/// What one prefetch brings into L2.
pub(super) const LINE_BYTES: usize = 128;
/// The id of a page that is not read.
const ABSENT: u32 = u32::MAX;

/// The keys or the values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Keys,
    Values,
}

/// The rows of a tile that one warp fills by `cp.async`.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub first_row: u32,
    /// 4, 8 or [`RUN_KEYS`].
    pub rows: u32,
    /// Vectors in a row.
    pub width: u32,
    /// Whether the kernel also takes tensors that are not aligned.
    pub may_gather: bool,
}

/// One KV head of one sequence.
#[derive(Clone, Copy)]
pub(super) struct KvLoader<'a> {
    pub problem: &'a Problem,
    pub sequence: &'a Sequence,
    pub kv_head: u32,
}

/// The pages of a warp's runs, which are `stride` keys apart, loaded ahead of their use. With a load for each run, one
/// sequence of 8192 keys takes an H100 4% longer.
pub(super) struct RunPages {
    /// If each run lies in one page, the lanes hold the pages of 32 runs. Otherwise they hold the next run's.
    ids: u32,
    stride: u32,
}

impl RunPages {
    /// From the run at `key`.
    pub fn new(loader: &KvLoader, key: u32, stride: u32) -> Self {
        let (lane, first) = (fragment::opaque_lane(), key - key / stride % warp::LANES * stride);
        let own = if loader.has_whole_runs() { first + lane * stride } else { key + lane % RUN_KEYS };
        Self { ids: loader.page_of(own), stride }
    }

    /// [`KvLoader::pages_of_run`] for the next run, which is at `key`.
    pub fn take(&mut self, loader: &KvLoader, key: u32) -> u32 {
        let (lane, is_whole) = (key / self.stride % warp::LANES, loader.has_whole_runs());
        let pages = warp::broadcast(self.ids, if is_whole { lane } else { fragment::opaque_lane() });
        if !is_whole || lane == warp::LANES - 1 {
            thread::keep_branch();
            *self = Self::new(loader, key + self.stride, self.stride);
        }
        pages
    }
}

impl KvLoader<'_> {
    /// The keys or the values, and their head dim.
    pub fn tensor(&self, side: Side) -> (&Heads, u32) {
        let problem = self.problem;
        if side == Side::Keys {
            (&problem.key, problem.head_dim)
        } else {
            (&problem.value, problem.value_dim)
        }
    }

    /// The id of the page that holds `key`. This is the loader's only dependent load, so kernels start it early.
    pub fn page_of(&self, key: u32) -> u32 {
        let (pages, sequence) = (&self.problem.sequences.pages, self.sequence);
        let (page, slot) = pages.size.div_rem(key);
        let is_seen =
            (key - slot + pages.size.value()) as i32 > sequence.position(0) - self.problem.scoring.behind;
        if pages.table.is_some() && key < sequence.keys && is_seen {
            pages.id(sequence.index, page)
        } else {
            ABSENT
        }
    }

    /// Whether each run lies in one page.
    fn has_whole_runs(&self) -> bool {
        self.problem.sequences.pages.size.value().is_multiple_of(RUN_KEYS)
    }

    /// What [`copy_run`](Self::copy_run) needs for the run from `key`: its page, or else that of one key in each lane.
    pub fn pages_of_run(&self, key: u32) -> u32 {
        self.page_of(if self.has_whole_runs() { key } else { key + fragment::opaque_lane() % RUN_KEYS })
    }

    /// The place of `key`, which is on `page`, along the tensors' first two axes; and how many keys of the sequence
    /// are left from there, or zero if it is not to be read.
    fn locate(&self, page: u32, key: u32) -> (usize, u32, u32) {
        let (pages, keys) = (&self.problem.sequences.pages, self.sequence.keys.saturating_sub(key));
        if !pages.table.is_some() {
            (self.sequence.index, self.sequence.first_key + key, keys)
        } else if page < pages.count {
            (page as usize, pages.size.div_rem(key).1, keys)
        } else {
            (0, 0, 0)
        }
    }

    /// The address of a key or a value on `page`, and what [`locate`](Self::locate) says is left.
    pub fn token<C>(&self, side: Side, page: u32, key: u32) -> (Global<C>, u32) {
        let (batch, token, keys) = self.locate(page, key);
        (self.tensor(side).0.token(batch, self.kv_head, token), keys)
    }

    /// Has some `threads` prefetch the keys and values in a `span`. The sequence may be a speculative one.
    pub fn prefetch<C>(&self, [first, end]: [u32; 2], thread: u32, threads: u32) {
        let (sequences, sequence) = (&self.problem.sequences, self.sequence);
        if sequence.index >= sequences.count || sequence.keys > sequences.keys {
            return;
        }
        for key in every(first as usize + thread as usize, threads as usize, end as usize) {
            thread::keep_rolled();
            let page = self.page_of(key as u32);
            let lines = |side: Side| {
                let (start, left) = self.token::<C>(side, page, key as u32);
                let dim = if left > 0 { self.tensor(side).1 } else { 0 };
                for column in every(0, LINE_BYTES / size_of::<C>(), dim as usize) {
                    thread::keep_rolled();
                    start.at(column).prefetch();
                }
            };
            lines(Side::Keys);
            lines(Side::Values);
        }
    }

    /// What the products of [widened](e4m3::widen) FP8 keys or values must be multiplied by.
    pub fn scale(&self, side: Side) -> f32 {
        self.problem.scales[side as usize].at(self.kv_head as usize).load() * e4m3::WIDEN_FACTOR
    }

    /// Has the warp start copying the run from `key` into each of `tiles`, given its
    /// [`pages_of_run`](Self::pages_of_run).
    pub fn copy_run<C: Scalar>(
        &self,
        tiles: &[(impl SharedTile<C>, Side)],
        run: Run,
        [pages, key]: [u32; 2],
    ) {
        let (batch, token, keys) = self.locate(pages, key);
        if keys < run.rows || self.problem.whole_dim != run.width * C::PER_VECTOR as u32 {
            (0..tiles.len()).for_each(|i| self.copy_ragged(tiles[i], run, [pages, key]));
        } else {
            (0..tiles.len()).for_each(|i| self.copy_whole(tiles[i], run, batch, token));
        }
    }

    /// The keys that [`copy_dense`](Self::copy_dense) can take, in rows of `width` vectors: all of them, or none.
    pub fn dense_keys<C: Scalar>(&self, width: u32) -> u32 {
        let Problem { sequences, whole_dim, .. } = self.problem;
        if *whole_dim == width * C::PER_VECTOR as u32 && !sequences.pages.table.is_some() {
            self.sequence.keys
        } else {
            0
        }
    }

    /// A short cut for [`copy_run`](Self::copy_run).
    pub fn copy_dense<C: Scalar>(&self, tile: (impl SharedTile<C>, Side), run: Run, key: u32) {
        self.copy_whole(tile, run, self.sequence.index, self.sequence.first_key + key);
    }

    /// Copies a run that needs no bounds, which takes a third of the instructions. Eight lanes take each row's atoms.
    fn copy_whole<C: Scalar>(
        &self,
        (tile, side): (impl SharedTile<C>, Side),
        run: Run,
        batch: usize,
        token: u32,
    ) {
        let (tensor, atoms) = (self.tensor(side).0, run.width.div_ceil(8));
        let (own_row, own_vector) = (fragment::opaque_lane() / 8, fragment::opaque_lane() % 8);
        let first = tensor.token::<C>(batch, self.kv_head, token + own_row).cast::<Vector<C>>();
        let mut source = opaque_pointer(first.at(own_vector as usize));
        // The loop stays rolled for the widest heads, whose addresses would not fit the registers.
        for pass in 0..if atoms < 4 { run.rows / 4 } else { thread::opaque(run.rows / 4) } {
            thread::keep_rolled();
            for atom in 0..atoms {
                let target = tile.vector(run.first_row + own_row + 4 * pass, own_vector + 8 * atom);
                copy::start_if(
                    target,
                    source.at(8 * atom as usize),
                    run.width >= 8 || own_vector < run.width,
                );
            }
            source = source.cast::<C>().at(4 * tensor.token_stride).cast();
        }
    }

    /// Copies any other run, with zeros for what does not exist.
    fn copy_ragged<C: Scalar>(
        &self,
        (tile, side): (impl SharedTile<C>, Side),
        run: Run,
        [pages, key]: [u32; 2],
    ) {
        let ((tensor, dim), per_vector) = (self.tensor(side), C::PER_VECTOR as u32);
        let (own_row, own_vector) = (fragment::opaque_lane() / 8, fragment::opaque_lane() % 8);
        let (is_aligned, is_own) =
            (tensor.aligned || !run.may_gather, run.width >= 8 || own_vector < run.width);
        let (first, keys) = self.token::<C>(side, pages, key);
        for pass in 0..thread::opaque(run.rows / 4) {
            thread::keep_rolled();
            let row = own_row + 4 * pass;
            let (start, keys) = if self.has_whole_runs() {
                (first.at(row as usize * tensor.token_stride), keys.saturating_sub(row))
            } else {
                self.token::<C>(side, warp::broadcast(pages, row), key + row)
            };
            for vector in (0..run.width.div_ceil(8)).map(|atom| own_vector + 8 * atom) {
                let (target, source) =
                    (tile.vector(run.first_row + row, vector), start.at((vector * per_vector) as usize));
                let count =
                    if keys > 0 { dim.saturating_sub(vector * per_vector).min(per_vector) } else { 0 };
                if is_own && is_aligned {
                    copy::start(target, source.cast(), count * size_of::<C>() as u32);
                } else if is_own {
                    target.store(vectors::load(source, count, false));
                }
            }
        }
    }

    /// Hopper: starts loading the rows of `tile` from `row` with one box of keys or values from `key`, which is on
    /// `page`. An absent page lies outside the tensor, and so loads as zeros.
    pub fn load_box<T: Scalar, Step: SharedTile<T>>(
        &self,
        (tile, row): (Step, u32),
        tensor: Tensor,
        [page, key]: [u32; 2],
        full: Shared<Mbarrier>,
        policy: CachePolicy,
    ) {
        let (sequences, pages) = (&self.problem.sequences, &self.problem.sequences.pages);
        let [token, batch] = if pages.table.is_some() {
            [pages.size.div_rem(key).1, page.min(pages.count)]
        } else {
            [self.sequence.first_key + key, self.sequence.batch(sequences.key_starts)]
        };
        for atom in 0..Step::ATOMS {
            let origin = [atom * Step::ATOM_COLUMNS, token, self.kv_head, batch];
            tensor.load(tile.atom_row(atom, row), origin, full, policy);
        }
    }
}
