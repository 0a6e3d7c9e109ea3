//! Tiles in shared memory, in the one layout that TMA, `wgmma`, `ldmatrix` and `cp.async` all take without
//! bank conflicts: slabs of 128-byte rows, whose packets are swizzled by the row.

use ferrokern_simt::tma::{ROW_BYTES, Retention, Tensor};
use ferrokern_simt::wgmma::Descriptor;
use ferrokern_simt::{Global, Mbarrier, Packet, Scalar, Shared, copy, thread};

use super::packets;

/// Packets in a slab's row.
const SLAB_PACKETS: u32 = ROW_BYTES / 16;

/// `ROWS` rows of `SLABS` × 128 bytes.
#[repr(C, align(1024))]
pub struct Tile<T, const ROWS: usize, const SLABS: usize = 1>([[[Packet<T>; 8]; ROWS]; SLABS]);

/// A rectangle of a row-major matrix in global memory.
#[derive(Clone, Copy)]
pub struct Window<T> {
    pub corner: Global<T>,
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
    /// Bytes from one slab to the next.
    const SLAB_BYTES: u32;
    const ROWS: u32;
    const SLABS: u32;
    /// Elements in a slab's row.
    const SLAB_COLUMNS: u32 = ROW_BYTES / size_of::<T>() as u32;

    fn start(self) -> Shared<Packet<T>>;

    /// Packet `index` of `row`, counted through all the slabs.
    fn packet(self, row: u32, index: u32) -> Shared<Packet<T>> {
        let position = (index % SLAB_PACKETS) ^ (row % 8);
        self.start().bytes_on(index / SLAB_PACKETS * Self::SLAB_BYTES + row * ROW_BYTES + position * 16)
    }

    /// Where a TMA box or a `wgmma` operand starts. `row` is a multiple of 8.
    fn slab_row(self, slab: u32, row: u32) -> Shared<Packet<T>> {
        self.start().bytes_on(slab * Self::SLAB_BYTES + row * ROW_BYTES)
    }

    /// For `wgmma`: the rows from `row`, at their `step`th 32 bytes of depth.
    fn depth_along_rows(self, row: u32, step: u32) -> Descriptor {
        Descriptor::new(self.slab_row(0, row), 0).bytes_on(step / 4 * Self::SLAB_BYTES + step % 4 * 32)
    }

    /// For a transposed `wgmma` operand: every column, at the `step`th 16 rows of depth.
    fn depth_down_columns(self, step: u32) -> Descriptor {
        Descriptor::new(self.start(), Self::SLAB_BYTES).bytes_on(step * 16 * ROW_BYTES)
    }

    /// Starts loading the whole tile by TMA, a box for each slab.
    fn load_boxes(self, tensor: Tensor, [column, row, z, w]: [u32; 4], barrier: Shared<Mbarrier>) {
        for slab in 0..Self::SLABS {
            tensor.load(
                self.slab_row(slab, 0),
                [column + slab * Self::SLAB_COLUMNS, row, z, w],
                barrier,
                Retention::Normal,
            );
        }
    }

    /// Has `threads` threads start filling the first `width` packets of each row from `window`, with zeros
    /// where it ends. A `copy::wait` and a barrier finish the job.
    fn fill(self, window: Window<T>, width: u32, threads: u32) {
        let thread = thread::opaque(thread::index());
        let (first_row, index) = (thread / width, thread % width);
        let (column, rows_a_pass) = (index * T::PER_PACKET as u32, threads / width);
        let in_row = window.columns.saturating_sub(column).min(T::PER_PACKET as u32);
        // Stepped along, since each multiple of the stride would be kept in registers across a main loop.
        let mut next = window.corner.at(first_row as usize * window.row_stride + column as usize);
        let mut place = |pass: u32| {
            let (row, source) = (first_row + pass * rows_a_pass, next);
            next = next.at(rows_a_pass as usize * window.row_stride);
            (self.packet(row, index), source, if row < window.rows { in_row } else { 0 })
        };
        if window.aligned {
            for pass in 0..Self::ROWS / rows_a_pass {
                let (target, source, count) = place(pass);
                copy::start(target, source.cast(), count * size_of::<T>() as u32);
            }
        } else {
            for pass in 0..thread::opaque(Self::ROWS / rows_a_pass) {
                let (target, source, count) = place(pass);
                target.store(packets::load(source, count, false));
            }
        }
    }
}

impl<T: Scalar, const ROWS: usize, const SLABS: usize> SharedTile<T> for Shared<Tile<T, ROWS, SLABS>> {
    const SLAB_BYTES: u32 = ROWS as u32 * ROW_BYTES;
    const ROWS: u32 = ROWS as u32;
    const SLABS: u32 = SLABS as u32;

    fn start(self) -> Shared<Packet<T>> {
        self.cast()
    }
}
