//! Many operations in flight, with no copy.

mod buffers;
mod cached;
mod chain;
mod local;
mod order;
mod wait;

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use byway_client::fork::Owner;
use byway_client::sample::Timer;
use byway_client::{Channel, Control, Served, Session, Urgency, command};
use byway_nvme::spec::{self, Command};
use byway_nvme::vendor::{Handle, MAX_QUEUE_ENTRIES, MAX_TRANSFER};
use byway_route::{Kind, Operation};

use self::buffers::Buffers;
use self::local::Ring;
use self::order::{Held, Order};
use self::wait::Notifier;
use crate::{File, Runtime};

/// How long a queue that the daemon has turned down does without.
const REJOIN_AFTER: Duration = Duration::from_secs(2);
/// How long polls may find nothing before one checks that the daemon is still there.
const DAEMON_CHECK: Duration = Duration::from_millis(5);

/// The end of one slot's operation.
#[derive(Debug)]
pub struct Completion {
    /// The slot, which is free again.
    pub slot: usize,
    /// The bytes read or written, or in a chain's result; zero for a sync.
    pub result: io::Result<usize>,
}

#[derive(Clone, Copy, Debug, Default)]
enum Op {
    #[default]
    Read,
    Write,
    SyncData,
    Chain,
}

impl Op {
    #[inline]
    fn kind(self) -> Kind {
        match self {
            Self::Read => Kind::Read,
            Self::Write => Kind::Write,
            Self::SyncData => Kind::Sync,
            Self::Chain => crate::file::chain::KIND,
        }
    }
}

#[derive(Debug, Default)]
struct Slot {
    busy: bool,
    op: Op,
    offset: u64,
    len: usize,
    /// Kept after the operation, which spares the next on the same file a reference count.
    file: Option<File>,
    chain: Option<Box<chain::Started>>,
    timer: Option<Timer>,
    /// Whether the io_uring has the operation.
    is_local: bool,
    order: Order,
}

impl Slot {
    #[inline]
    fn operation(&self, depth: usize) -> Operation {
        Operation { kind: self.op.kind(), offset: self.offset, len: self.len, depth }
    }
}

/// A fixed number of slots, each with a buffer that the device reads and writes in place.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// # let path = dir.path().join("data");
/// # std::fs::write(&path, [7; 8192])?;
/// let rt = byway::Runtime::new()?;
/// let file = rt.open(&path)?;
/// let mut queue = rt.queue(2, 4096)?;
/// queue.read(0, &file, 0, 4096)?;
/// queue.read(1, &file, 4096, 4096)?;
/// queue.submit();
/// while let Some(done) = queue.wait() {
///     let bytes = &queue.buffer(done.slot)[..done.result?];
///     assert_eq!(bytes, [7; 4096]);
/// }
/// # std::io::Result::Ok(())
/// ```
///
/// A file's first use in a queue asks for the direct route.
///
/// Operations run in any order, so a sync covers only writes that have completed, unless it is
/// [told to follow them](Self::sync_data_after). Those on local files go through io_uring. A few run
/// before the call that starts them returns: appends, direct writes with `O_SYNC` or `O_DSYNC`, chains
/// on a local file, and all local ones where io_uring is forbidden. Between a [`wait`](Self::wait)
/// and the next poll or timed wait, so do buffered local writes, and reads while they keep finding
/// their pages cached. A queue may keep a file open until it has nothing in flight.
#[derive(Debug)]
pub struct Queue {
    /// First, so that the device has finished with the buffers and files before they go.
    channel: Option<Channel>,
    local: Ring,
    buffers: Buffers,
    slots: Box<[Slot]>,
    /// The slots that hold a file.
    slots_with_files: Vec<usize>,
    finished: VecDeque<Completion>,
    hits: cached::Hits,
    held: Held,
    notifier: Option<Notifier>,
    in_flight: usize,
    /// Polls in a row that found nothing, and when they were last timed.
    empty_polls: (u32, Option<Instant>),
    /// The session that last turned it down, and when.
    refused: Option<(u32, Instant)>,
    owner: Owner,
    _runtime: Runtime,
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

impl Queue {
    /// The most slots that a queue can have.
    pub const MAX_DEPTH: usize = MAX_QUEUE_ENTRIES as usize / 2;
    /// The longest buffer that a slot can have.
    pub const MAX_BUFFER_LEN: usize = MAX_TRANSFER;

