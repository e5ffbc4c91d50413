//! `byway status`.

use anyhow::Result;

use crate::daemon::Socket;
use crate::{printable, size};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    socket: Socket,
}

pub fn run(args: Args) -> Result<()> {
    let mut status = args.socket.connect()?.status()?;
    if args.json {
        return Ok(say!("{}", serde_json::to_string_pretty(&status)?)?);
    }
    let (direct, kernel) = (status.direct_ops, status.kernel_ops);
    say!("Daemon {}: {direct} direct operations, {kernel} through the kernel", status.pid)?;
    let volumes = status.volumes.into_iter().map(|volume| {
        let state = match volume.unsupported {
            Some(why) => format!("kernel route only: {why}"),
            None => if volume.paused { "paused" } else { "serving" }.into(),
        };
        [volume.dir, volume.file_system, volume.medium, state]
    });
    table(["VOLUME", "TYPE", "MEDIUM", "STATE"], volumes)?;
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

/// Prints aligned columns, or nothing if there are no rows.
fn table<const N: usize>(titles: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Result<()> {
    let rows = rows.map(|row| row.map(|text| printable(&text)));
    let rows: Vec<_> = std::iter::once(titles.map(String::from)).chain(rows).collect();
    if rows.len() == 1 {
        return Ok(());
    }
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(80)
    });
    say!("")?;
    for row in rows {
        let line = row.iter().zip(widths).map(|(text, width)| format!("{text:width$}  "));
        say!("{}", line.collect::<String>().trim_end())?;
    }
    Ok(())
}
