//! Convolution as an implicit GEMM. A's rows are the output's pixels, and its K the channels under each tap of a
//! filter. Only A's loader knows that, so no im2col buffer is made. Each group of channels is a matrix of the batch.

use ferrokern_simt::{Variant, bf16, f16, kernels};

use super::epilogue::{Convolving, Scaled};
use super::portable::im2col as portable;
use super::sm90::im2col as sm90;
use super::{few_channels, split_k};
use crate::parts::divisor::Divisor;
use crate::parts::image::{Geometry, Image};

/// The input, as the rows of A.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Patches {
    pub input: Image,
    pub geometry: Geometry,
    /// The output's rows and columns.
    pub output: [Divisor<u32>; 2],
    pub filter_columns: Divisor<u32>,
    /// The K of a tap: a group's channels, or on Hopper its steps.
    pub tap_length: Divisor<u32>,
    /// What a portable kernel copies at once: 16, 8 or 4 aligned bytes, or else an element.
    pub piece_bytes: u32,
}

impl Patches {
    /// The image of A's `row`, and the corner of its window.
    pub(super) fn window(&self, row: u32) -> (u32, [u32; 2]) {
        let (line, column) = self.output[1].div_rem(row);
        let (image, row) = self.output[0].div_rem(line);
        (image, self.geometry.corner([row, column]))
    }

    /// How far the pixel at `k` lies from its window's corner.
    pub(super) fn shift(&self, k: u32) -> [u32; 2] {
        self.geometry.under([0; 2], self.filter_columns.div_rem(self.tap_length.div_rem(k).0).into())
    }
}

/// [`kernels!`], with a line for each kernel whose driver knows its launch bounds.
macro_rules! drivers {
    (sm90 { $($hopper:ident = $hopper_name:ident: $hopper_driver:ty;)+ }
     portable { $($handle:ident = $name:ident: $driver:ty;)+ } $($others:tt)+) => {
        kernels! {
            $(#[doc = concat!("`", stringify!($hopper_driver), "`")]
            pub static $hopper: sm90::ConvolutionParams = $hopper_name<T in [f16, bf16]> {
                body: <$hopper_driver>::convolve, targets: Hopper, threads: <$hopper_driver>::THREADS,
                blocks_per_sm: <$hopper_driver>::BLOCKS_PER_SM, shared_bytes: Variant::HOPPER_SHARED_BYTES,
            })+
            $(#[doc = concat!("`", stringify!($driver), "`")]
            pub static $handle: portable::ConvolutionParams = $name<T in [f16, bf16]> {
                body: <$driver>::convolve, targets: Portable, threads: <$driver>::THREADS,
                blocks_per_sm: <$driver>::BLOCKS_PER_SM, shared_bytes: <$driver>::SHARED_BYTES,
            })+
            $($others)+
        }
    };
}

drivers! {
    sm90 {
        SM90_128 = conv_sm90_m128: sm90::Rows128<T, T>;
        SM90_64 = conv_sm90_m64: sm90::Rows64<T, T>;
        I8_SM90_128 = i8_conv_sm90_m128: sm90::Rows128<i8, Scaled<T>>;
        I8_SM90_64 = i8_conv_sm90_m64: sm90::Rows64<i8, Scaled<T>>;
    }
    portable {
        SM80_128 = conv_sm80_m128: portable::Rows128<T, T>;
        SM80_96 = conv_sm80_m96: portable::Rows96<T, T>;
        SM80_64 = conv_sm80_m64: portable::Rows64<T, T>;
        I8_SM80_128 = i8_conv_sm80_m128: portable::Rows128<i8, Scaled<T>>;
        I8_SM80_96 = i8_conv_sm80_m96: portable::Rows96<i8, Scaled<T>>;
        I8_SM80_64 = i8_conv_sm80_m64: portable::Rows64<i8, Scaled<T>>;
    }
    /// A first layer.
    pub static FEW_CHANNELS: few_channels::Params = conv_few_channels<T in [f16, bf16]> {
        body: few_channels::run::<T, T>, targets: Both, threads: few_channels::THREADS,
        blocks_per_sm: few_channels::BLOCKS_PER_SM, shared_bytes: few_channels::shared_bytes(few_channels::MOST_STEPS),
    }
    /// The same for `i8`.
    pub static I8_FEW_CHANNELS: few_channels::Params = i8_conv_few_channels<T in [f16, bf16]> {
        body: few_channels::run::<i8, T>, targets: Both, threads: few_channels::THREADS,
        blocks_per_sm: few_channels::BLOCKS_PER_SM, shared_bytes: few_channels::shared_bytes(few_channels::MOST_STEPS),
    }
    /// Adds up the splits of a convolution, in order, and applies the epilogue.
    pub static SPLIT_K_REDUCE: split_k::Params = conv_split_k_reduce<T in [f16, bf16]> {
        body: split_k::run::<Convolving<T>>, targets: Both, threads: split_k::THREADS, blocks_per_sm: 4,
        shared_bytes: 0,
    }
    /// The same for `i8`.
    pub static I8_SPLIT_K_REDUCE: split_k::Params = i8_conv_split_k_reduce<T in [f16, bf16]> {
        body: split_k::run::<Convolving<Scaled<T>>>, targets: Both, threads: split_k::THREADS, blocks_per_sm: 4,
        shared_bytes: 0,
    }
}
