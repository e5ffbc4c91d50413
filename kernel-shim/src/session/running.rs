//! A controller on a thread of its own.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use byway_nvme_emu::{Client, Controller};

use crate::daemon::Shared;

/// Dropping it ends the connection, and waits for the commands in flight.
#[derive(Debug)]
pub struct Running {
    pub client: Arc<Client>,
    pub socket: Arc<UnixStream>,
    thread: Option<JoinHandle<()>>,
}

impl Running {
    /// Serves vfio-user on `socket`. `held` is dropped once the last command has ended.
    pub fn start(
        shared: &Arc<Shared>,
        client: Arc<Client>,
        socket: UnixStream,
        held: impl Send + 'static,
    ) -> io::Result<Self> {
        let mut running = Self { client, socket: Arc::new(socket), thread: None };
        let (shared, client, socket) =
            (Arc::clone(shared), Arc::clone(&running.client), Arc::clone(&running.socket));
        let (report, started) = mpsc::sync_channel(1);
        let serve = move || {
            match Controller::new(&shared.files.device, client) {
                Err(error) => drop(report.send(Err(error))),
                Ok(mut controller) => {
                    let _ = report.send(Ok(()));
                    if let Err(error) = controller.serve(&socket) {
                        tracing::debug!("a controller's connection ended: {error}");
                    }
                }
            }
            drop(held);
            let _ = socket.shutdown(Shutdown::Both);
        };
        running.thread =
            Some(std::thread::Builder::new().name("byway-control".into()).spawn(serve)?);
        started.recv().map_err(io::Error::other)??;
        Ok(running)
    }

    /// Whether its thread has ended, or does within half a second.
    pub fn ends_soon(&self) -> bool {
        (0..500).any(|_| {
            let ended = self.thread.as_ref().is_none_or(JoinHandle::is_finished);
            if !ended {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            ended
        })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
