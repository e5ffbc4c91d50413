//! The daemon's figures in Prometheus's text format, over HTTP.

mod families;

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use byway::Status;
use byway_kernel_shim::Observer;
use byway_os::socket::SocketName;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus::TextEncoder;
use tokio::io::{AsyncRead, AsyncWrite};

/// The most that are answered at once, so that scrapers cannot use up the daemon's descriptors.
const CONNECTIONS: usize = 4;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// Prometheus's own default for a whole scrape.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);

/// Where to offer them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl Address {
    /// A port with no host is on the loopback interface.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let advice = || "write a port, HOST:PORT, or the path of a UNIX socket".to_owned();
        if let Ok(port) = text.trim_start_matches(':').parse() {
            Ok(Self::Tcp((Ipv4Addr::LOCALHOST, port).into()))
        } else if text.contains("://") || text.bytes().all(|byte| byte.is_ascii_digit()) {
            Err(advice())
        } else if text.contains('/') || !text.contains(':') {
            Ok(Self::Unix(text.into()))
        } else {
            text.to_socket_addrs()
                .ok()
                .and_then(|mut all| all.next())
                .map(Self::Tcp)
                .ok_or_else(advice)
        }
    }
}

/// Answers scrapes until the process ends. Dropping it removes its UNIX socket.
pub struct Server {
    _name: Option<SocketName>,
}

enum Listener {
    Tcp(tokio::net::TcpListener),
    Unix(tokio::net::UnixListener),
}

impl Server {
    pub fn start(address: Address, observer: Observer) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let entered = runtime.enter();
        let (listener, server) = match address {
            Address::Tcp(address) => {
                let listener = TcpListener::bind(address);
                let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
                tracing::info!("metrics at http://{}/metrics", listener.local_addr()?);
                listener.set_nonblocking(true)?;
                (Listener::Tcp(listener.try_into()?), Self { _name: None })
            }
            Address::Unix(path) => {
                let listener = byway_os::socket::listen(&path, 0o666);
                let listener = listener.with_context(|| format!("cannot listen on {path:?}"))?;
                listener.set_nonblocking(true)?;
                (
                    Listener::Unix(listener.try_into()?),
                    Self { _name: Some(SocketName::new(&path)?) },
                )
            }
        };
        drop(entered);
        for shared in std::iter::repeat_n(Arc::new((listener, observer)), CONNECTIONS) {
            runtime.spawn(async move {
                loop {
                    if shared.0.answer_next(&shared.1).await.is_err() {
                        // Out of descriptors or memory, until some client leaves.
                        tokio::time::sleep(Duration::from_millis(20)).await;
                    }
                }
            });
        }
        let thread = std::thread::Builder::new().name("byway-metrics".into());
        thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(server)
    }
}

impl Listener {
    async fn answer_next(&self, observer: &Observer) -> io::Result<()> {
        match self {
            Self::Tcp(listener) => {
                answer(listener.accept().await?.0, || observer.anonymous()).await
            }
            Self::Unix(listener) => {
                let peer = listener.accept().await?.0.into_std()?;
                let socket = tokio::net::UnixStream::from_std(peer.try_clone()?)?;
                answer(socket, || observer.status_for(&peer)).await
            }
        }
        Ok(())
    }
}

/// Answers one request. A failure concerns that scraper alone.
async fn answer(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    status: impl Fn() -> io::Result<Status>,
) {
    let service = service_fn(|request| std::future::ready(respond(&request, &status)));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIMEOUT)
        .keep_alive(false)
        .half_close(true)
        .serve_connection(TokioIo::new(socket), service);
    let _ = tokio::time::timeout(SCRAPE_TIMEOUT, connection).await;
}

fn respond<B>(
    request: &Request<B>,
    status: impl Fn() -> io::Result<Status>,
) -> Result<Response<String>> {
    let response = Response::builder().header(CONTENT_TYPE, prometheus::TEXT_FORMAT);
    if request.method() != Method::GET || !matches!(request.uri().path(), "/" | "/metrics") {
        return Ok(response.status(StatusCode::NOT_FOUND).body("GET /metrics\n".into())?);
    }
    Ok(response.body(TextEncoder::new().encode_to_string(&families::of(&status()?))?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_port_is_on_the_loopback_interface() {
        for text in ["9464", ":9464", "127.0.0.1:9464"] {
            assert_eq!(Address::parse(text), Ok(Address::Tcp(([127, 0, 0, 1], 9464).into())));
        }
        assert_eq!(Address::parse("my dir/m.sock"), Ok(Address::Unix("my dir/m.sock".into())));
        for text in ["", "99999", "127.0.0.1:x", "http://127.0.0.1:9464/"] {
            assert!(Address::parse(text).is_err(), "{text}");
        }
    }
}
