//! Hopper: the tensor memory accelerator, which moves whole boxes between global and shared memory.
//!
//! In shared memory a box has rows of 128 bytes, in the 128-byte swizzle: the 16-byte vector `p` of the row at
//! address `128 * r` lies at position `p ^ (r % 8)`. Elements outside the tensor load as zero. They are not stored,
//! except that a store writes the whole of a row's last vector, even past the end of the row.

use crate::{Mbarrier, Shared};

/// Bytes in each row of a box.
pub const ROW_BYTES: u32 = 128;

/// What a [`TensorMap`] describes. Axes run from the innermost outwards.
#[derive(Clone, Copy, Debug)]
pub struct TensorSpec {
    /// The first element; a multiple of 16.
    pub address: u64,
    /// Elements along each axis.
    pub sizes: [u64; 4],
    /// Bytes between neighbours along axes 1 to 3; multiples of 16.
    pub strides: [u64; 3],
    /// Bytes in an element: 1, 2 or 4.
    pub element_bytes: u32,
    /// A box's extent along axis 1. It is [`ROW_BYTES`] along axis 0, and one along axis 3.
    pub box_rows: u32,
    /// A box's extent along axis 2. Each index is a column of swizzle atoms, which follows the previous one in shared
    /// memory.
    pub box_atoms: u32,
    /// Whether the elements are `f32` that loads round to TF32.
    pub tf32: bool,
}

impl TensorSpec {
    /// Whether the hardware can address the tensor, with room for boxes that hang over its edge.
    pub fn is_addressable(&self) -> bool {
        self.address.is_multiple_of(16)
            && self.sizes.iter().all(|size| (1..=1 << 30).contains(size))
            && self.strides.iter().all(|&stride| stride.is_multiple_of(16) && stride < 1 << 40)
            && [self.box_rows, self.box_atoms].iter().all(|extent| (1..=256).contains(extent))
    }
}

/// What makes a map one for im2col. Its tensor's axes are the channels, the columns, the rows and the images.
///
/// A box's rows are then pixels. They step across a bounding box, then down it, and then on to the next image. Each
/// pair here is for the columns, then the rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Im2col {
    /// The bounding box's first pixel, from the image's first.
    pub lower: [i32; 2],
    /// Its last pixel, from the image's last.
    pub upper: [i32; 2],
    /// From one pixel to the next.
    pub steps: [u32; 2],
}

impl Im2col {
    /// The largest offset of a load.
    pub const LARGEST_OFFSET: u32 = 254;

    /// Whether the hardware can address `tensor` in this way.
    pub fn is_addressable(&self, tensor: &TensorSpec) -> bool {
        let fits = |axis: usize| {
            let (lower, upper) = (self.lower[axis], self.upper[axis]);
            [lower, upper].iter().all(|corner| (-128..128).contains(corner))
                && (1..=8).contains(&self.steps[axis])
                && tensor.sizes[1 + axis] as i64 + i64::from(upper) > i64::from(lower)
        };
        tensor.is_addressable() && tensor.box_atoms == 1 && fits(0) && fits(1)
    }
}

/// The encoded form of a [`TensorSpec`]. It must lie a multiple of 64 bytes into a kernel's parameters.
// rustc crashes on a parameter aligned above 16, so `cargo xtask ptx` raises that to 64.
#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub struct TensorMap(pub [u64; 16]);

impl TensorMap {
    /// The handle that copies take, given the kernel's parameters, of which this map is a part.
    pub fn within<P>(&self, params: &P) -> Tensor {
        let offset = (core::ptr::from_ref(self).addr() - core::ptr::from_ref(params).addr()) as u64;
        // `params` is a copy in registers. TMA needs the address of the original, which `cargo xtask ptx` names
        // `params`.
        let start: u64 = backend!(pure!(reg64, "cvta.param.u64 {}, params;"), sim::tma::params_at(offset));
        Tensor(start + offset)
    }
}

/// How long L2 keeps what a load brings.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CachePolicy {
    /// As long as anything else.
    Normal,
    /// It goes first, which leaves the cache to the rest.
    EvictFirst,
}

/// A load's instruction. A normal load has no cache hint at all: with an explicit `evict_normal`, operands that many
/// SMs read at once arrive a tenth slower on an H200.
#[cfg(target_arch = "nvptx64")]
macro_rules! bulk_load {
    ($cache_policy:ident, $option:literal, $mask:literal, $($operands:tt)+) => {{
        macro_rules! load {
            ($before:literal, $hint:literal, $policy:literal) => {
                asm!(
                    concat!(
                        "{{ ", $before, "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes",
                        $option, $hint, " [{}], [{}, {{{}, {}, {}, {}}}], [{}]", $mask, $policy, "; }}"
                    ),
                    $($operands)+
                )
            };
        }
        match $cache_policy {
            CachePolicy::Normal => load!("", "", ""),
            CachePolicy::EvictFirst => load!(
                ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; ",
                ".L2::cache_hint", ", policy"
            ),
        }
    }};
}

