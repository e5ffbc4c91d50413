//! Attaching a [`Binding`] to the daemon and detaching it, and what decides when.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use byway_nvme::control::recall_key;
use byway_os::descriptor::reopen;
use byway_route::{Cause, Decision, Policy, Reason, Route, Sample, Step};
use parking_lot::RwLockWriteGuard;
use rustix::fs::OFlags;

use super::locks::Locks;
use super::{Binding, Preference};
use crate::{RECONNECT_AFTER, Urgency, Window, fork, recall, sample, sys};

/// The `retry_at` of a file that only the cost model or a recall attaches.
pub const NEVER: u64 = u64::MAX;
pub const CONTENDED: Reason = Reason::OpenElsewhere { process: None };
/// A local file that has not been sampled for this long is given up to a recall.
const IDLE: Duration = Duration::from_millis(50);
/// The first and the longest pause before a file that the daemon could not serve is offered again.
pub const FIRST_BACKOFF: Duration = Duration::from_millis(32);
pub const LONGEST_BACKOFF: Duration = Duration::from_secs(2);

/// When a file that wants the direct route is next offered to the daemon.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    AtOnce,
    /// When the daemon may be back, or the file unlocked.
    Soon,
    /// Later each time.
    BackOff,
    /// When the cost model says.
    WhenEarned,
}

/// Who has the file, and why.
#[derive(Debug)]
pub struct Placement {
    pub window: Option<Window>,
    /// A window that is not attached, which keeps the memory of a local file's read cache.
    reservation: Option<Window>,
    /// Why the file last failed to be direct.
    reason: Option<Reason>,
    /// Whether the caller's wish, and not the cost model's, is for the direct route.
    is_wanted: bool,
    /// Whether it was attached for a recall. If it then sent recalls, two files could keep each
    /// other attaching for ever.
    was_recalled: bool,
    backoff: Duration,
    /// When it was last attached, on the coarse clock.
    attached_at: u64,
    pub locks: Locks,
}

impl Placement {
    #[inline]
    pub fn new(is_adopted: bool) -> Self {
        Self {
            window: None,
            reservation: None,
            reason: None,
            is_wanted: false,
            was_recalled: false,
            backoff: FIRST_BACKOFF,
            attached_at: 0,
            locks: Locks::new(is_adopted),
        }
    }

    /// For a file that is closing, and so will never be synced again.
    #[inline]
    pub fn close(&mut self) {
        if let Some(window) = self.window.take() {
            self.locks.close();
            let _ = window.close();
        }
        self.end_reservation();
    }

    /// The file's own description hears of any write that was lost meanwhile.
    #[inline]
    fn end_reservation(&mut self) {
        if let Some(window) = self.reservation.take() {
            let _ = window.close();
        }
    }
}

impl Binding {
    #[inline(always)]
    pub(super) fn is_attach_due(&self) -> bool {
        let retry_at = self.retry_at.load(Relaxed);
        retry_at != NEVER && retry_at <= sample::coarse_now()
    }

    /// Whether the file is local, and its next use will leave it so.
    #[inline]
    pub fn stays_local(&self) -> bool {
        self.key().is_none() && !self.is_attach_due()
    }

    /// The file's window, after leaving a session that has ended and making any attach that is due.
    pub fn window(&self, urgency: Urgency) -> io::Result<Option<Window>> {
        let is_due = || urgency == Urgency::Needed || self.is_attach_due();
        match &self.placement.read_recursive().window {
            Some(window) if window.session.is_alive() => return Ok(Some(window.clone())),
            None if !is_due() || !self.is_movable() => return Ok(None),
            _ => {}
        }
        let mut placement = self.placement.write();
        if placement.window.as_ref().is_some_and(|window| !window.session.is_alive()) {
            self.detach(&mut placement, Reason::NoDaemon, Retry::AtOnce)?;
        }
        if is_due() {
            // A file that was already open goes on locally even at the user's limit.
            let _ = self.attach(&mut placement, urgency, true);
        }
        Ok(placement.window.clone())
    }

