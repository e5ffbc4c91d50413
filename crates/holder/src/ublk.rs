//! Serves the kernel's block device from the drive. One thread does this and answers the daemon,
//! so nothing can come between the fence and the requests that it guards.

#![allow(unsafe_code, reason = "borrows the descriptor of libublk's ring")]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixListener;

use byway_media::pci::protocol::Limits;
use byway_media::pci::queue::{Action, MAX_TRANSFER, TIMEOUT_CHECK_INTERVAL, Transfer};
use byway_nvme::memory::{SharedMemory, Span};
use byway_nvme::spec::Status;
use libublk::io::{UblkDev, UblkIOCtx, UblkQueue, with_task_io_ring};
use libublk::{BufDesc, UblkError, UblkIORes, sys};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::Function;
use crate::drive::Drive;

/// The most that one discard covers, in 512-byte sectors.
const MAX_DISCARD: u32 = 1 << 21;

/// Describes the drive to the kernel.
pub(super) fn describe(device: &mut UblkDev, limits: &Limits) {
    device.set_default_params(limits.sectors << limits.sector_shift);
    let params = &mut device.tgt.params;
    params.basic.attrs |= sys::UBLK_ATTR_FUA;
    params.basic.logical_bs_shift = limits.sector_shift as u8;
    if limits.can_discard {
        params.types |= sys::UBLK_PARAM_TYPE_DISCARD;
        params.discard.discard_granularity = 1 << limits.sector_shift;
        params.discard.max_discard_sectors = MAX_DISCARD;
        params.discard.max_discard_segments = 1;
    }
}

/// The device's one queue.
pub(super) struct Disk<'a> {
    queue: UblkQueue<'a>,
    /// [`MAX_TRANSFER`] bytes for each tag, and their IOVA.
    buffers: Span,
    iova: u64,
}

impl<'a> Disk<'a> {
    /// Readies the queue, which belongs to this thread from now on.
    pub fn new(device: &'a UblkDev, drive: &mut Drive) -> io::Result<Self> {
        let queue = UblkQueue::new(0, device).map_err(io::Error::other)?;
        // libublk's own buffers are aligned to 4 KiB, and an IOMMU maps whole pages of the host's.
        let buffers = Span::from(SharedMemory::private(queue.get_depth() as usize * MAX_TRANSFER)?);
        let iova = drive.controller.function.map(buffers.clone())?;
        // The kernel may copy a request into them for as long as this thread lives.
        std::mem::forget(buffers.clone());
        let disk = Self { queue, buffers, iova };
        for tag in disk.queue.tags() {
            // `serve` reads the completion from the ring, so the future is not needed.
            #[allow(deprecated, reason = "its successor needs an executor")]
            let _unused =
                disk.queue.submit_io_cmd(tag, sys::UBLK_U_IO_FETCH_REQ, disk.buffer(tag), -1);
        }
        device.notify_buffer_registration_complete(false);
        Ok(disk)
    }

    fn buffer(&self, tag: u16) -> *mut u8 {
        self.buffers.view().slice(usize::from(tag) * MAX_TRANSFER, MAX_TRANSFER).as_ptr()
    }

    /// Runs until the kernel removes the device.
    pub fn serve(&self, drive: &mut Drive, listener: &UnixListener) -> io::Result<()> {
        let mut fetched = Vec::with_capacity(self.queue.get_depth() as usize);
        loop {
            drive.queue.reap(|tag, status| self.finish(tag as u16, status));
            if drive.queue.is_overdue() {
                drive.reset("a command from the kernel timed out");
            }
            let events = self.queue.flush_and_wake_io_tasks(
                |data, event, _| {
                    if event.result() == sys::UBLK_IO_RES_OK as i32 {
                        fetched.push(UblkIOCtx::user_data_to_tag(data) as u16);
                    }
                },
                0,
            );
            let mut more = match events {
                Ok(count) => count > 0,
                Err(UblkError::QueueIsDown) => return Ok(()),
                Err(UblkError::IOError(error)) if error.kind() == io::ErrorKind::Interrupted => {
                    true
                }
                Err(error) => return Err(io::Error::other(error)),
            };
            drive.fence();
            for tag in fetched.drain(..) {
                match self.transfer(tag) {
                    Some(transfer) => drive.queue.push(transfer, tag.into()),
                    None => self.commit(tag, -libc::EOPNOTSUPP),
                }
            }
            drive.queue.submit(|tag, status| {
                self.finish(tag as u16, status);
                more = true;
            });
            wait(drive, listener, more)?;
        }
    }

    fn transfer(&self, tag: u16) -> Option<Transfer> {
        let request = self.queue.get_iod(tag);
        let action = match request.op_flags & 0xff {
            sys::UBLK_IO_OP_READ => Action::Read,
            sys::UBLK_IO_OP_WRITE if request.op_flags & sys::UBLK_IO_F_FUA == 0 => Action::Write,
            sys::UBLK_IO_OP_WRITE => Action::WriteThrough,
            sys::UBLK_IO_OP_FLUSH => return Some(Transfer::FLUSH),
            sys::UBLK_IO_OP_DISCARD => Action::Discard,
            _ => return None,
        };
        let (offset, len) = (request.start_sector << 9, (request.nr_sectors as usize) << 9);
        Some(Transfer {
            action,
            offset,
            len,
            iova: self.iova + u64::from(tag) * MAX_TRANSFER as u64,
        })
    }

    fn finish(&self, tag: u16, status: Status) {
        if status == Status::SUCCESS {
            self.commit(tag, (self.queue.get_iod(tag).nr_sectors << 9) as i32);
        } else {
            self.commit(tag, -libc::EIO);
        }
    }

    fn commit(&self, tag: u16, result: i32) {
        let buffer = BufDesc::RawAddress(self.buffer(tag));
        self.queue
            .complete_io_cmd_unified(tag, buffer, Ok(UblkIORes::Result(result)))
            .expect("a plain buffer suits this device");
    }
}

/// Sleeps until there is work, unless there is `more` already, and answers the daemon.
fn wait(drive: &mut Drive, listener: &UnixListener, more: bool) -> io::Result<()> {
    drive.controller.function.unmask_interrupt()?;
    // SAFETY: the ring lasts as long as this thread.
    let ring = unsafe { BorrowedFd::borrow_raw(with_task_io_ring(|ring| ring.as_raw_fd())) };
    let interrupt = drive.controller.function.interrupt();
    let mut fds = [ring, interrupt, drive.daemon_socket().unwrap_or(ring), listener.as_fd()]
        .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let tick = Timespec {
        tv_sec: 0,
        tv_nsec: if more { 0 } else { TIMEOUT_CHECK_INTERVAL.subsec_nanos().into() },
    };
    let timeout = (more || drive.queue.is_busy()).then_some(&tick);
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, timeout))?;
    let [_, interrupted, has_request, has_connection] = fds.map(|fd| !fd.revents().is_empty());
    if interrupted {
        drive.controller.function.clear_interrupt();
    }
    // A daemon's departure is seen before its successor's arrival.
    if has_request && drive.daemon_socket().is_some() {
        drive.serve_daemon();
    } else if has_connection
        && let Err(error) = listener.accept().and_then(|(socket, _)| drive.accept(socket))
    {
        tracing::debug!(%error, "a daemon could not connect");
    }
    Ok(())
}
