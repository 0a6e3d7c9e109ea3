//! Kernels of other crates, and other libraries' work.

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;

use cudarc::driver::result;
use ferrokern::{BiasActivation, Embedding, Error, Op, Stream, Tensor, bf16, f16};
use ferrokern_gpu::{Address, Float, Kernel, Ptx, block, kernels, thread};

use crate::streams::stall;
use crate::support::{Outcome, Place, Rig, Suite, assert_all, assert_refused};

pub fn register(suite: &mut Suite) {
    let simulated = |place: Place| !place.on_gpu;
    suite.add_where("a_kernel_is_tracked_like_an_op", simulated, a_kernel_is_tracked_like_an_op);
    suite.add_where(
        "the_simulator_keeps_a_kernel_to_its_views",
        simulated,
        the_simulator_keeps_a_kernel_to_its_views,
    );
    suite.add("wrong_ptx_is_refused", wrong_ptx_is_refused);
    suite.add("bad_arguments", bad_arguments);
    suite.add("foreign_work_keeps_its_place", foreign_work_keeps_its_place);
    suite.add("work_that_panics_is_still_tracked", work_that_panics_is_still_tracked);
    // While the driver captures it, other tests could not synchronise the context.
    suite.add_alone("a_graph_replays_foreign_work", Place::gpu, a_graph_replays_foreign_work);
    suite.add_where(
        "the_simulator_records_no_foreign_work",
        simulated,
        the_simulator_records_no_foreign_work,
    );
}

const THREADS: usize = 96;

/// Writes the sum of the block's inputs, plus the input of the thread at its other end, through shared memory.
fn mix<T: Float>([x, y]: &[Address; 2]) {
    let (me, shared) = (thread::index(), block::shared::<f32>());
    let index = (thread::block() * thread::threads() + me) as usize;
    let value = x.of::<T>().at(index).load().to_f32();
    shared.at(me).store(value);
    let sum = block::reduce(value, |a, b| a + b);
    y.of().at(index).store(T::from_f32(sum + shared.at(thread::threads() - 1 - me).load()));
}

const SOURCE: &[u8] = b"fn kernel() {}\n";
/// Named as one of ferrokern's own kernels, whose PTX must not run in its place.
const FAMILY: (&str, &[u8]) = ("rope", include_bytes!("../../ptx/rope.ptx.xz"));

static NONE: Ptx = Ptx::NONE;
static STALE: Ptx =
    Ptx::new("suite", (&[FAMILY], &[("src/lib.rs", b"fn other() {}\n", Ptx::hash(SOURCE))], None));
static FOREIGN: Ptx = Ptx::new("another_crate", (&[FAMILY], &[], None));
static LACKING: Ptx =
    Ptx::new("suite", (&[], &[("src/lib.rs", b"fn kernel() {}\r\n", Ptx::hash(SOURCE))], None));
static MISFIT: Ptx = Ptx::new("suite", (&[FAMILY], &[], None));

macro_rules! mix_with {
    ($($handle:ident: $ptx:ident),+) => {$(
        kernels! {
            ptx: $ptx;
            static $handle: [Address; 2] = rope<T in [f16, f32]> {
                body: mix::<T>, threads: THREADS as u32, shared_bytes: 4 * THREADS,
            }
        }
    )+};
}
mix_with!(MIX: NONE, OF_STALE: STALE, OF_FOREIGN: FOREIGN, OF_LACKING: LACKING, OF_MISFIT: MISFIT);

fn launch(
    stream: &Stream,
    kernel: &Kernel<[Address; 2]>,
    blocks: usize,
    (x, y): (&Tensor<f32, 2>, &mut Tensor<f32, 2>),
) -> ferrokern::Result<()> {
    let mut call = stream.custom("mix");
    let params = [call.read(x)?, call.write(y)?];
    // SAFETY: the simulator checks every access, and a GPU refuses each of these kernels.
    unsafe { call.launch::<f32, _>(kernel, blocks, &params) }
}

