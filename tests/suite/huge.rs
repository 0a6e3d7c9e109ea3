//! Tensors past 2^31 and 2^32 elements, where an index cut to 32 bits would show.

use std::fs::File;

use ferrokern::{
    Activation, Attention, BiasActivation, CacheAppend, Cast, Dequantize, Embedding, GatedActivation,
    Int4Linear, Int4Weight, LayerNorm, Linear, MeanPool, MergeAttention, Op, Permute, Quantize,
    QuantizedLinear, RmsNorm, Rope, Sample, Softmax, Tensor, Transpose, View, bf16, f16,
};

use crate::support::{Outcome, Place, Rig, Suite, assert_all};

/// With rows of `WIDTH`, the last starts at element 2^31.
const ROWS: usize = 524_289;
const WIDTH: usize = 4096;

pub fn register(suite: &mut Suite) {
    suite.add_where("relu_counts_past_u32", Place::gpu, relu_counts_past_u32);
    suite.add_where("layer_norm", Place::gpu, layer_norm);
    suite.add_where("rms_norm_and_softmax", Place::gpu, rms_norm_and_softmax);
    suite.add_where("gate_and_cast", Place::gpu, gate_and_cast);
    suite.add_where("look_up_and_pooling", Place::gpu, look_up_and_pooling);
    suite.add_where("transpose", Place::gpu, transpose);
    suite.add_where("linear", Place::gpu, linear);
    suite.add_where("quantized", Place::gpu, quantized);
    suite.add_where("attention", Place::gpu, attention);
    suite.add_where("prefill_and_merge", Place::gpu, prefill_and_merge);
    suite.add_where("rope_and_append", Place::gpu, rope_and_append);
    suite.add_where("sample", Place::gpu, sample);
    suite.add("the_plan_counts_past_u32", the_plan_counts_past_u32);
}

/// Each of these takes some 8 GB, so they take turns, also when the suite is split over processes.
fn alone() -> File {
    let program = std::env::current_exe().and_then(File::open).unwrap();
    program.lock().unwrap();
    program
}

/// Zeros, but for the last row.
fn ending_in(rig: &Rig, last: impl Fn(usize) -> f32) -> Outcome<Tensor<f16, 2>> {
    rows_ending_in(rig, ROWS, last)
}

fn rows_ending_in(rig: &Rig, rows: usize, last: impl Fn(usize) -> f32) -> Outcome<Tensor<f16, 2>> {
    let mut tensor = rig.stream.zeros([rows, WIDTH])?;
    let row: Vec<f16> = (0..WIDTH).map(|column| f16::from_f32(last(column))).collect();
    rig.stream.write(tensor.view_mut().slice(0, rows - 1..)?, &row)?;
    Ok(tensor)
}

/// Checks both ends, where a wrapped index lands and where it should have, and a sample between them.
fn assert_rows(rig: &Rig, output: View<f16, 2>, others: f32, last: impl Fn(usize) -> f32) -> Outcome {
    let rows = output.shape()[0];
    for start in (0..rows - 64).step_by(rows / 16).chain([rows - 65]) {
        assert_all(&rig.stream.download(output.slice(0, start..start + 64)?)?, others);
    }
    let row = rig.stream.download(output.slice(0, rows - 1..)?)?;
    row.into_iter()
        .enumerate()
        .for_each(|(column, y)| assert_eq!(y.to_f32(), last(column), "column {column}"));
    Ok(())
}

fn relu_counts_past_u32(rig: &Rig) -> Outcome {
    const LEN: usize = (1 << 32) + 1024;
    let (_turn, ones) = (alone(), rig.constant::<f16, 1>([1024], 1.0));
    let (mut x, mut y) = (rig.stream.zeros([LEN / 1024, 1024])?, rig.stream.zeros([LEN])?);
    BiasActivation::in_place().bias(&ones).launch(&rig.stream, &mut x)?;
    BiasActivation::new(x.view().reshape([LEN])?).activation(Activation::Relu).launch(&rig.stream, &mut y)?;
    assert_rows(rig, y.view().reshape([LEN / 1024, 1024])?, 1.0, |_| 1.0)
}

fn layer_norm(rig: &Rig) -> Outcome {
    let (_turn, sign) = (alone(), |column: usize| [1.0, -1.0][column % 2]);
    let (x, mut y) = (ending_in(rig, |column| 2.0 * sign(column))?, rig.stream.zeros([ROWS, WIDTH])?);
    let (weight, bias) = (rig.constant([WIDTH], 1.0), rig.constant([WIDTH], 3.0));
    LayerNorm::new(&x, &weight).bias(&bias).launch(&rig.stream, &mut y)?;
    assert_rows(rig, y.view(), 3.0, |column| 3.0 + sign(column))
}