    pub(crate) fn new(runtime: &Runtime, depth: usize, buffer_len: usize) -> io::Result<Self> {
        if !(1..=Self::MAX_DEPTH).contains(&depth) || buffer_len > Self::MAX_BUFFER_LEN {
            return Err(invalid(format!(
                "a queue has 1 to {} slots of at most {} bytes",
                Self::MAX_DEPTH,
                Self::MAX_BUFFER_LEN
            )));
        }
        let mut queue = Self {
            channel: None,
            local: Ring::default(),
            held: Held::default(),
            notifier: None,
            buffers: Buffers::new(depth, buffer_len)?,
            slots: (0..depth).map(|_| Slot::default()).collect(),
            slots_with_files: Vec::with_capacity(depth),
            finished: VecDeque::with_capacity(depth),
            hits: cached::Hits::new(depth),
            in_flight: 0,
            empty_polls: (0, None),
            refused: None,
            owner: Owner::this_process(),
            _runtime: runtime.clone(),
        };
        match runtime.client.session(Urgency::Optional).map(|session| queue.join(&session)) {
            Ok(Err(error)) if error.kind() == io::ErrorKind::QuotaExceeded => Err(error),
            _ => Ok(queue),
        }
    }

    /// How many slots there are.
    pub fn depth(&self) -> usize {
        self.slots.len()
    }

    /// How many operations have been started and their completions not yet taken.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// A slot's buffer. Panics if the device is using it.
    #[inline]
    #[track_caller]
    pub fn buffer(&self, slot: usize) -> &[u8] {
        self.buffers.get(slot)
    }

    /// A slot's buffer, to fill. Panics if the device is using it.
    #[inline]
    #[track_caller]
    pub fn buffer_mut(&mut self, slot: usize) -> &mut [u8] {
        self.check_fork();
        self.buffers.get_mut(slot)
    }

    /// Starts a read of `len` bytes into the slot's buffer. Fails only if the slot is not a free
    /// one or its buffer is too short; the read's own errors come in its [`Completion`].
    #[inline]
    pub fn read(&mut self, slot: usize, file: &File, offset: u64, len: usize) -> io::Result<()> {
        self.start(slot, file, Op::Read, offset, len)
    }

    /// Starts a write of the first `len` bytes of the slot's buffer.
    #[inline]
    pub fn write(&mut self, slot: usize, file: &File, offset: u64, len: usize) -> io::Result<()> {
        self.start(slot, file, Op::Write, offset, len)
    }

    /// Starts a [`File::sync_data`].
    pub fn sync_data(&mut self, slot: usize, file: &File) -> io::Result<()> {
        self.start(slot, file, Op::SyncData, 0, 0)
    }

    /// Shows the device the operations that have been started. A poll or a wait that finds no
    /// completion from the device does this too.
    #[inline]
    pub fn submit(&mut self) {
        self.ring_doorbells();
        if self.held.count > 0 {
            self.advance_held();
        }
        if self.notifier.is_some() {
            self.arm_notifier();
        }
    }

    #[inline]
    fn ring_doorbells(&mut self) {
        self.check_fork();
        if let Some(channel) = &mut self.channel {
            channel.submit();
        }
        self.submit_locally();
    }

    /// Takes a completion, if one is ready.
    #[inline]
    pub fn poll(&mut self) -> Option<Completion> {
        self.local.caller_blocks = false;
        self.take_ready().or_else(|| {
            if self.notifier.is_some() {
                return self.poll_sources();
            }
            self.submit();
            self.check_daemon();
            // The page cache answers during the submission.
            (self.local.in_flight > 0).then(|| self.take_ready())?
        })
    }

    /// Waits for a completion; `None` if nothing is in flight.
    #[inline]
    pub fn wait(&mut self) -> Option<Completion> {
        self.local.caller_blocks = true;
        while self.in_flight > 0 {
            if let Some(completion) = self.take_ready() {
                return Some(completion);
            } else if self.local.in_flight + self.held.count > 0 {
                return self.wait_until(None);
            }
            match self.channel.as_mut().and_then(Channel::wait) {
                Some(completion) => return Some(self.complete(&completion)),
                None => self.leave_session(),
            }
        }
        None
    }

    #[inline]
    fn start(
        &mut self,
        index: usize,
        file: &File,
        op: Op,
        offset: u64,
        len: usize,
    ) -> io::Result<()> {
        self.occupy(index, file, op, offset, len)?;
        if !self.start_cached(index, file) {
            self.send(index, file);
        }
        Ok(())
    }

