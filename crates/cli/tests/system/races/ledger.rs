//! What each byte of some files may hold at each moment, in memory that their users share.
//!
//! A file is a row of cells, and a cell's bytes follow from its version. A writer claims its cells,
//! which raises their versions, and releases them when its write has returned. So each byte that a
//! read finds must be from the last version released before it began, or from one claimed before it ended.

use std::fs::{File, Permissions};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, fence};

use serde::{Deserialize, Serialize};

use crate::support::*;

pub const FILES: usize = 3;
/// Writers are numbered from 1 to less than this.
const WRITERS: usize = 8;
const MAX_CELL_LEN: usize = 4096;
const POOL_LEN: usize = 64 << 10;
/// The words of a cache line.
const LINE: usize = 8;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layout {
    pub path: PathBuf,
    /// In each file.
    pub cells: usize,
    pub cell_len: usize,
}

/// A cell's word: its version, which of its last versions were zeros, and who has claimed it.
#[derive(Clone, Copy, PartialEq)]
struct State(u64);

impl State {
    const HISTORY: u64 = 24;

    fn version(self) -> u64 {
        self.0 >> 32
    }

    fn writer(self) -> u8 {
        self.0 as u8
    }

    /// The version that the file is sure to have reached.
    fn released(self) -> u64 {
        self.version() - u64::from(self.writer() != 0)
    }

    /// `None` if the version is too old to tell.
    fn was_zeros(self, version: u64) -> Option<bool> {
        let age = self.version() - version;
        (age < Self::HISTORY).then(|| self.0 >> (8 + age) & 1 == 1)
    }

    fn claimed(self, writer: u8, is_zeros: bool) -> Self {
        let history = (self.0 as u32 & !0xff) << 1 | u32::from(is_zeros) << 8;
        Self((self.version() + 1) << 32 | u64::from(history) | u64::from(writer))
    }
}

/// A read or a write, with the ledger's notes on it.
#[derive(Default)]
pub struct Transfer {
    pub file: usize,
    pub offset: u64,
    pub is_write: bool,
    /// How many bytes were moved.
    pub done: usize,
    buffer: Vec<u8>,
    len: usize,
    cells: Range<usize>,
    /// The cells' states before a read.
    before: Vec<State>,
}

impl Transfer {
    pub fn data(&mut self) -> &mut [u8] {
        &mut self.buffer[..self.len]
    }

    pub fn apply(&mut self, file: &(impl FileExt + ?Sized)) -> std::io::Result<()> {
        let offset = self.offset;
        self.done = match self.is_write {
            true => file.write_at(self.data(), offset)?,
            false => file.read_at(self.data(), offset)?,
        };
        Ok(())
    }

    fn resize(&mut self, len: usize) {
        self.buffer.resize(self.buffer.len().max(len), 0);
        self.len = len;
    }
}

/// What a writer counts. It is in the ledger so that it outlasts a kill.
#[derive(Clone, Copy)]
pub enum Counter {
    Reads,
    /// Those among them that overlapped a write to their cells.
    RacingReads,
    Writes,
}

pub struct Ledger {
    pub layout: Layout,
    /// A cache line for each writer's counters, then the cells. Line 0 says whether the work is over.
    memory: sys::Mapping,
    pool: Vec<u8>,
}

impl Ledger {
    /// A ledger in which every cell has its first version.
    pub fn create(layout: Layout) -> Result<Self> {
        let file = File::create(&layout.path)?;
        file.set_permissions(Permissions::from_mode(0o666))?;
        file.set_len(8 * (WRITERS * LINE + FILES * layout.cells) as u64)?;
        Self::open(layout)
    }

    pub fn open(layout: Layout) -> Result<Self> {
        let file = File::options().read(true).write(true).open(&layout.path)?;
        let memory = sys::Mapping::new(&file, file.metadata()?.len() as usize)?;
        Ok(Self { layout, memory, pool: bytes(0, (POOL_LEN + MAX_CELL_LEN) as u64) })
    }

    pub fn file_len(&self) -> usize {
        self.layout.cells * self.layout.cell_len
    }

    pub fn is_over(&self) -> bool {
        self.memory.words()[0].load(SeqCst) != 0
    }

    pub fn end(&self) {
        self.memory.words()[0].store(1, SeqCst);
    }

    pub fn counter(&self, writer: u8, counter: Counter) -> &AtomicU64 {
        &self.memory.words()[usize::from(writer) * LINE + counter as usize]
    }

    fn word(&self, file: usize, cell: usize) -> &AtomicU64 {
        &self.memory.words()[WRITERS * LINE + file * self.layout.cells + cell]
    }

    fn state(&self, file: usize, cell: usize) -> State {
        State(self.word(file, cell).load(SeqCst))
    }

    fn bytes(&self, file: usize, cell: usize, version: u64, is_zeros: bool) -> &[u8] {
        static ZEROS: [u8; MAX_CELL_LEN] = [0; _];
        let seed = version << 32 | (cell * FILES + file) as u64;
        let start = fastrand::Rng::with_seed(seed).usize(..POOL_LEN);
        &(if is_zeros { &ZEROS } else { &self.pool[start..] })[..self.layout.cell_len]
    }

    fn latest(&self, file: usize, cell: usize, state: State) -> &[u8] {
        self.bytes(file, cell, state.version(), state.was_zeros(state.version()) == Some(true))
    }

    /// What a file holds when no write is in progress.
    pub fn contents(&self, file: usize) -> Vec<u8> {
        let cell = |cell| self.latest(file, cell, self.state(file, cell));
        (0..self.layout.cells).map(cell).collect::<Vec<_>>().concat()
    }

