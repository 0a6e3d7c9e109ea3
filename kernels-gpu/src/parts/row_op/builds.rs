//! The kernels that each row op is built as.

use ferrokern_simt::Kernel;

/// One op's tuned kernels. The last four are [ring](super::ring) kernels.
pub struct Builds<P: 'static> {
    /// For wide rows that one block holds.
    pub plain: &'static Kernel<P>,
    /// The same, with rims.
    pub rimmed: &'static Kernel<P>,
    /// For short rows that are ragged but packed.
    pub flat: &'static Kernel<P>,
    /// For any rows that part of a warp holds.
    pub short: &'static Kernel<P>,
    /// For any longer rows.
    pub long: &'static Kernel<P>,
    /// The same on Hopper, where a cluster can share a row.
    pub clustered: &'static Kernel<P>,
    /// The same for wide rows of under 2³⁰ columns, with rims or not.
    pub clustered_wide: &'static Kernel<P>,
    /// The vectors that the op reads.
    pub vectors: usize,
}

/// Declares `BUILDS` and `TABLE`. `$op` makes the [`RowOp`](super::RowOp) of `$params`, which have `rows`.
macro_rules! row_kernels {
    ($params:ty, $op:ty, $packets:tt,
     $plain:ident, $rimmed:ident, $flat:ident, $short:ident, $long:ident, $clustered:ident, $clustered_wide:ident) => {
        use ferrokern_simt::{Variant, bf16, f16};
        use $crate::parts::row_op::{self, LONG_THREADS, MAX_CLUSTER, SHORT_THREADS, flat, plain, ring};

        /// The op's tuned kernels.
        pub static BUILDS: row_op::Builds<$params> = row_op::Builds {
            plain: &PLAIN,
            rimmed: &RIMMED,
            flat: &FLAT,
            short: &SHORT,
            long: &LONG,
            clustered: &CLUSTERED,
            clustered_wide: &CLUSTERED_WIDE,
            vectors: <$op as row_op::RowOp<f32>>::VECTORS,
        };

        fn in_ring<T: ferrokern_simt::Float, const N: usize>(params: &$params, whole_warps: bool, clustered: bool) {
            ring::run::<T, _, N>(&params.rows, &<$op>::from(params), ring::Build { whole_warps, clustered })
        }

        ferrokern_simt::kernels! {
            pub static PLAIN: $params = $plain<T in [f16, bf16, f32]> {
                body: |params| plain::run::<T, _, $packets>(&params.rows, &<$op>::from(params), 0), targets: Both,
                threads: LONG_THREADS, blocks_per_sm: 2, shared_bytes: row_op::RowParams::PLAIN_SHARED_BYTES,
            }
            pub static RIMMED: $params = $rimmed<T in [f16, bf16, f32]> {
                body: |params| {
                    plain::run::<T, _, { plain::RIM_SLOTS + $packets }>(&params.rows, &<$op>::from(params), plain::RIM_SLOTS)
                },
                targets: Both, threads: LONG_THREADS, blocks_per_sm: 2,
                shared_bytes: row_op::RowParams::PLAIN_SHARED_BYTES,
            }
            pub static FLAT: $params = $flat<T in [f16, bf16, f32]> {
                body: |params| flat::run::<T, _>(&params.rows, &<$op>::from(params)),
                targets: Both, threads: SHORT_THREADS, blocks_per_sm: 4, shared_bytes: flat::SHARED_BYTES,
            }
            pub static SHORT: $params = $short<T in [f16, bf16, f32]> {
                body: |params| in_ring::<T, { ring::PACKETS }>(params, false, false),
                targets: Both, threads: SHORT_THREADS, blocks_per_sm: 4, shared_bytes: Variant::PORTABLE_SHARED_BYTES,
            }
            pub static LONG: $params = $long<T in [f16, bf16, f32]> {
                body: |params| in_ring::<T, { ring::PACKETS }>(params, true, false),
                targets: Portable, threads: LONG_THREADS, blocks_per_sm: 1,
                shared_bytes: Variant::PORTABLE_SHARED_BYTES,
            }
            pub static CLUSTERED: $params = $clustered<T in [f16, bf16, f32]> {
                body: |params| in_ring::<T, { ring::PACKETS }>(params, true, true),
                targets: Hopper, threads: LONG_THREADS, blocks_per_sm: 1, cluster: MAX_CLUSTER,
                shared_bytes: Variant::HOPPER_SHARED_BYTES,
            }
            pub static CLUSTERED_WIDE: $params = $clustered_wide<T in [f16, bf16, f32]> {
                body: |params| in_ring::<T, { ring::PACKETS + 1 }>(params, true, true),
                targets: Hopper, threads: LONG_THREADS, blocks_per_sm: 1, cluster: MAX_CLUSTER,
                shared_bytes: Variant::HOPPER_SHARED_BYTES,
            }
        }
    };
}
pub(crate) use row_kernels;
