//! Reduces the threads' shares of a row's statistic: in the warp, then in the block or the cluster.

use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Mbarrier, Shared, Vector, cluster, thread};

use super::{LONG_THREADS, MAX_CLUSTER, ThreadMapping, opaque_index};

/// What is known about part of a row, in a form that can be joined with the other parts.
pub trait Statistic: Copy {
    /// Of no elements.
    const EMPTY: Self;

    fn merge(self, other: Self) -> Self;
    /// Reduces over each aligned group of `lanes`. A group's first lane is empty only if they all are.
    fn across_lanes(self, lanes: u32) -> Self;
    fn to_array(self) -> [f32; 4];
    fn from_array(array: [f32; 4]) -> Self;
}

/// The start of shared memory holds two mbarriers, then two sets of slots, with one slot for each warp that shares a
/// row.
///
/// Rounds alternate between the sets. No warp can be two rounds ahead of another, so one wait a round is enough.
pub struct Reducer<'a> {
    mapping: &'a ThreadMapping,
    clustered: bool,
    round: u32,
}

impl<'a> Reducer<'a> {
    const fn slots(clustered: bool) -> u32 {
        LONG_THREADS / LANES * if clustered { MAX_CLUSTER } else { 1 }
    }

    /// Its shared memory, padded so that what follows is aligned to 128 bytes.
    pub const fn bytes(clustered: bool) -> u32 {
        (16 + 2 * 16 * Self::slots(clustered)).next_multiple_of(128)
    }

    fn barrier(set: u32) -> Shared<Mbarrier> {
        Shared::base().at(set)
    }

    /// `clustered` says whether the kernel is built for clusters.
    pub fn new(mapping: &'a ThreadMapping, clustered: bool) -> Self {
        if clustered && mapping.cluster > 1 {
            if thread::index() == 0 {
                (0..2).for_each(|set| Self::barrier(set).init(1));
                Mbarrier::fence_init();
            }
            cluster::sync_relaxed();
        }
        Self { mapping, clustered, round: 0 }
    }

    /// A reducer for a second statistic, in a block that has reduced once. It uses the other set of slots.
    pub fn again(mapping: &'a ThreadMapping) -> Self {
        Self { mapping, clustered: false, round: 1 }
    }

    /// The statistic of this thread's row, which has `lanes` of each warp. The whole block or cluster calls this.
    pub fn reduce<S: Statistic>(&mut self, own: S, lanes: u32) -> S {
        let (of_warp, ThreadMapping { row_threads_log2, warps, cluster, .. }) =
            (own.across_lanes(lanes), *self.mapping);
        if warps == 1 {
            return of_warp;
        }
        let (set, parity) = (self.round % 2, self.round / 2 % 2);
        self.round += 1;
        let slots = Shared::<Vector<f32>>::base().at(1 + set * Self::slots(self.clustered));
        let partial = Vector::from_words(of_warp.to_array().map(f32::to_bits));
        let read = |slot: u32| S::from_array(slots.at(slot).load().words.map(f32::from_bits));
        let (warp, lane) = (opaque_index() / LANES, opaque_index() % LANES);
        if !self.clustered || cluster == 1 {
            if lane == 0 {
                slots.at(warp).store(partial);
            }
            thread::sync_block();
            let lanes = (1 << row_threads_log2) / LANES;
            let (first, sender) = (warp & !(lanes - 1), lane & (lanes - 1));
            return if sender < warps { read(first | sender) } else { S::EMPTY }.across_lanes(lanes);
        }
        let senders = warps * cluster;
        if thread::index() == 0 {
            Self::barrier(set).arrive_expecting(16 * senders);
        }
        if lane < cluster {
            cluster::send(lane, slots.at(cluster::rank() * warps + warp), partial, Self::barrier(set));
        }
        Self::barrier(set).wait_for_cluster(parity);
        let mut gathered = if lane < senders { read(lane) } else { S::EMPTY };
        for turn in 1..Self::slots(true) / LANES {
            if turn * LANES + lane < senders {
                thread::keep_branch();
                gathered = gathered.merge(read(turn * LANES + lane));
            }
        }
        gathered.across_lanes(LANES)
    }
}
