//! How ranks find each other.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;
use std::{panic, thread};

use super::ranks::{self, Link};
use super::{Communicator, Device};
use crate::error::Argument;
use crate::{Error, Result};

/// Rank 0 keeps a thread and a socket for each, and a usual process may open 1024 files.
const MOST_RANKS: usize = 512;

/// Makes the [`Communicator`]s of a group of ranks: all in this process, or one in each.
///
/// # Errors
/// On a GPU each way to connect gives [`Error::NoNccl`] without the feature `nccl` or the library, and
/// [`Error::Unsupported`] if that is older than 2.27. Ranks that differ in its version give [`Error::Disagreement`],
/// and so does rank 0 if they differ in their number. [`Error::Aborted`] says that a rank came too late, or has failed.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Rendezvous {
    timeout: Duration,
}

impl Default for Rendezvous {
    /// Ranks that load a large model can be minutes apart.
    fn default() -> Self {
        Self { timeout: Duration::from_secs(300) }
    }
}

impl Rendezvous {
    /// With a timeout of five minutes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how long a rank waits for the others: to connect, to make the same call, and to finish it on the device.
    /// The last includes the work that is queued before the call.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout }
    }

    /// A rank for each of `devices`, in their order. Each must then be called from a thread of its own.
    ///
    /// Several GPUs need `NCCL_P2P_DIRECT_DISABLE=1` in the environment, or NCCL would reach into the others' tensors.
    pub fn local(self, devices: &[Device]) -> Result<Vec<Communicator>> {
        const CALL: &str = "Rendezvous::local";
        self.check(Argument(CALL, "devices"), devices.len())?;
        let transport = |device| ranks::require_transport(CALL, device, devices.len() > 1);
        let transports = devices.iter().map(transport).collect::<Result<Vec<_>>>()?;
        let links = Link::between_threads(devices.len(), self.timeout);
        let outcomes: Vec<_> = thread::scope(|scope| {
            let start = |((device, transport), link): ((_, &String), _)| {
                let transport = transport.clone();
                thread::Builder::new().spawn_scoped(scope, move || connect(CALL, device, &transport, link))
            };
            let threads = Vec::from_iter(devices.iter().zip(&transports).zip(links).map(start));
            let finish = |thread: std::io::Result<thread::ScopedJoinHandle<_>>| match thread {
                Ok(thread) => thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)),
                Err(cause) => Err(Error::Aborted { cause: format!("a thread could not start: {cause}") }),
            };
            threads.into_iter().map(finish).collect()
        });
        // One rank's error aborts the others.
        let mut errors = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        match errors.find(|error| !matches!(error, Error::Aborted { .. })) {
            Some(error) => Err(error.clone()),
            None => outcomes.into_iter().collect(),
        }
    }

    /// Rank 0 of `ranks` processes. It waits until the others have [joined](Self::join) at `listener`.
    ///
    /// Like NCCL's own connections, these are neither authenticated nor encrypted.
    pub fn host(self, device: &Device, ranks: usize, listener: TcpListener) -> Result<Communicator> {
        const CALL: &str = "Rendezvous::host";
        self.check(Argument(CALL, "ranks"), ranks)?;
        let transport = ranks::require_transport(CALL, device, false)?;
        connect(CALL, device, &transport, ranks::host(&listener, ranks, self.timeout)?)
    }

    /// Any other `rank` of `ranks` processes. Rank 0 is the [host](Self::host) at `address`, and may start later.
    pub fn join(
        self,
        device: &Device,
        rank: usize,
        ranks: usize,
        address: SocketAddr,
    ) -> Result<Communicator> {
        const CALL: &str = "Rendezvous::join";
        self.check(Argument(CALL, "ranks"), ranks)?;
        if !(1..ranks).contains(&rank) {
            return Err(Argument(CALL, "rank").bad_value(rank, format!("one above 0 and below {ranks}")));
        }
        let transport = ranks::require_transport(CALL, device, false)?;
        connect(CALL, device, &transport, ranks::join(address, rank, ranks, self.timeout)?)
    }

    fn check(self, argument: Argument, ranks: usize) -> Result<()> {
        if self.timeout.is_zero() {
            return Err(Argument(argument.0, "timeout").bad_value(self.timeout, "one above zero"));
        }
        if !(1..=MOST_RANKS).contains(&ranks) {
            return Err(Error::Value(argument.has(format!("{ranks} ranks"), format!("1 to {MOST_RANKS}"))));
        }
        Ok(())
    }
}

fn connect(call: &'static str, device: &Device, transport: &str, link: Link) -> Result<Communicator> {
    link.agree(Argument(call, "device"), transport)?;
    Ok(Communicator(Arc::new(ranks::connect(device, link)?)))
}
