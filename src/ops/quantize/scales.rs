//! The scales of a quantized tensor, as an argument.

use ferrokern_kernels::parts::rows::{BlockScales, Rows, SCALE_BLOCK};
use ferrokern_kernels::quantize::Encoding;
use ferrokern_simt::ScalarKind;

use crate::device::Operand;
use crate::error::Argument;
use crate::ops::axes::{self, stride_of};
use crate::reference::fetch;
use crate::{Quantized, Result, Stream, View};

#[derive(Clone, Copy, Debug)]
pub enum Scales<'a> {
    /// One for each row, or one for all.
    Rows(View<'a, f32, 1>),
    /// One for each block of each row.
    Blocks(View<'a, f32, 2>),
}

impl<'a> Scales<'a> {
    /// An op writes scales that are dynamic.
    pub fn operand(self, name: &'static str, is_dynamic: bool) -> Operand<'a> {
        match self {
            Self::Rows(view) if is_dynamic => view.written_operand(name),
            Self::Rows(view) => view.operand(name),
            Self::Blocks(view) if is_dynamic => view.written_operand(name),
            Self::Blocks(view) => view.operand(name),
        }
    }

    /// Requires that they go with `tensor`. Dynamic ones cannot be shared.
    pub fn check(self, argument: Argument, is_dynamic: bool, tensor: (&str, &[usize])) -> Result<()> {
        let (name, shape) = tensor;
        let (rows, width) = (shape[..shape.len() - 1].iter().product(), shape[shape.len() - 1]);
        match (self, [rows, width.div_ceil(SCALE_BLOCK)]) {
            (Self::Rows(view), _) if is_dynamic => argument.require_shape(&view.shape(), &[rows], tensor),
            (Self::Rows(view), _) => axes::require_scales(argument, view, tensor),
            (Self::Blocks(view), expected) if view.shape() == expected => Ok(()),
            (Self::Blocks(view), expected) => Err(argument.bad_shape(
                &view.shape(),
                format!(
                    "{expected:?}, a scale for each 1 × {SCALE_BLOCK} block of `{name}` of shape {shape:?}"
                ),
            )),
        }
    }

    /// Each row's first scale, for a kernel that knows a row by its place along leading axes of `sizes`.
    pub fn in_space(self, [inner, middle, _]: [usize; 3]) -> Rows {
        let (address, stride) = match self {
            Self::Rows(view) => (view.address(), stride_of(view, 0)),
            Self::Blocks(view) => (view.address(), stride_of(view, 0)),
        };
        Rows { address, strides: [1, inner, inner * middle].map(|rows| rows * stride) }
    }

    /// The elements that share a scale, in a row of `width`.
    pub fn run_len(self, width: usize) -> usize {
        if matches!(self, Self::Blocks(_)) { SCALE_BLOCK } else { width.max(1) }
    }

    /// Their values, row-major.
    pub fn fetch(self, stream: &Stream) -> Result<Vec<f32>> {
        match self {
            Self::Rows(view) => fetch(stream, view),
            Self::Blocks(view) => fetch(stream, view),
        }
    }
}

/// Checked scales of blocks, as kernels take them.
pub fn block_scales(view: View<f32, 2>) -> BlockScales {
    BlockScales { address: view.address(), strides: view.strides() }
}

pub fn encoding<Q: Quantized>() -> Encoding {
    if Q::KIND == ScalarKind::I8 { Encoding::I8 } else { Encoding::E4m3 }
}
