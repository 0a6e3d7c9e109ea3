//! A [`Link`] between processes, as a TCP connection from each rank to rank 0.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use super::link::{Link, Mailbox, Message, Route};
use crate::device::lock::lock;
use crate::error::Argument;
use crate::{Error, Result};

/// Starts a connection, before its rank and the number of ranks. It changes with the messages' format.
const GREETING: [u8; 8] = *b"ferrokn1";
/// A rank greets at once, so a longer silence is that of a stranger, such as a health check.
const GREETING_TIME: Duration = Duration::from_secs(2);
/// Between attempts to connect or accept. It is short beside NCCL's own start.
const PAUSE: Duration = Duration::from_millis(10);

const PART: u64 = 0;
const LEFT: u64 = 1;
const ABORT: u64 = 2;

pub struct Socket {
    peer: usize,
    stream: TcpStream,
    /// Keeps one message's bytes together.
    writing: Mutex<()>,
}

fn words<const N: usize>(words: [u64; N]) -> Vec<u8> {
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

fn read_words<const N: usize>(mut stream: &TcpStream) -> io::Result<[u64; N]> {
    let mut bytes = [[0; 8]; N];
    stream.read_exact(bytes.as_flattened_mut()).map(|()| bytes.map(u64::from_le_bytes))
}

impl Socket {
    fn new(peer: usize, stream: TcpStream, timeout: Duration) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(None)?;
        stream.set_write_timeout(Some(timeout))?;
        Ok(Self { peer, stream, writing: Mutex::default() })
    }

    /// A failure closes the connection, which its reader then reports.
    pub fn send(&self, sender: usize, message: &Message) {
        let (kind, body) = match message {
            Message::Part(part) => (PART, &part[..]),
            Message::Left => (LEFT, &[][..]),
            Message::Abort(cause) => (ABORT, cause.as_bytes()),
        };
        let frame = [&words([kind, sender as u64, body.len() as u64]), body].concat();
        let _writing = lock(&self.writing);
        if (&self.stream).write_all(&frame).is_err() {
            let _ = self.stream.shutdown(Shutdown::Both);
        }
    }

    /// Reading goes on, since closing a socket with unread bytes would discard the unsent ones.
    pub fn finish(&self) {
        let _ = self.stream.shutdown(Shutdown::Write);
    }

    fn receive(&self, ranks: usize) -> io::Result<(usize, Message)> {
        let ([kind, sender, len], mut body) = (read_words(&self.stream)?, Vec::new());
        if (&self.stream).take(len).read_to_end(&mut body)? as u64 != len {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let message = match kind {
            _ if sender >= ranks as u64 => return Err(ErrorKind::InvalidData.into()),
            PART => Message::Part(body.into()),
            LEFT => Message::Left,
            ABORT => Message::Abort(String::from_utf8_lossy(&body).into_owned()),
            _ => return Err(ErrorKind::InvalidData.into()),
        };
        Ok((sender as usize, message))
    }
}

/// Reads `socket` to its end. Each message goes to the others first, so that rank 0 cannot leave before they have it.
fn relay(socket: &Socket, all: &[Socket], mailbox: &Mailbox, ranks: usize) {
    let pass_on = |sender, message| {
        all.iter().filter(|other| other.peer != socket.peer).for_each(|other| other.send(sender, &message));
        mailbox.deliver(sender, message);
    };
    let mut has_left = false;
    while let Ok((sender, message)) = socket.receive(ranks) {
        has_left |= sender == socket.peer && matches!(message, Message::Left);
        pass_on(sender, message);
    }
    if !has_left {
        pass_on(socket.peer, Message::Abort(format!("the connection to rank {} was lost", socket.peer)));
    }
    let _ = socket.stream.shutdown(Shutdown::Both);
}

fn start(rank: usize, ranks: usize, timeout: Duration, sockets: Vec<Socket>) -> Result<Link> {
    let (sockets, mailbox) = (Arc::<[Socket]>::from(sockets), Mailbox::new(ranks));
    let link =
        Link { rank, ranks, timeout, mailbox: mailbox.clone(), route: Route::Sockets(sockets.clone()) };
    for index in 0..sockets.len() {
        let (sockets, mailbox) = (sockets.clone(), mailbox.clone());
        let reader = thread::Builder::new().name("ferrokern-link".to_owned());
        (reader.spawn(move || relay(&sockets[index], &sockets, &mailbox, ranks)))
            .map_err(|cause| link.abort(format!("rank {rank} could not start a thread: {cause}")))?;
    }
    Ok(link)
}

/// The rank and the number of ranks that a new connection claims, unless it is a stranger's.
fn greeting(stream: &TcpStream, timeout: Duration) -> Option<[u64; 2]> {
    stream
        .set_nonblocking(false)
        .and_then(|()| stream.set_read_timeout(Some(timeout.min(GREETING_TIME))))
        .ok()?;
    let [greeting, rank, ranks] = read_words(stream).ok()?;
    (greeting.to_le_bytes() == GREETING).then_some([rank, ranks])
}

/// Adds each rank that connects to `sockets`, also one that is refused, until all are there.
fn accept_all(
    listener: &TcpListener,
    ranks: usize,
    timeout: Duration,
    sockets: &mut Vec<Socket>,
) -> Result<()> {
    const CALL: &str = "Rendezvous::host";
    let broken = |cause| Error::Aborted { cause: format!("rank 0 could not take a connection: {cause}") };
    listener.set_nonblocking(true).map_err(broken)?;
    let begun = Instant::now();
    while let Some(missing) = (1..ranks).find(|&rank| sockets.iter().all(|socket| socket.peer != rank)) {
        if begun.elapsed() > timeout {
            let cause = format!("rank 0 timed out after waiting {timeout:?} for rank {missing} to connect");
            return Err(Error::Aborted { cause });
        }
        let stream = match listener.accept() {
            Ok((stream, _)) => stream,
            Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) => {
                thread::sleep(PAUSE);
                continue;
            }
            Err(cause) => return Err(broken(cause)),
        };
        let Some([rank, their_ranks]) = greeting(&stream, timeout) else { continue };
        let is_taken = rank == 0 || sockets.iter().any(|socket| socket.peer as u64 == rank);
        sockets.push(Socket::new(rank as usize, stream, timeout).map_err(broken)?);
        if their_ranks != ranks as u64 {
            let (got, expected) = (format!("{their_ranks} on rank {rank}"), format!("{ranks}, as on rank 0"));
            return Err(Error::Disagreement(Argument(CALL, "ranks").has(got, expected)));
        }
        if is_taken {
            let got = format!("the value {rank} in two processes");
            return Err(Error::Disagreement(
                Argument("Rendezvous::join", "rank").has(got, "another in each"),
            ));
        }
    }
    Ok(())
}

