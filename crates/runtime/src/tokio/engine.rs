//! A queue pair that a thread's futures share, and running commands on it.

use std::cell::RefCell;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use byway_client::Channel;
use byway_nvme::memory::View;
use byway_nvme::spec::{Command, Completion};
use parking_lot::Mutex;
use tokio::runtime;
use tokio::task::coop;

use super::driver;
use super::slots::{Claim, Output, Progress, Slots};

/// Commands between doorbells while the device has others to work on.
const BATCH: usize = 8;
/// The most commands that one call has in flight.
const WINDOW: usize = 32;
/// Brief spins that a poll may spend waiting for its own command.
const OWN_SPINS: usize = 6;
/// Lone commands that wait in their own poll, before one yields to see whether others would start.
const SOLO_RUN: u32 = 64;
/// How long a thread that could get no queue does without.
const REOPEN_AFTER: Duration = Duration::from_secs(2);

/// One command, and the caller's side of its data.
pub trait Exchange {
    /// The size of its buffer, at most [`LARGE`](super::slots::LARGE).
    fn buffer_len(&self) -> usize;
    /// Puts any input in `buffer`, and makes the command. The buffer's address is its IOVA.
    fn command(&mut self, buffer: View<'_>) -> Command;
    /// Takes the result. It is not called if the queue closes first.
    fn finish(&mut self, completion: &Completion, buffer: Output<'_>);
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "there is one for each queue, mostly open")]
pub enum Link {
    Opening,
    Open(Channel),
    Closed(Instant),
}

#[derive(Debug)]
pub struct State {
    pub link: Link,
    pub slots: Slots,
    /// The driver's waker, while it is not going to run by itself.
    pub driver: Option<Waker>,
    /// Whether the thread that started commands here has ended.
    pub is_orphaned: bool,
    /// Commands that the doorbell has not announced.
    unsent: usize,
    /// Whether commands have overlapped since the driver last took a completion.
    has_overlapped: bool,
    solo_left: u32,
}

impl State {
    #[inline]
    pub fn submit(&mut self) {
        if let (Link::Open(channel), 1..) = (&mut self.link, std::mem::take(&mut self.unsent)) {
            channel.submit();
        }
    }

    /// Takes completions, and returns whether there were any.
    #[inline]
    pub fn reap(&mut self, wakers: &mut Vec<Waker>) -> bool {
        let Link::Open(channel) = &mut self.link else { return false };
        let completions = std::iter::from_fn(|| channel.pop());
        completions.map(|completion| self.slots.complete(completion, wakers)).count() > 0
    }

    /// For the driver, after it has reaped. A trip through the scheduler doubles the time of a
    /// read, and gains nothing while there is one at a time.
    pub fn notice_solo(&mut self) {
        if !std::mem::take(&mut self.has_overlapped) && self.slots.in_use() == 1 {
            self.solo_left = SOLO_RUN;
        }
    }

    #[inline]
    fn start(&mut self, exchange: &mut impl Exchange, place: Option<u64>) -> Option<Claim> {
        let Link::Open(channel) = &mut self.link else { return None };
        let claim = self.slots.claim(exchange.buffer_len(), place)?;
        channel
            .push(&Command { cid: claim.slot, ..exchange.command(self.slots.buffer(claim.slot)) });
        self.unsent += 1;
        if self.slots.in_use() > 1 {
            (self.has_overlapped, self.solo_left) = (true, 0);
        }
        if self.unsent >= BATCH {
            self.submit();
        }
        Some(claim)
    }

    /// Spins for a completion, if the `own` commands of one call are all that there is to wait for.
    fn wait_alone(&mut self, own: usize, is_batch: bool, wakers: &mut Vec<Waker>) -> bool {
        if self.slots.in_use() != own || !(is_batch || self.solo_left > 0) {
            return false;
        }
        self.solo_left = self.solo_left.saturating_sub(1);
        self.submit();
        let Link::Open(channel) = &self.link else { return false };
        !channel.shares_cpu() && (0..OWN_SPINS).any(|_| channel.spin_briefly()) && self.reap(wakers)
    }
}

/// A queue pair. One thread starts commands on it, but their futures and its driver may move.
#[derive(Debug)]
pub struct Engine(pub Mutex<State>);

/// A thread's engine for one session and one tokio runtime.
struct Owned {
    key: (u32, runtime::Id),
    engine: Arc<Engine>,
}

impl Drop for Owned {
    fn drop(&mut self) {
        // A forked child may have inherited the lock while it was held.
        let Some(mut state) = self.engine.0.try_lock_for(Duration::from_millis(10)) else { return };
        state.is_orphaned = true;
        let driver = state.driver.take();
        drop(state);
        driver.into_iter().for_each(Waker::wake);
    }
}

thread_local! {
    static ENGINES: RefCell<Vec<Owned>> = const { RefCell::new(Vec::new()) };
}

impl Engine {
    /// This thread's engine for the session `serial`, which `file` is on.
    #[inline]
    pub fn get(file: &crate::File, serial: u32) -> Option<Arc<Self>> {
        let key = (serial, runtime::Handle::current().id());
        let find = |engines: &RefCell<Vec<Owned>>| {
            let engines = engines.borrow();
            engines.iter().find(|owned| owned.key == key).map(|owned| Arc::clone(&owned.engine))
        };
        ENGINES.try_with(find).ok()?.or_else(|| Some(Self::open(file, key)))
    }