fn a_kernel_is_tracked_like_an_op(rig: &Rig) -> Outcome {
    let (stream, shape) = (&rig.stream, [2, THREADS]);
    let table = stream.upload(&Vec::from_iter((0..THREADS).map(|i| i as f32)), [1, THREADS])?;
    let (mut ids, mut y) = (stream.zeros([2])?, stream.zeros(shape)?);
    let graph = stream.capture(|stream| {
        let mut x = stream.zeros(shape)?;
        Embedding::new(&table, &ids).launch(stream, &mut x)?;
        launch(stream, &MIX, 2, (&x, &mut y))
    })?;
    assert_all(&stream.download(&y)?, 0.0);
    graph.replay()?;
    let row: Vec<f32> = (0..THREADS).rev().map(|i| (THREADS * (THREADS - 1) / 2 + i) as f32).collect();
    assert_eq!(stream.download(&y)?, row.repeat(2));

    stream.write(&mut ids, &[0, 7])?;
    graph.replay()?;
    assert_refused(stream.download(&y), "Index", &["`ids`", "row 1"]);
    Ok(())
}

fn the_simulator_keeps_a_kernel_to_its_views(rig: &Rig) -> Outcome {
    let (stream, shape) = (&rig.stream, [1, THREADS]);
    let (x, mut y) = (stream.zeros(shape)?, stream.zeros(shape)?);
    assert_refused(launch(stream, &MIX, 2, (&x, &mut y)), "KernelFault", &["rope_f32", "block 1"]);
    let mut call = stream.custom("mix");
    let params = [call.read(&x)?, call.read(&y)?];
    // SAFETY: the simulator stops the write.
    assert_refused(unsafe { call.launch::<f32, _>(&MIX, 1, &params) }, "KernelFault", &["write"]);
    Ok(())
}

fn wrong_ptx_is_refused(rig: &Rig) -> Outcome {
    let (stream, shape) = (&rig.stream, [1, THREADS]);
    let (x, mut y) = (stream.upload(&[1.0; THREADS], shape)?, stream.zeros(shape)?);
    let everywhere =
        [(&OF_STALE, "src/lib.rs has changed"), (&OF_FOREIGN, "`another_crate`"), (&OF_LACKING, "lacks it")];
    // The simulator runs the source, and unpacks no module.
    let on_gpu = [(&MIX, "Ptx::NONE"), (&OF_MISFIT, "other parameters")];
    for (kernel, words) in rig.cases(&everywhere, &on_gpu) {
        assert_refused(
            launch(stream, kernel, 1, (&x, &mut y)),
            "Ptx",
            &["rope_f32", words, "cargo ferrokern-ptx"],
        );
    }
    assert_all(&stream.download(&y)?, 0.0);
    Ok(())
}

fn bad_arguments(rig: &Rig) -> Outcome {
    let (stream, x) = (&rig.stream, rig.stream.zeros::<f32, 1>([4])?);
    let foreign = rig.second_device()?.stream()?.zeros::<f32, 1>([4])?;
    assert_refused(stream.custom("mine").read(&foreign), "WrongDevice", &["mine", "`input`"]);
    let mut call = stream.custom("mine");
    (0..16).try_for_each(|_| call.read(&x).map(drop))?;
    assert_refused(call.read(&x), "Value", &["16 views"]);

    let params = [Address::NULL; 2];
    // SAFETY: nothing is launched.
    unsafe {
        assert_refused(
            stream.custom("mine").launch::<bf16, _>(&MIX, 1, &params),
            "Value",
            &["bf16", "rope_f16"],
        );
        assert_refused(
            stream.custom("mine").launch::<f32, _>(&OF_MISFIT, 1 << 31, &params),
            "Value",
            &["`blocks`"],
        );
        Ok(stream.custom("mine").launch::<f32, _>(&OF_MISFIT, 0, &params)?)
    }
}

/// Copies `x` to `y`, as another library would.
fn copy(stream: &Stream, x: &Tensor<f32, 1>, y: &mut Tensor<f32, 1>) -> Outcome {
    let (bytes, mut call) = (4 * x.shape()[0], stream.custom("copy"));
    let (source, target) = (call.read(x)?.0, call.write(y)?.0);
    let host = |address: u64| ptr::with_exposed_provenance_mut::<u8>(address as usize);
    // SAFETY: the copy keeps to the two views, which have one length.
    unsafe {
        call.enqueue(|raw: *mut c_void| {
            if raw.is_null() {
                ptr::copy_nonoverlapping(host(source), host(target), bytes);
                return Ok(());
            }
            Ok(result::memcpy_dtod_async(target, source, bytes, raw.cast())?)
        })
    }
}

