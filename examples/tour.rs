//! Runs a transformer block on ferrokern's five ops, and holds each against its `f64` reference.
//!
//! On a GPU it also times each op against its naive kernel. Without one it runs the same kernels on the
//! simulator, at a small size. It needs only `ferrokern`, with the feature `sim`.

use std::process::ExitCode;
use std::time::Duration;

use ferrokern::{
    Activation, Arch, Attention, BiasActivation, Device, Error, LayerNorm, Linear, Op, Result, Stream,
    Tensor, Transpose, bf16,
};

const HEAD_DIM: usize = 64;

fn main() -> ExitCode {
    match tour() {
        Ok(0) => return ExitCode::SUCCESS,
        Ok(failures) => eprintln!("error: {failures} steps differ from their references"),
        Err(error) => eprintln!("error: {error}"),
    }
    ExitCode::FAILURE
}

/// Returns the number of failed checks.
fn tour() -> Result<usize> {
    let (device, tokens, hidden) = match Device::open(0) {
        Ok(gpu) => (gpu, 2048, 1024),
        Err(why @ (Error::NoDriver { .. } | Error::NoDevice { .. } | Error::Unsupported { .. })) => {
            println!(
                "No GPU ({why}).\nThe same kernels run on the CPU simulator instead, and are not timed.\n"
            );
            (Device::simulated(Arch::Sm90), 128, 128)
        }
        Err(error) => return Err(error),
    };
    println!(
        "A transformer block in bf16, {tokens} tokens of {hidden} features, on {}\n",
        device.properties()
    );

    let stream = device.stream()?;
    let mut random = Random { stream: &stream, state: 1 };
    let weights = Weights::new(&mut random, hidden)?;
    let x = random.tensor([tokens, hidden], 1.0)?;

    let mut table = Table::new(&stream);
    let y = transformer_block(&mut table, &weights, &x)?;

    let corner = stream.download(y.view().slice(0, ..1)?.slice(1, ..4)?)?;
    println!("\nThe output is {y:?}, and begins {corner:.3?}.");
    Ok(table.failures)
}

/// The original transformer's decoder block: causal self-attention, then a feed-forward network, each followed
/// by a residual add and a layer norm. It takes `[tokens, hidden]` and gives `[hidden, tokens]`, the layout
/// that a convolution over the tokens would read.
///
/// `table.run(name, op, shape)` launches `op` into a new tensor of that shape.
fn transformer_block(table: &mut Table, weights: &Weights, x: &Tensor<bf16, 2>) -> Result<Tensor<bf16, 2>> {
    let Weights { qkv, out, norm_1, up, down, norm_2 } = weights;
    let [tokens, hidden] = x.shape();
    let (heads, wide) = (hidden / HEAD_DIM, [tokens, 4 * hidden]);

    let op = Linear::new(x, &qkv.weight).bias(&qkv.bias);
    let projected = table.run("Linear (q, k, v)", op, [tokens, 3 * hidden])?;

    // Views move no data: attention reads q, k and v where the projection left them.
    let all_heads = projected.view().reshape([1, tokens, 3 * heads, HEAD_DIM])?;
    let [q, k, v] = [0, 1, 2].map(|part| all_heads.slice(2, part * heads..(part + 1) * heads));
    let op = Attention::new(q?, k?, v?).causal();
    let mixed = table.run("Attention (causal)", op, [1, tokens, heads, HEAD_DIM])?;

    let op = Linear::new(mixed.view().reshape([tokens, hidden])?, &out.weight).bias(&out.bias);
    let update = table.run("Linear (out)", op, [tokens, hidden])?;

    let op = LayerNorm::new(&update, &norm_1.weight).bias(&norm_1.bias).residual(x);
    let x = table.run("LayerNorm (residual)", op, [tokens, hidden])?;

    // `Linear` can fuse the bias and the activation, and a real model would let it. Here they get their own op.
    let expanded = table.run("Linear (up)", Linear::new(&x, &up.weight), wide)?;
    let op = BiasActivation::new(&expanded).bias(&up.bias).activation(Activation::Relu);
    let activated = table.run("BiasActivation (ReLU)", op, wide)?;

    let op = Linear::new(&activated, &down.weight).bias(&down.bias);
    let update = table.run("Linear (down)", op, [tokens, hidden])?;

    let op = LayerNorm::new(&update, &norm_2.weight).bias(&norm_2.bias).residual(&x);
    let x = table.run("LayerNorm (residual)", op, [tokens, hidden])?;

    table.run("Transpose", Transpose::new(&x), [hidden, tokens])
}

