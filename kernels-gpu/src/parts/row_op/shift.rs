//! Copies the weight and the bias once for each alignment that a peeled row can have.

use ferrokern_simt::{Address, Scalar, kernels};

use crate::parts::schedule::{NAIVE_THREADS, admit_and_await, thread_items};

/// The kernel's parameters.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    /// Null if absent.
    pub sources: [Address; 2],
    /// The first copy of each.
    pub targets: [Address; 2],
    /// Elements in the weight.
    pub len: usize,
    /// Elements from one copy to the next.
    pub stride: usize,
}

fn run<T: Scalar>(Params { sources, targets, len, stride }: &Params) {
    admit_and_await();
    for column in thread_items(*len) {
        let values = sources.map(|source| source.is_some().then(|| source.of::<T>().at(column).load()));
        for i in 0..2 * T::PER_VECTOR {
            if let Some(value) = values[i % 2] {
                targets[i % 2].of().at(i / 2 * stride + column).store(value);
            }
        }
    }
}

kernels! {
    /// A thread for each column.
    pub static SHIFT: Params = shift_weights<T in [u16, u32]> {
        body: run::<T>, targets: Both, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