/// A tensor that boxes are copied from or to. A box's origin is a multiple of 16 bytes along axis 0.
#[derive(Clone, Copy)]
pub struct Tensor(u64);

impl Tensor {
    /// The tensor whose map lies `index` places after this one's, in an array. Indexing that would put it on the stack.
    pub fn nth(self, index: u32) -> Self {
        Self(self.0 + u64::from(index) * size_of::<TensorMap>() as u64)
    }

    /// Fetches the description ahead of the first copy.
    pub fn prefetch_descriptor(self) {
        backend!(asm!("prefetch.tensormap [{}];", in(reg64) self.0), ())
    }

    /// Asks for the box at `origin` to be brought into L2. It reads nothing, so it may precede `await_inputs`.
    pub fn prefetch(self, origin: [u32; 4]) {
        backend!(
            asm!(
                "cp.async.bulk.prefetch.tensor.4d.L2.global [{}, {{{}, {}, {}, {}}}];",
                in(reg64) self.0,
                in(reg32) origin[0], in(reg32) origin[1], in(reg32) origin[2], in(reg32) origin[3],
            ),
            sim::tma::prefetch(self.0, origin),
        )
    }

    /// Starts loading the box at `origin`. All its bytes count towards `barrier`, inside the tensor or not.
    pub fn load<T>(
        self,
        target: Shared<T>,
        origin: [u32; 4],
        barrier: Shared<Mbarrier>,
        policy: CachePolicy,
    ) {
        backend!(
            bulk_load!(
                policy, "", "",
                in(reg32) target.address(), in(reg64) self.0,
                in(reg32) origin[0], in(reg32) origin[1], in(reg32) origin[2], in(reg32) origin[3],
                in(reg32) barrier.address(),
            ),
            sim::tma::load(self.0, target.address(), origin, barrier.address(), None, policy),
        )
    }

    /// Like [`load`](Self::load), into each block of the cluster whose bit is set in `ranks`.
    pub fn multicast<T>(
        self,
        target: Shared<T>,
        origin: [u32; 4],
        barrier: Shared<Mbarrier>,
        ranks: u16,
        policy: CachePolicy,
    ) {
        backend!(
            bulk_load!(
                policy, ".multicast::cluster", ", {}",
                in(reg32) target.address(), in(reg64) self.0,
                in(reg32) origin[0], in(reg32) origin[1], in(reg32) origin[2], in(reg32) origin[3],
                in(reg32) barrier.address(), in(reg16) ranks,
            ),
            sim::tma::load(self.0, target.address(), origin, barrier.address(), Some(ranks), policy),
        )
    }

    /// Like [`load`](Self::load), from a map for [`Im2col`]. `origin` lies in the bounding box, and may be negative.
    /// Each pixel is read `offsets` columns and rows further on.
    pub fn load_im2col<T>(
        self,
        target: Shared<T>,
        origin: [u32; 4],
        offsets: [u16; 2],
        barrier: Shared<Mbarrier>,
    ) {
        backend!(
            asm!(
                "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes \
                 [{}], [{}, {{{}, {}, {}, {}}}], [{}], {{{}, {}}};",
                in(reg32) target.address(), in(reg64) self.0,
                in(reg32) origin[0], in(reg32) origin[1], in(reg32) origin[2], in(reg32) origin[3],
                in(reg32) barrier.address(), in(reg16) offsets[0], in(reg16) offsets[1],
            ),
            sim::tma::load_im2col(self.0, target.address(), origin, offsets, barrier.address()),
        )
    }

    /// Starts storing the box at `origin`. Its writers must have called [`fence_proxy_async`], then a barrier.
    pub fn store<T>(self, source: Shared<T>, origin: [u32; 4]) {
        backend!(
            asm!(
                "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [{}, {{{}, {}, {}, {}}}], [{}];",
                in(reg64) self.0,
                in(reg32) origin[0], in(reg32) origin[1], in(reg32) origin[2], in(reg32) origin[3],
                in(reg32) source.address(),
            ),
            sim::tma::store(self.0, source.address(), origin),
        )
    }
}

/// The async proxy fence. It makes this thread's writes to shared memory visible to bulk stores and to `wgmma`.
pub fn fence_proxy_async() {
    backend!(asm!("fence.proxy.async.shared::cta;"), sim::tma::fence_proxy_async())
}

/// The same fence, for reads: it keeps later bulk loads from overwriting shared memory that ordinary loads still
/// read. Either each reader calls this before a barrier, or the thread that loads calls it after one.
pub fn order_after_reads() {
    fence_proxy_async();
}

/// Closes a group of the stores that this thread has started since the last one.
pub fn commit_stores() {
    backend!(asm!("cp.async.bulk.commit_group;"), sim::tma::commit())
}

/// Waits until at most `PENDING` of this thread's groups still read shared memory.
pub fn wait_stores<const PENDING: usize>() {
    backend!(asm!("cp.async.bulk.wait_group.read {};", const PENDING), sim::tma::wait(PENDING))
}
