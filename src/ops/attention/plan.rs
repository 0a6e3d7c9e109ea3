//! Chooses and launches a call's kernels.

use ferrokern_kernels::attention::{self as kernels, Problem, decode, naive, portable, sm90};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_simt::Address;
use ferrokern_simt::tma::TensorSpec;

use super::{Attention, problem};
use crate::ops::axes::stride_of;
use crate::ops::{Launcher, slow_path};
use crate::{Arch, Float, Result, View};

/// The most queries a sequence that the decode kernel takes.
const DECODE_QUERIES: u32 = 8;
/// A split shorter than two steps for each of a block's warps would be all start-up and merging.
const LEAST_SPLIT_KEYS: usize = 128;
/// The same for blocks that share an SM. On an H200, two splits of 256 keys take 10% longer than one of 512.
const LEAST_SHARED_SPLIT_KEYS: usize = 512;

pub fn tuned<T: Float>(op: &Attention<T>, launcher: &mut Launcher, output: View<T, 4>) -> Result<()> {
    let (problem, is_half) = (problem::describe(op, launcher, output), size_of::<T>() == 2);
    let is_aligned =
        [problem.query, problem.key, problem.value, problem.output].iter().all(|heads| heads.aligned);
    if is_half && is_aligned && op.query_starts.is_none() && problem.sequences.queries <= DECODE_QUERIES {
        return decode::<T>(problem, launcher);
    }
    let wants_hopper = is_half && launcher.properties().arch == Arch::Sm90;
    launcher.slow_if(!is_half, &slow_path::EXACT_ATTENTION);
    launcher.slow_if(is_half && !is_aligned, &slow_path::UNALIGNED_HEADS);
    launcher.slow_if(wants_hopper && problem.head_dim <= 32, &slow_path::NARROW_HEADS);
    if wants_hopper && problem.head_dim > 32 {
        let step = sm90::step_keys(problem.head_dim);
        let key_rows = if op.keys.table().is_some() { step.min(op.key.shape()[1] as u32) } else { step };
        let specs = [
            boxes(op.query, sm90::QUERIES),
            boxes(op.key, key_rows),
            boxes(op.value, key_rows),
            boxes(output, sm90::OUTPUT_TOKENS),
        ];
        // The Hopper kernel counts its tiles in 32 bits.
        let most_tiles = (problem.sequences.count + output.shape()[0] * output.shape()[1]) as u128
            * problem.heads.value() as u128;
        if most_tiles < 1 << 31 && specs.iter().all(TensorSpec::is_addressable) {
            return hopper(op, problem, &specs, launcher);
        }
    }
    portable::<T>(problem, launcher)
}

/// The narrowest of `kernels` that fits the head. The last is for heads of up to 256, and each is twice as wide as
/// the one before.
fn for_head_dim<K: Copy, const N: usize>(problem: &Problem, kernels: [K; N]) -> K {
    kernels[(N - 1).saturating_sub((256 / problem.head_dim).ilog2() as usize)]
}

fn portable<T: Float>(problem: Problem, launcher: &mut Launcher) -> Result<()> {
    let kernels = match size_of::<T>() {
        2 => [&kernels::SM80_32, &kernels::SM80_64, &kernels::SM80_128, &kernels::SM80_256],
        _ => [&kernels::FMA_32, &kernels::FMA_64, &kernels::FMA_128, &kernels::FMA_256],
    };
    let (kernel, sequences) = (for_head_dim(&problem, kernels), problem.sequences);
    let tile = portable::tile_queries::<T>(problem.head_dim);
    let query_tiles = if sequences.query_starts.is_some() {
        sequences.slots(tile)
    } else {
        sequences.queries.div_ceil(tile) as usize
    };
    let params = portable::Params { problem, query_tiles: Divisor::<usize>::new(query_tiles), first_tile: 0 };
    launcher.one_block_each::<T, _>(kernel, params.tiles()).try_for_each(|(first_tile, launch)| {
        // SAFETY: the problem describes the checked views, and the kernel checks the indices that it reads.
        unsafe { launcher.launch(launch, &portable::Params { first_tile, ..params }) }
    })
}

fn boxes<T: Float>(view: View<T, 4>, box_rows: u32) -> TensorSpec {
    TensorSpec {
        address: view.address().0,
        sizes: [3, 1, 2, 0].map(|axis| view.shape()[axis] as u64),
        strides: [1, 2, 0].map(|axis| (stride_of(view, axis) * size_of::<T>()) as u64),
        element_bytes: size_of::<T>() as u32,
        box_rows,
        box_atoms: 1,
        tf32: false,
    }
}