fn rms_norm_and_softmax(rig: &Rig) -> Outcome {
    let _turn = alone();
    let (x, mut y) = (ending_in(rig, |_| 2.0)?, ending_in(rig, |_| f32::NAN)?);
    RmsNorm::new(&x, &rig.constant([WIDTH], 1.0)).launch(&rig.stream, &mut y)?;
    assert_rows(rig, y.view(), 0.0, |_| 1.0)?;

    let (one_hot, mut y) = (|column: usize| f32::from(column == 7), x);
    Softmax::new(&ending_in(rig, one_hot)?).scale(100.0).launch(&rig.stream, &mut y)?;
    assert_rows(rig, y.view(), 1.0 / WIDTH as f32, one_hot)
}

fn gate_and_cast(rig: &Rig) -> Outcome {
    let _turn = alone();
    let (x, mut y) = (ending_in(rig, |_| 3.0)?, ending_in(rig, |_| f32::NAN)?);
    GatedActivation::new(Activation::Relu, &x, &x).launch(&rig.stream, &mut y)?;
    assert_rows(rig, y.view(), 0.0, |_| 9.0)?;

    let mut other = rig.stream.zeros::<bf16, 2>([ROWS, WIDTH])?;
    Cast::new(&x).launch(&rig.stream, &mut other)?;
    Cast::new(&other).launch(&rig.stream, &mut y)?;
    assert_rows(rig, y.view(), 0.0, |_| 3.0)
}

fn look_up_and_pooling(rig: &Rig) -> Outcome {
    let (_turn, counting) = (alone(), (0..=ROWS as i32).collect::<Vec<_>>());
    let (x, mut y) = (ending_in(rig, |_| 6.0)?, ending_in(rig, |_| f32::NAN)?);
    let counting = rig.stream.upload(&counting, [ROWS + 1])?;
    Embedding::new(&x, counting.view().slice(0, ..ROWS)?).launch(&rig.stream, &mut y)?;
    assert_rows(rig, y.view(), 0.0, |_| 6.0)?;

    let (last_two, mut means) = (counting.view().slice(0, ROWS - 2..)?, rig.stream.zeros([2, WIDTH])?);
    MeanPool::new(&x, last_two).launch(&rig.stream, &mut means)?;
    assert_eq!(rig.stream.download(&means)?, [[0.0; WIDTH], [6.0; WIDTH]].concat());
    Ok(())
}

fn transpose(rig: &Rig) -> Outcome {
    let (_turn, last) = (alone(), |column: usize| (column % 1000 + 1) as f32);
    let (mut x, mut y) = (ending_in(rig, last)?, rig.stream.zeros([WIDTH, ROWS])?);
    Transpose::new(&x).launch(&rig.stream, &mut y)?;
    let mut origin = rig.stream.download(y.view().slice(0, WIDTH - 1..)?)?;
    assert_eq!(origin.pop(), Some(f16::from_f32(last(WIDTH - 1))));
    assert_all(&origin, 0.0);
    BiasActivation::in_place().bias(&rig.constant([WIDTH], f32::NAN)).launch(&rig.stream, &mut x)?;
    Permute::new(&y, [1, 0]).launch(&rig.stream, &mut x)?;
    assert_rows(rig, x.view(), 0.0, last)
}

fn linear(rig: &Rig) -> Outcome {
    let _turn = alone();
    let (mut tall, mut thin) = (ending_in(rig, |_| 0.5)?, rig.stream.zeros([ROWS, 8])?);
    let (ones, bias) = (rig.constant([8, WIDTH], 1.0), rig.constant([8], 2.0));
    Linear::new(&tall, &ones).bias(&bias).launch(&rig.stream, &mut thin)?;
    assert_rows(rig, thin.view(), 2.0, |_| 2050.0)?;

    let mut flat = rig.stream.zeros([8, ROWS])?;
    Linear::new(&ones, &tall).launch(&rig.stream, &mut flat)?;
    assert_rows(rig, flat.view().transpose(), 0.0, |_| 2048.0)?;

    Linear::new(&thin, &rig.constant([WIDTH, 8], 0.125)).launch(&rig.stream, &mut tall)?;
    assert_rows(rig, tall.view(), 2.0, |_| 2050.0)
}

fn quantized(rig: &Rig) -> Outcome {
    let _turn = alone();
    let (mut x, mut thin) = (ending_in(rig, |_| 127.0 / 16.0)?, rig.stream.zeros([ROWS, 8])?);
    let (mut quantized, mut scales) = (rig.stream.zeros::<i8, 2>([ROWS, WIDTH])?, rig.stream.zeros([ROWS])?);
    Quantize::dynamic(&x, &mut scales).launch(&rig.stream, &mut quantized)?;
    let (ones, one) = (rig.constant([8, WIDTH], 1.0), rig.constant([1], 1.0));
    QuantizedLinear::new(&quantized, &scales, &ones, &one).launch(&rig.stream, &mut thin)?;
    assert_rows(rig, thin.view(), 0.0, |_| 32512.0)?;

    Dequantize::new(&quantized, &rig.constant([1], 2.0 / 127.0)).launch(&rig.stream, &mut x)?;
    assert_rows(rig, x.view(), 0.0, |_| 2.0)?;

    let gain = rig.constant([WIDTH], 254.0);
    RmsNorm::new(&x, &gain).quantize_dynamic(&mut scales).launch(&rig.stream, &mut quantized)?;
    QuantizedLinear::new(&quantized, &scales, &ones, &one)
        .alpha(1.0 / 4096.0)
        .launch(&rig.stream, &mut thin)?;
    assert_rows(rig, thin.view(), 0.0, |_| 254.0)?;

    let weight =
        Int4Weight::pack(&rig.stream, &[1; 8 * WIDTH], &[f16::ONE; 256], &[0; 256], [8, WIDTH], 128)?;
    Int4Linear::new(&x, &weight).launch(&rig.stream, &mut thin)?;
    assert_rows(rig, thin.view(), 0.0, |_| 8192.0)
}

