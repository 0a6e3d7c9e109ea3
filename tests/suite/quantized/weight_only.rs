//! Products and look-ups with weights in the formats of checkpoints. `oracles` holds their values against others'.

use ferrokern::{
    Activation, Arch, Embedding, Float, GgufType, Op, QuantizedWeight, Result, StoredWeight,
    WeightOnlyLinear, bf16, f16,
};

use super::PACKED;
use super::checkpoints::{Checkpoint, Format, WHOLE_ROW, awkward_k, formats};
use crate::support::{Outcome, Placement, Rig, Samples, Suite, assert_all, assert_refused, bits, named};

pub fn register(suite: &mut Suite) {
    suite.add("a_warpgroup_takes_one_encoding", a_warpgroup_takes_one_encoding);
    for_floats!(suite, every_format_at_every_height; f16 bf16);
    for_floats!(suite, regular_weights_take_their_own_kernels; f16 bf16);
    for_floats!(suite, an_odd_width_is_split; f16 bf16);
    for_floats!(suite, mixed_parts_with_every_epilogue; f16 bf16);
    for_floats!(suite, quantized_look_ups; f16 bf16);
    suite.add("weight_only_edges", edges);
    suite.add("weight_only_rows_are_batch_invariant", rows_are_batch_invariant);
    suite.add("a_weight_takes_little_more_than_on_disk", a_weight_takes_little_more_than_on_disk);
    suite.add("bad_stored_weights", bad_stored_weights);
    samples!(suite, weight_only_calls; f16 bf16);
}

/// Random parts of `k` columns, each with its rows.
fn load<T: Float>(rig: &Rig, parts: &[(Format, usize)], k: usize) -> Result<QuantizedWeight<T>> {
    let parts = Vec::from_iter(parts.iter().map(|&(format, n)| Checkpoint::random(rig, format, [n, k])));
    QuantizedWeight::load(&rig.stream, &Vec::from_iter(parts.iter().map(Checkpoint::stored)))
}

fn every_format_at_every_height<T: Float>(rig: &Rig) -> Outcome {
    for (index, format) in formats().enumerate() {
        // The last has enough rows to be expanded.
        let small = [[1, 67, 1024], [17, 9, 256], [129, 5, 32]];
        let large = [[[1, 4099, 4096], [40, 1000, 14336], [700, 700, 1024]][index % 3]];
        for [m, n, k] in rig.cases(&small, &large) {
            let k = awkward_k(format, k);
            let (x, weight) = (rig.random::<T, 2>([m, k], PACKED), load(rig, &[(format, n)], k)?);
            let checked = rig.check(&WeightOnlyLinear::new(&x, &weight), [m, n], PACKED);
            checked.inspect_err(|_| eprintln!("{format:?} at {m} x {n} x {k}"))?;
        }
    }
    Ok(())
}

fn regular_weights_take_their_own_kernels<T: Float>(rig: &Rig) -> Outcome {
    let is_hopper = rig.stream.device().properties().arch == Arch::Sm90;
    let regular = formats().filter(|format| !matches!(format, Format::ActOrder(_)));
    for (index, format) in regular.enumerate() {
        // The last two have ragged tiles, and where the format allows it a ragged step.
        let small = [[1 + index % 8, 32, 768], [9 + index % 8, 32, 640], [9, 21, 256], [70, 130, 192]];
        let large =
            [[1, 4096, 14336], [8, 14336, 1024], [16, 4096, 4096], [64, 1000, 4096], [200, 20_000, 512]];
        let large = [large[index % large.len()]];
        for [m, n, k] in rig.cases(&small, &large) {
            let k: usize =
                if let Format::Gguf(kind) = format { k.next_multiple_of(kind.block_values()) } else { k };
            let (x, weight) = (rig.random::<T, 2>([m, k], PACKED), load(rig, &[(format, n)], k)?);
            let op = WeightOnlyLinear::new(&x, &weight);
            rig.check(&op, [m, n], PACKED).inspect_err(|_| eprintln!("{format:?} at {m} x {n} x {k}"))?;
            let plan = op.plan(&rig.blank([m, n], PACKED))?;
            let runs = |name: &str| plan.launches.iter().any(|launch| launch.kernel.contains(name));
            let is_gemv = m <= 8 || m <= 16 && n % 16 == 0 && !runs("int4");
            assert_eq!(runs("weight_only_gemv"), is_gemv, "{format:?}: {plan}");
            assert_eq!(runs("weight_only_arrange"), is_gemv && m > 8, "{format:?}: {plan}");
            assert_eq!(runs("sm90"), !is_gemv && is_hopper, "{format:?}: {plan}");
        }
    }
    Ok(())
}

