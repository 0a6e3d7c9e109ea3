//! Readers of the formats whose rows are whole blocks.

use ferrokern_kernels::parts::weight::{Encoding, UNIT};

use super::gguf::{GgufType, half_of_e8m0};
use super::{CALL, Read, Reader, nibbles_in_order, require_len};
use crate::Result;
use crate::error::Argument;

/// The blocks of `values` in a row.
fn row_blocks(shape: [usize; 2], values: usize) -> Result<usize> {
    if !shape[1].is_multiple_of(values) {
        return Err(Argument(CALL, "shape").bad_shape(&shape, format!("a K of whole blocks of {values}")));
    }
    Ok(shape[1] / values)
}

pub struct Gguf<'a> {
    kind: GgufType,
    bytes: &'a [u8],
    row_blocks: usize,
}

impl<'a> Gguf<'a> {
    pub fn new(kind: GgufType, bytes: &'a [u8], shape: [usize; 2]) -> Result<Self> {
        let row_blocks = row_blocks(shape, kind.block_values())?;
        require_len("bytes", bytes.len(), [shape[0], row_blocks * kind.block_bytes()], shape)?;
        Ok(Self { kind, bytes, row_blocks })
    }
}

impl Reader for Gguf<'_> {
    fn encoding(&self) -> (Encoding, usize) {
        (self.kind.encoding(), self.kind.block_values() / UNIT)
    }

    fn read(&self, row: usize, unit: usize, block: usize) -> Read {
        let (units, bytes) = (self.kind.block_values() / UNIT, self.kind.block_bytes());
        self.kind.read(&self.bytes[(row * self.row_blocks + block) * bytes..][..bytes], unit - block * units)
    }
}

pub struct Mxfp4<'a> {
    blocks: &'a [[u8; UNIT / 2]],
    scales: &'a [u8],
    row_blocks: usize,
}

impl<'a> Mxfp4<'a> {
    pub fn new(blocks: &'a [u8], scales: &'a [u8], shape @ [n, k]: [usize; 2]) -> Result<Self> {
        let row_blocks = row_blocks(shape, UNIT)?;
        require_len("blocks", blocks.len(), [n, k / 2], shape)?;
        require_len("scales", scales.len(), [n, row_blocks], shape)?;
        Ok(Self { blocks: blocks.as_chunks().0, scales, row_blocks })
    }
}

impl Reader for Mxfp4<'_> {
    fn encoding(&self) -> (Encoding, usize) {
        (GgufType::MXFP4.encoding(), 1)
    }

    fn read(&self, row: usize, unit: usize, _: usize) -> Read {
        let index = row * self.row_blocks + unit;
        (nibbles_in_order(self.blocks[index]), 0, half_of_e8m0(self.scales[index]))
    }
}
