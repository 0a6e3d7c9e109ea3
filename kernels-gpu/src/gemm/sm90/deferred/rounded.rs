//! A tile that is held in the output's type. Each of the next tile's first steps stores a part of it.

use core::array;

use ferrokern_simt::Half;

use super::{Held, Target, switch};
use crate::gemm::epilogue::{Epilogue, Fusion};
use crate::gemm::schedule::Work;
use crate::gemm::sm90::consumer::Consumer;
use crate::gemm::sm90::store::Output;
use crate::gemm::sm90::store::strips::{PART_STRIPS, Strip};
use crate::gemm::sm90::{Axes, PART_COLUMNS};
use crate::parts::fragment::{self, WarpTile};

/// Its narrowest tile.
pub const LEAST_WIDTH: u32 = 128;

/// Results without an activation.
pub struct Rounded([Strip; 16]);

impl Held<32> for Rounded {
    const EMPTY: Self = Self([[0; 4]; 16]);

    fn new<T: Half>(sums: &WarpTile<32>) -> Self {
        Self(array::from_fn(|strip| fragment::narrow::<T>(sums, strip)))
    }

    #[inline(always)]
    fn stage<F: Fusion>(&self, part: u32, output: &mut Output<F>, _: &Epilogue) {
        output.open_part();
        let stage = |part: u32| {
            (0..PART_STRIPS).for_each(|i| output.stage_strip(self.0[(part * PART_STRIPS + i) as usize], i));
        };
        switch!(part, [0 1 2] 3, stage);
    }

    #[inline(always)]
    fn store_during<T: Half + Fusion<Output = T>>(
        &self,
        Target { origin, columns }: Target,
        output: &mut Output<T>,
        (consumer, work): (&mut Consumer<32>, Work),
    ) -> u32 {
        let (params, atom_bytes, mut stored) = (consumer.params, consumer.atom_bytes(work), 0);
        let store_part = || {
            if stored < columns / PART_COLUMNS {
                self.stage(stored, output, &params.epilogue);
                output.close_part(stored, origin, PART_COLUMNS);
                stored += 1;
            }
        };
        macro_rules! widths {
            ($mn_major:literal: $($tiles:literal)+) => {
                $(if (params.b.axes == Axes::MnMajor, params.width) == ($mn_major, 8 * $tiles) {
                    consumer.main_loop::<T, $tiles, false, $mn_major>(work.steps, atom_bytes, store_part);
                    return stored;
                })+
            };
        }
        widths!(false: 32 30 28 26 24 22 20 18 16);
        widths!(true: 32 24 16);
        0
    }
}
