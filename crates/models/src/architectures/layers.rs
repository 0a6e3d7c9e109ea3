//! The layers with biases that the encoders share.

use ferrokern::{Float, LayerNorm, Linear, Stream, Tensor, View};

use crate::{Checkpoint, Result};

pub struct Dense<T> {
    pub weight: Tensor<T, 2>,
    pub bias: Tensor<T, 1>,
}

impl<T: Float> Dense<T> {
    /// Stacks `layers` of one shape, so that a single product gives all their outputs side by side.
    pub fn load_stacked(
        checkpoint: &Checkpoint,
        stream: &Stream,
        layers: &[String],
        [outputs, inputs]: [usize; 2],
    ) -> Result<Self> {
        let (mut weight, mut bias) = (Vec::new(), Vec::new());
        for layer in layers {
            weight.extend(checkpoint.read::<T>(&format!("{layer}.weight"), &[outputs, inputs])?);
            bias.extend(checkpoint.read::<T>(&format!("{layer}.bias"), &[outputs])?);
        }
        let outputs = bias.len();
        Ok(Self {
            weight: stream.upload(&weight, [outputs, inputs])?,
            bias: stream.upload(&bias, [outputs])?,
        })
    }

    pub fn of<'a>(&'a self, input: impl Into<View<'a, T, 2>>) -> Linear<'a, T, 2> {
        Linear::new(input, &self.weight).bias(&self.bias)
    }
}

pub struct Norm<T> {
    weight: Tensor<T, 1>,
    bias: Tensor<T, 1>,
    epsilon: f32,
}

impl<T: Float> Norm<T> {
    pub fn load(
        checkpoint: &Checkpoint,
        stream: &Stream,
        name: &str,
        width: usize,
        epsilon: f32,
    ) -> Result<Self> {
        let vector = |part| checkpoint.upload(stream, &format!("{name}.{part}"), [width]);
        Ok(Self { weight: vector("weight")?, bias: vector("bias")?, epsilon })
    }

    pub fn of<'a>(&'a self, input: impl Into<View<'a, T, 2>>) -> LayerNorm<'a, T, 2> {
        LayerNorm::new(input, &self.weight).bias(&self.bias).epsilon(self.epsilon)
    }
}
