//! The part of a weight that one rank holds. Only that part is read from the file.

use std::ops::Range;

use super::Stored;
use super::matrix::QuantizedMatrix;
use super::scheme::{Layout, MXFP4_BLOCK};
use crate::{Error, Result};

/// Of a matrix of `[outputs, inputs]`. A vector has only rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    Rows,
    Columns,
}

#[derive(Clone, Debug)]
pub struct Cut {
    pub axis: Axis,
    pub part: Range<usize>,
    /// Of the whole axis.
    pub len: usize,
    /// For messages.
    pub ranks: usize,
}

/// How one of a quantized matrix's tensors covers it.
#[derive(Clone, Copy)]
struct Grid {
    /// The rows and the columns that each entry stands for.
    entry: [usize; 2],
    /// Whether the entry is packed with others, along each axis. If not, all of those share it, as they do a scale.
    is_packed: [bool; 2],
    is_transposed: bool,
}

impl Cut {
    /// The shape of the stored tensor whose part has `shape`.
    pub fn whole(&self, shape: &[usize]) -> Vec<usize> {
        let mut whole = shape.to_vec();
        whole[self.axis as usize] = self.len;
        whole
    }

    pub fn floats(&self, stored: &Stored) -> Stored {
        stored.part(stored.shape[..self.axis as usize].iter().product(), self.len, self.part.clone())
    }

    pub fn quantized(&self, matrix: QuantizedMatrix) -> Result<QuantizedMatrix> {
        let QuantizedMatrix { layout, shape, block: block @ [_, group], .. } = matrix;
        let g_idx = match self.axis {
            Axis::Rows => matrix.g_idx.clone(),
            Axis::Columns if matrix.read_g_idx()?.is_none() => None,
            Axis::Columns => {
                return Err(self.refuse(&matrix.values, "act-order scatters its groups of columns"));
            }
        };
        let (per_word, is_transposed) = match layout {
            Layout::Gptq { bits, .. } => (32 / bits as usize, true),
            Layout::Awq => (8, true),
            Layout::Packed { bits, .. } => (32 / bits as usize, false),
            Layout::Gguf(blocks) => (blocks.block_values(), false),
            Layout::Mxfp4 => (MXFP4_BLOCK, false),
            Layout::Int8 | Layout::E4m3 | Layout::BlockFp8 => (1, false),
        };
        let values = if layout == Layout::Awq { [per_word, 1] } else { [1, per_word] };
        let part = |stored: &Stored, entry, is_packed| {
            self.entries(stored, shape, Grid { entry, is_packed, is_transposed })
        };
        let mut cut = QuantizedMatrix {
            values: part(&matrix.values, values, [true; 2])?,
            scales: matrix.scales.map(|it| part(&it, block, [false; 2])).transpose()?,
            zeros: matrix.zeros.map(|it| part(&it, [per_word, group], [true, false])).transpose()?,
            g_idx,
            ..matrix
        };
        let axis = self.axis as usize;
        (cut.shape[axis], cut.block[axis]) = (self.part.len(), block[axis].min(self.part.len()));
        Ok(cut)
    }

    /// The entries of `stored` for this part of a matrix of `shape`.
    fn entries(&self, stored: &Stored, shape: [usize; 2], grid: Grid) -> Result<Stored> {
        let (axis, Range { start, end }) = (self.axis as usize, self.part.clone());
        let (entry, counts) = (grid.entry[axis], [0, 1].map(|axis| shape[axis].div_ceil(grid.entry[axis])));
        // Each rank must give the same answer, so this looks at all of their parts, which have one length.
        let is_shared = entry >= self.len || entry.is_multiple_of(self.part.len());
        if !(self.part.len() == self.len
            || self.part.len().is_multiple_of(entry)
            || is_shared && !grid.is_packed[axis])
        {
            let (len, unit) = (self.part.len(), if self.axis == Axis::Rows { "rows" } else { "columns" });
            return Err(
                self.refuse(stored, &format!("parts of {len} {unit} would cut its blocks of {entry}"))
            );
        }
        let is_outermost = (self.axis == Axis::Rows) != grid.is_transposed;
        let outer = if is_outermost { 1 } else { counts[1 - axis] };
        Ok(stored.part(outer, counts[axis], start / entry..end.div_ceil(entry)))
    }

    fn refuse(&self, stored: &Stored, cause: &str) -> Error {
        Error::TensorParallel { ranks: self.ranks, cause: format!("for `{}`, {cause}", stored.name) }
    }
}
