use std::cell::Cell;
use std::ptr;

use cudarc::driver::{CudaContext, CudaSlice, DevicePtr};
use ferrokern::{Borrowed, BorrowedMut, Device, Embedding, Linear, Op, RmsNorm, Stream};

use super::{capture, delay, double, new_stream};
use crate::support::{Outcome, Place, Rig, Suite, assert_all, assert_refused};

pub fn register(suite: &mut Suite) {
    suite.add("raw_memory_takes_any_strides", memory_takes_any_strides);
    suite.add("raw_memory_goes_to_other_streams_and_graphs", memory_goes_to_other_streams_and_graphs);
    suite.add("raw_bad_addresses_and_strides_are_refused", bad_addresses_and_strides_are_refused);
    suite.add("raw_memory_keeps_its_error_between_borrows", memory_keeps_its_error_between_borrows);
    suite.add("raw_empty_memory_may_be_null", empty_memory_may_be_null);
    suite.add_where("raw_default_streams_work", Place::gpu, default_streams_work);
    suite.add_where("raw_launches_join_the_owners_graph", Place::gpu, launches_join_the_owners_graph);
    suite.add_where("raw_replays_of_the_owners_graph_report", Place::gpu, replays_of_the_owners_graph_report);
}

/// Floats that ferrokern did not allocate. Every test waits for its work before it drops them.
enum Memory {
    Host(Vec<Cell<f32>>),
    Gpu(CudaSlice<f32>),
}

impl Memory {
    fn new(rig: &Rig, values: &[f32]) -> Outcome<Self> {
        if !rig.on_gpu {
            return Ok(Self::Host(values.iter().copied().map(Cell::new).collect()));
        }
        let slice = CudaContext::new(0)?.default_stream().clone_htod(values)?;
        slice.stream().synchronize()?;
        Ok(Self::Gpu(slice))
    }

    fn address(&self) -> u64 {
        match self {
            Self::Host(values) => values.as_ptr().expose_provenance() as u64,
            Self::Gpu(slice) => slice.device_ptr(slice.stream()).0,
        }
    }

    fn values(&self) -> Outcome<Vec<f32>> {
        Ok(match self {
            Self::Host(values) => values.iter().map(Cell::get).collect(),
            Self::Gpu(slice) => slice.stream().clone_dtoh(slice)?,
        })
    }

    /// The first four elements, to read, and the next four, to write.
    fn halves(&self, stream: &Stream) -> Outcome<(Borrowed<'_, f32, 1>, BorrowedMut<'_, f32, 1>)> {
        assert_eq!(self.values()?.len(), 8);
        let address = self.address();
        // SAFETY: the two lie apart, inside the memory.
        Ok(unsafe { (stream.borrow_raw(address, [4], [1])?, stream.borrow_raw_mut(address + 16, [4], [1])?) })
    }
}

const BEFORE: [f32; 8] = [1.0, 2.0, 3.0, 4.0, 0.0, 0.0, 0.0, 0.0];
const AFTER: [f32; 8] = [1.0, 2.0, 3.0, 4.0, 2.0, 4.0, 6.0, 8.0];

fn memory_takes_any_strides(rig: &Rig) -> Outcome {
    let values: Vec<f32> = (0..200).map(|_| rig.random.borrow_mut().f32() - 0.5).collect();
    let (source, stream) = (Memory::new(rig, &values)?, &rig.stream);
    // No stride is a multiple of another, so no packed tensor has these as a part.
    for strides in [[37, 11, 1], [9, 23, 1], [0, 11, 1]] {
        let target = Memory::new(rig, &[f32::NAN; 100])?;
        // SAFETY: each lies inside its memory, which outlives the downloads.
        let (x, weight, gain, mut y) = unsafe {
            (
                stream.borrow_raw::<f32, 3>(source.address() + 4, [2, 3, 8], strides)?,
                stream.borrow_raw(source.address(), [8, 8], [1, 13])?,
                stream.borrow_raw(source.address() + 400, [8], [1])?,
                stream.borrow_raw_mut(target.address(), [2, 3, 8], [41, 10, 1])?,
            )
        };
        let at = |index: usize| 1 + index / 24 * strides[0] + index / 8 % 3 * strides[1] + index % 8;
        assert_eq!(stream.download(&x)?, (0..48).map(|index| values[at(index)]).collect::<Vec<_>>());

        let (linear, norm) = (Linear::new(&x, &weight), RmsNorm::new(&x, &gain));
        linear.launch(stream, &mut y)?;
        assert!(linear.reference(stream, &y)?.compare(&stream.download(&y)?)?.passed(), "{linear:?}");
        norm.launch(stream, &mut y)?;
        assert!(norm.reference(stream, &y)?.compare(&stream.download(&y)?)?.passed(), "{norm:?}");
        assert_eq!(target.values()?.iter().filter(|value| !value.is_nan()).count(), 48);
    }
    Ok(())
}

fn memory_goes_to_other_streams_and_graphs(rig: &Rig) -> Outcome {
    let (memory, other) = (Memory::new(rig, &BEFORE)?, rig.device.stream()?);
    let (input, mut output) = memory.halves(&rig.stream)?;
    let graph = other.capture(|stream| double(stream, &input, &mut output))?;
    drop((input, output));
    delay(rig, &other)?;
    graph.replay()?;
    drop(graph);
    assert_eq!(memory.values()?, AFTER);

    let memory = Memory::new(rig, &BEFORE)?;
    let (input, mut output) = memory.halves(&rig.stream)?;
    delay(rig, &other)?;
    double(&other, &input, &mut output)?;
    drop((input, output));
    // The stream that borrowed it now waits for the other.
    rig.stream.synchronize()?;
    assert_eq!(memory.values()?, AFTER);
    Ok(())
}