    /// Gives a free slot its operation.
    #[inline(always)]
    fn occupy(
        &mut self,
        index: usize,
        file: &File,
        op: Op,
        offset: u64,
        len: usize,
    ) -> io::Result<()> {
        self.check_fork();
        let buffer_len = self.buffers.buffer_len();
        let Some(slot) = self.slots.get_mut(index).filter(|slot| !slot.busy && len <= buffer_len)
        else {
            return Err(invalid(format!(
                "slot {index} is not a free slot with room for {len} bytes"
            )));
        };
        (slot.busy, slot.op, slot.offset, slot.len) = (true, op, offset, len);
        if !slot.file.as_ref().is_some_and(|held| held.is_same(file))
            && slot.file.replace(file.share()).is_none()
        {
            self.slots_with_files.push(index);
        }
        self.in_flight += 1;
        Ok(())
    }

    /// Gives a slot's operation to the device or the kernel, or else runs it.
    #[inline]
    fn send(&mut self, index: usize, file: &File) {
        let Slot { op, offset, len, .. } = self.slots[index];
        let (binding, plain) = (file.binding(), !matches!(op, Op::Write) || file.writes_plainly());
        let handle = match (&self.channel, binding.key()) {
            (Some(channel), Some(key)) if channel.session.serial == key.serial() => {
                Some(key.handle())
            }
            _ => self.join_session_of(file),
        };
        if let (Some(channel), Some(handle), true) = (&mut self.channel, handle, plain) {
            self.slots[index].timer = binding.timer(self.slots[index].operation(self.in_flight));
            let command = match op {
                Op::Read => command::read(handle, offset, self.buffers.lend(index).slice(0, len)),
                Op::Write => command::write(handle, offset, self.buffers.lend(index).slice(0, len)),
                Op::SyncData => {
                    self.buffers.lend(index);
                    Control::SyncData.encode(handle)
                }
                Op::Chain => return self.send_chain(index, handle),
            };
            channel.push(&Command { cid: index as u16, ..command });
        } else if !self.start_locally(index) {
            let result = self.run_now(index);
            self.finish(Completion { slot: index, result });
        }
    }

    /// The file's handle on this queue's session, which changes to the file's if ours has ended.
    #[inline(never)]
    fn join_session_of(&mut self, file: &File) -> Option<Handle> {
        let binding = file.binding();
        binding.ask_for_direct();
        let window =
            (!binding.stays_local()).then(|| binding.window(Urgency::Optional))?.ok()??;
        let (session, handle) = (&window.session, window.key.handle());
        let is_recent =
            |(serial, at): (u32, Instant)| serial == session.serial && at.elapsed() < REJOIN_AFTER;
        match &self.channel {
            Some(channel) if channel.session.is_alive() => {
                (channel.session.serial == session.serial).then_some(handle)
            }
            _ if self.refused.is_some_and(is_recent) => None,
            _ => {
                self.leave_session();
                self.refused = self.join(session).err().map(|_| (session.serial, Instant::now()));
                self.refused.is_none().then_some(handle)
            }
        }
    }

    fn join(&mut self, session: &Arc<Session>) -> io::Result<()> {
        let (mut channel, _) = Channel::new(session, self.slots.len(), 0)?;
        channel.share(&self.buffers.memory, &self.buffers.fd)?;
        self.channel = Some(channel);
        self.watch_sources().inspect_err(|_| self.leave_session())
    }

    /// Runs a slot's operation as a blocking call, by whatever route its file is on now.
    #[inline(never)]
    fn run_now(&mut self, index: usize) -> io::Result<usize> {
        let Slot { op, offset, len, file: Some(ref file), .. } = self.slots[index] else {
            unreachable!("a busy slot has a file")
        };
        let (buffer, depth) = (&mut self.buffers.get_mut(index)[..len], Some(self.in_flight));
        match op {
            Op::Read => file.read_at_depth(&mut [IoSliceMut::new(buffer)], offset, depth),
            Op::Write => file.write_at_depth(&[IoSlice::new(buffer)], offset, depth),
            Op::SyncData => file.sync_data().map(|()| 0),
            Op::Chain => self.run_chain_now(index),
        }
    }

