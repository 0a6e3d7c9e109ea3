//! Each op, as ferrokern and as candle compute it.

use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::ops;
use ferrokern_candle::{Activation, attention, gated_activation, layer_norm, linear, rms_norm};

const EPSILON: f32 = 1e-5;
const HEAD_DIM: usize = 128;

pub type Function = fn(&[Tensor]) -> Result<Tensor>;

pub struct Case {
    pub name: &'static str,
    pub inputs: Vec<Tensor>,
    pub ours: Function,
    pub candle: Function,
}

pub fn all(device: &Device) -> Result<Vec<Case>> {
    let random =
        |dtype, shape: &[usize], spread: f32| Tensor::randn(0.0, spread, shape, device)?.to_dtype(dtype);
    let bf16 = |shape: &[usize]| random(DType::BF16, shape, 1.0);
    let (x, weight, row) =
        (bf16(&[2, 1024, 4096])?, random(DType::BF16, &[4096, 4096], 1.0 / 64.0)?, bf16(&[4096])?);
    let heads = |batch, length| bf16(&[batch, 32, length, HEAD_DIM]);
    let (f16, f32) =
        (|| random(DType::F16, &[2048, 4096], 1.0), |shape: &[usize]| random(DType::F32, shape, 1.0));
    Ok(vec![
        Case {
            name: "linear + bias + GELU, bf16, 2048 x 4096 x 4096",
            inputs: vec![x.clone(), weight.clone(), row.clone()],
            ours: |t| linear(&t[0], &t[1], Some(&t[2]), Activation::Gelu),
            candle: |t| candle_nn::Linear::new(t[1].clone(), Some(t[2].clone())).forward(&t[0])?.gelu_erf(),
        },
        Case {
            name: "linear, bf16, 2048 x 4096 x 4096",
            inputs: vec![x.clone(), weight.clone()],
            ours: |t| linear(&t[0], &t[1], None, Activation::Identity),
            candle: |t| candle_nn::Linear::new(t[1].clone(), None).forward(&t[0]),
        },
        Case {
            name: "linear, bf16, 1 x 4096 x 4096",
            inputs: vec![x.get(1)?.narrow(0, 5, 1)?, weight],
            ours: |t| linear(&t[0], &t[1], None, Activation::Identity),
            candle: |t| candle_nn::Linear::new(t[1].clone(), None).forward(&t[0]),
        },
        Case {
            name: "RMSNorm, bf16, 2048 x 4096",
            inputs: vec![x.clone(), row.clone()],
            ours: |t| rms_norm(&t[0], &t[1], EPSILON),
            candle: |t| ops::rms_norm(&t[0], &t[1], EPSILON),
        },
        Case {
            name: "LayerNorm, bf16, 2048 x 4096",
            inputs: vec![x, row, bf16(&[4096])?],
            ours: |t| layer_norm(&t[0], &t[1], Some(&t[2]), EPSILON),
            candle: |t| ops::layer_norm(&t[0], &t[1], &t[2], EPSILON),
        },
        Case {
            name: "LayerNorm, f32, 2048 x 768",
            inputs: vec![f32(&[2048, 768])?, f32(&[768])?, f32(&[768])?],
            ours: |t| layer_norm(&t[0], &t[1], Some(&t[2]), EPSILON),
            candle: |t| ops::layer_norm(&t[0], &t[1], &t[2], EPSILON),
        },
        Case {
            name: "SwiGLU of fused halves, bf16, 2048 x 4096",
            inputs: vec![bf16(&[2048, 8192])?],
            ours: |t| {
                let halves = t[0].chunk(2, D::Minus1)?;
                gated_activation(Activation::Silu, &halves[0], &halves[1])
            },
            candle: |t| ops::swiglu(&t[0]),
        },
        Case {
            name: "GeGLU, f16, 2048 x 4096",
            inputs: vec![f16()?, f16()?],
            ours: |t| gated_activation(Activation::GeluTanh, &t[0], &t[1]),
            candle: |t| t[0].gelu()? * &t[1],
        },
        Case {
            name: "causal attention, bf16, 1024 tokens, 32 heads",
            inputs: vec![heads(1, 1024)?, heads(1, 1024)?, heads(1, 1024)?, causal_mask(1024, device)?],
            ours: fused_attention,
            candle: plain_attention,
        },
        Case {
            name: "decode attention, bf16, 4 x 2048 keys, 32 heads",
            inputs: vec![heads(4, 1)?, heads(4, 2048)?, heads(4, 2048)?],
            ours: fused_attention,
            candle: plain_attention,
        },
    ])
}

fn causal_mask(tokens: usize, device: &Device) -> Result<Tensor> {
    let entry = |index| if index % tokens > index / tokens { f32::NEG_INFINITY } else { 0.0 };
    Tensor::from_vec((0..tokens * tokens).map(entry).collect(), (tokens, tokens), device)?
        .to_dtype(DType::BF16)
}

fn scale() -> f32 {
    (HEAD_DIM as f32).sqrt().recip()
}

/// Takes a query, a key and a value of `[batch, heads, length, head_dim]`, and perhaps a causal mask.
fn plain_attention(inputs: &[Tensor]) -> Result<Tensor> {
    let mut scores = (inputs[0].matmul(&inputs[1].t()?)? * f64::from(scale()))?;
    if let Some(mask) = inputs.get(3) {
        scores = scores.broadcast_add(mask)?;
    }
    ops::softmax_last_dim(&scores)?.matmul(&inputs[2])
}

fn fused_attention(inputs: &[Tensor]) -> Result<Tensor> {
    let [query, key, value] = [0, 1, 2].map(|index| inputs[index].transpose(1, 2));
    attention(&query?, &key?, &value?, scale(), inputs.len() > 3)?.transpose(1, 2)
}
