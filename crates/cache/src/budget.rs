//! How much memory the files' caches hold between them, and what is evicted to keep within it.
//!
//! A hit leaves no trace, so use is found out as a kernel without accessed bits would. The oldest
//! chunks are made idle, a miss makes an idle block valid again, and what stays idle is evicted.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use byway_os::memory;
use parking_lot::{Condvar, Mutex};
use rustix::io::Errno;

use crate::admission::{Fill, RecentMisses};
use crate::file::FileCache;
use crate::layout::{BYTES_AT, BYTES_PER_WORD_BYTE, CHUNK, capacity_for};
use crate::liveness;
use crate::store::{Memory, Store};

/// The cache's default share of memory, the share that it leaves free, and the share of itself that
/// is idle while it is full: one in this many.
const EIGHTH: u64 = 8;
/// How long an idle block has to be read. It bounds how fast the contents turn over.
const GRACE: Duration = Duration::from_secs(1);
/// How often free memory is looked at, while some file has a cache.
const PRESSURE_CHECK: Duration = Duration::from_millis(100);
/// Chunks that were read ahead, and that their readers may not have reached.
const READAHEAD_KEPT: usize = 8;
/// The daemon's addresses that one tenant's caches may take, and that all may. Each takes over
/// 1 GiB, so this bounds their number too.
const TENANT_ADDRESSES: u64 = 8 << 40;
const ALL_ADDRESSES: u64 = 32 << 40;
/// The capacity that lets a small file grow, for as long as addresses are plentiful.
const AMPLE_CAPACITY: u64 = 16 << 30;

/// An eighth of the memory that this process may use.
pub fn default_size() -> u64 {
    memory::limit() / EIGHTH
}

/// How full the cache is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// The memory that it holds.
    pub bytes: u64,
    /// Its budget, or less while memory is short.
    pub limit: u64,
    /// The reads that have missed it.
    pub misses: u64,
}

/// What a file's cache takes besides its blocks, and from whom.
#[derive(Debug)]
pub(crate) struct Charge {
    tenant: String,
    addresses: u64,
    pub word_bytes: u64,
    room: Arc<AtomicU64>,
}

impl Charge {
    /// How much more the tenant could hold without evicting anything of its own.
    #[inline]
    pub fn room(&self) -> u64 {
        self.room.load(Relaxed)
    }
}

#[derive(Debug)]
struct Chunk {
    file: Arc<FileCache>,
    index: u64,
    listed_at: Instant,
}

/// One tenant's files. Each of their chunks with a resident block is on one list, oldest first.
#[derive(Debug, Default)]
struct Account {
    weight: u64,
    used: u64,
    addresses: u64,
    word_bytes: u64,
    room: Arc<AtomicU64>,
    read_ahead: VecDeque<Chunk>,
    idle: VecDeque<Chunk>,
    active: VecDeque<Chunk>,
}

impl Account {
    fn chunks(&self) -> usize {
        self.read_ahead.len() + self.idle.len() + self.active.len()
    }

    /// Evicts from one chunk, if any is due. With `force`, the least valuable one is.
    fn evict(&mut self, force: bool) -> bool {
        let (now, kept) = (Instant::now(), if force { 0 } else { READAHEAD_KEPT });
        let is_due = |chunk: &mut Chunk| force || now - chunk.listed_at >= GRACE;
        let has_spare = self.read_ahead.len() > kept;
        let (chunk, whole) = match self.read_ahead.pop_front_if(|it| has_spare || is_due(it)) {
            Some(chunk) => (Some(chunk), true),
            // In a small cache, a scan would otherwise age all the rest.
            None if 4 * self.read_ahead.len() >= self.chunks() => return false,
            None => {
                while self.idle.len() as u64 * EIGHTH < self.chunks() as u64
                    && let Some(chunk) = self.active.pop_front()
                {
                    chunk.file.deactivate(chunk.index);
                    self.idle.push_back(Chunk { listed_at: now, ..chunk });
                }
                (self.idle.pop_front_if(is_due), force)
            }
        };
        let Some(chunk) = chunk else { return false };
        let (freed, has_more) = chunk.file.evict(chunk.index, whole);
        chunk.file.resident.fetch_sub(freed, Relaxed);
        self.used -= freed;
        if has_more {
            self.active.push_back(chunk);
        } else {
            chunk.file.chunks.lock().remove(&chunk.index);
        }
        true
    }
}

