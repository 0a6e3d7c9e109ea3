//! The collectives that an abort has cut short. What they wrote is garbage, so every read of it fails.

use std::ops::RangeInclusive;

use super::report::Report;
use super::unreturned::overlap;
use crate::Error;

#[derive(Default)]
pub(super) struct Lost(Vec<Loss>);

struct Loss {
    tickets: RangeInclusive<u64>,
    error: Error,
    is_returned: bool,
}

impl Lost {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_any(&self, tickets: &RangeInclusive<u64>) -> bool {
        self.0.iter().any(|loss| overlap(&loss.tickets, tickets))
    }

    pub fn add(&mut self, tickets: RangeInclusive<u64>, error: Error) {
        self.0.push(Loss { tickets, error, is_returned: false });
    }

    /// Notes those of `tickets` in `report`. Unless it `repeats`, that leaves out what a call has returned.
    pub fn report(&mut self, tickets: &RangeInclusive<u64>, repeats: bool, report: &mut Report) {
        for loss in
            self.0.iter_mut().filter(|it| overlap(&it.tickets, tickets) && (repeats || !it.is_returned))
        {
            loss.is_returned = true;
            report.note_lost(&loss.error);
        }
    }
}
