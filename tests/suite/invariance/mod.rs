//! Under batch invariance, a row gets the same bits alone, in any part of its batch, and in the whole.

mod products;
mod rows;

use std::ops::Range;

use ferrokern::{Element, ViewMut};

use crate::support::{Outcome, Placement, Rig, Suite, bits};

const PACKED: Placement = Placement::PACKED;

pub fn register(suite: &mut Suite) {
    products::register(suite);
    rows::register(suite);
}

/// Runs `call` on all the rows of an output of `shape`, and then on parts of them. Each part must get the same bits.
///
/// The parts start at rows of every parity, and their sizes lie on both sides of each height of tile.
#[track_caller]
pub fn assert_invariant<T: Element>(
    rig: &Rig,
    [rows, columns]: [usize; 2],
    call: impl Fn(Range<usize>, ViewMut<T, 2>) -> ferrokern::Result<()>,
) -> Outcome<Vec<T>> {
    assert!(rig.device.is_batch_invariant());
    let run = |part: Range<usize>, placement| -> Outcome<Vec<T>> {
        let mut output = rig.blank([part.len(), columns], placement);
        call(part, output.view_mut())?;
        output.download(rig)
    };
    let whole = run(0..rows, PACKED)?;
    assert!(whole.iter().any(|element| bits(&[*element]) != bits(&whole[..1])), "the output is constant");
    let parts = [0..1, 1..2, rows - 1..rows, 2..5, 3..20, 8..48, 5..70, 64..264, 11..1111];
    for part in parts.into_iter().filter(|part| part.end <= rows) {
        let expected = &whole[part.start * columns..part.end * columns];
        assert!(
            bits(&run(part.clone(), PACKED)?) == bits(expected),
            "rows {part:?} of {rows} × {columns} differ"
        );
    }
    Ok(whole)
}
