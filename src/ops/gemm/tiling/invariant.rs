//! The one split of K that a weight gets under batch invariance, whatever the rows of its input.

use super::shape::{Deferral, Shape, TALLEST_TILE};
use super::{cache, cheapest, weight_only};

/// The splits that are tried. Those between them differ little, and would delay a weight's first launch.
const SPLITS: [u32; 8] = [1, 2, 3, 4, 6, 8, 12, 16];
/// The batches that a split should serve: three of decode steps, which gain from splitting, and a prefill, which loses.
const ROWS: [usize; 4] = [1, 16, 64, 1024];

/// `one_row` is the product of one aligned row. The scratch memory holds the splits of [`TALLEST_TILE`] rows.
pub fn splits(one_row: &Shape) -> u32 {
    // These follow the output's alignment, which may differ from batch to batch.
    let one_row = &Shape { has_plain_boxes: false, deferral: Deferral::None, ..*one_row };
    let scratch_bytes = one_row.scratch_bytes / TALLEST_TILE;
    if one_row.format.has_weight() {
        return weight_only::tiling(&Shape { scratch_bytes, ..*one_row }).splits;
    }
    // No call has zero rows, so this key is no other's.
    let choice = cache::get_or_insert_with(&Shape { rows: 0, ..*one_row }, || {
        let costed = SPLITS.into_iter().filter_map(|splits| {
            let (mut product, mut tiling) = (1.0, None);
            for rows in ROWS {
                let fixed_splits = Some(splits);
                let best =
                    cheapest(&Shape { rows, scratch_bytes: rows * scratch_bytes, fixed_splits, ..*one_row })?;
                (product, tiling) = (product * best.0, Some(best.1));
            }
            Some((product, tiling?))
        });
        // The least product of the times is the least geometric mean of the slowdowns.
        costed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("an unsplit tile of 64 × 128 always fits").1
    });
    choice.splits
}
