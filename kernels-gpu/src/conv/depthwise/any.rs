//! The kernel for any filter and alignment. A block takes neighbouring strips one after another, so that the rows which
//! they share stay in L1.

use core::array;

use ferrokern_simt::{Float, Global, Vector, thread};

use super::{Params, STRIP, Strip, UNIT, add_products};
use crate::parts::schedule::remaining;
use crate::parts::vectors::{self, Widened};

/// The operands are `E`.
pub fn run<E: Float, T: Float>(params: &Params) {
    params.for_strips::<E, T, UNIT>(|_| (), |strip| strip.finish::<E, T>(strip.sums::<E>()));
}

fn widen<E: Float>(unit: Vector<E>) -> Widened {
    array::from_fn(|i| unit.get(i))
}

impl Strip<'_, UNIT> {
    /// The channels that exist.
    fn count(&self) -> u32 {
        remaining(self.channel, self.params.convolution.items.sizes[2].value(), UNIT as u32)
    }

    fn load<E: Float>(&self, source: Global<E>, exists: bool) -> Vector<E> {
        match self.params.vectorized {
            true => vectors::load_run::<E, UNIT>(source, exists),
            false => vectors::gather(source, 1, if exists { self.count() } else { 0 }),
        }
    }

    fn store<O: Float>(&self, target: Global<O>, results: Widened) {
        match self.params.vectorized {
            true => vectors::store_run(target, results),
            false => vectors::store_part(target, Vector::from_fn(|i| results[i % UNIT]), 0..self.count()),
        }
    }

    fn sums<E: Float>(&self) -> [Widened; STRIP] {
        let (convolution, mut sums) = (&self.params.convolution, [[0.0; UNIT]; STRIP]);
        let geometry = &convolution.geometry;
        for tap in 0..self.params.taps.value() {
            thread::keep_rolled();
            let loaded: [Vector<E>; STRIP] = array::from_fn(|i| {
                let corner = geometry.corner([self.pixel[0], thread::opaque(self.pixel[1]) + i as u32]);
                let pixel = geometry.under(corner, self.params.columns.div_rem(tap).into());
                self.load(convolution.input.at(self.image, pixel, self.channel), geometry.contains(pixel))
            });
            let weights = self.staged(tap);
            (0..STRIP).for_each(|i| add_products(&mut sums[i], widen(loaded[i]), weights));
        }
        sums
    }

    fn finish<E: Float, T: Float>(&self, sums: [Widened; STRIP]) {
        let (&Self { params: Params { convolution, .. }, image, channel, .. }, is_i8) =
            (self, size_of::<E>() == 1);
        let (mut strip, residual) = (self.affine::<E, STRIP>(sums), &convolution.residual);
        for step in 0..remaining(self.pixel[1] as usize, convolution.items.sizes[1].value(), STRIP as u32) {
            thread::keep_rolled();
            let (pixel, mut results) = ([self.pixel[0], self.pixel[1] + step], strip[0]);
            // The loop stays rolled, so the next pixel's sums move to the front.
            strip = array::from_fn(|i| strip[(i + 1).min(STRIP - 1)]);
            let terms = match residual.address.is_some() {
                false => [0.0; UNIT],
                true if is_i8 && convolution.is_residual_i8 => {
                    widen(self.load::<i8>(residual.at(image, pixel, channel), true))
                }
                true => widen(self.load::<T>(residual.at(image, pixel, channel), true)),
            };
            convolution.activate(&mut results, &terms);
            if is_i8 && convolution.output_factor > 0.0 {
                let results = results.map(|it| it * convolution.output_factor);
                self.store::<i8>(convolution.output.at(image, pixel, channel), results);
            } else {
                self.store::<T>(convolution.output.at(image, pixel, channel), results);
            }
        }
    }
}
