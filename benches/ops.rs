//! Each op's tuned kernel against its naive one, in bf16, timed on the GPU with events.
//!
//! The memory-bound ops move 256 MiB, several times any L2 cache. The other two are small enough that a
//! naive launch takes a fraction of a second.

use std::process::ExitCode;
use std::time::Duration;

use criterion::{Bencher, Criterion, SamplingMode, Throughput};
use ferrokern::{
    Activation, Attention, BiasActivation, Device, Error, LayerNorm, Linear, Op, Result, Stream, Tensor,
    Transpose, bf16,
};

/// Ten benchmarks of four seconds each, and criterion's analysis, take about a minute.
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
    for op in [bias_relu, layer_norm, transpose, linear, attention] {
        op(&mut bench)?;
    }
    bench.criterion.final_summary();
    Ok(())
}

fn bias_relu(bench: &mut Bench) -> Result<()> {
    let shape @ [rows, columns] = [16384, 4096];
    let (x, bias) = (bench.random(shape)?, bench.random([columns])?);
    let op = BiasActivation::new(&x).bias(&bias).activation(Activation::Relu);
    bench.compare(&format!("bias_relu/{rows}x{columns}"), op, shape, read_and_written(shape))
}

fn layer_norm(bench: &mut Bench) -> Result<()> {
    let shape @ [rows, columns] = [16384, 4096];
    let (x, weight, bias) = (bench.random(shape)?, bench.random([columns])?, bench.random([columns])?);
    let op = LayerNorm::new(&x, &weight).bias(&bias);
    bench.compare(&format!("layer_norm/{rows}x{columns}"), op, shape, read_and_written(shape))
}

fn transpose(bench: &mut Bench) -> Result<()> {
    let shape @ [rows, columns] = [8192, 8192];
    let x = bench.random(shape)?;
    bench.compare(
        &format!("transpose/{rows}x{columns}"),
        Transpose::new(&x),
        [columns, rows],
        read_and_written(shape),
    )
}

fn linear(bench: &mut Bench) -> Result<()> {
    let [m, n, k] = [4096, 2048, 2048];
    let (x, weight) = (bench.random([m, k])?, bench.random([n, k])?);
    bench.compare(&format!("linear/{m}x{n}x{k}"), Linear::new(&x, &weight), [m, n], operations(2 * m * n * k))
}

fn attention(bench: &mut Bench) -> Result<()> {
    let shape @ [batch, length, heads, dim] = [1, 2048, 16, 128];
    let (q, k, v) = (bench.random(shape)?, bench.random(shape)?, bench.random(shape)?);
    let name = format!("attention/{batch}x{heads}x{heads}x{length}x{dim}");
    bench.compare(
        &name,
        Attention::new(&q, &k, &v),
        shape,
        operations(4 * batch * heads * length * length * dim),
    )
}

fn read_and_written([rows, columns]: [usize; 2]) -> Throughput {
    Throughput::BytesDecimal((2 * rows * columns * size_of::<bf16>()) as u64)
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

    fn compare<const R: usize>(
        &mut self,
        name: &str,
        op: impl Op<bf16, R>,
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
