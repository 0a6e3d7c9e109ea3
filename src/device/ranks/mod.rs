//! One rank of several that run collectives together.
//!
//! NCCL hangs or strays if the ranks' calls differ, so each call is first compared over a [`Link`] between the hosts.
//! Only then does a [`Transport`] move the data, and a [`Watchdog`] ends what does not finish.

mod collective;
mod link;
mod member;
#[cfg(feature = "nccl")]
mod nccl;
mod simulated;
mod sockets;
mod watchdog;

use std::sync::Arc;

pub(super) use collective::{Collective, Kind, Number};
pub(super) use link::Link;
pub(super) use member::{Member, Recorded};
use simulated::Simulated;
pub(super) use sockets::{host, join};

use super::Device;
use super::backend::Handle;
use super::timeline::Mark;
use crate::Result;

/// What moves the data of one rank.
pub(super) trait Transport: Send + Sync {
    /// # Safety
    /// `queue` must be alive, the collective's memory must stay allocated until it has passed the call, and every rank
    /// must make the same call.
    unsafe fn enqueue(&self, collective: &Collective, queue: Handle) -> Result<()>;

    /// Whether the work before `end` is done, or the GPU's fault. It does not block.
    fn is_done(&self, end: &Mark) -> Result<bool> {
        end.has_passed()
    }

    /// A failure of the work in flight. It does not block.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Frees it. If the link has failed, that also stops the work in flight. It returns in bounded time.
    fn close(&self) {}
}

/// Requires all that `device` needs to be a rank, before any other rank is waited for. Returns the name of its
/// transport.
pub(super) fn require_transport(call: &'static str, device: &Device, shares_process: bool) -> Result<String> {
    if device.properties().simulated {
        return Ok("the simulator".to_owned());
    }
    #[cfg(feature = "nccl")]
    return nccl::require_usable(call, device, shares_process);
    #[cfg(not(feature = "nccl"))]
    {
        let _ = (call, shares_process);
        Err(crate::Error::NoNccl { cause: "ferrokern was built without its feature `nccl`".to_owned() })
    }
}

/// Every rank of `link` calls this at once, after [`require_transport`].
pub(super) fn connect(device: &Device, link: Link) -> Result<Member> {
    let link = Arc::new(link);
    #[cfg(feature = "nccl")]
    if !device.properties().simulated {
        let nccl = nccl::Nccl::connect(device, &link).inspect_err(|error| drop(link.fail(error)))?;
        return Member::watched(device, link, Arc::new(nccl));
    }
    let simulated = Simulated { device: device.clone(), link: link.clone() };
    Ok(Member::new(device, link, Arc::new(simulated)))
}
