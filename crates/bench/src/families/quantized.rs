//! Quantized layers, with an output of bf16. The shape is M x N x K.

use ferrokern::{Quantized, QuantizedLinear, QuantizedWeight, Result, WeightOnlyLinear, bf16, e4m3};
use rand::Rng;
use rand::rngs::SmallRng;
use rand_distr::StandardNormal;

use super::Found;
use crate::case::{Case, Dtype};
use crate::formats::Format;
use crate::inputs::Tensors;
use crate::workload::{BufferSet, Workload};

/// 4-bit weights that share a scale and a zero.
const GROUP: usize = 128;

pub fn find(case: &Case) -> Found {
    let buffer_set = match (case.op.as_str(), case.dtype, &case.option) {
        ("linear", Dtype::I8, None) => int8,
        ("linear", Dtype::E4m3, None) => fp8,
        ("linear", Dtype::W4a16, None) => int4,
        ("linear", Dtype::WeightOnly(format), None) => {
            return product(case, move |tensors, sizes| stored(tensors, format, sizes));
        }
        _ => return Ok(None),
    };
    product(case, buffer_set)
}

pub(super) fn product(
    case: &Case,
    buffer_set: impl Fn(&mut Tensors, [usize; 3]) -> Result<BufferSet> + 'static,
) -> Found {
    let sizes = case.sizes()?;
    Ok(Some(Workload {
        operations: Some(2.0 * sizes.iter().map(|&size| size as f64).product::<f64>()),
        buffer_set: Box::new(move |tensors| buffer_set(tensors, sizes)),
    }))
}

fn int8(tensors: &mut Tensors, sizes @ [m, n, _]: [usize; 3]) -> Result<BufferSet> {
    of_codes(tensors, sizes, [m, n], |random| random.random_range(-i8::MAX..=i8::MAX))
}

fn fp8(tensors: &mut Tensors, sizes: [usize; 3]) -> Result<BufferSet> {
    of_codes(tensors, sizes, [1, 1], |random| e4m3::from_f32(random.sample(StandardNormal)))
}

fn of_codes<Q: Quantized>(
    tensors: &mut Tensors,
    [m, n, k]: [usize; 3],
    scale_counts: [usize; 2],
    draw: fn(&mut SmallRng) -> Q,
) -> Result<BufferSet> {
    let (x, weight) = (tensors.drawn([m, k], draw)?, tensors.drawn([n, k], draw)?);
    let (x_scales, weight_scales) = (tensors.normal([scale_counts[0]])?, tensors.normal([scale_counts[1]])?);
    let mut y = tensors.output::<bf16, 2>([m, n])?;
    Ok(Box::new(move |stream, action| {
        action.apply(stream, QuantizedLinear::new(&x, &x_scales, &weight, &weight_scales), &mut y)
    }))
}

fn int4(tensors: &mut Tensors, [m, n, k]: [usize; 3]) -> Result<BufferSet> {
    tensors.int4_weight([n, k], GROUP).and_then(|weight| weight_only(tensors, m, weight))
}

fn stored(tensors: &mut Tensors, format: Format, [m, n, k]: [usize; 3]) -> Result<BufferSet> {
    tensors.stored_weight(format, [n, k]).and_then(|weight| weight_only(tensors, m, weight))
}

fn weight_only(tensors: &mut Tensors, m: usize, weight: QuantizedWeight<bf16>) -> Result<BufferSet> {
    let [n, k] = weight.shape();
    let (x, mut y) = (tensors.normal([m, k])?, tensors.output([m, n])?);
    Ok(Box::new(move |stream, action| action.apply(stream, WeightOnlyLinear::new(&x, &weight), &mut y)))
}
