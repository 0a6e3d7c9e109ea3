//! Each primitive of `ferrokern-simt` against its definition in the PTX manual.
//!
//! The expected values come from neither the simulator nor a GPU, so passing on both shows that they agree.

mod boxes;
mod matrices;
mod memory;
mod numbers;
mod quantized;
mod threads;

use ferrokern::conformance::{self, Words};
use ferrokern_kernels::conformance::Buffers;
use ferrokern_simt::{Kernel, Scalar};

use crate::support::{Outcome, Rig, Suite};

pub fn register(suite: &mut Suite) {
    threads::register(suite);
    memory::register(suite);
    numbers::register(suite);
    matrices::register(suite);
    boxes::register(suite);
    quantized::register(suite);
}

/// What an output holds wherever its probe does not write.
const UNTOUCHED: u32 = 0xa5a5_a5a5;

fn random_words(rig: &Rig, count: usize) -> Vec<u32> {
    (0..count).map(|_| rig.random.borrow_mut().u32(..)).collect()
}

/// Runs `blocks` blocks of a probe, whose buffers must have the sizes that it documents.
fn run<T: Scalar>(
    rig: &Rig,
    probe: &Kernel<Buffers>,
    blocks: u32,
    input: &[u32],
    output_words: usize,
) -> Outcome<Vec<u32>> {
    let input = Words::upload(&rig.stream, input)?;
    let output = Words::upload(&rig.stream, &vec![UNTOUCHED; output_words])?;
    let params = Buffers { input: input.address(), output: output.address() };
    // SAFETY: each test sizes the buffers for its probe, which its run on the simulator confirms.
    unsafe { conformance::launch::<T, _>(&rig.stream, probe, blocks, &params, &[&input], &output) }?;
    Ok(output.download(&rig.stream)?)
}

/// Requires equal words. A failure places the first few that differ in records of `record_words`.
fn require_words(what: &str, got: &[u32], expected: &[u32], record_words: usize) -> Outcome {
    assert_eq!(got.len(), expected.len(), "{what}");
    let wrong = (0..got.len()).filter(|&index| got[index] != expected[index]).map(|index| {
        let (record, word) = (index / record_words, index % record_words);
        format!("record {record}, word {word}: {:#010x}, not {:#010x}", got[index], expected[index])
    });
    require_none(what, wrong.collect())
}

fn require_none(what: &str, faults: Vec<String>) -> Outcome {
    if faults.is_empty() {
        return Ok(());
    }
    Err(format!("{what}: {} wrong, first\n{}", faults.len(), faults[..faults.len().min(12)].join("\n"))
        .into())
}

/// The bits of `value`, with one pattern for all NaNs: the manual leaves their payload open.
fn canonical(value: f32) -> u32 {
    if value.is_nan() { 0x7fff_ffff } else { value.to_bits() }
}

/// The bits of an `f32` that TF32 lacks.
const BELOW_TF32: u32 = 0x1fff;

/// The nearest value of 11 digits, or on a tie the one away from zero. The simulator adds to the bits instead.
fn nearest_tf32(value: f32) -> f32 {
    let exponent = (value.abs().to_bits() >> 23).max(1) as i32 - 127;
    let spacing = 2f64.powi(exponent - 10);
    ((f64::from(value) / spacing).round() * spacing) as f32
}

/// Where the 128-byte swizzle puts `byte` of `row`: the rows of each eight permute their 16-byte chunks.
fn swizzled(row: usize, byte: usize) -> usize {
    128 * row + 16 * ((byte / 16) ^ (row % 8)) + byte % 16
}

/// A binary floating-point format of 16 bits, defined without the conversions that the simulator uses.
#[derive(Clone, Copy)]
struct Format {
    fraction_bits: i32,
}

impl Format {
    fn of<T: Scalar>() -> Self {
        Self { fraction_bits: if T::KIND == ferrokern_simt::ScalarKind::F16 { 10 } else { 7 } }
    }

    fn infinity(self) -> u16 {
        0x7fff >> self.fraction_bits << self.fraction_bits
    }

    /// The value of positive `bits`. Those of infinity give the power of two that rounding takes it for.
    fn magnitude(self, bits: u16) -> f64 {
        let (exponent, one) = (i32::from(bits >> self.fraction_bits), 1 << self.fraction_bits);
        let bias = (1 << (14 - self.fraction_bits)) - 1;
        let significand = bits % one + if exponent == 0 { 0 } else { one };
        f64::from(significand) * 2f64.powi(exponent.max(1) - bias - self.fraction_bits)
    }

    fn widen(self, bits: u16) -> f32 {
        let magnitude = match (bits & 0x7fff).cmp(&self.infinity()) {
            std::cmp::Ordering::Less => self.magnitude(bits & 0x7fff) as f32,
            std::cmp::Ordering::Equal => f32::INFINITY,
            std::cmp::Ordering::Greater => f32::NAN,
        };
        if bits >> 15 == 1 { -magnitude } else { magnitude }
    }

    /// The nearest value, or on a tie the even one.
    fn round(self, value: f32) -> u16 {
        if value.is_nan() {
            return 0x7fff;
        }
        let target = f64::from(value.abs());
        let below = (0..15).rev().fold(0, |bits: u16, bit| {
            let next = bits | 1 << bit;
            if next < self.infinity() && self.magnitude(next) <= target { next } else { bits }
        });
        let middle = self.magnitude(below).midpoint(self.magnitude(below + 1));
        let rounds_up = target > middle || (target == middle && below % 2 == 1);
        u16::from(value.is_sign_negative()) << 15 | (below + u16::from(rounds_up))
    }
}
