//! The kernel for short rows that are no whole number of vectors, and that follow each other without a gap.
//!
//! A block's rows together are whole, aligned vectors. So they move as one run, through shared memory.

use core::array;

use ferrokern_simt::thread::{self, keep_branch};
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Float, Global, Shared, Vector, copy};

use super::persistent::VECTORS;
use super::{MIN_ROW_THREADS, RowOp, RowParams, SHORT_THREADS, Span, Statistic, ThreadMapping};
use crate::parts::rows::{RowIndex, Rows};
use crate::parts::schedule::admit_and_await;
use crate::parts::vectors;

/// Threads that share a row. On an H200, rows that need more are faster in the peeled kernel.
pub const ROW_THREADS: u32 = MIN_ROW_THREADS;
const BLOCK_ROWS: u32 = SHORT_THREADS / ROW_THREADS;
const ROW_VECTORS: u32 = ROW_THREADS * VECTORS as u32;
/// Vectors of shared memory for one operand. It is padded, since a thread without columns reads a little past the
/// last row.
const SLOT: u32 = BLOCK_ROWS * ROW_VECTORS + 8;
/// The input, the addend, the weight and the bias.
pub const SHARED_BYTES: u32 = 16 * 2 * (SLOT + ROW_VECTORS);

/// A block's rows, as one run of elements in shared memory.
#[derive(Clone, Copy)]
pub(super) struct Run<T> {
    slot: Shared<T>,
    len: u32,
    /// Where this thread's row starts in it.
    own_start: u32,
}

impl<T: Float> Run<T> {
    const WHOLE: u32 = T::PER_VECTOR as u32;

    fn for_own_vectors<const N: usize>(
        self,
        memory: Global<T>,
        visit: impl Fn(Shared<Vector<T>>, Global<Vector<T>>),
    ) {
        let (own, memory) =
            (self.slot.cast().at(thread::index()), memory.cast().at(thread::index() as usize));
        let left = (self.len / Self::WHOLE) as i32 - thread::index() as i32;
        for offset in (0..N as u32).map(|i| i * SHORT_THREADS) {
            if left > offset as i32 {
                visit(thread::opaque(own).at(offset), memory.at(offset as usize));
            }
        }
    }

    fn start_load<const N: usize>(self, source: Global<T>) {
        self.for_own_vectors::<N>(source, |own, source| copy::start_if(own, source, true));
        let (last, rest) = (self.len / Self::WHOLE, self.len % Self::WHOLE);
        if rest > 0 && thread::index() == 0 {
            keep_branch();
            copy::start(
                self.slot.cast().at(last),
                source.cast::<Vector<T>>().at(last as usize),
                rest * size_of::<T>() as u32,
            );
        }
    }

    fn own_vector<const N: usize>(self, span: Span<T, N>, i: usize) -> Shared<T> {
        thread::opaque(self.slot.at(self.own_start + span.lane * Self::WHOLE))
            .at(i as u32 * ROW_THREADS * Self::WHOLE)
    }

    /// This thread's vectors. Those that do not exist may hold anything.
    fn take<const N: usize>(self, span: Span<T, N>) -> [Vector<T>; N] {
        let misalignment = self.own_start % (Self::WHOLE / 4);
        let words = Self { own_start: self.own_start - misalignment, ..self };
        span.collect(|i| {
            let word = |j: usize| words.own_vector(span, i).cast::<u32>().at(j as u32).load();
            let last = if size_of::<T>() == 2 { word(4) } else { 0 };
            vectors::realign(
                Vector::from_words(array::from_fn(word)),
                Vector::from_words([last; 4]),
                misalignment,
            )
        })
    }

    /// Stores every thread's `vectors` through shared memory. `row` is this thread's row of the output. The whole
    /// block calls this.
    pub fn store<const N: usize>(self, span: Span<T, N>, row: Global<T>, vectors: &[Vector<T>; N]) {
        thread::sync_block();
        span.for_each(|i| {
            let own = self.own_vector(span, i);
            let store = |j: usize| match size_of::<T>() {
                2 => own.at(j as u32).cast().store((vectors[i].words[j / 2] >> (j % 2 * 16)) as u16),
                _ => own.at(j as u32).cast().store(vectors[i].words[j]),
            };
            if span.exceeds(i, Self::WHOLE - 1) {
                return (0..T::PER_VECTOR).for_each(store);
            }
            keep_branch();
            for j in 0..T::PER_VECTOR - 1 {
                if j == 0 || span.exceeds(i, j as u32) {
                    store(j);
                }
            }
        });
        thread::sync_block();
        let target = row.at((self.own_start as usize).wrapping_neg());
        self.for_own_vectors::<N>(target, |own, target| target.store(own.load()));
        let element = (self.len & !(Self::WHOLE - 1)) + thread::index();
        if element < self.len {
            keep_branch();
            target.at(element as usize).store(self.slot.at(element).load());
        }
    }
}

