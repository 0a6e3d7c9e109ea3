//! A fused element-wise op: `y = scale · max(x, 0)²`.

use ferrokern_gpu::{Address, Float, Vector, bf16, f16, kernels, math, thread};

pub const THREADS: usize = 256;

/// Both tensors hold `len` packed elements, from a multiple of 16 bytes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    pub x: Address,
    pub y: Address,
    pub len: usize,
    pub scale: f32,
}

/// A thread takes 16 bytes, since narrower accesses cannot keep the memory busy.
fn squared_relu<T: Float>(params: &Params) {
    let function = |x: f32| params.scale * math::max_or_nan(x, 0.0) * math::max_or_nan(x, 0.0);
    let first = (thread::block() as usize * THREADS + thread::index() as usize) * T::PER_VECTOR;
    let (x, y) = (params.x.of::<T>().at(first), params.y.of::<T>().at(first));
    if first + T::PER_VECTOR <= params.len {
        let vector: Vector<T> = x.cast().load();
        y.cast().store(Vector::<T>::from_fn(|i| function(vector.get(i))));
    } else {
        for i in 0..params.len.saturating_sub(first) {
            y.at(i).store(T::from_f32(function(x.at(i).load().to_f32())));
        }
    }
}

kernels! {
    ptx: crate::PTX;
    /// Needs a thread for each 16 bytes.
    pub static SQUARED_RELU: Params = squared_relu<T in [f16, bf16, f32]> {
        body: squared_relu::<T>, threads: THREADS as u32, shared_bytes: 0,
    }
}
