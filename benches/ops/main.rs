//! Each op's tuned kernel against its naive one, in bf16, timed on the GPU with events.
//!
//! The memory-bound ops move 128 MiB or more, several times any L2 cache. The others are small enough that a
//! naive launch takes a fraction of a second.

mod launch;

use std::process::ExitCode;
use std::time::Duration;

use criterion::{Bencher, Criterion, SamplingMode, Throughput};
use ferrokern::{
    Activation, Attention, BiasActivation, CacheAppend, Cast, Dequantize, Device, Element, Embedding, Error,
    GatedActivation, Int4Linear, Int4Weight, LayerNorm, Linear, MatMul, MeanPool, MergeAttention, Op,
    Permute, Quantize, Quantized, QuantizedLinear, Result, RmsNorm, Rope, RopeFrequencies, Sample, Softmax,
    Stream, Tensor, Transpose, bf16, e4m3,
};

/// Four seconds for each benchmark, and criterion's analysis, come to about three minutes.
const WARM_UP: Duration = Duration::from_secs(1);
const MEASUREMENT: Duration = Duration::from_secs(3);
/// Few enough that the slowest naive kernel fits the time.
const SAMPLES: usize = 20;

fn main() -> ExitCode {
    let gpu_required = std::env::var_os("FERROKERN_REQUIRE_GPU").is_some_and(|value| value == "1");
    let outcome = match Device::open(0) {
        Err(why @ (Error::NoDriver { .. } | Error::NoDevice { .. } | Error::Unsupported { .. }))
            if !gpu_required =>
        {
            println!("No GPU, so nothing is timed: {why}");
            Ok(())
        }
        device => device.and_then(|device| run(&device)),
    };
    if let Err(error) = outcome {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run(device: &Device) -> Result<()> {
    eprintln!("{}", device.properties());
    let criterion =
        Criterion::default().warm_up_time(WARM_UP).measurement_time(MEASUREMENT).sample_size(SAMPLES);
    let mut bench = Bench { criterion: criterion.configure_from_args(), stream: device.stream()? };
    for op in [
        element_wise,
        rows,
        layout,
        tokens,
        generation,
        products,
        quantized::<i8>,
        quantized::<e4m3>,
        int4,
        attention,
        launch::overhead,
    ] {
        op(&mut bench)?;
    }
    bench.criterion.final_summary();
    Ok(())
}

const SHAPE: [usize; 2] = [16384, 4096];

fn element_wise(bench: &mut Bench) -> Result<()> {
    let (x, up, bias) = (bench.random(SHAPE)?, bench.random(SHAPE)?, bench.random([SHAPE[1]])?);
    let op = BiasActivation::new(&x).bias(&bias).activation(Activation::Relu);
    bench.compare("bias_relu/16384x4096", op, SHAPE, passes(2))?;
    bench.compare("swiglu/16384x4096", GatedActivation::new(Activation::Silu, &x, &up), SHAPE, passes(3))?;
    bench.compare::<f32, 2>("cast_to_f32/16384x4096", Cast::new(&x), SHAPE, passes(3))
}

fn rows(bench: &mut Bench) -> Result<()> {
    let (x, weight, bias) = (bench.random(SHAPE)?, bench.random([SHAPE[1]])?, bench.random([SHAPE[1]])?);
    bench.compare("layer_norm/16384x4096", LayerNorm::new(&x, &weight).bias(&bias), SHAPE, passes(2))?;
    bench.compare("rms_norm/16384x4096", RmsNorm::new(&x, &weight), SHAPE, passes(2))?;
    bench.compare("softmax/16384x4096", Softmax::new(&x), SHAPE, passes(2))
}

fn layout(bench: &mut Bench) -> Result<()> {
    let x = bench.random([8192, 8192])?;
    bench.compare("transpose/8192x8192", Transpose::new(&x), [8192, 8192], passes(2))?;
    let op = Permute::nchw_to_nhwc(x.view().reshape([64, 256, 64, 64])?);
    bench.compare("nchw_to_nhwc/64x256x64x64", op, [64, 64, 64, 256], passes(2))
}

fn tokens(bench: &mut Bench) -> Result<()> {
    let (x, mut ids) = (bench.random(SHAPE)?, (0..SHAPE[0] as i32).collect::<Vec<_>>());
    fastrand::shuffle(&mut ids);
    let starts: Vec<i32> = (0..=256).map(|sequence| 64 * sequence).collect();
    let (ids, starts) = (bench.stream.upload(&ids, [SHAPE[0]])?, bench.stream.upload(&starts, [257])?);
    bench.compare("embedding/16384x4096", Embedding::new(&x, &ids), SHAPE, passes(2))?;
    bench.compare("mean_pool/256x64x4096", MeanPool::new(&x, &starts).normalize(), [256, SHAPE[1]], passes(1))
}

fn generation(bench: &mut Bench) -> Result<()> {
    let (x, mut slots) = (bench.random(SHAPE)?, (0..SHAPE[0] as i32).collect::<Vec<_>>());
    fastrand::shuffle(&mut slots);
    let (heads, slots) = (x.view().reshape([SHAPE[0], 32, 128])?, bench.stream.upload(&slots, [SHAPE[0]])?);
    let frequencies = RopeFrequencies::new(128, 500_000.0).upload(&bench.stream)?;
    bench.compare("rope/16384x32x128", Rope::new(heads, &frequencies, &slots), heads.shape(), passes(2))?;
    bench.compare(
        "cache_append/16384x32x128",
        CacheAppend::new(heads, &slots),
        [1024, 16, 32, 128],
        passes(2),
    )?;

    let mut offsets = bench.stream.zeros([512])?;
    let op = Sample::new(x.view().reshape([512, 131_072])?, 0, &mut offsets).top_k(50).top_p(0.9);
    bench.compare("sample/512x131072", op, [512], passes(1))
}

fn products(bench: &mut Bench) -> Result<()> {
    let [m, n, k] = [4096, 2048, 2048];
    let (x, weight) = (bench.random([m, k])?, bench.random([n, k])?);
    bench.compare(
        &format!("linear/{m}x{n}x{k}"),
        Linear::new(&x, &weight),
        [m, n],
        operations(2 * m * n * k),
    )?;
    bench.compare(&format!("matmul/{m}x{n}x{k}"), MatMul::new(&x, &weight), [m, n], operations(2 * m * n * k))
}

fn quantized<Q: Quantized>(bench: &mut Bench) -> Result<()> {
    let (x, mut scales, mut quantized) =
        (bench.random(SHAPE)?, bench.stream.zeros([SHAPE[0]])?, bench.stream.zeros::<Q, 2>(SHAPE)?);
    let (name, bytes) = (Q::NAME, Throughput::BytesDecimal((3 * SHAPE[0] * SHAPE[1]) as u64));
    let op = Quantize::dynamic(&x, &mut scales);
    op.launch(&bench.stream, &mut quantized)?;
    bench.compare::<Q, 2>(&format!("quantize_{name}/16384x4096"), op, SHAPE, bytes.clone())?;
    let gain = bench.random([SHAPE[1]])?;
    let op = RmsNorm::new(&x, &gain).quantize_dynamic(&mut scales);
    bench.compare::<Q, 2>(&format!("rms_norm_to_{name}/16384x4096"), op, SHAPE, bytes.clone())?;
    bench.compare::<bf16, 2>(
        &format!("dequantize_{name}/16384x4096"),
        Dequantize::new(&quantized, &scales),
        SHAPE,
        bytes,
    )?;

    let [m, n, k] = [2048, 2048, SHAPE[1]];
    let (quantized, scales) = (quantized.view(), scales.view());
    let op = QuantizedLinear::new(
        quantized.slice(0, ..m)?,
        scales.slice(0, ..m)?,
        quantized.slice(0, m..m + n)?,
        scales.slice(0, m..m + n)?,
    );
    bench.compare::<bf16, 2>(&format!("linear_{name}/{m}x{n}x{k}"), op, [m, n], operations(2 * m * n * k))
}

fn int4(bench: &mut Bench) -> Result<()> {
    let [m, n, k] = [16, 14336, 4096];
    let (x, values) = (bench.random([m, k])?, bench.stream.download(&bench.random([n, k])?)?);
    let weight = Int4Weight::quantize(&bench.stream, &values, [n, k], 128)?;
    bench.compare(
        &format!("linear_int4/{m}x{n}x{k}"),
        Int4Linear::new(&x, &weight),
        [m, n],
        operations(2 * m * n * k),
    )
}

fn attention(bench: &mut Bench) -> Result<()> {
    let shape @ [batch, length, heads, dim] = [1, 2048, 16, 128];
    let (q, k, v) = (bench.random(shape)?, bench.random(shape)?, bench.random(shape)?);
    let (name, work) = (
        format!("attention/{batch}x{heads}x{heads}x{length}x{dim}"),
        4 * batch * heads * length * length * dim,
    );
    bench.compare(&name, Attention::new(&q, &k, &v), shape, operations(work))?;

    let shape = [1, 16384, 32, 128];
    let (a, b, log_sums) = (bench.random(shape)?, bench.random(shape)?, bench.stream.zeros([1, 16384, 32])?);
    bench.compare(
        "merge_attention/16384x32x128",
        MergeAttention::new(&a, &log_sums, &b, &log_sums),
        shape,
        passes(3),
    )
}

/// The bytes of so many `bf16` tensors of [`SHAPE`].
fn passes(count: usize) -> Throughput {
    Throughput::BytesDecimal((count * SHAPE[0] * SHAPE[1] * size_of::<bf16>()) as u64)
}

/// criterion has no unit for these, so its "elements" are floating-point operations.
fn operations(count: usize) -> Throughput {
    Throughput::Elements(count as u64)
}

struct Bench {
    criterion: Criterion,
    stream: Stream,
}

impl Bench {
    /// Random values, since a GPU draws less power on constant ones, and so runs faster.
    fn random<const R: usize>(&self, shape: [usize; R]) -> Result<Tensor<bf16, R>> {
        let mut random = fastrand::Rng::new();
        let draw = |_| bf16::from_f32(2.0 * random.f32() - 1.0);
        let values: Vec<bf16> = (0..shape.iter().product::<usize>()).map(draw).collect();
        self.stream.upload(&values, shape)
    }

    fn compare<T: Element, const R: usize>(
        &mut self,
        name: &str,
        op: impl Op<T, R>,
        output_shape: [usize; R],
        throughput: Throughput,
    ) -> Result<()> {
        let Self { criterion, stream } = self;
        let mut output = stream.zeros(output_shape)?;
        // In a graph, a naive op allocates its temporary once, outside the timing.
        let naive = stream.capture(|stream| op.launch_naive(stream, &mut output))?;
        // The first launch loads the kernel.
        op.launch(stream, &mut output)?;

        let mut group = criterion.benchmark_group(name);
        group.throughput(throughput).sampling_mode(SamplingMode::Flat);
        group.bench_function("tuned", |bencher| time(bencher, stream, || op.launch(stream, &mut output)));
        group.bench_function("naive", |bencher| time(bencher, stream, || naive.replay()));
        group.finish();
        Ok(())
    }
}

/// Every launch here outlasts the call that queues it, so the GPU never waits for the host.
fn time(bencher: &mut Bencher, stream: &Stream, mut launch: impl FnMut() -> Result<()>) {
    let mut time_launches = |count| {
        let start = stream.record()?;
        (0..count).try_for_each(|_| launch())?;
        stream.record()?.elapsed_since(&start)
    };
    bencher.iter_custom(|count| time_launches(count).unwrap_or_else(|error| panic!("{error}")));
}
