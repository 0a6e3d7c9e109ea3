//! Tensors in device memory, and strided views of them.

pub(crate) mod element;
mod layout;
mod quantized;
mod view;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

pub use element::{Element, Float};
pub(crate) use layout::Layout;
pub use quantized::{Quantized, e4m3};
pub use view::{View, ViewMut};

use crate::Device;
use crate::device::Allocation;

pub(crate) const MAX_RANK: usize = 5;

/// A packed, row-major array of `T` on a device, with `R` axes (1 to 5).
///
/// [`Stream::zeros`](crate::Stream::zeros) and [`Stream::upload`](crate::Stream::upload) make one. Ops take
/// `&tensor` and `&mut tensor`, or views. Dropping it does not block: the memory is freed once the work
/// queued on it is done, and no graph uses it.
pub struct Tensor<T, const R: usize> {
    allocation: Arc<Allocation>,
    layout: Layout<R>,
    element: PhantomData<T>,
}

impl<T: Element, const R: usize> Tensor<T, R> {
    /// The allocation must hold the layout's elements.
    pub(crate) fn new(allocation: Arc<Allocation>, layout: Layout<R>) -> Self {
        Self { allocation, layout, element: PhantomData }
    }

    /// The size of each axis.
    pub fn shape(&self) -> [usize; R] {
        self.layout.shape
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        self.allocation.device()
    }

    /// All of it, to read.
    pub fn view(&self) -> View<'_, T, R> {
        View { allocation: &self.allocation, layout: self.layout, element: PhantomData }
    }

    /// All of it, to write.
    pub fn view_mut(&mut self) -> ViewMut<'_, T, R> {
        ViewMut(self.view())
    }
}

impl<T: Element, const R: usize> fmt::Debug for Tensor<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Tensor<{}>{:?}", T::NAME, self.shape())
    }
}
