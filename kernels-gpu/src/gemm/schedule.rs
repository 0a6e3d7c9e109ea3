//! Numbers the tiles of a launch, over the batch and the splits of K.

use crate::parts::divisor::Divisor;
use crate::parts::schedule::Rasterization;

/// The tiles of a launch, counted in `U`s.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Schedule<U> {
    /// The order of the tiles. Each split of a product counts as a matrix, along the batch's outer axis.
    pub tiles: Rasterization<U>,
    splits: Divisor<U>,
    /// Steps of a kernel's main loop in all of K.
    steps: U,
    /// Steps in each split but the last.
    split_steps: U,
}

/// What a [`Schedule`] is made from.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Counts {
    pub batches: usize,
    /// Parts that K is split into, each of at least one step.
    pub splits: usize,
    /// Rows and columns of tiles in a matrix.
    pub grid: [usize; 2],
    pub group_rows: usize,
    pub steps: usize,
}

macro_rules! schedules {
    ($($unsigned:ty),+) => {$(
        impl Schedule<$unsigned> {
            /// The number of tiles in all must leave the type's top bit clear.
            pub fn new(Counts { batches, splits, grid: [rows, columns], group_rows, steps }: Counts) -> Self {
                let [batches, splits, rows, columns, group_rows, steps] =
                    [batches, splits, rows, columns, group_rows, steps].map(|count| count as $unsigned);
                let tiles = Rasterization::<$unsigned>::new(batches * splits, rows, columns, group_rows);
                Self { tiles, splits: Divisor::<$unsigned>::new(splits), steps, split_steps: steps.div_ceil(splits) }
            }

            /// Takes an `index` along the outer axis of the splits' batch. Returns the operands' index along that
            /// axis, the split's first step, and its number of steps.
            pub(super) fn split(&self, index: $unsigned) -> ($unsigned, $unsigned, $unsigned) {
                let (batch, split) = self.splits.div_rem(index);
                let first = split * self.split_steps;
                (batch, first, self.split_steps.min(self.steps - first))
            }
        }
    )+};
}
schedules!(u32, usize);
