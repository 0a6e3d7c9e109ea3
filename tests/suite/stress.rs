//! Many threads at once, and a device whose memory is full.

use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use ferrokern::conformance::{Cluster, Shape, Tiling, with_chooser};
use ferrokern::{
    Activation, Arch, Attention, Error, LayerNorm, Linear, Op, Plan, QuantizedLinear, RmsNorm, Softmax,
    Stream, Tensor, Transpose, WeightOnlyLinear, bf16,
};

use crate::quantized::int4::Plain;
use crate::quantized::{QuantizedTensor, scales};
use crate::support::watchdog::{Activity, watch};
use crate::support::{Outcome, Place, Placement, Rig, Suite, assert_all, assert_refused, bits};

const PACKED: Placement = Placement::PACKED;
const THREADS: usize = 8;

pub fn register(suite: &mut Suite) {
    suite.add("eight_streams_agree_briefly", |rig| eight_streams_agree(rig, Duration::ZERO));
    suite.add_where("eight_streams_agree_for_a_minute", Place::gpu, |rig| {
        eight_streams_agree(rig, Duration::from_secs(60))
    });
    suite.add_alone("work_goes_on_after_memory_ran_out", Place::gpu, work_goes_on_after_memory_ran_out);
}

type Launch<'a> = Box<dyn Fn(&Stream, &mut Tensor<bf16, 1>) -> ferrokern::Result<()> + Sync + 'a>;

/// An op, and what it gives when one stream has the device.
struct Job<'a> {
    launch: Launch<'a>,
    plan: Plan,
    expected: Vec<bf16>,
}

impl<'a> Job<'a> {
    fn new<const R: usize>(
        rig: &Rig,
        op: impl Op<bf16, R> + Debug + Sync + 'a,
        shape: [usize; R],
    ) -> Outcome<Self> {
        Ok(Self {
            plan: op.plan(&rig.stream.zeros(shape)?)?,
            expected: rig.check(&op, shape, PACKED)?,
            launch: Box::new(move |stream, output| op.launch(stream, output.view_mut().reshape(shape)?)),
        })
    }

    /// A product whose blocks fetch their weights in pairs, where the target can.
    fn in_clusters(rig: &Rig, op: Linear<'a, bf16, 2>, shape: [usize; 2]) -> Outcome<Self> {
        let choose = |_: &Shape, all: Vec<Tiling>| {
            *all.iter()
                .find(|tiling| tiling.cluster == Cluster::SharingB && tiling.width == 128)
                .unwrap_or(&all[0])
        };
        let Self { launch, plan, expected } = with_chooser(choose, || Self::new(rig, op, shape))?;
        let launch: Launch = Box::new(move |stream, output| with_chooser(choose, || launch(stream, output)));
        Ok(Self { launch, plan, expected })
    }
}

/// How a round queues its jobs.
#[derive(Clone, Copy, Debug)]
enum Way {
    Launches,
    /// A graph that is dropped as soon as its replays are queued.
    BriefGraph,
    /// A graph that is replayed and waited for again and again, as a server's is.
    LastingGraph,
}

impl Way {
    /// The ways are mixed for half of `duration`. Then each kind of graph has all the threads, since that is what
    /// makes the most of them run at once.
    fn of(round: usize, elapsed: Duration, duration: Duration) -> Self {
        if round < 2 || elapsed < duration / 2 {
            [Self::Launches, Self::BriefGraph][round % 2]
        } else if elapsed < duration * 3 / 4 {
            Self::BriefGraph
        } else {
            Self::LastingGraph
        }
    }

    /// How often a round queues all its repeats.
    fn batches(self) -> usize {
        if let Self::LastingGraph = self { 25 } else { 1 }
    }
}

