use std::f64::consts::LOG2_E;

use ferrokern_kernels::attention::{
    FMA_32, FMA_64, FMA_128, Heads, NAIVE_MIX, NAIVE_SCORES, NAIVE_SOFTMAX, NaiveParams, Problem, SM80_32,
    SM80_64, SM80_128, SM90_64, SM90_128, portable, sm90,
};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_simt::tma::TensorSpec;

use super::Attention;
use crate::ops::Launcher;
use crate::ops::axes::{is_aligned, stride_of};
use crate::{Arch, Float, Result, View};

fn problem<T: Float>(op: &Attention<T>, output: View<T, 4>) -> Problem {
    let [query, key, value, output] = [op.query, op.key, op.value, output].map(|view| {
        let (address, strides @ [batch_stride, token_stride, head_stride]) =
            (view.address(), [0, 1, 2].map(|axis| stride_of(view, axis)));
        Heads {
            address,
            length: view.shape()[1],
            batch_stride,
            token_stride,
            head_stride,
            aligned: is_aligned::<T>(address, strides),
        }
    });
    let [batches, _, heads, head_dim] = op.query.shape();
    Problem {
        query,
        key,
        value,
        output,
        batches,
        heads: Divisor::<usize>::new(heads),
        group: Divisor::<usize>::new(heads / op.key.shape()[2]),
        head_dim: head_dim as u32,
        scale_log2: (op.effective_scale() * LOG2_E) as f32,
        causal: op.causal,
    }
}

pub fn tuned<T: Float>(op: &Attention<T>, launcher: &mut Launcher, output: View<T, 4>) -> Result<()> {
    let (problem, is_half) = (problem(op, output), size_of::<T>() == 2);
    let specs = [
        boxes(op.query, sm90::TOKENS),
        boxes(op.key, sm90::TOKENS),
        boxes(op.value, sm90::TOKENS),
        boxes(output, sm90::OUTPUT_TOKENS),
    ];
    // The Hopper kernel counts its tiles in 32 bits.
    let fits_hopper = is_half
        && problem.head_dim >= 64
        && output.len() < 1 << 36
        && specs.iter().all(TensorSpec::is_addressable);
    if launcher.properties().arch == Arch::Sm90 && fits_hopper {
        return hopper::<T>(&problem, &specs, launcher);
    }
    let kernels = if is_half { [&SM80_32, &SM80_64, &SM80_128] } else { [&FMA_32, &FMA_64, &FMA_128] };
    let params = portable::Params {
        problem,
        query_tiles: Divisor::<usize>::new(problem.query.length.div_ceil(portable::QUERIES)),
    };
    let launch = launcher.blocks::<T, _>(kernels[(problem.head_dim / 32).ilog2() as usize], params.tiles());
    // SAFETY: the problem describes the checked views.
    unsafe { launcher.launch(launch, &params) }
}

fn boxes<T: Float>(view: View<T, 4>, box_rows: u32) -> TensorSpec {
    TensorSpec {
        address: view.address().0,
        sizes: [3, 1, 2, 0].map(|axis| view.shape()[axis] as u64),
        strides: [1, 2, 0].map(|axis| (stride_of(view, axis) * size_of::<T>()) as u64),
        element_bytes: size_of::<T>() as u32,
        box_rows,
        box_slabs: 1,
        tf32: false,
    }
}

fn hopper<T: Float>(problem: &Problem, specs: &[TensorSpec; 4], launcher: &mut Launcher) -> Result<()> {
    let (queries, keys, heads) =
        (problem.query.length as u32, problem.key.length as u32, problem.heads.value() as u32);
    let (query_tiles, all_heads, sms) =
        (queries.div_ceil(sm90::TOKENS), problem.batches as u32 * heads, launcher.properties().sm_count);
    // Pairs even out causal work, once there are enough tiles that a block takes several anyway.
    let paired = problem.causal && all_heads * query_tiles > sms;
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
        jobs: all_heads * jobs_per_head,
        keys,
        diagonal: keys as i32 - if problem.causal { queries as i32 - 1 } else { 0 },
        scale_log2: problem.scale_log2,
        paired,
    };
    let kernel = if problem.head_dim == 64 { &SM90_64 } else { &SM90_128 };
    // SAFETY: the maps describe the checked views.
    unsafe { launcher.launch(launcher.blocks::<T, _>(kernel, params.jobs.min(sms) as usize), &params) }
}

/// Three kernels, with the whole score matrix in memory between them.
pub fn naive<T: Float>(op: &Attention<T>, launcher: &mut Launcher, output: View<T, 4>) -> Result<()> {
    let (problem, [batches, queries, heads, _], keys) =
        (problem(op, output), output.shape(), op.key.shape()[1]);
    let scores = launcher.temporary(&[batches, heads, queries, keys])?;
    let params = NaiveParams {
        problem,
        scores,
        queries: Divisor::<usize>::new(queries),
        keys: Divisor::<usize>::new(keys),
    };
    // SAFETY: the problem describes the checked views, and the temporary holds every score.
    unsafe {
        launcher.launch(launcher.threads::<T, _>(&NAIVE_SCORES, params.rows() * keys), &params)?;
        launcher.launch(launcher.threads::<f32, _>(&NAIVE_SOFTMAX, params.rows()), &params)?;
        launcher.launch(launcher.threads::<T, _>(&NAIVE_MIX, output.len()), &params)
    }
}