struct Weights {
    qkv: Layer<2>,
    out: Layer<2>,
    norm_1: Layer<1>,
    up: Layer<2>,
    down: Layer<2>,
    norm_2: Layer<1>,
}

/// A weight with `R` axes, and a bias. A matrix is `[outputs, inputs]`, as checkpoints store it.
struct Layer<const R: usize> {
    weight: Tensor<bf16, R>,
    bias: Tensor<bf16, 1>,
}

impl Weights {
    fn new(random: &mut Random, hidden: usize) -> Result<Self> {
        Ok(Self {
            qkv: random.layer([3 * hidden, hidden])?,
            out: random.layer([hidden, hidden])?,
            norm_1: random.layer([hidden])?,
            up: random.layer([4 * hidden, hidden])?,
            down: random.layer([hidden, 4 * hidden])?,
            norm_2: random.layer([hidden])?,
        })
    }
}

/// Launches ops, and prints a row for each.
struct Table<'a> {
    stream: &'a Stream,
    timed: bool,
    failures: usize,
}

impl<'a> Table<'a> {
    fn new(stream: &'a Stream) -> Self {
        let timed = !stream.device().properties().simulated;
        let timings = if timed { "  warm time   over naive" } else { "" };
        println!("op                       largest error   of tolerance{timings}");
        Self { stream, timed, failures: 0 }
    }

    fn run<const R: usize>(
        &mut self,
        name: &str,
        op: impl Op<bf16, R>,
        shape: [usize; R],
    ) -> Result<Tensor<bf16, R>> {
        let stream = self.stream;
        let mut output = stream.zeros(shape)?;
        op.launch(stream, &mut output)?;

        let check = op.reference(stream, &output)?.compare(&stream.download(&output)?)?;
        print!("{name:24} {:13.1e} {:13.0}%", check.max_error(), 100.0 * check.tolerance_used());
        if !check.passed() {
            self.failures += 1;
            print!("   FAILED: {check}");
        } else if self.timed {
            let mut scratch = stream.zeros(shape)?;
            let tuned = time(stream, 20, || op.launch(stream, &mut scratch))?;
            // A naive launch is far longer, and may hold a large temporary.
            let naive = time(stream, 2, || op.launch_naive(stream, &mut scratch))?;
            print!(" {tuned:>10.1?} {:11.1}x", naive.div_duration_f64(tuned));
        }
        println!();
        Ok(output)
    }
}

/// The GPU's time for one `launch`, with warm caches. A graph keeps the host's own time out of it.
fn time(stream: &Stream, repeats: u32, mut launch: impl FnMut() -> Result<()>) -> Result<Duration> {
    let graph = stream.capture(|_| (0..repeats).try_for_each(|_| launch()))?;
    graph.replay()?;
    let start = stream.record()?;
    graph.replay()?;
    Ok(stream.record()?.elapsed_since(&start)? / repeats)
}

/// Stands in for a checkpoint.
struct Random<'a> {
    stream: &'a Stream,
    state: u32,
}

impl Random<'_> {
    /// Scaled so that the layer's outputs are about as large as its inputs.
    fn layer<const R: usize>(&mut self, shape: [usize; R]) -> Result<Layer<R>> {
        let inputs: usize = shape[1..].iter().product();
        Ok(Layer {
            weight: self.tensor(shape, (3.0 / inputs as f32).sqrt())?,
            bias: self.tensor([shape[0]], 0.1)?,
        })
    }

    /// Uniform between `-limit` and `limit`, from a linear congruential generator.
    fn tensor<const R: usize>(&mut self, shape: [usize; R], limit: f32) -> Result<Tensor<bf16, R>> {
        let draw = |_| {
            self.state = self.state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            bf16::from_f32(limit * (2.0 * self.state as f32 / u32::MAX as f32 - 1.0))
        };
        let values: Vec<bf16> = (0..shape.iter().product::<usize>()).map(draw).collect();
        self.stream.upload(&values, shape)
    }
}
