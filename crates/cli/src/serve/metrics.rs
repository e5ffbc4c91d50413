//! The daemon's figures in Prometheus's text format, over HTTP.

use std::fmt::Write as _;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use byway::{Status, Traffic};
use byway_kernel_shim::Observer;

const PATIENCE: Duration = Duration::from_secs(2);
const MAX_REQUEST: usize = 16 << 10;
const THREADS: usize = 4;
/// The histograms' bounds are the powers of two of nanoseconds in this range: 512 ns to 4 s.
const BOUNDS: std::ops::RangeInclusive<u32> = 9..=32;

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
pub struct Server(Option<PathBuf>);

impl Server {
    pub fn start(address: Address, observer: Observer) -> Result<Self> {
        let (listener, server): (OwnedFd, _) = match address {
            Address::Tcp(address) => {
                let listener = TcpListener::bind(address);
                let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
                tracing::info!("metrics at http://{}/metrics", listener.local_addr()?);
                (listener.into(), Self(None))
            }
            Address::Unix(path) => {
                let listener = byway_nvme::socket::listen(&path, 0o666);
                (
                    listener.with_context(|| format!("cannot listen on {path:?}"))?.into(),
                    Self(Some(path)),
                )
            }
        };
        let knows_peers = server.0.is_some();
        for shared in std::iter::repeat_n(Arc::new((listener, observer)), THREADS) {
            std::thread::Builder::new().name("byway-metrics".into()).spawn(move || {
                loop {
                    let (listener, observer) = &*shared;
                    match rustix::net::accept_with(listener, rustix::net::SocketFlags::CLOEXEC) {
                        // Only calls that any stream socket takes are made on it.
                        Ok(socket) => drop(answer(socket.into(), observer, knows_peers)),
                        Err(_) => std::thread::sleep(Duration::from_millis(20)),
                    }
                }
            })?;
        }
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.iter().for_each(|path| drop(std::fs::remove_file(path)));
    }
}

fn answer(mut socket: UnixStream, observer: &Observer, knows_peer: bool) -> io::Result<()> {
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    let (start, mut bytes, mut len) = (Instant::now(), [0; MAX_REQUEST], 0);
    let is_scrape = loop {
        let read = socket.read(&mut bytes[len..])?;
        len += read;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(&bytes[..len]).map_err(io::Error::other)?.is_complete() {
            let path = request.path.and_then(|path| path.split('?').next());
            break request.method == Some("GET") && matches!(path, Some("/" | "/metrics"));
        } else if read == 0 || start.elapsed() > PATIENCE {
            return Ok(());
        }
    };
    let (code, body) = if is_scrape {
        let status =
            if knows_peer { observer.status_for(&socket)? } else { observer.anonymous()? };
        ("200 OK", render(&status))
    } else {
        ("404 Not Found", "GET /metrics\n".into())
    };
    let head = format!(
        "HTTP/1.1 {code}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    socket.write_all((head + &body).as_bytes())
}

fn label(name: &str, value: impl ToString) -> String {
    let value = value.to_string().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!("{name}=\"{value}\"")
}

fn render(status: &Status) -> String {
    let mut text = Text::default();
    text.family("byway_ops_total", "counter", "Commands since the daemon started.");
    text.sample("", &label("route", "direct"), status.direct_ops);
    text.sample("", &label("route", "kernel"), status.kernel_ops);
    let tenants = status.tenants.iter().map(|it| (label("tenant", &it.name), &it.traffic));
    text.traffic("tenant", &tenants.collect::<Vec<_>>());
    let clients = status.clients.iter().map(|it| {
        let labels = [label("tenant", &it.tenant), label("pid", it.pid), label("client", it.id)];
        (labels.join(","), &it.traffic)
    });
    text.traffic("client", &clients.collect::<Vec<_>>());
    let files = status.files.iter().map(|it| {
        // Deleted files can have the same path.
        ([label("path", &it.path), label("inode", it.inode)].join(","), &it.traffic)
    });
    let files: Vec<_> = files.collect();
    text.traffic("file", &files);
    text.family("byway_file_direct", "gauge", "Whether the file is on the direct route.");
    for ((labels, _), file) in files.iter().zip(&status.files) {
        text.sample("", labels, u8::from(file.route.is_direct()));
    }
    text.body
}

#[derive(Default)]
struct Text {
    body: String,
    family: String,
}

impl Text {
    fn family(&mut self, name: &str, kind: &str, help: &str) {
        self.family = name.into();
        let _ = writeln!(self.body, "# HELP {name} {help}\n# TYPE {name} {kind}");
    }

    fn sample(&mut self, suffix: &str, labels: &str, value: impl std::fmt::Display) {
        let _ = writeln!(self.body, "{}{suffix}{{{labels}}} {value}", self.family);
    }

    fn traffic(&mut self, subject: &str, series: &[(String, &Traffic)]) {
        type Counter = (&'static str, &'static str, [&'static str; 2], fn(&Traffic) -> [u64; 2]);
        let directions = ["direction=\"read\"", "direction=\"write\""];
        let counters: [Counter; 3] = [
            ("ops", "Commands.", ["route=\"direct\"", "route=\"kernel\""], |it| {
                [it.direct_ops, it.kernel_ops]
            }),
            ("transfers", "Reads and writes.", directions, |it| [it.reads, it.writes]),
            ("bytes", "Bytes moved.", directions, |it| [it.read_bytes, it.written_bytes]),
        ];
        for (name, help, kinds, values) in counters {
            self.family(&format!("byway_{subject}_{name}_total"), "counter", help);
            for (labels, traffic) in series {
                for (kind, value) in kinds.iter().zip(values(traffic)) {
                    self.sample("", &format!("{labels},{kind}"), value);
                }
            }
        }
        let help = "Time in the device, estimated from a sample of commands.";
        self.family(&format!("byway_{subject}_latency_seconds"), "histogram", help);
        for (labels, traffic) in series {
            let buckets = &traffic.latency.0;
            let within = |ns: u64| buckets.range(..=ns).map(|(_, count)| count).sum::<u64>();
            for ns in BOUNDS.map(|power| 1u64 << power) {
                self.sample("_bucket", &format!("{labels},le=\"{}\"", ns as f64 / 1e9), within(ns));
            }
            self.sample("_bucket", &format!("{labels},le=\"+Inf\""), within(u64::MAX));
            let sum = buckets.iter().fold(0.0, |sum, (ns, count)| sum + *ns as f64 * *count as f64);
            self.sample("_sum", labels, sum / 1e9);
            self.sample("_count", labels, within(u64::MAX));
        }
    }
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
