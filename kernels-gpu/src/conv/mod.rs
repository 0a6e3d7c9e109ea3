//! The convolutions that take no tensor cores: depthwise ones, and a direct one for any call. The others are in
//! [`gemm::convolution`](crate::gemm::convolution).

pub mod depthwise;
mod naive;

use ferrokern_simt::math::fma;
use ferrokern_simt::{Address, bf16, f16, kernels, thread};

use crate::parts::activation::Activation;
use crate::parts::divisor::Divisor;
use crate::parts::image::{Geometry, Image, Items};
use crate::parts::rows::Scales;
use crate::parts::schedule::NAIVE_THREADS;

/// A convolution, and the parameters of the naive kernels.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Params {
    pub input: Image,
    /// Each filter as an image.
    pub filters: Image,
    pub output: Image,
    pub residual: Image,
    pub bias: Address,
    /// For `i8`, those of the filters.
    pub scales: Scales,
    pub geometry: Geometry,
    /// The output's elements.
    pub items: Items,
    pub group_channels: usize,
    pub group_filters: Divisor<usize>,
    pub input_scale: f32,
    pub residual_scale: f32,
    /// If it is above 0, the results are multiplied by this, and stored as `i8`.
    pub output_factor: f32,
    pub activation: Activation,
    /// Whether the residual is added before the activation.
    pub is_residual_early: bool,
    pub is_residual_i8: bool,
}

impl Params {
    /// Applies the activation and the `residual`, in either order.
    fn activate(&self, values: &mut [f32], residual: &[f32]) {
        self.activate_around(values, |values| {
            (0..values.len()).for_each(|i| values[i] = fma(residual[i], self.residual_scale, values[i]));
        });
    }

    /// The same, where `add_residual` is called only if there is one.
    fn activate_around(&self, values: &mut [f32], add_residual: impl Fn(&mut [f32])) {
        let add = |values: &mut [f32], is_due: bool| {
            if is_due && self.residual.address.is_some() {
                thread::keep_branch();
                add_residual(values);
            }
        };
        add(values, self.is_residual_early);
        self.activation.apply(values);
        add(values, !self.is_residual_early);
    }
}

kernels! {
    /// A filter for each channel.
    pub static DEPTHWISE: depthwise::Params = conv_depthwise<T in [f16, bf16]> {
        body: depthwise::any::run::<T, T>, targets: Both, threads: depthwise::THREADS,
        blocks_per_sm: depthwise::BLOCKS_PER_SM, shared_bytes: depthwise::SHARED_BYTES,
    }
    /// The same for `i8`.
    pub static I8_DEPTHWISE: depthwise::Params = i8_conv_depthwise<T in [f16, bf16]> {
        body: depthwise::any::run::<i8, T>, targets: Both, threads: depthwise::THREADS,
        blocks_per_sm: depthwise::BLOCKS_PER_SM, shared_bytes: depthwise::SHARED_BYTES,
    }
    /// For filters of 3 × 3.
    pub static DEPTHWISE_SMALL: depthwise::Params = conv_depthwise_small<T in [f16, bf16]> {
        body: depthwise::square::small::<T, T>, targets: Both, threads: depthwise::THREADS,
        blocks_per_sm: depthwise::BLOCKS_PER_SM, shared_bytes: depthwise::SHARED_BYTES,
    }
    /// The same for `i8`.
    pub static I8_DEPTHWISE_SMALL: depthwise::Params = i8_conv_depthwise_small<T in [f16, bf16]> {
        body: depthwise::square::small::<i8, T>, targets: Both, threads: depthwise::THREADS,
        blocks_per_sm: depthwise::BLOCKS_PER_SM, shared_bytes: depthwise::SHARED_BYTES,
    }
    /// For filters of 5 × 5 and 7 × 7.
    pub static DEPTHWISE_LARGE: depthwise::Params = conv_depthwise_large<T in [f16, bf16]> {
        body: depthwise::square::large::<T, T>, targets: Both, threads: depthwise::THREADS,
        blocks_per_sm: depthwise::square::LARGE_BLOCKS_PER_SM, shared_bytes: depthwise::SHARED_BYTES,
    }
    /// The same for `i8`.
    pub static I8_DEPTHWISE_LARGE: depthwise::Params = i8_conv_depthwise_large<T in [f16, bf16]> {
        body: depthwise::square::large::<i8, T>, targets: Both, threads: depthwise::THREADS,
        blocks_per_sm: depthwise::square::LARGE_BLOCKS_PER_SM, shared_bytes: depthwise::SHARED_BYTES,
    }
    /// A thread for each element.
    pub static NAIVE: Params = conv_naive<T in [f16, bf16, f32]> {
        body: naive::run::<T, T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// The same for `i8`.
    pub static I8_NAIVE: Params = i8_conv_naive<T in [f16, bf16]> {
        body: naive::run::<i8, T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