/// All threads read the same inputs. Each does two rounds, and more until `duration` has passed.
fn eight_streams_agree(rig: &Rig, duration: Duration) -> Outcome {
    let [side, k, keys] = if rig.on_gpu && !rig.sanitized { [1024, 16384, 4096] } else { [16, 16384, 256] };
    let random = |shape: [usize; 2]| rig.random::<bf16, 2>(shape, PACKED);
    let (square, row, weight) = (random([side, side]), random([1, k]), random([side / 2, k]));
    let (gain, long_row) = (rig.random([side], PACKED), random([1, 40_000]));
    let int4 = Plain::random(rig, [side / 2, k], 128).pack(rig)?;
    let (quantized, scales) =
        (QuantizedTensor::<i8>::random(rig, [side, side], PACKED), scales::<i8>(rig, side));
    let (pages, prompt) = (keys / 16, [1, side, 2, 64]);
    let [cache, query, heads] =
        [[pages, 16, 1, 64], [1, 1, 4, 64], prompt].map(|shape| rig.random(shape, PACKED));
    let table = rig.stream.upload(&Vec::from_iter((0..pages as i32).rev()), [1, pages])?;
    let lengths = rig.stream.upload(&[keys as i32 - 3], [1])?;

    let jobs = [
        Job::new(rig, Linear::new(&row, &weight), [1, side / 2])?,
        Job::new(rig, Attention::new(&query, &cache, &cache).paged(&table, &lengths), [1, 1, 4, 64])?,
        Job::new(rig, Softmax::new(&long_row), [1, 40_000])?,
        Job::in_clusters(rig, Linear::new(&square, &square), [side, side])?,
        Job::new(rig, Linear::new(&square, &square).activation(Activation::Silu).gated(), [side, side / 2])?,
        Job::new(rig, WeightOnlyLinear::new(&row, &int4), [1, side / 2])?,
        Job::new(
            rig,
            QuantizedLinear::new(quantized.view(), &scales, quantized.view(), &scales),
            [side, side],
        )?,
        Job::new(rig, Attention::new(&heads, &heads, &heads).causal(), prompt)?,
        Job::new(rig, RmsNorm::new(&square, &gain).residual(&square), [side, side])?,
        Job::new(rig, Transpose::new(&square), [side, side])?,
    ];
    let [split_product, split_decode, clustered_row, clustered_product, ..] =
        jobs.each_ref().map(|job| &job.plan);
    assert!(
        split_product.launches.len() == 2 && split_decode.launches.len() == 2,
        "{split_product}\n{split_decode}"
    );
    for plan in [clustered_row, clustered_product] {
        assert_eq!(plan.launches[0].cluster > 1, rig.arch == Arch::Sm90, "{plan}");
    }

    let (device, repeats, failed, started) =
        (&rig.device, rig.runs(1, 20), AtomicBool::new(false), Instant::now());
    let work = |seed: u64, activity: &Activity| -> Outcome<usize> {
        activity.begin("making a stream");
        let (stream, mut random, mut rounds) = (device.stream()?, fastrand::Rng::with_seed(seed), 0);
        let (mut order, mut ops) = (jobs.each_ref(), 0);
        while (rounds < 2 || started.elapsed() < duration) && !failed.load(Ordering::Relaxed) {
            random.shuffle(&mut order);
            let way = Way::of(rounds, started.elapsed(), duration);
            let outcome = round(&stream, &order, repeats, way, activity);
            outcome.inspect_err(|_| failed.store(true, Ordering::Relaxed))?;
            rounds += 1;
            ops += way.batches() * repeats * jobs.len();
        }
        Ok(ops)
    };
    let activities: [Activity; THREADS] = Default::default();
    let all_threads = || {
        thread::scope(|scope| {
            let start = |(seed, activity)| {
                scope.spawn(move || {
                    let outcome = work(seed, activity);
                    activity.end();
                    outcome
                })
            };
            let threads: Vec<_> = (0..).zip(&activities).map(start).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).sum::<Outcome<usize>>()
        })
    };
    // A round takes milliseconds on a GPU, but any time on the simulator or under a sanitizer.
    let limit = if duration.is_zero() { Duration::MAX } else { duration };
    let ops = watch(&format!("the soak on {}", rig.arch), &activities, limit, all_threads)?;
    if !duration.is_zero() {
        println!("{ops} ops in {:.1?} on {}", started.elapsed(), rig.arch);
    }
    Ok(())
}