    /// A queue, a chain or a preallocation asks for the direct route. Only the first to ask counts,
    /// so that the cost model can overrule it.
    #[inline]
    pub fn ask_for_direct(&self) {
        if !self.was_asked.load(Relaxed) && !self.was_asked.swap(true, Relaxed) && self.is_movable()
        {
            self.placement.write().is_wanted = true;
            self.retry_at.store(0, Relaxed);
        }
    }

    /// The file's window, for a disk. From now on it stays open, and the daemon relays changes
    /// while there is no lease.
    pub fn lend(&self) -> io::Result<Option<Window>> {
        let was_lent = self.is_lent.swap(true, Relaxed);
        if let Some(window) = &self.placement.read_recursive().window {
            // This also finds out whether the daemon has been restarted.
            if !was_lent || window.session.has_closed() {
                window.attach(false);
            }
        }
        self.window(Urgency::Needed)
    }

    fn must_be_direct(&self) -> bool {
        self.preference != Preference::Faster || self.is_lent.load(Relaxed)
    }

    /// The file's route. Only one whose opener asked for the direct route tries for it now.
    pub fn route(&self) -> Route {
        if !self.is_movable() {
            return Route::Kernel(self.reason_to_stay().unwrap_or(Cause::NotRegular.into()));
        }
        let urgency = if self.must_be_direct() { Urgency::Needed } else { Urgency::Optional };
        self.offer_locks(&mut self.placement.write(), true);
        // The first round may only find out that the daemon has been restarted.
        for _ in 0..2 {
            let is_asked = self.must_be_direct() || self.key().is_some();
            match is_asked.then(|| self.window(urgency)) {
                Some(Err(_)) => break,
                Some(Ok(Some(window))) => match window.route() {
                    Route::Kernel(Reason::NoDaemon) => {}
                    route => {
                        window.recall(&route);
                        return route;
                    }
                },
                _ => return Route::Kernel(self.reason_for_local()),
            }
        }
        Route::Kernel(Reason::NoDaemon)
    }

    fn reason_for_local(&self) -> Reason {
        let placement = self.placement.read_recursive();
        if self.must_be_direct() || placement.window.is_some() {
            return placement.reason.clone().unwrap_or(Reason::NoDaemon);
        }
        // A window that is never attached changes nothing, and shows what the daemon would refuse.
        match self.open_window(&placement, Urgency::Needed) {
            Ok(Ok(window)) => {
                self.note_lost_write(window.close());
                let last = placement.reason.clone().filter(Reason::is_relayed);
                last.map_or(Reason::NoGain, |reason| Reason::Postponed(reason.into()))
            }
            Ok(Err(reason)) => reason,
            Err(error) => Step::Attach.failed(error).into(),
        }
    }

    fn open_window(
        &self,
        placement: &Placement,
        urgency: Urgency,
    ) -> io::Result<Result<Window, Reason>> {
        let Ok(session) = self.client.session(urgency) else { return Ok(Err(Reason::NoDaemon)) };
        if self.identity().and_then(|file| session.volume(file.device)).is_none() {
            return Ok(Err(Reason::NotServed));
        } else if placement.locks.keep_local(self.file.as_fd()) {
            return Ok(Err(Reason::Locked));
        }
        match Window::open_despite_locks(&session, self.file.as_fd(), self.flags, urgency) {
            Err(_) if !session.is_alive() => Ok(Err(Reason::NoDaemon)),
            opened => opened,
        }
    }

    /// Hands a local file to the daemon, or records why not. Fails only at one of the user's limits.
    pub(super) fn attach(
        &self,
        placement: &mut Placement,
        urgency: Urgency,
        recall: bool,
    ) -> io::Result<()> {
        if placement.window.is_some() {
            return Ok(());
        }
        let handed_over = self.hand_over(placement, urgency);
        placement.end_reservation();
        let (reason, error) = match handed_over {
            Ok(Ok(window)) => {
                placement.locks.offer(&window, true);
                let route = window.attach(!self.is_lent.load(Relaxed));
                if recall {
                    window.recall(&route);
                }
                self.cache.attach(self.flags);
                self.key.store(window.key.0, Release);
                (placement.window, placement.was_recalled) = (Some(window), !recall);
                placement.attached_at = sample::coarse_now();
                recall::listen(&self.client);
                return Ok(());
            }
            Ok(Err(reason)) => (reason, None),
            Err(error) => (Step::Attach.failed(&error).into(), Some(error)),
        };
        let passes = matches!(reason, Reason::NoDaemon | Reason::Locked);
        self.with_policy(Policy::note_refusal);
        self.note_local(placement, reason, if passes { Retry::Soon } else { Retry::BackOff });
        error.filter(|error| error.kind() == io::ErrorKind::QuotaExceeded).map_or(Ok(()), Err)
    }

