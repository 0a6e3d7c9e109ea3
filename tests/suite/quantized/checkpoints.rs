//! Random weights in the formats of checkpoints.

use ferrokern::{GgufType, StoredScales, StoredWeight, e4m3, f16};

use crate::support::Rig;

#[derive(Clone, Copy, Debug)]
pub enum Format {
    Gguf(GgufType),
    Mxfp4,
    /// With its bits and its group.
    Gptq(u32, usize),
    ActOrder(usize),
    Awq(usize),
    Symmetric(u32, usize),
    Int8([usize; 2]),
    E4m3([usize; 2]),
}

pub const WHOLE_ROW: usize = usize::MAX;

pub fn formats() -> impl Iterator<Item = Format> {
    use Format::*;
    use GgufType::*;
    let gguf = [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, MXFP4].map(Gguf);
    let four_bits = [Mxfp4, Gptq(4, 128), Gptq(4, WHOLE_ROW), ActOrder(64), Awq(96), Symmetric(4, 32)];
    let bytes = [Gptq(8, 32), Symmetric(8, 128), Int8([1, WHOLE_ROW]), E4m3([128, 128])];
    gguf.into_iter().chain(four_bits).chain(bytes)
}

/// Random tensors of a format, whose values are finite and small.
pub struct Checkpoint {
    pub format: Format,
    pub shape: [usize; 2],
    pub bytes: Vec<u8>,
    pub exponents: Vec<u8>,
    pub words: [Vec<i32>; 2],
    pub scales: Vec<f16>,
    pub g_idx: Vec<i32>,
}

impl Checkpoint {
    pub fn random(rig: &Rig, format: Format, shape @ [n, k]: [usize; 2]) -> Self {
        let random = &mut *rig.random.borrow_mut();
        let (bits, [rows, group]) = match format {
            Format::Gptq(bits, group) | Format::Symmetric(bits, group) => (bits as usize, [1, group]),
            Format::ActOrder(group) | Format::Awq(group) => (4, [1, group]),
            Format::Int8(block) | Format::E4m3(block) => (8, block),
            Format::Gguf(_) | Format::Mxfp4 => (4, [1, 32]),
        };
        let (groups, words) = (k.div_ceil(group), |count: usize| (count * bits).div_ceil(32));
        let [bytes, exponents, values, zeros, scales] = match format {
            Format::Gguf(kind) => [n * k / kind.block_values() * kind.block_bytes(), 0, 0, 0, 0],
            Format::Mxfp4 => [n * k / 2, n * groups, 0, 0, 0],
            Format::Gptq(..) | Format::ActOrder(_) => [0, 0, words(k) * n, groups * words(n), groups * n],
            Format::Awq(_) => [0, 0, k * words(n), groups * words(n), groups * n],
            Format::Symmetric(..) => [0, 0, n * words(k), 0, groups * n],
            Format::Int8(_) | Format::E4m3(_) => [n * k, 0, 0, 0, n.div_ceil(rows) * groups],
        };
        let mut bytes = Vec::from_iter((0..bytes).map(|_| random.u8(..)));
        match format {
            Format::Gguf(kind) => bytes.chunks_mut(kind.block_bytes()).for_each(|block| tame(kind, block)),
            Format::E4m3(_) => {
                bytes.iter_mut().filter(|byte| **byte & 0x7f == 0x7f).for_each(|byte| *byte -= 1)
            }
            _ => {}
        }
        // Parts of one K get the same order.
        let mut g_idx = Vec::from_iter((0..k).map(|column| (column / group) as i32));
        fastrand::Rng::with_seed(1).shuffle(&mut g_idx);
        Self {
            format,
            shape,
            bytes,
            exponents: (0..exponents).map(|_| random.u8(120..128)).collect(),
            words: [values, zeros].map(|len| (0..len).map(|_| random.i32(..)).collect()),
            scales: (0..scales).map(|_| f16::from_f32((random.f32() - 0.3) / (1 << bits) as f32)).collect(),
            g_idx,
        }
    }

    /// Under act-order, gives it the order of this `seed`.
    pub fn reordered(mut self, seed: u64) -> Self {
        fastrand::Rng::with_seed(seed).shuffle(&mut self.g_idx);
        self
    }

    pub fn stored(&self) -> StoredWeight<'_> {
        let Self { shape, bytes, words: [values, zeros], .. } = self;
        let scales = StoredScales::F16(&self.scales);
        match self.format {
            Format::Gguf(kind) => StoredWeight::gguf(kind, bytes, *shape),
            Format::Mxfp4 => StoredWeight::mxfp4(bytes, &self.exponents, *shape),
            Format::Gptq(bits, group) => StoredWeight::gptq(bits, values, zeros, scales, *shape, group),
            Format::ActOrder(group) => {
                StoredWeight::gptq_v2(4, values, zeros, scales, *shape, group).g_idx(&self.g_idx)
            }
            Format::Awq(group) => StoredWeight::awq(values, zeros, scales, *shape, group),
            Format::Symmetric(bits, group) => {
                StoredWeight::compressed_tensors(bits, values, None, scales, *shape, group)
            }
            Format::Int8(block) => StoredWeight::int8(bytemuck::cast_slice(bytes), scales, *shape, block),
            Format::E4m3(block) => {
                StoredWeight::e4m3(bytemuck::cast_slice::<_, e4m3>(bytes), scales, *shape, block)
            }
        }
    }

    pub fn bytes_on_disk(&self) -> usize {
        let g_idx = if let Format::ActOrder(_) = self.format { self.g_idx.len() } else { 0 };
        let words = self.words[0].len() + self.words[1].len() + g_idx;
        self.bytes.len() + self.exponents.len() + 4 * words + 2 * self.scales.len()
    }
}

/// Gives a random block's scales small exponents.
fn tame(kind: GgufType, block: &mut [u8]) {
    let high_bytes: &[usize] = match kind {
        GgufType::MXFP4 => return block[0] = 120 + block[0] % 8,
        GgufType::Q4_1 | GgufType::Q5_1 | GgufType::Q4_K | GgufType::Q5_K => &[1, 3],
        GgufType::Q2_K => &[81, 83],
        GgufType::Q3_K => &[109],
        GgufType::Q6_K => &[209],
        _ => &[1],
    };
    high_bytes.iter().for_each(|&at| block[at] = block[at] & 0x87 | 0x10);
}

/// A K that ends within a step, and within a unit where the format allows that.
pub fn awkward_k(format: Format, least: usize) -> usize {
    match format {
        Format::Gguf(kind) => (least + 1).next_multiple_of(kind.block_values()),
        Format::Mxfp4 => (least + 1).next_multiple_of(32),
        _ => least + 8,
    }
}
