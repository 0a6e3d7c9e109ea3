//! Shows candle's tensors to an op as views, and makes a tensor of what it writes.

use candle_core::cuda::cudarc::driver::{DevicePtr, DevicePtrMut, DeviceRepr};
use candle_core::cuda::{CudaDType, WrapErr};
use candle_core::op::BackpropOp;
use candle_core::{CudaStorage, Error, Layout, Result, Storage, Tensor};
use ferrokern::{Float, Stream, View, ViewMut};

use crate::streams::wrapper_of;

/// Every tensor is shown with this many axes.
const RANK: usize = 4;

/// [`run`], for the first input's element type.
macro_rules! call {
    ($op:literal, $inputs:expr, $shape:expr, $launch:expr) => {{
        use candle_core::{DType, Error};
        let inputs: &[&Tensor] = $inputs;
        match inputs[0].dtype() {
            DType::F16 => $crate::call::run::<ferrokern::f16>($op, inputs, $shape, $launch),
            DType::BF16 => $crate::call::run::<ferrokern::bf16>($op, inputs, $shape, $launch),
            DType::F32 => $crate::call::run::<f32>($op, inputs, $shape, $launch),
            other => Err(Error::UnsupportedDTypeForOp(other, $op)),
        }
    }};
}
pub(crate) use call;

/// The view of a tensor that has one axis.
pub(crate) fn vector<T: Float>(view: View<T, RANK>) -> ferrokern::Result<View<T, 1>> {
    view.reshape([view.shape()[3]])
}

/// The view of a tensor that has two axes.
pub(crate) fn matrix<T: Float>(view: View<T, RANK>) -> ferrokern::Result<View<T, 2>> {
    view.reshape([view.shape()[2], view.shape()[3]])
}

pub(crate) fn refused(error: ferrokern::Error) -> Error {
    Error::Cuda(Box::new(error))
}

/// `values`, after as many `filler`s as make up the rank.
fn padded(values: &[usize], filler: usize) -> [usize; RANK] {
    let mut padded = [filler; RANK];
    padded[RANK - values.len()..].copy_from_slice(values);
    padded
}

fn require_alike(op: &'static str, first: &Tensor, input: &Tensor) -> Result<()> {
    if !input.device().same_device(first.device()) {
        let (lhs, rhs) = (first.device().location(), input.device().location());
        return Err(Error::DeviceMismatchBinaryOp { lhs, rhs, op });
    }
    if input.dtype() != first.dtype() {
        return Err(Error::DTypeMismatchBinaryOp { lhs: first.dtype(), rhs: input.dtype(), op });
    }
    if !(1..=RANK).contains(&input.rank()) {
        let (expected, got) = (input.rank().clamp(1, RANK), input.rank());
        return Err(Error::UnexpectedNumberOfDims { expected, got, shape: input.shape().clone() });
    }
    Ok(())
}

/// Safe code can pair a storage with a larger shape, through `Tensor::from_storage`.
fn require_within(op: &'static str, layout: &Layout, len: usize) -> Result<()> {
    let step =
        |at: usize, (&size, &stride): (&usize, &usize)| at.checked_add((size - 1).checked_mul(stride)?);
    let last = || layout.dims().iter().zip(layout.stride()).try_fold(layout.start_offset(), step);
    if layout.dims().contains(&0) || last().is_some_and(|last| last < len) {
        return Ok(());
    }
    Err(Error::ShapeMismatch { buffer_size: len, shape: layout.shape().clone() }.context(op))
}

/// Has `launch` fill a new tensor of `shape`, which has the first input's rank, from the views of `inputs`.
pub(crate) fn run<T: Float + CudaDType + DeviceRepr>(
    op: &'static str,
    inputs: &[&Tensor],
    shape: &[usize],
    launch: impl FnOnce(&Stream, &[View<T, RANK>], ViewMut<T, RANK>) -> ferrokern::Result<()>,
) -> Result<Tensor> {
    inputs.iter().try_for_each(|input| require_alike(op, inputs[0], input))?;
    let device = inputs[0].device().as_cuda_device()?;
    let theirs = device.cuda_stream();
    let stream = wrapper_of(op, &theirs)?;

    let storages: Vec<_> = inputs.iter().map(|input| input.storage_and_layout()).collect();
    let mut borrowed = Vec::with_capacity(inputs.len());
    for (storage, layout) in &storages {
        let Storage::Cuda(storage) = &**storage else { candle_core::bail!("{op} takes CUDA tensors") };
        let slice = storage.as_cuda_slice::<T>()?;
        require_within(op, layout, slice.len())?;
        // Dropping `release` tells cudarc that the slice's next writer has to wait for the launch.
        let (start, release) = slice.device_ptr(&theirs);
        let address = start.wrapping_add(layout.start_offset().wrapping_mul(size_of::<T>()) as u64);
        // SAFETY: the layout lies inside the slice, which is locked against writers until the launch is queued.
        // From there candle orders its writes and its free as it does after its own kernels.
        let memory =
            unsafe { stream.borrow_raw(address, padded(layout.dims(), 1), padded(layout.stride(), 0)) };
        borrowed.push((memory.map_err(refused)?, release));
    }

    let sizes = padded(shape, 1);
    if sizes.iter().try_fold(size_of::<T>(), |bytes, &size| bytes.checked_mul(size.max(1))).is_none() {
        candle_core::bail!("{op}: a result of shape {shape:?} is too large");
    }
    let strides = std::array::from_fn(|axis| sizes[axis + 1..].iter().product());
    // SAFETY: it is returned only if the op was queued, which writes every element.
    let mut result = unsafe { device.alloc::<T>(sizes.iter().product()) }?;
    {
        let (address, _release) = result.device_ptr_mut(&theirs);
        // cudarc keeps a failed wait for its next call, and we must not run ahead of it.
        theirs.context().check_err().w()?;
        // SAFETY: the slice is new, holds the shape, and was allocated on this stream.
        let mut output = unsafe { stream.borrow_raw_mut(address, sizes, strides) }.map_err(refused)?;
        let views: Vec<_> = borrowed.iter().map(|(memory, _)| memory.view()).collect();
        launch(&stream, &views, output.view_mut()).map_err(refused)?;
    }
    let storage = Storage::Cuda(CudaStorage::wrap_cuda_slice(result, device.clone()));
    Ok(Tensor::from_storage(storage, shape, BackpropOp::none(), false))
}
