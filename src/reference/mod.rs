//! An op's result in `f64`, and how far from it a kernel may be.

mod comparison;

use std::collections::BTreeSet;
use std::fmt;

pub use comparison::Comparison;

use crate::error::Argument;
use crate::{Element, Result, Stream, View};

/// The relative error of one rounding to `f32`.
pub(crate) const F32_ROUNDING: f64 = 1.0 / (1 << 24) as f64;

/// The share of their magnitudes by which an `f32` sum of `terms` may be off.
pub(crate) fn sum_error(terms: usize) -> f64 {
    4.0 * (terms as f64).sqrt() * F32_ROUNDING
}

/// Above this many operations, a comparison checks a sample of the rows.
const LARGEST_CHECKED_WHOLE: f64 = 1e9;
const SEEDED_ROWS: u64 = 128;

/// One element of a result.
#[derive(Clone, Copy)]
pub(crate) struct Expected {
    pub value: f64,
    /// The error that arithmetic may add, before the result is rounded to the output's type.
    pub slack: f64,
}

/// What an element may be off by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tolerance {
    None,
    /// Its own slack alone, as for an index that a near tie may change.
    SlackAlone,
    /// A unit in the last place, and its own slack.
    OwnSlack,
}

/// What an op should give, from [`Op::reference`](crate::Op::reference). Rows are computed when asked for.
pub struct Reference {
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// Arithmetic operations for each element.
    pub(crate) work: usize,
    /// Rows at each end that a sample must have, to cover the edge tiles.
    pub(crate) edge_rows: usize,
    pub(crate) tolerance: Tolerance,
    pub(crate) compute: Box<Rows>,
}

/// Computes each of a few rows.
type Rows = dyn Fn(&[usize]) -> Vec<Vec<Expected>> + Send + Sync;

impl Reference {
    /// A reference for an output of `shape`, whose elements each take a few operations.
    pub(crate) fn new(shape: &[usize], row: impl Fn(usize) -> Vec<Expected> + Send + Sync + 'static) -> Self {
        Self::by_groups(shape, move |rows| rows.iter().map(|&index| row(index)).collect())
    }

    /// [`new`](Self::new), for an op whose rows are cheaper together.
    pub(crate) fn by_groups(
        shape: &[usize],
        compute: impl Fn(&[usize]) -> Vec<Vec<Expected>> + Send + Sync + 'static,
    ) -> Self {
        let (&columns, leading) = shape.split_last().expect("a tensor has an axis");
        let rows = if columns == 0 { 0 } else { leading.iter().product() };
        Self {
            rows,
            columns,
            work: 1,
            edge_rows: 128,
            tolerance: Tolerance::OwnSlack,
            compute: Box::new(compute),
        }
    }

    /// Every element, row-major.
    pub fn values(&self) -> Vec<f64> {
        let rows: Vec<usize> = (0..self.rows).collect();
        self.map_rows(&rows, |_, expected| expected.iter().map(|element| element.value).collect::<Vec<_>>())
            .concat()
    }

    /// Holds `actual`, the downloaded output, against the reference, element by element.
    ///
    /// Each op's documentation gives its tolerance. A NaN on only one side fails. Above 10⁹ operations, only
    /// the rows at both ends, a seeded sample, and a sample of those that are not finite are compared.
    ///
    /// # Errors
    /// If `actual` has the wrong length.
    pub fn compare<T: Element>(&self, actual: &[T]) -> Result<Comparison> {
        let shape = [self.rows, self.columns];
        Argument("Reference::compare", "actual").require_shape(
            &[actual.len()],
            &[self.rows * self.columns],
            ("output", &shape),
        )?;
        let rows = self.rows_to_check(actual);
        let judge = |row: usize, expected: Vec<Expected>| {
            let elements = (row * self.columns..).zip(expected).map(|(index, expected)| {
                let allowed = match self.tolerance {
                    Tolerance::None => 0.0,
                    Tolerance::SlackAlone => finite_or_zero(expected.slack),
                    Tolerance::OwnSlack => T::last_place(expected.value) + finite_or_zero(expected.slack),
                };
                Comparison::of_one::<T>(index, actual[index].widen(), expected.value, allowed)
            });
            elements.fold(Comparison::default(), Comparison::merge)
        };
        let verdicts = self.map_rows(&rows, judge);
        Ok(verdicts.into_iter().fold(Comparison::default(), Comparison::merge))
    }

