//! How other threads reach a poller.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{Receiver, Sender, channel};

use byway_iommu_model::Pasid;
use byway_nvme::spec::Command;
use rustix::event::{EventfdFlags, eventfd};
use rustix::process::Pid;

use super::chain::Run;
use super::{Lane, Sq, Ticket};
use crate::failure::Outcome;

/// A client's completion queue.
pub type LaneId = (Pasid, u16);

/// Something for a poller to do.
#[derive(Debug)]
pub enum Message {
    AddLane(Box<Lane>),
    AddSq(LaneId, Sq),
    /// Stops taking commands from a submission queue, and hands it back when those taken are done.
    RemoveSq(LaneId, u16, Sender<Sq>),
    /// Hands back a lane that has no submission queues left.
    RemoveLane(LaneId, Sender<Lane>),
    /// The file system has served a command.
    Done(Ticket, Outcome),
    /// The command should be translated again.
    Retry(Ticket, Command),
    /// The file system has served some hops of a chain.
    Chain(Box<Run>),
    /// Something to do to a routed disk.
    Router(super::router::Order),
    Stop,
}

/// The sending side.
#[derive(Debug)]
pub struct Mailbox {
    sender: Sender<Message>,
    unread: AtomicBool,
    asleep: AtomicBool,
    wake: OwnedFd,
    /// How many lanes the poller has been given, for choosing among pollers.
    pub lanes: AtomicUsize,
    /// The poller's thread, once it runs.
    pub thread: OnceLock<Pid>,
}

impl Mailbox {
    pub fn new() -> std::io::Result<(Self, Receiver<Message>)> {
        let (sender, receiver) = channel();
        let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok((
            Self {
                sender,
                unread: false.into(),
                asleep: false.into(),
                wake,
                lanes: 0.into(),
                thread: OnceLock::new(),
            },
            receiver,
        ))
    }

    pub fn send(&self, message: Message) {
        // A poller that has stopped has no use for it.
        let _ = self.sender.send(message);
        // Pairs with `sleep`: it sees `unread`, or we see `asleep`.
        self.unread.swap(true, SeqCst);
        if self.asleep.load(SeqCst) {
            let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
        }
    }

    pub(super) fn wake_fd(&self) -> BorrowedFd<'_> {
        self.wake.as_fd()
    }

    /// Whether the poller should empty its receiver.
    #[inline]
    pub(super) fn take_unread(&self) -> bool {
        self.unread.load(Relaxed) && self.unread.swap(false, SeqCst)
    }

    /// Runs `block` unless there is mail. Mail that comes later signals the eventfd.
    pub(super) fn sleep(&self, block: impl FnOnce()) {
        self.asleep.store(true, SeqCst);
        if !self.unread.load(SeqCst) {
            block();
        }
        self.asleep.store(false, SeqCst);
    }
}
