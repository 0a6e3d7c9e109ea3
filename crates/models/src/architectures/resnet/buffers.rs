//! The activations of a batch.

use ferrokern::{Element, Result, Stream, Tensor, View, ViewMut};

use super::layout::{BUFFERS, Layer, PIXELS};
use crate::architectures::PIXEL_CHANNELS;

/// The tensors of one layer.
pub struct Step<'a, E> {
    pub input: View<'a, E, 4>,
    pub residual: Option<View<'a, E, 4>>,
    pub output: ViewMut<'a, E, 4>,
    /// The numbers of the scales of the input and of the residual.
    pub sources: [usize; 2],
}

/// The pixels, and the few buffers that the layers take turns with.
pub struct Buffers<E> {
    tensors: Vec<Tensor<E, 1>>,
    /// What each holds now: its shape, and the number of its scale.
    pub contents: [([usize; 4], usize); BUFFERS],
}

fn len(shape: [usize; 4]) -> usize {
    shape.iter().fold(1, |len, &size| len.saturating_mul(size))
}

impl<E: Element> Buffers<E> {
    pub fn new(layers: &[Layer], stream: &Stream, [images, height, width]: [usize; 3]) -> Result<Self> {
        let mut contents = [([images, height, width, PIXEL_CHANNELS], 0); BUFFERS];
        let mut lens = [0; BUFFERS];
        lens[PIXELS] = len(contents[PIXELS].0);
        for layer in layers {
            contents[layer.output].0 = layer.output_shape(contents[layer.input].0);
            lens[layer.output] = lens[layer.output].max(len(contents[layer.output].0));
        }
        Ok(Self {
            tensors: lens.into_iter().map(|len| stream.zeros([len])).collect::<Result<_>>()?,
            contents,
        })
    }

    pub fn pixels(&mut self) -> ViewMut<'_, E, 4> {
        self.tensors[PIXELS].view_mut().reshape(self.contents[PIXELS].0).expect("it was made for this shape")
    }

    pub fn view(&self, buffer: usize) -> Result<View<'_, E, 4>> {
        let shape = self.contents[buffer].0;
        self.tensors[buffer].view().slice(0, ..len(shape))?.reshape(shape)
    }

    /// Has `launch` queue each layer, given its index.
    pub fn run(
        &mut self,
        layers: &[Layer],
        mut launch: impl FnMut(usize, Step<E>) -> Result<()>,
    ) -> Result<()> {
        for (index, layer) in layers.iter().enumerate() {
            self.contents[layer.output] = (layer.output_shape(self.contents[layer.input].0), index + 1);
            let (contents, mut views) = (self.contents, [const { None }; BUFFERS]);
            for ((view, tensor), (shape, _)) in views.iter_mut().zip(&mut self.tensors).zip(contents) {
                *view = Some(tensor.view_mut().slice(0, ..len(shape))?.reshape(shape)?);
            }
            let mut take = |buffer: usize| views[buffer].take().expect("a layer's buffers differ");
            let (input, output, residual) = (take(layer.input), take(layer.output), layer.residual.map(take));
            let sources = [layer.input, layer.residual.unwrap_or(PIXELS)].map(|buffer| contents[buffer].1);
            launch(
                index,
                Step {
                    input: input.as_view(),
                    residual: residual.as_ref().map(ViewMut::as_view),
                    output,
                    sources,
                },
            )?;
        }
        Ok(())
    }
}
