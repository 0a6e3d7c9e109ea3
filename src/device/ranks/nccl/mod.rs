//! NCCL as a transport.

mod sys;

use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{env, thread};

use sys::{Config, Library, UniqueId};

use super::{Collective, Kind, Link, Number, Transport};
use crate::device::Device;
use crate::device::backend::Handle;
use crate::device::lock::lock;
use crate::error::Argument;
use crate::{Error, Result};

/// An aborted kernel may pass garbage to the other ranks, so their watchdogs get this long to mark their results first.
const NOTICE: Duration = Duration::from_millis(250);
/// The longest wait for a communicator to be freed. NCCL itself waits until every graph that uses it is destroyed.
const RELEASE_TIME: Duration = Duration::from_secs(3);
/// A launch is over well within this time, so only set-up and failures sleep between polls.
const BUSY_TIME: Duration = Duration::from_millis(1);

/// See [`require_transport`](super::require_transport).
pub fn require_usable(call: &'static str, device: &Device, shares_process: bool) -> Result<String> {
    const BLOCKING: &str = "NCCL_COMM_BLOCKING";
    const NO_DIRECT: &str = "NCCL_P2P_DIRECT_DISABLE";
    let (library, value) = (Library::get()?, |name| env::var(name).unwrap_or_default());
    if value(BLOCKING) == "1" {
        return Err(Argument(call, BLOCKING).bad_value(1, "0 or none, so that a wait can time out"));
    }
    if shares_process && value(NO_DIRECT) != "1" {
        let expected = "1, since one GPU cannot reach the tensors in another's memory pool";
        return Err(Argument(call, NO_DIRECT).bad_value(value(NO_DIRECT), expected));
    }
    let argument = Argument(call, "device");
    if !device.context_for(argument)?.is_primary()? {
        let got = "a CUDA context of its own".to_owned();
        return Err(Error::WrongDevice(argument.has(got, "the GPU's primary one, which NCCL uses")));
    }
    Ok(library.name.clone())
}

/// All that a call of NCCL needs, but the communicator.
#[derive(Clone)]
struct Caller {
    library: &'static Library,
    device: Device,
    link: Arc<Link>,
}

pub struct Nccl {
    caller: Caller,
    /// Held during each call, since NCCL is not thread-safe. It is taken to be freed.
    comm: Mutex<Option<Handle>>,
}

impl Caller {
    /// Has `call` call NCCL with the device's context current, and returns its `ncclResult_t`.
    fn enter(&self, mut call: impl FnMut(&sys::Functions) -> u32) -> Result<u32> {
        let mut code = 0;
        // SAFETY: the queue is only passed back.
        unsafe {
            self.device.backend().run_foreign(Handle::NULL, &mut |_| code = call(&self.library.functions))
        }?;
        Ok(code)
    }

    /// # Safety
    /// `comm` must be alive, and no other thread may be using it.
    unsafe fn state(&self, comm: Handle) -> Result<u32> {
        let mut state = 0;
        // SAFETY: the caller vouches for the communicator, and the pointer is to a local.
        let code = self.enter(|nccl| unsafe { (nccl.ncclCommGetAsyncError)(comm, &mut state) })?;
        self.library.check("ncclCommGetAsyncError", code).map(|()| state)
    }

    /// Waits for the host's part of `call`, which returned `code`. Until then its kernels may not be in their queue.
    ///
    /// # Safety
    /// As for [`state`](Self::state).
    unsafe fn finish(&self, comm: Handle, call: &'static str, mut code: u32) -> Result<()> {
        let (Link { rank, timeout, .. }, begun) = (&*self.link, Instant::now());
        while code == sys::IN_PROGRESS {
            self.link.require_alive()?;
            match begun.elapsed() {
                time if time > *timeout => {
                    return Err(self
                        .link
                        .abort(format!("{call} timed out after {timeout:?} on rank {rank}")));
                }
                time if time > BUSY_TIME => thread::sleep(BUSY_TIME),
                _ => thread::yield_now(),
            }
            // SAFETY: the caller vouches for the communicator.
            code = unsafe { self.state(comm) }?;
        }
        self.library.check(call, code)
    }

    /// Flushes and destroys `comm`, or after a failure aborts it.
    ///
    /// # Safety
    /// `comm` must be alive, and nothing may use it afterwards.
    unsafe fn free(&self, comm: Handle) {
        // SAFETY: the caller vouches for the communicator, and just one of the last two calls frees it.
        unsafe {
            let finalized = self.link.require_alive().and_then(|()| {
                let code = self.enter(|nccl| (nccl.ncclCommFinalize)(comm))?;
                self.finish(comm, "ncclCommFinalize", code)
            });
            let _ = match finalized {
                Ok(()) => self.enter(|nccl| (nccl.ncclCommDestroy)(comm)),
                Err(_) => {
                    thread::sleep(NOTICE);
                    self.enter(|nccl| (nccl.ncclCommAbort)(comm))
                }
            };
        }
    }