    #[cold]
    fn open(file: &crate::File, key: (u32, runtime::Id)) -> Arc<Self> {
        let engine = Arc::new(Self(Mutex::new(State {
            link: Link::Opening,
            slots: Slots::new(),
            driver: None,
            is_orphaned: false,
            unsent: 0,
            has_overlapped: false,
            solo_left: 0,
        })));
        Self::forget_closed();
        ENGINES.with_borrow_mut(|engines| engines.push(Owned { key, engine: Arc::clone(&engine) }));
        driver::spawn(&engine, file.share(), key.0);
        engine
    }

    /// Lets this thread try again where it has had no queue for a while.
    pub fn forget_closed() {
        let is_spent = |owned: &mut Owned| {
            let state = owned.engine.0.try_lock();
            state.is_some_and(
                |it| matches!(it.link, Link::Closed(at) if at.elapsed() > REOPEN_AFTER),
            )
        };
        let _ = ENGINES.try_with(|engines| engines.borrow_mut().retain_mut(|it| !is_spent(it)));
    }

    /// How many commands it has, with one that has just been collected.
    pub fn depth(&self) -> usize {
        self.0.lock().slots.in_use() + 1
    }

    /// Runs `jobs`, starting them in order. If the queue closes, some are left unfinished.
    #[inline]
    pub fn run<'a, E: Exchange>(&'a self, jobs: &'a mut [Job<E>]) -> Run<'a, E> {
        Run { engine: self, jobs, started: 0, collected: 0, place: None }
    }
}

/// An exchange, with room for its place in the queue.
pub struct Job<E> {
    pub exchange: E,
    claim: Claim,
}

impl<E> From<E> for Job<E> {
    #[inline]
    fn from(exchange: E) -> Self {
        Self { exchange, claim: Claim::default() }
    }
}

/// The future of [`Engine::run`].
pub struct Run<'a, E> {
    engine: &'a Engine,
    jobs: &'a mut [Job<E>],
    started: usize,
    collected: usize,
    /// Its place in the line for a slot.
    place: Option<u64>,
}

impl<E: Exchange> Run<'_, E> {
    #[inline]
    fn advance(
        &mut self,
        state: &mut State,
        cx: &mut Context,
        wakers: &mut Vec<Waker>,
    ) -> Poll<()> {
        while self.collected < self.jobs.len() {
            let budget = ready!(coop::poll_proceed(cx));
            while self.started < self.jobs.len().min(self.collected + WINDOW) {
                let job = &mut self.jobs[self.started];
                let Some(claim) = state.start(&mut job.exchange, self.place) else { break };
                (job.claim, self.place) = (claim, None);
                self.started += 1;
            }
            let (own, is_batch) = (self.started - self.collected, self.jobs.len() > 1);
            let Job { exchange, claim } = &mut self.jobs[self.collected];
            if own == 0 && matches!(state.link, Link::Closed(_)) {
                break;
            } else if own == 0 {
                state.slots.join_line(exchange.buffer_len(), &mut self.place, cx.waker());
                return Poll::Pending;
            }
            match state.slots.collect(*claim, |done, buffer| exchange.finish(done, buffer)) {
                Progress::Done(()) | Progress::Lost => {
                    self.collected += 1;
                    budget.made_progress();
                }
                Progress::InFlight if state.wait_alone(own, is_batch, wakers) => {}
                Progress::InFlight => {
                    state.slots.watch(*claim, cx.waker());
                    return Poll::Pending;
                }
            }
        }
        Poll::Ready(())
    }
}

impl<E> Run<'_, E> {
    /// Runs `action` under the lock, and then wakes whoever it or the queue now needs.
    #[inline]
    fn locked<T>(engine: &Engine, action: impl FnOnce(&mut State, &mut Vec<Waker>) -> T) -> T {
        let (mut state, mut wakers) = (engine.0.lock(), Vec::new());
        let result = action(&mut state, &mut wakers);
        let is_needed = state.slots.in_flight() > 0 || state.slots.has_waiters();
        let driver = state.driver.take_if(|_| is_needed);
        if driver.is_some() {
            // The device need not wait for the driver to get going.
            state.submit();
        }
        drop(state);
        driver.into_iter().chain(wakers).for_each(Waker::wake);
        result
    }
}

impl<E: Exchange> Future for Run<'_, E> {
    type Output = ();

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        Self::locked(this.engine, |state, wakers| this.advance(state, cx, wakers))
    }
}

impl<E> Drop for Run<'_, E> {
    #[inline]
    fn drop(&mut self) {
        if self.collected < self.jobs.len() {
            Self::locked(self.engine, |State { slots, .. }, _| {
                self.place.into_iter().for_each(|place| slots.leave_line(place));
                self.jobs[self.collected..self.started]
                    .iter()
                    .for_each(|job| slots.abandon(job.claim));
            });
        }
    }
}
