//! Launches a call's kernels.

use ferrokern_kernels::attention::list::{self, QueueAddress};
use ferrokern_kernels::attention::{self as kernels, Params, Problem, Schedule, combine, naive};
use ferrokern_kernels::parts::divisor::Divisor;
use ferrokern_kernels::parts::schedule::NAIVE_THREADS;
use ferrokern_simt::{Address, Kernel};

use super::choice::{Choice, is_expanded};
use super::latent::{self, Latent};
use super::work_list::Layout;
use super::{Attention, hopper, problem};
use crate::ops::launcher::variant;
use crate::ops::{Launcher, slow_path};
use crate::{Arch, Float, Result, View};

/// Blocks of the combining kernel for each SM, when only the device knows its work. These fill half an SM's threads.
const COMBINING_BLOCKS: usize = 4;
/// The checks of a thread in the decode kernel: four rounds of loads.
const CHECKS_PER_THREAD: usize = 32;

/// A call on its way to the launcher.
struct Call<'a, T: Float> {
    op: &'a Attention<'a, T>,
    output: View<'a, T, 4>,
    choice: Choice,
}

pub fn tuned<T: Float>(op: &Attention<T>, launcher: &mut Launcher, output: View<T, 4>) -> Result<()> {
    let choice = Choice::new(op, Some(output), launcher.properties(), launcher.is_batch_invariant);
    let mut call = Call { op, output, choice };
    let even_splits = choice.even_splits(launcher.properties());
    if let Some(list) = op.work_list {
        let layout = list.require_suits(&choice, launcher.properties())?;
        if layout.is_read {
            return call.listed(layout, layout.queue_addresses(list.queues()), launcher);
        }
    }
    if let Some(splits) = even_splits {
        return call.decode_evenly(splits, launcher);
    }
    match Layout::in_scratch(&choice, launcher.properties()) {
        Some(layout) => {
            let queues = layout.queue_addresses(Address(launcher.scratch().0 + layout.partial_bytes as u64));
            write_list(&choice.problem, &layout, (queues, Address::NULL), launcher)?;
            call.listed(&layout, queues, launcher)
        }
        None if choice.only_decodes() => call.decode_evenly(1, launcher),
        None => call.wide(Schedule::even(&choice.problem, choice.wide_tile(false), 1), true, launcher),
    }
}

/// Launches the kernel that writes a work list's `queues`, and each sequence's `spans` unless that is null.
pub fn write_list(
    problem: &Problem,
    layout: &Layout,
    (queues, spans): ([QueueAddress; 2], Address),
    launcher: &mut Launcher,
) -> Result<()> {
    let &Problem { sequences, scoring, .. } = problem;
    let params = list::Params { queues: layout.queues, addresses: queues, spans, sequences, scoring };
    // SAFETY: the kernel reads only the checked lengths, and writes no more than the layout has room for.
    unsafe { launcher.launch(launcher.blocks::<f32, _>(&kernels::WORK_LIST, 1).with_blocks(2), &params) }
}

