//! The simulator's collectives. Each rank sends its input over the link, and computes its own output.

use std::sync::Arc;

use bytemuck::{bytes_of, pod_read_unaligned};

use super::{Collective, Kind, Link, Number, Transport};
use crate::device::Device;
use crate::device::backend::Handle;
use crate::{Float, Result, bf16, f16};

pub struct Simulated {
    pub device: Device,
    pub link: Arc<Link>,
}

/// Every partial sum is rounded, as on its way round NCCL's ring.
fn add<T: Float>(total: &mut [u8], part: &[u8]) {
    for (total, part) in total.chunks_exact_mut(size_of::<T>()).zip(part.chunks_exact(size_of::<T>())) {
        let [a, b] = [&*total, part].map(|bytes| Float::to_f32(pod_read_unaligned::<T>(bytes)));
        total.copy_from_slice(bytes_of(&<T as Float>::from_f32(a + b)));
    }
}

/// In the order of the ranks, so that all get the same bits.
fn sum(number: Number, inputs: &[Arc<[u8]>]) -> Vec<u8> {
    let add = match number {
        Number::F16 => add::<f16>,
        Number::Bf16 => add::<bf16>,
        Number::F32 => add::<f32>,
    };
    let mut total = inputs[0].to_vec();
    inputs[1..].iter().for_each(|part| add(&mut total, part));
    total
}

impl Transport for Simulated {
    unsafe fn enqueue(&self, collective: &Collective, queue: Handle) -> Result<()> {
        let (backend, mut input) = (self.device.backend(), vec![0u8; collective.input_bytes]);
        // SAFETY: the caller vouches for the input, and the simulator copies at once.
        unsafe { backend.read(queue, collective.input, &mut input[..]) }?;
        let inputs = self.link.exchange(&input)?;
        // The write below must not depend on what another process has sent.
        if inputs.iter().any(|other| other.len() != input.len()) {
            return Err(self.link.abort("a rank has sent another size than was agreed".to_owned()));
        }
        let output = match collective.kind {
            Kind::AllReduce(number) => sum(number, &inputs),
            Kind::AllGather => inputs.concat(),
            Kind::ReduceScatter(number) => {
                let share = input.len() / self.link.ranks;
                sum(number, &inputs)[self.link.rank * share..][..share].to_vec()
            }
        };
        // SAFETY: the caller vouches for an output of this size.
        unsafe { backend.write(queue, collective.output, &output[..]) }
    }
}
