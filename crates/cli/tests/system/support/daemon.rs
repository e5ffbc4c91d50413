//! `byway serve` as a child process, and the usual trio of volume, daemon and runtime.

use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use byway::{File, Route, Runtime};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use super::{Api, Client, Spec, Volume, Who, byway, eventually, ext4, runner, scratch};

/// The suites that are about the device's own reads, which the read cache would spare it.
const UNCACHED: [&str; 7] =
    ["asynchronous::", "chains::", "extents::", "faults::", "guest::", "overhead::", "tenants::"];

/// A daemon on a socket of its own, killed when dropped.
pub struct Daemon {
    socket: PathBuf,
    arguments: Vec<OsString>,
    process: Option<process::Child>,
}

impl Daemon {
    pub fn serve(volume: &Volume) -> Result<Self> {
        match env::var_os("BYWAY_TEST_SOCKET") {
            Some(socket) if volume.is_given() => {
                Ok(Self { socket: socket.into(), arguments: Vec::new(), process: None })
            }
            _ => Self::serve_with(&[volume.dir()], &[]),
        }
    }

    /// Serves `dirs`, with more `options` on the command line. Test files are open to every user, so
    /// it adds `--trust-users`.
    pub fn serve_with(dirs: &[&Path], options: &[&str]) -> Result<Self> {
        let is_uncached = UNCACHED.iter().any(|suite| runner::test_name().starts_with(suite));
        let more = &["--trust-users", "--cache-size=0"][..1 + usize::from(is_uncached)];
        Self::serve_exactly(dirs, &[options, more].concat())
    }

    /// Serves `dirs`, with `options` and no others.
    pub fn serve_exactly(dirs: &[&Path], options: &[&str]) -> Result<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let folder = scratch().join(format!("run{}", COUNT.fetch_add(1, Ordering::Relaxed)));
        fs::create_dir(&folder)?;
        let dirs = dirs.iter().map(OsString::from);
        let mut daemon = Self {
            socket: folder.join("byway.sock"),
            arguments: dirs.chain(options.iter().map(OsString::from)).collect(),
            process: None,
        };
        daemon.start()?;
        Ok(daemon)
    }

    /// Starts the daemon after [`kill`](Self::kill) or [`stop`](Self::stop), and waits for it to listen.
    pub fn start(&mut self) -> Result<()> {
        let mut command = byway();
        command.arg("serve").args(&self.arguments);
        command.arg("--socket").arg(&self.socket);
        let process = self.process.insert(command.stdin(Stdio::null()).spawn()?);
        eventually("the daemon listens", || match process.try_wait()? {
            Some(status) => bail!("the daemon ended: {status}"),
            None => Ok(UnixStream::connect(&self.socket).is_ok()),
        })
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// Whether the test started this daemon, and so may end it.
    pub fn is_ours(&self) -> bool {
        !self.arguments.is_empty()
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("the daemon runs").id()
    }

    pub fn connect(&self) -> Result<Runtime> {
        Ok(Runtime::connect(&self.socket)?)
    }

    /// The `byway` command, pointed at this daemon.
    pub fn command(&self) -> Command {
        let mut command = byway();
        command.env("BYWAY_SOCKET", &self.socket);
        command
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        let process = self.process.as_ref().context("the daemon is not running")?;
        let pid = Pid::from_child(process);
        kill_process(pid, signal)?;
        if signal == Signal::STOP {
            let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            waitid(WaitId::Pid(pid), options)?;
        }
        Ok(())
    }

    /// Ends the daemon with SIGKILL.
    pub fn kill(&mut self) -> Result<()> {
        self.end(Signal::KILL).map(drop)
    }

    /// Ends the daemon as for an upgrade. It must exit with success.
    pub fn stop(&mut self) -> Result<()> {
        let status = self.end(Signal::TERM)?;
        ensure!(status.success(), "the daemon ended badly: {status}");
        Ok(())
    }

    /// Kills the daemon and starts another on the same socket.
    pub fn restart(&mut self) -> Result<()> {
        self.kill()?;
        self.start()
    }

    fn end(&mut self, signal: Signal) -> Result<process::ExitStatus> {
        self.signal(signal)?;
        Ok(self.process.take().expect("just signalled").wait()?)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // Clients outlive a daemon without noticing, so its crash would otherwise pass for success.
        let ended = self.process.as_mut().and_then(|p| p.try_wait().ok()?);
        let _ = self.kill();
        if let (Some(status), false) = (ended, std::thread::panicking()) {
            panic!("the daemon ended by itself: {status}");
        }
    }
}

/// A volume, a daemon that serves it, and a runtime connected to that.
pub struct Rig {
    pub rt: Runtime,
    pub daemon: Daemon,
    pub volume: Volume,
}

impl Rig {
    /// On a small RAM-backed ext4 volume.
    pub fn new() -> Result<Self> {
        Self::on(ext4())
    }

    pub fn on(spec: Spec) -> Result<Self> {
        Self::serve(spec.mount()?)
    }

    pub fn serve(volume: Volume) -> Result<Self> {
        let daemon = Daemon::serve(&volume)?;
        let rt = daemon.connect()?;
        Ok(Self { rt, daemon, volume })
    }

    /// Opens a file for reading and writing, on whichever route it gets.
    pub fn open(&self, path: &Path) -> Result<File> {
        let file = self.rt.options().read(true).write(true).open(path);
        file.with_context(|| format!("opening {}", path.display()))
    }

    /// Opens a file for reading and writing, and waits for the direct route.
    pub fn direct(&self, path: &Path) -> Result<File> {
        let file = self.open(path)?;
        await_direct(&file)?;
        Ok(file)
    }

    /// Another process that uses Byway.
    pub fn client(&self, who: Who) -> Result<Client> {
        Client::spawn(Api::Byway, who, self.daemon.socket())
    }

    /// Another process that does not.
    pub fn outsider(&self, who: Who) -> Result<Client> {
        Client::spawn(Api::Std, who, self.daemon.socket())
    }

    /// Runs `action`, and fails unless the daemon served it wholly on the direct route.
    pub fn directly<T>(&self, action: impl FnOnce() -> Result<T>) -> Result<T> {
        let before = self.rt.status()?;
        let value = action()?;
        let after = self.rt.status()?;
        let direct = after.direct_ops - before.direct_ops;
        let kernel = after.kernel_ops - before.kernel_ops;
        ensure!(direct > 0 && kernel == 0, "{direct} direct and {kernel} kernel operations");
        Ok(value)
    }

    /// Ends the daemon, unmounts the volume and checks its file system.
    pub fn check(self) -> Result<Volume> {
        let Self { rt, daemon, mut volume } = self;
        drop((rt, daemon));
        volume.check()?;
        Ok(volume)
    }
}

pub fn await_direct(file: &File) -> Result<()> {
    eventually("the file is direct", || Ok(file.route().is_direct()))
        .with_context(|| format!("route: {}", file.route()))
}

/// Waits for the kernel route, and returns the reason as the user reads it.
pub fn await_kernel(file: &File) -> Result<String> {
    let mut route = Route::Direct;
    eventually("the file is on the kernel route", || {
        route = file.route();
        Ok(!route.is_direct())
    })?;
    Ok(route.to_string())
}