fn hopper<T: Float>(
    op: &Attention<T>,
    problem: Problem,
    specs: &[TensorSpec; 4],
    launcher: &mut Launcher,
) -> Result<()> {
    let (sequences, heads) = (problem.sequences, problem.heads.value() as u32);
    let (query_tiles, all_heads, sms) = (
        sequences.queries.div_ceil(sm90::QUERIES),
        sequences.count as u32 * heads,
        launcher.properties().sm_count,
    );
    let is_packed = op.query_starts.is_some();
    // Pairs even out causal work, once there are enough tiles that a block takes several anyway.
    let paired = op.causal && !is_packed && all_heads * query_tiles > sms;
    let jobs_per_head = if paired { query_tiles.div_ceil(2) } else { query_tiles };
    let params = sm90::Params {
        query: launcher.tensor_map(&specs[0])?,
        key: launcher.tensor_map(&specs[1])?,
        value: launcher.tensor_map(&specs[2])?,
        output: launcher.tensor_map(&specs[3])?,
        heads: Divisor::<u32>::new(heads),
        group: Divisor::<u32>::new(problem.group.value() as u32),
        query_tiles,
        jobs_per_head: Divisor::<u32>::new(jobs_per_head),
        jobs: if is_packed {
            sequences.slots(sm90::QUERIES) as u32 * heads
        } else {
            all_heads * jobs_per_head
        },
        keys: sequences.keys,
        diagonal: sequences.keys as i32 - if op.causal { sequences.queries as i32 - 1 } else { 0 },
        scale_log2: problem.scoring.scale_log2,
        paired,
        problem,
    };
    let kernels =
        if sequences.are_ragged() || problem.scoring.adjusted || op.window.is_some() || op.lse.is_some() {
            [&kernels::SM90_GENERAL_64, &kernels::SM90_GENERAL_128, &kernels::SM90_GENERAL_256]
        } else {
            [&kernels::SM90_64, &kernels::SM90_128, &kernels::SM90_256]
        };
    let launch = launcher.blocks::<T, _>(for_head_dim(&problem, kernels), params.jobs.min(sms) as usize);
    // SAFETY: the maps and the problem describe the checked views, and the kernel checks the indices that it reads.
    unsafe { launcher.launch(launch, &params) }
}

fn decode<T: Float>(problem: Problem, launcher: &mut Launcher) -> Result<()> {
    let (sequences, group, divisor) = (problem.sequences, problem.group.value(), Divisor::<usize>::new);
    let mut params = decode::Params {
        problem,
        row_tiles: divisor((sequences.queries as usize * group).div_ceil(decode::ROWS)),
        kv_heads: divisor(problem.heads.value() / group),
        splits: divisor(1),
        partials: Address::NULL,
        first_item: 0,
    };
    // Take as many splits as can run at once. The lengths are on the device, so the choice uses their upper bound.
    let device = launcher.properties();
    let resident = (device.sm_count * (device.shared_bytes_per_block / decode::SHARED_BYTES).max(1)) as usize;
    let seen = (sequences.keys as usize).min(problem.scoring.behind as usize + DECODE_QUERIES as usize);
    let rows = sequences.count * sequences.queries as usize * problem.heads.value();
    let room =
        device.scratch_bytes() / size_of::<f32>() / decode::partial_len(problem.head_dim) as usize / rows;
    let most = |blocks: usize, keys: usize| (blocks / params.items()).min(seen / keys);
    let splits = most(device.sm_count as usize, LEAST_SPLIT_KEYS)
        .max(most(resident, LEAST_SHARED_SPLIT_KEYS))
        .min(room);
    if splits > 1 {
        (params.splits, params.partials) = (divisor(splits), launcher.scratch());
    }
    let kernel = for_head_dim(&problem, [&kernels::DECODE_64, &kernels::DECODE_128, &kernels::DECODE_256]);
    for (first_item, launch) in launcher.one_block_each::<T, _>(kernel, params.items()) {
        // SAFETY: the problem describes the checked views, the kernel checks the indices that it reads, and the
        // partial results fit the scratch memory.
        unsafe { launcher.launch(launch, &decode::Params { first_item, ..params }) }?;
    }
    if splits > 1 {
        let combine = decode::CombineParams::new(&params);
        // SAFETY: as above.
        unsafe {
            launcher.launch(launcher.threads::<T, _>(&kernels::DECODE_COMBINE, combine.threads()), &combine)
        }?;
    }
    Ok(())
}

/// Three kernels, with the whole score matrix in memory between them.
pub fn naive<T: Float>(op: &Attention<T>, launcher: &mut Launcher, output: View<T, 4>) -> Result<()> {
    let ([batches, queries, heads, dim], keys) = (output.shape(), op.key_room());
    let rows = batches * queries * heads;
    let params = naive::Params {
        problem: problem::describe(op, launcher, output),
        scores: launcher.temporary(&[rows, keys])?,
        rows,
        queries: Divisor::<usize>::new(queries),
        keys: Divisor::<usize>::new(keys),
        head_dim: Divisor::<usize>::new(dim),
    };
    // SAFETY: the problem describes the checked views, the kernels check the indices that they read, and the
    // temporary holds every score.
    unsafe {
        launcher.launch(launcher.threads::<T, _>(&kernels::NAIVE_SCORES, rows * keys), &params)?;
        launcher.launch(launcher.threads::<f32, _>(&kernels::NAIVE_SOFTMAX, rows), &params)?;
        launcher.launch(launcher.threads::<T, _>(&kernels::NAIVE_PV, output.len()), &params)
    }
}
