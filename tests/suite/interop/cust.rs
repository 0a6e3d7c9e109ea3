use std::mem;
use std::sync::Arc;

use cust::context::{Context, CurrentContext, legacy};
use cust::event::{Event, EventFlags, EventStatus};
use cust::memory::DeviceBuffer;
use cust::stream::{Stream, StreamFlags};

use super::{delay, double, on_gpu_once};
use crate::support::{Outcome, Place, Rig, Suite, assert_all, assert_refused};

pub fn register(suite: &mut Suite) {
    suite.add_where("cust_copies_and_frees_follow_our_work", Place::gpu, copies_and_frees_follow_our_work);
    suite.add_where(
        "cust_bad_buffers_and_streams_are_refused",
        on_gpu_once,
        bad_buffers_and_streams_are_refused,
    );
}

fn primary_context() -> Outcome<Context> {
    Ok(Context::new(cust::device::Device::get_device(0)?)?)
}

fn new_stream() -> Outcome<Arc<Stream>> {
    Ok(Arc::new(Stream::new(StreamFlags::DEFAULT, None)?))
}

fn copies_and_frees_follow_our_work(rig: &Rig) -> Outcome {
    let (_context, theirs, other) = (primary_context()?, new_stream()?, new_stream()?);
    let (x, mut y) = (DeviceBuffer::from_slice(&[3.0f32; 4])?, DeviceBuffer::zeroed(4)?);
    let (stream, delayed) = (rig.device.wrap_cust(&theirs)?, Event::new(EventFlags::DEFAULT)?);
    delay(rig, &stream)?;
    delayed.record(&theirs)?;
    let input = stream.borrow_cust(&x, [4])?;
    double(&stream, &input, &mut stream.borrow_cust_mut(&mut y, [4])?)?;
    mem::forget(input);

    // A free on the other stream would be queued here.
    let freed = Event::new(EventFlags::DEFAULT)?;
    freed.record(&other)?;
    freed.synchronize()?;
    assert_eq!(delayed.query()?, EventStatus::Ready);
    assert_all(&y.as_host_vec()?, 6.0);
    Ok(())
}

fn bad_buffers_and_streams_are_refused(rig: &Rig) -> Outcome {
    let (context, theirs) = (primary_context()?, new_stream()?);
    let (stream, x) = (rig.device.wrap_cust(&theirs)?, DeviceBuffer::from_slice(&[3.0f32; 4])?);
    assert_refused(stream.borrow_cust::<f32, 1>(&x, [5]), "Shape", &["4 elements", "at least 5"]);
    assert_refused(rig.stream.borrow_cust::<f32, 1>(&x, [4]), "WrongStream", &["wrap_cust"]);
    assert!(stream.download(&stream.borrow_cust::<f32, 1>(&DeviceBuffer::zeroed(0)?, [0])?)?.is_empty());

    let (input, mut y) = (stream.borrow_cust(&x, [4])?, stream.zeros([4])?);
    assert_refused(double(&rig.stream, &input, &mut y), "WrongStream", &["input"]);
    assert_refused(stream.capture(|stream| double(stream, &input, &mut y)), "Capturing", &["buffer"]);

    // SAFETY: nothing reads it.
    let pooled = unsafe { DeviceBuffer::uninitialized_async(4, &theirs) }?;
    assert_refused(stream.borrow_cust::<f32, 1>(&pooled, [4]), "WrongDevice", &["pool"]);
    pooled.drop_async(&theirs)?;

    {
        let gpu = cust::device::Device::get_device(0)?;
        let _second = legacy::Context::create_and_push(legacy::ContextFlags::SCHED_AUTO, gpu)?;
        assert_refused(rig.device.wrap_cust(&new_stream()?), "WrongDevice", &["context"]);
        assert_refused(
            stream.borrow_cust::<f32, 1>(&DeviceBuffer::zeroed(4)?, [4]),
            "WrongDevice",
            &["context"],
        );
    }
    Ok(CurrentContext::set_current(&context)?)
}
