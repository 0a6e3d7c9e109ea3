//! `--tensor-parallel`: a thread for each rank, all running the same requests.

use std::thread;

use anyhow::{Result, anyhow};
use ferrokern::{Communicator, Rendezvous, Stream};
use ferrokern_models::{DeviceKind, Error};

/// Where one rank runs. Without a communicator it has the whole model.
pub struct Rank {
    pub stream: Stream,
    pub communicator: Option<Communicator>,
}

/// Opens a device for each of `count` ranks.
pub fn open(kind: DeviceKind, count: usize) -> Result<Vec<Rank>> {
    if count == 1 {
        return Ok(vec![Rank { stream: kind.open()?.stream()?, communicator: None }]);
    }
    let devices = (0..count).map(|ordinal| kind.open_nth(ordinal)).collect::<Result<Vec<_>, _>>()?;
    let rank = |it: Communicator| Ok(Rank { stream: it.device().stream()?, communicator: Some(it) });
    Rendezvous::new().local(&devices)?.into_iter().map(rank).collect()
}

/// Runs `lead` on the first rank and this thread, and `follow` on each of the others.
///
/// A rank that ends drops its communicator, which ends the others' waits for it.
pub fn run(
    mut ranks: Vec<Rank>,
    lead: impl FnOnce(Rank) -> Result<()>,
    follow: impl Fn(Rank) -> Result<()> + Sync,
) -> Result<()> {
    let (first, follow) = (ranks.remove(0), &follow);
    let outcomes = thread::scope(|scope| {
        let start = |rank| thread::Builder::new().spawn_scoped(scope, move || follow(rank));
        let threads = Vec::from_iter(ranks.into_iter().map(start));
        let mut outcomes = vec![lead(first)];
        outcomes
            .extend(threads.into_iter().map(|it| it?.join().map_err(|_| anyhow!("a rank has panicked"))?));
        outcomes
    });
    // One rank's error aborts the others, whose errors say less.
    let is_abort = |error: &anyhow::Error| {
        matches!(error.downcast_ref(), Some(Error::Device(ferrokern::Error::Aborted { .. })))
    };
    outcomes.into_iter().filter_map(Result::err).min_by_key(is_abort).map_or(Ok(()), Err)
}
