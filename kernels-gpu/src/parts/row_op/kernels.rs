//! The kernels that each row op is built as.

use ferrokern_simt::Kernel;

/// One op's tuned kernels. The last four are [persistent](super::persistent).
pub struct RowKernels<P: 'static> {
    /// For vectorized rows that one block holds.
    pub plain: &'static Kernel<P>,
    /// The same, with a peeled head and tail.
    pub peeled: &'static Kernel<P>,
    /// The same on Hopper, for rows that a cluster holds.
    pub spread: &'static Kernel<P>,
    /// For short rows that are ragged but packed.
    pub flat: &'static Kernel<P>,
    /// For any rows that part of a warp holds.
    pub short: &'static Kernel<P>,
    /// For any longer rows.
    pub long: &'static Kernel<P>,
    /// The same on Hopper, where a cluster can share a row.
    pub clustered: &'static Kernel<P>,
    /// The same for vectorized rows of under 2³⁰ columns, peeled or not.
    pub clustered_vectorized: &'static Kernel<P>,
    /// How many of [`RowParams::affine`](super::RowParams::affine) the op reads.
    pub affine: usize,
    /// Whether those of 16-bit types take [`RowParams::gathers_addend`](super::RowParams::gathers_addend).
    pub can_gather_addend: bool,
}

/// Declares `KERNELS` and `TABLE`. `$op` makes the [`RowOp`](super::RowOp) of `$params`, which have `rows`.
macro_rules! row_kernels {
    ($params:ty, $op:ty, $vectors:tt,
     $plain:ident, $peeled:ident, $spread:ident, $flat:ident, $short:ident, $long:ident,
     $clustered:ident, $clustered_vectorized:ident) => {
        use ferrokern_simt::{Variant, bf16, f16};
        use $crate::parts::row_op::{self, LONG_THREADS, MAX_CLUSTER, SHORT_THREADS, flat, plain, persistent};

        /// The op's tuned kernels.
        pub static KERNELS: row_op::RowKernels<$params> = row_op::RowKernels {
            plain: &PLAIN,
            peeled: &PEELED,
            spread: &SPREAD,
            flat: &FLAT,
            short: &SHORT,
            long: &LONG,
            clustered: &CLUSTERED,
            clustered_vectorized: &CLUSTERED_VECTORIZED,
            affine: <$op as row_op::RowOp<f32>>::AFFINE_COUNT,
            can_gather_addend: <$op as row_op::RowOp<f16>>::CAN_GATHER_ADDEND,
        };

        fn run_persistent<T: ferrokern_simt::Float, const N: usize>(
            params: &$params,
            whole_warps: bool,
            clustered: bool,
        ) {
            persistent::run::<T, _, N>(&params.rows, &<$op>::from(params), persistent::Build { whole_warps, clustered })
        }

        ferrokern_simt::kernels! {
            pub static PLAIN: $params = $plain<T in [f16, bf16, f32]> {
                body: |params| plain::run::<T, _, $vectors>(&params.rows, &<$op>::from(params), 0, false), targets: Both,
                threads: LONG_THREADS, blocks_per_sm: 2, shared_bytes: row_op::RowParams::PLAIN_SHARED_BYTES,
            }
            pub static PEELED: $params = $peeled<T in [f16, bf16, f32]> {
                body: |params| {
                    plain::run::<T, _, { plain::PEEL_SLOTS + $vectors }>(
                        &params.rows, &<$op>::from(params), plain::PEEL_SLOTS, false,
                    )
                },
                targets: Both, threads: LONG_THREADS, blocks_per_sm: 2,
                shared_bytes: row_op::RowParams::PLAIN_SHARED_BYTES,
            }
            pub static SPREAD: $params = $spread<T in [f16, bf16, f32]> {
                body: |params| {
                    // A whole warp takes the peeled elements, so one slot holds them.
                    plain::run::<T, _, { 1 + $vectors }>(&params.rows, &<$op>::from(params), 1, true)
                },
                targets: Hopper, threads: LONG_THREADS, blocks_per_sm: 2, cluster: MAX_CLUSTER,
                shared_bytes: row_op::RowParams::SPREAD_SHARED_BYTES,
            }
            pub static FLAT: $params = $flat<T in [f16, bf16, f32]> {
                body: |params| flat::run::<T, _>(&params.rows, &<$op>::from(params)),
                targets: Both, threads: SHORT_THREADS, blocks_per_sm: 4, shared_bytes: flat::SHARED_BYTES,
            }
            pub static SHORT: $params = $short<T in [f16, bf16, f32]> {
                body: |params| run_persistent::<T, { persistent::VECTORS }>(params, false, false),
                targets: Both, threads: SHORT_THREADS, blocks_per_sm: 4, shared_bytes: Variant::PORTABLE_SHARED_BYTES,
            }
            pub static LONG: $params = $long<T in [f16, bf16, f32]> {
                body: |params| run_persistent::<T, { persistent::VECTORS }>(params, true, false),
                targets: Portable, threads: LONG_THREADS, blocks_per_sm: 1,
                shared_bytes: Variant::PORTABLE_SHARED_BYTES,
            }
            pub static CLUSTERED: $params = $clustered<T in [f16, bf16, f32]> {
                body: |params| run_persistent::<T, { persistent::VECTORS }>(params, true, true),
                targets: Hopper, threads: LONG_THREADS, blocks_per_sm: 1, cluster: MAX_CLUSTER,
                shared_bytes: Variant::HOPPER_SHARED_BYTES,
            }
            pub static CLUSTERED_VECTORIZED: $params = $clustered_vectorized<T in [f16, bf16, f32]> {
                body: |params| run_persistent::<T, { persistent::VECTORS + 1 }>(params, true, true),
                targets: Hopper, threads: LONG_THREADS, blocks_per_sm: 1, cluster: MAX_CLUSTER,
                shared_bytes: Variant::HOPPER_SHARED_BYTES,
            }
        }
    };
}
pub(crate) use row_kernels;
