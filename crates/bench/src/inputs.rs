//! The tensors of a case: standard normal inputs, as the peers get.

use std::any::Any;
use std::sync::OnceLock;

use ferrokern::{Element, Float, QuantizedExperts, QuantizedWeight, Result, Stream, Tensor};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

use crate::formats::{Drawn, Format};

/// A tensor is made of runs of up to this many values, each from its own place in a pool of twice as many.
/// Drawing every value anew would take longer than the timing does.
const RUN: usize = 1 << 22;

/// Makes tensors, each with values of its own, and counts their bytes.
pub struct Tensors<'a> {
    stream: &'a Stream,
    seeds: SmallRng,
    bytes: usize,
}

impl<'a> Tensors<'a> {
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, seeds: SmallRng::seed_from_u64(0), bytes: 0 }
    }

    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// Counts `len` elements that were allocated elsewhere.
    pub fn count<T>(&mut self, len: usize) {
        self.bytes += len * size_of::<T>();
    }

    /// Counts only a `share` of the tensors that `make` makes.
    pub fn counting_share<U>(&mut self, share: f64, make: impl FnOnce(&mut Self) -> Result<U>) -> Result<U> {
        let before = self.bytes;
        let made = make(self)?;
        self.bytes = before + ((self.bytes - before) as f64 * share).round() as usize;
        Ok(made)
    }

    /// The size of all the tensors made so far.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn output<T: Element, const R: usize>(&mut self, shape: [usize; R]) -> Result<Tensor<T, R>> {
        let tensor = self.stream.zeros(shape)?;
        self.count::<T>(shape.iter().product());
        Ok(tensor)
    }

    pub fn normal<T: Float, const R: usize>(&mut self, shape: [usize; R]) -> Result<Tensor<T, R>> {
        self.pooled(shape, pool())
    }

    /// Values of another distribution, from a pool of their own.
    pub fn drawn<T: Element>(
        &mut self,
        shape: [usize; 2],
        draw: impl Fn(&mut SmallRng) -> T,
    ) -> Result<Tensor<T, 2>> {
        let pool = self.draw(2 * shape[0].saturating_mul(shape[1]).min(RUN), draw);
        self.pooled(shape, &pool)
    }

    fn draw<T>(&mut self, len: usize, draw: impl Fn(&mut SmallRng) -> T) -> Vec<T> {
        (0..len).map(|_| draw(&mut self.seeds)).collect()
    }

    fn pooled<T: Element, const R: usize>(&mut self, shape: [usize; R], pool: &[T]) -> Result<Tensor<T, R>> {
        // The device goes first: it refuses an absurd shape with an error, where the host would abort.
        let mut tensor = self.output(shape)?;
        let len = shape.iter().product();
        for start in (0..len).step_by(RUN) {
            let values = &pool[self.seeds.random_range(0..pool.len() / 2)..][..RUN.min(len - start)];
            self.stream
                .write(tensor.view_mut().reshape([len])?.slice(0, start..start + values.len())?, values)?;
        }
        Ok(tensor)
    }

    /// Normal values times `scale`, to fill a counted tensor from.
    pub fn scaled_normal<T: Float>(&mut self, shape: [usize; 2], scale: f32) -> Result<Tensor<T, 2>> {
        let mut tensor = self.stream.zeros(shape)?;
        let values = pool::<f32>().iter().cycle().skip(self.seeds.random_range(0..RUN));
        let scaled: Vec<T> =
            values.take(shape[0] * shape[1]).map(|value| T::from_f32(value * scale)).collect();
        self.stream.write(&mut tensor, &scaled).map(|()| tensor)
    }

    /// Uniform 4-bit values and zero points, and normal scales. A zero point counts as a `T`, as in the peers.
    pub fn int4_weight<T: Float>(&mut self, shape: [usize; 2], group: usize) -> Result<QuantizedWeight<T>> {
        // As in `pooled`, the device goes first.
        let len = self.stream.zeros::<u8, 2>(shape).map(|_| shape[0] * shape[1])?;
        let [quantized, zeros] =
            [len, len / group].map(|len| self.draw(len, |random| random.random::<u8>() % 16));
        let scales = self.draw(zeros.len(), |random| T::from_f32(random.sample(StandardNormal)));
        self.bytes += len / 2 + 2 * size_of_val(&scales[..]);
        QuantizedWeight::pack(self.stream, &quantized, &scales, &zeros, shape, group)
    }

    /// A weight in a published `format`, which counts as its bytes in a file.
    pub fn stored_weight<T: Float>(
        &mut self,
        format: Format,
        shape: [usize; 2],
    ) -> Result<QuantizedWeight<T>> {
        // As in `pooled`, the device goes first.
        self.stream.zeros::<u8, 2>(shape)?;
        let (weight, bytes) = format.random(self.stream, &mut self.seeds, shape)?;
        self.bytes += bytes;
        Ok(weight)
    }

    /// The same for each of so many `experts`.
    pub fn stored_experts<T: Float>(
        &mut self,
        format: Format,
        experts: usize,
        shape: [usize; 2],
    ) -> Result<QuantizedExperts<T>> {
        self.stream.zeros::<u8, 3>([experts, shape[0], shape[1]])?;
        let all = Vec::from_iter((0..experts).map(|_| format.draw(&mut self.seeds, shape)));
        self.bytes += all.iter().map(Drawn::bytes).sum::<usize>();
        QuantizedExperts::load(self.stream, &Vec::from_iter(all.iter().map(|it| [it.stored()])))
    }

    /// Each id from zero once. Like [`lengths`](Self::lengths), it is not counted: the peers read none.
    pub fn shuffled_ids(&mut self, shape: [usize; 2]) -> Result<Tensor<i32, 2>> {
        self.stream.upload(&self.shuffled((0..).take(shape[0] * shape[1])), shape)
    }

    pub fn shuffled<T>(&mut self, items: impl Iterator<Item = T>) -> Vec<T> {
        let mut items = Vec::from_iter(items);
        items.shuffle(&mut self.seeds);
        items
    }

    pub fn lengths(&self, count: usize, length: usize) -> Result<Tensor<i32, 1>> {
        self.stream.upload(&vec![i32::try_from(length).unwrap_or(i32::MAX); count], [count])
    }

    /// The offsets of packed sequences.
    pub fn starts(&self, lengths: impl Iterator<Item = usize>) -> Result<Tensor<i32, 1>> {
        let ends = lengths.scan(0, |end, length| {
            *end += length;
            Some(i32::try_from(*end).unwrap_or(i32::MAX))
        });
        let starts: Vec<i32> = [0].into_iter().chain(ends).collect();
        self.stream.upload(&starts, [starts.len()])
    }
}

