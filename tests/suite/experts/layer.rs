use ferrokern::{Activation, ExpertWeights, Float, MixtureOfExperts, Op, Route, bf16, f16};
use proptest::prelude::*;

use super::route::Routing;
use super::{ACT_ORDER, FLOAT, FP8, Kind, Layer, PACKED, Q4_0};
use crate::invariance::assert_invariant;
use crate::support::{Outcome, Placement, Rig, Suite, assert_all, bits, floats, named};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, any_layer; f16 bf16);
    suite.add("layers_of_every_height", layers_of_every_height);
    suite.add("many_experts_and_a_crowded_one", many_experts_and_a_crowded_one);
    suite.add("more_choices_than_experts", more_choices_than_experts);
    suite.add("the_clamped_gate_has_its_known_values", the_clamped_gate_has_its_known_values);
    suite.add("the_reference_tells_a_wrong_weight", the_reference_tells_a_wrong_weight);
    suite.add("the_ranks_add_up_to_the_layer", the_ranks_add_up_to_the_layer);
    suite.add("one_token_needs_no_sort", one_token_needs_no_sort);
    suite.add("a_bad_id_is_reported_and_stands_for_none", a_bad_id_is_reported_and_stands_for_none);
    suite.add("nan_stays_in_its_token", nan_stays_in_its_token);
    suite.add("a_graph_follows_its_logits", a_graph_follows_its_logits);
    suite.add("a_token_is_batch_invariant", a_token_is_batch_invariant);
}

fn any_layer<T: Float>(rig: &Rig) -> Outcome {
    let kind = || prop_oneof![2 => Placement::any().prop_map(Kind::Float), 1 => Placement::any().prop_map(Kind::BlockScaled)];
    let size = || prop_oneof![0..20usize, 1..150usize, (1..9usize).prop_map(|it| 16 * it)];
    let sizes = (Routing::any(3), prop_oneof![0..4usize, 0..rig.runs(50, 600)], [size(), size()]);
    let cases = (sizes, [kind(), kind()], 0..3, any::<[bool; 2]>(), [(); 3].map(|()| Placement::any()));
    rig.for_all(T::NAME.len() as u64, rig.runs(16, 200) as u32, cases, |case| {
        let &((routing, tokens, [hidden, ffn]), kinds, gate, [is_biased, has_residual], [from, added, to]) =
            case;
        let layer = Layer::<T>::new(rig, kinds, [routing.experts, hidden, ffn], is_biased)?;
        let (x, residual) = (rig.random([tokens, hidden], from), rig.random([tokens, hidden], added));
        let (logits, correction) =
            (rig.random::<T, 2>([tokens, routing.experts], from), rig.random([routing.experts], PACKED));
        let (route, mut workspace) =
            (routing.route(logits.view(), correction.view()), layer.workspace(rig, [tokens, routing.k]));
        let op =
            MixtureOfExperts::new(&x, route, layer.gate_up.view(), layer.down.view(), workspace.view_mut());
        let op = [op, op.activation(Activation::GeluTanh), op.clamped_swiglu(1.25)][gate as usize];
        rig.check(&if has_residual { op.residual(&residual) } else { op }, [tokens, hidden], to)?;
        workspace.download(rig).map(drop)
    })
}

/// K is long enough for the pipelines to wrap, and ends inside a step.
fn layers_of_every_height(rig: &Rig) -> Outcome {
    let small =
        [([1, 2], [4, 448, 64]), ([40, 2], [3, 448, 64]), ([140, 1], [2, 448, 64]), ([270, 2], [3, 448, 64])];
    let large = [([1, 8], [12, 2048, 768]), ([8, 2], [3, 2880, 2880]), ([1024, 8], [16, 1024, 768])];
    for (pairs @ [tokens, k], sizes @ [experts, hidden, _]) in rig.cases(&small, &large) {
        for kinds in [[FLOAT; 2], [FP8; 2], [Q4_0; 2], [ACT_ORDER, FLOAT]] {
            if rig.sanitized && hidden > 448 {
                continue;
            }
            let (layer, x) =
                (Layer::<bf16>::new(rig, kinds, sizes, true)?, rig.random([tokens, hidden], PACKED));
            let (logits, mut workspace) =
                (rig.random::<f32, 2>([tokens, experts], PACKED), layer.workspace(rig, pairs));
            let route = Route::new(&logits, k).after_top_k();
            let op = MixtureOfExperts::new(
                &x,
                route,
                layer.gate_up.view(),
                layer.down.view(),
                workspace.view_mut(),
            );
            rig.check_kernels(&op, || rig.blank([tokens, hidden], PACKED), tokens == 1)?;
            rig.repeats(&op, [tokens, hidden], rig.runs(1, 10))?;
        }
    }
    Ok(())
}

