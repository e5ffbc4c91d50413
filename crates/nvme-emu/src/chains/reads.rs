//! A hop's reads, on the direct route.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use byway_bpf_chains::chain::{MAX_READ_BYTES, MAX_READS, Read};
use byway_iommu_model::BlockRange;
use byway_media::Medium;
use byway_nvme::memory::View;
use byway_nvme::spec::PAGE;
use rustix::io::Errno;

use super::{Chains, Task};
use crate::client::Client;
use crate::datapath::{Authorized, ChainRead, Datapath, Issuer, Progress, Transfer, read_blocks};
use crate::dma::{ClientMemory, PinnedSegment, Segment};
use crate::failure::{Failure, Outcome};
use crate::file::Window;
use crate::request::{Op, Request};
use crate::shared::Translator;

/// A modelled read that is due this soon is not worth a round of the poller.
const IMMINENT: Duration = Duration::from_nanos(300);

/// The blocks of a hop's first reads, for as many as are each one piece of the memory medium.
pub type Located<'g> = ArrayVec<View<'g>, MAX_READS>;

/// How far a hop's reads have got.
pub enum Fetched {
    All,
    NotYet,
    /// Those that remain must be relayed, starting with this file's.
    MustRelay {
        file: usize,
        window: Arc<Window>,
    },
}

impl Task {
    /// Translates a hop's reads ahead of their copying, and books them with the timing model.
    #[inline]
    pub(super) fn locate<'g>(&mut self, translator: Translator<'g>, located: &mut Located<'g>) {
        let shared = translator.shared;
        let model = shared.timing.as_ref().map(|model| (model, Instant::now()));
        for (index, read) in self.chain.reads().iter().enumerate() {
            let file = self.file_of(index);
            let Ok(window) = file.window(translator) else { continue };
            window.file.note_read(read.offset, read.len, false);
            let Some(Medium::Memory(medium)) = translator.medium(file.device()) else { continue };
            let table = window.get().mapping.table(translator.guard);
            let mut last = BlockRange { address: None, len: 0 };
            let range = read.offset..read.offset + read.len;
            let Some(len) = table.translate(range, false, |range| last = range) else { continue };
            if last.len == len && located.len() == index {
                located.extend(last.address.and_then(|at| medium.view().get(at as usize, len)));
            }
            if let Some((model, now)) = model {
                self.due = self.due.max(Some(model.book(now, false, read.len)));
            }
        }
    }

    /// Starts every read of the hop that can be started. `key` is where the chain would wait for them.
    #[inline(never)]
    pub(super) fn fetch(
        &mut self,
        datapath: &mut Datapath,
        translator: Translator<'_>,
        key: usize,
    ) -> Result<Fetched, Failure> {
        let mut deferred = false;
        for index in self.unstarted() {
            let (read, file) = (self.chain.reads()[index], self.file_of(index));
            let (window, device, id) =
                (file.window(translator)?, file.device(), file.handle.window);
            let table = window.get().mapping.table(translator.guard);
            let medium = translator.medium(device).ok_or(Errno::NODEV)?;
            if let Medium::Memory(medium) = medium {
                let to = self.chain.buffer(index);
                let copied =
                    read_blocks(&table, medium.view(), read.offset, &mut to[..read.len as usize])?;
                let Some(len) = copied else { continue };
                self.chain.filled(index, len);
            } else {
                let (Read { offset, len }, op) = (read, Op::Read);
                let request =
                    Request { op, device, window: id, offset, len, whole: false, fua: false };
                let (group, chain) = (self.permit.group, key as u16);
                let issuer = Issuer::Chain(ChainRead { group, chain, read: index as u16 });
                let authorized = Authorized { issuer, request, window, table };
                let staging = self.staging(translator.client, index)?;
                match Transfer::plan(&authorized, medium, || Ok(vec![staging]))?
                    .map(|t| datapath.block.start(t))
                {
                    None => continue,
                    Some(Progress::Started) => self.in_flight += 1,
                    Some(Progress::Done(outcome)) => self.unstage(index, outcome? as usize),
                    Some(_) => {
                        deferred = true;
                        break;
                    }
                }
            }
            self.unstarted &= !(1 << index);
        }
        Ok(if deferred || self.in_flight > 0 {
            Fetched::NotYet
        } else if let Some(read) = self.unstarted().next() {
            let window = self.file_of(read).window(translator)?.pin();
            Fetched::MustRelay { file: self.chain.file(read), window }
        } else {
            self.when_due()
        })
    }
}

impl Task {
    /// Serves the reads that were located in this turn.
    #[inline]
    pub(super) fn copy_located(&mut self, located: &mut Located<'_>) {
        for (index, blocks) in located.iter().enumerate() {
            blocks.copy_to(&mut self.chain.buffer(index)[..blocks.len()]);
            self.chain.filled(index, blocks.len());
        }
        self.unstarted &= !0 << located.len();
        located.clear();
    }

    /// Whether a hop whose reads are all in has also had its modelled time.
    #[inline]
    pub(super) fn when_due(&self) -> Fetched {
        let Some(due) = self.due else { return Fetched::All };
        loop {
            match due.checked_duration_since(Instant::now()) {
                None => return Fetched::All,
                Some(wait) if wait > IMMINENT => return Fetched::NotYet,
                Some(_) => {}
            }
        }
    }

    /// The indexes of the reads that have not started.
    #[inline]
    pub(super) fn unstarted(&self) -> impl Iterator<Item = usize> + use<> {
        let mut bits = self.unstarted;
        std::iter::from_fn(move || {
            let index = (bits != 0).then(|| bits.trailing_zeros() as usize);
            bits &= bits.wrapping_sub(1);
            index
        })
    }

    /// Page-aligned memory for a read that the kernel or a drive does.
    pub(super) fn staging(&mut self, client: &Client, read: usize) -> Result<PinnedSegment, Errno> {
        if self.staging.is_none() {
            let len = MAX_READ_BYTES + MAX_READS * PAGE;
            self.staging = Some(ClientMemory::private(&client.budgets, len)?);
        }
        Ok(self.staged(read).pin())
    }

    fn staged(&self, read: usize) -> Segment<'_> {
        let (region, reads) =
            (self.staging.as_ref().expect("a read was staged"), self.chain.reads());
        let start = reads[..read].iter().map(|read| (read.len as usize).next_multiple_of(PAGE));
        let view = region.memory.mapping.span().view().slice(start.sum(), reads[read].len as usize);
        Segment { region, view }
    }

    /// Gives the chain the `len` bytes that a staged read got.
    pub(super) fn unstage(&mut self, read: usize, len: usize) {
        let staged = self.staged(read).pin();
        staged.view().copy_to(&mut self.chain.buffer(read)[..len]);
        self.chain.filled(read, len);
    }
}

impl Chains {
    /// Takes the outcome of a read on a block medium.
    pub fn on_read(&mut self, read: ChainRead, outcome: Outcome) {
        let (key, read) = (usize::from(read.chain), usize::from(read.read));
        let task = &mut self.waiting[key];
        match outcome {
            Ok(len) => task.unstage(read, len as usize),
            Err(failure) => task.fail(failure),
        }
        task.in_flight -= 1;
        if task.in_flight == 0 {
            self.runnable.push_back(self.waiting.remove(key));
        }
    }
}
