//! The quantized ops, and what their tests share.

mod block_linear;
mod blocks;
mod calls;
pub mod checkpoints;
mod convert;
pub mod int4;
mod linear;
mod norm;
mod oracles;
mod properties;
mod pytorch;
mod weight_only;

use ferrokern::{Quantized, Tensor, View, e4m3};

use crate::support::{Placement, Rig, Suite};

const PACKED: Placement = Placement::PACKED;

pub fn register(suite: &mut Suite) {
    block_linear::register(suite);
    blocks::register(suite);
    calls::register(suite);
    convert::register(suite);
    linear::register(suite);
    int4::register(suite);
    weight_only::register(suite);
    norm::register(suite);
    oracles::register(suite);
    properties::register(suite);
    pytorch::register(suite);
}

pub trait QuantizedElement: Quantized + Into<f32> {
    fn of(value: f32) -> Self;
}

impl QuantizedElement for i8 {
    fn of(value: f32) -> Self {
        value.round_ties_even() as i8
    }
}

impl QuantizedElement for e4m3 {
    fn of(value: f32) -> Self {
        Self::from_f32(value)
    }
}

/// A matrix of quantized values among bytes of 0x7f, which is NaN or the largest value.
pub struct QuantizedTensor<Q> {
    buffer: Tensor<Q, 1>,
    shape: [usize; 2],
    shift: usize,
    row_stride: usize,
}

impl<Q: QuantizedElement> QuantizedTensor<Q> {
    pub fn new(
        rig: &Rig,
        shape: [usize; 2],
        placement: Placement,
        mut element: impl FnMut(usize) -> f32,
    ) -> Self {
        let ([rows, columns], Placement { shift, gap }) = (shape, placement);
        let (row_stride, mut all) =
            (columns + gap, vec![bytemuck::cast(0x7fu8); shift + rows * (columns + gap)]);
        for index in 0..rows * columns {
            all[shift + index / columns * row_stride + index % columns] = Q::of(element(index));
        }
        Self { buffer: rig.stream.upload(&all, [all.len()]).unwrap(), shape, shift, row_stride }
    }

    /// Seeded values over the whole range, most of them small.
    pub fn random(rig: &Rig, shape: [usize; 2], placement: Placement) -> Self {
        let mut random = rig.random.borrow_mut();
        Self::new(rig, shape, placement, |_| (2.0 * random.f32() - 1.0).powi(3) * (Q::MAX_VALUE + 1.0))
    }

    pub fn view(&self) -> View<'_, Q, 2> {
        let rows =
            self.buffer.view().slice(0, self.shift..).unwrap().reshape([self.shape[0], self.row_stride]);
        rows.unwrap().slice(1, ..self.shape[1]).unwrap()
    }
}

/// Rows of `columns` quantized values that all start at a multiple of 16 bytes.
fn aligned(columns: usize) -> Placement {
    Placement { shift: 0, gap: columns.next_multiple_of(16) - columns }
}

/// Seeded scales that bring random quantized values to about 1.
pub fn scales<Q: QuantizedElement>(rig: &Rig, count: usize) -> Tensor<f32, 1> {
    let values: Vec<_> = (0..count).map(|_| (0.5 + rig.random.borrow_mut().f32()) / Q::MAX_VALUE).collect();
    rig.stream.upload(&values, [count]).unwrap()
}
