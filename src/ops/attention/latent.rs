//! Which kernel takes a latent cache, and the parameters of Hopper's.

use ferrokern_kernels::attention::latent::{portable, sm90};
use ferrokern_kernels::attention::{self as kernels, Params, Problem, Schedule};
use ferrokern_simt::tma::TensorMap;

use super::hopper::{self, HEADS_FIRST, TOKENS_FIRST, boxes, is_addressable};
use super::{Attention, Cache, problem};
use crate::ops::Launcher;
use crate::{Arch, Float, Properties, Result, View};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Latent {
    Hopper,
    Portable,
}

impl Latent {
    pub fn choose<T: Float>(
        op: &Attention<T>,
        problem: &Problem,
        output: Option<View<T, 4>>,
        device: &Properties,
    ) -> Self {
        let can_load_keys = match op.cache {
            Cache::Plain([key, _]) => is_addressable(key) && box_keys(problem).is_some(),
            // FP8 is loaded in whole vectors, from pages of any size.
            Cache::Quantized { .. } => problem.key.aligned && problem.head_dim.is_multiple_of(16),
        };
        let is_hopper = device.arch == Arch::Sm90
            && can_load_keys
            && hopper::can_count_tiles(op)
            && [op.query].into_iter().chain(output).all(is_addressable);
        if is_hopper { Self::Hopper } else { Self::Portable }
    }

    /// In a tile.
    pub fn rows(self) -> u32 {
        if self == Self::Hopper { sm90::ROWS } else { portable::ROWS }
    }

    /// The keys in a step.
    pub fn step(self) -> u32 {
        if self == Self::Hopper { sm90::STEP } else { portable::STEP }
    }
}

/// The tokens in a box of keys, if TMA can load the pages.
pub fn box_keys(problem: &Problem) -> Option<u32> {
    hopper::box_keys(problem, sm90::STEP)
}

pub fn launch_on_hopper<T: Float>(
    op: &Attention<T>,
    mut problem: Problem,
    schedule: Schedule,
    launcher: &mut Launcher,
) -> Result<()> {
    let (kernel, key, box_keys) = match (op.cache, box_keys(&problem)) {
        (Cache::Plain([key, _]), Some(keys)) => {
            let (map, cut) = (
                |part| launcher.tensor_map(&boxes(part, TOKENS_FIRST, [keys, 1])),
                sm90::FIRST_PART as usize,
            );
            (&kernels::SM90_LATENT, [map(key.slice(3, ..cut)?)?, map(key.slice(3, cut..)?)?], keys)
        }
        (Cache::Quantized { .. }, _) => (&kernels::SM90_FP8_LATENT, [TensorMap::default(); 2], sm90::STEP),
        (Cache::Plain(_), None) => unreachable!("`Latent::choose` requires boxes"),
    };
    let tile = [schedule.tile.heads.value(), schedule.tile.queries.value()];
    let query = launcher.tensor_map(&boxes(op.query, HEADS_FIRST, tile))?;
    problem.validation = problem::validation(op, schedule.items * sm90::CHECKERS as usize, launcher);
    let common = Params { schedule, first_item: 0, problem };
    let params = sm90::Params { query, key, box_shift: box_keys.ilog2(), common };
    // The items were counted, so one grid holds them.
    let launch = launcher.blocks::<T, _>(kernel, 1).with_blocks(schedule.items as u32);
    // SAFETY: the maps and the problem describe the checked views, the kernel checks the indices that it reads, a work
    // list was made for this layout, and the partial results fit the scratch memory.
    unsafe { launcher.launch(launch, &params) }
}
