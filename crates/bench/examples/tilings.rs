//! Times many tilings of each product, as data for the GEMM's cost model. It checks no result.
//!
//! Reads a product a line, as `M N K [FORM]`, and writes a line of CSV for each tiling.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::stdin;
use std::rc::Rc;
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use ferrokern::conformance::{Family, Shape, Tiling, with_chooser};
use ferrokern::{Activation, Device, Float, Linear, MatMul, Op, Stream, Tensor, bf16};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

/// Elements in the pools that all operands are cut from.
const POOL: usize = 1 << 29;
const ROTATION_BYTES: usize = 200 << 20;
/// A burst this long does not yet lower the clocks.
const BURST_MICROSECONDS: f64 = 1500.0;

#[derive(Parser)]
struct Arguments {
    /// How many tilings to time of each kind: those that the model likes best. A kind has one number of consumers and
    /// one cluster, is swapped or not, and is split or not.
    #[arg(long, default_value_t = 2)]
    best: usize,
    /// Leaves out the tilings that the model expects to take more than this many times as long as its pick.
    #[arg(long, default_value_t = 1.25)]
    within: f64,
    /// How many of the fastest to time again with each of their other settings changed.
    #[arg(long, default_value_t = 1)]
    varied: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Form {
    Linear,
    BiasGelu,
    Swiglu,
    Matmul,
}

struct Bench<T> {
    stream: Stream,
    inputs: Tensor<T, 1>,
    outputs: Tensor<T, 1>,
}

impl<T: Float> Bench<T> {
    fn new(stream: Stream) -> Result<Self> {
        const RUN: usize = 1 << 24;
        let (mut random, mut inputs) = (SmallRng::seed_from_u64(0), stream.zeros([POOL])?);
        let values: Vec<T> = (0..RUN).map(|_| T::from_f32(random.sample(StandardNormal))).collect();
        for start in (0..POOL).step_by(RUN) {
            stream.write(inputs.view_mut().slice(0, start..start + RUN)?, &values)?;
        }
        Ok(Self { outputs: stream.zeros([POOL])?, inputs, stream })
    }

    /// Launches the product on the `turn`th set of operands.
    fn launch(&mut self, [m, n, k]: [usize; 3], form: Form, turn: usize) -> Result<()> {
        let rows = if form == Form::Swiglu { 2 * n } else { n };
        let (input, output) = (((m + rows) * k).next_multiple_of(256), (m * n).next_multiple_of(256));
        let sets = (ROTATION_BYTES / size_of::<T>() / (input + output) + 2).min(POOL / input.max(output));
        ensure!(sets > 0, "the product is too large");
        let (input, output) = (turn % sets * input, turn % sets * output);
        let part = |start: usize, shape: [usize; 2]| {
            self.inputs.view().slice(0, start..start + shape[0] * shape[1])?.reshape(shape)
        };
        let (weight, x) = (part(input, [rows, k])?, part(input + rows * k, [m, k])?);
        let (op, y) = (
            Linear::new(x, weight),
            self.outputs.view_mut().slice(0, output..output + m * n)?.reshape([m, n])?,
        );
        Ok(match form {
            Form::Linear => op.launch(&self.stream, y),
            Form::BiasGelu => op
                .bias(self.inputs.view().slice(0, ..n)?)
                .activation(Activation::GeluTanh)
                .launch(&self.stream, y),
            Form::Swiglu => op.activation(Activation::Silu).gated().launch(&self.stream, y),
            Form::Matmul => MatMul::new(x, weight.reshape([k, n])?).launch(&self.stream, y),
        }?)
    }

    fn candidates(&mut self, sizes: [usize; 3], form: Form) -> Result<(Shape, Vec<Tiling>)> {
        let seen = Rc::new(RefCell::new(None));
        let noted = seen.clone();
        let note = move |shape: &Shape, mut all: Vec<Tiling>| {
            all.sort_by(|a, b| a.cost(shape).total_cmp(&b.cost(shape)));
            noted.borrow_mut().insert((*shape, all)).1[0]
        };
        with_chooser(note, || self.launch(sizes, form, 0))?;
        seen.take().context("the product is empty")
    }

