//! Tree masks over draft tokens.

use ferrokern::{Attention, Float, Op, bf16, f16};

use super::PACKED;
use super::options::assert_close;
use crate::support::{Outcome, Rig, Suite, floats};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, a_draft_sees_its_ancestors);
    suite.add("bad_masks", bad_masks);
}

/// Draft `i` of a binary tree has the parent `(i - 1) / 2`. Scores are equal, so the output is the mean value of the
/// keys that a draft would see if its branch were the whole sequence.
fn a_draft_sees_its_ancestors<T: Float>(rig: &Rig) -> Outcome {
    let branch = |draft: usize| std::iter::successors(Some(draft), |&draft| Some(draft.checked_sub(1)? / 2));
    let value = |key: usize| (key % 23) as f32 / 16.0;
    for (drafts, cached, window) in
        [(7, 12, usize::MAX), (7, 12, 5), (40, 120, usize::MAX), (40, 120, 9), (40, 0, 2)]
    {
        let (shape, keys) = ([1, drafts, 2, 64], cached + drafts);
        let masks = (0..drafts).map(|draft| branch(draft).fold(0u64, |mask, ancestor| mask | 1 << ancestor));
        let masks = Vec::from_iter(masks.flat_map(|mask| [mask as i32, (mask >> 32) as i32]));
        let (q, masks) = (rig.constant::<T, 4>(shape, 0.0), rig.stream.upload(&masks, [1, drafts, 2])?);
        let kv = rig.tensor([1, keys, 1, 64], PACKED, |i| value(i / 64));
        let output = floats(&rig.check(
            &Attention::new(&q, &kv, &kv).tree_mask(&masks).window(window),
            shape,
            PACKED,
        )?);
        let mean = |draft| {
            let seen = branch(draft).map(|ancestor| cached + ancestor).chain((0..cached).rev()).take(window);
            seen.clone().map(value).sum::<f32>() / seen.count() as f32
        };
        assert_close(
            &Vec::from_iter(output.into_iter().step_by(128)),
            &Vec::from_iter((0..drafts).map(mean)),
            0.004,
        );
    }
    Ok(())
}

fn bad_masks(rig: &Rig) -> Outcome {
    let (shape, slopes) = ([2, 3, 1, 64], rig.constant([1], 1.0));
    let (x, masks) = (rig.constant::<f32, 4>(shape, 1.0), rig.stream.upload(&[1, 3, 5, 1, 3, 3], [2, 3, 1])?);
    let op = Attention::new(&x, &x, &x);
    rig.names_rows(op.tree_mask(&masks), shape, &[("tree_mask", 1, 3.0)])?;
    assert!(op.tree_mask(&masks).reference(&rig.stream, &x).is_err());
    rig.refuses(&op.tree_mask(masks.view().slice(1, ..2)?), shape, "Shape", &["`tree_mask`", "[2, 3, 1]"])?;
    rig.refuses(&op.tree_mask(masks.view().slice(2, ..0)?), shape, "Shape", &["`tree_mask`", "[2, 3, 0]"])?;
    rig.refuses(&op.tree_mask(&masks).alibi(&slopes), shape, "Value", &["`slopes`", "tree mask"])
}