impl<T: Float> Call<'_, T> {
    fn decode_evenly(&mut self, splits: u32, launcher: &mut Launcher) -> Result<()> {
        let sequences = &mut self.choice.problem.sequences;
        let arrays =
            [sequences.query_starts, sequences.key_starts, sequences.key_lengths, sequences.pages.table];
        sequences.are_settled =
            arrays.into_iter().all(|array| !array.is_some() || launcher.is_settled(array));
        if splits > 1 {
            self.choice.problem.partials = launcher.scratch();
        }
        let problem = self.choice.problem;
        self.decode(Schedule::even(&problem, self.choice.narrow_tile(), splits), launcher)?;
        let params = combine::Params::even(problem, splits);
        if splits > 1 { Self::combine(&params, params.threads(), launcher) } else { Ok(()) }
    }

    fn listed(&mut self, layout: &Layout, queues: [QueueAddress; 2], launcher: &mut Launcher) -> Result<()> {
        let ([narrow, wide], splits) = (layout.queues, layout.queues.iter().any(|queue| queue.slots > 0));
        if splits {
            self.choice.problem.partials = launcher.scratch();
        }
        let (choice, problem) = (self.choice, self.choice.problem);
        if wide.entries > 0 {
            let schedule = Schedule::listed(&problem, choice.wide_tile(true), queues[1], wide.entries);
            self.wide(schedule, narrow.entries == 0, launcher)?;
        }
        if narrow.entries > 0 {
            let schedule = Schedule::listed(&problem, choice.narrow_tile(), queues[0], narrow.entries);
            self.decode(schedule, launcher)?;
        }
        let threads = launcher.properties().sm_count as usize * COMBINING_BLOCKS * NAIVE_THREADS as usize;
        if splits {
            Self::combine(&combine::Params::listed(problem, queues), threads, launcher)
        } else {
            Ok(())
        }
    }

    /// Launches the Hopper or the portable kernel. One launch of a call `validates`.
    fn wide(&self, schedule: Schedule, validates: bool, launcher: &mut Launcher) -> Result<()> {
        let (choice, is_half) = (&self.choice, size_of::<T>() == 2);
        if choice.is_hopper {
            return hopper::launch(self.op, self.output, (choice, schedule), validates, launcher);
        }
        let wants_hopper = is_half && choice.is_aligned && launcher.properties().arch == Arch::Sm90;
        launcher.slow_if(!is_half, &slow_path::EXACT_ATTENTION);
        launcher.slow_if(is_half && !choice.is_aligned, &slow_path::UNALIGNED_HEADS);
        launcher.slow_if(wants_hopper && choice.width() <= 32, &slow_path::NARROW_HEADS);
        launcher.slow_if(
            wants_hopper && hopper::box_keys(&choice.problem, choice.wide[1]).is_none(),
            &slow_path::SMALL_PAGES,
        );
        let kernels: &[_] = match size_of::<T>() {
            2 if choice.is_fp8() => &[&kernels::SM80_FP8_64, &kernels::SM80_FP8_128, &kernels::SM80_FP8_256],
            2 if is_expanded::<T>(&choice.problem) => &[&kernels::SM80_192],
            2 => &[&kernels::SM80_32, &kernels::SM80_64, &kernels::SM80_128, &kernels::SM80_256],
            _ => &[&kernels::FMA_32, &kernels::FMA_64, &kernels::FMA_128, &kernels::FMA_256],
        };
        self.portable(choice.narrowest(kernels), schedule, validates, launcher)
    }

    /// Launches a portable `kernel`, whose blocks take an item each.
    fn portable(
        &self,
        kernel: &Kernel<Params>,
        schedule: Schedule,
        validates: bool,
        launcher: &mut Launcher,
    ) -> Result<()> {
        let mut problem = self.choice.problem;
        if validates {
            let threads = schedule.items * variant(kernel, T::KIND).threads as usize;
            problem.validation = problem::validation(self.op, threads, launcher);
        }
        for (first_item, launch) in launcher.one_block_each::<T, _>(kernel, schedule.items) {
            // SAFETY: the problem describes the checked views, the kernel checks the indices that it reads, a work list
            // was made for this layout, and the partial results fit the scratch memory.
            unsafe { launcher.launch(launch, &Params { schedule, first_item, problem }) }?;
            problem.validation.members = 0;
        }
        Ok(())
    }

    /// Launches the kernel for a latent cache, which validates the call.
    fn latent(&self, kernel: Latent, schedule: Schedule, launcher: &mut Launcher) -> Result<()> {
        let choice = &self.choice;
        if kernel == Latent::Hopper {
            return latent::launch_on_hopper(self.op, choice.problem, schedule, launcher);
        }
        let wants_hopper = choice.is_aligned && !choice.is_fp8() && launcher.properties().arch == Arch::Sm90;
        launcher.slow_if(!choice.is_aligned, &slow_path::UNALIGNED_HEADS);
        launcher.slow_if(
            wants_hopper && latent::box_keys(&choice.problem).is_none(),
            &slow_path::SMALL_LATENT_PAGES,
        );
        let kernel = if choice.is_fp8() { &kernels::SM80_FP8_LATENT } else { &kernels::SM80_LATENT };
        self.portable(kernel, schedule, true, launcher)
    }

    /// Launches the decode kernel, or the one in its place. It validates the call.
    fn decode(&self, schedule: Schedule, launcher: &mut Launcher) -> Result<()> {
        if let Some(kernel) = self.choice.latent {
            return self.latent(kernel, schedule, launcher);
        }
        let kernel = match (self.choice.is_ordered, self.choice.is_fp8()) {
            (true, _) if self.choice.width() <= 64 => &kernels::ORDERED_64,
            (true, _) => &kernels::ORDERED_128,
            (_, true) => self.choice.narrowest(&[
                &kernels::DECODE_FP8_64,
                &kernels::DECODE_FP8_128,
                &kernels::DECODE_FP8_256,
            ]),
            (_, false) => {
                self.choice.narrowest(&[&kernels::DECODE_64, &kernels::DECODE_128, &kernels::DECODE_256])
            }
        };
        // The blocks that validate take the places of blocks that stream, so there are few.
        let threads = variant(kernel, T::KIND).threads as usize;
        let wanted = self.op.sequences() * problem::checks(self.op).div_ceil(CHECKS_PER_THREAD);
        let most = launcher.properties().sm_count.div_ceil(4) as usize * threads;
        let validation = problem::validation(self.op, wanted.max(threads).min(most), launcher);
        let problem = Problem { validation, ..self.choice.problem };
        let schedule = self.choice.prefetching(schedule, launcher.properties());
        let blocks = schedule.items + validation.members.div_ceil(threads);
        for (first_item, launch) in launcher.one_block_each::<T, _>(kernel, blocks) {
            // SAFETY: as for the portable kernel.
            unsafe { launcher.launch(launch, &Params { schedule, first_item, problem }) }?;
        }
        Ok(())
    }

    fn combine(params: &combine::Params, threads: usize, launcher: &mut Launcher) -> Result<()> {
        // SAFETY: the kernels before it wrote these partial results, for rows of the checked output.
        unsafe { launcher.launch(launcher.threads::<T, _>(&kernels::COMBINE, threads), params) }
    }
}

