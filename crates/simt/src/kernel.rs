//! Declaring kernels: one declaration gives the PTX entry, the host's handle and the simulator's entry.

use core::marker::PhantomData;

use crate::{Ptx, Scalar, ScalarKind};

/// The PTX targets that a kernel is built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Targets {
    /// `sm_80` alone, which every supported GPU runs.
    Portable,
    /// `sm_90a` alone.
    Hopper,
    /// One source for both, so that Hopper gets dependent launch.
    Both,
}

/// A kernel for one element type: one PTX module on each of its targets.
#[derive(Debug)]
pub struct Variant {
    /// The entry's name, and the module's.
    pub name: &'static str,
    /// The element type.
    pub scalar: ScalarKind,
    /// Where it runs. Its `sm_90a` build must call [`await_inputs`](crate::thread::await_inputs).
    pub targets: Targets,
    /// Threads in a block.
    pub threads: u32,
    /// Blocks that must fit an SM together, which caps the registers of a thread.
    pub blocks_per_sm: u32,
    /// The most blocks in a cluster.
    pub cluster: u32,
    /// The most shared memory of a block.
    pub shared_bytes: u32,
    /// For another crate's kernel, its PTX and the path of the module that declares it.
    pub origin: Option<(&'static Ptx, &'static str)>,
    /// The size of its parameters.
    pub params_bytes: usize,
    /// Runs one simulated thread, given a pointer to the parameters.
    #[doc(hidden)]
    pub simulate: Option<unsafe fn(*const u8)>,
}

impl Variant {
    /// The most shared memory that every GPU of the portable target gives a block.
    pub const PORTABLE_SHARED_BYTES: u32 = 99 * 1024;
    /// The most shared memory that Hopper gives a block.
    pub const HOPPER_SHARED_BYTES: u32 = 227 * 1024;

    /// A `blocks_per_sm` for a kernel whose portable build needs more registers. The host sees Hopper's.
    pub const fn blocks_by_target(hopper: u32, portable: u32) -> u32 {
        if cfg!(all(target_arch = "nvptx64", not(simt_hopper))) { portable } else { hopper }
    }
    /// The most blocks in a cluster on a whole Hopper GPU.
    pub const MAX_CLUSTER: u32 = 8;

    /// Fails the build if the kernel could not launch on one of its targets.
    #[doc(hidden)]
    pub const fn checked(self) -> Self {
        let (shared_limit, cluster_limit) = match self.targets {
            Targets::Hopper => (Self::HOPPER_SHARED_BYTES, Self::MAX_CLUSTER),
            Targets::Portable | Targets::Both => (Self::PORTABLE_SHARED_BYTES, 1),
        };
        assert!(self.shared_bytes <= shared_limit, "too much shared memory for the target");
        assert!(self.cluster >= 1 && self.cluster <= cluster_limit, "too large a cluster for the target");
        assert!(self.threads.is_multiple_of(32) && self.threads <= 1024, "a block is up to 32 whole warps");
        self
    }
}

/// A kernel that takes parameters `P`, in each element type that it is built for.
#[derive(Debug)]
pub struct Kernel<P> {
    variants: &'static [Variant],
    params: PhantomData<fn(P)>,
}

impl<P> Kernel<P> {
    /// # Safety
    /// Every variant must take a `P`.
    #[doc(hidden)]
    pub const unsafe fn new(variants: &'static [Variant]) -> Self {
        Self { variants, params: PhantomData }
    }

    /// The variant for elements of type `T`, if there is one.
    #[doc(hidden)]
    pub fn of<T: Scalar>(&self) -> Option<&'static Variant> {
        self.of_kind(T::KIND)
    }

    /// [`of`](Self::of), for a type known only at run time.
    #[doc(hidden)]
    pub fn of_kind(&self, kind: ScalarKind) -> Option<&'static Variant> {
        self.variants.iter().find(|variant| variant.scalar == kind)
    }

    /// Every variant.
    #[doc(hidden)]
    pub const fn variants(&self) -> &'static [Variant] {
        self.variants
    }
}

