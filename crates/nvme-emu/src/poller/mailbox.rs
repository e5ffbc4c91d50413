//! How other threads reach a poller.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use byway_iommu_model::Pasid;
use byway_media::Backend;
use byway_nvme::control::PollerStatus;
use rustix::event::{EventfdFlags, eventfd};
use rustix::process::Pid;

use super::PolledGroup;
use crate::chains::Task;
use crate::datapath::{Inbox, Relayed};
use crate::queue::Sq;
use crate::router::RouterMessage;

/// A client's completion queue.
pub type GroupId = (Pasid, u16);

/// Something for a poller to do.
#[derive(Debug)]
pub enum Message {
    AddGroup(Box<PolledGroup>),
    AddSq(GroupId, Sq),
    /// Stops taking commands from a submission queue, and hands it back when those taken are done.
    RemoveSq(GroupId, u16, Sender<Sq>),
    /// Hands back a group that has no submission queues left.
    RemoveGroup(GroupId, Sender<PolledGroup>),
    /// A relayed request has come back.
    Relayed(Relayed),
    /// The file system has served some hops of a chain.
    Chain(Box<Task>),
    /// Something to do to a routed disk.
    Router(RouterMessage),
    /// Adds or removes the backend of the medium with this index, and hands back the old one.
    SetBackend(usize, Option<Backend>, Sender<Option<Backend>>),
    /// Some tenant's rate limits have changed.
    RefreshShares,
    Stop,
}

/// The time of a poller's rounds that had work, in nanoseconds. Only the poller writes its line.
#[derive(Debug, Default)]
#[repr(align(128))]
struct BusyTime(AtomicU64);

/// The sending side.
#[derive(Debug)]
pub struct Mailbox {
    sender: Sender<Message>,
    unread: AtomicBool,
    asleep: AtomicBool,
    wake: OwnedFd,
    /// How many queue groups the poller has been given, for choosing among pollers.
    pub groups: AtomicUsize,
    /// The poller's thread, once it runs.
    pub thread: OnceLock<Pid>,
    busy: BusyTime,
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
                groups: 0.into(),
                thread: OnceLock::new(),
                busy: BusyTime::default(),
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

    /// The poller's load.
    pub fn status(&self) -> PollerStatus {
        let mut status = PollerStatus::default();
        status.queues = self.groups.load(Relaxed) as u64;
        status.busy_ns = self.busy.0.load(Relaxed);
        status.cpu_ns = self.thread.get().and_then(|thread| cpu_ns(*thread)).unwrap_or(0);
        status
    }

    #[inline]
    pub(super) fn add_busy_time(&self, time: Duration) {
        self.busy.0.store(self.busy.0.load(Relaxed) + time.as_nanos() as u64, Relaxed);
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

/// The sum of a thread's `utime` and `stime`; see proc_pid_stat(5).
fn cpu_ns(thread: Pid) -> Option<u64> {
    let stat = std::fs::read_to_string(format!("/proc/self/task/{thread}/stat")).ok()?;
    let times = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(2);
    let ticks: u64 = times.map(|time| time.parse::<u64>().ok()).sum::<Option<_>>()?;
    Some(ticks * (1_000_000_000 / rustix::param::clock_ticks_per_second()))
}

impl Inbox<Relayed> for Mailbox {
    fn deliver(&self, message: Relayed) {
        self.send(Message::Relayed(message));
    }
}

impl Inbox<Box<Task>> for Mailbox {
    fn deliver(&self, task: Box<Task>) {
        self.send(Message::Chain(task));
    }
}
