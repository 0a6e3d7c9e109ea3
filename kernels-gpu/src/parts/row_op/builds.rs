//! The kernels that each row op is built as.

use ferrokern_simt::Kernel;

/// One op's tuned kernels. All but the first have a [ring](super::ring).
pub struct Builds<P: 'static> {
    /// For wide rows that one block holds.
    pub plain: &'static Kernel<P>,
    /// For any rows that part of a small block holds.
    pub short: &'static Kernel<P>,
    /// For any longer rows.
    pub long: &'static Kernel<P>,
    /// The same on Hopper, where a cluster can share a row.
    pub clustered: &'static Kernel<P>,
    /// The same for wide rows, in a third fewer instructions.
    pub clustered_wide: &'static Kernel<P>,
}

/// Declares `BUILDS` and `TABLE`. `$op` makes the [`RowOp`](super::RowOp) of `$params`, which have `rows`.
macro_rules! row_kernels {
    ($params:ty, $op:expr, $packets:tt,
     $plain:ident, $short:ident, $long:ident, $clustered:ident, $clustered_wide:ident) => {
        use ferrokern_simt::{Variant, bf16, f16};
        use $crate::parts::row_op::{Builds, LONG_THREADS, MAX_CLUSTER, SHORT_THREADS, plain, ring};

        /// The op's tuned kernels.
        pub static BUILDS: Builds<$params> =
            Builds { plain: &PLAIN, short: &SHORT, long: &LONG, clustered: &CLUSTERED, clustered_wide: &CLUSTERED_WIDE };

        ferrokern_simt::kernels! {
            pub static PLAIN: $params = $plain<T in [f16, bf16, f32]> {
                body: |params| plain::run::<T, _, $packets>(&params.rows, &$op(params)),
                targets: Both, threads: LONG_THREADS, blocks_per_sm: 2, shared_bytes: Variant::PORTABLE_SHARED_BYTES,
            }
            pub static SHORT: $params = $short<T in [f16, bf16, f32]> {
                body: |params| ring::run::<T, _, $packets, SHORT_THREADS, false, false>(&params.rows, &$op(params)),
                targets: Both, threads: SHORT_THREADS, blocks_per_sm: 4, shared_bytes: Variant::PORTABLE_SHARED_BYTES,
            }
            pub static LONG: $params = $long<T in [f16, bf16, f32]> {
                body: |params| ring::run::<T, _, $packets, LONG_THREADS, false, false>(&params.rows, &$op(params)),
                targets: Portable, threads: LONG_THREADS, blocks_per_sm: 1,
                shared_bytes: Variant::PORTABLE_SHARED_BYTES,
            }
            pub static CLUSTERED: $params = $clustered<T in [f16, bf16, f32]> {
                body: |params| ring::run::<T, _, $packets, LONG_THREADS, true, false>(&params.rows, &$op(params)),
                targets: Hopper, threads: LONG_THREADS, blocks_per_sm: 1, cluster: MAX_CLUSTER,
                shared_bytes: Variant::HOPPER_SHARED_BYTES,
            }
            pub static CLUSTERED_WIDE: $params = $clustered_wide<T in [f16, bf16, f32]> {
                body: |params| ring::run::<T, _, $packets, LONG_THREADS, true, true>(&params.rows, &$op(params)),
                targets: Hopper, threads: LONG_THREADS, blocks_per_sm: 1, cluster: MAX_CLUSTER,
                shared_bytes: Variant::HOPPER_SHARED_BYTES,
            }
        }
    };
}
pub(crate) use row_kernels;