fn pool<T: Float>() -> &'static [T] {
    static POOLS: [OnceLock<Box<dyn Any + Send + Sync>>; 3] = [const { OnceLock::new() }; 3];
    let draw = || {
        let values = SmallRng::seed_from_u64(1).sample_iter(StandardNormal).take(2 * RUN);
        Box::new(values.map(T::from_f32).collect::<Vec<_>>()) as Box<_>
    };
    let own = POOLS.iter().find_map(|pool| pool.get_or_init(draw).downcast_ref::<Vec<T>>());
    own.expect("there is a pool for each type")
}

#[cfg(test)]
mod tests {
    use ferrokern::{Arch, Device};

    use super::*;

    #[test]
    fn every_run_is_standard_normal_and_differs_from_the_last() {
        let stream = Device::simulated(Arch::Sm80).stream().unwrap();
        let values = stream.download(&Tensors::new(&stream).normal::<f32, 2>([5, RUN / 4]).unwrap()).unwrap();
        for run in values.chunks(RUN) {
            let moment = |n| run.iter().map(|&x| f64::from(x).powi(n)).sum::<f64>() / run.len() as f64;
            assert!(
                moment(1).abs() < 0.03 && (moment(2) - 1.0).abs() < 0.04 && (moment(4) - 3.0).abs() < 0.3
            );
        }
        assert_ne!(values[..8], values[RUN..][..8]);
    }

    #[test]
    fn no_two_inputs_are_alike() {
        let stream = Device::simulated(Arch::Sm80).stream().unwrap();
        let mut tensors = Tensors::new(&stream);
        let [a, b] = [(); 2].map(|()| stream.download(&tensors.normal::<f32, 1>([8]).unwrap()).unwrap());
        assert_ne!(a, b);
    }
}
