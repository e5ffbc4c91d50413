//! `byway top`.

use std::io::{IsTerminal, Write};
use std::num::NonZeroU64;
use std::time::Duration;

use anyhow::{Result, ensure};
use byway_units::{digits, time};

use crate::daemon::Socket;
use crate::live::{Interval, Rates, Watch};
use crate::size;
use crate::status::{cache_line, table_lines};

const TITLES: [&str; 7] = ["OPS/S", "DIRECT", "READ/S", "WRITE/S", "P50", "P99", "P99.9"];

#[derive(clap::Args)]
pub struct Args {
    /// The time between reports, such as 500ms, or 2 for seconds
    #[arg(long, short, value_name = "TIME", default_value = "1s", value_parser = interval)]
    interval: Duration,
    /// Stop after this many reports
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<NonZeroU64>,
    #[command(flatten)]
    socket: Socket,
}

fn interval(text: &str) -> Result<Duration> {
    let interval = crate::time::parse(text).map_err(anyhow::Error::msg)?;
    ensure!(interval >= Duration::from_millis(10), "use 10ms or more");
    Ok(interval)
}

pub fn run(args: Args) -> Result<()> {
    let (mut watch, mut out) = (Watch::start(args.socket.connect()?)?, std::io::stdout());
    for _ in 0..args.count.map_or(u64::MAX, u64::from) {
        std::thread::sleep(args.interval);
        let mut lines = report(&watch.next()?);
        match rustix::termios::tcgetwinsize(&out) {
            Ok(window) if out.is_terminal() && window.ws_row > 1 => {
                lines.truncate(usize::from(window.ws_row) - 1);
                // Home, clear, and cut long lines off until the report is out.
                writeln!(out, "\x1b[H\x1b[J\x1b[?7l{}\x1b[?7h", lines.join("\n"))?;
            }
            _ => say!("{}\n", lines.join("\n"))?,
        }
    }
    Ok(())
}

fn report(Interval { status, cache, tenants, clients, files }: &Interval) -> Vec<String> {
    let total = tenants.iter().fold(0.0, |total, rates| total + rates.ops_per_second);
    let mut lines = vec![format!("Daemon {}: {} operations a second", status.pid, count(total))];
    let hits = count(cache.hits_per_second);
    lines.push(format!("{}; {hits} hits a second", cache_line(&status.cache, cache.hit_rate)));
    if tenants.len() > 1 {
        let labels = status.tenants.iter().map(|it| [it.name.clone(), it.weight.to_string()]);
        lines.extend(busiest_first(["TENANT", "WEIGHT"], tenants, labels));
    }
    let labels = status.clients.iter().map(|it| [it.pid.to_string(), it.tenant.clone()]);
    lines.extend(busiest_first(["CLIENT", "TENANT"], clients, labels));
    let labels = status.files.iter().map(|it| [it.path.clone(), it.route.to_string()]);
    lines.extend(busiest_first(["FILE", "ROUTE"], files, labels));
    lines
}

/// A table with the labels last, where a narrow terminal cuts it off.
fn busiest_first(
    titles: [&str; 2],
    rates: &[Rates],
    labels: impl Iterator<Item = [String; 2]>,
) -> Vec<String> {
    let mut rows: Vec<_> = rates.iter().zip(labels).collect();
    rows.sort_by(|(a, _), (b, _)| b.ops_per_second.total_cmp(&a.ops_per_second));
    let rows = rows.into_iter().map(|(rates, [first, second])| {
        let latency = |ns: Option<u64>| ns.map_or("-".into(), |ns| time(ns as f64));
        [
            count(rates.ops_per_second),
            rates.direct_share.map_or("-".into(), |share| format!("{}%", (share * 100.0).floor())),
            size::show(rates.read_bytes_per_second as u64),
            size::show(rates.written_bytes_per_second as u64),
            latency(rates.p50_ns),
            latency(rates.p99_ns),
            latency(rates.p999_ns),
            first,
            second,
        ]
    });
    let title =
        |column| TITLES.get(column).copied().unwrap_or_else(|| titles[column - TITLES.len()]);
    table_lines(std::array::from_fn(title), rows)
}

fn count(number: f64) -> String {
    match number {
        1e6.. => format!("{}M", digits(number / 1e6)),
        1e4.. => format!("{}k", digits(number / 1e3)),
        _ => number.ceil().to_string(),
    }
}
