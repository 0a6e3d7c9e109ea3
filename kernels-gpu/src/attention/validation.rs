//! Reports bad lengths, page ids and masks. The kernels are safe without it, so it runs beside their work.

use ferrokern_simt::{Address, Vector, thread};

use super::Problem;
use super::sequences::{Sequence, entry};
use crate::parts::divisor::Divisor;
use crate::parts::faults::{Faults, STARTS, culprits};
use crate::parts::schedule::every;

culprits! {
    op: "Attention";
    QueryStarts: i32 = "query_starts", STARTS;
    KeyStarts: i32 = "key_starts", STARTS;
    KeyLengths: i32 = "key_lengths", "lengths from 0 to the room of a sequence";
    PageTable: i32 = "page_table", "ids of pages in the pool";
    LongKeys: i32 = "key_starts", "sequences no longer than a row of `bias`";
    TreeMask: i32 = "tree_mask", "masks by which each query sees its own key";
    WorkList: i32 = "work_list", "the lengths of this call, which `WorkList::update` gives it";
}

/// How a launch shares the checks among its threads.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Validation {
    /// Threads for each sequence.
    pub team: Divisor<usize>,
    /// Threads for all the sequences. Zero if this launch checks nothing.
    pub members: usize,
    /// The [`Sequence::spans`] that an earlier call made the work list for, or null.
    pub listed_spans: Address,
    /// Where to report.
    pub faults: Faults,
}

impl Problem {
    /// `threads` threads of each block call this, numbered by `thread`.
    pub(super) fn validate(&self, thread: u32, threads: u32) {
        let first = thread::block() as usize * threads as usize + thread as usize;
        for item in every(first, thread::blocks() as usize * threads as usize, self.validation.members) {
            self.validate_as(item);
        }
    }

    /// Makes the checks of one of the [`members`](Validation::members).
    pub(super) fn validate_as(&self, item: usize) {
        let team = self.validation.team;
        let (index, member) = team.div_rem(item);
        let (sequence, team) = (self.sequences.get(index), team.value());
        let (pages, drafts) =
            (self.pages_to_check(&sequence), self.scoring.tree.drafts().min(sequence.queries));
        let own_page = (pages[0] + member as u32) as i32 - (1 + drafts) as i32;
        let suspects =
            if self.has_bad_page(index, own_page, team as u32, pages) { pages[1] - pages[0] } else { 0 };
        // One loop takes the lengths, then the masks, then the pages, so that the code to report is there once.
        for check in every(member, team, (1 + drafts + suspects) as usize).map(|it| it as u32) {
            let fault = match check {
                0 => self.bad_length(&sequence),
                _ if check <= drafts => self.bad_mask(&sequence, check - 1),
                _ => self.bad_page(index, pages[0], check - 1 - drafts),
            };
            if let Some((culprit, value)) = fault {
                self.validation.faults.report(culprit, index, value);
            }
        }
    }

    /// Whether a page from `start` to `end` is bad, of every `step`th from `page`. Several loads are in flight at once, so
    /// that a long sequence does not delay its block.
    fn has_bad_page(&self, index: usize, mut page: i32, step: u32, [start, end]: [u32; 2]) -> bool {
        const BURST: usize = 8;
        let (pages, [start, end], mut is_bad) = (&self.sequences.pages, [start as i32, end as i32], false);
        while start < end && page < end {
            thread::keep_rolled();
            for _ in 0..BURST {
                is_bad |= pages.id(index, page.min(end - 1).max(start) as u32) >= pages.count;
                page = page.saturating_add_unsigned(step);
            }
        }
        is_bad
    }

    /// The first page that a query sees, and the one after the last.
    fn pages_to_check(&self, sequence: &Sequence) -> [u32; 2] {
        let (pages, oldest) = (&self.sequences.pages, self.scoring.visible(sequence, 0)[0]);
        if !pages.table.is_some() || oldest == sequence.keys || sequence.queries == 0 {
            return [0; 2];
        }
        [pages.size.div_rem(oldest).0, pages.size.div_rem(sequence.keys - 1).0 + 1]
    }

    fn bad_length(&self, sequence: &Sequence) -> Option<(Culprit, u32)> {
        let (sequences, index) = (&self.sequences, sequence.index);
        if let Some(offset) = bad_offset(sequences.query_starts, index, sequences.queries, u32::MAX) {
            return Some((Culprit::QueryStarts, offset));
        }
        if let Some(offset) = bad_offset(sequences.key_starts, index, sequences.keys, u32::MAX) {
            return Some((Culprit::KeyStarts, offset));
        }
        if let Some(offset) = bad_offset(sequences.key_starts, index, sequences.keys, sequences.longest) {
            return Some((Culprit::LongKeys, offset));
        }
        let length = if sequences.key_lengths.is_some() { entry(sequences.key_lengths, index) } else { 0 };
        if length > sequences.keys {
            return Some((Culprit::KeyLengths, length));
        }
        if !self.validation.listed_spans.is_some() {
            return None;
        }
        let (listed, own) =
            (self.validation.listed_spans.of::<Vector<i32>>().at(index).load(), sequence.spans());
        let differences = (0..4).fold(0, |bits, i| bits | listed.words[i] ^ own[i]);
        (differences != 0).then_some((Culprit::WorkList, listed.words[3]))
    }

    fn bad_mask(&self, sequence: &Sequence, query: u32) -> Option<(Culprit, u32)> {
        let word = self.scoring.tree.word(sequence, query, query as i32 / 32);
        (word >> (query % 32) & 1 == 0).then_some((Culprit::TreeMask, word))
    }

    /// Only the first of consecutive bad pages is reported, so that one sequence cannot fill the log.
    fn bad_page(&self, index: usize, first: u32, page: u32) -> Option<(Culprit, u32)> {
        let pages = &self.sequences.pages;
        let id = pages.id(index, first + page);
        (id >= pages.count && (page == 0 || pages.id(index, first + page - 1) < pages.count))
            .then_some((Culprit::PageTable, id))
    }
}

/// The offset that makes a packed sequence's span bad, if one does.
fn bad_offset(starts: Address, index: usize, room: u32, longest: u32) -> Option<u32> {
    if !starts.is_some() {
        return None;
    }
    let (start, end) = (entry(starts, index), entry(starts, index + 1));
    (start > end || end > room || end - start > longest).then_some(if start > room { start } else { end })
}