    fn rows_to_check<T: Element>(&self, actual: &[T]) -> Vec<usize> {
        if actual.len() as f64 * self.work as f64 <= LARGEST_CHECKED_WHOLE {
            return (0..self.rows).collect();
        }
        let edge = self.edge_rows.min(self.rows);
        // Steps of the golden ratio spread evenly, and line up with no tile size.
        let seeded = (1..=SEEDED_ROWS).map(|i| {
            ((u128::from(i.wrapping_mul(0x9e37_79b9_7f4a_7c15)) * self.rows as u128) >> 64) as usize
        });
        let is_suspect =
            |row: &usize| actual[row * self.columns..][..self.columns].iter().any(|x| !x.widen().is_finite());
        let suspects = (0..self.rows).filter(is_suspect).take(SEEDED_ROWS as usize);
        let rows: BTreeSet<usize> =
            (0..edge).chain(self.rows - edge..self.rows).chain(seeded).chain(suspects).collect();
        rows.into_iter().collect()
    }

    /// Computes `rows` on all cores.
    fn map_rows<U: Send>(&self, rows: &[usize], map: impl Fn(usize, Vec<Expected>) -> U + Sync) -> Vec<U> {
        let operations = rows.len().saturating_mul(self.columns).saturating_mul(self.work);
        crate::parallel::map_groups(rows, operations, |group| {
            group.iter().zip((self.compute)(group)).map(|(&row, expected)| map(row, expected)).collect()
        })
    }
}

impl fmt::Debug for Reference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Reference")
            .field("rows", &self.rows)
            .field("columns", &self.columns)
            .finish_non_exhaustive()
    }
}

fn finite_or_zero(slack: f64) -> f64 {
    if slack.is_finite() { slack } else { 0.0 }
}

/// An input's elements, row-major. `f32` holds every float and quantized value exactly.
pub(crate) fn fetch<T: Element, const R: usize>(stream: &Stream, view: View<T, R>) -> Result<Vec<f32>> {
    Ok(stream.download(view)?.into_iter().map(|element| element.widen() as f32).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::f16;

    fn accepts(expected: f64, actual: f32) -> bool {
        let reference = Reference::new(&[1], move |_| vec![Expected { value: expected, slack: 0.0 }]);
        reference.compare(&[f16::from_f32(actual)]).unwrap().passed()
    }

    #[test]
    fn one_unit_in_the_last_place_passes_and_two_fail() {
        assert!(accepts(1.0, 1.0 + 1.0 / 1024.0) && !accepts(1.0, 1.0 + 2.0 / 1024.0));
        assert!(accepts(0.0, 6e-8) && !accepts(0.0, 1.2e-7));
    }

    #[test]
    fn nan_and_infinity_must_be_on_both_sides() {
        assert!(
            accepts(f64::NAN, f32::NAN)
                && accepts(f64::INFINITY, f32::INFINITY)
                && accepts(-7e4, f32::NEG_INFINITY)
        );
        for (expected, actual) in [
            (1.0, f32::NAN),
            (f64::NAN, 1.0),
            (f64::NAN, f32::INFINITY),
            (6e4, f32::INFINITY),
            (7e4, f32::NEG_INFINITY),
            (f64::INFINITY, 65504.0),
        ] {
            assert!(!accepts(expected, actual), "{actual} for {expected}");
        }
    }

    #[test]
    fn a_sample_has_the_edges_and_any_unwritten_row() {
        let reference = Reference {
            work: 1 << 30,
            ..Reference::new(&[100_000, 1], |_| vec![Expected { value: 0.0, slack: 0.0 }])
        };
        assert!(reference.compare(&vec![0f32; 100_000]).unwrap().checked < 400);
        for (row, wrong) in [(127, 1.0), (99_900, 1.0), (54_321, f32::NAN)] {
            let mut actual = vec![0f32; 100_000];
            actual[row] = wrong;
            assert!(!reference.compare(&actual).unwrap().passed(), "row {row}");
        }
    }
}
