//! The scales of a block-scaled product.

use ferrokern_kernels::gemm::BlockScaling;
use ferrokern_kernels::parts::rows::SCALE_BLOCK;

use crate::error::Argument;
use crate::ops::quantize::block_scales;
use crate::{Result, View};

/// How a weight's rows fall into blocks.
#[derive(Clone, Copy)]
pub struct WeightBlocks {
    /// Two if the product is gated: the gates and the values are published apart, so each starts a block.
    parts: usize,
    part_rows: usize,
}

impl WeightBlocks {
    pub fn new(rows: usize, gated: bool) -> Self {
        let parts = 1 + usize::from(gated);
        Self { parts, part_rows: rows / parts }
    }

    /// The row of scales for the weight's `row`.
    pub fn of_row(self, row: usize) -> usize {
        row / self.part_rows * self.part_rows.div_ceil(SCALE_BLOCK) + row % self.part_rows / SCALE_BLOCK
    }

    pub fn check(self, argument: Argument, scales: View<f32, 2>, weight: [usize; 2]) -> Result<()> {
        let shape = [self.parts * self.part_rows.div_ceil(SCALE_BLOCK), weight[1].div_ceil(SCALE_BLOCK)];
        if scales.shape() == shape {
            return Ok(());
        }
        let of = if self.parts == 2 { "each half of `weight`" } else { "`weight`" };
        let expected = format!(
            "{shape:?}, a scale for each {SCALE_BLOCK} × {SCALE_BLOCK} block of {of} of shape {weight:?}"
        );
        Err(argument.bad_shape(&scales.shape(), expected))
    }
}

/// Checked scales, as kernels take them. K is below 2³⁶, so its blocks fit 32 bits.
pub fn scaling(input: View<f32, 2>, weight: View<f32, 2>) -> BlockScaling {
    BlockScaling { a: block_scales(input), b: block_scales(weight), blocks: input.shape()[1] as u32 }
}