/// The PTX manual leaves it undefined if the warps of a warpgroup run different `wgmma`s.
fn a_warpgroup_takes_one_encoding(rig: &Rig) -> Outcome {
    for (rows, suits_hopper) in [(48, false), (64, true)] {
        let weight = load::<f16>(
            rig,
            &[(Format::Gguf(GgufType::Q4_K), rows), (Format::Gguf(GgufType::Q6_K), 32)],
            256,
        )?;
        let plan = WeightOnlyLinear::new(&rig.random([24, 256], PACKED), &weight)
            .plan(&rig.blank([24, rows + 32], PACKED))?;
        assert_eq!(
            plan.launches[0].kernel.contains("sm90"),
            suits_hopper && rig.arch == Arch::Sm90,
            "{plan}"
        );
    }
    Ok(())
}

/// Split-K pads its partial products to an even width, for which the weight has no row.
fn an_odd_width_is_split<T: Float>(rig: &Rig) -> Outcome {
    for format in [Format::Gguf(GgufType::Q3_K), Format::Gguf(GgufType::Q8_0), Format::Gptq(4, 64)] {
        let (x, weight) = (rig.random::<T, 2>([9, 2048], PACKED), load(rig, &[(format, 21)], 2048)?);
        let op = WeightOnlyLinear::new(&x, &weight);
        let plan = op.plan(&rig.blank([9, 21], PACKED))?;
        assert!(plan.launches.iter().any(|launch| launch.kernel.contains("split_k")), "{plan}");
        rig.check(&op, [9, 21], PACKED)?;
    }
    Ok(())
}

fn mixed_parts_with_every_epilogue<T: Float>(rig: &Rig) -> Outcome {
    use Format::*;
    use GgufType::*;
    let weights = [
        (vec![(Gguf(Q4_K), 37), (Gguf(Q4_K), 0), (Gguf(Q6_K), 11), (E4m3([8, 32]), 22)], 2304),
        (vec![(Gguf(Q5_0), 35), (Gguf(Q8_0), 35)], 96),
        (vec![(ActOrder(32), 3), (ActOrder(32), 67)], 77),
        (vec![(Gptq(4, 64), 66), (Awq(64), 6)], 128),
        (vec![(Gguf(Q4_K), 32), (Gguf(Q2_K), 0), (Gguf(Q6_K), 16), (Gguf(MXFP4), 48)], 512),
        (vec![(Gguf(Q4_K), 64), (Gguf(Q6_K), 22)], 256),
        (vec![(Gguf(Q4_K), 72), (Gguf(Q4_K), 72)], 4352),
    ];
    for (parts, k) in weights {
        let weight = load::<T>(rig, &parts, k)?;
        let ([n, _], each) = (weight.shape(), parts.len());
        let bias = rig.random([n], PACKED);
        for (m, placement) in [(2, PACKED), (20, Placement::RAGGED), (130, Placement::STRIDED)] {
            let (x, residual) = (rig.random([m, k], placement), rig.random([m, n / 2], Placement::RAGGED));
            let op = WeightOnlyLinear::new(&x, &weight).alpha(0.5).bias(&bias);
            rig.check(&op.activation(Activation::Gelu), [m, n], placement)?;
            let wide = rig.random::<f32, 2>([m, n], PACKED);
            rig.check(&op.f32_output().residual(&wide), [m, n], placement)?;
            let gated = op.activation(Activation::Silu).gated().residual(&residual);
            rig.check(&gated, [m, n / 2], PACKED).inspect_err(|_| eprintln!("{each} parts, {m} rows"))?;
        }
    }
    Ok(())
}

