//! The work list, which balances a batch by lengths that only the device knows.
//!
//! It has two queues: the decode kernel takes the sequences of a few queries, and the Hopper or the portable kernel the
//! rest. An entry is one split of one tile of queries, and stands for an item for each tile of heads. It carries its
//! sequence's lengths, so a list is safe to run whatever became of them.

mod build;

pub(super) use build::run;
pub use build::{Cost, Params, Queue, SHARED_BYTES, THREADS};
use ferrokern_simt::{Address, Global, Vector};

use super::work::{EncodedWork, Split, Work};

/// A list is made of these.
pub const RECORD_BYTES: usize = size_of::<Record>();
/// The records of an entry.
const ENTRY_RECORDS: usize = size_of::<EncodedWork>() / RECORD_BYTES;

type Record = Vector<i32>;

/// A query whose splits must be combined.
#[derive(Clone, Copy)]
pub(super) struct Join {
    /// Its sequence, and its place in that.
    pub index: usize,
    pub query: u32,
    /// Its first partial result, and their number.
    pub slot: u32,
    pub splits: u32,
}

/// Where a queue lies: a header, then its entries; and its joins. Null for a queue that the list lacks.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct QueueAddress {
    header: Address,
    joins: Address,
}

impl QueueAddress {
    /// The records that `queue` takes. A query that is split has at least two slots.
    pub fn records(queue: &Queue) -> usize {
        1 + ENTRY_RECORDS * queue.entries as usize + queue.slots as usize / 2
    }

    /// Lays `queue` out from `start`.
    pub fn new(queue: &Queue, start: Address) -> Self {
        let joins = Address(start.0 + ((1 + ENTRY_RECORDS * queue.entries as usize) * RECORD_BYTES) as u64);
        if queue.entries == 0 { Self::default() } else { Self { header: start, joins } }
    }

    pub(super) fn is_some(&self) -> bool {
        self.header.is_some()
    }

    /// The number of entries, that of joins, and the most splits of any.
    fn header(&self) -> [u32; 4] {
        self.header.of::<Record>().load().words
    }

    fn store_header(&self, entries: u32, joins: u32, most_splits: u32) {
        self.header.of().store(Record::from_words([entries, joins, most_splits, 0]));
    }

    fn place(&self, entry: usize) -> Global<Record> {
        self.header.of().at(1 + ENTRY_RECORDS * entry)
    }

    pub(super) fn entries(&self) -> u32 {
        self.header()[0]
    }

    /// Past the last entry, this is padding.
    pub(super) fn entry(&self, entry: usize) -> Split {
        if entry >= self.entries() as usize {
            return Split::default();
        }
        Work::decode(|i| self.place(entry).at(i).load()).split
    }

    pub(super) fn prefetch_entry(&self, entry: usize) {
        self.header.of::<Record>().prefetch();
        self.place(entry).prefetch();
        self.place(entry).at(ENTRY_RECORDS - 1).prefetch();
    }

    /// Prefetches the header and a `join` into L2.
    pub(super) fn prefetch_join(&self, join: u32) {
        if self.is_some() {
            self.header.of::<Record>().prefetch();
            self.joins.of::<Record>().at(join as usize).prefetch();
        }
    }

    fn store_entry(&self, entry: u32, split: Split) {
        let records = Work { split, ..Work::default() }.encode();
        (0..ENTRY_RECORDS).for_each(|i| self.place(entry as usize).at(i).store(records[i]));
    }

    /// The number of joins, and the most splits of any.
    pub(super) fn joins(&self) -> [u32; 2] {
        let [_, joins, most_splits, _] = if self.is_some() { self.header() } else { [0; 4] };
        [joins, most_splits]
    }

    pub(super) fn join(&self, join: u32) -> Join {
        let [index, query, slot, splits] = self.joins.of::<Record>().at(join as usize).load().words;
        Join { index: index as usize, query, slot, splits }
    }

    fn store_join(&self, join: u32, Join { index, query, slot, splits }: Join) {
        self.joins.of().at(join as usize).store(Record::from_words([index as u32, query, slot, splits]));
    }
}
