//! A tenant's settings: a `[[tenant]]` table, or the same keys in a `--tenant` option.

use std::num::{NonZeroU16, NonZeroU64};
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Result, bail};
use byway_kernel_shim::{Limits, Members, SocketAccess, TenantConfig};
use serde::Deserialize;

use super::settings::{Bytes, Group, Mode, User};

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Tenant {
    name: Option<String>,
    user: Option<User>,
    pub socket: Option<PathBuf>,
    socket_mode: Option<Mode>,
    socket_group: Option<Group>,
    weight: Option<NonZeroU16>,
    ops_per_second: Option<NonZeroU64>,
    bytes_per_second: Option<Bytes>,
    max_connections: Option<NonZeroU64>,
    max_files: Option<NonZeroU64>,
    max_queues: Option<NonZeroU64>,
    max_dma: Option<Bytes>,
}

impl FromStr for Tenant {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pair = |pair: &str| {
            let (key, value) = pair.split_once('=').ok_or("write KEY=VALUE,KEY=VALUE")?;
            let (key, value) = (key.trim(), value.trim());
            let number = value.parse::<i64>().ok().filter(|_| !matches!(key, "name" | "socket"));
            Ok((key.into(), number.map_or_else(|| value.into(), toml::Value::Integer)))
        };
        let table: toml::Table = text.split(',').map(pair).collect::<Result<_, String>>()?;
        Self::deserialize(table).map_err(|error| error.to_string().trim().replace('\n', " "))
    }
}

impl Tenant {
    /// Its configuration. Its limits start from `limits`.
    pub fn resolve(self, limits: Limits) -> Result<TenantConfig> {
        let group = self.socket_group.map(|group| group.0);
        let members = match (self.user, self.socket, &self.socket_mode) {
            (Some(User(uid)), None, None) if group.is_none() => Members::User(uid),
            (None, Some(path), _) => Members::Socket(path),
            _ => bail!("give each tenant either a user, or a socket and its mode and group"),
        };
        let limits = Limits {
            connections: self.max_connections.map_or(limits.connections, u64::from),
            files: self.max_files.map_or(limits.files, u64::from),
            queues: self.max_queues.map_or(limits.queues, u64::from),
            dma_bytes: self.max_dma.map_or(limits.dma_bytes, |bytes| bytes.0),
        };
        let mut config = TenantConfig::new(members, limits);
        config.name = self.name.unwrap_or(config.name);
        let usual = if group.is_some() { 0o660 } else { config.socket_access.mode };
        config.socket_access =
            SocketAccess { mode: self.socket_mode.map_or(usual, |it| it.0), group };
        config.weight = self.weight.unwrap_or(config.weight);
        config.ops_per_second = self.ops_per_second;
        config.bytes_per_second = match self.bytes_per_second {
            Some(Bytes(0)) => bail!("bytes-per-second must be above 0; leave it out for no limit"),
            bytes => bytes.and_then(|bytes| NonZeroU64::new(bytes.0)),
        };
        Ok(config)
    }
}