/// The sort takes several blocks, and one expert has several bands of tiles.
fn many_experts_and_a_crowded_one(rig: &Rig) -> Outcome {
    for pairs @ [tokens, k] in rig.cases(&[[300, 8]], &[[32_768, 16]]) {
        let (layer, x) =
            (Layer::<f16>::new(rig, [FLOAT; 2], [1024, 8, 8], false)?, rig.random([tokens, 8], PACKED));
        // On the simulator each tile takes a while, so few experts have any.
        let spread = if rig.on_gpu { 1 } else { 93 };
        let id = |pair: usize| {
            if pair % k == 3 { 700 } else { rig.random.borrow_mut().i32(0..=1023 / spread) * spread }
        };
        let (ids, weights) = (
            rig.stream.upload(&Vec::from_iter((0..tokens * k).map(id)), pairs)?,
            rig.random(pairs, Placement::RAGGED),
        );
        let mut workspace = layer.workspace(rig, pairs);
        let op = MixtureOfExperts::chosen(
            &x,
            &ids,
            &weights,
            layer.gate_up.view(),
            layer.down.view(),
            workspace.view_mut(),
        );
        rig.check(&op, [tokens, 8], PACKED)?;
    }
    Ok(())
}

/// An expert's mean of rows is then above the number of tokens.
fn more_choices_than_experts(rig: &Rig) -> Outcome {
    for (pairs @ [tokens, k], experts) in [([64, 8], 2), ([16, 10], 1)] {
        let layer = Layer::<f16>::new(rig, [FLOAT; 2], [experts, 192, 72], false)?;
        let ids = Vec::from_iter((0..tokens * k).map(|pair| (pair % 7 % (experts + 1)) as i32 - 1));
        let (x, ids) = (rig.random([tokens, 192], PACKED), rig.stream.upload(&ids, pairs)?);
        let (weights, mut workspace) = (rig.random(pairs, PACKED), layer.workspace(rig, pairs));
        let (gate_up, down) = (layer.gate_up.view(), layer.down.view());
        let op = MixtureOfExperts::chosen(&x, &ids, &weights, gate_up, down, workspace.view_mut());
        rig.check(&op, [tokens, 192], PACKED)?;
    }
    Ok(())
}

fn the_clamped_gate_has_its_known_values(rig: &Rig) -> Outcome {
    // The gates are the first column of the input, and the values the second.
    let (gate_up, down) =
        (rig.values([1, 2, 2], &[1.0, 0.0, 0.0, 1.0]), rig.values::<f16, 3>([1, 2, 1], &[1.0, 0.0]));
    let (gate_up, down) = (ExpertWeights::new(&gate_up), ExpertWeights::new(&down));
    let x = rig.values([4, 2], &[100.0, 100.0, 100.0, -100.0, 1.0, 1.0, -100.0, 3.0]);
    let (logits, mut workspace) = (rig.constant::<f32, 2>([4, 1], 0.0), rig.stream.zeros([1 << 12])?);
    let op =
        MixtureOfExperts::new(&x, Route::new(&logits, 1), gate_up, down, &mut workspace).clamped_swiglu(7.0);
    let expected = [56.0, 0.0, -42.0, 0.0, 2.0 / (1.0 + (-1.702f32).exp()), 0.0, 0.0, 0.0].map(f16::from_f32);
    assert_eq!(rig.check(&op, [4, 2], PACKED)?, expected);
    Ok(())
}

