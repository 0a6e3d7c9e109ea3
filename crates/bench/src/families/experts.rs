//! Whole SwiGLU layers of experts, in bf16. The shape is tokens x experts x k x hidden x ffn. With the option
//! `skewed`, every other token chooses expert 0.

use ferrokern::{ExpertWeights, MixtureOfExperts, QuantizedExperts, Result, Route, Tensor, bf16, e4m3};
use rand::Rng;
use rand::rngs::SmallRng;
use rand_distr::StandardNormal;

use super::Found;
use super::block_scaled::BLOCK;
use crate::case::{Case, Dtype};
use crate::inputs::Tensors;
use crate::workload::{BufferSet, Workload};

pub fn find(case @ &Case { dtype, .. }: &Case) -> Found {
    let has_weights = matches!(dtype, Dtype::Bf16 | Dtype::E4m3Blocks | Dtype::WeightOnly(_));
    let is_skewed = case.option.as_deref() == Some("skewed");
    if case.op != "moe" || case.option.is_some() != is_skewed || !has_weights {
        return Ok(None);
    }
    let sizes @ [tokens, _, k, hidden, ffn] = case.sizes()?;
    Ok(Some(Workload {
        operations: Some([6, tokens, k, hidden, ffn].iter().map(|&size| size as f64).product()),
        buffer_set: Box::new(move |tensors| buffer_set(tensors, dtype, sizes, is_skewed)),
    }))
}

fn buffer_set(
    tensors: &mut Tensors,
    dtype: Dtype,
    [tokens, experts, k, hidden, ffn]: [usize; 5],
    is_skewed: bool,
) -> Result<BufferSet> {
    // Only the experts that some token chooses are read.
    let hit = 1.0 - (1.0 - k as f64 / experts as f64).powf(tokens as f64);
    let (gate_up, down) = tensors.counting_share(hit, |tensors| {
        Ok((
            Weights::new(tensors, dtype, [experts, 2, ffn, hidden])?,
            Weights::new(tensors, dtype, [experts, 1, hidden, ffn])?,
        ))
    })?;
    let (x, mut y) = (tensors.normal([tokens, hidden])?, tensors.output([tokens, hidden])?);
    let mut logits = tensors.counting_share(0.0, |tensors| tensors.normal::<f32, 2>([tokens, experts]))?;
    if is_skewed {
        let mut values = tensors.stream().download(&logits)?;
        values.iter_mut().step_by(2 * experts).for_each(|logit| *logit = 8.0);
        tensors.stream().write(&mut logits, &values)?;
    }
    let mut workspace = tensors.stream().zeros([MixtureOfExperts::workspace_bytes(
        [tokens, k],
        gate_up.view()?,
        down.view()?,
    )])?;
    Ok(Box::new(move |stream, action| {
        let route = Route::new(&logits, k).after_top_k();
        action.apply(
            stream,
            MixtureOfExperts::new(&x, route, gate_up.view()?, down.view()?, &mut workspace),
            &mut y,
        )
    }))
}

/// Those of one product, which keep the size of their inputs. The matrices have the rows of so many experts.
enum Weights {
    Float(usize, Tensor<bf16, 2>),
    BlockScaled(usize, Tensor<e4m3, 2>, Tensor<f32, 2>),
    Quantized(QuantizedExperts<bf16>),
}

impl Weights {
    /// Each expert is `parts` stacked projections of `[n, k]`.
    fn new(tensors: &mut Tensors, dtype: Dtype, [experts, parts, n, k]: [usize; 4]) -> Result<Self> {
        let (count, size) = (experts.saturating_mul(parts), (k as f32).sqrt().recip());
        let (shape, normal) =
            ([count.saturating_mul(n), k], |random: &mut SmallRng| random.sample::<f32, _>(StandardNormal));
        Ok(match dtype {
            Dtype::WeightOnly(format) => {
                Self::Quantized(tensors.stored_experts(format, experts, [parts.saturating_mul(n), k])?)
            }
            Dtype::E4m3Blocks => {
                let values = tensors.drawn(shape, |random| e4m3::from_f32(normal(random)))?;
                let scales = tensors
                    .drawn([count * n.div_ceil(BLOCK), k.div_ceil(BLOCK)], |random| size * normal(random))?;
                Self::BlockScaled(experts, values, scales)
            }
            _ => Self::Float(experts, tensors.drawn(shape, |random| bf16::from_f32(size * normal(random)))?),
        })
    }

    fn view(&self) -> Result<ExpertWeights<'_, bf16>> {
        let split = |experts: usize, [rows, columns]: [usize; 2]| [experts, rows / experts, columns];
        Ok(match self {
            Self::Float(experts, values) => {
                ExpertWeights::new(values.view().reshape(split(*experts, values.shape()))?)
            }
            Self::BlockScaled(experts, values, scales) => ExpertWeights::block_scaled(
                values.view().reshape(split(*experts, values.shape()))?,
                scales.view().reshape(split(*experts, scales.shape()))?,
            ),
            Self::Quantized(values) => ExpertWeights::quantized(values),
        })
    }
}

#[cfg(test)]
mod tests {
    use ferrokern::{Arch, Device};

    use crate::families::find;
    use crate::method::Checked;

    #[test]
    fn a_layer_passes_its_check_and_counts_the_experts_that_are_hit() {
        let stream = Device::simulated(Arch::Sm90).stream().unwrap();
        for (dtype, expert_bytes) in [("bf16", 6 * 2048), ("e4m3b", 3 * (2048 + 4)), ("mxfp4", 3 * 64 * 17)] {
            let workload = find(&format!("moe/{dtype}/1x4x2x64x32").parse().unwrap()).unwrap().unwrap();
            let checked = Checked::new(&stream, &workload, &Default::default()).unwrap();
            assert_eq!(
                (checked.bytes, workload.operations),
                (2 * expert_bytes + 256, Some(24_576.0)),
                "{dtype}"
            );
        }
    }
}
