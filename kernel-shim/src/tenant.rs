//! Tenants: the clients that have one weight and one set of limits between them.

use std::collections::{BTreeMap, BTreeSet};
use std::num::{NonZeroU16, NonZeroU64};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};

use byway_nvme::control::Errors;
use byway_nvme_emu::{Budget, Budgets, Claim};
use parking_lot::Mutex;
use rustix::io::Errno;

use crate::error::Refusal;
use crate::ledger::Ledger;
use crate::{Limits, SocketAccess, StartError};

/// Which clients belong to a tenant.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Members {
    /// Those of this user that connect to the daemon's main socket.
    User(u32),
    /// All that connect to a socket of the tenant's own, whatever their user. None of them is
    /// taken for the host's root.
    Socket(PathBuf),
}

/// The settings of one tenant. A user that has none is a tenant with the defaults.
#[derive(Clone, Debug)]
pub struct TenantConfig {
    /// What the daemon's status calls it.
    pub name: String,
    /// Its clients.
    pub members: Members,
    /// Who may connect to its socket, if it has one. By default only root may.
    pub socket_access: SocketAccess,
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
            Members::Socket(path) => path.to_string_lossy().into(),
        };
        let (ops_per_second, bytes_per_second) = (None, None);
        let socket_access = SocketAccess { mode: 0o600, group: None };
        Self {
            name,
            members,
            socket_access,
            weight: NonZeroU16::MIN,
            ops_per_second,
            bytes_per_second,
            limits,
        }
    }
}

/// What the status and the read cache know a tenant by. Under another name it is another tenant.
#[derive(Debug)]
pub struct Profile {
    pub name: String,
    pub members: Members,
    pub weight: Weight,
}

/// A tenant's weight, which a reload can change.
#[derive(Debug, Default)]
pub struct Weight(AtomicU16);

impl Weight {
    pub fn get(&self) -> u16 {
        self.0.load(Relaxed)
    }
}

/// A tenant, and what is left of its limits.
#[derive(Debug)]
pub struct Tenant {
    pub profile: Profile,
    pub connections: Budget,
    files: Budget,
    pub controllers: Budgets,
    pub ledger: Mutex<Ledger>,
    refusals: AtomicU64,
    is_removed: AtomicBool,
}

impl Tenant {
    fn new(config: &TenantConfig) -> Arc<Self> {
        let (name, members) = (config.name.clone(), config.members.clone());
        let tenant = Self {
            profile: Profile { name, members, weight: Weight::default() },
            connections: Budget::default(),
            files: Budget::default(),
            controllers: Budgets::new(0, 0),
            ledger: Mutex::default(),
            refusals: 0.into(),
            is_removed: false.into(),
        };
        tenant.set(config);
        tenant.into()
    }

    fn set(&self, config: &TenantConfig) {
        self.profile.weight.0.store(config.weight.get(), Relaxed);
        self.connections.set_limit(config.limits.connections);
        self.files.set_limit(config.limits.files);
        self.controllers.set_limits(config.limits.queues, config.limits.dma_bytes);
        self.controllers.set_share(config.weight, config.ops_per_second, config.bytes_per_second);
    }

    pub fn claim_connection(&self) -> Result<Claim, Refusal> {
        self.claim(&self.connections, "connections")
    }

    pub fn claim_file(&self) -> Result<Claim, Refusal> {
        self.claim(&self.files, "open files")
    }

    fn claim(&self, budget: &Budget, what: &str) -> Result<Claim, Refusal> {
        budget.claim(1).ok_or_else(|| {
            self.refusals.fetch_add(1, Relaxed);
            let limit = budget.limit();
            let message =
                format!("the daemon's limit of {limit} {what} for this tenant is reached");
            Refusal::new(Errno::DQUOT, message)
        })
    }

    pub fn errors(&self) -> Errors {
        let mut errors = self.controllers.errors();
        errors.limit = self.refusals.load(Relaxed);
        errors
    }

    /// Whether a reload has removed or renamed it, so that its clients must leave.
    pub fn is_removed(&self) -> bool {
        self.is_removed.load(Relaxed)
    }
}

/// Checks that each tenant can be told from every other.
pub fn check(configs: &[TenantConfig]) -> Result<(), StartError> {
    let (mut all_members, mut names) = (BTreeSet::new(), BTreeSet::new());
    for TenantConfig { name, members, limits, .. } in configs {
        let is_anothers =
            name.starts_with("uid:") && *name != TenantConfig::new(members.clone(), *limits).name;
        if is_anothers || !all_members.insert(members) || !names.insert(name) {
            return Err(StartError::TenantClash(name.clone()));
        }
    }
    Ok(())
}

/// Those that are configured, and the users that have connected.
#[derive(Debug, Default)]
pub struct Tenants(Mutex<Known>);

#[derive(Debug, Default)]
struct Known {
    by_members: BTreeMap<Members, Arc<Tenant>>,
    default_limits: Limits,
}

impl Tenants {
    /// Gives each tenant its settings from `configs`, which have passed [`check`]. A user that is
    /// not there gets the defaults.
    pub fn set(&self, configs: &[TenantConfig], default_limits: Limits) {
        let mut known = self.0.lock();
        known.default_limits = default_limits;
        known.by_members.retain(|members, tenant| {
            let is_user = matches!(members, Members::User(_));
            let default = is_user.then(|| TenantConfig::new(members.clone(), default_limits));
            let config = configs.iter().find(|it| it.members == *members).or(default.as_ref());
            match config.filter(|config| config.name == tenant.profile.name) {
                Some(config) => tenant.set(config),
                None => tenant.is_removed.store(true, Relaxed),
            }
            !tenant.is_removed()
        });
        for config in configs {
            known.by_members.entry(config.members.clone()).or_insert_with(|| Tenant::new(config));
        }
    }

    pub fn of_user(&self, uid: u32) -> Arc<Tenant> {
        let Known { by_members, default_limits } = &mut *self.0.lock();
        let new = || Tenant::new(&TenantConfig::new(Members::User(uid), *default_limits));
        Arc::clone(by_members.entry(Members::User(uid)).or_insert_with(new))
    }

    pub fn get(&self, members: &Members) -> Option<Arc<Tenant>> {
        self.0.lock().by_members.get(members).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Tenant>> {
        self.0.lock().by_members.values().cloned().collect()
    }
}
