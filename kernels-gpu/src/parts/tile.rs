//! Tiles in shared memory, in the 128-byte swizzle, which TMA, `wgmma`, `ldmatrix` and `cp.async` all take without
//! bank conflicts.
//!
//! An *atom* here is a column of swizzle atoms: 128 bytes of each of the tile's rows. A wider tile is several atoms,
//! one after another.

use ferrokern_simt::tma::{CachePolicy, ROW_BYTES, Tensor};
use ferrokern_simt::wgmma::Descriptor;
use ferrokern_simt::{Global, Mbarrier, Scalar, Shared, Vector, copy, thread};

use super::vectors;

/// Vectors in an atom's row.
const ATOM_VECTORS: u32 = ROW_BYTES / 16;

/// `ROWS` rows of `ATOMS` × 128 bytes.
#[repr(C, align(1024))]
pub struct Tile<T, const ROWS: usize, const ATOMS: usize = 1>([[[Vector<T>; 8]; ROWS]; ATOMS]);

/// A rectangle of a row-major matrix in global memory.
#[derive(Clone, Copy)]
pub struct Window<T> {
    pub origin: Global<T>,
    /// In elements.
    pub row_stride: usize,
    /// How much of the rectangle lies inside the matrix.
    pub rows: u32,
    pub columns: u32,
    /// Whether every row starts at a multiple of 16 bytes.
    pub aligned: bool,
}

/// What a pointer to a [`Tile`] can do.
pub trait SharedTile<T: Scalar>: Copy {
    /// Bytes from one atom to the next.
    const ATOM_BYTES: u32;
    const ROWS: u32;
    const ATOMS: u32;
    /// Elements in an atom's row.
    const ATOM_COLUMNS: u32 = ROW_BYTES / size_of::<T>() as u32;

    fn start(self) -> Shared<Vector<T>>;

    /// Vector `index` of `row`, counted through all the atoms.
    fn vector(self, row: u32, index: u32) -> Shared<Vector<T>> {
        let position = (index % ATOM_VECTORS) ^ (row % 8);
        self.start().bytes_on(index / ATOM_VECTORS * Self::ATOM_BYTES + row * ROW_BYTES + position * 16)
    }

    /// Where a TMA box or a `wgmma` operand starts. `row` is a multiple of 8.
    fn atom_row(self, atom: u32, row: u32) -> Shared<Vector<T>> {
        self.start().bytes_on(atom * Self::ATOM_BYTES + row * ROW_BYTES)
    }

    /// The `wgmma` descriptor of a K-major operand: the rows from `row`, at their `step`th 32 bytes of K.
    fn k_major_descriptor(self, row: u32, step: u32) -> Descriptor {
        Descriptor::new(self.atom_row(0, row), 0).bytes_on(step / 4 * Self::ATOM_BYTES + step % 4 * 32)
    }

    /// The `wgmma` descriptor of an MN-major operand: every column, at the `step`th 16 rows of K.
    fn mn_major_descriptor(self, step: u32) -> Descriptor {
        Descriptor::new(self.start(), Self::ATOM_BYTES).bytes_on(step * 16 * ROW_BYTES)
    }

    /// Starts loading the whole tile by TMA, a box for each atom.
    fn load_boxes(self, tensor: Tensor, [column, row, z, w]: [u32; 4], barrier: Shared<Mbarrier>) {
        for atom in 0..Self::ATOMS {
            tensor.load(
                self.atom_row(atom, 0),
                [column + atom * Self::ATOM_COLUMNS, row, z, w],
                barrier,
                CachePolicy::Normal,
            );
        }
    }

    /// Has `threads` threads start filling the first `width` vectors of each row from `window`, with zeros
    /// where it ends. A `copy::wait` and a barrier finish the job.
    fn fill(self, window: Window<T>, width: u32, threads: u32) {
        let thread = thread::opaque(thread::index());
        let (first_row, index) = (thread / width, thread % width);
        let (column, rows_a_pass) = (index * T::PER_VECTOR as u32, threads / width);
        let in_row = window.columns.saturating_sub(column).min(T::PER_VECTOR as u32);
        // The pointer is incremented, since the compiler would keep each multiple of the stride in a register across
        // a main loop.
        let mut next = window.origin.at(first_row as usize * window.row_stride + column as usize);
        let mut place = |pass: u32| {
            let (row, source) = (first_row + pass * rows_a_pass, next);
            next = next.at(rows_a_pass as usize * window.row_stride);
            (self.vector(row, index), source, if row < window.rows { in_row } else { 0 })
        };
        if window.aligned {
            for pass in 0..Self::ROWS / rows_a_pass {
                let (target, source, count) = place(pass);
                copy::start(target, source.cast(), count * size_of::<T>() as u32);
            }
        } else {
            for pass in 0..thread::opaque(Self::ROWS / rows_a_pass) {
                let (target, source, count) = place(pass);
                target.store(vectors::load(source, count, false));
            }
        }
    }
}

impl<T: Scalar, const ROWS: usize, const ATOMS: usize> SharedTile<T> for Shared<Tile<T, ROWS, ATOMS>> {
    const ATOM_BYTES: u32 = ROWS as u32 * ROW_BYTES;
    const ROWS: u32 = ROWS as u32;
    const ATOMS: u32 = ATOMS as u32;

    fn start(self) -> Shared<Vector<T>> {
        self.cast()
    }
}