/// Queues every job into new tensors, and only then looks at any.
fn round(stream: &Stream, jobs: &[&Job], repeats: usize, way: Way, activity: &Activity) -> Outcome {
    activity.begin("allocating");
    let mut outputs =
        jobs.iter().map(|job| stream.zeros([job.expected.len()])).collect::<Result<Vec<_>, _>>()?;
    let mut launch_all = |stream: &Stream| {
        jobs.iter().zip(&mut outputs).try_for_each(|(job, output)| (job.launch)(stream, output))
    };
    // The repeats keep the device busy while the other threads download.
    if let Way::Launches = way {
        activity.begin("launching");
        (0..repeats).try_for_each(|_| launch_all(stream))?;
    } else {
        activity.begin("capturing");
        let graph = stream.capture(launch_all)?;
        for batch in 0..way.batches() {
            activity.begin("replaying");
            if batch > 0 {
                stream.synchronize()?;
            }
            (0..repeats).try_for_each(|_| graph.replay())?;
        }
        activity.begin("dropping the graph");
    }
    activity.begin("downloading");
    for (job, output) in jobs.iter().zip(&outputs) {
        let actual = stream.download(output)?;
        if bits(&actual) != bits(&job.expected) {
            let wrong = actual.iter().zip(&job.expected).filter(|(a, b)| a.to_bits() != b.to_bits()).count();
            return Err(format!("{wrong} elements differ ({way:?}) from {}", job.plan).into());
        }
    }
    activity.begin("freeing");
    Ok(())
}

/// Takes tensors of ever smaller sizes, until not even a page is left.
fn take_all_memory(stream: &Stream) -> Outcome<Vec<Tensor<u8, 1>>> {
    let (mut taken, mut bytes) = (Vec::new(), 1 << 40);
    while bytes >= 4096 {
        match stream.zeros([bytes]) {
            Ok(tensor) => taken.push(tensor),
            Err(Error::OutOfMemory { .. }) => bytes /= 2,
            Err(error) => {
                return Err(format!("asking for {bytes} bytes after {} tensors: {error}", taken.len()).into());
            }
        }
    }
    Ok(taken)
}

fn work_goes_on_after_memory_ran_out(rig: &Rig) -> Outcome {
    // A `Device` of its own has loaded no kernel yet.
    let device = rig.second_device()?;
    let rig = &Rig { stream: device.stream()?, device, random: rig.random.clone(), ..*rig };
    let (stream, x, weight) =
        (&rig.stream, rig.constant::<bf16, 2>([1, 8192], 1.0), rig.constant([512, 8192], 0.5));
    let (product, mut y) = (Linear::new(&x, &weight), stream.zeros([1, 512])?);
    let (tall, mut wide) = (rig.constant::<bf16, 2>([4096, 8], 1.0), stream.zeros([4096, 4096])?);
    let (gain, mut normed) = (rig.constant([8192], 1.0), stream.zeros([1, 8192])?);
    let norm = LayerNorm::new(&x, &gain).bias(&gain);
    product.launch(stream, &mut y)?;

    let mut sizes = Vec::new();
    for alpha in [2.0, 4.0] {
        let taken = take_all_memory(stream)?;
        sizes.push(taken.iter().map(|tensor| tensor.shape()[0]).sum::<usize>());
        assert_refused(stream.upload(&vec![0u8; 1 << 26], [1 << 26]), "OutOfMemory", &["67108864"]);
        assert_refused(Linear::new(&tall, &tall).launch_naive(stream, &mut wide), "OutOfMemory", &[]);
        // The driver may or may not find room for a new kernel. If not, it must be asked again later.
        let first_use = norm.launch(stream, &mut normed);
        product.alpha(alpha).launch(stream, &mut y)?;
        assert_all(&stream.download(&y)?, 4096.0 * alpha);
        println!(
            "{} bytes taken on {}; launching the norm gave {first_use:?}",
            sizes[sizes.len() - 1],
            rig.arch
        );

        drop(taken);
        stream.synchronize()?;
        assert_all(&rig.check(&norm, [1, 8192], PACKED)?, 1.0);
        let other = rig.device.stream()?;
        other.capture(|other| product.launch(other, &mut y))?.replay()?;
        assert_all(&other.download(&y)?, 4096.0);
    }
    assert!(sizes[0] > 1 << 30 && sizes[1] > sizes[0] / 10 * 9, "the memory did not come back: {sizes:?}");
    Ok(())
}