/// Declares kernels, and a `TABLE` of them all.
///
/// The body is a `fn(&Params)`. It and `shared_bytes` may name the element type.
///
/// ```
/// use ferrokern_simt::{Address, Float, f16, kernels, thread};
///
/// fn clear<T: Float>(output: &Address) {
///     output.of::<T>().at(thread::index() as usize).store(T::from_f32(0.0));
/// }
///
/// kernels! {
///     /// Zeroes 32 elements.
///     pub static CLEAR: Address = clear<T in [f16, f32]> {
///         body: clear::<T>, targets: Portable, threads: 32, blocks_per_sm: 1, shared_bytes: 0,
///     }
/// }
/// assert_eq!(CLEAR.of::<f16>().unwrap().name, "clear_f16");
/// ```
#[macro_export]
macro_rules! kernels {
    ($(
        $(#[$doc:meta])*
        pub static $handle:ident: $params:ty = $name:ident<$alias:ident in [$($scalar:ident),+]> $spec:tt
    )+) => {
        $(
            $(#[$doc])*
            // SAFETY: each variant's entry is generated here, with these parameters.
            pub static $handle: $crate::Kernel<$params> = unsafe {
                $crate::Kernel::new(&[
                    $($crate::kernels!(@variant $params, stringify!($name), $alias, $scalar, None, $spec)),+
                ])
            };
        )+

        /// Every kernel declared here.
        pub static TABLE: &[&[$crate::Variant]] = &[$($handle.variants()),+];
    };
    (@variant $params:ty, $name:expr, $alias:ident, $scalar:ident, $origin:expr, {
        body: $body:expr, targets: $targets:ident, threads: $threads:expr, blocks_per_sm: $blocks:expr,
        $(cluster: $cluster:expr,)? shared_bytes: $shared:expr,
    }) => {{
        type $alias = $scalar;
        const BODY: fn(&$params) = $body;
        const VARIANT: $crate::Variant = $crate::Variant {
            name: concat!($name, "_", stringify!($scalar)),
            scalar: <$alias as $crate::Scalar>::KIND,
            targets: $crate::Targets::$targets,
            threads: $threads,
            blocks_per_sm: $blocks,
            cluster: 1 $(* $cluster)?,
            shared_bytes: $shared as u32,
            origin: $origin,
            params_bytes: size_of::<$params>(),
            simulate: $crate::simulator_entry!(BODY, $params),
        }
        .checked();
        $crate::ptx_entry! { $targets,
            // Only the package whose PTX is being built has this set, so its dependencies add no kernels.
            #[cfg(simt_entries)]
            #[unsafe(export_name = concat!($name, "_", stringify!($scalar)))]
            extern "ptx-kernel" fn entry(params: $params) {
                $crate::thread::launch_bounds::<{ VARIANT.threads }, { VARIANT.blocks_per_sm }>();
                BODY(&params)
            }
        }
        VARIANT
    }};
}

#[doc(hidden)]
#[macro_export]
#[cfg(feature = "sim")]
macro_rules! simulator_entry {
    ($body:ident, $params:ty) => {
        // SAFETY: `Kernel<P>` lets a launch pass nothing but a `P`.
        Some(|params| $body(unsafe { &*params.cast::<$params>() }))
    };
}

#[doc(hidden)]
#[macro_export]
#[cfg(not(feature = "sim"))]
macro_rules! simulator_entry {
    ($body:ident, $params:ty) => {{
        let _ = || $body;
        None
    }};
}

#[doc(hidden)]
#[macro_export]
#[cfg(not(target_arch = "nvptx64"))]
macro_rules! ptx_entry {
    ($($ignored:tt)*) => {};
}

#[doc(hidden)]
#[macro_export]
#[cfg(all(target_arch = "nvptx64", simt_hopper))]
macro_rules! ptx_entry {
    (Portable, $($ignored:tt)*) => {};
    ($targets:ident, $entry:item) => {
        $entry
    };
}

#[doc(hidden)]
#[macro_export]
#[cfg(all(target_arch = "nvptx64", not(simt_hopper)))]
macro_rules! ptx_entry {
    (Hopper, $($ignored:tt)*) => {};
    ($targets:ident, $entry:item) => {
        $entry
    };
}
