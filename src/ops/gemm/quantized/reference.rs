use ferrokern_kernels::gemm::Format;
use ferrokern_kernels::parts::rows::SCALE_BLOCK;
use ferrokern_simt::e4m3;

use super::QuantizedLinear;
use crate::ops::gemm::reference::{self, Fetched, dot, float_sum};
use crate::reference::{Expected, F32_ROUNDING, sum_error};
use crate::{Arch, Float, Quantized, Reference, Result, Stream, View};

/// Terms that one of Hopper's FP8 instructions adds to a sum.
const INSTRUCTION_K: usize = 32;
/// It truncates each term, the old sum and the result at this fraction of the largest of them.
const FP8_CUT: f64 = 1.0 / 8192.0;
/// Terms that it adds before their sum is promoted to `f32`.
const PROMOTED_K: usize = 128;
/// The step between subnormal `f32`s.
const SUBNORMAL_STEP: f64 = f32::from_bits(1) as f64;
/// The portable kernels keep their sums smaller by this factor until the epilogue.
const PORTABLE_SHRINKING: f64 = (e4m3::HALF_FACTOR * e4m3::HALF_FACTOR) as f64;

pub fn specify<Q: Quantized, T: Float, const R: usize>(
    op: &QuantizedLinear<Q, T, R>,
    stream: &Stream,
    output: View<T, R>,
) -> Result<Reference> {
    let (format, arch) = (op.format, stream.device().properties().arch);
    let scales = [op.scales[0].fetch(stream)?, op.scales[1].fetch(stream)?];
    let weight_blocks = op.weight_blocks();
    let sum = move |a: &[f32], b: &[f32], rows: [usize; 2]| {
        if format == Format::E4m3Blocks {
            let (blocks, rows) = (a.len().div_ceil(SCALE_BLOCK), [rows[0], weight_blocks.of_row(rows[1])]);
            return block_scaled_sum(a, b, [0, 1].map(|i| &scales[i][rows[i] * blocks..][..blocks]), arch);
        }
        let Expected { value, slack } = match format {
            Format::I8 => Expected { value: dot(a, b).0, slack: 0.0 },
            _ => float_sum(false)(a, b, rows),
        };
        let cut = match (format, arch) {
            (Format::E4m3, Arch::Sm90) => {
                a.chunks(PROMOTED_K).zip(b.chunks(PROMOTED_K)).map(|(a, b)| fp8_error(a, b)).sum()
            }
            // A split's running sum is the difference of two running sums over all of K, so it can be twice as large.
            (Format::E4m3FastAccumulation, Arch::Sm90) => 2.0 * fp8_error(a, b),
            _ => 0.0,
        };
        let scale: f64 = (0..2).map(|i| f64::from(scales[i][rows[i] % scales[i].len()])).product();
        // The sum becomes an `f32`, and so does its product with each factor.
        let slack = slack + cut + 4.0 * F32_ROUNDING * value.abs();
        Expected { value: value * scale, slack: slack * scale.abs() }
    };
    let operands = [Fetched::of(stream, op.input)?, Fetched::of(stream, op.weight)?];
    reference::specify(stream, operands, sum, &op.options, output)
}

/// `scales` are those of the blocks of `a` and of `b`.
pub fn block_scaled_sum(a: &[f32], b: &[f32], scales: [&[f32]; 2], arch: Arch) -> Expected {
    let (mut total, mut magnitude) = (Expected { value: 0.0, slack: 0.0 }, 0.0);
    for (block, (a, b)) in a.chunks(SCALE_BLOCK).zip(b.chunks(SCALE_BLOCK)).enumerate() {
        let (sum, scale) =
            (float_sum(false)(a, b, [0; 2]), f64::from(scales[0][block]) * f64::from(scales[1][block]));
        let cut = if arch == Arch::Sm90 { fp8_error(a, b) } else { 0.0 };
        // The product of the scales, or the total, may be subnormal.
        let underflow = SUBNORMAL_STEP * (sum.value.abs() + PORTABLE_SHRINKING);
        total.value += sum.value * scale;
        total.slack += (sum.slack + cut) * scale.abs() + underflow;
        magnitude += (sum.value * scale).abs();
    }
    // The blocks are added up in `f32` too.
    Expected { slack: total.slack + sum_error(scales[0].len()) * magnitude, ..total }
}

/// The most that Hopper's tensor cores lose in one running sum of FP8 products.
fn fp8_error(a: &[f32], b: &[f32]) -> f64 {
    let (mut sum, mut largest, mut error) = (0f32, 0f32, 0.0);
    for (a, b) in a.chunks(INSTRUCTION_K).zip(b.chunks(INSTRUCTION_K)) {
        for term in a.iter().zip(b).map(|(a, b)| a * b) {
            (sum, largest) = (sum + term, if term.abs() > largest { term.abs() } else { largest });
        }
        largest = largest.max(sum.abs());
        error += (a.len() + 2) as f64 * FP8_CUT * f64::from(largest);
    }
    error
}
