//! Indices, barriers, shuffles, convergence and dependent launch.

use ferrokern::Stream;
use ferrokern::conformance::{self, Words};
use ferrokern_kernels::conformance::barriers::{ROUNDS, ROWS};
use ferrokern_kernels::conformance::threads::{LINK_STEPS, scramble};
use ferrokern_kernels::conformance::{BARRIERS, Buffers, CHAIN, CONVERGENCE, THREADS};

use super::{UNTOUCHED, random_words, require_words, run};
use crate::support::{Outcome, Place, Rig, Suite};

pub fn register(suite: &mut Suite) {
    suite.add("indices_barriers_and_shuffles", indices_barriers_and_shuffles);
    suite.add("collectives_between_branches", collectives_between_branches);
    suite.add_where("collectives_are_compiled_once", |place| !place.on_gpu, collectives_are_compiled_once);
    suite.add("dependent_launches_see_their_inputs", dependent_launches_see_their_inputs);
    suite.add_where("mbarriers_clusters_and_elections", Place::hopper, mbarriers_clusters_and_elections);
}

fn indices_barriers_and_shuffles(rig: &Rig) -> Outcome {
    let input = random_words(rig, 3 * 128);
    let record = |(block, thread): (u32, u32)| {
        let (warp, lane) = (thread / 32, thread % 32);
        let of = |warp: u32, lane: u32| input[(128 * block + 32 * warp + lane) as usize];
        let indices = [thread, block, 3, lane, warp];
        let barriers = [
            of(warp, 31 - lane),
            of(3 - warp, 31 - lane),
            of(warp ^ 1, lane),
            of(warp % 2, lane),
            of(warp ^ 2, lane),
        ];
        let shuffles = [(7 * lane + 3) % 32, lane ^ 1, lane ^ 22].map(|source| of(warp, source));
        let votes = (0..32).map(|lane| (of(warp, lane) % 2) << lane).sum();
        let counts = [2, 3].map(|divisor| (0..128).map(|it| u32::from(of(0, it) % divisor == 1)).sum());
        [
            &indices[..],
            &barriers,
            &shuffles,
            &[votes, (0..32).map(|lane| of(warp, lane)).max().unwrap()],
            &counts,
        ]
        .concat()
    };
    let expected: Vec<u32> = (0..3 * 128).map(|index| (index / 128, index % 128)).flat_map(record).collect();
    require_words("threads", &run::<u32>(rig, &THREADS, 3, &input, expected.len())?, &expected, 17)
}

fn collectives_between_branches(rig: &Rig) -> Outcome {
    let input = random_words(rig, 4 * 128);
    let record = |thread: usize| {
        let (warp, lane) = (thread / 32, thread % 32);
        let flag = if lane == 0 { 1 } else { UNTOUCHED };
        // The rows of the first matrix are eight vectors in a row, so lane `l` gets the `l`th of their words.
        [input[4 * (32 * warp + 5)], input[128 * (warp ^ 1) + lane], flag, flag, flag, flag]
    };
    let expected: Vec<u32> = (0..128).flat_map(record).collect();
    require_words("threads", &run::<u32>(rig, &CONVERGENCE, 1, &input, expected.len())?, &expected, 6)
}

/// Lanes at different copies of an aligned instruction are undefined behaviour, which a GPU may get away
/// with. Counting the copies never does, and needs no GPU.
fn collectives_are_compiled_once(rig: &Rig) -> Outcome {
    let ptx = conformance::ptx(rig.arch, "probe_convergence_u32");
    for instruction in ["shfl.sync", "bar.sync", "ldmatrix.sync"] {
        assert_eq!(ptx.matches(instruction).count(), 1, "copies of {instruction}");
    }
    Ok(())
}

fn dependent_launches_see_their_inputs(rig: &Rig) -> Outcome {
    const BLOCKS: u32 = 3;
    const LINKS: usize = 16;
    let mut expected = random_words(rig, 32 * BLOCKS as usize);
    let buffers = [Words::upload(&rig.stream, &expected)?, Words::upload(&rig.stream, &expected)?];
    let queue = |stream: &Stream| {
        (0..LINKS).try_for_each(|link| {
            let (input, output) = (&buffers[link % 2], &buffers[1 - link % 2]);
            let params = Buffers { input: input.address(), output: output.address() };
            // SAFETY: both buffers have a word for each thread.
            unsafe { conformance::launch::<u32, _>(stream, &CHAIN, BLOCKS, &params, &[input], output) }
        })
    };
    let mut check = |what: &str| {
        expected.rotate_left(32 * (LINKS % BLOCKS as usize));
        for word in &mut expected {
            *word = (0..LINKS as u32 * LINK_STEPS).fold(*word, |word, _| scramble(word));
        }
        require_words(what, &buffers[0].download(&rig.stream)?, &expected, 32)
    };
    queue(&rig.stream)?;
    check("launched one by one")?;
    rig.stream.capture(queue)?.replay()?;
    check("replayed from a graph")
}

fn mbarriers_clusters_and_elections(rig: &Rig) -> Outcome {
    let input = random_words(rig, 4 * 32 * ROWS as usize);
    let passed = |block: u32, round: u32| input[32 * (block * ROWS + round) as usize..][..32].iter().rev();
    let mut expected = Vec::new();
    for block in 0..4 {
        expected.extend((0..ROUNDS).flat_map(|round| passed(block, round)));
        expected.extend([2 + block % 2; 32]);
        expected.extend(passed(block ^ 1, 0));
        expected.extend((0..64).map(|thread| u32::from(thread % 32 == 31)));
        expected.extend((0..4).flat_map(|round| passed(block ^ 1, round)));
    }
    let mut got = run::<u32>(rig, &BARRIERS, 4, &input, expected.len())?;
    // The manual does not say which lane is elected.
    for block in got.chunks_mut(32 * ROWS as usize) {
        block.chunks_mut(32).skip(ROUNDS as usize + 2).take(2).for_each(<[u32]>::sort_unstable);
    }
    require_words("rows", &got, &expected, 32)
}
