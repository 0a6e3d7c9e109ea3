//! The kernels that store each tile while they multiply the next, so that the tensor cores do not wait for an epilogue.
//!
//! A consumer holds the last tile in registers beside its accumulator, and stores a piece of it in each step. There is
//! room for 256 columns that are already [`Rounded`], or for 192 of sums that have yet to take their [`Gelu`].
//!
//! The operands have 16 bits, and A is K-major. TMA stores the output, which has no gate and no addend.

mod gelu;
mod rounded;

use core::array;

use ferrokern_simt::{Half, thread, warp};
pub use gelu::{GELU_STEPS, GELU_WIDTH, Gelu};
pub use rounded::{LEAST_WIDTH, Rounded};

use super::consumer::Consumer;
use super::main_loop::Plain;
use super::params::Params;
use super::producer::Strided;
use super::store::Output;
use super::{Driver, PART_COLUMNS, WideBudget};
use crate::gemm::epilogue::{Epilogue, Fusion};
use crate::gemm::schedule::{TileOrigin, Work};
use crate::parts::fragment::WarpTile;
use crate::parts::schedule::remaining;

/// Threads in a block.
pub const THREADS: u32 = WideBudget::THREADS;

/// Where a held warp tile goes. It has no columns before the first tile.
#[derive(Clone, Copy)]
pub struct Target {
    origin: TileOrigin,
    columns: u32,
}

/// The form in which a warp tile of `TILES` fragments waits for the next tile's steps.
pub trait Held<const TILES: usize> {
    /// Any values.
    const EMPTY: Self;

    /// Of `sums` that have their biases.
    fn new<T: Half>(sums: &WarpTile<TILES>) -> Self;
    /// Stages a `part` in the next buffer.
    fn stage<F: Fusion>(&self, part: u32, output: &mut Output<F>, epilogue: &Epilogue);
    /// Runs the main loop of the next tile. Returns how many whole parts of this one it has stored meanwhile.
    fn store_during<T: Half + Fusion<Output = T>>(
        &self,
        target: Target,
        output: &mut Output<T>,
        next: (&mut Consumer<TILES>, Work),
    ) -> u32;
}

/// `visit(index)`, with a branch for each of the `cases`, so that what it indexes stays in registers.
macro_rules! switch {
    ($index:expr, [$($case:literal)+] $last:literal, $visit:expr) => {
        match ferrokern_simt::thread::opaque($index) {
            $($case => {
                ferrokern_simt::thread::keep_branch();
                $visit($case)
            })+
            _ => {
                ferrokern_simt::thread::keep_branch();
                $visit($last)
            }
        }
    };
}
use switch;

/// The kernel that holds its tiles as `H`.
#[inline(always)]
pub fn run<T: Half + Fusion<Output = T>, H: Held<TILES>, const TILES: usize>(params: &Params) {
    let consume_all = |consumer: &mut Consumer<TILES>, output: &mut Output<T>| {
        let (epilogue, mut tiles, mut held) = (&params.epilogue, params.own_tiles(), H::EMPTY);
        let mut target = Target { origin: TileOrigin { batch: [0; 2], row: 0, column: 0 }, columns: 0 };
        thread::await_inputs();
        loop {
            let mut stored = 0;
            let next = tiles.next().map(|work| {
                let origin = params.warp_origin::<T>(work.origin.narrowed());
                let biases: [_; 8] =
                    array::from_fn(|run| epilogue.scale_and_bias::<T>(origin.column + 32 * run, false));
                stored = held.store_during(target, output, (consumer, work));
                (origin, biases)
            });
            // This stores the last tile, a part that is not whole, and whatever a short K has left.
            for part in stored..thread::opaque(target.columns.div_ceil(PART_COLUMNS)) {
                thread::keep_rolled();
                held.stage(part, output, epilogue);
                output.close_part(part, target.origin, target.columns - part * PART_COLUMNS);
            }
            let Some((origin, biases)) = next else { return };

            let sums = consumer.accumulator.fragments();
            held = if epilogue.is_affine {
                thread::keep_branch();
                let mut biased = *sums;
                let (runs, _) = biased.as_chunks_mut::<4>();
                for run in 0..TILES / 4 {
                    runs[run] = epilogue.affine::<T, _>(runs[run], [1.0; 2], biases[run]);
                }
                H::new::<T>(&biased)
            } else {
                H::new::<T>(sums)
            };
            let room = if origin.row < epilogue.rows { params.width } else { 0 };
            target = Target { origin, columns: remaining(origin.column, epilogue.columns, room) };
            // Unless the lanes reconverge here, ptxas may use no uniform registers in the main loop.
            warp::sync();
        }
    };
    let tiles = || params.own_tiles();
    Driver::<Plain<T>, T, 2, TILES, 1>::run_roles::<Strided<false>, _>(
        params,
        (&(), &()),
        tiles,
        consume_all,
    );
}
