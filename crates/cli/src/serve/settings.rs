//! The daemon's settings, each declared once as both an option and a key of the TOML file.

use std::collections::HashMap;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow};
use byway_kernel_shim::Timing;
use serde::de::{Deserialize, Deserializer, Error};
use toml::de::{DeTable, DeValue};
use tracing::level_filters::LevelFilter;

use super::Setup;
use super::metrics::Address;
use super::tenants::Tenant;
use crate::size;

#[derive(Clone, clap::Args, serde::Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    /// Folders on ext4 or XFS; only the files under them can be direct
    #[arg(value_name = "DIR")]
    #[serde(default)]
    pub(super) dirs: Vec<PathBuf>,
    /// Where the guard cannot load, let a file be direct whoever may write it. Each such user could
    /// then reach other files of the volume
    #[arg(long)]
    #[serde(default)]
    trust_users: bool,
    /// Where to listen [default: $BYWAY_SOCKET, or /run/byway/byway.sock]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// Who may connect, as for chmod; clients reach only the files they can open [default: 666, or
    /// 660 with a group]
    #[arg(long, value_name = "MODE")]
    socket_mode: Option<Mode>,
    /// The socket's group, by name or number
    #[arg(long, value_name = "GROUP")]
    socket_group: Option<Group>,
    /// Threads that serve queues; each takes a core while it has work [default: 1]
    #[arg(long, value_name = "N")]
    pollers: Option<NonZeroUsize>,
    /// Pin the pollers to these CPUs, one each, such as 2,4-7 [default: not pinned]
    #[arg(long, value_name = "CPUS")]
    pin: Option<Cpus>,
    /// The pollers' nice value, from -20 to 19 [default: -20]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    poller_nice: Option<Nice>,
    /// The most memory for the read cache, such as 4G, or 0 for none [default: an eighth of memory]
    #[arg(long, value_name = "SIZE")]
    cache_size: Option<Bytes>,
    /// A user or a socket with settings of its own, such as `user=db,weight=4` or
    /// `socket=/run/a.sock,bytes-per-second=100M`; may be repeated
    #[arg(long, value_name = "KEY=VALUE,...")]
    #[serde(default)]
    tenant: Vec<Tenant>,
    /// Offer Prometheus metrics on a loopback port, at HOST:PORT, or on a UNIX socket [default: off]
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<Metrics>,
    /// The most connections for one user
    #[arg(long, value_name = "N")]
    max_connections: Option<NonZeroU64>,
    /// The most open files for one user
    #[arg(long, value_name = "N")]
    max_files: Option<NonZeroU64>,
    /// The most queues for one user
    #[arg(long, value_name = "N")]
    max_queues: Option<NonZeroU64>,
    /// The most DMA memory for one user, such as 4G
    #[arg(long, value_name = "SIZE")]
    max_dma: Option<Bytes>,
    /// Slow RAM-backed volumes down to a device: `optane`, or changes to that such as
    /// `read-ns=10000,parallelism=64` [default: off]
    #[arg(long, value_name = "MODEL")]
    timing_model: Option<Model>,
    /// off, error, warn, info, debug or trace [default: info]
    #[arg(long, value_name = "LEVEL")]
    log_level: Option<Level>,
}

/// Where a settings file has each key and each tenant, for messages.
#[derive(Default)]
pub struct Lines {
    keys: HashMap<String, String>,
    tenants: Vec<String>,
}

impl Lines {
    /// The start of a message about `key`. It is empty if the file does not have that.
    pub fn of_key(&self, key: &str) -> String {
        self.keys.get(key).cloned().unwrap_or_default()
    }

    /// The same for a tenant. The file's come before those of options.
    pub fn of_tenant(&self, index: usize) -> String {
        self.tenants.get(index).cloned().unwrap_or_default()
    }
}

impl Settings {
    /// Reads a TOML file, whose relative paths start from its own folder.
    pub fn read(path: &Path) -> Result<(Self, Lines)> {
        let text =
            std::fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"))?;
        let place = |offset: usize| {
            let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
            format!("{path:?}, line {line}: ")
        };
        let mut settings: Self = toml::from_str(&text).map_err(|error| {
            let place = place(error.span().map_or(0, |span| span.start));
            anyhow!("{place}{}", error.message().trim().replace('\n', "; "))
        })?;
        let mut lines = Lines::default();
        for (key, value) in DeTable::parse(&text)?.get_ref() {
            lines.keys.insert(key.get_ref().to_string(), place(key.span().start));
            if let ("tenant", DeValue::Array(tenants)) = (&**key.get_ref(), value.get_ref()) {
                lines.tenants = tenants.iter().map(|tenant| place(tenant.span().start)).collect();
            }
        }
        let folder = path.parent().unwrap_or(path);
        let paths = settings.dirs.iter_mut().chain(&mut settings.socket);
        let paths = paths.chain(settings.tenant.iter_mut().flat_map(|tenant| &mut tenant.socket));
        let paths = paths.chain(match &mut settings.metrics {
            Some(Metrics(Address::Unix(path))) => Some(path),
            _ => None,
        });
        paths.for_each(|path| *path = folder.join(&*path));
        Ok((settings, lines))
    }

