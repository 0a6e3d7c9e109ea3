//! The reports that no call has returned yet, in bounded memory.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use ferrokern_kernels::parts::faults::Checked;

use super::report::Report;

/// The most rows and launches that are kept, which take some tens of megabytes. Only a program that keeps making
/// faults, and neither reads their results nor synchronises, comes near it.
const MOST_ITEMS: usize = 1 << 18;

#[derive(Default)]
pub(super) struct Unreturned {
    by_ticket: BTreeMap<u64, Report>,
    /// The rows in all of them.
    rows: usize,
    /// The span of the oldest reports, which made room for others, and an argument that one of them named.
    evicted: Option<(RangeInclusive<u64>, &'static Checked)>,
}

pub(super) fn overlap(a: &RangeInclusive<u64>, b: &RangeInclusive<u64>) -> bool {
    a.start() <= b.end() && b.start() <= a.end()
}

impl Unreturned {
    pub fn is_empty(&self) -> bool {
        self.by_ticket.is_empty() && self.evicted.is_none()
    }

    pub fn has_any(&self, tickets: RangeInclusive<u64>) -> bool {
        self.evicted.as_ref().is_some_and(|(span, _)| overlap(span, &tickets))
            || self.by_ticket.range(tickets).next().is_some()
    }

    /// Has `change` add to the report of `ticket`.
    pub fn update(&mut self, ticket: u64, change: impl FnOnce(&mut Report)) {
        let report = self.by_ticket.entry(ticket).or_default();
        self.rows -= report.len();
        change(report);
        self.rows += report.len();
        while self.rows + self.by_ticket.len() > MOST_ITEMS
            && let Some((ticket, oldest)) = self.by_ticket.pop_first()
        {
            self.rows -= oldest.len();
            let (first, last) = self.evicted.take().map_or((ticket, ticket), |(span, _)| span.into_inner());
            self.evicted = oldest.culprit().map(|culprit| (first.min(ticket)..=last.max(ticket), culprit));
        }
    }

    /// Moves the reports of `tickets` into `report`. The evicted ones fail every read until one covers them all.
    pub fn take(&mut self, tickets: RangeInclusive<u64>, report: &mut Report) {
        if let Some((span, culprit)) = self.evicted.clone().filter(|(span, _)| overlap(span, &tickets)) {
            report.note_unlisted(culprit);
            self.evicted.take_if(|_| tickets.contains(span.start()) && tickets.contains(span.end()));
        }
        for (_, taken) in self.by_ticket.extract_if(tickets, |_, _| true) {
            self.rows -= taken.len();
            report.append(taken);
        }
    }
}

#[cfg(test)]
mod tests {
    use ferrokern_kernels::parts::faults::Record;

    use super::*;

    #[test]
    fn the_oldest_reports_lose_their_rows_but_not_their_error() {
        let (mut all, last) = (Unreturned::default(), MOST_ITEMS as u64);
        let culprit = ferrokern_kernels::checked_arguments().next().unwrap();
        for ticket in 1..=last {
            all.update(ticket, |it| it.list(Record { ticket: 0, culprit, row: 3, value: 9 }));
        }
        assert_eq!(all.by_ticket.len(), MOST_ITEMS / 2);
        let mut rows_of = |tickets| {
            let mut report = Report::default();
            all.take(tickets, &mut report);
            report.into_rows().ok().map(|rows| rows.len())
        };
        let taken = [last..=last, 1..=1, 2..=2, 0..=last, 0..=last].map(&mut rows_of);
        assert_eq!(taken, [Some(1), None, None, None, Some(0)]);
    }
}