/// Three kernels, with the whole score matrix in memory between them.
pub fn naive<T: Float>(op: &Attention<T>, launcher: &mut Launcher, output: View<T, 4>) -> Result<()> {
    let ([batches, queries, heads, dim], keys) = (output.shape(), op.key_room());
    let rows = batches * queries * heads;
    // These kernels take no work list.
    let validation = problem::validation(&Attention { work_list: None, ..*op }, rows, launcher);
    let params = naive::Params {
        problem: Problem { validation, ..problem::describe(op, Some(output)) },
        scores: launcher.temporary(&[rows, keys])?,
        rows,
        queries: Divisor::<usize>::new(queries),
        keys: Divisor::<usize>::new(keys),
        heads: Divisor::<usize>::new(heads),
        value_dim: Divisor::<usize>::new(dim),
    };
    // SAFETY: the problem describes the checked views, the kernels check the indices that they read, and the
    // temporary holds every score.
    unsafe {
        launcher.launch(launcher.threads::<T, _>(&kernels::NAIVE_SCORES, rows * keys), &params)?;
        launcher.launch(launcher.threads::<f32, _>(&kernels::NAIVE_SOFTMAX, rows), &params)?;
        launcher.launch(launcher.threads::<T, _>(&kernels::NAIVE_PV, output.len()), &params)
    }
}
