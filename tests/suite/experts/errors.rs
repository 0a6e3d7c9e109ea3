use ferrokern::{
    ExpertWeights, GgufType, GroupedLinear, MixtureOfExperts, Op, QuantizedExperts, Route, bf16,
};

use super::{FLOAT, FP8, Layer, PACKED, Weights, starts};
use crate::quantized::checkpoints::{Checkpoint, Format};
use crate::support::{Outcome, Rig, Suite, assert_all, assert_refused, named};

pub fn register(suite: &mut Suite) {
    suite.add("a_bad_offset_is_reported_and_nothing_written", a_bad_offset_is_reported_and_nothing_written);
    suite.add("bad_grouped_arguments", bad_grouped_arguments);
    suite.add("bad_routers", bad_routers);
    suite.add("bad_layers", bad_layers);
    suite.add("bad_quantized_experts", bad_quantized_experts);
}

fn a_bad_offset_is_reported_and_nothing_written(rig: &Rig) -> Outcome {
    let (x, weights) = (rig.random([9, 8], PACKED), Weights::<bf16>::new(rig, FLOAT, [3, 1, 8, 8])?);
    for (offsets, group, value) in
        [([0, 6, 3, 9], 1, 3), ([0, 2, 4, 10], 2, 10), ([-1, 2, 4, 9], 0, -1), ([0, 99, 4, 9], 0, 99)]
    {
        let (offsets, mut y) = (rig.stream.upload(&offsets, [4])?, rig.stream.zeros([9, 8])?);
        let op = GroupedLinear::new(&x, &offsets, weights.view());
        for is_naive in [false, true] {
            if is_naive { op.launch_naive(&rig.stream, &mut y) } else { op.launch(&rig.stream, &mut y) }?;
            let (output, rows) = rig.stream.download_with_bad_rows(&y)?;
            assert_eq!(named(&rows), [("starts", group, value.into())]);
            assert_all(&output, 0.0);
        }
    }
    Ok(())
}

fn bad_grouped_arguments(rig: &Rig) -> Outcome {
    let (x, offsets) = (rig.random::<bf16, 2>([4, 16], PACKED), starts(rig, 0, &[1, 3])?);
    let values = rig.random([2, 5, 16], PACKED);
    let (weights, with) = (ExpertWeights::new(&values), |weights| GroupedLinear::new(&x, &offsets, weights));
    rig.refuses(&with(weights), [4, 6], "Shape", &["GroupedLinear", "`output`", "[4, 5]"])?;
    rig.refuses(&with(weights).gated(), [4, 2], "Shape", &["`weights`", "an even N"])?;
    rig.refuses(&with(weights.bias(&x)), [4, 5], "Shape", &["`bias`", "[2, 5]"])?;
    rig.refuses(
        &with(ExpertWeights::new(values.view().slice(0, ..1)?)),
        [4, 5],
        "Shape",
        &["`starts`", "[2]"],
    )?;
    rig.refuses(
        &with(ExpertWeights::new(values.view().slice(2, ..8)?)),
        [4, 5],
        "Shape",
        &["`input`", "[4, 8]"],
    )?;
    rig.refuses(&with(ExpertWeights::new(values.view().transpose())), [4, 16], "Layout", &["`weights`"])?;
    let fp8 = Weights::new(rig, FP8, [2, 1, 5, 16])?;
    rig.refuses(&with(fp8.view()), [4, 5], "Value", &["`weights`", "block_scaled"])?;
    let (x, values) = (rig.random::<f32, 2>([4, 16], PACKED), rig.random([2, 5, 16], PACKED));
    rig.refuses(
        &GroupedLinear::new(&x, &offsets, ExpertWeights::new(&values)),
        [4, 5],
        "Value",
        &["f32", "f16 or bf16"],
    )
}