fn quantized_look_ups<T: Float>(rig: &Rig) -> Outcome {
    let (ids, positions) = (rig.stream.upload(&[4, 0, 4, 6], [4])?, rig.stream.upload(&[1, 1, 0, 2], [4])?);
    for (index, format) in formats().enumerate() {
        let (k, placement) = (awkward_k(format, 1024), [PACKED, Placement::RAGGED][index % 2]);
        let (table, places) = (load::<T>(rig, &[(format, 7)], k)?, rig.random([3, k], placement));
        let (rows, all) = (
            rig.check(&Embedding::quantized(&table, &ids), [4, k], placement)?,
            table.dequantize(&rig.stream)?,
        );
        assert_eq!(rows, [4, 0, 4, 6].map(|id| &all[id * k..][..k]).concat(), "{format:?}");
        rig.check(&Embedding::quantized(&table, &ids).plus(&places, &positions), [4, k], PACKED)?;
    }
    let table = load::<T>(rig, &[(Format::ActOrder(32), 5)], 1100)?;
    rig.refuses(&Embedding::quantized(&table, &ids), [4, 64], "Shape", &["`table`", "[5, 1100]"])?;
    for naive in [false, true] {
        let (op, mut output) =
            (Embedding::quantized(&table, &ids), rig.stream.upload(&[T::from_f32(1.0); 4400], [4, 1100])?);
        if naive { op.launch_naive(&rig.stream, &mut output) } else { op.launch(&rig.stream, &mut output) }?;
        let (values, bad) = rig.stream.download_with_bad_rows(&output)?;
        assert_eq!(named(&bad), [("ids", 3, 6.0)]);
        assert_all(&values[3 * 1100..], 0.0);
    }
    Ok(())
}

fn edges(rig: &Rig) -> Outcome {
    let format = Format::Int8([1, WHOLE_ROW]);
    for [m, n, k] in [[0, 8, 64], [4, 0, 64], [3, 4, 0], [200, 4, 0], [2, 1, 1], [200, 3, 33]] {
        let (x, weight) = (rig.random::<bf16, 2>([m, k], PACKED), load(rig, &[(format, n)], k)?);
        rig.check(&WeightOnlyLinear::new(&x, &weight).bias(&rig.random([n], PACKED)), [m, n], PACKED)?;
    }
    // The columns that pad a unit must not overflow where the real ones do not.
    let huge = StoredWeight::int8(&[1], &[6e4f32][..], [1, 1], [1, 1]);
    let (x, weight) = (rig.constant::<f16, 2>([1, 1], 0.5), QuantizedWeight::load(&rig.stream, &[huge])?);
    assert_eq!(rig.check(&WeightOnlyLinear::new(&x, &weight), [1, 1], PACKED)?, [f16::from_f32(3e4)]);
    Ok(())
}

fn rows_are_batch_invariant(rig: &Rig) -> Outcome {
    let (rig, [m, n, k]) = (&rig.batch_invariant()?, [140, 40, 2304]);
    let (x, weight) =
        (rig.random::<bf16, 2>([m, k], PACKED), load(rig, &[(Format::Gguf(GgufType::Q4_K), n)], k)?);
    let product = |rows: std::ops::Range<usize>| {
        let mut output = rig.stream.zeros([rows.len(), n])?;
        WeightOnlyLinear::new(x.view().slice(0, rows)?, &weight).launch(&rig.stream, &mut output)?;
        rig.stream.download(&output)
    };
    let all = product(0..m)?;
    for rows in [0..1, 139..140, 3..19, 50..83] {
        assert_eq!(bits(&product(rows.clone())?), bits(&all[rows.start * n..rows.end * n]));
    }
    Ok(())
}

fn a_weight_takes_little_more_than_on_disk(rig: &Rig) -> Outcome {
    for format in formats() {
        let checkpoint = Checkpoint::random(rig, format, [128, 768]);
        let bytes = QuantizedWeight::<bf16>::load(&rig.stream, &[checkpoint.stored()])?.bytes();
        let most = if let Format::Gguf(GgufType::Q2_K | GgufType::Q3_K) = format { 1.35 } else { 1.1 };
        assert!(bytes as f64 <= most * checkpoint.bytes_on_disk() as f64, "{format:?} takes {bytes}");
    }
    Ok(())
}