    /// Gets a window, and closes our description. An operation that is still using that only delays
    /// the lease.
    fn hand_over(
        &self,
        placement: &mut Placement,
        urgency: Urgency,
    ) -> io::Result<Result<Window, Reason>> {
        let file = self.file.as_fd();
        let window = match self.open_window(placement, urgency)? {
            Ok(window) => window,
            refused => return Ok(refused),
        };
        let replaced = (|| {
            self.client.keep_reserve()?;
            let path = reopen(file, OFlags::PATH)?;
            self.take_position()?;
            let cached = if self.must_be_direct() { 0 } else { sample::cached_bytes(file) };
            self.note_lost_write(Window::has_unreported_loss(file));
            placement.locks.leave(file, || sys::replace_description(file, path.as_fd()))?;
            io::Result::Ok(cached)
        })();
        let cached = replaced.inspect_err(|_| self.note_lost_write(window.clone().close()))?;
        if self.preference != Preference::AlwaysDirect
            && let Some(facts) = self.facts(Some(&window), false)
        {
            self.with_policy(|policy| policy.note_direct(facts, cached));
        }
        Ok(Ok(window))
    }

    /// Gives the file an ordinary description, unless it has one.
    pub(super) fn detach(
        &self,
        placement: &mut Placement,
        reason: Reason,
        retry: Retry,
    ) -> io::Result<()> {
        if let Some(window) = &placement.window {
            // Nothing uses the new description until `key` says so, except a call that began before
            // the last attach. That one is concurrent with all the window's commands.
            let is_new = self.client.with_room(|| {
                let (path, locked) = (self.file.as_fd(), placement.locks.description()?);
                let is_new = locked.is_none();
                let file = match locked {
                    Some(file) => sys::set_flags(file.as_fd(), self.flags).map(|()| file)?,
                    None => window.reopen(path, self.flags)?.into(),
                };
                sys::replace_description(path, file.as_fd()).map(|()| is_new)
            })?;
            placement.locks.note_local(is_new);
            self.cache.detach();
            self.note_lost_write(placement.window.take().is_some_and(Window::close));
            self.key.store(0, Release);
            self.with_policy(Policy::note_local);
            if sample::coarse_now() - placement.attached_at > LONGEST_BACKOFF.as_nanos() as u64 {
                placement.backoff = FIRST_BACKOFF;
            }
        } else if retry == Retry::AtOnce {
            return Ok(());
        }
        self.note_local(placement, reason, retry);
        Ok(())
    }

    fn note_local(&self, placement: &mut Placement, reason: Reason, retry: Retry) {
        placement.is_wanted &= retry != Retry::WhenEarned;
        let pause = match retry {
            Retry::WhenEarned => None,
            _ if !(placement.is_wanted || self.must_be_direct()) => None,
            Retry::AtOnce => Some(Duration::ZERO),
            Retry::Soon => Some(RECONNECT_AFTER),
            Retry::BackOff => {
                let longer = (2 * placement.backoff).min(LONGEST_BACKOFF);
                Some(std::mem::replace(&mut placement.backoff, longer))
            }
        };
        let retry_at = pause.map_or(NEVER, |pause| sample::coarse_now() + pause.as_nanos() as u64);
        self.retry_at.store(retry_at, Relaxed);
        placement.reason = Some(reason);
    }

    /// Why the file has no lease, if it has none after a moment.
    pub(super) fn await_lease(&self, window: &Window) -> Option<Reason> {
        let mut placement = self.placement.write();
        self.offer_locks(&mut placement, false);
        let recall = !placement.was_recalled;
        drop(placement);
        let (start, route) = (sample::now(), window.await_lease(recall));
        self.with_policy(|policy| policy.note_wait(sample::now() - start));
        match route {
            Route::Direct => None,
            Route::Kernel(reason) => Some(reason),
        }
    }

