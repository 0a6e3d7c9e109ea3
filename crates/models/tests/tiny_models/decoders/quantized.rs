//! Layers whose weights are quantized at load.

use ferrokern::{Arch, Device, QuantizedWeight, bf16, f16};
use ferrokern_models::decoder::Quantization::{Fp8, Int4, Int8};

use super::forward::{largest_error, quantized_logits};
use super::reference::{self, Logits};
use super::{gpt2_of, llama_of};
use crate::tiny::TinyModel;

/// Their rows are 64 and 96 long, which gives two sizes of group.
fn both() -> [(TinyModel, Logits); 2] {
    [(llama_of(96), reference::llama), (gpt2_of(96), reference::gpt2)]
}

/// The lower bounds show that the weights were rounded, and to which format.
#[test]
fn eight_bits_move_the_logits_as_far_as_their_rounding() {
    for (model, reference) in both() {
        for (format, expected) in [(Int8, 0.01..0.05), (Fp8, 0.05..0.25)] {
            for logits in [
                quantized_logits::<f16>(&model, Some(format), Arch::Sm80, true),
                quantized_logits::<bf16>(&model, Some(format), Arch::Sm90, true),
                quantized_logits::<f32>(&model, Some(format), Arch::Sm90, true),
            ] {
                let error = largest_error(&logits, &model, reference);
                assert!(expected.contains(&error), "{format} is off by {error}");
            }
        }
    }
}

#[test]
fn four_bits_give_the_logits_of_the_rounded_weights() {
    for (mut model, reference) in both() {
        let runs =
            [Arch::Sm80, Arch::Sm90].map(|arch| quantized_logits::<f16>(&model, Some(Int4), arch, true));
        assert!(largest_error(&runs[0], &model, reference) > 0.03, "the weights were not rounded");
        round_layers_to_int4(&mut model);
        for logits in runs {
            let error = largest_error(&logits, &model, reference);
            assert!(error < 8.0 / 2048.0, "off by {error}");
        }
    }
}

fn round_layers_to_int4(model: &mut TinyModel) {
    let stream = Device::simulated(Arch::Sm80).stream().unwrap();
    for (name, weight) in &mut model.weights {
        let is_transposed = name.starts_with("h.");
        let (&[rows, columns], true) = (&weight.shape[..], is_transposed || name.contains(".layers.")) else {
            continue;
        };
        let [outputs, inputs] = if is_transposed { [columns, rows] } else { [rows, columns] };
        let place =
            |index: usize| if is_transposed { index % inputs * outputs + index / inputs } else { index };
        let values: Vec<_> =
            (0..rows * columns).map(|index| f16::from_f32(weight.values[place(index)])).collect();
        let group = if inputs == 64 { 64 } else { 32 };
        let packed = QuantizedWeight::quantize(&stream, &values, [outputs, inputs], group).unwrap();
        for (index, value) in packed.dequantize(&stream).unwrap().into_iter().enumerate() {
            weight.values[place(index)] = value.to_f32();
        }
    }
}

#[test]
fn replays_give_the_bits_of_plain_launches() {
    let model = llama_of(96);
    for format in [Int8, Fp8, Int4] {
        let logits = |replays| quantized_logits::<f16>(&model, Some(format), Arch::Sm90, replays);
        assert_eq!(logits(true), logits(false), "{format}");
    }
}
