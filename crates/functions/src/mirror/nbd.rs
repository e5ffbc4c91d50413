//! An export of an NBD server as a disk.

use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nbd::client::{NbdClient, handshake};
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use crate::Function;
use crate::function::{check_range, pieces, refused};

/// A server that is silent for this long has failed.
const TIMEOUT: Duration = Duration::from_secs(10);
/// The largest request that the protocol obliges every server to take.
const MAX_REQUEST: u64 = 32 << 20;
const DEFAULT_PORT: u16 = 10809;

/// A connection to an NBD server, without TLS, that has one request in flight at a time.
pub struct Nbd {
    client: NbdClient<Socket>,
    size: u64,
    can_flush: bool,
}

/// Gathers the fields of a request into one send.
struct Socket(BufWriter<Fd>);

struct Fd(OwnedFd);

impl Write for Fd {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        Ok(rustix::net::send(&self.0, data, rustix::net::SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Socket {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        self.0.flush()?;
        Ok(rustix::io::read(&self.0.get_ref().0, buf)?)
    }
}

impl Write for Socket {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Nbd {
    /// Whether `target` is meant as an NBD URI, and not as a path.
    pub fn is_uri(target: &str) -> bool {
        target
            .split_once("://")
            .is_some_and(|(scheme, _)| scheme.starts_with("nbd") && !scheme.contains('/'))
    }

    /// Connects to `nbd://HOST[:PORT][/EXPORT]` or `nbd+unix:///[EXPORT]?socket=PATH`.
    pub fn connect(uri: &str) -> io::Result<Self> {
        let decode =
            |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        let unix = uri.strip_prefix("nbd+unix://").and_then(|rest| rest.split_once("?socket="));
        let (socket, export): (OwnedFd, _) = if let Some((export, path)) = unix {
            (UnixStream::connect(decode(path))?.into(), export.strip_prefix('/').unwrap_or(export))
        } else if let Some(rest) = uri.strip_prefix("nbd://") {
            let (server, export) = rest.split_once('/').unwrap_or((rest, ""));
            (connect_tcp(server)?.into(), export)
        } else {
            return Err(refused(
                "expected nbd://HOST[:PORT][/EXPORT] or nbd+unix:///[EXPORT]?socket=PATH",
            ));
        };
        set_socket_timeout(&socket, Timeout::Recv, Some(TIMEOUT))?;
        set_socket_timeout(&socket, Timeout::Send, Some(TIMEOUT))?;
        let mut socket = Socket(BufWriter::new(Fd(socket)));
        let export = handshake(&mut socket, decode(export).as_bytes()).map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("the NBD server did not offer that export: {error}"),
            )
        })?;
        if export.readonly {
            return Err(refused("the NBD export is read-only"));
        }
        Ok(Self {
            client: NbdClient::new(socket, &export),
            size: export.size,
            can_flush: export.send_flush,
        })
    }
}

fn connect_tcp(server: &str) -> io::Result<TcpStream> {
    let has_port = server.rsplit_once(':').is_some_and(|(_, port)| !port.ends_with(']'));
    let server = if has_port { server.to_owned() } else { format!("{server}:{DEFAULT_PORT}") };
    let mut stream = Err(io::ErrorKind::HostUnreachable.into());
    for address in server.to_socket_addrs()? {
        stream = stream.or_else(|_| TcpStream::connect_timeout(&address, TIMEOUT));
    }
    stream.and_then(|stream| stream.set_nodelay(true).map(|()| stream))
}

impl Function for Nbd {
    fn size(&self) -> u64 {
        self.size
    }

    fn read(&mut self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        check_range(self.size, offset, buf.len() as u64)?;
        self.client.seek(SeekFrom::Start(offset))?;
        pieces(offset, buf.len() as u64, MAX_REQUEST)
            .try_for_each(|piece| self.client.read_exact(&mut buf[piece.range()]))
    }

    fn write(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        check_range(self.size, offset, data.len() as u64)?;
        self.client.seek(SeekFrom::Start(offset))?;
        pieces(offset, data.len() as u64, MAX_REQUEST)
            .try_for_each(|piece| self.client.write_all(&data[piece.range()]))
    }

    fn below(&mut self) -> Option<&mut dyn Function> {
        None
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.can_flush { self.client.flush() } else { Ok(()) }
    }
}