/// The end of rank 0.
pub fn host(listener: &TcpListener, ranks: usize, timeout: Duration) -> Result<Link> {
    let mut sockets = Vec::new();
    let accepted = accept_all(listener, ranks, timeout, &mut sockets);
    if let Err(error) = &accepted {
        let cause = if let Error::Aborted { cause } = error { cause.clone() } else { error.to_string() };
        sockets.iter().for_each(|socket| socket.send(0, &Message::Abort(cause.clone())));
    }
    accepted.and_then(|()| start(0, ranks, timeout, sockets))
}

/// The end of any other rank. Rank 0 may start listening later.
pub fn join(address: SocketAddr, rank: usize, ranks: usize, timeout: Duration) -> Result<Link> {
    let begun = Instant::now();
    let attempt = || {
        let mut stream =
            TcpStream::connect_timeout(&address, timeout.saturating_sub(begun.elapsed()).max(PAUSE))?;
        stream.write_all(&words([u64::from_le_bytes(GREETING), rank as u64, ranks as u64]))?;
        Socket::new(0, stream, timeout)
    };
    loop {
        match attempt() {
            Ok(socket) => return start(rank, ranks, timeout, vec![socket]),
            Err(_) if begun.elapsed() < timeout => thread::sleep(PAUSE),
            Err(cause) => {
                let cause =
                    format!("rank {rank} timed out after {timeout:?} on its way to {address}: {cause}");
                return Err(Error::Aborted { cause });
            }
        }
    }
}
