//! A tokio service that hands out blocks of a file, and 32 clients that ask for all of them at once.
//!
//! `cargo run --release -p byway --features tokio --example service -- FILE`

use std::io;
use std::sync::Arc;

use byway::tokio::File;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::task::JoinSet;

const BLOCK: usize = 4096;
const CLIENTS: usize = 32;

/// Answers each offset with a length and the bytes there.
async fn serve(file: Arc<File>, mut socket: UnixStream) -> io::Result<()> {
    let mut block = [0; BLOCK];
    while let Ok(offset) = socket.read_u64().await {
        let len = file.read_at(&mut block, offset).await?;
        socket.write_u64(len as u64).await?;
        socket.write_all(&block[..len]).await?;
    }
    Ok(())
}

/// Fetches every 32nd block from `first` on, and counts the bytes.
async fn fetch(mut socket: UnixStream, first: usize, size: u64) -> io::Result<usize> {
    let (mut block, mut total) = ([0; BLOCK], 0);
    for offset in ((first * BLOCK) as u64..size).step_by(CLIENTS * BLOCK) {
        socket.write_u64(offset).await?;
        let len = socket.read_u64().await? as usize;
        total += socket.read_exact(&mut block[..len]).await?;
    }
    Ok(total)
}

#[tokio::main]
async fn main() -> io::Result<()> {
    let path =
        std::env::args_os().nth(1).ok_or_else(|| io::Error::other("name a file to serve"))?;
    let file = Arc::new(File::open(&byway::Runtime::new()?, path).await?);
    let (size, mut clients) = (file.metadata().await?.len(), JoinSet::new());
    for client in 0..CLIENTS {
        let (near, far) = UnixStream::pair()?;
        tokio::spawn(serve(Arc::clone(&file), near));
        clients.spawn(fetch(far, client, size));
    }
    let total = clients.join_all().await.into_iter().sum::<io::Result<usize>>()?;
    println!("served {total} bytes to {CLIENTS} clients; route: {}", file.route().await?);
    Ok(())
}
