//! Limits that several clients share.

use std::num::{NonZeroU16, NonZeroU64};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use byway_nvme::control::Errors;
use byway_nvme::vendor::NO_LEASE;
use parking_lot::Mutex;
use rustix::io::Errno;

use crate::share::Share;

/// An amount that can be claimed in parts. Clones draw on the same amount.
#[derive(Clone, Debug, Default)]
pub struct Budget(Arc<Amounts>);

#[derive(Debug, Default)]
struct Amounts {
    limit: AtomicU64,
    used: AtomicU64,
}

impl Budget {
    /// A budget of `limit`.
    pub fn new(limit: u64) -> Self {
        Self(Arc::new(Amounts { limit: limit.into(), used: 0.into() }))
    }

    /// Its limit.
    pub fn limit(&self) -> u64 {
        self.0.limit.load(Relaxed)
    }

    /// Changes the limit. What is already claimed above it stays claimed.
    pub fn set_limit(&self, limit: u64) {
        self.0.limit.store(limit, Relaxed);
    }

    /// Takes `amount`, if that much is left.
    pub fn claim(&self, amount: u64) -> Option<Claim> {
        let limit = self.limit();
        let add = |used: u64| (amount <= limit.saturating_sub(used)).then(|| used + amount);
        self.0.used.fetch_update(Relaxed, Relaxed, add).ok()?;
        Some(Claim { budget: self.clone(), amount })
    }
}

/// Part of a [`Budget`], given back on drop.
#[derive(Debug)]
pub struct Claim {
    budget: Budget,
    amount: u64,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.budget.0.used.fetch_sub(self.amount, Relaxed);
    }
}

/// What one tenant's controllers may hold between them.
#[derive(Clone, Debug)]
pub struct Budgets {
    pub(crate) share: Arc<Share>,
    pub(crate) submission_queues: Budget,
    pub(crate) completion_queues: Budget,
    pub(crate) interrupts: Budget,
    pub(crate) dma_regions: Budget,
    pub(crate) dma_bytes: Budget,
    pub(crate) function_bytes: Budget,
    pub(crate) chain_bytes: Budget,
    /// Held while compiling a function, which can take a core and 100 MiB.
    pub(crate) compiler: Arc<Mutex<()>>,
    errors: Arc<Mutex<Errors>>,
}

impl Budgets {
    /// Room for `queues` queue pairs and `dma_bytes` of mapped memory, at weight 1 with no rate limit.
    pub fn new(queues: u64, dma_bytes: u64) -> Self {
        let budgets = Self {
            share: Arc::default(),
            submission_queues: Budget::default(),
            completion_queues: Budget::default(),
            interrupts: Budget::default(),
            dma_regions: Budget::default(),
            dma_bytes: Budget::default(),
            function_bytes: Budget::new(256 << 20),
            chain_bytes: Budget::new(256 << 20),
            compiler: Arc::default(),
            errors: Arc::default(),
        };
        budgets.set_limits(queues, dma_bytes);
        budgets
    }

    /// Changes what [`new`](Self::new) was given.
    pub fn set_limits(&self, queues: u64, dma_bytes: u64) {
        self.submission_queues.set_limit(queues);
        self.completion_queues.set_limit(queues);
        // The slack covers admin queues, and makes the queue limit the one that a client meets.
        self.interrupts.set_limit(queues.saturating_add(1024));
        self.dma_regions.set_limit(queues.saturating_add(4096));
        self.dma_bytes.set_limit(dma_bytes);
    }

    /// Tenants that want more than a poller can do get its time in proportion to their `weight`.
    /// The limits hold over all pollers, however idle they are. Queues that exist take them up at
    /// [`Device::refresh_shares`](crate::Device::refresh_shares).
    pub fn set_share(
        &self,
        weight: NonZeroU16,
        commands_per_second: Option<NonZeroU64>,
        bytes_per_second: Option<NonZeroU64>,
    ) {
        self.share.set(weight, commands_per_second, bytes_per_second);
    }

    /// The I/O commands that have failed.
    pub fn errors(&self) -> Errors {
        *self.errors.lock()
    }

    /// Counts a failed command by its completion's result, which is an `errno`.
    #[cold]
    pub(crate) fn count_error(&self, result: u64) {
        let is = |errno: Errno| result == errno.raw_os_error() as u64;
        // The client then makes the change itself.
        if is(NO_LEASE) {
            return;
        }
        let mut errors = self.errors.lock();
        if is(Errno::IO) {
            errors.io += 1;
        } else if is(Errno::NOSPC) || is(Errno::DQUOT) {
            errors.no_space += 1;
        } else {
            errors.other += 1;
        }
    }
}
