//! Rates and percentiles, from the difference between two readings of the daemon's counters.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::Instant;

use anyhow::Result;
use byway::{Runtime, Status, Traffic};

/// What one tenant, client or file did in an interval.
#[derive(serde::Serialize)]
pub struct Rates {
    pub ops_per_second: f64,
    /// The part of the operations that took the direct route, from 0 to 1.
    pub direct_share: Option<f64>,
    pub read_bytes_per_second: f64,
    pub written_bytes_per_second: f64,
    pub p50_ns: Option<u64>,
    pub p99_ns: Option<u64>,
    pub p999_ns: Option<u64>,
}

impl Rates {
    fn new(traffic: &Traffic, seconds: f64) -> Self {
        let ops = traffic.ops() as f64;
        let quantile = |fraction| Some(traffic.latency.quantile(fraction)?.as_nanos() as u64);
        Self {
            ops_per_second: ops / seconds,
            direct_share: (ops > 0.0).then(|| traffic.direct_ops as f64 / ops),
            read_bytes_per_second: traffic.read_bytes as f64 / seconds,
            written_bytes_per_second: traffic.written_bytes as f64 / seconds,
            p50_ns: quantile(0.5),
            p99_ns: quantile(0.99),
            p999_ns: quantile(0.999),
        }
    }
}

/// What the read cache did in an interval.
#[derive(serde::Serialize)]
pub struct CacheRates {
    pub hits_per_second: f64,
    /// From 0 to 1.
    pub hit_rate: Option<f64>,
}

/// The status at the end of an interval, and the rates of its entries, in their order.
pub struct Interval {
    pub status: Status,
    pub cache: CacheRates,
    pub tenants: Vec<Rates>,
    pub clients: Vec<Rates>,
    pub files: Vec<Rates>,
}

impl Interval {
    /// The status, with `live` added to the cache and to each tenant, client and file.
    pub fn to_json(&self) -> Result<serde_json::Value> {
        let mut json = serde_json::to_value(&self.status)?;
        json["cache"]["live"] = serde_json::to_value(&self.cache)?;
        for (list, rates) in
            [("tenants", &self.tenants), ("clients", &self.clients), ("files", &self.files)]
        {
            for (index, rates) in rates.iter().enumerate() {
                json[list][index]["live"] = serde_json::to_value(rates)?;
            }
        }
        Ok(json)
    }
}

/// A daemon, and its last status.
pub struct Watch {
    runtime: Runtime,
    pub status: Status,
    at: Instant,
}

impl Watch {
    pub fn start(runtime: Runtime) -> Result<Self> {
        Ok(Self { at: Instant::now(), status: runtime.status()?, runtime })
    }

    /// Reads the status again.
    pub fn next(&mut self) -> Result<Interval> {
        let new = Self::start(self.runtime.clone())?;
        let Self { status: mut before, at, .. } = std::mem::replace(self, new);
        let (status, seconds) = (self.status.clone(), (self.at - at).as_secs_f64());
        if before.pid != status.pid {
            before = Status::default();
        }
        Ok(Interval {
            cache: CacheRates {
                hits_per_second: status.cache.hits.saturating_sub(before.cache.hits) as f64
                    / seconds,
                hit_rate: status.cache.hit_rate_since(&before.cache),
            },
            tenants: rates(&before.tenants, &status.tenants, seconds, |it| (&it.name, &it.traffic)),
            clients: rates(&before.clients, &status.clients, seconds, |it| (it.id, &it.traffic)),
            files: rates(&before.files, &status.files, seconds, |it| {
                ((it.device, it.inode), &it.traffic)
            }),
            status,
        })
    }
}

fn rates<'a, T, K: Eq + Hash>(
    before: &'a [T],
    after: &'a [T],
    seconds: f64,
    identify: fn(&'a T) -> (K, &'a Traffic),
) -> Vec<Rates> {
    let before: HashMap<_, _> = before.iter().map(identify).collect();
    let rates = after.iter().map(identify).map(|(key, now)| {
        // A file's counts start again when it has been closed.
        match before.get(&key).filter(|then| then.ops() <= now.ops()) {
            Some(then) => Rates::new(&now.since(then), seconds),
            None => Rates::new(now, seconds),
        }
    });
    rates.collect()
}