fn bad_stored_weights(rig: &Rig) -> Outcome {
    let changed = |format, change: fn(&mut Checkpoint)| {
        let mut checkpoint = Checkpoint::random(rig, format, [8, 256]);
        change(&mut checkpoint);
        QuantizedWeight::<f16>::load(&rig.stream, &[checkpoint.stored()])
    };
    let (gguf, ordered) = (Format::Gguf(GgufType::Q4_K), Format::ActOrder(64));
    assert_refused(changed(gguf, |it| it.bytes.truncate(100)), "Shape", &["`bytes`", "[100]", "[8, 144]"]);
    assert_refused(changed(gguf, |it| it.shape[1] = 128), "Shape", &["`shape`", "blocks of 256"]);
    assert_refused(changed(gguf, |it| it.shape[0] = usize::MAX), "Shape", &["`shape`"]);
    assert_refused(changed(Format::Mxfp4, |it| it.exponents.push(0)), "Shape", &["`scales`", "[65]"]);
    assert_refused(changed(ordered, |it| it.words[0].push(0)), "Shape", &["`qweight`", "[32, 8]"]);
    assert_refused(changed(ordered, |it| it.words[1].clear()), "Shape", &["`qzeros`", "[4, 1]"]);
    assert_refused(changed(ordered, |it| it.scales.truncate(8)), "Shape", &["`scales`", "[8]"]);
    assert_refused(changed(ordered, |it| it.g_idx.truncate(8)), "Shape", &["`g_idx`", "[8]"]);
    assert_refused(changed(ordered, |it| it.g_idx[7] = 4), "Value", &["`g_idx`", "4 at index 7", "below 4"]);
    assert_refused(changed(ordered, |it| it.g_idx[7] = -1), "Value", &["`g_idx`", "-1 at index 7"]);
    assert_refused(changed(ordered, |it| it.g_idx.fill(0)), "Value", &["`g_idx`", "64 columns"]);
    assert_refused(changed(ordered, |it| it.format = Format::Gptq(3, 64)), "Value", &["`bits`", "4 or 8"]);
    assert_refused(
        changed(ordered, |it| it.format = Format::Awq(16)),
        "Value",
        &["`group`", "multiple of 32"],
    );
    assert_refused(changed(ordered, |it| it.format = Format::Int8([0, 32])), "Value", &["`block`"]);

    assert_refused(load::<f16>(rig, &[], 256), "Shape", &["`parts`", "1 to 4"]);
    assert_refused(load::<f16>(rig, &[(gguf, 1); 5], 256), "Shape", &["`parts`", "[5]"]);
    assert_refused(load::<f16>(rig, &[(gguf, 1), (ordered, 8)], 256), "Value", &["`g_idx`", "part 1"]);
    assert_refused(load::<f32>(rig, &[(gguf, 1)], 256), "Value", &["f32", "f16 or bf16"]);
    let [short, long] = [256, 512].map(|k| Checkpoint::random(rig, gguf, [1, k]));
    let uneven = QuantizedWeight::<f16>::load(&rig.stream, &[short.stored(), long.stored()]);
    assert_refused(uneven, "Shape", &["`shape`", "[1, 512]"]);
    let scattered = QuantizedWeight::<f16>::load(&rig.stream, &[short.stored().g_idx(&short.g_idx)]);
    assert_refused(scattered, "Shape", &["`g_idx`", "GGUF"]);
    Ok(())
}

/// Each height of tile with every kind of code and of scale, then act-order, an expansion and a look-up.
fn weight_only_calls<T: Float>(samples: &Samples) -> Outcome {
    use Format::*;
    use GgufType::*;
    let rig = samples.rig;
    let nested = [(Gguf(Q2_K), 9), (Gguf(Q5_K), 30), (Gguf(Q6_K), 24), (Gguf(IQ4_NL), 9)];
    let plain = [(Gguf(MXFP4), 9), (Gguf(Q4_1), 30), (Gptq(8, 64), 24), (E4m3([4, 128]), 9)];
    let regular = [(Gguf(Q4_K), 64), (Gguf(Q6_K), 32)];
    for (parts, m, k) in [
        (&nested[..], 3, 2304),
        (&plain, 24, 544),
        (&[(ActOrder(32), 72)], 3, 77),
        (&plain, 129, 96),
        (&regular, 3, 1024),
        (&regular, 7, 1024),
        (&regular, 12, 1024),
        (&[(Gguf(Q4_K), 64), (Gguf(Q6_K), 30)], 12, 512),
        (&regular, 24, 1024),
    ] {
        let (m, weight) = (samples.rows(m), load::<T>(rig, parts, k)?);
        samples.run(WeightOnlyLinear::new(&rig.random([m, k], PACKED), &weight), [m, weight.shape()[0]])?;
        let ids = Vec::from_iter((0..samples.rows(3) as i32).map(|token| 30 * token));
        samples.run(Embedding::quantized(&weight, &rig.stream.upload(&ids, [ids.len()])?), [ids.len(), k])?;
    }
    Ok(())
}
