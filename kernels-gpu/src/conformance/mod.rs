//! Probes of each primitive, which check the simulator against a GPU.
//!
//! A probe only applies primitives and reports what they gave. The test suite knows what that should be.

pub mod barriers;
pub mod boxes;
pub mod matrices;
pub mod memory;
pub mod numbers;
pub mod products;
pub mod quantized;
pub mod threads;

use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Address, Shared, Vector, bf16, e4m3, f16, kernels, thread};

/// The parameters of most probes.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Buffers {
    pub input: Address,
    pub output: Address,
}

/// This thread's index in a grid whose blocks have `threads` threads.
fn in_grid(threads: u32) -> usize {
    (thread::block() * threads + thread::index()) as usize
}

/// Reads record `index` of an array of them.
fn read<const WORDS: usize>(array: Address, index: usize) -> [u32; WORDS] {
    core::array::from_fn(|word| array.of().at(index * WORDS + word).load())
}

/// Writes record `index` of an array of them.
fn write<const WORDS: usize>(array: Address, index: usize, record: [u32; WORDS]) {
    for word in 0..WORDS {
        array.of().at(index * WORDS + word).store(record[word]);
    }
}

/// Has `threads` threads set the first `bytes` of shared memory, vector by vector.
fn fill_shared(bytes: usize, threads: u32, vector: impl Fn(usize) -> Vector<u32>) {
    for pass in 0..thread::opaque(bytes as u32 / 16 / threads) {
        let index = pass * threads + thread::index();
        Shared::base().at(index).store(vector(index as usize));
    }
}

/// Has `threads` threads copy the first `bytes` of shared memory to image `image` of the output.
fn dump_shared(bytes: usize, threads: u32, output: Address, image: u32) {
    for pass in 0..bytes as u32 / 16 / threads {
        let index = pass * threads + thread::index();
        let vector = Shared::<Vector<u32>>::base().at(index).load();
        output.of().at(image as usize * bytes / 16 + index as usize).store(vector);
    }
}

/// Fills shared memory that a probe expects to be overwritten, since a GPU may leave zeros there.
pub const MARKER: u32 = 0xdead_beef;

