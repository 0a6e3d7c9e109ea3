//! The sample calls and the benchmarks.

use ferrokern::{ExpertWeights, Float, GroupedLinear, MixtureOfExperts, Result, Route, bf16, f16};

use super::{ACT_ORDER, FLOAT, FP8, Layer, PACKED, Q4_0, Weights, columns_for_panels, starts};
use crate::support::bench::{Bench, operations};
use crate::support::{Outcome, Samples, Suite};

pub fn register(suite: &mut Suite) {
    samples!(suite, routers);
    samples!(suite, layers; f16 bf16);
    suite.add_bench(benches);
}

/// Alone, and inside the sort.
fn routers<L: Float>(samples: &Samples) -> Outcome {
    let (rig, tokens) = (samples.rig, samples.rows(5));
    let (logits, bias) = (rig.random::<L, 2>([tokens, 40], PACKED), rig.random([40], PACKED));
    let route = Route::new(&logits, 2).correction_bias(&bias).groups(4, 2);
    samples.run(route, [tokens, 2])?;
    let (layer, x) =
        (Layer::<bf16>::new(rig, [FLOAT; 2], [40, 8, 8], false)?, rig.random([tokens, 8], PACKED));
    let mut workspace = layer.workspace(rig, [tokens, 2]);
    samples.run(
        MixtureOfExperts::new(&x, route, layer.gate_up.view(), layer.down.view(), workspace.view_mut()),
        [tokens, 8],
    )
}

fn layers<T: Float>(samples: &Samples) -> Outcome {
    let rig = samples.rig;
    let cases =
        [(FLOAT, 5), (FLOAT, 40), (FLOAT, 110), (FP8, 5), (FP8, 110), (Q4_0, 5), (Q4_0, 40), (ACT_ORDER, 5)];
    for (kind, tokens) in cases.map(|(kind, tokens)| (kind, samples.rows(tokens))) {
        let (layer, x) = (
            Layer::<T>::new(rig, [kind; 2], [2, 448, 64], true)?,
            rig.tensor([tokens, 448], PACKED, |i| (i as f32).sin() / 8.0),
        );
        let (logits, mut workspace) =
            (rig.random::<f32, 2>([tokens, 2], PACKED), layer.workspace(rig, [tokens, 1]));
        let route = Route::new(&logits, 1);
        samples.run(
            MixtureOfExperts::new(&x, route, layer.gate_up.view(), layer.down.view(), workspace.view_mut()),
            [tokens, 448],
        )?;
    }
    let n = columns_for_panels(rig, 1);
    let (rows, weights) = (samples.rows(5), Weights::<T>::new(rig, Q4_0, [1, 1, n, 256])?);
    let (x, one_group) = (rig.random([rows, 256], PACKED), starts(rig, 0, &[rows])?);
    samples.run(GroupedLinear::new(&x, &one_group, weights.view()), [rows, n])?;
    let (rows, weights) = (samples.rows(7), Weights::<T>::new(rig, FLOAT, [2, 1, 24, 72])?);
    let (x, starts) = (rig.random([rows, 72], PACKED), starts(rig, 0, &[rows / 2, rows - rows / 2])?);
    samples.run(GroupedLinear::new(&x, &starts, weights.view()), [rows, 24])
}

fn benches(bench: &mut Bench) -> Result<()> {
    let ([tokens, experts, k], [hidden, ffn]) = ([512, 32, 4], [1024, 512]);
    let (gate_up, down) = (bench.random([experts, 2 * ffn, hidden])?, bench.random([experts, hidden, ffn])?);
    let (gate_up, down) = (ExpertWeights::new(&gate_up), ExpertWeights::new(&down));
    let (x, logits) = (bench.random([tokens, hidden])?, bench.random([tokens, experts])?);
    let mut workspace =
        bench.stream.zeros([MixtureOfExperts::workspace_bytes([tokens, k], gate_up, down)])?;
    let layer =
        MixtureOfExperts::new(&x, Route::new(&logits, k).renormalize(), gate_up, down, &mut workspace);
    bench.compare(
        "moe/512x32x4x1024x512",
        layer,
        [tokens, hidden],
        operations(6 * tokens * k * hidden * ffn),
    )?;

    let starts = bench.stream.upload(&Vec::from_iter((0..=32).map(|expert| 128 * expert)), [experts + 1])?;
    let (x, work) = (bench.random([4096, hidden])?, operations(2 * 4096 * 2 * ffn * hidden));
    bench.compare(
        "grouped_linear/32x128x1024x1024",
        GroupedLinear::new(&x, &starts, gate_up),
        [4096, 2 * ffn],
        work,
    )?;

    let (logits, bytes) =
        (bench.random([32_768, 256])?, criterion::Throughput::BytesDecimal(2 * 32_768 * 256));
    bench.compare("route/32768x256x8", Route::new(&logits, 8).renormalize(), [32_768, 8], bytes)
}
