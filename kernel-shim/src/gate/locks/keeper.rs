//! The gate's threads for lock holders, and their files' tables.

use std::collections::HashMap;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};

use byway_nvme::control::{self, MAX_REQUEST};
use byway_os::descriptor::reopen;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::table::{Holder, Table};
use super::{Greeting, Order};
use crate::gate::child::Daemon;

/// All of a volume's lock holders.
pub struct Keeper {
    tables: Mutex<HashMap<u64, Weak<Table>>>,
    daemon: Arc<Daemon>,
}

impl Keeper {
    pub fn new(daemon: Arc<Daemon>) -> Arc<Self> {
        Arc::new(Self { tables: Mutex::default(), daemon })
    }

    /// The table of the file with this number, if it has a holder.
    pub fn table(&self, inode: u64) -> Option<Arc<Table>> {
        self.tables.lock().get(&inode)?.upgrade()
    }

    /// Serves a new link on a thread, which keeps `running` until the holder has its locks back.
    /// Any failure closes the link, and the client then leaves its locks to the kernel.
    pub fn accept(self: &Arc<Self>, link: OwnedFd, running: impl Send + 'static) {
        // The rest are for events, and for returning locks.
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        if (link.as_raw_fd() as u64) < limit / 2 {
            let keeper = Arc::clone(self);
            let _ = std::thread::Builder::new().spawn(move || keeper.serve(&link.into(), running));
        }
    }

    fn serve(&self, link: &UnixStream, running: impl Send) -> io::Result<()> {
        let (Greeting { client, flags }, fds) = control::receive(link, MAX_REQUEST)?;
        let [mailbox, file] = fds.try_into().map_err(|_| Errno::MFILE)?;
        let (mailbox, inode) = (Arc::new(mailbox.into()), rustix::fs::fstat(&file)?.st_ino);
        let holder = Holder::new(client, &mailbox, file, OFlags::from_bits_retain(flags))?;
        let table = {
            let mut tables = self.tables.lock();
            let entry = tables.entry(inode).or_default();
            let table = entry.upgrade().unwrap_or_else(|| Table::new(Arc::clone(&self.daemon)));
            *entry = Arc::downgrade(&table);
            table
        };
        let id = table.add(holder);
        let result = obey(link, &mailbox, &table, id);
        table.remove(id);
        drop(table);
        let mut tables = self.tables.lock();
        if tables.get(&inode).is_some_and(|table| table.strong_count() == 0) {
            tables.remove(&inode);
        }
        // Before the mailbox closes, which can wait for whatever a client has sent into it.
        drop((tables, running, link.shutdown(Shutdown::Both)));
        result
    }
}

/// Carries out the daemon's orders until the link ends.
fn obey(link: &UnixStream, mailbox: &UnixStream, table: &Table, id: usize) -> io::Result<()> {
    control::send(link, &(), &[])?;
    let mut fds = vec![PollFd::new(link, PollFlags::IN), PollFd::new(mailbox, PollFlags::RDHUP)];
    loop {
        rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
        if fds.get(1).is_some_and(|mailbox| !mailbox.revents().is_empty()) {
            fds.pop();
            table.on_hang_up(id);
            continue;
        }
        match control::receive(link, MAX_REQUEST)? {
            (Order::Apply(op), _) => control::send(link, &table.apply(id, op), &[])?,
            (Order::List(flags), paths) => {
                table.list(id);
                let flags = OFlags::from_bits_retain(flags);
                let file = paths.first().and_then(|path| reopen(path.as_fd(), flags).ok());
                control::send(link, &(), file.as_ref().map(AsFd::as_fd).as_slice())?;
            }
        }
    }
}
