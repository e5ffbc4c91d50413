//! A client's requests about its locks, which the gate keeps.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use byway_nvme::control::{LockRequest, Reason, Reply, Route};
use byway_nvme::vendor::WindowId;
use rustix::io::Errno;

use super::{Answer, Session, first, no_such_window};
use crate::admit;
use crate::error::Refusal;
use crate::gate::locks::Link;

impl Session {
    pub(super) fn answer_lock(
        &self,
        window: WindowId,
        request: LockRequest,
        fds: &[OwnedFd],
    ) -> Answer {
        let (file, flags) = self.file(window)?;
        let reply = match request {
            LockRequest::Hold => {
                let theirs = first(fds)?;
                if admit::identify(theirs, "")?.1 != file.inode {
                    return Err(Refusal::new(Errno::BADF, "the descriptor is of another file"));
                }
                if let Some(old) = self.replace_link(window, None) {
                    old.end();
                }
                let (link, mailbox) = file.add_holder(self.pasid.0, theirs, flags)?;
                self.replace_link(window, Some(link.into()));
                return Ok((Reply::Done, vec![mailbox]));
            }
            LockRequest::List => {
                let (link, pool) = (self.link(window)?, Arc::clone(&file.services.pool));
                let route = pool.run(move || file.list_locks(&link).map(|()| file.refresh()));
                Reply::Route(route.transpose()?.unwrap_or(Route::Kernel(Reason::Busy)))
            }
            LockRequest::Apply(op) => {
                let link = self.link(window)?;
                // The holder is older than this look, so any later open has its locks returned.
                Reply::Verdict(if file.is_leased() { link.apply(op)? } else { None })
            }
        };
        Ok((reply, Vec::new()))
    }

    fn link(&self, window: WindowId) -> Result<Arc<Link>, Refusal> {
        self.opens
            .lock()
            .get(&window)
            .and_then(|open| open.locks.clone())
            .ok_or_else(no_such_window)
    }

    fn replace_link(&self, window: WindowId, link: Option<Arc<Link>>) -> Option<Arc<Link>> {
        std::mem::replace(&mut self.opens.lock().get_mut(&window)?.locks, link)
    }
}
