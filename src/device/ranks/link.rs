//! The messages between the ranks' hosts. Every wait has a timeout, and a failure reaches all the ranks.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::sockets::Socket;
use crate::device::lock::lock;
use crate::error::Argument;
use crate::{Error, Result};

#[derive(Clone)]
pub enum Message {
    /// The sender's part of the next exchange.
    Part(Arc<[u8]>),
    /// The sender takes part in no further exchange. The work that it has queued is done.
    Left,
    Abort(String),
}

/// What has reached one rank.
pub struct Mailbox {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// By sender. A rank may be one exchange ahead.
    parts: Vec<VecDeque<Arc<[u8]>>>,
    has_left: Vec<bool>,
    /// The first cause of an abort.
    failure: Option<String>,
}

impl State {
    fn missing(&self) -> impl Iterator<Item = usize> {
        (0..self.parts.len()).filter(|&rank| self.parts[rank].is_empty())
    }

    fn deserter(&self) -> Option<usize> {
        self.missing().find(|&rank| self.has_left[rank])
    }
}

impl Mailbox {
    pub fn new(ranks: usize) -> Arc<Self> {
        let state =
            State { parts: vec![VecDeque::new(); ranks], has_left: vec![false; ranks], failure: None };
        Arc::new(Self { state: Mutex::new(state), changed: Condvar::new() })
    }

    pub fn deliver(&self, sender: usize, message: Message) {
        let mut state = lock(&self.state);
        match message {
            Message::Part(part) => state.parts[sender].push_back(part),
            Message::Left => state.has_left[sender] = true,
            Message::Abort(cause) => _ = state.failure.get_or_insert(cause),
        }
        self.changed.notify_all();
    }
}

/// How a message gets to the other ranks.
pub enum Route {
    /// Their mailboxes.
    Threads(Vec<Arc<Mailbox>>),
    /// Rank 0 has one to each of the others, and passes on what they send.
    Sockets(Arc<[Socket]>),
}

/// One rank's end.
pub struct Link {
    pub rank: usize,
    pub ranks: usize,
    pub timeout: Duration,
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) route: Route,
}

impl Link {
    /// The ends for `ranks` threads.
    pub fn between_threads(ranks: usize, timeout: Duration) -> Vec<Self> {
        let all = Vec::from_iter((0..ranks).map(|_| Mailbox::new(ranks)));
        let link = |rank: usize| {
            let others = [&all[..rank], &all[rank + 1..]].concat();
            Self { rank, ranks, timeout, mailbox: all[rank].clone(), route: Route::Threads(others) }
        };
        (0..ranks).map(link).collect()
    }

    pub fn shares_process(&self) -> bool {
        matches!(&self.route, Route::Threads(others) if !others.is_empty())
    }

    fn send(&self, message: Message) {
        self.mailbox.deliver(self.rank, message.clone());
        match &self.route {
            Route::Threads(others) => others.iter().for_each(|it| it.deliver(self.rank, message.clone())),
            Route::Sockets(sockets) => sockets.iter().for_each(|it| it.send(self.rank, &message)),
        }
    }

    pub fn require_alive(&self) -> Result<()> {
        lock(&self.mailbox.state).failure.clone().map_or(Ok(()), |cause| Err(Error::Aborted { cause }))
    }

    /// Ends the link for all ranks. The error has the first cause.
    pub fn abort(&self, cause: String) -> Error {
        self.require_alive().err().unwrap_or_else(|| {
            self.send(Message::Abort(cause.clone()));
            Error::Aborted { cause }
        })
    }

    /// Aborts because this rank has met `error`.
    pub fn fail(&self, error: &Error) -> Error {
        self.abort(format!("on rank {}, {error}", self.rank))
    }

    /// Spares the others their timeout if they wait for this rank again.
    pub fn leave(&self) {
        if !lock(&self.mailbox.state).has_left[self.rank] {
            self.send(Message::Left);
        }
    }

    /// Gives `part` to all ranks, and waits for each one's. One thread calls this at a time.
    pub fn exchange(&self, part: &[u8]) -> Result<Vec<Arc<[u8]>>> {
        self.require_alive()?;
        self.send(Message::Part(part.into()));
        let must_wait = |state: &mut State| {
            state.missing().next().is_some() && state.failure.is_none() && state.deserter().is_none()
        };
        let waited =
            self.mailbox.changed.wait_timeout_while(lock(&self.mailbox.state), self.timeout, must_wait);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let cause = match (state.missing().next(), state.deserter()) {
            (None, _) => None,
            (_, Some(rank)) => Some(format!("rank {rank} has left, and rank {} waits for it", self.rank)),
            (Some(rank), None) => {
                Some(format!("rank {} timed out after waiting {:?} for rank {rank}", self.rank, self.timeout))
            }
        };
        let Some(cause) = cause else {
            return Ok(state.parts.iter_mut().filter_map(VecDeque::pop_front).collect());
        };
        drop(state);
        Err(self.abort(cause))
    }

    /// Requires that all ranks describe `argument` alike. If they do not, all of them get the error.
    pub(crate) fn agree(&self, argument: Argument, description: &str) -> Result<()> {
        let all = self.exchange(description.as_bytes())?;
        let Some(rank) = all.iter().position(|other| *other != all[0]) else { return Ok(()) };
        let [got, expected] = [rank, 0].map(|rank| String::from_utf8_lossy(&all[rank]));
        Err(Error::Disagreement(
            argument.has(format!("{got} on rank {rank}"), format!("{expected}, as on rank 0")),
        ))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.leave();
        if let Route::Sockets(sockets) = &self.route {
            sockets.iter().for_each(Socket::finish);
        }
    }
}
