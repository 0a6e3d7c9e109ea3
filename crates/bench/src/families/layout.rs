//! Changes of layout. The shape is the input's.

use ferrokern::{Float, Result, Transpose};

use super::Found;
use crate::case::Case;
use crate::inputs::Tensors;
use crate::workload::{BufferSet, FloatOp, Workload};

pub fn find(case: &Case) -> Found {
    Ok(match (case.op.as_str(), case.option.as_deref()) {
        ("transpose", None) => Workload::of_floats(case.dtype, TransposeCase(case.sizes()?)),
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
