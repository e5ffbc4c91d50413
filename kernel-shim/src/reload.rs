//! Requests to read the settings again, on their way from clients' threads to the daemon's owner.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc::{self, Sender};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

/// Takes a reload's error, if it has one.
pub type Asker = Sender<Option<String>>;

/// It is readable while a request waits.
#[derive(Debug)]
pub struct Reloads {
    /// `None` once the daemon is stopping.
    waiting: Mutex<Option<Vec<Asker>>>,
    event: OwnedFd,
    /// The last reload's.
    pub error: Mutex<Option<String>>,
}

impl Reloads {
    pub fn new() -> io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { waiting: Some(Vec::new()).into(), event, error: Mutex::default() })
    }

    /// Waits for a reload that begins after this call.
    pub fn ask(&self) -> Result<(), String> {
        let (asker, answer) = mpsc::channel();
        let is_queued = self.waiting.lock().as_mut().map(|waiting| waiting.push(asker));
        let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        let error = is_queued.and_then(|()| answer.recv().ok()).ok_or("the daemon is stopping")?;
        error.map_or(Ok(()), Err)
    }

    pub fn take(&self) -> Vec<Asker> {
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
        self.waiting.lock().as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Fails the requests that wait, and all later ones.
    pub fn close(&self) {
        *self.waiting.lock() = None;
    }
}

impl AsFd for Reloads {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}
