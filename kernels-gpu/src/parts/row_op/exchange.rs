//! Joins the threads' shares of a row's statistic: in the warp, then in the block or the cluster.

use ferrokern_simt::warp::LANES;
use ferrokern_simt::{Mbarrier, Packet, Shared, cluster, thread};

use super::{LONG_THREADS, MAX_CLUSTER, late_index};
use crate::parts::schedule::every;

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
pub struct Exchange {
    threads: u32,
    row_threads: u32,
    cluster_log2: u32,
    round: u32,
}

impl Exchange {
    const fn mailboxes(threads: u32) -> u32 {
        threads / LANES * if threads == LONG_THREADS { MAX_CLUSTER } else { 1 }
    }

    /// Its shared memory in a block of `threads`: whole lines, so that what follows starts at one.
    pub const fn bytes(threads: u32) -> u32 {
        (16 + 2 * 16 * Self::mailboxes(threads)).next_multiple_of(128)
    }

    fn barrier(set: u32) -> Shared<Mbarrier> {
        Shared::base().at(set)
    }

    /// `row_threads` of each block share a row.
    pub fn new(threads: u32, row_threads: u32, cluster_log2: u32) -> Self {
        if cluster_log2 > 0 {
            if thread::index() == 0 {
                (0..2).for_each(|set| Self::barrier(set).init(1));
                Mbarrier::publish();
            }
            cluster::meet();
        }
        Self { threads, row_threads, cluster_log2, round: 0 }
    }

    /// The statistic of this thread's row. Every thread of the block or cluster calls this together.
    pub fn reduce<S: Statistic>(&mut self, own: S) -> S {
        let of_warp = own.across_lanes(self.row_threads.min(LANES));
        if self.row_threads <= LANES {
            return of_warp;
        }
        let (set, parity) = (self.round % 2, self.round / 2 % 2);
        self.round += 1;
        let mailboxes = Shared::<Packet<f32>>::base().at(1 + set * Self::mailboxes(self.threads));
        let letter = Packet::from_words(of_warp.to_array().map(f32::to_bits));
        let open = |mailbox: u32| S::from_array(mailboxes.at(mailbox).load().words.map(f32::from_bits));
        let (warp, lane) = (late_index() / LANES, late_index() % LANES);
        let warps = (self.row_threads / LANES) << self.cluster_log2;
        let gathered = if self.cluster_log2 == 0 {
            if lane == 0 {
                mailboxes.at(warp).store(letter);
            }
            thread::sync_block();
            open(warp & !(warps - 1) | lane & (warps - 1))
        } else {
            if thread::index() == 0 {
                Self::barrier(set).arrive_expecting(16 * warps);
            }
            if lane < 1 << self.cluster_log2 {
                let own = mailboxes.at(cluster::rank() * (self.threads / LANES) + warp);
                cluster::send(lane, own, letter, Self::barrier(set));
            }
            Self::barrier(set).wait(parity);
            let others = every((lane + LANES) as usize, LANES as usize, warps as usize);
            others.fold(open(lane), |sum, mailbox| sum.merge(open(mailbox as u32)))
        };
        gathered.across_lanes(warps.min(LANES))
    }
}