fn bad_routers(rig: &Rig) -> Outcome {
    let (logits, wide) = (rig.stream.zeros::<f32, 2>([2, 12])?, rig.stream.zeros::<f32, 2>([2, 1025])?);
    let (bias, mut ids) = (rig.stream.zeros([12])?, rig.stream.zeros([2, 4])?);
    let route = Route::new(&logits, 4);
    let cases = [
        (Route::new(&wide, 4), "Shape", "1 to 1024 experts"),
        (Route::new(&logits, 13), "Value", "`k`"),
        (Route::new(&logits, 0), "Value", "`k`"),
        (Route::new(&logits, 3), "Shape", "`output`"),
        (route.groups(4, 1), "Value", "1 to 3"),
        (route.groups(5, 1), "Value", "`groups`"),
        (route.groups(0, 0), "Value", "`groups`"),
        (route.groups(12, 6).correction_bias(&bias), "Value", "at least 2"),
        (route.groups(3, 4), "Value", "`kept`"),
        (route.scale(f32::NAN), "Value", "`scale`"),
        (route.correction_bias(bias.view().slice(0, 1..)?), "Shape", "`correction_bias`"),
    ];
    cases
        .iter()
        .for_each(|(route, kind, words)| assert_refused(route.launch(&rig.stream, &mut ids), kind, &[words]));
    Ok(())
}

fn bad_layers(rig: &Rig) -> Outcome {
    let (layer, x) = (Layer::<bf16>::new(rig, [FLOAT; 2], [3, 16, 4], false)?, rig.random([4, 16], PACKED));
    let (gate_up, down, mut workspace) =
        (layer.gate_up.view(), layer.down.view(), layer.workspace(rig, [4, 2]));
    let (logits, ids) = (rig.stream.zeros::<f32, 2>([4, 3])?, rig.stream.zeros([4, 2])?);
    let (route, bytes) = (Route::new(&logits, 2), workspace.view().shape()[0]);
    let short = MixtureOfExperts::new(&x, route, gate_up, down, workspace.view_mut().slice(0, 1..)?);
    rig.refuses(&short, [4, 16], "Shape", &["MixtureOfExperts", "`workspace`", &bytes.to_string()])?;
    rig.refuses(
        &MixtureOfExperts::new(&x, route, gate_up, gate_up, workspace.view_mut()),
        [4, 16],
        "Shape",
        &["`down`", "[3, 16, 4]"],
    )?;
    rig.refuses(
        &MixtureOfExperts::new(&x, route, down, down, workspace.view_mut()),
        [4, 16],
        "Shape",
        &["`gate_up`", "[4, 16]"],
    )?;
    rig.refuses(
        &MixtureOfExperts::chosen(&x, &ids, &logits, gate_up, down, workspace.view_mut()),
        [4, 16],
        "Shape",
        &["`weights`"],
    )?;
    let op = MixtureOfExperts::new(&x, route, gate_up, down, workspace.view_mut());
    rig.refuses(&op, [3, 16], "Shape", &["`output`"])?;
    rig.refuses(&op.residual(x.view().slice(0, 1..)?), [4, 16], "Shape", &["`residual`"])?;
    rig.refuses(&op.clamped_swiglu(0.0), [4, 16], "Value", &["`limit`"])?;
    rig.refuses(&op.local_experts(1..4, 3), [4, 16], "Value", &["`local`"])?;
    rig.refuses(&op.local_experts(1..4, 6), [4, 16], "Shape", &["`logits`", "[4, 6]"])
}

fn bad_quantized_experts(rig: &Rig) -> Outcome {
    let random = |kind, rows| Checkpoint::random(rig, Format::Gguf(kind), [rows, 32]);
    let all = [random(GgufType::Q4_0, 8), random(GgufType::Q8_0, 8), random(GgufType::Q4_0, 9)];
    let load = |indices: &[usize]| {
        QuantizedExperts::<bf16>::load(
            &rig.stream,
            &Vec::from_iter(indices.iter().map(|&index| [all[index].stored()])),
        )
    };
    assert_refused(load(&[]), "Shape", &["`experts`", "1 to 1024"]);
    assert_refused(load(&[0, 0, 1]), "Value", &["another format", "expert 2"]);
    assert_refused(load(&[0, 2]), "Shape", &["[9, 32]", "[8, 32]"]);
    Ok(())
}
