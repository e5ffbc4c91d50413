//! The client core, as this library uses it.

use std::collections::BTreeMap;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use byway_client::command::final_result;
use byway_client::{BlockingQueue, Failure, Session, Urgency};
pub use byway_client::{Control, WindowKey as Window};
use byway_nvme::vendor::{Handle, WindowId};
use byway_route::{Reason, Route, Step};
use rustix::fs::OFlags;

/// One connection to the daemon.
#[derive(Debug)]
pub struct Link(Arc<Session>, Mutex<BTreeMap<u64, byway_client::Window>>);

impl Link {
    pub fn connect(socket: &Path) -> io::Result<Self> {
        Ok(Self(Session::connect(socket, Urgency::Needed)?.into(), Mutex::default()))
    }

    pub fn is_alive(&self) -> bool {
        self.0.is_alive() && !self.0.has_closed()
    }

    fn windows(&self) -> MutexGuard<'_, BTreeMap<u64, byway_client::Window>> {
        self.1.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn open(&self, file: BorrowedFd<'_>) -> Result<Window, Reason> {
        let flags =
            rustix::fs::fcntl_getfl(file).map_err(|errno| Step::Attach.failed(errno.kind()))?;
        let opened = byway_client::Window::open(&self.0, file, flags, Urgency::Needed);
        let window = opened.map_err(|error| Step::Attach.failed(error.kind()))??;
        Ok(self.windows().entry(window.key.0).or_insert(window).key)
    }

    pub fn attach(&self, window: Window) -> Route {
        self.windows().get(&window.0).map_or(Route::Kernel(Reason::NoDaemon), |it| it.attach(false))
    }

    pub fn route(&self, window: Window) -> Route {
        self.windows().get(&window.0).map_or(Route::Kernel(Reason::NoDaemon), |it| it.route())
    }

    pub fn reopen(&self, window: Window, path: BorrowedFd<'_>, flags: i32) -> io::Result<OwnedFd> {
        let flags = OFlags::from_bits_retain(flags as u32);
        Ok(self.windows().get(&window.0).ok_or(io::ErrorKind::NotConnected)?.reopen(path, flags)?)
    }

    pub fn close(&self, window: Window) {
        self.windows().remove(&window.0).map(byway_client::Window::close);
    }

    pub fn lane(&self) -> io::Result<Lane> {
        BlockingQueue::new(&self.0).map(Lane)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.0.end();
    }
}

/// A queue for one operation at a time. Each gives `None` if its window or its link has closed.
#[derive(Debug)]
pub struct Lane(BlockingQueue);

impl Lane {
    #[inline]
    pub fn is_alive(&self) -> bool {
        self.0.session().is_alive()
    }

    #[inline]
    pub fn took_kernel_route(&self) -> bool {
        self.0.was_relayed()
    }

    pub fn round_trip(&mut self) -> Option<Duration> {
        let nothing = Control::SyncData.encode(Handle { nsid: 1, window: WindowId(0) });
        let mut times = [(); 31].map(|()| {
            let start = Instant::now();
            let _ = self.0.call(&nothing);
            start.elapsed()
        });
        times.sort_unstable();
        self.is_alive().then_some(times[times.len() / 2])
    }

    #[inline]
    pub fn read(
        &mut self,
        window: Window,
        offset: u64,
        bufs: &mut [IoSliceMut<'_>],
        len: usize,
    ) -> Option<io::Result<usize>> {
        self.run(window, |queue, handle| queue.read(handle, offset, bufs, len))
    }

    #[inline]
    pub fn write(
        &mut self,
        window: Window,
        offset: u64,
        bufs: &[IoSlice<'_>],
        len: usize,
    ) -> Option<io::Result<usize>> {
        self.run(window, |queue, handle| queue.write(handle, offset, bufs, len))
    }

    pub fn control(&mut self, window: Window, control: Control) -> Option<io::Result<usize>> {
        self.run(window, |queue, handle| queue.call(&control.encode(handle)))
    }

    #[inline]
    fn run(
        &mut self,
        window: Window,
        action: impl FnOnce(&mut BlockingQueue, Handle) -> Result<usize, Failure>,
    ) -> Option<io::Result<usize>> {
        let is_ours = window.serial() == self.0.session().serial && self.is_alive();
        final_result(is_ours.then(|| action(&mut self.0, window.handle()))?)
    }
}
