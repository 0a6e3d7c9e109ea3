//! Which threads take a row, and how many blocks of a persistent kernel share the rows.

use std::cmp::Reverse;

use ferrokern_kernels::parts::row_op::{
    LONG_THREADS, MAX_CLUSTER, MIN_ROW_THREADS, RowParams, ThreadMapping, persistent,
};
use ferrokern_simt::Variant;
use ferrokern_simt::warp::LANES;

use crate::{Arch, Properties};

/// Shared memory that the driver keeps for each block.
const RESERVED_BYTES: u32 = 1 << 10;

/// Whether a warp has several rows.
pub fn is_short(mapping: ThreadMapping) -> bool {
    1 << mapping.row_threads_log2 < LANES
}

/// Maps a row to the fewest threads of a `cluster` that hold it, with up to `most_vectors` each.
pub fn map_row(row_vectors: usize, most_vectors: usize, cluster: u32) -> ThreadMapping {
    let wanted = row_vectors.div_ceil(most_vectors * cluster as usize).min(LONG_THREADS as usize) as u32;
    let threads = if wanted < LANES {
        wanted.next_power_of_two().max(MIN_ROW_THREADS)
    } else {
        wanted.next_multiple_of(LANES)
    };
    let vectors = row_vectors.div_ceil((threads * cluster) as usize);
    ThreadMapping {
        row_threads_log2: threads.next_power_of_two().ilog2(),
        warps: threads.div_ceil(LANES),
        vectors: vectors.min(most_vectors) as u32,
        cluster,
        chunks: vectors.div_ceil(most_vectors) as u32,
        rows_ahead: 0,
    }
}

/// Sizes a call for the persistent kernels. It assumes ragged rows, which take the most shared memory.
pub struct Persistent<'a> {
    device: &'a Properties,
    affine: usize,
    rows: RowParams,
    /// A multiple of so many clusters runs best.
    pub period: usize,
}

impl<'a> Persistent<'a> {
    pub fn new(device: &'a Properties, affine: usize, rows: RowParams) -> Self {
        Self { device, affine, rows: RowParams { vectorized: false, ..rows }, period: 1 }
    }

    /// Whether the kernel for `mapping` is built for clusters.
    pub fn is_clustered(&self, mapping: ThreadMapping) -> bool {
        self.device.arch == Arch::Sm90 && !is_short(mapping)
    }

    fn shared_bytes(&self, mapping: ThreadMapping) -> u32 {
        RowParams { mapping, ..self.rows }.persistent_shared_bytes(self.affine, self.is_clustered(mapping))
    }

    pub fn fits(&self, mapping: ThreadMapping) -> bool {
        let most = if self.is_clustered(mapping) {
            Variant::HOPPER_SHARED_BYTES
        } else {
            Variant::PORTABLE_SHARED_BYTES
        };
        self.shared_bytes(mapping) <= most.min(self.device.shared_bytes_per_block)
    }

    /// How many clusters can run at once. Any more would wait for those to end, and double the time.
    fn resident_clusters(&self, mapping: ThreadMapping) -> usize {
        let (sms, room) = (self.device.sm_count, self.device.shared_bytes_per_block + RESERVED_BYTES);
        let per_sm =
            (room / (self.shared_bytes(mapping) + RESERVED_BYTES)).min(LONG_THREADS / mapping.threads());
        // A cluster lies within one GPC of up to 18 SMs, so large ones leave up to an eighth of the SMs unused.
        let usable = if mapping.cluster > 2 { sms - sms / 8 } else { sms };
        let clusters = (usable * per_sm / mapping.cluster).max(1) as usize;
        if clusters > self.period { clusters - clusters % self.period } else { clusters }
    }

    /// The fewest clusters that need no more steps than all the resident ones would.
    pub fn clusters(&self, mapping: ThreadMapping) -> usize {
        let (groups, most) =
            (self.rows.space.count.div_ceil(mapping.block_rows() as usize), self.resident_clusters(mapping));
        groups.div_ceil(groups.div_ceil(most)).next_multiple_of(self.period).min(most).min(groups)
    }

    /// The mapping that reads a row in the fewest chunks, and of those, the one with the most rows in flight.
    pub fn best_mapping(&self, row_vectors: usize) -> ThreadMapping {
        // Only powers of two are tried. Other sizes leave more SMs unused, by a share that differs from chip to chip.
        let most_blocks = MAX_CLUSTER.min(self.device.blocks_per_cluster);
        let in_cluster = |cluster: u32| {
            let mappings = (1..=persistent::VECTORS).rev().map(|most| map_row(row_vectors, most, cluster));
            mappings
                .filter(|mapping| cluster == 1 || mapping.block_rows() == 1)
                .find(|mapping| self.fits(*mapping))
        };
        // A single block counts double: on an H200, a row of 20,000 is an eighth faster in one block than in two,
        // though two have 50% more rows in flight.
        let score = |mapping: &ThreadMapping| {
            let under_way = self.resident_clusters(*mapping) * mapping.block_rows() as usize;
            (Reverse(mapping.chunks), under_way << u32::from(mapping.cluster == 1))
        };
        let mappings = (0..=most_blocks.ilog2()).filter_map(|power| in_cluster(1 << power));
        mappings.max_by_key(score).expect("a vector for each thread of a block fits")
    }
}
