//! What the handles and the graphs of one rank share, and the protocol of each call.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use super::watchdog::Watchdog;
use super::{Link, Transport};
use crate::Result;
use crate::device::Device;
use crate::device::checks::Tickets;
use crate::device::lock::lock;
use crate::device::timeline::{History, Timeline};
use crate::error::Argument;

pub struct Member {
    /// The simulator needs none, since its work is done once it is queued.
    watchdog: Option<Watchdog>,
    pub transport: Arc<dyn Transport>,
    pub link: Arc<Link>,
    /// Every collective writes it, so those on different streams run in the order of their calls.
    pub(in crate::device) history: History,
    /// How many calls the ranks have agreed on.
    calls: Mutex<u64>,
    pub device: Device,
}

/// A call that all ranks are making. This rank's other threads wait until it is dropped.
pub struct Call<'a> {
    member: &'a Member,
    number: MutexGuard<'a, u64>,
}

/// The collectives of a graph.
pub struct Recorded {
    pub member: Arc<Member>,
    /// The numbers of the calls that captured them, which are the same on every rank.
    calls: Vec<Range<u64>>,
}

impl Member {
    pub fn new(device: &Device, link: Arc<Link>, transport: Arc<dyn Transport>) -> Self {
        let (history, calls) = Default::default();
        Self { watchdog: None, transport, link, history, calls, device: device.clone() }
    }

    /// For a transport that leaves work in flight.
    #[cfg_attr(not(feature = "nccl"), allow(dead_code, reason = "only NCCL does"))]
    pub fn watched(device: &Device, link: Arc<Link>, transport: Arc<dyn Transport>) -> Result<Self> {
        let watchdog = Some(Watchdog::start(&link, transport.clone())?);
        Ok(Self { watchdog, ..Self::new(device, link, transport) })
    }

    /// Waits for the other ranks to make a call of this `description`.
    pub(crate) fn agree(&self, argument: Argument, description: &str) -> Result<Call<'_>> {
        let mut number = lock(&self.calls);
        self.link.agree(argument, description)?;
        *number += 1;
        Ok(Call { member: self, number })
    }
}

impl Call<'_> {
    /// Has `enqueue` queue this rank's part on `timeline`, under `tickets`. Others count on it, so a failure aborts.
    pub(in crate::device) fn run(
        self,
        timeline: &Arc<Timeline>,
        tickets: Tickets,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Member { link, watchdog, .. } = self.member;
        let queued = match watchdog {
            None => enqueue(),
            Some(watchdog) => {
                watchdog.begin(tickets.clone());
                enqueue().and_then(|()| timeline.mark()).map(|end| watchdog.end_at(end))
            }
        };
        queued.inspect_err(|error| tickets.lose(&link.fail(error)))?;
        if link.shares_process() {
            // A thread that went on might wait for its GPU inside the driver, and so hold up another's launch.
            link.exchange(&[])?;
        }
        Ok(())
    }

    /// Adds this call to the collectives of a graph, which are all of `member`.
    pub fn record(self, member: &Arc<Member>, recorded: &mut Option<Recorded>) {
        let (number, new) = (*self.number, || Recorded { member: member.clone(), calls: Vec::new() });
        let calls = &mut recorded.get_or_insert_with(new).calls;
        match calls.last_mut().filter(|run| run.end == number) {
            Some(run) => run.end += 1,
            None => calls.push(number..number + 1),
        }
    }
}

impl Recorded {
    /// NCCL requires that the ranks replay the graphs which they captured together.
    pub fn agree_on_replay(&self) -> Result<Call<'_>> {
        let description = format!("a replay of the captured calls {:?}", self.calls);
        self.member.agree(Argument("Graph::replay", "self"), &description)
    }
}
