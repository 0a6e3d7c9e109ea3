//! A row reduction: the Euclidean norm of each row. Dividing by the largest element keeps the squares finite.

use ferrokern_gpu::{Address, Float, bf16, block, f16, kernels, math, thread};

const THREADS: usize = 128;

/// `x` is packed, with rows of `columns`. `y` holds an `f32` for each row.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    pub x: Address,
    pub y: Address,
    pub columns: usize,
}

fn row_norm<T: Float>(params: &Params) {
    let row = params.x.of::<T>().at(thread::block() as usize * params.columns);
    let columns = (thread::index() as usize..params.columns).step_by(THREADS);
    let mine = columns.map(|column| row.at(column).load().to_f32().abs());
    let largest = block::reduce(mine.clone().fold(f32::MIN_POSITIVE, math::max_or_nan), math::max_or_nan);
    let squares = block::reduce(mine.map(|x| (x / largest) * (x / largest)).sum(), |a, b| a + b);
    if thread::index() == 0 {
        let root = if squares == 0.0 { 0.0 } else { squares * math::reciprocal_sqrt(squares) };
        params.y.of().at(thread::block() as usize).store(largest * root);
    }
}

kernels! {
    ptx: crate::PTX;
    /// Needs a block for each row.
    pub static ROW_NORM: Params = row_norm<T in [f16, bf16, f32]> {
        body: row_norm::<T>, threads: THREADS as u32, shared_bytes: 0,
    }
}
