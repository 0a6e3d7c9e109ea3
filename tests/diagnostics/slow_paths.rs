//! Each slow path shows in the plan, and following its advice clears it. Nothing here launches.

use std::num::NonZeroU32;

use ferrokern::{
    Arch, Attention, CacheAppend, Device, Embedding, Error, Linear, MatMul, Op, Plan, QuantizedWeight,
    Result, Sample, Simulator, Softmax, Stream, WeightOnlyLinear, bf16,
};

fn streams() -> [Stream; 2] {
    [Arch::Sm80, Arch::Sm90].map(|arch| Device::simulated(arch).stream().unwrap())
}

#[track_caller]
fn assert_warns(plan: Plan, words: &str) {
    assert!(matches!(&plan.warnings[..], [warning] if warning.contains(words)), "{plan}");
    assert!(plan.to_string().contains(words));
}

#[track_caller]
fn assert_fast(plan: Plan) {
    assert!(plan.warnings.is_empty(), "{plan}");
}

#[test]
fn exact_f32_is_slow_unless_the_rows_are_few() -> Result<()> {
    for stream in streams() {
        let (x, row) = (stream.zeros::<f32, 2>([64, 64])?, stream.zeros([1, 64])?);
        assert_warns(Linear::new(&x, &x).plan(&x)?, "`tf32()`");
        assert_fast(Linear::new(&x, &x).tf32().plan(&x)?);
        assert_fast(Linear::new(&row, &x).plan(&row)?);
    }
    Ok(())
}

#[test]
fn a_misaligned_or_crosswise_operand_is_gathered() -> Result<()> {
    for stream in streams() {
        let (odd, x) = (stream.zeros::<bf16, 2>([64, 63])?, stream.zeros([64, 64])?);
        assert_warns(Linear::new(&odd, &odd).plan(&x)?, "element by element");
        let padded = x.view().slice(1, ..63)?;
        assert_fast(Linear::new(padded, padded).plan(&x)?);
        assert_fast(MatMul::new(&x, &x).plan(&x)?);

        let wide = stream.zeros::<f32, 2>([64, 64])?;
        assert_warns(MatMul::new(&wide, &wide).tf32().plan(&wide)?, "contiguous along K");
        assert_fast(MatMul::new(&wide, wide.view().transpose()).tf32().plan(&wide)?);
    }
    Ok(())
}

#[test]
fn an_aligned_product_of_4_bit_weights_is_fast() -> Result<()> {
    for stream in streams() {
        let weight = QuantizedWeight::quantize(&stream, &[ferrokern::f16::ONE; 64 * 64], [64, 64], 32)?;
        let x = stream.zeros([64, 64])?;
        assert_fast(WeightOnlyLinear::new(&x, &weight).plan(&x)?);
    }
    Ok(())
}

#[test]
fn only_hopper_minds_an_odd_output() -> Result<()> {
    let [portable, hopper] = streams().map(|stream| {
        let (x, weight) = (stream.zeros::<bf16, 2>([64, 64])?, stream.zeros([63, 64])?);
        Linear::new(&x, &weight).plan(&stream.zeros([64, 63])?)
    });
    assert_fast(portable?);
    assert_warns(hopper?, "TMA cannot store");
    Ok(())
}

#[test]
fn attention_says_why_it_takes_the_portable_kernel() -> Result<()> {
    let [portable, hopper] = streams();
    let plan = |stream: &Stream, columns: std::ops::Range<usize>| {
        let tokens = stream.zeros::<bf16, 4>([1, 32, 1, 72])?;
        let heads = tokens.view().slice(3, columns)?;
        Attention::new(heads, heads, heads).plan(heads)
    };
    assert_fast(plan(&hopper, 0..64)?);
    assert_fast(plan(&portable, 0..32)?);
    for (columns, words) in [(0..32, "heads of up to 32"), (1..65, "misaligned heads")] {
        let plan = plan(&hopper, columns)?;
        assert!(plan.launches[0].kernel.starts_with("attention_sm80"), "{plan}");
        assert_warns(plan, words);
    }
    let exact = hopper.zeros::<f32, 4>([1, 32, 1, 64])?;
    assert_warns(Attention::new(&exact, &exact, &exact).plan(&exact)?, "use f16 or bf16");
    Ok(())
}

fn with_sms(count: u32) -> Result<Stream> {
    Simulator::new(Arch::Sm90).sm_count(NonZeroU32::new(count).unwrap()).open().stream()
}

#[test]
fn a_large_call_on_few_sms_is_slow() -> Result<()> {
    let stream = with_sms(132)?;
    let x = stream.zeros::<bf16, 2>([32768, 768])?;
    let (row, rows) = (x.view().reshape([1, 32768 * 768])?, x.view().reshape([256, 128 * 768])?);
    assert_warns(Softmax::new(row).plan(row)?, "most SMs idle");
    assert_fast(Softmax::new(rows).plan(rows)?);
    assert_fast(Softmax::new(x.view().slice(0, ..1)?).plan(x.view().slice(0, ..1)?)?);

    // Little of a table or of a pool of pages is touched.
    let (one, pool) = (stream.zeros([1])?, x.view().reshape([2048, 16, 6, 128])?);
    let token = pool.slice(0, ..1)?.slice(1, ..1)?;
    assert_fast(Embedding::new(&x, &one).plan(x.view().slice(0, ..1)?)?);
    assert_fast(CacheAppend::new(token.reshape([1, 6, 128])?, &one).plan(pool)?);
    assert_fast(Attention::new(token, pool, pool).paged(&stream.zeros([1, 4])?, &one).plan(token)?);
    Ok(())
}

#[test]
fn a_call_of_many_launches_is_slow() -> Result<()> {
    // One SM's scratch memory holds the summaries of 16 such rows.
    let stream = with_sms(1)?;
    let (row, ids) = (stream.zeros::<f32, 2>([1, 131_072])?, stream.zeros([100])?);
    let plan =
        |rows| Sample::argmax(row.view().broadcast([rows, 131_072])?).plan(ids.view().slice(0, ..rows)?);
    assert_warns(plan(100)?, "many launches");
    assert_fast(plan(32)?);
    Ok(())
}

#[test]
fn resources_need_a_gpu_and_a_known_kernel() -> Result<()> {
    let [stream, _] = streams();
    let x = stream.zeros::<f32, 1>([8])?;
    let mut launch = Softmax::new(&x).plan(&x)?.launches.remove(0);
    assert_eq!(stream.device().resources(&launch)?, None);
    launch.kernel = "fft_f32";
    assert!(matches!(stream.device().resources(&launch), Err(Error::Value(_))));
    Ok(())
}
