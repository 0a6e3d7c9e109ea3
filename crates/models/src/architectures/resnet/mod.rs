//! ResNets of basic or bottleneck blocks, in floats or INT8. Batch norm is folded into the filters.

mod buffers;
mod checkpoint;
mod layout;

use std::sync::Arc;

use buffers::{Buffers, Step};
use ferrokern::{
    Activation, Calibration, Conv2d, Element, Filters, Float, Linear, Observe, Op, Pool2d, Result,
    StoredFilters, Stream, Tensor, View,
};
use layout::{Layer, PIXELS};
pub use layout::{Part, ResNetLayout};

use super::{ImageBatch, PIXEL_CHANNELS, Pixels};

/// A ResNet whose weights and activations are `T`, or INT8 once it is [quantized](Self::quantize).
pub struct ResNet<T> {
    layers: Vec<Layer>,
    /// Here and below, for each layer that is a convolution.
    stored: Vec<Option<StoredFilters>>,
    precision: Precision<T>,
    head: Arc<(Tensor<T, 2>, Tensor<T, 1>)>,
}

enum Precision<T> {
    Float(Vec<Option<Filters<T>>>),
    /// With the scale of the pixels, and then of each layer's output.
    Int8(Vec<Option<Filters<i8, T>>>, Vec<f32>),
}

impl<T: Float> ResNet<T> {
    /// `filters` gives those of a part, in a shape of `[filters, channels, rows, columns]`. `head` is the weight and
    /// the bias of the last layer.
    pub fn new<E: From<ferrokern::Error>>(
        stream: &Stream,
        layout: &ResNetLayout,
        mut filters: impl FnMut(Part, [usize; 4]) -> Result<StoredFilters, E>,
        head: (Tensor<T, 2>, Tensor<T, 1>),
    ) -> Result<Self, E> {
        let (layers, mut stored) = (layout.layers(), Vec::new());
        for layer in &layers {
            let own = layer.part.map(|part| filters(part, layer.filters)).transpose()?;
            stored.push(match own {
                Some(first) if layer.input == PIXELS => Some(first.pad_channels(PIXEL_CHANNELS)?),
                other => other,
            });
        }
        let uploaded = each(&stored, |it| it.upload(stream))?;
        Ok(Self { layers, stored, precision: Precision::Float(uploaded), head: Arc::new(head) })
    }

    /// Makes the buffers for so many `images`, of so many rows and columns.
    pub fn batch(self: &Arc<Self>, stream: &Stream, images: [usize; 3]) -> Result<Box<dyn ImageBatch<T>>> {
        Ok(Box::new(Batch::new(self, stream, images)?))
    }

    /// The same network in INT8, or `None` if it is that already. `write_sample` writes the pixels of a batch of
    /// `images` each time, until it returns false. Each activation's scale covers `percentile` percent of what those
    /// give.
    pub fn quantize<E: From<ferrokern::Error>>(
        self: &Arc<Self>,
        stream: &Stream,
        (images, percentile): ([usize; 3], f64),
        mut write_sample: impl FnMut(Pixels<T>) -> Result<bool, E>,
    ) -> Result<Option<Self>, E> {
        let Precision::Float(filters) = &self.precision else { return Ok(None) };
        let mut ranges =
            (0..=self.layers.len()).map(|_| Calibration::new(stream)).collect::<Result<Vec<_>>>()?;
        let mut buffers = Buffers::<T>::new(&self.layers, stream, images)?;
        while write_sample(Pixels::Float(buffers.pixels()))? {
            Observe::new(buffers.view(PIXELS)?).launch(stream, &mut ranges[0])?;
            buffers.run(&self.layers, |index, step| {
                let mut output = step.output;
                self.float_layer(stream, filters, index, Step { output: output.reborrow(), ..step })?;
                Observe::new(output.as_view()).launch(stream, &mut ranges[index + 1])
            })?;
        }
        let mut scales =
            ranges.iter().map(|range| range.i8_scale(stream, percentile)).collect::<Result<Vec<_>>>()?;
        for (index, _) in self.layers.iter().enumerate().filter(|(_, layer)| layer.part.is_none()) {
            // A pool passes its input's values on.
            scales[index + 1] = scales[index];
        }
        let precision = Precision::Int8(each(&self.stored, |it| it.quantize(stream))?, scales);
        Ok(Some(Self { layers: self.layers.clone(), stored: Vec::new(), precision, head: self.head.clone() }))
    }

