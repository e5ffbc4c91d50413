//! `byway status`.

use anyhow::Result;
use byway::CacheStatus;
use byway_nvme::control::MirrorHealth;

use crate::daemon::Socket;
use crate::live::Watch;
use crate::{printable, size};

/// The time over which the JSON's live figures are taken.
const LIVE_INTERVAL: std::time::Duration = std::time::Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON, with the figures of `byway top`
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    socket: Socket,
}

pub fn run(args: Args) -> Result<()> {
    let mut watch = Watch::start(args.socket.connect()?)?;
    if args.json {
        std::thread::sleep(LIVE_INTERVAL);
        return Ok(say!("{}", serde_json::to_string_pretty(&watch.next()?.to_json()?)?)?);
    }
    let mut status = watch.status;
    let (direct, kernel) = (status.direct_ops, status.kernel_ops);
    say!("Daemon {}: {direct} direct operations, {kernel} relayed", status.pid)?;
    say!("{}", cache_line(&status.cache, status.cache.hit_rate_since(&CacheStatus::default())))?;
    if let Some(error) = &status.reload_error {
        say!("The last reload failed: {}", printable(error))?;
    }
    let volumes = status.volumes.into_iter().map(|volume| {
        let state = match (volume.missing, volume.unsupported) {
            (Some(why), _) => format!("waiting: {why}"),
            (_, Some(why)) => format!("local route only: {why}"),
            _ if volume.stopped => "stopped, or has recorded an error; unmount and check it".into(),
            _ if volume.paused => "paused".into(),
            _ => {
                if volume.direct_writes { "serving" } else { "serving; writes are relayed" }.into()
            }
        };
        [volume.dir, volume.file_system, volume.medium, state]
    });
    table(["VOLUME", "TYPE", "MEDIUM", "STATE"], volumes)?;
    let mirrors = status.mirrors.into_iter().map(|mirror| {
        let state = match mirror.health {
            MirrorHealth { failed: true, .. } => "degraded: a leg has failed",
            MirrorHealth { degraded: true, .. } => "degraded: catching up",
            _ => "healthy",
        };
        [mirror.disk, size::show(mirror.health.resync_bytes), state.into()]
    });
    table(["MIRRORED DISK", "TO RESYNC", "STATE"], mirrors)?;
    let clients = status.clients.into_iter().map(|client| {
        [
            client.pid.to_string(),
            client.uid.to_string(),
            client.files.to_string(),
            client.queues.to_string(),
            size::show(client.dma_bytes),
            client.direct_ops.to_string(),
            client.kernel_ops.to_string(),
        ]
    });
    table(["CLIENT", "USER", "FILES", "QUEUES", "DMA", "DIRECT", "KERNEL"], clients)?;
    status.files.sort_by(|a, b| a.path.cmp(&b.path));
    let files = status.files.into_iter().map(|file| {
        [file.path, file.opens.to_string(), file.extents.to_string(), file.route.to_string()]
    });
    table(["FILE", "OPENS", "EXTENTS", "ROUTE"], files)
}

/// The read cache's size, and `hit_rate` if it has been read.
pub fn cache_line(cache: &CacheStatus, hit_rate: Option<f64>) -> String {
    let hits = hit_rate.map(|rate| format!(", {:.1}% hits", (rate * 1000.0).floor() / 10.0));
    let (held, limit) = (size::show(cache.bytes), size::show(cache.limit_bytes));
    format!("Read cache: {held} of {limit}{}", hits.unwrap_or_default())
}

/// Prints aligned columns, or nothing if there are no rows.
fn table<const N: usize>(titles: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Result<()> {
    Ok(table_lines(titles, rows).iter().try_for_each(|line| say!("{line}"))?)
}

/// An empty line and aligned columns, or nothing if there are no rows.
pub fn table_lines<const N: usize>(
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Vec<String> {
    let rows = rows.map(|row| row.map(|text| printable(&text)));
    let rows: Vec<_> = std::iter::once(titles.map(String::from)).chain(rows).collect();
    if rows.len() == 1 {
        return Vec::new();
    }
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(80)
    });
    let lines = rows.iter().map(|row| {
        let line = row.iter().zip(widths).map(|(text, width)| format!("{text:width$}  "));
        line.collect::<String>().trim_end().to_owned()
    });
    std::iter::once(String::new()).chain(lines).collect()
}
