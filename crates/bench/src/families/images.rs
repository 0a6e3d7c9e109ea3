//! The ops on images, in NHWC. Each shape starts with batch x height x width x channels.

use ferrokern::{Activation, Conv2d, Float, GroupNorm, Pool2d, Result};
use ferrokern_models::architectures::PIXEL_CHANNELS;

use super::Found;
use crate::case::Case;
use crate::inputs::Tensors;
use crate::workload::{BufferSet, FloatOp, Workload};

const NORM_GROUPS: usize = 32;

pub fn find(case: &Case) -> Found {
    Ok(match (case.op.as_str(), case.option.as_deref()) {
        ("conv2d", option @ (None | Some("depthwise"))) => Workload::of_floats(
            case.dtype,
            Convolution { sizes: case.sizes()?, is_depthwise: option.is_some() },
        ),
        ("group_norm_silu", None) => Workload::of_floats(case.dtype, Norm(case.sizes()?)),
        ("max_pool", None) => Workload::of_floats(case.dtype, MaxPool(case.sizes()?)),
        _ => None,
    })
}

/// The shape goes on with filters x size x stride. It is padded by half a filter, and has a bias and ReLU.
struct Convolution {
    sizes: [usize; 7],
    is_depthwise: bool,
}

impl Convolution {
    fn groups(&self) -> usize {
        if self.is_depthwise { self.sizes[3] } else { 1 }
    }
}

impl FloatOp for Convolution {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let ([batch, height, width, channels, count, size, stride], groups) = (self.sizes, self.groups());
        // A first layer is padded as a model pads it, and the padding is not counted.
        let padded = if channels == 3 && groups == 1 { PIXEL_CHANNELS } else { channels };
        let (share, len) = (channels as f64 / padded as f64, size * size * (padded / groups));
        let x = tensors
            .counting_share(share, |tensors| tensors.normal::<T, 4>([batch, height, width, padded]))?;
        let shape = [count, len.next_multiple_of(8)];
        let rows = tensors
            .counting_share(0.0, |tensors| tensors.scaled_normal::<T>(shape, (len as f32).sqrt().recip()))?;
        tensors.count::<T>(count * size * size * (channels / groups));
        let bias = tensors.counting_share(0.0, |tensors| tensors.normal([count]))?;
        let side = |side: usize| (side + size / 2 * 2 - size) / stride + 1;
        let mut y = tensors.output([batch, side(height), side(width), count])?;
        Ok(Box::new(move |stream, action| {
            let filters = rows.view().slice(1, ..len)?.reshape([count, size, size, padded / groups])?;
            let op = Conv2d::new(&x, filters).stride([stride; 2]).padding([size / 2; 2]).groups(groups);
            action.apply(stream, op.bias(&bias).activation(Activation::Relu), &mut y)
        }))
    }

    fn operations(&self) -> Option<f64> {
        let [batch, height, width, channels, count, size, stride] = self.sizes;
        let factors = [
            2,
            batch,
            height.div_ceil(stride),
            width.div_ceil(stride),
            count,
            size,
            size,
            channels / self.groups(),
        ];
        Some(factors.iter().map(|&factor| factor as f64).product())
    }
}

struct Norm([usize; 4]);

impl FloatOp for Norm {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let (x, mut y) = (tensors.normal::<T, 4>(self.0)?, tensors.output(self.0)?);
        let (weight, bias) = (tensors.normal([self.0[3]])?, tensors.normal([self.0[3]])?);
        Ok(Box::new(move |stream, action| {
            action.apply(
                stream,
                GroupNorm::new(&x, NORM_GROUPS).weight(&weight).bias(&bias).activation(Activation::Silu),
                &mut y,
            )
        }))
    }
}

/// A ResNet's: 3 x 3, with a stride of 2.
struct MaxPool([usize; 4]);

impl FloatOp for MaxPool {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let [batch, height, width, channels] = self.0;
        let (x, mut y) = (
            tensors.normal::<T, 4>(self.0)?,
            tensors.output([batch, height.div_ceil(2), width.div_ceil(2), channels])?,
        );
        Ok(Box::new(move |stream, action| {
            action.apply(stream, Pool2d::max(&x, [3, 3]).stride([2, 2]).padding([1, 1]), &mut y)
        }))
    }
}