    /// Overrides what is set here, and leaves the rest.
    pub(super) fn apply(self, setup: &mut Setup) {
        fn set<T>(place: &mut T, value: Option<T>) {
            if let Some(value) = value {
                *place = value;
            }
        }
        let config = &mut setup.config;
        set(&mut config.dirs, Some(self.dirs).filter(|dirs| !dirs.is_empty()));
        config.trust_users |= self.trust_users;
        set(&mut config.socket, self.socket);
        if let Some(Group(id)) = self.socket_group {
            config.socket_access.group = Some(id);
            // A group would mean nothing on a socket that is open to all.
            config.socket_access.mode &= 0o770;
        }
        set(&mut config.socket_access.mode, self.socket_mode.map(|mode| mode.0));
        set(&mut config.pollers, self.pollers);
        set(&mut config.poller_cpus, self.pin.map(|cpus| cpus.0));
        set(&mut config.poller_nice, self.poller_nice.map(|nice| nice.0));
        set(&mut config.cache_size, self.cache_size.map(|bytes| bytes.0));
        setup.tenants.extend(self.tenant);
        set(&mut setup.metrics, self.metrics.map(|metrics| Some(metrics.0)));
        set(&mut config.limits.connections, self.max_connections.map(u64::from));
        set(&mut config.limits.files, self.max_files.map(u64::from));
        set(&mut config.limits.queues, self.max_queues.map(u64::from));
        set(&mut config.limits.dma_bytes, self.max_dma.map(|bytes| bytes.0));
        set(&mut config.timing, self.timing_model.map(|model| Some(model.0)));
        set(&mut setup.log_level, self.log_level.map(|level| level.0));
    }
}

/// Declares a value that is parsed from an option's text, or from a TOML string or number.
macro_rules! parsed {
    ($name:ident($inner:ty), $parse:expr) => {
        #[derive(Clone)]
        pub struct $name(pub $inner);

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                $parse(text).map(Self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                match toml::Value::deserialize(from)? {
                    toml::Value::String(text) => text.parse(),
                    toml::Value::Integer(number) => number.to_string().parse(),
                    _ => Err("expected a string or a whole number".into()),
                }
                .map_err(Error::custom)
            }
        }
    };
}

parsed!(Bytes(u64), size::parse);
parsed!(Cpus(Vec<usize>), cpus);
parsed!(Group(u32), group);
parsed!(Level(LevelFilter), |text: &str| text.parse().map_err(|error| format!("{error}")));
parsed!(Metrics(Address), Address::parse);
parsed!(Mode(u32), mode);
parsed!(Model(Timing), str::parse);
parsed!(Nice(i32), nice);
parsed!(User(u32), user);

fn cpus(text: &str) -> Result<Vec<usize>, String> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let [first, last] =
            [first, last].map(|cpu| cpu.trim().parse::<u16>().ok().map(usize::from));
        Some(first?..=last?).filter(|range| !range.is_empty())
    };
    let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
    Ok(ranges.ok_or("write CPUs as for taskset, such as 2,4-7")?.into_iter().flatten().collect())
}

fn nice(text: &str) -> Result<i32, String> {
    let nice = text.trim().parse().ok().filter(|nice| (-20..=19).contains(nice));
    nice.ok_or_else(|| "write a number from -20 to 19".into())
}

fn user(name: &str) -> Result<u32, String> {
    let named = || Some(nix::unistd::User::from_name(name).ok()??.uid.as_raw());
    name.parse()
        .ok()
        .or_else(named)
        .ok_or_else(|| format!("no user {name:?}; give a name or an id"))
}

fn group(name: &str) -> Result<u32, String> {
    let named = || Some(nix::unistd::Group::from_name(name).ok()??.gid.as_raw());
    name.parse()
        .ok()
        .or_else(named)
        .ok_or_else(|| format!("no group {name:?}; `groupadd` makes one"))
}

/// Connecting takes write permission, so an owner without it marks a mistake: TOML's `0o660`
/// arrives here as 432.
fn mode(text: &str) -> Result<u32, String> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|mode| (0o600..=0o777).contains(mode));
    mode.ok_or_else(|| "write an octal mode from 600 to 777, such as 660".into())
}
