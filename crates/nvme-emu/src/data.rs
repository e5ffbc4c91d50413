//! Walks a command's data pointer: PRP entries (section 4.3) or one SGL data block (section 4.4).

use byway_iommu_model::{Access, Guard};
use byway_nvme::spec::{Command, PAGE, Status};

use crate::client::Client;
use crate::dma::{PinnedSegment, Segment};
use crate::failure::Failure;

const PAGE_BYTES: u64 = PAGE as u64;

/// Where the next PRP entry comes from.
#[derive(Clone, Copy, Debug)]
enum Next {
    /// PRP2, which is either the last page or the start of a list.
    Second(u64),
    /// A PRP list entry at this address.
    ListEntry(u64),
}

/// The part of a command's buffer that has not been visited yet.
#[derive(Clone, Debug)]
pub struct DataPointer<'g> {
    client: &'g Client,
    guard: &'g Guard<'g>,
    access: Access,
    /// A contiguous run of addresses, and its length.
    iova: u64,
    run: usize,
    /// The bytes after that run.
    rest: usize,
    next: Next,
}

impl<'g> DataPointer<'g> {
    /// The `len` bytes that `command` points at, which the device will use with `access`.
    #[inline(always)]
    pub fn new(
        client: &'g Client,
        guard: &'g Guard<'g>,
        command: &Command,
        len: usize,
        access: Access,
    ) -> Result<Self, Failure> {
        let [first, second] = command.dptr;
        let run = match command.flags {
            Command::SGL if second >> 32 != 0 => Err(Status::SGL_DESCRIPTOR_TYPE_INVALID),
            Command::SGL if second < len as u64 => Err(Status::DATA_SGL_LENGTH_INVALID),
            Command::SGL => Ok(len),
            0 if !first.is_multiple_of(4) => Err(Status::PRP_OFFSET_INVALID),
            0 => Ok(len.min(PAGE - (first % PAGE_BYTES) as usize)),
            _ => Err(Status::INVALID_FIELD),
        }?;
        Ok(Self {
            client,
            guard,
            access,
            iova: first,
            run,
            rest: len - run,
            next: Next::Second(second),
        })
    }

    /// How many bytes are left.
    #[inline]
    pub fn left(&self) -> usize {
        self.run + self.rest
    }

    /// The next contiguous piece, of at most `limit` bytes. Some must be left.
    #[inline]
    pub fn take(&mut self, limit: usize) -> Result<Segment<'g>, Failure> {
        if self.run < limit && self.rest > 0 {
            self.extend_run(limit)?;
        }
        let segment =
            self.client.segment(self.guard, self.iova, self.run.min(limit), self.access)?;
        self.iova += segment.view.len() as u64;
        self.run -= segment.view.len();
        Ok(segment)
    }

    /// All that is left, if it is in one piece.
    #[inline(always)]
    pub fn contiguous(self) -> Option<Segment<'g>> {
        if self.rest > 0 {
            let len = self.left();
            return self.clone().take(len).ok().filter(|segment| segment.view.len() == len);
        }
        self.client.whole_segment(self.guard, self.iova, self.run, self.access).ok()
    }

    /// Visits the next `len` bytes. Fails if the client's memory went missing meanwhile.
    pub fn visit(
        &mut self,
        len: usize,
        mut visit: impl FnMut(usize, Segment<'g>),
    ) -> Result<(), Failure> {
        let mut done = 0;
        while done < len {
            let segment = self.take(len - done)?;
            visit(done, segment);
            if segment.region.memory.mapping.is_lost() {
                return Err(Failure::BAD_MEMORY);
            }
            done += segment.view.len();
        }
        Ok(())
    }

    /// Fills `bytes` from the start of the buffer.
    #[inline]
    pub fn copy_to(mut self, bytes: &mut [u8]) -> Result<(), Failure> {
        self.copy_next(bytes)
    }

    /// Fills `bytes` from what is left of the buffer.
    #[inline]
    pub fn copy_next(&mut self, bytes: &mut [u8]) -> Result<(), Failure> {
        self.visit(bytes.len(), |done, from| {
            from.view.copy_to(&mut bytes[done..][..from.view.len()])
        })
    }

    /// Copies `bytes` to the start of the buffer.
    #[inline]
    pub fn copy_from(mut self, bytes: &[u8]) -> Result<(), Failure> {
        self.visit(bytes.len(), |done, to| to.view.copy_from(&bytes[done..][..to.view.len()]))
    }

    /// All that is left, for a command that outlasts the guard.
    pub fn pin(mut self) -> Result<Vec<PinnedSegment>, Failure> {
        let mut segments = Vec::with_capacity(1);
        self.visit(self.left(), |_, segment| segments.push(segment.pin()))?;
        Ok(segments)
    }

    /// Starts a run if there is none, and adds the pages that continue it.
    fn extend_run(&mut self, limit: usize) -> Result<(), Failure> {
        while self.run < limit && self.rest > 0 {
            let (page, after) = self.peek()?;
            if self.run == 0 {
                self.iova = page;
            } else if self.iova.checked_add(self.run as u64) != Some(page) {
                break;
            }
            let len = self.rest.min(PAGE);
            (self.run, self.rest, self.next) = (self.run + len, self.rest - len, after);
        }
        Ok(())
    }

    /// The next page's address, and where to look after it. It follows at most one link, to a list
    /// that starts a page, so a list that points at itself costs no more than any other.
    fn peek(&self) -> Result<(u64, Next), Failure> {
        let aligned = |address: u64, to: u64| {
            address.is_multiple_of(to).then_some(address).ok_or(Status::PRP_OFFSET_INVALID)
        };
        let entry = |entry_iova: u64| -> Result<u64, Failure> {
            let entry = self.client.whole_segment(self.guard, entry_iova, 8, Access::READ)?;
            Ok(aligned(entry.view.read(0), PAGE_BYTES)?)
        };
        let last = self.rest <= PAGE;
        let mut entry_iova = match self.next {
            Next::Second(page) if last => return Ok((aligned(page, PAGE_BYTES)?, self.next)),
            Next::Second(entry_iova) | Next::ListEntry(entry_iova) => aligned(entry_iova, 8)?,
        };
        if !last && entry_iova % PAGE_BYTES == PAGE_BYTES - 8 {
            entry_iova = entry(entry_iova)?;
        }
        Ok((entry(entry_iova)?, Next::ListEntry(entry_iova.wrapping_add(8))))
    }
}
