use ferrokern_kernels::sample::{self as kernels, Active, Params, Settings, Summary};
use ferrokern_simt::Address;

use super::{Sample, Setting};
use crate::ops::axes::{optional, stride_of};
use crate::ops::{Launcher, segments};
use crate::{Element, Float, Result, View};

/// One warp reads this many segments in about the time of a large block's reduction.
const SHORT_SEGMENTS: usize = 8;

fn setting<V: Element>(setting: Setting<V>) -> kernels::Setting<V> {
    match setting {
        Setting::All(all) => kernels::Setting { each: Address::NULL, all },
        Setting::Each(values) => kernels::Setting { each: values.address(), all: V::zeroed() },
    }
}

fn params<T: Float>(op: &Sample<T>, launcher: &mut Launcher, output: View<i32, 1>) -> Params {
    let [temperature, top_p, min_p] = [op.temperature, op.top_p, op.min_p].map(setting);
    Params {
        segments: segments::of(op.logits),
        ids: output.address(),
        settings: Settings {
            temperature,
            top_k: setting(op.top_k),
            top_p,
            min_p,
            seed: op.seed,
            row_seeds: optional(op.row_seeds),
            offsets: optional(op.offsets),
            active: Active(optional(op.active)),
            faults: launcher.faults(),
        },
        probabilities: optional(op.probabilities),
        probability_stride: op.probabilities.map_or(0, |it| stride_of(it, 0)),
    }
}

pub fn tuned<T: Float>(op: &Sample<T>, launcher: &mut Launcher, output: View<i32, 1>) -> Result<()> {
    let all = params(op, launcher, output);
    let by_rows = match all.segments.per_row.value() {
        ..=SHORT_SEGMENTS => [&kernels::PICK_SHORT, &kernels::PROBABILITIES_SHORT],
        _ => [&kernels::PICK, &kernels::PROBABILITIES],
    };
    let kernels = (&kernels::SCAN, &by_rows[..1 + usize::from(op.probabilities.is_some())]);
    // SAFETY: the parameters describe the checked views.
    unsafe {
        segments::launch::<T, Summary, _>(launcher, all.segments, kernels, |segments| Params {
            segments,
            ..all
        })
    }
}

pub fn naive<T: Float>(op: &Sample<T>, launcher: &mut Launcher, output: View<i32, 1>) -> Result<()> {
    let params = params(op, launcher, output);
    // SAFETY: the parameters describe the checked views.
    unsafe { launcher.launch(launcher.threads::<T, _>(&kernels::NAIVE, params.segments.rows), &params) }
}
