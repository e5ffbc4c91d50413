//! NBD URIs, and connecting to the server that one names.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::TIMEOUT;
use crate::function::refused;

const DEFAULT_PORT: u16 = 10809;

#[derive(PartialEq)]
pub(crate) enum Server {
    Unix(PathBuf),
    /// `HOST:PORT`.
    Tcp(String),
}

pub(crate) struct Uri {
    pub server: Server,
    pub export: String,
}

impl Uri {
    pub fn parse(uri: &str) -> io::Result<Self> {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let unix = uri.strip_prefix("nbd+unix://").and_then(|rest| rest.split_once("?socket="));
        let (server, export) = if let Some((export, path)) = unix {
            (Server::Unix(decode(path).into()), export.strip_prefix('/').unwrap_or(export))
        } else if let Some(rest) = uri.strip_prefix("nbd://") {
            let (host, export) = rest.split_once('/').unwrap_or((rest, ""));
            let has_port = host.rsplit_once(':').is_some_and(|(_, port)| !port.ends_with(']'));
            (
                Server::Tcp(if has_port { host.into() } else { format!("{host}:{DEFAULT_PORT}") }),
                export,
            )
        } else {
            return Err(refused(
                "expected nbd://HOST[:PORT][/EXPORT] or nbd+unix:///[EXPORT]?socket=PATH; for TLS, use a tunnel",
            ));
        };
        Ok(Self { server, export: decode(export) })
    }

    /// A spelling of `uri` that means the same in any working directory.
    pub fn absolute(uri: &str) -> io::Result<String> {
        const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
        match (Self::parse(uri)?.server, uri.split_once("?socket=")) {
            (Server::Unix(path), Some((start, _))) if path.is_relative() => {
                let path = std::path::absolute(path)?;
                let path =
                    path.to_str().ok_or_else(|| refused("the socket's path is not UTF-8"))?;
                Ok(format!("{start}?socket={}", utf8_percent_encode(path, ESCAPED)))
            }
            _ => Ok(uri.into()),
        }
    }

    pub fn connect(&self) -> io::Result<OwnedFd> {
        let socket = match &self.server {
            Server::Unix(path) => UnixStream::connect(path).map(OwnedFd::from),
            Server::Tcp(server) => connect_tcp(server).map(OwnedFd::from),
        };
        socket.map_err(|error| {
            let remedy = "start it, with --persistent if it is qemu-nbd";
            io::Error::new(error.kind(), format!("cannot reach the NBD server: {error}; {remedy}"))
        })
    }
}

fn connect_tcp(server: &str) -> io::Result<TcpStream> {
    let mut stream = Err(io::ErrorKind::HostUnreachable.into());
    for address in server.to_socket_addrs()? {
        stream = stream.or_else(|_| TcpStream::connect_timeout(&address, TIMEOUT));
    }
    stream.and_then(|stream| stream.set_nodelay(true).map(|()| stream))
}
