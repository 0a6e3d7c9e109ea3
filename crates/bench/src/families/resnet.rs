//! ResNet-50 with random weights, from pixels to logits, through the code that `ferrokern-models classify` runs.
//!
//! The shape is the batch. The option is the side of an image, which is otherwise 224.

use std::num::NonZeroUsize;
use std::sync::Arc;

use ferrokern::{Cast, Op, Quantize, Result, StoredFilters, Stream, Tensor, f16};
use ferrokern_models::architectures::{ImageBatch, PIXEL_CHANNELS, Pixels, ResNet, ResNetLayout};

use super::Found;
use super::step::relative_distance;
use crate::case::{Case, Dtype};
use crate::inputs::Tensors;
use crate::workload::{Action, BufferSet, Failure, Workload};

const CLASSES: usize = 1000;
/// From the logits of the last image alone in f16, for f16 and for INT8. Unrelated logits are √2 apart.
const LARGEST_DISTANCES: [f64; 2] = [0.01, 0.15];

pub fn find(case: &Case) -> Found {
    let side = case.option.as_deref().unwrap_or("224").parse().map(NonZeroUsize::get);
    let ("resnet50", Dtype::F16 | Dtype::I8, Ok(side)) = (case.op.as_str(), case.dtype, side) else {
        return Ok(None);
    };
    let ([batch], is_int8) = (case.sizes()?, case.dtype == Dtype::I8);
    let layout = ResNetLayout::of_depth(50).expect("50 is a usual depth");
    Ok(Some(Workload {
        operations: None,
        buffer_set: Box::new(move |tensors| buffer_set(tensors, &layout, [batch, side], is_int8)),
    }))
}

fn buffer_set(
    tensors: &mut Tensors,
    layout: &ResNetLayout,
    [images, side]: [usize; 2],
    is_int8: bool,
) -> Result<BufferSet> {
    let (stream, features) = (tensors.stream(), layout.features());
    let head = (
        tensors.scaled_normal([CLASSES, features], (features as f32).sqrt().recip())?,
        stream.zeros([CLASSES])?,
    );
    let filters = |_, shape: [usize; 4]| {
        let len = shape[1] * shape[2] * shape[3];
        let values = tensors.scaled_normal([shape[0], len], (len as f32).sqrt().recip())?;
        tensors.count::<u8>(shape[0] * len * if is_int8 { 1 } else { size_of::<f16>() });
        StoredFilters::pytorch(&stream.download(&values)?, shape)
    };
    let mut network = Arc::new(ResNet::<f16>::new(stream, layout, filters, head)?);
    let pixels = tensors.normal::<f16, 4>([images, side, side, PIXEL_CHANNELS])?;
    let last = stream
        .upload(&stream.download(pixels.view().slice(0, images - 1..)?)?, [1, side, side, PIXEL_CHANNELS])?;

    // No f64 reference could run the whole model. One image alone is a second opinion, from other tiles and splits.
    let mut alone = network.batch(stream, [1, side, side])?;
    write(stream, &last, alone.pixels())?;
    let expected = stream.download(alone.launch(stream)?)?;
    if is_int8 {
        let mut samples = [&last].into_iter();
        let sample = |target: Pixels<f16>| {
            samples.next().map_or(Ok(false), |it| write(stream, it, target).map(|()| true))
        };
        network =
            Arc::new(network.quantize(stream, ([1, side, side], 100.0), sample)?.expect("it is in floats"));
    }
    let mut batch = network.batch(stream, [images, side, side])?;
    write(stream, &pixels, batch.pixels())?;
    Ok(Box::new(move |stream, action| {
        let verdict = match action {
            Action::Launch => Ok(batch.launch(stream).map(drop)?),
            Action::LaunchNaive => Err(Failure::NoNaive),
            Action::Prepare | Action::Plan(_) => Ok(()),
            Action::Check => check(stream, &mut *batch, &expected, LARGEST_DISTANCES[usize::from(is_int8)]),
        };
        Ok(Box::new(|| verdict))
    }))
}

fn write(stream: &Stream, source: &Tensor<f16, 4>, target: Pixels<f16>) -> Result<()> {
    match target {
        Pixels::Float(target) => Cast::new(source).launch(stream, target),
        Pixels::Int8(target, scale) => {
            Quantize::new(source, &stream.upload(&[scale], [1])?).launch(stream, target)
        }
    }
}

fn check(
    stream: &Stream,
    batch: &mut dyn ImageBatch<f16>,
    expected: &[f32],
    largest: f64,
) -> Result<(), Failure> {
    let logits = stream.download(batch.launch(stream)?)?;
    match relative_distance(&logits[logits.len() - CLASSES..], expected) {
        distance if distance <= largest => Ok(()),
        distance => Err(Failure::Inconsistent(format!(
            "the last image's logits are {distance:.3} from its own alone"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use ferrokern::{Arch, Device};

    use super::*;

    #[test]
    fn a_small_resnet_passes_its_check_in_both_precisions() {
        let (stream, layout) =
            (Device::simulated(Arch::Sm90).stream().unwrap(), ResNetLayout::of_depth(18).unwrap());
        for is_int8 in [false, true] {
            let mut set = buffer_set(&mut Tensors::new(&stream), &layout, [2, 8], is_int8).unwrap();
            set(&stream, Action::Check).unwrap()().unwrap();
        }
    }
}
