//! Layers of block-scaled FP8, with an output of bf16. The shape is M x N x K.

use ferrokern::{QuantizedLinear, Result, bf16, e4m3};
use rand::Rng;
use rand::rngs::SmallRng;
use rand_distr::StandardNormal;

use super::Found;
use super::quantized::product;
use crate::case::{Case, Dtype};
use crate::inputs::Tensors;
use crate::workload::BufferSet;

/// The side of a block that shares a scale.
pub(super) const BLOCK: usize = 128;

pub fn find(case: &Case) -> Found {
    if (case.op.as_str(), case.dtype, &case.option) != ("linear", Dtype::E4m3Blocks, &None) {
        return Ok(None);
    }
    product(case, buffer_set)
}

fn buffer_set(tensors: &mut Tensors, [m, n, k]: [usize; 3]) -> Result<BufferSet> {
    let draw = |random: &mut SmallRng| e4m3::from_f32(random.sample(StandardNormal));
    let (x, weight) = (tensors.drawn([m, k], draw)?, tensors.drawn([n, k], draw)?);
    let x_scales = tensors.normal([m, k.div_ceil(BLOCK)])?;
    let weight_scales = tensors.normal([n.div_ceil(BLOCK), k.div_ceil(BLOCK)])?;
    let mut y = tensors.output::<bf16, 2>([m, n])?;
    Ok(Box::new(move |stream, action| {
        action.apply(stream, QuantizedLinear::block_scaled(&x, &x_scales, &weight, &weight_scales), &mut y)
    }))
}

#[cfg(test)]
mod tests {
    use ferrokern::{Arch, Device};

    use crate::families::find;
    use crate::method::Checked;

    #[test]
    fn a_ragged_case_passes_its_check_and_counts_its_bytes() {
        let workload = find(&"linear/e4m3b/3x136x144".parse().unwrap()).unwrap().unwrap();
        let stream = Device::simulated(Arch::Sm90).stream().unwrap();
        let checked = Checked::new(&stream, &workload, &Default::default()).unwrap();
        assert_eq!(checked.bytes, (3 + 136) * 144 + 4 * (3 + 2) * 2 + 2 * 3 * 136);
    }
}