kernels! {
    /// Indices, shuffles, and the warp, block and named barriers.
    pub static THREADS: Buffers = probe_threads<T in [u32]> {
        body: threads::exchange, targets: Both, threads: threads::THREADS, blocks_per_sm: 1,
        shared_bytes: size_of::<threads::Mailboxes>(),
    }
    /// Collective instructions between branches that one lane takes.
    pub static CONVERGENCE: Buffers = probe_convergence<T in [u32]> {
        body: threads::converge, targets: Both, threads: threads::THREADS, blocks_per_sm: 1,
        shared_bytes: 16 * threads::THREADS,
    }
    /// One link in a chain of dependent launches.
    pub static CHAIN: Buffers = probe_chain<T in [u32]> {
        body: threads::chain, targets: Both, threads: LANES, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// Loads and stores of each size, after prefetches.
    pub static ACCESSES: Buffers = probe_accesses<T in [u32]> {
        body: memory::accesses, targets: Portable, threads: LANES, blocks_per_sm: 1,
        shared_bytes: memory::ROW_BYTES,
    }
    /// Atomic adds and swaps, and stores for the host.
    pub static ATOMICS: Buffers = probe_atomics<T in [u32]> {
        body: memory::atomics, targets: Portable, threads: LANES, blocks_per_sm: 1, shared_bytes: 4 + 4 * LANES,
    }
    /// `cp.async`.
    pub static COPIES: Buffers = probe_copies<T in [u32]> {
        body: memory::copies, targets: Portable, threads: LANES, blocks_per_sm: 1,
        shared_bytes: memory::COPIED_ROWS * memory::ROW_BYTES,
    }
    /// The functions of `math`.
    pub static MATH: Buffers = probe_math<T in [f32]> {
        body: numbers::functions, targets: Portable, threads: LANES, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// Rounding, widening and packing.
    pub static CONVERSIONS: Buffers = probe_conversions<T in [f16, bf16]> {
        body: numbers::conversions::<T>, targets: Portable, threads: LANES, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// `ldmatrix`.
    pub static LOAD_MATRICES: Buffers = probe_ldmatrix<T in [u16]> {
        body: matrices::load, targets: Portable, threads: LANES, blocks_per_sm: 1, shared_bytes: 16 * LANES,
    }
    /// `stmatrix`.
    pub static STORE_MATRICES: Buffers = probe_stmatrix<T in [u16]> {
        body: matrices::store, targets: Hopper, threads: LANES, blocks_per_sm: 1, shared_bytes: 32 * LANES,
    }
    /// `mma`.
    pub static MMA: Buffers = probe_mma<T in [f16, bf16, f32, i8]> {
        body: matrices::multiply::<T>, targets: Portable, threads: LANES, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// Widening by `mma`.
    pub static WIDEN: Buffers = probe_widen<T in [f16]> {
        body: matrices::widen, targets: Portable, threads: LANES, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// The phases of mbarriers, remote arrivals and writes, the cluster barriers, and elections.
    pub static BARRIERS: Buffers = probe_barriers<T in [u32]> {
        body: barriers::run, targets: Hopper, threads: barriers::THREADS, blocks_per_sm: 1, cluster: 2,
        shared_bytes: size_of::<barriers::Storage>(),
    }
    /// TMA loads, after prefetches.
    pub static LOAD_BOXES: boxes::Params = probe_tma_load<T in [u32]> {
        body: boxes::load, targets: Hopper, threads: boxes::THREADS, blocks_per_sm: 1,
        shared_bytes: size_of::<boxes::Storage>(),
    }
    /// TMA loads in im2col mode.
    pub static LOAD_IM2COL: boxes::Im2colParams = probe_tma_im2col<T in [u32]> {
        body: boxes::load_im2col, targets: Hopper, threads: boxes::THREADS, blocks_per_sm: 1,
        shared_bytes: size_of::<boxes::Storage>(),
    }
    /// TMA loads into both blocks of a cluster.
    pub static MULTICAST: boxes::Params = probe_tma_multicast<T in [u32]> {
        body: boxes::multicast, targets: Hopper, threads: boxes::THREADS, blocks_per_sm: 1, cluster: 2,
        shared_bytes: size_of::<boxes::Storage>(),
    }
    /// TMA stores.
    pub static STORE_BOXES: boxes::Params = probe_tma_store<T in [u32]> {
        body: boxes::store, targets: Hopper, threads: boxes::THREADS, blocks_per_sm: 1,
        shared_bytes: size_of::<boxes::Storage>(),
    }
    /// `wgmma`, after `setmaxnreg` has moved registers from another warpgroup.
    pub static WGMMA: products::Params = probe_wgmma<T in [f16, bf16]> {
        body: products::run::<T>, targets: Hopper, threads: products::THREADS, blocks_per_sm: 1,
        shared_bytes: size_of::<products::Storage<T>>(),
    }
    /// Rounding to `i8` and FP8, which differs between the targets, and widening from them.
    pub static QUANTIZED: Buffers = probe_quantized<T in [i8, e4m3]> {
        body: quantized::conversions::<T>, targets: Both, threads: LANES, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// Decoding 4-bit weights.
    pub static NIBBLES: Buffers = probe_nibbles<T in [f16, bf16]> {
        body: quantized::nibbles::<T>, targets: Both, threads: LANES, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// Products of pairs of `bf16`.
    pub static PAIR_PRODUCTS: Buffers = probe_pair_products<T in [bf16]> {
        body: quantized::pair_products, targets: Both, threads: LANES, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// `prmt`.
    pub static PERMUTE_BYTES: Buffers = probe_permute_bytes<T in [u32]> {
        body: quantized::permutations, targets: Both, threads: LANES, blocks_per_sm: 1, shared_bytes: 0,
    }
    /// `wgmma` of 8-bit operands.
    pub static WGMMA_QUANTIZED: Buffers = probe_wgmma<T in [i8, e4m3]> {
        body: quantized::product::<T>, targets: Hopper, threads: ferrokern_simt::wgmma::THREADS, blocks_per_sm: 1,
        shared_bytes: quantized::IMAGE_BYTES,
    }
    /// The forms of `wgmma` that TF32 has.
    pub static WGMMA_TF32: products::Params = probe_wgmma<T in [f32]> {
        body: products::run_tf32, targets: Hopper, threads: products::THREADS, blocks_per_sm: 1,
        shared_bytes: size_of::<products::Storage<T>>(),
    }
}
