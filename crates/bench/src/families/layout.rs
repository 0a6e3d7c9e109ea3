//! Changes of layout. The shape is the input's.

use ferrokern::{Float, Permute, Result, Transpose};

use super::Found;
use crate::case::Case;
use crate::inputs::Tensors;
use crate::workload::{BufferSet, FloatOp, Workload};

pub fn find(case: &Case) -> Found {
    Ok(match (case.op.as_str(), case.option.as_deref()) {
        ("transpose", None) => Workload::of_floats(case.dtype, TransposeCase(case.sizes()?)),
        ("nchw_to_nhwc", None) => Workload::of_floats(case.dtype, Images(case.sizes()?, [0, 2, 3, 1])),
        ("nhwc_to_nchw", None) => Workload::of_floats(case.dtype, Images(case.sizes()?, [0, 3, 1, 2])),
        _ => None,
    })
}

struct TransposeCase([usize; 2]);

impl FloatOp for TransposeCase {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let [rows, columns] = self.0;
        let (x, mut y) = (tensors.normal([rows, columns])?, tensors.output::<T, 2>([columns, rows])?);
        Ok(Box::new(move |stream, action| action.apply(stream, Transpose::new(&x), &mut y)))
    }
}

/// The shape, and the new order of its axes.
struct Images([usize; 4], [usize; 4]);

impl FloatOp for Images {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let Self(shape, order) = *self;
        let (x, mut y) = (tensors.normal(shape)?, tensors.output::<T, 4>(order.map(|axis| shape[axis]))?);
        Ok(Box::new(move |stream, action| action.apply(stream, Permute::new(&x, order), &mut y)))
    }
}
