//! Each row of the output is the sum of a row from each of a few tables.

use core::array;

use ferrokern_simt::{Address, Float, Global, Half, Vector, bf16, f16, kernels, thread, warp};

use crate::parts::elementwise::{Elementwise, Piece, THREADS};
use crate::parts::faults::{Faults, culprits};
use crate::parts::schedule::{NAIVE_THREADS, thread_items};
use crate::parts::vectors::{self, widen};
use crate::parts::weight::UNIT;
use crate::parts::weight::runs::{self, Runs};

culprits! {
    op: "Embedding";
    TokenIds: i32 = "ids", "numbers of rows of their table";
}

/// Words, positions and segments.
pub const MAX_TABLES: usize = 3;
/// Pieces that a thread has in flight.
pub const PIECES: usize = 1;

/// A table, and the row that each token takes from it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Table {
    /// Null for a table that was left out.
    pub address: Address,
    pub rows: usize,
    pub row_stride: usize,
    pub ids: Address,
    pub id_stride: usize,
}

/// The parameters of the kernels for plain tables.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub elementwise: Elementwise,
    pub tables: [Table; MAX_TABLES],
    pub faults: Faults,
}

/// The parameters of the kernels whose first table is a quantized weight.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct QuantizedParams {
    /// Those of the output's rows.
    pub runs: Runs,
    /// The first has only its ids and its number of rows.
    pub tables: [Table; MAX_TABLES],
    /// Its rows are contiguous.
    pub output: Address,
    /// In elements.
    pub row_stride: usize,
    /// The output's tokens and columns.
    pub shape: [usize; 2],
    /// Whether every row of the output and of the other tables starts at a multiple of 16 bytes.
    pub aligned: bool,
    /// Where to report.
    pub faults: Faults,
}

impl Table {
    fn id(&self, token: usize) -> i32 {
        self.ids.of().at(token * self.id_stride).load()
    }

    /// The row of `id`, and whether it exists. The thread of a token's first column reports one that does not.
    fn row<T>(&self, id: i32, [token, column]: [usize; 2], faults: &Faults) -> (Global<T>, bool) {
        let exists = id >= 0 && (id as usize) < self.rows;
        if !exists && column == 0 {
            faults.report(Culprit::TokenIds, token, id as u32);
        }
        (self.address.of().at((id as usize).wrapping_mul(self.row_stride)), exists)
    }
}

fn tuned<T: Float>(Params { elementwise, tables, faults }: &Params) {
    let start = |piece: Piece| {
        let is_read = |i: usize| piece.count > 0 && tables[i].address.is_some();
        let ids: [_; MAX_TABLES] = array::from_fn(|i| if is_read(i) { tables[i].id(piece.row) } else { 0 });
        array::from_fn::<_, MAX_TABLES, _>(|i| {
            let (row, exists) = if is_read(i) {
                tables[i].row::<T>(ids[i], [piece.row, piece.column], faults)
            } else {
                (Address::NULL.of(), false)
            };
            piece.only_if(exists).fetch(row)
        })
    };
    elementwise.run_any::<T, _, PIECES>(start, |_, fetches| {
        let mut sums = widen(fetches[0].vector());
        for table in 1..MAX_TABLES {
            if tables[table].address.is_some() {
                let terms = widen(fetches[table].vector());
                sums = array::from_fn(|i| sums[i] + terms[i]);
            }
        }
        Vector::from_fn(|i| sums[i])
    });
}

fn naive<T: Float>(Params { elementwise, tables, faults }: &Params) {
    elementwise.run_naive(|token, _, column| {
        let mut sum = -0.0;
        for i in 0..MAX_TABLES {
            if tables[i].address.is_some() {
                let (row, exists) = tables[i].row::<T>(tables[i].id(token), [token, column], faults);
                sum += if exists { row.at(column).load().to_f32() } else { 0.0 };
            }
        }
        T::from_f32(sum)
    });
}

impl QuantizedParams {
    /// The token's row of the weight, if it has that row. The thread of `column` 0 reports otherwise.
    fn weight_row(&self, token: usize, column: usize) -> Option<usize> {
        let id = self.tables[0].id(token);
        self.tables[0].row::<u8>(id, [token, column], &self.faults).1.then_some(id as usize)
    }

    /// Adds the other tables to `count` values of the weight from `column`, and stores the sums.
    fn store<T: Half>(&self, [token, column]: [usize; 2], values: Vector<T>, count: u32) {
        let (mut sums, vectorized) = (widen(values), self.aligned && count == 8);
        for table in 1..MAX_TABLES {
            let table = &self.tables[table];
            if table.address.is_some() {
                let (row, exists) = table.row::<T>(table.id(token), [token, column], &self.faults);
                let terms = widen(vectors::load(row.at(column), if exists { count } else { 0 }, vectorized));
                sums = array::from_fn(|i| sums[i] + terms[i]);
            }
        }
        let target = self.output.of().at(token * self.row_stride + column);
        vectors::store(target, Vector::<T>::from_fn(|i| sums[i]), count, vectorized);
    }
}

fn quantized<T: Half>(params: &QuantizedParams) {
    thread::await_inputs();
    for (token, first) in params.runs.own() {
        let row = params.weight_row(token, first + warp::lane() as usize);
        params
            .runs
            .decode::<T>(row, first, |column, values, count| params.store([token, column], values, count));
    }
}

fn quantized_naive<T: Half>(params: &QuantizedParams) {
    let (weight, [tokens, columns]) = (&params.runs.weight, params.shape);
    for (token, packed) in thread_items(tokens * columns).map(|item| (item / columns, item % columns)) {
        let bits = params.weight_row(token, packed).map_or(0, |row| {
            let row = weight.row(row);
            let pairs = row.encoding.decode::<T>(row.load((packed / UNIT) as u32));
            (0..UNIT).fold(
                0,
                |bits, i| if i == packed % UNIT { pairs[i / 2] >> (i % 2 * 16) & 0xffff } else { bits },
            )
        });
        params.store::<T>([token, weight.column(packed)], Vector::from_words([bits, 0, 0, 0]), 1);
    }
}

kernels! {
    /// A warp for each run of a row.
    pub static QUANTIZED: QuantizedParams = embedding_quantized<T in [f16, bf16]> {
        body: quantized::<T>, targets: Both, threads: runs::THREADS, blocks_per_sm: 2, shared_bytes: runs::SHARED_BYTES,
    }
    /// A thread for each element.
    pub static QUANTIZED_NAIVE: QuantizedParams = embedding_quantized_naive<T in [f16, bf16]> {
        body: quantized_naive::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// One pass, in vectors.
    pub static TUNED: Params = embedding<T in [f16, bf16, f32]> {
        body: tuned::<T>, targets: Both, threads: THREADS, blocks_per_sm: 8, shared_bytes: 0,
    }
    /// A thread for each element.
    pub static NAIVE: Params = embedding_naive<T in [f16, bf16, f32]> {
        body: naive::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
