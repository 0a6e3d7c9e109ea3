//! Which threads take a row, and how many blocks of a ring kernel share the rows.

use std::cmp::Reverse;

use ferrokern_kernels::parts::row_op::{Deal, LONG_THREADS, MAX_CLUSTER, MIN_ROW_THREADS, RowParams, ring};
use ferrokern_simt::Variant;
use ferrokern_simt::warp::LANES;

use crate::{Arch, Properties};

/// Shared memory that the driver keeps for each block.
const RESERVED_BYTES: u32 = 1 << 10;

/// Whether a warp has several rows.
pub fn is_short(deal: Deal) -> bool {
    1 << deal.row_threads_log2 < LANES
}

/// A row over the fewest threads of a `cluster` that hold it, with up to `most_packets` each.
pub fn spread(row_packets: usize, most_packets: usize, cluster: u32) -> Deal {
    let wanted = row_packets.div_ceil(most_packets * cluster as usize).min(LONG_THREADS as usize) as u32;
    let threads = if wanted < LANES {
        wanted.next_power_of_two().max(MIN_ROW_THREADS)
    } else {
        wanted.next_multiple_of(LANES)
    };
    let packets = row_packets.div_ceil((threads * cluster) as usize);
    Deal {
        row_threads_log2: threads.next_power_of_two().ilog2(),
        warps: threads.div_ceil(LANES),
        packets: packets.min(most_packets) as u32,
        cluster,
        stretches: packets.div_ceil(most_packets) as u32,
        rows_ahead: 0,
    }
}

/// A call in the ring kernels. It is judged as if it were ragged, which takes the most shared memory.
pub struct Ring<'a> {
    device: &'a Properties,
    vectors: usize,
    rows: RowParams,
    /// A multiple of so many clusters runs best.
    pub period: usize,
}

impl<'a> Ring<'a> {
    pub fn new(device: &'a Properties, vectors: usize, rows: RowParams) -> Self {
        Self { device, vectors, rows: RowParams { wide: false, ..rows }, period: 1 }
    }

    /// Whether the deal's kernel is built for clusters.
    pub fn is_clustered(&self, deal: Deal) -> bool {
        self.device.arch == Arch::Sm90 && !is_short(deal)
    }

    fn shared_bytes(&self, deal: Deal) -> u32 {
        RowParams { deal, ..self.rows }.ring_shared_bytes(self.vectors, self.is_clustered(deal))
    }

    pub fn fits(&self, deal: Deal) -> bool {
        let most = if self.is_clustered(deal) {
            Variant::HOPPER_SHARED_BYTES
        } else {
            Variant::PORTABLE_SHARED_BYTES
        };
        self.shared_bytes(deal) <= most.min(self.device.shared_bytes_per_block)
    }

    /// How many clusters can run at once. Any more would wait for those to end, and double the time.
    fn resident_clusters(&self, deal: Deal) -> usize {
        let (sms, room) = (self.device.sm_count, self.device.shared_bytes_per_block + RESERVED_BYTES);
        let per_sm = (room / (self.shared_bytes(deal) + RESERVED_BYTES)).min(LONG_THREADS / deal.threads());
        // A cluster lies within one group of up to 18 SMs, so large ones leave up to an eighth of them unused.
        let usable = if deal.cluster > 2 { sms - sms / 8 } else { sms };
        let clusters = (usable * per_sm / deal.cluster).max(1) as usize;
        if clusters > self.period { clusters - clusters % self.period } else { clusters }
    }

    /// The fewest clusters that take the rows in as few steps as the most do.
    pub fn clusters(&self, deal: Deal) -> usize {
        let (groups, most) =
            (self.rows.space.count.div_ceil(deal.block_rows() as usize), self.resident_clusters(deal));
        groups.div_ceil(groups.div_ceil(most)).next_multiple_of(self.period).min(most).min(groups)
    }

    /// The deal that reads a row the fewest times, and then has the most of them under way.
    pub fn best_deal(&self, row_packets: usize) -> Deal {
        // Clusters of other sizes leave more SMs unused, by a share that differs from chip to chip.
        let most_blocks = MAX_CLUSTER.min(self.device.blocks_per_cluster);
        let in_cluster = |cluster: u32| {
            let deals = (1..=ring::PACKETS).rev().map(|most| spread(row_packets, most, cluster));
            deals.filter(|deal| cluster == 1 || deal.block_rows() == 1).find(|deal| self.fits(*deal))
        };
        // On an H200, a row of 20,000 is an eighth faster in one block than in two, with half as many more under way.
        let merit = |deal: &Deal| {
            let under_way = self.resident_clusters(*deal) * deal.block_rows() as usize;
            (Reverse(deal.stretches), under_way << u32::from(deal.cluster == 1))
        };
        let deals = (0..=most_blocks.ilog2()).filter_map(|power| in_cluster(1 << power));
        deals.max_by_key(merit).expect("a packet for each thread of a block fits")
    }
}
