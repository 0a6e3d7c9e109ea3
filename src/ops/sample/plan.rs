use ferrokern_kernels::parts::segments::{Active, Segments};
use ferrokern_kernels::sample::{self as kernels, Params, Settings, Summary};
use ferrokern_kernels::top_k;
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
    let segments = Segments {
        bitmask: optional(op.bitmask),
        bitmask_stride: op.bitmask.map_or(0, |it| stride_of(it, 0)),
        ..segments::of(op.logits)
    };
    let (active, faults, (ids, values)) =
        (Active(optional(op.active)), launcher.faults(), op.likeliest.unzip());
    Params {
        segments,
        ids: output.address(),
        settings: Settings {
            temperature,
            top_k: setting(op.top_k),
            top_p,
            min_p,
            seed: op.seed,
            row_seeds: optional(op.row_seeds),
            offsets: optional(op.offsets),
            active,
            faults,
        },
        probabilities: optional(op.probabilities),
        probability_stride: op.probabilities.map_or(0, |it| stride_of(it, 0)),
        ranking: top_k::Params {
            segments,
            k: ids.map_or(0, |ids| ids.shape()[1] as u32),
            normalizes: true,
            indices: optional(ids),
            index_stride: ids.map_or(0, |it| stride_of(it, 0)),
            values: optional(values),
            value_stride: values.map_or(0, |it| stride_of(it, 0)),
            chosen: op
                .log_probability
                .map_or([Address::NULL; 2], |values| [output.address(), values.address()]),
            active,
            faults,
        },
    }
}

fn has_log_probabilities<T: Float>(op: &Sample<T>) -> bool {
    op.likeliest.is_some() || op.log_probability.is_some()
}

pub fn tuned<T: Float>(op: &Sample<T>, launcher: &mut Launcher, output: View<i32, 1>) -> Result<()> {
    let (all, ranks) = (params(op, launcher, output), has_log_probabilities(op));
    let by_rows = match all.segments.per_row.value() {
        ..=SHORT_SEGMENTS => [&kernels::PICK_SHORT, &kernels::PROBABILITIES_SHORT],
        _ => [&kernels::PICK, &kernels::PROBABILITIES],
    };
    let bytes = size_of::<Summary>() + usize::from(ranks) * size_of::<top_k::Summary>();
    for segments in segments::groups(launcher, all.segments, bytes) {
        let mut params = Params { segments, ..all };
        if ranks {
            let own_bytes = segments.rows * segments.per_row.value() * size_of::<Summary>();
            params.ranking.segments =
                Segments { summaries: Address(segments.summaries.0 + own_bytes as u64), ..segments };
        }
        // SAFETY: the parameters describe the checked views, and both kinds of summaries fit the scratch memory.
        unsafe {
            launcher.launch(segments::by_segments::<T, _>(launcher, &kernels::SCAN, &segments), &params)?;
            for kernel in &by_rows[..1 + usize::from(op.probabilities.is_some())] {
                launcher.launch(segments::by_rows::<T, _>(launcher, kernel, &segments), &params)?;
            }
        }
    }
    Ok(())
}

pub fn naive<T: Float>(op: &Sample<T>, launcher: &mut Launcher, output: View<i32, 1>) -> Result<()> {
    let params = params(op, launcher, output);
    let rows = params.segments.rows;
    // SAFETY: the parameters describe the checked views.
    unsafe {
        launcher.launch(launcher.threads::<T, _>(&kernels::NAIVE, rows), &params)?;
        if has_log_probabilities(op) {
            launcher.launch(launcher.threads::<T, _>(&top_k::NAIVE, rows), &params.ranking)?;
        }
    }
    Ok(())
}