fn the_reference_tells_a_wrong_weight(rig: &Rig) -> Outcome {
    for (kind, wrong) in [(FLOAT, 1.02), (FP8, 1.25)] {
        let (layer, x) =
            (Layer::<bf16>::new(rig, [kind; 2], [2, 128, 128], false)?, rig.random([2, 128], PACKED));
        let (logits, mut workspace) = (rig.random::<f32, 2>([2, 2], PACKED), layer.workspace(rig, [2, 2]));
        let (gate_up, down, mut y) = (layer.gate_up.view(), layer.down.view(), rig.stream.zeros([2, 128])?);
        let route = Route::new(&logits, 2);
        let reference = MixtureOfExperts::new(&x, route, gate_up, down, workspace.view_mut())
            .reference(&rig.stream, &y)?;
        MixtureOfExperts::new(&x, route.scale(wrong), gate_up, down, workspace.view_mut())
            .launch(&rig.stream, &mut y)?;
        assert!(!reference.compare(&rig.stream.download(&y)?)?.passed(), "{kind:?}");
    }
    Ok(())
}

fn the_ranks_add_up_to_the_layer(rig: &Rig) -> Outcome {
    let (gate_up, down) = (rig.random::<f16, 3>([5, 32, 8], PACKED), rig.random([5, 8, 16], PACKED));
    let (x, logits) = (rig.random([9, 8], PACKED), rig.random::<f32, 2>([9, 5], PACKED));
    let mut workspace = rig.stream.zeros([1 << 14])?;
    let mut run = |local: std::ops::Range<usize>| -> Outcome<_> {
        let (gate_up, down) = (gate_up.view().slice(0, local.clone())?, down.view().slice(0, local.clone())?);
        let (gate_up, down) = (ExpertWeights::new(gate_up), ExpertWeights::new(down));
        // With one choice, just one rank has a term for each token.
        let op = MixtureOfExperts::new(&x, Route::new(&logits, 1), gate_up, down, &mut workspace);
        Ok(floats(&rig.check(&op.local_experts(local, 5), [9, 8], PACKED)?))
    };
    let (first, second) = (run(0..2)?, run(2..5)?);
    assert!([&first, &second].iter().all(|rank| rank.iter().any(|&it| it != 0.0)));
    assert_eq!(Vec::from_iter(first.iter().zip(second).map(|(a, b)| a + b)), run(0..5)?);
    Ok(())
}

/// Its choices are ranked unlike the experts, and none, some or all of them are local.
fn one_token_needs_no_sort(rig: &Rig) -> Outcome {
    let (x, logits) =
        (rig.random([1, 64], PACKED), rig.values::<f32, 2>([1, 7], &[0.0, 0.0, 3.0, 1.0, 5.0, 2.0, 4.0]));
    for (local, kinds) in [(0..2, [FLOAT; 2]), (2..5, [Q4_0, FLOAT]), (5..6, [FP8; 2]), (0..7, [FLOAT, Q4_0])]
    {
        let layer = Layer::<bf16>::new(rig, kinds, [local.len(), 64, 32], true)?;
        let (gate_up, down, mut workspace) =
            (layer.gate_up.view(), layer.down.view(), layer.workspace(rig, [1, 4]));
        let op = MixtureOfExperts::new(&x, Route::new(&logits, 4), gate_up, down, workspace.view_mut());
        let output = floats(&rig.check(&op.local_experts(local.clone(), 7), [1, 64], PACKED)?);
        assert_eq!(output.iter().all(|&it| it == 0.0), local.end == 2);
    }
    Ok(())
}

fn a_bad_id_is_reported_and_stands_for_none(rig: &Rig) -> Outcome {
    let (layer, x) = (Layer::<bf16>::new(rig, [FLOAT; 2], [3, 16, 8], true)?, rig.random([4, 16], PACKED));
    let weights = rig.values([4, 2], &[1.0, f32::NAN, f32::NAN, f32::NAN, 0.5, 0.5, f32::NAN, 2.0]);
    let none = rig.stream.upload(&[2, -1, -1, -1, 1, 1, -1, 0], [4, 2])?;
    let bad = rig.stream.upload(&[2, -1, 3, i32::MAX, 1, 1, -2, 0], [4, 2])?;
    let (gate_up, down, mut workspace) =
        (layer.gate_up.view(), layer.down.view(), layer.workspace(rig, [4, 2]));
    let expected = rig.check(
        &MixtureOfExperts::chosen(&x, &none, &weights, gate_up, down, workspace.view_mut()),
        [4, 16],
        PACKED,
    )?;
    assert_all(&expected[16..32], 0.0);
    let (op, mut y) = (
        MixtureOfExperts::chosen(&x, &bad, &weights, gate_up, down, workspace.view_mut()),
        rig.stream.zeros([4, 16])?,
    );
    op.launch(&rig.stream, &mut y)?;
    let (output, rows) = rig.stream.download_with_bad_rows(&y)?;
    assert_eq!((output, named(&rows)), (expected, vec![("ids", 1, 3.0), ("ids", 3, -2.0)]));
    op.launch_naive(&rig.stream, &mut y)?;
    assert_eq!(rig.stream.download_with_bad_rows(&y)?.1.len(), 2);
    Ok(())
}