    #[inline(always)]
    fn take_ready(&mut self) -> Option<Completion> {
        self.check_fork();
        if self.held.keeps_order {
            return self.take_in_order().map(|completion| self.release(completion));
        } else if let Some(completion) = self.pop_any() {
            return Some(self.release(completion));
        }
        // Hits could keep the caller from ever waiting, and so the misses from being seen.
        self.ring_doorbells();
        let completion = self.finished.pop_front().or_else(|| self.take_hit())?;
        Some(self.release(completion))
    }

    /// Takes a completion from the kernel or the device, if one is ready.
    #[inline(always)]
    fn pop_any(&mut self) -> Option<Completion> {
        if self.local.in_flight > 0
            && let Some(completion) = self.pop_local()
        {
            return Some(completion);
        }
        let completion = self.channel.as_mut()?.pop()?;
        Some(self.interpret(&completion))
    }

    #[inline(always)]
    fn complete(&mut self, completion: &spec::Completion) -> Completion {
        let completion = self.interpret(completion);
        self.release(completion)
    }

    #[inline(always)]
    fn interpret(&mut self, completion: &spec::Completion) -> Completion {
        let index = usize::from(completion.cid);
        self.buffers.take_back(index);
        let Some(result) = command::final_result(self.outcome(completion)) else {
            return Completion { slot: index, result: self.run_now(index) };
        };
        if let Slot { file: Some(file), timer: Some(timer), .. } = &self.slots[index] {
            file.binding().record(timer.stop(self.in_flight, completion.was_relayed()), true);
        }
        self.conclude(index, Served { result, was_remote: true })
    }

    /// Does what must follow an operation.
    #[inline(always)]
    fn conclude(&self, index: usize, served: Served<usize>) -> Completion {
        let Slot { op, file: Some(file), .. } = &self.slots[index] else {
            unreachable!("a busy slot has a file")
        };
        let result = match op {
            Op::Write => file.after_write(served),
            Op::SyncData => file.binding().after_sync(served.result.map(drop)).map(|()| 0),
            Op::Read | Op::Chain => served.result,
        };
        Completion { slot: index, result }
    }

    #[inline(always)]
    fn release(&mut self, completion: Completion) -> Completion {
        self.slots[completion.slot].busy = false;
        self.in_flight -= 1;
        self.empty_polls = (0, None);
        if self.in_flight == 0 {
            self.slots_with_files.drain(..).for_each(|index| self.slots[index].file = None);
        }
        completion
    }

    /// Takes what an ended session completed, and runs the rest again.
    #[cold]
    fn leave_session(&mut self) {
        self.unwatch_channel();
        let Some(mut channel) = self.channel.take() else { return };
        let mut commands = self.buffers.lent_slots();
        commands.retain(|index| !self.slots[*index].is_local);
        if !commands.is_empty() {
            channel.session.wait(None, None);
        }
        while let Some(completion) = channel.pop() {
            let completion = self.interpret(&completion);
            self.finish(completion);
        }
        commands.retain(|index| self.buffers.is_lent(*index));
        for index in commands {
            self.buffers.take_back(index);
            let result = self.run_now(index);
            self.finish(Completion { slot: index, result });
        }
    }

    #[inline]
    fn check_daemon(&mut self) {
        self.empty_polls.0 += 1;
        if self.in_flight > 0 && self.empty_polls.0.is_multiple_of(16) {
            let now = Instant::now();
            if now - *self.empty_polls.1.get_or_insert(now) > DAEMON_CHECK {
                self.empty_polls = (0, None);
                if self.channel.as_ref().is_some_and(|channel| channel.session.has_closed()) {
                    self.leave_session();
                }
            }
        }
    }

    /// A forked child has a private copy of the buffers, and needs some that it can share.
    /// What was in flight is its parent's.
    #[inline]
    fn check_fork(&mut self) {
        if !self.owner.is_this_process() {
            self.reset_after_fork();
        }
    }

    #[cold]
    fn reset_after_fork(&mut self) {
        for slot in self.buffers.lent_slots() {
            self.slots[slot].is_local = false;
            self.finish(Completion { slot, result: Err(rustix::io::Errno::CANCELED.into()) });
        }
        (self.local, self.notifier) = Default::default();
        self.buffers = self.buffers.duplicate().expect("memory for a forked child's queue");
        (self.channel, self.owner) = (None, Owner::this_process());
    }
}

impl Drop for Queue {
    /// Operations that were started still run, as they would if their completions were taken.
    fn drop(&mut self) {
        while self.owner.is_this_process() && self.wait().is_some() {}
    }
}
