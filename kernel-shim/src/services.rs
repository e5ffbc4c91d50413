//! The threads and the process that work for one volume, so that no volume can hold up another.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use byway_nvme_emu::Process;
use parking_lot::{Condvar, Mutex};
use slab::Slab;

use crate::files::Files;
use crate::gate::{Event, Gate};
use crate::health::Probe;
use crate::pool::{Pool, STALL};
use crate::served::{ServedDir, Volume};

/// One volume's.
#[derive(Debug)]
pub struct Services {
    pub volume: Arc<Volume>,
    pub gate: Gate,
    pub pool: Arc<Pool>,
    probe: Probe,
    stopped: AtomicBool,
    /// The inode number and the client of each open for writing.
    writers: Mutex<Slab<(u64, Arc<Process>)>>,
    writer_left: Condvar,
}

/// A client's write access to a file. Drop it once the shim has given up its own on that behalf.
#[derive(Debug)]
pub struct WriteAccess(Arc<Services>, usize);

impl Services {
    pub fn start(dir: &ServedDir) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            volume: Arc::clone(&dir.volume),
            probe: Probe::new(&dir.volume)?,
            gate: Gate::start(dir.fd.as_fd())?,
            pool: Pool::start()?,
            stopped: AtomicBool::new(false),
            writers: Mutex::default(),
            writer_left: Condvar::new(),
        }))
    }

    /// Answers the gate until it ends. `disconnect` ends the session that has a PASID.
    pub fn serve_gate(self: &Arc<Self>, files: &Files, disconnect: impl Fn(u64)) {
        self.gate.supervise(|event| match event {
            Event::Shutdown => self.note_stopped(files),
            Event::LostLock(client) => disconnect(client),
            Event::Exec { inode, done } => {
                let services = Arc::clone(self);
                self.pool.spawn(move || {
                    services.await_dead_writers(inode);
                    drop(done);
                });
            }
        });
    }

    /// Whether the file system runs; see [`Probe::is_running`]. It never blocks.
    pub fn is_running(&self, file: BorrowedFd<'_>) -> bool {
        !self.stopped.load(SeqCst) && self.probe.is_running(file)
    }

    pub fn has_stopped(&self) -> bool {
        self.stopped.load(SeqCst)
    }

    /// Takes every file off the direct route, for good.
    pub fn note_stopped(&self, files: &Files) {
        if !self.stopped.swap(true, SeqCst) {
            for file in files.on_device(self.volume.device) {
                self.pool.set_timer(&file, Duration::ZERO);
            }
        }
    }

    pub fn add_writer(self: &Arc<Self>, inode: u64, client: &Arc<Process>) -> WriteAccess {
        WriteAccess(Arc::clone(self), self.writers.lock().insert((inode, Arc::clone(client))))
    }

    /// Until then `execve` would fail with `ETXTBSY`, because of a process that no longer exists.
    fn await_dead_writers(&self, inode: u64) {
        let is_dead = |writer: &(u64, Arc<Process>)| writer.0 == inode && writer.1.has_exited();
        self.writer_left.wait_while_for(
            &mut self.writers.lock(),
            |writers| writers.iter().any(|(_, writer)| is_dead(writer)),
            STALL,
        );
    }
}

impl Drop for WriteAccess {
    fn drop(&mut self) {
        self.0.writers.lock().remove(self.1);
        self.0.writer_left.notify_all();
    }
}