fn nan_stays_in_its_token(rig: &Rig) -> Outcome {
    for kind in [FLOAT, FP8, Q4_0] {
        let layer = Layer::<bf16>::new(rig, [kind; 2], [2, 64, 32], false)?;
        let x = rig.tensor(
            [5, 64],
            PACKED,
            |index| if index == 64 + 9 { f32::NAN } else { (index as f32).sin() },
        );
        let logits = rig.tensor::<f32, 2>([5, 2], PACKED, |index| if index == 7 { f32::NAN } else { 0.0 });
        let mut workspace = layer.workspace(rig, [5, 1]);
        let op = MixtureOfExperts::new(
            &x,
            Route::new(&logits, 1),
            layer.gate_up.view(),
            layer.down.view(),
            workspace.view_mut(),
        );
        let output = rig.check(&op.clamped_swiglu(7.0), [5, 64], PACKED)?;
        let spoilt = Vec::from_iter(output.chunks(64).map(|row| row.iter().filter(|it| it.is_nan()).count()));
        assert_eq!(spoilt, [0, 64, 0, 64, 0], "{kind:?}");
    }
    Ok(())
}

fn a_graph_follows_its_logits(rig: &Rig) -> Outcome {
    let (layer, x) =
        (Layer::<f16>::new(rig, [FLOAT, FP8], [6, 32, 16], false)?, rig.random([40, 32], PACKED));
    let (gate_up, down, mut workspace) =
        (layer.gate_up.view(), layer.down.view(), layer.workspace(rig, [40, 2]));
    let (mut logits, mut y) = (rig.stream.zeros::<f32, 2>([40, 6])?, rig.stream.zeros([40, 32])?);
    let graph = rig.stream.capture(|stream| {
        MixtureOfExperts::new(&x, Route::new(&logits, 2), gate_up, down, workspace.view_mut())
            .launch(stream, &mut y)
    })?;
    // The second time, two experts get every token.
    for period in [7, 1] {
        rig.stream.write(&mut logits, &Vec::from_iter((0..240).map(|index| (index % period) as f32)))?;
        graph.replay()?;
        let op = MixtureOfExperts::new(&x, Route::new(&logits, 2), gate_up, down, workspace.view_mut());
        assert!(bits(&rig.stream.download(&y)?) == bits(&rig.check(&op, [40, 32], PACKED)?));
    }
    Ok(())
}

fn a_token_is_batch_invariant(rig: &Rig) -> Outcome {
    let (rig, tokens) = (&rig.batch_invariant()?, rig.runs(110, 1200));
    for (kind, from) in [(FLOAT, Placement::RAGGED), (FLOAT, PACKED), (FP8, PACKED), (Q4_0, PACKED)] {
        let (layer, x) =
            (Layer::<bf16>::new(rig, [kind; 2], [2, 192, 64], true)?, rig.random([tokens, 192], from));
        let logits = rig.random::<f32, 2>([tokens, 2], PACKED);
        assert_invariant(rig, [tokens, 192], |part, output| {
            let (route, mut workspace) =
                (Route::new(logits.view().slice(0, part.clone())?, 1), layer.workspace(rig, [part.len(), 1]));
            MixtureOfExperts::new(
                x.view().slice(0, part)?,
                route,
                layer.gate_up.view(),
                layer.down.view(),
                workspace.view_mut(),
            )
            .launch(&rig.stream, output)
        })?;
    }
    Ok(())
}