/// This thread's row in its block. 16-bit rows of an odd width alternate between two warps, so that the rows of one
/// warp start in different banks.
fn own_row<T>(columns: u32) -> u32 {
    let (warp, in_warp, warp_rows) = (warp::index(), warp::lane() / ROW_THREADS, LANES / ROW_THREADS);
    if size_of::<T>() == 2 && columns % 2 == 1 {
        (warp & !1) * warp_rows + 2 * in_warp + warp % 2
    } else {
        warp * warp_rows + in_warp
    }
}

pub(crate) fn run<T: Float, O: RowOp<T>>(rows: &RowParams, op: &O) {
    // The kernel is bound by instruction issue, and each vector that a thread could hold costs instructions even if
    // unused.
    if rows.mapping.vectors <= 5 { holding::<T, O, 5>(rows, op) } else { holding::<T, O, VECTORS>(rows, op) }
}

fn holding<T: Float, O: RowOp<T>, const N: usize>(rows: &RowParams, op: &O) {
    let (ThreadMapping { vectors, rows_ahead, .. }, whole) = (rows.mapping, Run::<T>::WHOLE);
    let (count, columns, first_row) =
        (rows.space.count as u32, rows.columns as u32, thread::block() * BLOCK_ROWS);
    let len_from = |row: u32| count.saturating_sub(row).min(BLOCK_ROWS) * columns;
    let start_of = |operand: &Rows, row: u32| operand.row::<T>(RowIndex::flat(row as usize));
    let (room, own_row) = (Shared::<Vector<T>>::base(), own_row::<T>(columns));
    let input = Run { slot: room.cast::<T>(), len: len_from(first_row), own_start: own_row * columns };
    let (addend, affine) = (Run { slot: room.at(SLOT).cast(), ..input }, room.at(2 * SLOT));
    admit_and_await();

    input.start_load::<N>(start_of(&rows.input, first_row));
    let gathers_addend = O::CAN_GATHER_ADDEND && rows.gathers_addend;
    if rows.addend.address.is_some() && !gathers_addend {
        keep_branch();
        addend.start_load::<N>(start_of(&rows.addend, first_row));
    }
    if thread::index() < O::AFFINE_COUNT as u32 * ROW_VECTORS {
        let ([weight, bias], column) = (rows.affine, thread::index() % ROW_VECTORS * whole);
        let param = if thread::index() < ROW_VECTORS { weight } else { bias };
        let count = if param.is_some() { columns.saturating_sub(column).min(whole) } else { 0 };
        let source = if count > 0 { param.of::<T>().at(column as usize) } else { weight.of() };
        copy::start(affine.at(thread::index()), source.cast(), count * size_of::<T>() as u32);
    }
    copy::commit();
    let ahead = thread::index() * 128 / size_of::<T>() as u32;
    if ahead < len_from(first_row + rows_ahead) {
        start_of(&rows.input, first_row + rows_ahead).at(ahead as usize).prefetch();
    }
    copy::wait::<0>();
    thread::sync_block();

    let row = first_row + own_row;
    let span =
        Span::<T, N>::new(0, ROW_THREADS, vectors, rows.columns, false).only_if(row < count).in_run(input);
    let addends = || match gathers_addend {
        true => array::from_fn(|i| span.gather(rows.addend.row(rows.space.small_index(row)), i)),
        false => addend.take(span),
    };
    let mut parts = op.add_all(input.take(span), rows.addend.address.is_some(), addends);
    let own = op.measure(span, &mut parts);
    let weights = |i: usize| {
        let load = |param: usize| span.own_vector(affine.at(param as u32 * ROW_VECTORS), i).load();
        array::from_fn(|param| if param < O::AFFINE_COUNT { load(param) } else { Vector::ZERO })
    };
    op.write(span, RowIndex::flat(row as usize), &parts, weights, [own, own.across_lanes(ROW_THREADS)]);
}
