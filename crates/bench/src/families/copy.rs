//! A plain copy, which measures the memory's bandwidth, or if it is tiny, a launch. The shape is rows x columns.

use ferrokern::{Float, Permute, Result};

use super::Found;
use crate::case::Case;
use crate::inputs::Tensors;
use crate::workload::{BufferSet, FloatOp, Workload};

pub fn find(case: &Case) -> Found {
    if case.op != "copy" || case.option.is_some() {
        return Ok(None);
    }
    Ok(Workload::of_floats(case.dtype, CopyCase(case.sizes()?)))
}

struct CopyCase([usize; 2]);

impl FloatOp for CopyCase {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> Result<BufferSet> {
        let (x, mut y) = (tensors.normal(self.0)?, tensors.output::<T, 2>(self.0)?);
        Ok(Box::new(move |stream, action| action.apply(stream, Permute::new(&x, [0, 1]), &mut y)))
    }
}
