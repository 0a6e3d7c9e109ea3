//! The formats that checkpoints store weights in. Each has a reader, which gives any unit in the kernels' encoding.

mod blocks;
mod gguf;
mod groups;
mod scales;

use std::fmt;

use ferrokern_kernels::parts::weight::{Encoding, UNIT};
pub use gguf::GgufType;
use groups::{Grouped, Packing};
pub use scales::StoredScales;

use crate::error::Argument;
use crate::{Element, Result, e4m3};

const CALL: &str = "QuantizedWeight::load";
/// The rows that share a word in AWQ.
pub(super) const TILE_ROWS: usize = 8;

/// A unit's quantized values in their order, with its entries of the coarse and the fine plane.
pub(super) type Read = ([u8; UNIT], u32, u16);

/// A checked weight.
pub(super) trait Reader: Sync {
    /// With the units in a group of the coarse plane.
    fn encoding(&self) -> (Encoding, usize);
    /// A `unit`, which lies in `group`. Past K, the values repeat the last one.
    fn read(&self, row: usize, unit: usize, group: usize) -> Read;
    /// The same in the [`TILE_ROWS`] rows from `first`, which is a multiple of that, if they are read faster together.
    fn read_tile(&self, _first: usize, _unit: usize, _group: usize) -> Option<[Read; TILE_ROWS]> {
        None
    }
    /// Whether it is stored `[K, N]`.
    fn is_transposed(&self) -> bool {
        false
    }
    /// The column that each of those that are read stands for, unless they are in order.
    fn order(&self) -> Option<&[i32]> {
        None
    }
}

