//! The tensors of a case: standard normal inputs, as the peers get.

use std::thread;

use ferrokern::{Float, Result, Stream, Tensor};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

/// Elements drawn from one seed. They take a few times longer to draw than a thread takes to start.
const ELEMENTS_PER_SEED: usize = 1 << 16;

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

    /// The size of all the tensors made so far.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn output<T: Float, const R: usize>(&mut self, shape: [usize; R]) -> Result<Tensor<T, R>> {
        let tensor = self.stream.zeros(shape)?;
        self.bytes += shape.iter().product::<usize>() * size_of::<T>();
        Ok(tensor)
    }

    pub fn normal<T: Float, const R: usize>(&mut self, shape: [usize; R]) -> Result<Tensor<T, R>> {
        // The device goes first: it refuses an absurd shape with an error, where the host would abort.
        let mut tensor = self.output(shape)?;
        self.stream.write(&mut tensor, &normal_values(shape.iter().product(), self.seeds.random()))?;
        Ok(tensor)
    }

    /// Each id from zero once. Like [`lengths`](Self::lengths), it is not counted: the peers read none.
    pub fn shuffled_ids(&mut self, shape: [usize; 2]) -> Result<Tensor<i32, 2>> {
        let mut ids: Vec<i32> = (0..).take(shape[0] * shape[1]).collect();
        ids.shuffle(&mut self.seeds);
        self.stream.upload(&ids, shape)
    }

    pub fn lengths(&self, count: usize, length: usize) -> Result<Tensor<i32, 1>> {
        self.stream.upload(&vec![i32::try_from(length).unwrap_or(i32::MAX); count], [count])
    }
}

/// Drawn on all cores. The values do not depend on how many there are.
fn normal_values<T: Float>(len: usize, seed: u64) -> Vec<T> {
    let mut values = vec![T::zeroed(); len];
    let mut runs: Vec<_> = values.chunks_mut(ELEMENTS_PER_SEED).enumerate().collect();
    let runs_per_core = runs.len().div_ceil(thread::available_parallelism().map_or(1, usize::from)).max(1);
    thread::scope(|scope| {
        for runs in runs.chunks_mut(runs_per_core) {
            scope.spawn(move || {
                for (index, run) in runs {
                    let mut random = SmallRng::seed_from_u64(seed.wrapping_add(*index as u64));
                    run.fill_with(|| T::from_f32(random.sample(StandardNormal)));
                }
            });
        }
    });
    values
}

#[cfg(test)]
mod tests {
    use ferrokern::{Arch, Device};

    use super::*;

    #[test]
    fn every_run_is_standard_normal_and_differs_from_the_last() {
        let values = normal_values::<f32>(5 * ELEMENTS_PER_SEED / 2, 1);
        for run in values.chunks(ELEMENTS_PER_SEED) {
            let moment = |n| run.iter().map(|&x| f64::from(x).powi(n)).sum::<f64>() / run.len() as f64;
            assert!(
                moment(1).abs() < 0.03 && (moment(2) - 1.0).abs() < 0.04 && (moment(4) - 3.0).abs() < 0.3
            );
        }
        assert_ne!(values[..8], values[ELEMENTS_PER_SEED..][..8]);
    }

    #[test]
    fn no_two_inputs_are_alike() {
        let stream = Device::simulated(Arch::Sm80).stream().unwrap();
        let mut tensors = Tensors::new(&stream);
        let [a, b] = [(); 2].map(|()| stream.download(&tensors.normal::<f32, 1>([8]).unwrap()).unwrap());
        assert_ne!(a, b);
    }
}