    /// Makes `transfer` a read of `bytes`, which are inside the file.
    pub fn begin_read(&self, transfer: &mut Transfer, file: usize, bytes: Range<usize>) {
        let cell_len = self.layout.cell_len;
        (transfer.file, transfer.offset, transfer.is_write) = (file, bytes.start as u64, false);
        transfer.cells = bytes.start / cell_len..bytes.end.div_ceil(cell_len);
        transfer.resize(bytes.len());
        transfer.before.clear();
        transfer.before.extend(transfer.cells.clone().map(|cell| self.state(file, cell)));
    }

    /// Makes `transfer` a write of `cells`, up to the first that another has claimed. Returns how many
    /// cells that is.
    pub fn begin_write(
        &self,
        transfer: &mut Transfer,
        writer: u8,
        file: usize,
        cells: Range<usize>,
        is_zeros: bool,
    ) -> usize {
        let claim =
            |word| (State(word).writer() == 0).then(|| State(word).claimed(writer, is_zeros).0);
        let is_ours =
            |cell: &usize| self.word(file, *cell).fetch_update(SeqCst, SeqCst, claim).is_ok();
        let count = cells.clone().take_while(is_ours).count();
        self.prepare_write(transfer, file, cells.start..cells.start + count);
        count
    }

    /// The writes that a dead writer had begun, one for each cell.
    pub fn abandoned_by(&self, writer: u8) -> impl Iterator<Item = Transfer> {
        let cells =
            (0..FILES).flat_map(|file| (0..self.layout.cells).map(move |cell| (file, cell)));
        cells.filter(move |(file, cell)| self.state(*file, *cell).writer() == writer).map(
            |(file, cell)| {
                let mut transfer = Transfer::default();
                self.prepare_write(&mut transfer, file, cell..cell + 1);
                transfer
            },
        )
    }

    fn prepare_write(&self, transfer: &mut Transfer, file: usize, cells: Range<usize>) {
        let cell_len = self.layout.cell_len;
        (transfer.file, transfer.is_write) = (file, true);
        (transfer.offset, transfer.cells) = ((cells.start * cell_len) as u64, cells.clone());
        transfer.resize(cells.len() * cell_len);
        for (cell, data) in cells.zip(transfer.data().chunks_mut(cell_len)) {
            data.copy_from_slice(self.latest(file, cell, self.state(file, cell)));
        }
    }

    /// Releases a write's cells, or checks a read, and says which it was.
    pub fn finish(&self, transfer: &mut Transfer) -> Result<Counter> {
        let Transfer { file, offset, len, done, .. } = *transfer;
        if transfer.is_write {
            ensure!(done == len, "a write of {len} bytes at {offset} wrote {done}");
            transfer
                .cells
                .clone()
                .for_each(|cell| _ = self.word(file, cell).fetch_and(!0xff, SeqCst));
            return Ok(Counter::Writes);
        }
        self.check(transfer).with_context(|| {
            format!("a read of {len} bytes at {offset} of file {file}, which found {done}")
        })
    }

    fn check(&self, transfer: &mut Transfer) -> Result<Counter> {
        // The read's copy comes before the second look at its cells.
        fence(std::sync::atomic::Ordering::Acquire);
        let Transfer { file, offset, len, done, .. } = *transfer;
        // A file is shorter only while its last cells are claimed for zeros.
        transfer.data()[done..].fill(0);
        let (mut found, mut verdict) = (&transfer.buffer[..len], Counter::Reads);
        let mut start = offset as usize - transfer.cells.start * self.layout.cell_len;
        for (cell, before) in transfer.cells.clone().zip(&transfer.before) {
            let (part, after);
            (part, found) = found.split_at(found.len().min(self.layout.cell_len - start));
            after = self.state(file, cell);
            if before.released() < after.version() {
                verdict = Counter::RacingReads;
            } else {
                ensure!(done >= len - found.len(), "it ended early, in cell {cell}");
            }
            if *part != self.latest(file, cell, after)[start..][..part.len()] {
                self.check_bytewise(file, cell, start, part, before.released(), after)?;
            }
            start = 0;
        }
        Ok(verdict)
    }

    /// Checks the part of a cell from `start` against each version since `oldest`.
    fn check_bytewise(
        &self,
        file: usize,
        cell: usize,
        start: usize,
        found: &[u8],
        oldest: u64,
        now: State,
    ) -> Result<()> {
        let forms = |version| {
            let is_possible = move |zeros: &bool| now.was_zeros(version) != Some(!zeros);
            let bytes =
                move |zeros| &self.bytes(file, cell, version, zeros)[start..][..found.len()];
            [false, true].into_iter().filter(is_possible).map(bytes)
        };
        let allowed = || (oldest..=now.version()).flat_map(forms);
        if allowed().any(|form| form == found) {
            return Ok(());
        }
        let is_wrong = |at: &usize| allowed().all(|form| form[*at] != found[*at]);
        let Some(at) = (0..found.len()).find(is_wrong) else { return Ok(()) };
        let sample = at..found.len().min(at + 8);
        let has_sample =
            |version: &u64| forms(*version).any(|it| it[sample.clone()] == found[sample.clone()]);
        bail!(
            "from byte {}, cell {cell} holds {:02x?}, as {}, and not one of versions {oldest} to {}",
            start + at,
            &found[sample.clone()],
            (0..oldest)
                .rfind(has_sample)
                .map_or("it never did".into(), |it| format!("in version {it}")),
            now.version()
        )
    }
}
