//! Tenants: the clients that have one weight and one set of limits between them.

use std::collections::{BTreeMap, HashSet};
use std::num::{NonZeroU16, NonZeroU64};
use std::path::PathBuf;
use std::sync::Arc;

use byway_nvme_emu::{Budget, Budgets, Share};
use parking_lot::Mutex;

use crate::ledger::Ledger;
use crate::{Limits, StartError};

/// Which clients belong to a tenant.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Members {
    /// Those of this user that connect to the daemon's main socket.
    User(u32),
    /// All that connect to a socket of the tenant's own, whatever their user. None of them is
    /// taken for the host's root.
    Socket {
        /// Where to listen.
        path: PathBuf,
        /// The socket's permissions.
        mode: u32,
    },
}

/// The settings of one tenant. A user that has none is a tenant with the defaults.
#[derive(Clone, Debug)]
pub struct TenantConfig {
    /// What the daemon's status calls it.
    pub name: String,
    /// Its clients.
    pub members: Members,
    /// Its part of a busy poller's time, relative to other tenants'.
    pub weight: NonZeroU16,
    /// The most commands that it may start in a second.
    pub ops_per_second: Option<NonZeroU64>,
    /// The most bytes that it may ask to read or write in a second.
    pub bytes_per_second: Option<NonZeroU64>,
    /// What it may hold.
    pub limits: Limits,
}

impl TenantConfig {
    /// A tenant of weight 1 with no rate limit, named `uid:N` or after its socket.
    pub fn new(members: Members, limits: Limits) -> Self {
        let name = match &members {
            Members::User(uid) => format!("uid:{uid}"),
            Members::Socket { path, .. } => path.to_string_lossy().into(),
        };
        let (ops_per_second, bytes_per_second) = (None, None);
        Self { name, members, weight: NonZeroU16::MIN, ops_per_second, bytes_per_second, limits }
    }
}

/// A tenant, and what is left of its limits.
#[derive(Debug)]
pub struct Tenant {
    pub config: TenantConfig,
    pub connections: Budget,
    pub files: Budget,
    pub controllers: Budgets,
    pub ledger: Mutex<Ledger>,
}

impl Tenant {
    fn new(config: TenantConfig) -> Arc<Self> {
        let share = Share::new(config.weight, config.ops_per_second, config.bytes_per_second);
        let limits = config.limits;
        Arc::new(Self {
            config,
            connections: Budget::new(limits.connections),
            files: Budget::new(limits.files),
            controllers: Budgets::new(limits.queues, limits.dma_bytes).with_share(share),
            ledger: Mutex::default(),
        })
    }
}

/// Those that are configured, and the users that have connected.
#[derive(Debug)]
pub struct Tenants {
    known: Mutex<BTreeMap<Members, Arc<Tenant>>>,
    default_limits: Limits,
}

impl Tenants {
    pub fn new(configs: Vec<TenantConfig>, default_limits: Limits) -> Result<Self, StartError> {
        let (mut known, mut names) = (BTreeMap::new(), HashSet::new());
        for config in configs {
            let (name, members) = (config.name.clone(), config.members.clone());
            let is_anothers = name.starts_with("uid:")
                && name != TenantConfig::new(members.clone(), default_limits).name;
            if known.insert(members, Tenant::new(config)).is_some()
                || is_anothers
                || !names.insert(name.clone())
            {
                return Err(StartError::TenantClash(name));
            }
        }
        Ok(Self { known: known.into(), default_limits })
    }

    pub fn of_user(&self, uid: u32) -> Arc<Tenant> {
        let new = || Tenant::new(TenantConfig::new(Members::User(uid), self.default_limits));
        Arc::clone(self.known.lock().entry(Members::User(uid)).or_insert_with(new))
    }

    pub fn all(&self) -> Vec<Arc<Tenant>> {
        self.known.lock().values().cloned().collect()
    }
}
