//! Limits that several clients share.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::share::Share;

/// An amount that can be claimed in parts. Clones draw on the same amount.
#[derive(Clone, Debug)]
pub struct Budget(Arc<AtomicU64>);

impl Budget {
    /// A budget of `limit`.
    pub fn new(limit: u64) -> Self {
        Self(Arc::new(AtomicU64::new(limit)))
    }

    /// Takes `amount`, if that much is left.
    pub fn claim(&self, amount: u64) -> Option<Claim> {
        self.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(amount)).ok()?;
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
        self.budget.0.fetch_add(self.amount, Relaxed);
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
    pub(crate) compiler: Arc<parking_lot::Mutex<()>>,
}

impl Budgets {
    /// The same, with a weight and rate limits other than the default.
    pub fn with_share(self, share: Share) -> Self {
        Self { share: Arc::new(share), ..self }
    }

    /// Room for `queues` queue pairs and `dma_bytes` of mapped memory.
    pub fn new(queues: u64, dma_bytes: u64) -> Self {
        Self {
            share: Arc::default(),
            submission_queues: Budget::new(queues),
            completion_queues: Budget::new(queues),
            // The slack covers admin queues, and makes the queue limit the one that a client meets.
            interrupts: Budget::new(queues.saturating_add(1024)),
            dma_regions: Budget::new(queues.saturating_add(4096)),
            dma_bytes: Budget::new(dma_bytes),
            function_bytes: Budget::new(256 << 20),
            chain_bytes: Budget::new(256 << 20),
            compiler: Arc::default(),
        }
    }
}
