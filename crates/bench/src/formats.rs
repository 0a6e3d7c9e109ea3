//! The published weight-only formats that a case may name, and random weights in them.

use ferrokern::{Float, GgufType, QuantizedWeight, Result, StoredWeight, Stream, f16};
use rand::rngs::SmallRng;
use rand::{Rng, RngCore};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Gguf(&'static Block),
    /// INT8, with a scale for each row.
    W8a16,
}

/// The geometry of a GGUF type.
#[derive(Debug, PartialEq, Eq)]
pub struct Block {
    kind: GgufType,
    weights: usize,
    bytes: usize,
    /// Where its scale and its minimum start.
    floats: &'static [usize],
    /// About the root mean square of its weights, when those are one and its other bits are random.
    spread: u16,
}

#[rustfmt::skip]
static BLOCKS: [(&str, Block); 12] = [
    ("q4_0",   Block { kind: GgufType::Q4_0,   weights: 32,  bytes: 18,  floats: &[0],      spread: 5 }),
    ("q4_1",   Block { kind: GgufType::Q4_1,   weights: 32,  bytes: 20,  floats: &[0, 2],   spread: 10 }),
    ("q5_0",   Block { kind: GgufType::Q5_0,   weights: 32,  bytes: 22,  floats: &[0],      spread: 9 }),
    ("q5_1",   Block { kind: GgufType::Q5_1,   weights: 32,  bytes: 24,  floats: &[0, 2],   spread: 19 }),
    ("q8_0",   Block { kind: GgufType::Q8_0,   weights: 32,  bytes: 34,  floats: &[0],      spread: 74 }),
    ("q2_k",   Block { kind: GgufType::Q2_K,   weights: 256, bytes: 84,  floats: &[80, 82], spread: 13 }),
    ("q3_k",   Block { kind: GgufType::Q3_K,   weights: 256, bytes: 110, floats: &[108],    spread: 43 }),
    ("q4_k",   Block { kind: GgufType::Q4_K,   weights: 256, bytes: 144, floats: &[0, 2],   spread: 300 }),
    ("q5_k",   Block { kind: GgufType::Q5_K,   weights: 256, bytes: 176, floats: &[0, 2],   spread: 635 }),
    ("q6_k",   Block { kind: GgufType::Q6_K,   weights: 256, bytes: 210, floats: &[208],    spread: 1370 }),
    ("iq4_nl", Block { kind: GgufType::IQ4_NL, weights: 32,  bytes: 18,  floats: &[0],      spread: 68 }),
    ("mxfp4",  Block { kind: GgufType::MXFP4,  weights: 32,  bytes: 17,  floats: &[],       spread: 3 }),
];
/// The root mean square of random bytes.
const INT8_SPREAD: f32 = 74.0;

impl Format {
    pub fn named(name: &str) -> Option<Self> {
        let block = BLOCKS.iter().find(|(known, _)| *known == name);
        block.map(|(_, block)| Self::Gguf(block)).or((name == "w8a16").then_some(Self::W8a16))
    }

    /// A weight that keeps the size of its inputs, and its bytes as a file stores it.
    pub fn random<T: Float>(
        self,
        stream: &Stream,
        random: &mut SmallRng,
        shape: [usize; 2],
    ) -> Result<(QuantizedWeight<T>, usize)> {
        let drawn = self.draw(random, shape);
        Ok((QuantizedWeight::load(stream, &[drawn.stored()])?, drawn.bytes()))
    }

    /// The tensors of such a weight.
    pub fn draw(self, random: &mut SmallRng, shape @ [n, k]: [usize; 2]) -> Drawn {
        let size = (k as f32).sqrt().recip();
        let values = match self {
            Self::Gguf(block) => {
                Values::Gguf(block.kind, block.random(random, n * (k / block.weights), size))
            }
            Self::W8a16 => {
                let mut values = vec![0i8; n * k];
                random.fill(&mut values[..]);
                Values::Int8(values, vec![f16::from_f32(size / INT8_SPREAD); n])
            }
        };
        Drawn { values, shape }
    }
}

/// A random weight as a file stores it.
pub struct Drawn {
    values: Values,
    shape: [usize; 2],
}

enum Values {
    Gguf(GgufType, Vec<u8>),
    Int8(Vec<i8>, Vec<f16>),
}

impl Drawn {
    pub fn stored(&self) -> StoredWeight<'_> {
        match &self.values {
            Values::Gguf(kind, bytes) => StoredWeight::gguf(*kind, bytes, self.shape),
            Values::Int8(values, scales) => {
                StoredWeight::int8(values, &scales[..], self.shape, [1, self.shape[1]])
            }
        }
    }

    pub fn bytes(&self) -> usize {
        match &self.values {
            Values::Gguf(_, bytes) => bytes.len(),
            Values::Int8(values, scales) => values.len() + size_of_val(&scales[..]),
        }
    }
}

impl Block {
    /// So many blocks, whose weights have a root mean square of about `size`.
    fn random(&self, random: &mut SmallRng, count: usize, size: f32) -> Vec<u8> {
        let (mut bytes, scale) = (vec![0; count * self.bytes], size / f32::from(self.spread));
        random.fill_bytes(&mut bytes);
        // A random sign gives a mean of zero to the types with unsigned values too.
        let scales = [scale, -scale].map(|scale| f16::from_f32(scale).to_le_bytes());
        let exponent = (scale.log2().round() + 127.0) as u8;
        for block in bytes.chunks_exact_mut(self.bytes) {
            match self.floats {
                // MXFP4 starts with an exponent.
                [] => block[0] = exponent,
                floats @ &[first, ..] => {
                    let scale = scales[usize::from(block[first] & 1)];
                    floats.iter().for_each(|&start| block[start..start + 2].copy_from_slice(&scale));
                }
            }
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use ferrokern::{Arch, Device, bf16};
    use rand::SeedableRng;

    use super::*;

    #[test]
    fn a_weight_of_each_format_keeps_the_size_of_its_inputs() {
        let (stream, mut random) =
            (Device::simulated(Arch::Sm80).stream().unwrap(), SmallRng::seed_from_u64(0));
        for name in BLOCKS.iter().map(|(name, _)| *name).chain(["w8a16"]) {
            let (weight, _) =
                Format::named(name).unwrap().random::<bf16>(&stream, &mut random, [16, 512]).unwrap();
            let squares: f32 = weight.dequantize(&stream).unwrap().iter().map(|it| it.to_f32().powi(2)).sum();
            assert!((0.5..2.0).contains(&(squares / 16.0)), "the rows of {name} have {squares} in all");
        }
    }
}