fn foreign_work_keeps_its_place(rig: &Rig) -> Outcome {
    let (home, other) = (&rig.stream, rig.device.stream()?);
    let (threes, mut x, mut y) = (home.upload(&[3.0; 8], [8])?, home.zeros([8])?, home.zeros([8])?);
    stall(rig, home)?;
    BiasActivation::new(&threes).launch(home, &mut x)?;
    copy(&other, &x, &mut y)?;
    drop(x);
    assert_all(&home.download(&y)?, 3.0);

    // SAFETY: it queues nothing.
    let failed =
        unsafe { home.custom("failing").enqueue(|_| Err::<(), Box<dyn std::error::Error>>("theirs".into())) };
    assert_eq!(failed.unwrap_err().to_string(), "theirs");

    // SAFETY: it queues nothing.
    let panics =
        || unsafe { home.custom("panicking").enqueue::<Error>(|_| panic::resume_unwind(Box::new(7))) };
    assert_eq!(panic::catch_unwind(AssertUnwindSafe(panics)).unwrap_err().downcast_ref(), Some(&7));

    let mut z = home.zeros([8])?;
    home.preload(|stream| copy(stream, &y, &mut z))?;
    assert_all(&home.download(&z)?, 0.0);
    Ok(())
}

/// What it queued before its panic may have written the output, which so depends on the input's bad id.
fn work_that_panics_is_still_tracked(rig: &Rig) -> Outcome {
    let (stream, table) = (&rig.stream, rig.stream.zeros::<f32, 2>([1, 8])?);
    let (mut x, mut y) = (stream.zeros([1, 8])?, stream.zeros::<f32, 1>([8])?);
    Embedding::new(&table, &stream.upload(&[7], [1])?).launch(stream, &mut x)?;
    let mut call = stream.custom("panicking");
    call.read(&x)?;
    call.write(&mut y)?;
    // SAFETY: it queues nothing.
    let panics = || unsafe { call.enqueue::<Error>(|_| panic::resume_unwind(Box::new(()))) };
    assert!(panic::catch_unwind(AssertUnwindSafe(panics)).is_err());
    assert_refused(stream.download(&y), "Index", &["`ids`", "7"]);
    Ok(())
}

fn a_graph_replays_foreign_work(rig: &Rig) -> Outcome {
    let (stream, ones) = (&rig.stream, rig.stream.upload(&[1.0; 8], [8])?);
    let (mut x, mut y) = (stream.zeros([8])?, stream.zeros([8])?);
    let graph = stream.capture(|stream| {
        BiasActivation::in_place().bias(&ones).launch(stream, &mut x)?;
        copy(stream, &x, &mut y)?;
        // SAFETY: it queues nothing.
        unsafe { stream.custom("nothing").enqueue(|_| Ok::<(), Error>(())) }?;
        Outcome::Ok(BiasActivation::new(&y).residual(&y).launch(stream, &mut x)?)
    })?;
    assert_all(&stream.download(&y)?, 0.0);
    (0..3).try_for_each(|_| graph.replay())?;
    assert_all(&stream.download(&x)?, 14.0);

    let waits = |raw: *mut c_void| {
        // SAFETY: the stream is alive.
        assert!(unsafe { result::stream::synchronize(raw.cast()) }.is_err());
        Ok::<(), Error>(())
    };
    // SAFETY: it queues nothing.
    assert_refused(stream.capture(|stream| unsafe { stream.custom("waits").enqueue(waits) }), "Driver", &[]);
    Ok(stream.synchronize()?)
}

fn the_simulator_records_no_foreign_work(rig: &Rig) -> Outcome {
    // SAFETY: it queues nothing.
    let work = |stream: &Stream| unsafe { stream.custom("theirs").enqueue(|_| Ok::<(), Error>(())) };
    assert_refused(rig.stream.capture(work), "Unsupported", &["simulator"]);
    Ok(())
}