#[derive(Debug, Default)]
struct Accounts {
    by_tenant: HashMap<String, Account>,
    limit: u64,
    is_stopping: bool,
}

impl Accounts {
    fn total(&self, amount: fn(&Account) -> u64) -> u64 {
        self.by_tenant.values().map(amount).sum()
    }

    /// Evicts until `extra` more bytes fit, from whichever tenant is furthest over its share. The
    /// `asker` gives up only what it has stopped using. Returns whether they fit.
    fn make_room(&mut self, extra: u64, asker: Option<&str>) -> bool {
        // A chunk that is being filled is passed over, so the rounds are counted.
        for _ in 0..=self.total(|account| account.chunks() as u64) {
            if self.total(|account| account.used) + extra <= self.limit {
                return true;
            }
            let accounts = self.by_tenant.iter_mut().filter_map(|(tenant, account)| {
                let is_asker = asker == Some(tenant);
                let used = account.used + if is_asker { extra } else { 0 };
                (is_asker || account.chunks() > 0).then_some((
                    used / account.weight,
                    is_asker,
                    account,
                ))
            });
            let largest = accounts.max_by_key(|(used, is_asker, _)| (*used, *is_asker));
            if !largest.is_some_and(|(_, is_asker, account)| account.evict(!is_asker)) {
                break;
            }
        }
        false
    }

    fn publish_rooms(&self) {
        let free = self.limit.saturating_sub(self.total(|account| account.used));
        let weights = self.total(|account| account.weight);
        for account in self.by_tenant.values() {
            let share = self.limit / weights * account.weight;
            account.room.store(free.max(share.saturating_sub(account.used)), Relaxed);
        }
    }
}

/// The daemon's read cache. Readers miss unless some thread is in [`run`](Self::run).
#[derive(Debug)]
pub struct Cache {
    pub(crate) store: Store,
    /// The word of [`liveness`].
    pub(crate) daemon: Memory,
    pub(crate) recent: RecentMisses,
    pub(crate) misses: AtomicU64,
    budget: AtomicU64,
    /// What [`usage`](Self::usage) reports, which must not wait for an allocation.
    usage: Mutex<Usage>,
    accounts: Mutex<Accounts>,
    changed: Condvar,
}

impl Cache {
    /// A cache of at most `budget` bytes.
    pub fn new(budget: u64) -> io::Result<Arc<Self>> {
        let store = Store::new()?;
        Ok(Arc::new(Self {
            daemon: store.create(size_of::<u32>())?,
            store,
            recent: RecentMisses::new(budget),
            misses: AtomicU64::new(0),
            budget: budget.into(),
            usage: Mutex::new(Usage { limit: budget, ..Usage::default() }),
            accounts: Mutex::default(),
            changed: Condvar::new(),
        }))
    }

    /// Shows readers that the daemon lives, and shrinks the cache when memory is short, until
    /// [`stop`](Self::stop). It needs a thread of its own.
    pub fn run(&self) -> io::Result<()> {
        liveness::hold(self.daemon.mapping.view().word(0), || {
            let mut accounts = self.accounts.lock();
            while !accounts.is_stopping {
                self.check_pressure(&mut accounts);
                if accounts.by_tenant.is_empty() {
                    self.changed.wait(&mut accounts);
                } else {
                    self.changed.wait_for(&mut accounts, PRESSURE_CHECK);
                }
            }
        })
    }

    /// Ends [`run`](Self::run).
    pub fn stop(&self) {
        self.accounts.lock().is_stopping = true;
        self.changed.notify_all();
    }

    /// The most that it holds.
    pub fn budget(&self) -> u64 {
        self.budget.load(Relaxed)
    }

    /// Changes that, and evicts what no longer fits.
    pub fn set_budget(&self, budget: u64) {
        self.budget.store(budget, Relaxed);
        self.check_pressure(&mut self.accounts.lock());
    }

    /// How full it is.
    pub fn usage(&self) -> Usage {
        Usage { misses: self.misses.load(Relaxed), ..*self.usage.lock() }
    }