    fn microseconds(&mut self, sizes: [usize; 3], form: Form, shape: &Shape, tiling: Tiling) -> Result<f64> {
        let set_bytes = (sizes[0] + sizes[1]) * sizes[2] * size_of::<T>();
        let launches = ((BURST_MICROSECONDS / tiling.cost(shape)) as usize)
            .clamp(2, 10)
            .max(ROTATION_BYTES / 2 / set_bytes)
            .min(256);
        let stream = self.stream.clone();
        let record = |_: &Stream| (0..launches).try_for_each(|turn| self.launch(sizes, form, turn));
        let graph = with_chooser(move |_, _| tiling, || stream.capture(record))?;
        graph.replay()?;
        let start = stream.record()?;
        graph.replay()?;
        let elapsed = stream.record()?.elapsed_since(&start)?;
        thread::sleep(2 * elapsed);
        Ok(elapsed.as_secs_f64() * 1e6 / launches as f64)
    }

    fn explore(&mut self, line: &str, sizes: [usize; 3], form: Form, arguments: &Arguments) -> Result<()> {
        let (shape, candidates) = self.candidates(sizes, form)?;
        let mut time = |tiling: Tiling| -> Result<(f64, Tiling)> {
            let microseconds = self.microseconds(sizes, form, &shape, tiling)?;
            let Tiling {
                rows,
                width,
                splits,
                group_rows,
                cluster,
                atoms,
                buffers,
                shared_bytes,
                prefetched_bytes,
                is_swapped,
            } = tiling;
            let cluster = format!("{cluster:?}").replace(", ", "x");
            print!("{line},{rows},{width},{splits},{cluster},{group_rows},{atoms},{buffers},{shared_bytes},");
            println!("{prefetched_bytes},{is_swapped},{:.2},{microseconds:.2}", tiling.cost(&shape));
            Ok((microseconds, tiling))
        };
        let (most, mut counts) = (arguments.within * candidates[0].cost(&shape), HashMap::new());
        let best = candidates.into_iter().take_while(|tiling| tiling.cost(&shape) <= most).filter(|tiling| {
            let side = if tiling.is_swapped { tiling.width } else { tiling.rows };
            let count =
                counts.entry((side, tiling.cluster, tiling.is_swapped, tiling.splits > 1)).or_insert(0);
            *count += 1;
            *count <= arguments.best
        });
        let mut timed = best.map(&mut time).collect::<Result<Vec<_>>>()?;
        timed.sort_by(|a, b| a.0.total_cmp(&b.0));
        let fastest =
            timed.into_iter().take(if shape.family == Family::Hopper { arguments.varied } else { 0 });
        let varied = fastest
            .flat_map(|(_, tiling)| variations(tiling).into_iter().filter(move |other| *other != tiling));
        varied.filter(|tiling| tiling.fits(&shape)).try_for_each(|tiling| time(tiling).map(drop))
    }
}

fn variations(tiling: Tiling) -> Vec<Tiling> {
    let mut all = Vec::new();
    all.extend([1, 2, 4].map(|atoms| Tiling { atoms, ..tiling }));
    all.extend([1, 2, 4].map(|buffers| Tiling { buffers, ..tiling }));
    all.extend([0, 48, 96, 128].map(|kilobytes| Tiling { prefetched_bytes: kilobytes << 10, ..tiling }));
    all.extend([1, 4, 8, 16].map(|group_rows| Tiling { group_rows, ..tiling }));
    if tiling.rows == 64 {
        all.extend([113, 227].map(|kilobytes| Tiling { shared_bytes: kilobytes << 10, ..tiling }));
    }
    all
}

fn main() -> Result<()> {
    let (arguments, stream) = (Arguments::parse(), Device::open(0)?.stream()?);
    let (mut half, mut exact) = (Bench::<bf16>::new(stream.clone())?, None);
    println!(
        "product,rows,width,splits,cluster,group_rows,atoms,buffers,shared_bytes,prefetched_bytes,swapped,model_us,us"
    );
    for line in stdin().lines() {
        let line = line?;
        let [m, n, k, ref form @ ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            bail!("`{line}` is not M N K [FORM]")
        };
        let sizes = [m.parse()?, n.parse()?, k.parse()?];
        match form.first() {
            Some(&"f32") => {
                let bench = match &mut exact {
                    Some(bench) => bench,
                    empty => empty.insert(Bench::<f32>::new(stream.clone())?),
                };
                bench.explore(&line, sizes, Form::Linear, &arguments)?;
            }
            name => {
                let form = name.map_or(Ok(Form::Linear), |name| clap::ValueEnum::from_str(name, false));
                half.explore(&line, sizes, form.map_err(anyhow::Error::msg)?, &arguments)?;
            }
        }
    }
    Ok(())
}