/// Sequences of one token, whose output is their value.
fn attention(rig: &Rig) -> Outcome {
    const SHAPE: [usize; 4] = [ROWS, 1, WIDTH / 128, 128];
    let _turn = alone();
    let (x, mut y) = (ending_in(rig, |_| 2.0)?, ending_in(rig, |_| f32::NAN)?);
    let heads = x.view().reshape(SHAPE)?.slice(2, ..1)?;
    Attention::new(heads, heads, heads).launch(&rig.stream, y.view_mut().reshape(SHAPE)?.slice(2, ..1)?)?;
    assert_rows(rig, y.view().slice(1, ..128)?, 0.0, |_| 2.0)
}

/// Under a causal mask, each token sees only zeros, but for the last, which sees little but itself.
fn prefill_and_merge(rig: &Rig) -> Outcome {
    const SHAPE: [usize; 4] = [ROWS.div_ceil(16), 16, WIDTH / 128, 128];
    let (_turn, rows) = (alone(), 16 * SHAPE[0]);
    let x = rows_ending_in(rig, rows, |_| 2.0)?;
    let (heads, log_sums) = (x.view().reshape(SHAPE)?.slice(2, ..1)?, rig.stream.zeros([SHAPE[0], 16, 1])?);
    let causal = Attention::new(heads, heads, heads).causal();
    for call in 0..3 {
        let mut y = rows_ending_in(rig, rows, |_| f32::NAN)?;
        let output = y.view_mut().reshape(SHAPE)?.slice(2, ..1)?;
        match call {
            0 => causal.launch(&rig.stream, output),
            1 => causal.window(3).launch(&rig.stream, output),
            _ => MergeAttention::new(heads, &log_sums, heads, &log_sums).launch(&rig.stream, output),
        }?;
        assert_rows(rig, y.view().slice(1, ..128)?, 0.0, |_| 2.0)?;
    }
    Ok(())
}

/// The last token has half a turn, and is appended to the last slot.
fn rope_and_append(rig: &Rig) -> Outcome {
    const HEADS: [usize; 3] = [ROWS, WIDTH / 128, 128];
    let (_turn, stream) = (alone(), &rig.stream);
    let (x, mut y) = (ending_in(rig, |_| 2.0)?, ending_in(rig, |_| f32::NAN)?);
    let (half_turn, ones) =
        (rig.constant([64], std::f32::consts::PI), stream.upload(&vec![1; ROWS], [ROWS])?);
    let heads = x.view().reshape(HEADS)?;
    Rope::new(heads, &half_turn, &ones).launch(stream, y.view_mut().reshape(HEADS)?)?;
    assert_rows(rig, y.view(), 0.0, |_| -2.0)?;

    let slots = stream.upload(&(0..ROWS as i32).collect::<Vec<_>>(), [ROWS])?;
    CacheAppend::new(heads, &slots).launch(stream, y.view_mut().reshape([ROWS, 1, WIDTH / 128, 128])?)?;
    assert_rows(rig, y.view(), 0.0, |_| 2.0)
}

fn sample(rig: &Rig) -> Outcome {
    let (_turn, mut ids) = (alone(), rig.stream.upload(&vec![-1; ROWS], [ROWS])?);
    Sample::argmax(&ending_in(rig, |column| f32::from(column == 777))?).launch(&rig.stream, &mut ids)?;
    assert!(rig.stream.download(&ids)? == [vec![0; ROWS - 1], vec![777]].concat());
    Ok(())
}

fn the_plan_counts_past_u32(rig: &Rig) -> Outcome {
    let row = rig.constant::<f16, 1>([1024], 1.0);
    let blocks = |rows: usize| -> Outcome<u32> {
        let view = row.view().broadcast([rows, 1024])?;
        Ok(BiasActivation::new(view).activation(Activation::Relu).plan(view)?.launches[0].blocks)
    };
    assert_eq!(blocks(1)?, 1);
    assert!(blocks((1 << 22) + 1)? >= blocks(1 << 21)?);

    // Attention takes a block for each sequence here, which is more than one grid holds.
    let tokens = row.view().slice(0, ..8)?.broadcast([1 << 32, 1, 1, 8])?;
    let launches = Attention::new(tokens, tokens, tokens).plan(tokens)?.launches;
    assert_eq!(launches.iter().map(|launch| u64::from(launch.blocks)).sum::<u64>(), 1 << 32);
    Ok(())
}
