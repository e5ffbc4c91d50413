//! A controller on a thread of its own.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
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
    /// Serves vfio-user on `socket`.
    pub fn start(
        shared: &Arc<Shared>,
        client: Arc<Client>,
        socket: UnixStream,
    ) -> io::Result<Self> {
        let mut running = Self { client, socket: Arc::new(socket), thread: None };
        let (shared, client, socket) =
            (Arc::clone(shared), Arc::clone(&running.client), Arc::clone(&running.socket));
        let serve = move || {
            let controller = Controller::new(&shared.files.device, client);
            if let Err(error) = controller.and_then(|mut controller| controller.serve(&socket)) {
                tracing::debug!("a controller's connection ended: {error}");
            }
            let _ = socket.shutdown(Shutdown::Both);
        };
        running.thread =
            Some(std::thread::Builder::new().name("byway-control".into()).spawn(serve)?);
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
        self.thread.take().map(JoinHandle::join);
    }
}
