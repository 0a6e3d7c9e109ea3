//! A tile that is held as sums. Each of the next tile's first steps applies GELU to one strip of it.
//!
//! A warp can be only a little ahead of the tensor cores, so those steps are unrolled for each form of GELU. A loop
//! that picks the strip and the activation by branches stalls them so long that it gains nothing.

use core::array;

use ferrokern_simt::{Half, thread, tma, wgmma};

use super::{Held, Target, switch};
use crate::gemm::epilogue::{Epilogue, Fusion};
use crate::gemm::schedule::Work;
use crate::gemm::sm90::PART_COLUMNS;
use crate::gemm::sm90::consumer::Consumer;
use crate::gemm::sm90::store::Output;
use crate::gemm::sm90::store::strips::PART_STRIPS;
use crate::parts::activation::Activation;
use crate::parts::fragment::{self, WarpTile};

/// The width of its tiles. B is K-major.
pub const GELU_WIDTH: u32 = 8 * TILES as u32;
/// The least steps of a tile, each of one atom.
pub const GELU_STEPS: u32 = STRIPS as u32;
const TILES: usize = 24;
const STRIPS: usize = TILES / 2;

/// Sums with their biases.
pub struct Gelu([WarpTile<2>; STRIPS]);

/// The other kernels pair the same values, and so give the same bits.
#[inline(always)]
fn stage_strip<F: Fusion>(mut sums: WarpTile<2>, strip: u32, activation: Activation, output: &Output<F>) {
    activation.apply_in_pairs(sums.as_flattened_mut());
    output.stage_strip(fragment::narrow::<F::Output>(&sums, 0), strip % PART_STRIPS);
}

impl Gelu {
    fn strip(&self, index: u32) -> WarpTile<2> {
        self.0[index as usize].map(|fragment| fragment.map(thread::opaque))
    }

    #[inline(always)]
    fn main_loop<T: Half + Fusion<Output = T>>(
        &self,
        activation: Activation,
        Target { origin, columns }: Target,
        output: &mut Output<T>,
        (consumer, work): (&mut Consumer<TILES>, Work),
    ) {
        let (cluster, mut previous) = (consumer.params.cluster(), consumer.pipeline.peek());
        let mut step = |is_first: bool| {
            let slot = consumer.pipeline.wait();
            consumer.multiply_atom::<T, TILES, false, false>(consumer.operands(&slot), !is_first);
            previous.release_to_cluster(if is_first { 0 } else { cluster });
            previous = slot;
        };
        for (strip, part) in (0..GELU_STEPS).map(|strip| (strip, strip / PART_STRIPS)) {
            step(strip == 0);
            if strip.is_multiple_of(PART_STRIPS) {
                output.open_part();
            }
            stage_strip(self.strip(strip), strip, activation, output);
            match (strip + 1).is_multiple_of(PART_STRIPS) {
                true if part < columns / PART_COLUMNS => output.close_part(part, origin, PART_COLUMNS),
                // The wait for a buffer counts these.
                true => tma::commit_stores(),
                false => {}
            }
        }
        for _ in GELU_STEPS..work.steps {
            thread::keep_rolled();
            step(false);
        }
        wgmma::wait::<0>();
        consumer.accumulator.pin();
        previous.release_to_cluster(cluster);
    }
}

/// `visit` of the epilogue's form of GELU, as a constant.
macro_rules! in_form {
    ($epilogue:expr, |$activation:ident| $visit:expr) => {
        if $epilogue.activation == Activation::GELU {
            let $activation = Activation::GELU;
            $visit
        } else {
            let $activation = Activation::GELU_TANH;
            $visit
        }
    };
}

impl Held<TILES> for Gelu {
    const EMPTY: Self = Self([[[0.0; 4]; 2]; STRIPS]);

    fn new<T: Half>(sums: &WarpTile<TILES>) -> Self {
        Self(array::from_fn(|strip| array::from_fn(|i| sums[2 * strip + i].map(thread::opaque))))
    }

    #[inline(always)]
    fn stage<F: Fusion>(&self, part: u32, output: &mut Output<F>, epilogue: &Epilogue) {
        output.open_part();
        // A whole part would not fit the registers.
        for strip in part * PART_STRIPS..thread::opaque((part + 1) * PART_STRIPS) {
            thread::keep_rolled();
            let sums = switch!(strip, [0 1 2 3 4 5 6 7 8 9 10] 11, |strip| self.strip(strip));
            in_form!(epilogue, |activation| stage_strip(sums, strip, activation, output));
        }
    }

    #[inline(always)]
    fn store_during<T: Half + Fusion<Output = T>>(
        &self,
        target: Target,
        output: &mut Output<T>,
        next: (&mut Consumer<TILES>, Work),
    ) -> u32 {
        in_form!(next.0.params.epilogue, |activation| self.main_loop(activation, target, output, next));
        target.columns / PART_COLUMNS
    }
}
