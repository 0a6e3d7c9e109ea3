use ferrokern_kernels::parts::segments::{Active, Segments};
use ferrokern_kernels::sample::{self as kernels, Params, Settings, Summary};
use ferrokern_kernels::top_k;
use ferrokern_simt::Address;

use super::{Sample, Setting};
use crate::ops::axes::{optional, stride_of};
use crate::ops::top_k::pick_kernel;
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
        segments: Segments {
            bitmask: optional(op.bitmask),
            bitmask_stride: op.bitmask.map_or(0, |it| stride_of(it, 0)),
            ..segments::of(op.logits)
        },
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
        top_k_summaries: Address::NULL,
    }
}

/// What `TopK`'s kernels take to write the log-probabilities, if the call has any.
fn ranking<T: Float>(op: &Sample<T>, params: &Params) -> Option<top_k::Params> {
    let (ids, values) = op.likeliest.unzip();
    (ids.is_some() || op.log_probability.is_some()).then(|| top_k::Params {
        segments: params.segments,
        k: ids.map_or(0, |ids| ids.shape()[1] as u32),
        normalizes: true,
        indices: optional(ids),
        index_stride: ids.map_or(0, |it| stride_of(it, 0)),
        values: optional(values),
        value_stride: values.map_or(0, |it| stride_of(it, 0)),
        chosen: op.log_probability.map_or([Address::NULL; 2], |values| [params.ids, values.address()]),
        active: params.settings.active,
        faults: params.settings.faults,
    })
}

pub fn tuned<T: Float>(op: &Sample<T>, launcher: &mut Launcher, output: View<i32, 1>) -> Result<()> {
    let all = params(op, launcher, output);
    let by_rows = match all.segments.per_row.value() {
        ..=SHORT_SEGMENTS => [&kernels::PICK_SHORT, &kernels::PROBABILITIES_SHORT],
        _ => [&kernels::PICK, &kernels::PROBABILITIES],
    };
    let bytes = size_of::<Summary>() + ranking(op, &all).map_or(0, |_| size_of::<top_k::Summary>());
    for segments in segments::groups(launcher, all.segments, bytes) {
        let mut params = Params { segments, ..all };
        let ranking = ranking(op, &params).map(|mut ranking| {
            ranking.segments.summaries.0 +=
                (segments.rows * segments.per_row.value() * size_of::<Summary>()) as u64;
            params.top_k_summaries = ranking.segments.summaries;
            ranking
        });
        // SAFETY: the parameters describe the checked views, and both kinds of summaries fit the scratch memory.
        unsafe {
            launcher.launch(segments::by_segments::<T, _>(launcher, &kernels::SCAN, &segments), &params)?;
            for kernel in &by_rows[..1 + usize::from(op.probabilities.is_some())] {
                launcher.launch(segments::by_rows::<T, _>(launcher, kernel, &segments), &params)?;
            }
            if let Some(ranking) = &ranking {
                launcher
                    .launch(segments::by_rows::<T, _>(launcher, pick_kernel(ranking), &segments), ranking)?;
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
        ranking(op, &params)
            .map_or(Ok(()), |it| launcher.launch(launcher.threads::<T, _>(&top_k::NAIVE, rows), &it))
    }
}