    /// A forked child that has lost the lock's holder does without the cost model.
    pub(super) fn with_policy<T>(&self, action: impl FnOnce(&mut Policy) -> T) -> Option<T> {
        fork::try_lock_awhile(&self.policy).map(|mut policy| action(&mut policy))
    }

    fn facts(&self, window: Option<&Window>, is_polled: bool) -> Option<byway_route::Facts> {
        let device = self.identity()?.device;
        let volume = match window {
            Some(window) => window.session.volume(device),
            None => self.client.session(Urgency::Optional).ok()?.volume(device),
        };
        sample::facts(self.file.as_fd(), self.flags, &volume?, is_polled)
    }

    /// Tells the cost model of an operation, and moves the file if it says so.
    #[inline(never)]
    pub fn record(&self, sample: Sample, was_remote: bool) {
        if self.note_sample(sample, was_remote) {
            self.review();
        }
    }

    /// The part of [`record`](Self::record) that never blocks. Returns whether a
    /// [`review`](Self::review) is due.
    pub fn note_sample(&self, sample: Sample, was_remote: bool) -> bool {
        // A local file with a time for its next try needs no earning.
        let counts = if self.key().is_some() {
            was_remote
        } else {
            !was_remote && self.retry_at.load(Relaxed) == NEVER
        };
        counts
            && !self.is_lent.load(Relaxed)
            && self.policy.try_lock().is_some_and(|mut policy| policy.record(sample))
    }

    /// Gives the cost model fresh facts, and moves the file if it says so.
    #[cold]
    pub fn review(&self) {
        if !self.is_movable() {
            self.with_policy(Policy::note_refusal);
            return;
        }
        // Whoever has the lock is moving the file, or needs it to stay.
        let Some(mut placement) = self.placement.try_write() else { return };
        let facts = self.facts(placement.window.as_ref(), placement.window.is_some());
        match self.with_policy(|policy| policy.review(sample::now(), facts)) {
            Some(Decision::Reserve) if !self.reserve_cache(&mut placement) => {}
            Some(Decision::Direct | Decision::Reserve) => {
                let _ = self.attach(&mut placement, Urgency::Optional, true);
            }
            Some(Decision::Local { refill }) => {
                let detached = self.detach(&mut placement, Reason::NoGain, Retry::WhenEarned);
                let _stays_local = RwLockWriteGuard::downgrade(placement);
                if let (Ok(()), Some(facts), true) = (detached, facts, refill) {
                    sample::refill(self.file.as_fd(), facts.size);
                }
            }
            Some(Decision::Stay) | None => {}
        }
    }

    /// Returns whether there is nothing more to wait for.
    fn reserve_cache(&self, placement: &mut Placement) -> bool {
        if placement.reservation.is_none() {
            let opened = self.open_window(placement, Urgency::Optional);
            placement.reservation = opened.ok().and_then(Result::ok);
        }
        placement.reservation.as_ref().is_none_or(Window::reserve_cache)
    }

    /// Another client wants a file with this key leased.
    pub(crate) fn on_recall(&self, key: [u8; 2]) {
        if self.identity().is_none_or(|file| recall_key(file.device, file.inode) != key) {
            return;
        }
        let Some(mut placement) = self.placement.try_write_for(IDLE) else { return };
        self.offer_locks(&mut placement, false);
        // Attaching would part it from any duplicate, and the two would then overwrite each other.
        if !self.keeps_position() {
            return;
        }
        let last_use = self.with_policy(|policy| policy.last_use()).unwrap_or(u64::MAX);
        let is_idle = sample::now().saturating_sub(last_use) > IDLE.as_nanos() as u64;
        let would_gain = self.with_policy(|policy| policy.would_gain()) == Some(true);
        if is_idle || would_gain || placement.is_wanted || self.must_be_direct() {
            let _ = self.attach(&mut placement, Urgency::Optional, false);
        }
    }
}