    /// [Frees](Self::free) what `comm` holds on another thread, which may outlast the call. An abort stops the kernels
    /// and NCCL's own threads at its start.
    fn release(&self, comm: &mut Option<Handle>) {
        let Some(comm) = comm.take() else { return };
        let (caller, (done, ended)) = (self.clone(), mpsc::channel());
        let free = move || {
            // SAFETY: it was taken from its only holder, and this runs once.
            unsafe { caller.free(comm) };
            let _ = done.send(());
        };
        if thread::Builder::new().name("ferrokern-nccl".to_owned()).spawn(free.clone()).is_err() {
            free();
        }
        let _ = ended.recv_timeout(RELEASE_TIME);
    }
}

impl Nccl {
    /// Every rank of `link` calls this at once.
    pub fn connect(device: &Device, link: &Arc<Link>) -> Result<Self> {
        let caller = Caller { library: Library::get()?, device: device.clone(), link: link.clone() };
        let mut id = UniqueId([0; _]);
        if link.rank == 0 {
            // SAFETY: the pointer is to a local.
            let code = caller.enter(|nccl| unsafe { (nccl.ncclGetUniqueId)(&mut id) })?;
            caller.library.check("ncclGetUniqueId", code)?;
        }
        let first = link.exchange(&id.0)?[0][..].try_into();
        let id = UniqueId(first.map_err(|_| link.abort("rank 0 has sent no id of NCCL".to_owned()))?);

        let (mut comm, mut config) = (Handle::NULL, Config::nonblocking());
        let (rank, ranks) = (link.rank as i32, link.ranks as i32);
        // SAFETY: the pointers are to locals. NCCL gives a communicator with any call that is still in progress.
        let started = unsafe {
            (caller.enter(|nccl| (nccl.ncclCommInitRankConfig)(&mut comm, ranks, id, rank, &mut config)))
                .and_then(|code| caller.finish(comm, "ncclCommInitRankConfig", code))
        };
        let nccl = Self { caller, comm: Mutex::new((comm != Handle::NULL).then_some(comm)) };
        // The link fails first, so that the drop aborts.
        started.inspect_err(|error| drop(link.fail(error))).map(|()| nccl)
    }
}

/// The `ncclDataType_t` of `number`, and how many of them `bytes` hold.
fn elements(number: Number, bytes: usize) -> (u32, usize) {
    match number {
        Number::F16 => (sys::FLOAT16, bytes / 2),
        Number::Bf16 => (sys::BFLOAT16, bytes / 2),
        Number::F32 => (sys::FLOAT32, bytes / 4),
    }
}

impl Transport for Nccl {
    unsafe fn enqueue(&self, collective: &Collective, queue: Handle) -> Result<()> {
        let (&Collective { kind, input, input_bytes: bytes, output }, caller) = (collective, &self.caller);
        let mut held = lock(&self.comm);
        caller.link.require_alive()?;
        let comm = held.expect("it is only taken once the link has failed or nothing can call");
        if bytes == 0 {
            return Ok(());
        }
        let mut name = "";
        // SAFETY: the caller vouches for the queue, the memory and the other ranks, and the lock is held.
        let queued = unsafe {
            let code = caller.enter(|nccl| match kind {
                Kind::AllReduce(number) => {
                    name = "ncclAllReduce";
                    let (data_type, count) = elements(number, bytes);
                    (nccl.ncclAllReduce)(input, output, count, data_type, sys::SUM, comm, queue)
                }
                Kind::AllGather => {
                    name = "ncclAllGather";
                    (nccl.ncclAllGather)(input, output, bytes, sys::UINT8, comm, queue)
                }
                Kind::ReduceScatter(number) => {
                    name = "ncclReduceScatter";
                    let (data_type, count) = elements(number, bytes / caller.link.ranks);
                    (nccl.ncclReduceScatter)(input, output, count, data_type, sys::SUM, comm, queue)
                }
            });
            code.and_then(|code| caller.finish(comm, name, code))
        };
        queued.inspect_err(|error| {
            // NCCL's thread must stop before the queue and the memory may go.
            caller.link.fail(error);
            caller.release(&mut held);
        })
    }

    fn check(&self) -> Result<()> {
        // A thread that holds the lock is polling already.
        let Ok(held) = self.comm.try_lock() else { return Ok(()) };
        // SAFETY: it is alive while it is there, and the lock is held.
        let state = held.map_or(Ok(0), |comm| unsafe { self.caller.state(comm) })?;
        if state == sys::IN_PROGRESS { Ok(()) } else { self.caller.library.check("a collective", state) }
    }

    fn close(&self) {
        self.caller.release(&mut lock(&self.comm));
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        self.close();
    }
}
