//! Joins the threads' shares of a row's statistic: in the warp, then in the block or the cluster.

use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Mbarrier, Packet, Shared, cluster, thread};

use super::{Deal, LONG_THREADS, MAX_CLUSTER, late_index};

/// What is known about part of a row, in a form that can be joined with the other parts.
pub trait Statistic: Copy {
    /// Of no elements.
    const EMPTY: Self;

    fn merge(self, other: Self) -> Self;
    /// Over each aligned group of `lanes`, whose first lane is empty only if they all are.
    fn across_lanes(self, lanes: u32) -> Self;
    fn to_array(self) -> [f32; 4];
    fn from_array(array: [f32; 4]) -> Self;
}

/// A mailbox for each warp that shares a row, at the start of shared memory, after two barriers.
///
/// Rounds take two sets of them in turn. No warp can be two rounds ahead, so one wait a round is enough.
pub struct Exchange<'a> {
    deal: &'a Deal,
    clustered: bool,
    round: u32,
}

impl<'a> Exchange<'a> {
    const fn mailboxes(clustered: bool) -> u32 {
        LONG_THREADS / LANES * if clustered { MAX_CLUSTER } else { 1 }
    }

    /// Its shared memory: whole lines, so that what follows starts at one.
    pub const fn bytes(clustered: bool) -> u32 {
        (16 + 2 * 16 * Self::mailboxes(clustered)).next_multiple_of(128)
    }

    fn barrier(set: u32) -> Shared<Mbarrier> {
        Shared::base().at(set)
    }

    /// For a kernel that is built to be `clustered`, or not.
    pub fn new(deal: &'a Deal, clustered: bool) -> Self {
        if clustered && deal.cluster > 1 {
            if thread::index() == 0 {
                (0..2).for_each(|set| Self::barrier(set).init(1));
                Mbarrier::publish();
            }
            cluster::meet();
        }
        Self { deal, clustered, round: 0 }
    }

    /// For a second statistic of the rows of a block that takes one step.
    pub fn again(deal: &'a Deal) -> Self {
        Self { deal, clustered: false, round: 1 }
    }

    /// The statistic of this thread's row, which has `lanes` of each warp. The whole block or cluster calls this.
    pub fn reduce<S: Statistic>(&mut self, own: S, lanes: u32) -> S {
        let (of_warp, Deal { row_threads_log2, warps, cluster, .. }) = (own.across_lanes(lanes), *self.deal);
        if warps == 1 {
            return of_warp;
        }
        let (set, parity) = (self.round % 2, self.round / 2 % 2);
        self.round += 1;
        let mailboxes = Shared::<Packet<f32>>::base().at(1 + set * Self::mailboxes(self.clustered));
        let letter = Packet::from_words(of_warp.to_array().map(f32::to_bits));
        let open = |mailbox: u32| S::from_array(mailboxes.at(mailbox).load().words.map(f32::from_bits));
        let (warp, lane) = (late_index() / LANES, late_index() % LANES);
        if !self.clustered || cluster == 1 {
            if lane == 0 {
                mailboxes.at(warp).store(letter);
            }
            thread::sync_block();
            let lanes = (1 << row_threads_log2) / LANES;
            let (first, sender) = (warp & !(lanes - 1), lane & (lanes - 1));
            return if sender < warps { open(first | sender) } else { S::EMPTY }.across_lanes(lanes);
        }
        let senders = warps * cluster;
        if thread::index() == 0 {
            Self::barrier(set).arrive_expecting(16 * senders);
        }
        if lane < cluster {
            cluster::send(lane, mailboxes.at(cluster::rank() * warps + warp), letter, Self::barrier(set));
        }
        Self::barrier(set).wait_for_cluster(parity);
        let mut gathered = if lane < senders { open(lane) } else { S::EMPTY };
        for turn in 1..Self::mailboxes(true) / LANES {
            if turn * LANES + lane < senders {
                thread::keep_branch();
                gathered = gathered.merge(open(turn * LANES + lane));
            }
        }
        gathered.across_lanes(LANES)
    }
}
