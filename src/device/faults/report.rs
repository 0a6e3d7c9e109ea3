//! Bad rows, and the error that names them.

use std::collections::HashSet;

use ferrokern_kernels::parts::faults::{CAPACITY, Checked, Record};
use ferrokern_simt::ScalarKind;

use crate::error::Argument;
use crate::{BadArgument, Error, Result};

/// An entry of a tensor that a kernel refused, such as a token id outside its table.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct BadRow {
    /// The op.
    pub op: &'static str,
    /// The argument that holds the entry.
    pub argument: &'static str,
    /// Its index along that argument's first axis. For offsets, it is the sequence that they bound.
    pub row: usize,
    /// The entry, which is an `i32` or an `f32`. For a row without a finite logit, it is the largest one.
    pub value: f64,
}

/// What one or more launches have reported.
#[derive(Default)]
pub struct Report {
    listed: Vec<Record>,
    /// Set if the log had no room for some rows.
    unlisted: Option<&'static Checked>,
    /// Set if a collective was cut short. Bad rows may then come of its garbage, so this goes first.
    lost: Option<Box<Error>>,
}

impl Report {
    pub fn is_empty(&self) -> bool {
        self.listed.is_empty() && self.unlisted.is_none() && self.lost.is_none()
    }

    /// How many rows it lists.
    pub(super) fn len(&self) -> usize {
        self.listed.len()
    }

    /// The argument of its first row.
    pub(super) fn culprit(&self) -> Option<&'static Checked> {
        self.listed.first().map(|record| record.culprit).or(self.unlisted)
    }

    pub(super) fn list(&mut self, record: Record) {
        self.listed.push(record);
    }

    pub(super) fn note_unlisted(&mut self, culprit: &'static Checked) {
        self.unlisted = Some(culprit);
    }

    pub(super) fn note_lost(&mut self, error: &Error) {
        self.lost.get_or_insert_with(|| Box::new(error.clone()));
    }

    /// Adds the report of one launch. Its threads wrote in any order, so its rows are sorted.
    pub(super) fn append(&mut self, mut launch: Report) {
        launch.listed.sort_by_key(|record| (record.row, record.culprit.code, record.value));
        self.listed.append(&mut launch.listed);
        self.unlisted = self.unlisted.or(launch.unlisted);
    }

    /// Each row once, though the launches of many layers may have met it.
    fn rows(&self) -> Vec<BadRow> {
        let mut seen = HashSet::new();
        let distinct = self.listed.iter().filter(|it| seen.insert((it.culprit.code, it.row, it.value)));
        let bad_row = |&Record { culprit, row, value, .. }: &Record| {
            let &Checked { op, argument, entries, .. } = culprit;
            let value =
                if entries == ScalarKind::F32 { f32::from_bits(value).into() } else { (value as i32).into() };
            BadRow { op, argument, row, value }
        };
        distinct.map(bad_row).collect()
    }

    /// An error if anything was reported.
    pub fn into_result(self) -> Result<()> {
        if let Some(error) = self.lost {
            return Err(*error);
        }
        let (rows, first) = (self.rows(), self.listed.first());
        let Some(culprit) = self.culprit() else { return Ok(()) };
        let mut got = match first {
            None => "bad entries, or follows a launch that has".to_owned(),
            Some(&Record { row, value, .. }) => {
                let entry = if culprit.entries == ScalarKind::F32 {
                    f32::from_bits(value).to_string()
                } else {
                    (value as i32).to_string()
                };
                format!("the entry {entry} in row {row}")
            }
        };
        if self.unlisted.is_some() {
            got += &format!(" (more than the {CAPACITY} bad rows that can be listed)");
        } else if rows.len() > 1 {
            got += &format!(" (the first of {} bad rows)", rows.len());
        }
        let argument = Argument(culprit.op, culprit.argument);
        Err(Error::Index(BadArgument { rows: Some(rows.into()), ..argument.has(got, culprit.expected) }))
    }

    /// All the bad rows, or an error if some are not known.
    pub fn into_rows(self) -> Result<Vec<BadRow>> {
        if self.unlisted.is_none() && self.lost.is_none() {
            Ok(self.rows())
        } else {
            self.into_result().map(|()| Vec::new())
        }
    }
}