    fn check_pressure(&self, accounts: &mut Accounts) {
        let used = accounts.total(|account| account.used);
        let allowed = |it: memory::Limit| (used + it.available).saturating_sub(it.total / EIGHTH);
        accounts.limit = memory::limits().into_iter().map(allowed).fold(self.budget(), u64::min);
        accounts.make_room(0, None);
        self.publish(accounts);
    }

    fn publish(&self, accounts: &Accounts) {
        accounts.publish_rooms();
        let bytes = accounts.total(|account| account.used);
        *self.usage.lock() = Usage { bytes, limit: accounts.limit, misses: 0 };
    }

    /// Finds a place for a file of `size` bytes.
    pub(crate) fn admit(
        &self,
        (tenant, weight): (String, u16),
        size: u64,
    ) -> io::Result<(Charge, u64)> {
        let mut accounts = self.accounts.lock();
        let (own_addresses, own_words) =
            accounts.by_tenant.get(&tenant).map_or((0, 0), |it| (it.addresses, it.word_bytes));
        let ample = if own_addresses < TENANT_ADDRESSES / 2 { AMPLE_CAPACITY } else { 0 };
        let capacity = capacity_for(ample.max(size.saturating_mul(2)));
        let addresses = BYTES_AT as u64 + capacity;
        let word_bytes = match size.min(capacity) / BYTES_PER_WORD_BYTE {
            bytes if bytes >= CHUNK / 4 && size <= self.budget() => bytes.next_multiple_of(CHUNK),
            bytes => bytes,
        };
        if own_addresses + addresses > TENANT_ADDRESSES
            || accounts.total(|account| account.addresses) + addresses > ALL_ADDRESSES
            || own_words + word_bytes > self.budget() / EIGHTH
            || accounts.total(|account| account.word_bytes) + word_bytes > self.budget() / 2
        {
            return Err(Errno::NOMEM.into());
        }
        if accounts.by_tenant.is_empty() {
            self.check_pressure(&mut accounts);
            self.changed.notify_all();
        }
        let account = accounts.by_tenant.entry(tenant.clone()).or_default();
        account.weight = weight.into();
        account.addresses += addresses;
        account.word_bytes += word_bytes;
        account.used += word_bytes;
        let charge = Charge { tenant, addresses, word_bytes, room: Arc::clone(&account.room) };
        self.publish(&accounts);
        Ok((charge, capacity))
    }

    /// Runs `populate` if `bytes` more fit. It returns how many it has taken.
    pub(crate) fn allocate(
        &self,
        file: &Arc<FileCache>,
        fill: &Fill,
        bytes: u64,
        populate: impl FnOnce() -> u64,
    ) {
        let (mut accounts, tenant) = (self.accounts.lock(), &file.charge.tenant);
        // A file that closes says so before it takes this lock, to be forgotten.
        if !file.is_closed.load(Relaxed)
            && accounts.make_room(bytes, Some(tenant))
            && let Some(account) = accounts.by_tenant.get_mut(tenant)
        {
            // It is listed first, so that whoever invalidates finds each resident block.
            let index = fill.bytes.start / CHUNK;
            if file.chunks.lock().insert(index) {
                let list =
                    if fill.is_readahead { &mut account.read_ahead } else { &mut account.active };
                list.push_back(Chunk { file: Arc::clone(file), index, listed_at: Instant::now() });
            }
            let added = populate();
            file.resident.fetch_add(added, Relaxed);
            account.used += added;
        }
        self.publish(&accounts);
    }

    /// Takes a closing file's chunks off the lists, and gives back all that it held.
    pub(crate) fn forget(&self, file: &FileCache) {
        if let Some(account) = self.accounts.lock().by_tenant.get_mut(&file.charge.tenant) {
            for list in [&mut account.read_ahead, &mut account.idle, &mut account.active] {
                list.retain(|chunk| !std::ptr::eq(&*chunk.file, file));
            }
        }
        self.release(&file.charge, file.resident.load(Relaxed));
    }

    pub(crate) fn release(&self, charge: &Charge, resident: u64) {
        let mut accounts = self.accounts.lock();
        if let Some(account) = accounts.by_tenant.get_mut(&charge.tenant) {
            account.used -= charge.word_bytes + resident;
            account.word_bytes -= charge.word_bytes;
            account.addresses -= charge.addresses;
        }
        accounts.by_tenant.retain(|_, account| account.addresses > 0);
        self.publish(&accounts);
    }
}