fn bad_addresses_and_strides_are_refused(rig: &Rig) -> Outcome {
    let (memory, stream) = (Memory::new(rig, &BEFORE)?, &rig.stream);
    let address = memory.address();
    // SAFETY: nothing is launched.
    unsafe {
        let borrow = |address, shape, strides| stream.borrow_raw::<f32, 2>(address, shape, strides);
        assert_refused(borrow(0, [2, 4], [4, 1]), "Value", &["address", "0x0"]);
        assert_refused(borrow(u64::MAX - 15, [2, 4], [4, 1]), "Value", &["address"]);
        assert_refused(borrow(address + 2, [1, 4], [4, 1]), "Layout", &["a multiple of 4 for f32"]);
        assert_refused(borrow(address, [2, 4], [3, 1]), "Layout", &["[3, 1]", "overlap"]);
        assert_refused(borrow(address, [2, 2], [1, 1]), "Layout", &["overlap"]);
        assert_refused(borrow(address, [3, 4], [usize::MAX, 1]), "Layout", &["2^63"]);
        assert_refused(borrow(address, [usize::MAX, 4], [0, 1]), "Shape", &["2^63"]);
        assert_refused(stream.borrow_raw_mut::<f32, 2>(address, [2, 4], [0, 1]), "Layout", &["overlap"]);
        // An axis that is never stepped along may have any stride.
        stream.borrow_raw_mut::<f32, 3>(address, [1, 8, 1], [usize::MAX, 1, 0])?;

        assert_refused(Device::from_raw(ptr::null_mut()), "Value", &["context"]);
        assert_refused(Device::simulated(rig.arch).wrap_raw(ptr::null_mut()), "WrongDevice", &["simulator"]);
    }
    Ok(())
}

fn memory_keeps_its_error_between_borrows(rig: &Rig) -> Outcome {
    let (memory, stream) = (Memory::new(rig, &BEFORE)?, &rig.stream);
    let (table, mut output) = memory.halves(stream)?;
    Embedding::new(table.view().reshape([1, 4])?, &stream.upload(&[5], [1])?)
        .launch(stream, output.view_mut().reshape([1, 4])?)?;
    drop((table, output));
    let (table, output) = memory.halves(stream)?;
    assert_eq!(stream.download(&table)?, BEFORE[..4]);
    assert_refused(stream.download(&output), "Index", &["`ids`", "entry 5"]);
    Ok(())
}

fn empty_memory_may_be_null(rig: &Rig) -> Outcome {
    // SAFETY: it has no elements.
    let nothing = unsafe { rig.stream.borrow_raw::<f32, 2>(0, [2, 0], [0, 0]) }?;
    let (bias, mut y) = (rig.stream.upload(&[5.0; 2], [2])?, rig.stream.zeros([2, 2])?);
    Linear::new(&nothing, &nothing).bias(&bias).launch(&rig.stream, &mut y)?;
    assert_all(&rig.stream.download(&y)?, 5.0);
    Ok(())
}

fn default_streams_work(rig: &Rig) -> Outcome {
    let context = CudaContext::new(0)?;
    // SAFETY: the context outlives the device.
    let device = unsafe { Device::from_raw(context.cu_ctx().cast()) }?;
    assert_eq!(device.properties().name, rig.device.properties().name);
    for theirs in [context.default_stream(), context.per_thread_stream()] {
        let memory = Memory::new(rig, &BEFORE)?;
        // SAFETY: the default streams last as long as the context, and all stays on this thread.
        let stream = unsafe { device.wrap_raw(theirs.cu_stream().cast()) }?;
        let (input, mut output) = memory.halves(&stream)?;
        double(&stream, &input, &mut output)?;
        theirs.synchronize()?;
        assert_eq!(memory.values()?, AFTER);
    }
    Ok(())
}

fn launches_join_the_owners_graph(rig: &Rig) -> Outcome {
    let (memory, theirs) = (Memory::new(rig, &BEFORE)?, new_stream(&CudaContext::new(0)?)?);
    // SAFETY: the stream outlives ours, the capture only launches, and the graph's one replay is waited for.
    let stream = unsafe { rig.device.wrap_raw(theirs.cu_stream().cast()) }?;
    let (input, mut output) = memory.halves(&stream)?;
    let graph = capture(&theirs, || Ok(double(&stream, &input, &mut output)?))?;
    theirs.synchronize()?;
    assert_eq!(memory.values()?, BEFORE);
    graph.launch()?;
    theirs.synchronize()?;
    assert_eq!(memory.values()?, AFTER);
    Ok(())
}

/// Together the replays have more bad rows than the fault log holds.
fn replays_of_the_owners_graph_report(rig: &Rig) -> Outcome {
    const TOKENS: usize = 10_000;
    let theirs = new_stream(&CudaContext::new(0)?)?;
    // SAFETY: the stream outlives ours, the capture only launches, and each replay is waited for.
    let stream = unsafe { rig.device.wrap_raw(theirs.cu_stream().cast()) }?;
    let (table, ids) = (stream.zeros::<f32, 2>([1, 4])?, stream.upload(&[5; TOKENS], [TOKENS])?);
    let mut output = stream.zeros([TOKENS, 4])?;
    let graph = capture(&theirs, || Ok(Embedding::new(&table, &ids).launch(&stream, &mut output)?))?;
    for _ in 0..6 {
        graph.launch()?;
        assert_refused(stream.synchronize(), "Index", &["entry 5", "the first of 10000 bad rows"]);
    }
    Ok(())
}
