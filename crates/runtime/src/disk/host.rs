//! One host's connection, which outlasts any one daemon.
//!
//! The host's messages are passed on one at a time, so at most one is unanswered when a daemon goes.
//! The next daemon gets the descriptors that the host has sent, the controller's memory, and then
//! that message again.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use byway_client::RECONNECT_AFTER;
use byway_nvme::disk::{BAR_BYTES, RESUME, STATE_BYTES};
use byway_nvme::memory::SharedMemory;
use byway_nvme::vfio_user::{self as wire, Header, Message};
use parking_lot::Mutex;
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::descriptors::Descriptors;
use super::ready;

/// A host of a [`Listener`](super::Listener), as the daemon is to be given it.
#[derive(Debug)]
pub struct Host<'a> {
    link: UnixStream,
    socket: &'a UnixStream,
}

/// A vfio-user connection that the daemon can serve: a [`Host`], or a bare socket.
pub trait Connection {
    /// The socket to serve, and then the host's own if that is another.
    #[doc(hidden)]
    fn sockets(&self) -> Vec<BorrowedFd<'_>>;
}

impl Connection for Host<'_> {
    fn sockets(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.link.as_fd(), self.socket.as_fd()]
    }
}

impl Connection for UnixStream {
    fn sockets(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.as_fd()]
    }
}

/// The way to one controller.
struct Link {
    socket: UnixStream,
    /// Reaches its end once the controller has no command in flight.
    ended: io::PipeReader,
}

/// Why a host is not being served.
enum Break {
    /// It has left, or is to be disconnected.
    Host,
    /// Its controller has gone.
    Controller,
}

/// Passes a host's messages to whichever controller it has.
pub(super) struct Proxy<'a> {
    host: &'a UnixStream,
    /// A duplicate of the present link's socket, by which another thread can end it.
    current: &'a Mutex<Option<UnixStream>>,
    /// BAR0, and the controller's state.
    memory: [OwnedFd; 2],
    descriptors: Descriptors,
    unanswered: Option<Message>,
}

impl<'a> Proxy<'a> {
    pub fn new(host: &'a UnixStream, current: &'a Mutex<Option<UnixStream>>) -> io::Result<Self> {
        let bar = SharedMemory::create("byway-bar0", BAR_BYTES)?.1;
        let memory = [bar, SharedMemory::create("byway-controller", STATE_BYTES)?.1];
        Ok(Self { host, current, memory, descriptors: Descriptors::default(), unanswered: None })
    }

    /// Serves the host until it leaves or is turned away.
    pub fn run(mut self, mut attach: impl FnMut(&Host<'_>) -> io::Result<()>) {
        let mut has_disk = false;
        loop {
            let mut pause = RECONNECT_AFTER;
            match self.connect(&mut attach) {
                Ok((link, running)) => {
                    has_disk = true;
                    let why = self.resume(&link.socket, running).and_then(|()| {
                        pause = Duration::ZERO;
                        self.forward(&link.socket)
                    });
                    _ = link.socket.shutdown(std::net::Shutdown::Both);
                    // No command may run under two controllers at once.
                    if matches!(why, Err(Break::Host)) || self.wait(&link.ended).is_err() {
                        return;
                    }
                }
                Err(error) if has_disk || error.kind() == io::ErrorKind::NotConnected => {}
                Err(_) => return,
            }
            if ready([(self.host.as_fd(), PollFlags::RDHUP)], Some(pause))[0] {
                return;
            }
        }
    }

    fn connect(
        &self,
        attach: &mut impl FnMut(&Host<'_>) -> io::Result<()>,
    ) -> io::Result<(Link, io::PipeWriter)> {
        let ((socket, link), (ended, running)) = (UnixStream::pair()?, io::pipe()?);
        *self.current.lock() = Some(socket.try_clone()?);
        attach(&Host { link, socket: self.host })?;
        Ok((Link { socket, ended }, running))
    }

    /// Brings a new controller to where the last one was.
    fn resume(&self, link: &UnixStream, running: io::PipeWriter) -> Result<(), Break> {
        let own = [self.memory[0].as_fd(), self.memory[1].as_fd(), running.as_fd()];
        let messages =
            self.descriptors.messages().map(|(command, body, fd)| (command, body, vec![fd]));
        for (command, payload, fds) in messages.chain([(RESUME, Vec::new(), own.to_vec())]) {
            let reply = self.call(link, Header { command, ..Header::default() }, &payload, &fds)?;
            if reply.header.flags & wire::FLAG_ERROR != 0 {
                // A limit, as on DMA memory, may leave room later. Another format never will do.
                return Err(if command == RESUME { Break::Host } else { Break::Controller });
            }
        }
        Ok(())
    }

    fn forward(&mut self, link: &UnixStream) -> Result<(), Break> {
        loop {
            let message = match self.unanswered.take() {
                Some(message) => message,
                None => self.receive(link)?,
            };
            let Message { header, payload, fds } = &message;
            let asked = Header { flags: header.flags & !wire::FLAG_NO_REPLY, ..*header };
            let reply = match header.command {
                RESUME => Ok(Message::refusal(asked, Errno::NOTSUP)),
                _ => self.call(link, asked, payload, &borrow(fds)),
            };
            let reply = match reply {
                Ok(reply) => reply,
                Err(why) => {
                    self.unanswered = Some(message);
                    return Err(why);
                }
            };
            if header.flags & wire::FLAG_NO_REPLY == 0 {
                wire::send(self.host, reply.header, &reply.payload, &borrow(&reply.fds))
                    .map_err(|_| Break::Host)?;
            }
            if reply.header.flags & wire::FLAG_ERROR == 0 {
                self.descriptors.record(message).map_err(|_| Break::Host)?;
            }
        }
    }

    /// The host's next message. A controller never speaks first, so a readable link has closed.
    fn receive(&self, link: &UnixStream) -> Result<Message, Break> {
        match ready([self.host, link].map(|it| (it.as_fd(), PollFlags::IN)), None) {
            [true, _] => Message::receive(self.host).map_err(|_| Break::Host),
            _ => Err(Break::Controller),
        }
    }

    fn call(
        &self,
        link: &UnixStream,
        header: Header,
        payload: &[u8],
        fds: &[BorrowedFd<'_>],
    ) -> Result<Message, Break> {
        wire::send(link, header, payload, fds).map_err(|_| Break::Controller)?;
        self.wait(link)?;
        Message::receive(link).map_err(|_| Break::Controller)
    }

    /// Waits for `event` to be readable, unless the host leaves first.
    fn wait(&self, event: &impl AsFd) -> Result<(), Break> {
        let fds = [(event.as_fd(), PollFlags::IN), (self.host.as_fd(), PollFlags::RDHUP)];
        ready(fds, None)[0].then_some(()).ok_or(Break::Host)
    }
}

fn borrow(fds: &[OwnedFd]) -> Vec<BorrowedFd<'_>> {
    fds.iter().map(AsFd::as_fd).collect()
}
