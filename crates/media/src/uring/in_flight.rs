//! Single I/Os, each of which keeps its memory mapped and is resubmitted until it has a final result.

use std::os::fd::AsRawFd;

use byway_nvme::memory::Span;
use io_uring::types::{Fd, FsyncFlags, Timespec};
use io_uring::{opcode, squeue};
use rustix::io::Errno;
use slab::Slab;

use super::{Event, Ring};
use crate::Op;
use crate::backend::{Backends, NvmeQueue};

/// The pauses before an I/O's second resubmission, its third, and so on. The last one repeats, since
/// a medium that stays busy is a stalled one, not a failed one.
static BACKOFF: [Timespec; 4] = [
    Timespec::new().nsec(100_000),
    Timespec::new().nsec(1_000_000),
    Timespec::new().nsec(10_000_000),
    Timespec::new().nsec(50_000_000),
];

/// A flush, or a read or write of whole sectors that one command can carry.
pub struct Io {
    /// The transfer that it is part of.
    pub transfer: usize,
    pub medium: usize,
    pub op: Op,
    /// In the medium's descriptor.
    pub offset: u64,
    /// Absent for a flush.
    pub memory: Option<Span>,
    /// The index of the fixed buffer that `memory` lies in.
    pub fixed_buffer: Option<u16>,
    /// The address of `memory` on a PCI drive.
    pub iova: Option<u64>,
}

impl Io {
    fn len(&self) -> usize {
        self.memory.as_ref().map_or(0, |memory| memory.view().len())
    }

    fn entry(&self, backends: &Backends) -> squeue::Entry {
        let fd = Fd(backends.get(self.medium).fd.as_raw_fd());
        let Some(memory) = &self.memory else {
            return opcode::Fsync::new(fd).flags(FsyncFlags::DATASYNC).build();
        };
        let (start, len, offset) = (memory.view().as_ptr(), self.len() as u32, self.offset);
        match (self.op == Op::Write, self.fixed_buffer) {
            (false, None) => opcode::Read::new(fd, start, len).offset(offset).build(),
            (true, None) => opcode::Write::new(fd, start, len).offset(offset).build(),
            (false, Some(at)) => opcode::ReadFixed::new(fd, start, len, at).offset(offset).build(),
            (true, Some(at)) => opcode::WriteFixed::new(fd, start, len, at).offset(offset).build(),
        }
    }
}

/// Which completion an I/O waits for.
#[derive(Clone, Copy)]
enum Awaiting {
    Pci,
    Passthrough,
    Descriptor,
    Backoff,
}

struct Entry {
    io: Io,
    awaiting: Awaiting,
    /// How often it has ended with EAGAIN or EINTR since it last moved a byte.
    refusals: usize,
}

/// A poller's I/Os, by the identifier that their completions carry.
#[derive(Default)]
pub struct InFlight(Slab<Entry>);

impl InFlight {
    pub fn submit(&mut self, io: Io, ring: &mut Ring, backends: &mut Backends) {
        let id = self.0.vacant_key() as u32;
        let awaiting = match (backends.queue_for(io.medium, io.op), &io.memory) {
            (Some(NvmeQueue::Pci(queue)), None) => {
                queue.flush(id);
                Awaiting::Pci
            }
            (Some(NvmeQueue::Pci(queue)), Some(memory)) => {
                queue.push(io.op == Op::Write, io.offset, memory, io.iova, id);
                Awaiting::Pci
            }
            (Some(NvmeQueue::Passthrough(queue)), Some(memory)) => {
                // SAFETY: the entry below keeps the memory until `id` completes.
                unsafe { queue.push(io.op == Op::Write, io.offset, memory.view(), id) };
                Awaiting::Passthrough
            }
            _ => {
                // SAFETY: as above.
                unsafe { ring.push(io.entry(backends), Event::Io(id)) };
                Awaiting::Descriptor
            }
        };
        self.0.insert(Entry { io, awaiting, refusals: 0 });
    }

    /// Takes the completion of `id`. If that ends the I/O, returns its transfer and its outcome.
    pub fn on_completion(
        &mut self,
        id: u32,
        result: i32,
        ring: &mut Ring,
        backends: &Backends,
    ) -> Option<(usize, Result<(), Errno>)> {
        let Entry { io, awaiting, refusals } = &mut self.0[id as usize];
        let outcome = match (*awaiting, usize::try_from(result)) {
            (Awaiting::Pci | Awaiting::Passthrough, Ok(0)) => Some(Ok(())),
            // The PCI queue has made its own retries.
            (Awaiting::Pci, _) => Some(Err(Errno::IO)),
            // The block layer retries what a controller reset cancels, and waits for a free tag.
            (Awaiting::Passthrough | Awaiting::Backoff, _) => None,
            (Awaiting::Descriptor, Ok(moved)) if moved == io.len() => Some(Ok(())),
            // A short transfer. If an error cut it short, the rest will report that.
            (Awaiting::Descriptor, Ok(moved @ 1..)) if moved < io.len() => {
                io.memory = io.memory.as_ref().map(|memory| memory.slice(moved, io.len() - moved));
                (io.offset, *refusals) = (io.offset + moved as u64, 0);
                None
            }
            (Awaiting::Descriptor, _) if matches!(-result, libc::EAGAIN | libc::EINTR) => {
                *refusals += 1;
                if *refusals > 1 {
                    let pause =
                        opcode::Timeout::new(&BACKOFF[(*refusals - 2).min(BACKOFF.len() - 1)]);
                    *awaiting = Awaiting::Backoff;
                    // SAFETY: it names only a static.
                    unsafe { ring.push(pause.build(), Event::Io(id)) };
                    return None;
                }
                None
            }
            (Awaiting::Descriptor, _) if result == -libc::EFAULT => Some(Err(Errno::FAULT)),
            // Whatever else the medium says, to the file's user it is an I/O error.
            (Awaiting::Descriptor, _) => Some(Err(Errno::IO)),
        };
        if let Some(outcome) = outcome {
            return Some((self.0.remove(id as usize).io.transfer, outcome));
        }
        *awaiting = Awaiting::Descriptor;
        // io_uring first tries an I/O with REQ_NOWAIT, which a busy device-mapper or md device would
        // refuse again. With IOSQE_ASYNC a kernel worker issues it, and may block.
        // SAFETY: the entry keeps the memory until `id` completes again.
        unsafe { ring.push(io.entry(backends).flags(squeue::Flags::ASYNC), Event::Io(id)) };
        None
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        // The kernel may still use the memory of these.
        self.0.drain().for_each(std::mem::forget);
    }
}