/// A quantized weight of `[N, K]` as a checkpoint stores it, for
/// [`QuantizedWeight::load`](crate::QuantizedWeight::load), which checks it. Every tensor is row-major, and a word of
/// packed values has the first in its lowest bits.
#[derive(Clone, Copy)]
pub struct StoredWeight<'a> {
    pub(super) shape: [usize; 2],
    source: Source<'a>,
    g_idx: Option<&'a [i32]>,
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Gguf(GgufType, &'a [u8]),
    Mxfp4 { blocks: &'a [u8], scales: &'a [u8] },
    Grouped(Grouped<'a>),
}

impl<'a> StoredWeight<'a> {
    fn new(source: Source<'a>, shape: [usize; 2]) -> Self {
        Self { shape, source, g_idx: None }
    }

    fn grouped(
        packing: Packing<'a>,
        bits: u32,
        scales: StoredScales<'a>,
        shape: [usize; 2],
        block: [usize; 2],
    ) -> Self {
        Self::new(Source::Grouped(Grouped { packing, bits, scales, shape, block }), shape)
    }

    /// The bytes of a GGUF tensor. K is a multiple of the type's block.
    pub fn gguf(kind: GgufType, bytes: &'a [u8], shape: [usize; 2]) -> Self {
        Self::new(Source::Gguf(kind, bytes), shape)
    }

    /// MXFP4 as safetensors files have it: `blocks` of `[N, K / 2]` bytes with two neighbours in each, and `scales` of
    /// `[N, K / 32]` exponents.
    pub fn mxfp4(blocks: &'a [u8], scales: &'a [u8], shape: [usize; 2]) -> Self {
        Self::new(Source::Mxfp4 { blocks, scales }, shape)
    }

    /// GPTQ of 4 or 8 `bits`, whose zero points are stored minus one. That is subtracted from whole
    /// words, so a zero point of 0 borrows from its neighbour. A `group` is a multiple of 32, or K.
    ///
    /// `qweight` is `[K, N]`, packed along K. `qzeros` and `scales` are `[groups, N]`, and `qzeros` is packed along N.
    pub fn gptq(
        bits: u32,
        qweight: &'a [i32],
        qzeros: &'a [i32],
        scales: impl Into<StoredScales<'a>>,
        shape: [usize; 2],
        group: usize,
    ) -> Self {
        Self::grouped(Packing::Gptq { qweight, qzeros, added: 1 }, bits, scales.into(), shape, [1, group])
    }

    /// Like [`gptq`](Self::gptq), with the zero points as they are: a `checkpoint_format` of `gptq_v2`.
    pub fn gptq_v2(
        bits: u32,
        qweight: &'a [i32],
        qzeros: &'a [i32],
        scales: impl Into<StoredScales<'a>>,
        shape: [usize; 2],
        group: usize,
    ) -> Self {
        Self::grouped(Packing::Gptq { qweight, qzeros, added: 0 }, bits, scales.into(), shape, [1, group])
    }

    /// AWQ's 4-bit GEMM format. `qweight` is `[K, N]` and `qzeros` `[groups, N]`, both packed along N in AWQ's order.
    /// `scales` is `[groups, N]`.
    pub fn awq(
        qweight: &'a [i32],
        qzeros: &'a [i32],
        scales: impl Into<StoredScales<'a>>,
        shape: [usize; 2],
        group: usize,
    ) -> Self {
        Self::grouped(Packing::Awq { qweight, qzeros }, 4, scales.into(), shape, [1, group])
    }

    /// compressed-tensors' `pack-quantized` format of 4 or 8 `bits`. `packed` is `[N, K]`, packed along K. `scales` and
    /// `zero_points` are `[N, groups]`, and `zero_points` is packed along N. A symmetric weight has none.
    pub fn compressed_tensors(
        bits: u32,
        packed: &'a [i32],
        zero_points: Option<&'a [i32]>,
        scales: impl Into<StoredScales<'a>>,
        shape: [usize; 2],
        group: usize,
    ) -> Self {
        Self::grouped(
            Packing::CompressedTensors { packed, zero_points },
            bits,
            scales.into(),
            shape,
            [1, group],
        )
    }

    /// `values` times a scale for each `block` of rows and columns. Blocks at the edges may be smaller. A block's
    /// columns are a multiple of 32, or K.
    pub fn int8(
        values: &'a [i8],
        scales: impl Into<StoredScales<'a>>,
        shape: [usize; 2],
        block: [usize; 2],
    ) -> Self {
        Self::grouped(Packing::Int8(values), 8, scales.into(), shape, block)
    }

    /// Like [`int8`](Self::int8), for FP8.
    pub fn e4m3(
        values: &'a [e4m3],
        scales: impl Into<StoredScales<'a>>,
        shape: [usize; 2],
        block: [usize; 2],
    ) -> Self {
        Self::grouped(Packing::E4m3(values), 8, scales.into(), shape, block)
    }

    /// A byte for each 4-bit value and zero point, and scales of `[N, groups]`.
    pub(super) fn unpacked(
        codes: &'a [u8],
        zeros: &'a [u8],
        scales: StoredScales<'a>,
        shape: [usize; 2],
        group: usize,
    ) -> Self {
        Self::grouped(Packing::Unpacked { codes, zeros }, 4, scales, shape, [1, group])
    }

    /// The group of each of the K columns, which act-order scatters. Every group but the last has the full size.
    pub fn g_idx(self, g_idx: &'a [i32]) -> Self {
        Self { g_idx: Some(g_idx), ..self }
    }

    pub(super) fn reader(&self) -> Result<Box<dyn Reader + 'a>> {
        Ok(match (self.source, self.g_idx) {
            (Source::Grouped(grouped), g_idx) => Box::new(grouped.reader(g_idx)?),
            (_, Some(g_idx)) => {
                return Err(Argument(CALL, "g_idx").bad_shape(&[g_idx.len()], "none with GGUF or MXFP4"));
            }
            (Source::Gguf(kind, bytes), None) => Box::new(blocks::Gguf::new(kind, bytes, self.shape)?),
            (Source::Mxfp4 { blocks, scales }, None) => {
                Box::new(blocks::Mxfp4::new(blocks, scales, self.shape)?)
            }
        })
    }
}

impl fmt::Debug for StoredWeight<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "StoredWeight{:?}", self.shape)
    }
}

/// Requires that the tensor `name`, of `len` elements, has `sizes`, as a weight of `shape` needs.
fn require_len(name: &'static str, len: usize, sizes: [usize; 2], shape: [usize; 2]) -> Result<()> {
    if sizes[0].checked_mul(sizes[1]) == Some(len) {
        return Ok(());
    }
    Err(Argument(CALL, name)
        .bad_shape(&[len], format!("the elements of {sizes:?}, to go with `shape` {shape:?}")))
}

/// The low and then the high half of each byte.
#[inline]
fn nibbles_in_order(bytes: [u8; UNIT / 2]) -> [u8; UNIT] {
    let mut nibbles = [[0; 2]; UNIT / 2];
    nibbles.iter_mut().zip(bytes).for_each(|(pair, byte)| *pair = [byte & 0xf, byte >> 4]);
    bytemuck::cast(nibbles)
}

/// The byte of an 8-bit element.
fn byte(element: impl Element) -> u8 {
    bytemuck::cast(element)
}
