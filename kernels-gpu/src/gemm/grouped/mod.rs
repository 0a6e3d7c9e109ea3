//! Grouped products: runs of rows, each with a weight of its own, whose lengths only the device knows.
//!
//! An earlier kernel lists the tiles. [`Groups`] reads that list for either driver, and makes each tile one of a dense
//! product that ends where its group does. K is never split.
//!
//! Each product must admit the next kernel only after its own wait, since that one reads at once what came before.

mod groups;
mod list;
mod naive;
pub mod starts;

use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Variant, bf16, f16, kernels};
pub use groups::{Groups, Params};
pub use list::{Entry, TileList};

use super::epilogue::{Grouped, Prescaled};
use super::portable::{Gathered, block_scaled, weight_only};
use super::sm90::grouped::{self as sm90, GroupedParams};
use super::weight_only_gemv as gemv;
use crate::parts::faults::culprits;
use crate::parts::reduce::Partials;
use crate::parts::schedule::NAIVE_THREADS;
use crate::parts::weight::Weight;

/// The block that lists the tiles has a thread for each group.
pub const MAX_GROUPS: usize = 1024;

culprits! {
    op: "GroupedLinear";
    Starts: i32 = "starts", "offsets that never fall, from 0 to the number of rows";
}

/// [`kernels!`], with a line for each kernel whose driver knows its launch bounds.
macro_rules! drivers {
    (sm90 { $($hopper:ident: $b:ty = $hopper_name:ident: $run:ident, $hopper_driver:ident;)+ }
     portable { $($handle:ident = $name:ident on $targets:ident: $driver:ty;)+ } $($others:tt)+) => {
        kernels! {
            $(#[doc = concat!("`", stringify!($hopper_driver), "`")]
            pub static $hopper: GroupedParams<$b> = $hopper_name<T in [f16, bf16]> {
                body: sm90::$run::<T>, targets: Hopper, threads: sm90::$hopper_driver::<T>::THREADS,
                blocks_per_sm: sm90::$hopper_driver::<T>::BLOCKS_PER_SM, shared_bytes: Variant::HOPPER_SHARED_BYTES,
            })+
            $(#[doc = concat!("`", stringify!($driver), "`")]
            pub static $handle: Params = $name<T in [f16, bf16]> {
                body: <$driver>::run_grouped, targets: $targets, threads: <$driver>::THREADS,
                blocks_per_sm: <$driver>::BLOCKS_PER_SM, shared_bytes: <$driver>::SHARED_BYTES,
            })+
            $($others)+
        }
    };
}

drivers! {
    sm90 {
        SM90_160: () = grouped_gemm_sm90_m160: rows_160, Rows160;
        SM90_64: () = grouped_gemm_sm90_m64: rows_64, Rows64;
        BLOCK_SCALED_SM90_128: () = grouped_block_scaled_gemm_sm90_m128: scaled_128, Scaled128;
        BLOCK_SCALED_SM90_64: () = grouped_block_scaled_gemm_sm90_m64: scaled_64, Scaled64;
        WEIGHT_ONLY_SM90_64: Weight = grouped_weight_only_gemm_sm90_m64: decoding_64, Decoding64;
    }
    portable {
        SM80_128 = grouped_gemm_sm80_m128 on Portable: Gathered<T, 8, 4, 4>;
        SM80_64 = grouped_gemm_sm80_m64 on Portable: Gathered<T, 4, 2, 4>;
        SM80_16 = grouped_gemm_sm80_m16 on Portable: Gathered<T, 1, 1, 2>;
        BLOCK_SCALED_SM80_64 = grouped_block_scaled_gemm_sm80_m64 on Portable: block_scaled::Rows64<Grouped<Prescaled<T>>>;
        BLOCK_SCALED_SM80_16 = grouped_block_scaled_gemm_sm80_m16 on Portable: block_scaled::Rows16<Grouped<Prescaled<T>>>;
        WEIGHT_ONLY_32 = grouped_weight_only_gemm_m32 on Both: weight_only::Rows32<T, Grouped<T>>;
    }
    /// Tiles of up to 8 rows with a quantized weight.
    pub static WEIGHT_ONLY_GEMV: gemv::GroupedParams = grouped_weight_only_gemv<T in [f16, bf16]> {
        body: gemv::run_grouped::<T, false>, targets: Both, threads: gemv::GROUPED_WARPS * LANES,
        blocks_per_sm: gemv::BLOCKS_PER_SM, shared_bytes: gemv::shared_bytes(gemv::GROUPED_WARPS, 1),
    }
    /// The same for a K of whole steps, with one or more panels in a block.
    pub static PANELS_GEMV: gemv::GroupedParams = grouped_weight_only_gemv_panels<T in [f16, bf16]> {
        body: gemv::run_grouped::<T, true>, targets: Both, threads: gemv::GROUPED_WARPS * LANES,
        blocks_per_sm: gemv::BLOCKS_PER_SM, shared_bytes: gemv::shared_bytes(gemv::GROUPED_WARPS, gemv::MOST_PANELS),
    }
    /// Lists the tiles, in one block.
    pub static LIST: starts::Params = grouped_list<T in [u32]> {
        body: starts::run, targets: Both, threads: MAX_GROUPS as u32, blocks_per_sm: 1,
        shared_bytes: size_of::<Partials>(),
    }
    /// A thread for each element.
    pub static NAIVE: Params = grouped_gemm_naive<T in [f16, bf16]> {
        body: naive::run::<T>, targets: Portable, threads: NAIVE_THREADS, blocks_per_sm: 1, shared_bytes: 0,
    }
}
