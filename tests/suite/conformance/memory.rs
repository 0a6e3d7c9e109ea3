//! Loads, stores and `cp.async`.

use bytemuck::{cast_slice, cast_slice_mut};
use ferrokern_kernels::conformance::memory::{COPIED_ROWS, GROUPS, ROW_BYTES};
use ferrokern_kernels::conformance::{ACCESSES, ATOMICS, COPIES, MARKER};

use super::{UNTOUCHED, random_words, require_words, run};
use crate::support::{Outcome, Rig, Suite};

pub fn register(suite: &mut Suite) {
    suite.add("accesses_of_each_size", accesses_of_each_size);
    suite.add("atomic_adds_give_each_thread_a_place", atomic_adds_give_each_thread_a_place);
    suite.add("cp_async_copies_zeroes_or_skips", cp_async_copies_zeroes_or_skips);
}

const ROW_WORDS: usize = ROW_BYTES / 4;

fn accesses_of_each_size(rig: &Rig) -> Outcome {
    let input = random_words(rig, ROW_WORDS);
    let mut expected = vec![UNTOUCHED; 7 * ROW_WORDS];
    for (row, size) in
        cast_slice_mut::<_, u8>(&mut expected).chunks_mut(ROW_BYTES).zip([1, 2, 4, 8, 16, 16, 4])
    {
        let values = cast_slice::<_, u8>(&input).chunks(size).take(32);
        row.chunks_mut(size).zip(values.rev()).for_each(|(target, value)| target.copy_from_slice(value));
    }
    require_words("sizes", &run::<u32>(rig, &ACCESSES, 1, &input, expected.len())?, &expected, ROW_WORDS)
}

fn atomic_adds_give_each_thread_a_place(rig: &Rig) -> Outcome {
    const THREADS: u32 = 20 * 32;
    let output = run::<u32>(rig, &ATOMICS, THREADS / 32, &[UNTOUCHED], 2 + 2 * THREADS as usize)?;
    assert_eq!(output[0], UNTOUCHED.wrapping_add(THREADS));
    let mut numbers = output[2..].as_chunks().0.to_vec();
    numbers.sort();
    assert_eq!(numbers, Vec::from_iter((1..=THREADS).map(|number| [number; 2])));
    Ok(())
}

fn cp_async_copies_zeroes_or_skips(rig: &Rig) -> Outcome {
    let input = random_words(rig, COPIED_ROWS * ROW_WORDS);
    let mut expected = input.clone();
    let (partial, flagged) = expected.split_at_mut(GROUPS * ROW_WORDS);
    for (index, vector) in cast_slice_mut::<_, u8>(partial).chunks_mut(16).enumerate() {
        vector[index % 17..].fill(0);
    }
    // Where the flag is false, `start_word` writes zero and `start_if` nothing.
    for (row, (words, left)) in
        flagged.chunks_mut(ROW_WORDS).zip([(1, 0), (1, MARKER), (2, MARKER), (4, MARKER)])
    {
        row.chunks_mut(words).skip(1).step_by(3).for_each(|value| value.fill(left));
    }
    require_words("vectors", &run::<u32>(rig, &COPIES, 1, &input, expected.len())?, &expected, 4)
}