    fn float_layer(
        &self,
        stream: &Stream,
        filters: &[Option<Filters<T>>],
        index: usize,
        step: Step<T>,
    ) -> Result<()> {
        let Some(filters) = &filters[index] else { return pool(step.input).launch(stream, step.output) };
        let conv = shaped(&self.layers[index], Conv2d::new(step.input, filters).bias(filters.bias()));
        step.residual.map_or(conv, |it| conv.residual(it)).launch(stream, step.output)
    }
}

fn each<U>(
    stored: &[Option<StoredFilters>],
    make: impl Fn(&StoredFilters) -> Result<U>,
) -> Result<Vec<Option<U>>> {
    stored.iter().map(|filters| filters.as_ref().map(&make).transpose()).collect()
}

fn pool<E: Element>(input: View<E, 4>) -> Pool2d<E> {
    Pool2d::max(input, [3, 3]).stride([2, 2]).padding([1, 1])
}

fn shaped<'a, T: Float, E: Element>(layer: &Layer, conv: Conv2d<'a, T, E>) -> Conv2d<'a, T, E> {
    let activation = if layer.has_relu { Activation::Relu } else { Activation::Identity };
    conv.stride([layer.stride; 2]).padding([layer.filters[2] / 2; 2]).activation(activation).residual_first()
}

struct Batch<T> {
    network: Arc<ResNet<T>>,
    activations: Activations<T>,
    pooled: Tensor<T, 4>,
    logits: Tensor<f32, 2>,
}

enum Activations<T> {
    Float(Buffers<T>),
    /// The last layer writes floats.
    Int8(Buffers<i8>, Tensor<T, 4>),
}

impl<T: Float> Batch<T> {
    fn new(network: &Arc<ResNet<T>>, stream: &Stream, images: [usize; 3]) -> Result<Self> {
        let (layers, [classes, features]) = (&network.layers, network.head.0.shape());
        let activations = match network.precision {
            Precision::Float(_) => Activations::Float(Buffers::new(layers, stream, images)?),
            Precision::Int8(..) => {
                let buffers = Buffers::new(layers, stream, images)?;
                let last = stream.zeros(buffers.contents[layers[layers.len() - 1].output].0)?;
                Activations::Int8(buffers, last)
            }
        };
        let (pooled, logits) =
            (stream.zeros([images[0], 1, 1, features])?, stream.zeros([images[0], classes])?);
        Ok(Self { network: network.clone(), activations, pooled, logits })
    }
}

impl<T: Float> ImageBatch<T> for Batch<T> {
    fn pixels(&mut self) -> Pixels<'_, T> {
        match (&mut self.activations, &self.network.precision) {
            (Activations::Float(buffers), _) => Pixels::Float(buffers.pixels()),
            (Activations::Int8(buffers, _), Precision::Int8(_, scales)) => {
                Pixels::Int8(buffers.pixels(), scales[0])
            }
            _ => unreachable!("the buffers have the network's precision"),
        }
    }

    fn launch(&mut self, stream: &Stream) -> Result<&Tensor<f32, 2>> {
        let (network, layers) = (&*self.network, &self.network.layers);
        let features = match (&mut self.activations, &network.precision) {
            (Activations::Float(buffers), Precision::Float(filters)) => {
                buffers.run(layers, |index, step| network.float_layer(stream, filters, index, step))?;
                buffers.view(layers[layers.len() - 1].output)?
            }
            (Activations::Int8(buffers, last), Precision::Int8(filters, scales)) => {
                buffers.run(layers, |index, Step { input, residual, output, sources }| {
                    let Some(filters) = &filters[index] else { return pool(input).launch(stream, output) };
                    let conv = Conv2d::quantized(input, scales[sources[0]], filters, filters.scales())
                        .bias(filters.bias());
                    let conv = shaped(
                        &layers[index],
                        residual.map_or(conv, |it| conv.i8_residual(it, scales[sources[1]])),
                    );
                    match index + 1 == layers.len() {
                        true => conv.launch(stream, &mut *last),
                        false => conv.i8_output(scales[index + 1]).launch(stream, output),
                    }
                })?;
                last.view()
            }
            _ => unreachable!("the buffers have the network's precision"),
        };
        Pool2d::global_average(features).launch(stream, &mut self.pooled)?;
        let ([images, .., width], (weight, bias)) = (self.pooled.shape(), &*network.head);
        Linear::new(self.pooled.view().reshape([images, width])?, weight)
            .bias(bias)
            .f32_output()
            .launch(stream, &mut self.logits)?;
        Ok(&self.logits)
    }
}
