//! An NVMe host that does what it is told, right or wrong, and `byway disk serve` to point it at.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use byway_client::host::{Connection, iova};
use byway_nvme::memory::{SharedMemory, Span};
use byway_nvme::registers::{self as reg, Stride};
use byway_nvme::spec::{Command, Completion, PAGE, Status, admin, nvm};
use byway_nvme::vendor::Handle;
use byway_nvme::vfio_user as wire;
use byway_nvme::vfio_user::IntoBytes;
use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Pid, Signal, kill_process};

use super::{Daemon, eventually, patience, scratch};

/// A running `byway disk serve`, killed when dropped.
pub struct ServedDisk {
    pub socket: PathBuf,
    process: process::Child,
}

impl ServedDisk {
    /// Serves `file` in a new folder, with more `options` on the command line.
    pub fn start(daemon: &Daemon, file: &Path, options: &[&str]) -> Result<Self> {
        let folder = tempfile::tempdir_in(scratch())?.keep();
        Self::run(daemon.command(), file, &folder.join("cntrl"), options)
    }

    /// `byway` is the command, as yet without arguments.
    pub fn run(
        mut byway: process::Command,
        file: &Path,
        socket: &Path,
        options: &[impl AsRef<OsStr>],
    ) -> Result<Self> {
        byway.args(["disk", "serve"]).arg(file).arg("--listen").arg(socket).args(options);
        let mut disk = Self { socket: socket.into(), process: byway.stdin(Stdio::null()).spawn()? };
        eventually("the disk is served", || match disk.process.try_wait()? {
            Some(status) => bail!("the command ended: {status}"),
            None => Ok(UnixStream::connect(socket).is_ok()),
        })?;
        Ok(disk)
    }

    /// A host that maps the doorbells, as SPDK does.
    pub fn host(&self) -> Result<Host> {
        Host::new(UnixStream::connect(&self.socket)?, false)
    }

    /// A host that rings by message, as a virtual machine does.
    pub fn guest(&self) -> Result<Host> {
        Host::new(UnixStream::connect(&self.socket)?, true)
    }

    pub fn stop(&mut self) -> Result<process::ExitStatus> {
        kill_process(Pid::from_child(&self.process), Signal::TERM)?;
        Ok(self.process.wait()?)
    }
}

impl Drop for ServedDisk {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// A queue pair, which counts nothing and so refuses nothing.
pub struct Pair {
    pub id: u16,
    pub entries: u32,
    sq: Span,
    cq: Span,
    tail: u32,
    /// Completions taken so far.
    taken: u32,
    next_cid: u16,
}

impl Pair {
    pub fn new(id: u16, entries: u32, sq: Span, cq: Span) -> Self {
        Self { id, entries, sq, cq, tail: 0, taken: 0, next_cid: 0 }
    }

    /// Writes a command, and returns the identifier that it gave it. No doorbell is rung.
    pub fn push(&mut self, command: Command) -> u16 {
        self.next_cid = self.next_cid.wrapping_add(1);
        self.sq.view().write(64 * self.tail as usize, &Command { cid: self.next_cid, ..command });
        self.tail = (self.tail + 1) % self.entries;
        self.next_cid
    }

    /// Takes a completion, if there is one. No doorbell is rung.
    pub fn pop(&mut self) -> Option<Completion> {
        let at = 16 * (self.taken % self.entries) as usize;
        let is_new = self.cq.load(at + 12, Acquire) >> 16 & 1 != self.taken / self.entries % 2;
        self.taken += u32::from(is_new);
        is_new.then(|| self.cq.view().read(at))
    }

    pub fn wait(&mut self) -> Result<Completion> {
        let mut completion = None;
        eventually("a command completes", || {
            completion = (0..200).find_map(|_| self.pop().or_else(yielded));
            Ok(completion.is_some())
        })?;
        completion.context("no completion")
    }

    pub fn tail(&self) -> u32 {
        self.tail
    }

    pub fn head(&self) -> u32 {
        self.taken % self.entries
    }
}

fn yielded<T>() -> Option<T> {
    std::thread::yield_now();
    None
}

/// An enabled controller.
pub struct Host {
    pub link: Connection,
    pub admin: Option<Pair>,
    /// The file that I/O commands name by VBA; `None` on a disk.
    pub file: Option<Handle>,
    /// Shadow doorbells and event indexes, once they are configured.
    pub shadows: Option<[Span; 2]>,
    /// How many doorbell writes have gone as messages.
    pub messages: u32,
    doorbells: Option<Span>,
    stride: Stride,
    /// An address is also an IOVA, so no other memory may come to have it.
    allocated: Vec<Span>,
}

impl Host {
    pub fn new(socket: UnixStream, states_capabilities: bool) -> Result<Self> {
        socket.set_read_timeout(Some(patience(Duration::from_secs(20))))?;
        let mut link = Connection::new(socket)?;
        if states_capabilities {
            link.call(wire::VERSION, b"\0\0\x01\0{\"capabilities\":{}}\0", &[])?;
        }
        let stride = Stride::from_cap(link.read_register(reg::CAP, 8)?);
        let query = wire::RegionInfo { argsz: 64, ..Default::default() };
        let bar = link.call(wire::DEVICE_GET_REGION_INFO, query.as_bytes(), &[])?.fds.pop();
        let doorbells = bar.map(|bar| SharedMemory::map(bar, reg::DOORBELLS, PAGE)).transpose()?;
        let doorbells = doorbells.map(Span::from);
        let mut host = Self {
            link,
            admin: None,
            file: None,
            shadows: None,
            messages: 0,
            doorbells,
            stride,
            allocated: Vec::new(),
        };
        host.enable()?;
        Ok(host)
    }

    /// Memory that the device may use.
    pub fn allocate(&mut self, len: usize) -> Result<Span> {
        let memory = self.link.allocate(len)?;
        self.allocated.push(memory.clone());
        Ok(memory)
    }

    pub fn enable(&mut self) -> Result<()> {
        let (sq, cq) = (self.allocate(PAGE)?, self.allocate(PAGE)?);
        self.link.write_register(reg::AQA, 0xf_000f_u32.as_bytes())?;
        self.link.write_register(reg::ASQ, iova(&sq).as_bytes())?;
        self.link.write_register(reg::ACQ, iova(&cq).as_bytes())?;
        self.configure(reg::CC_ENTRY_SIZES | reg::CC_ENABLE)?;
        (self.admin, self.shadows) = (Some(Pair::new(0, 16, sq, cq)), None);
        ensure!(self.state()? == reg::CSTS_READY, "the controller is not ready");
        Ok(())
    }

    /// Writes CC.
    pub fn configure(&mut self, value: u32) -> Result<()> {
        Ok(self.link.write_register(reg::CC, value.as_bytes())?)
    }

    /// Reads CSTS.
    pub fn state(&mut self) -> Result<u32> {
        Ok(self.link.read_register(reg::CSTS, 4)? as u32)
    }

    pub fn ring_sq(&mut self, id: u16, tail: u32) -> Result<()> {
        self.ring(self.stride.sq_tail(id), tail)
    }

    pub fn ring_cq(&mut self, id: u16, head: u32) -> Result<()> {
        self.ring(self.stride.cq_head(id), head)
    }

    fn ring(&mut self, offset: usize, value: u32) -> Result<()> {
        if let Some([shadows, event_indexes]) = &self.shadows {
            let old = shadows.swap(offset, value, SeqCst) as u16;
            fence(SeqCst);
            let (new, event) = (value as u16, event_indexes.load(offset, Acquire) as u16);
            if new.wrapping_sub(event).wrapping_sub(1) >= new.wrapping_sub(old) {
                return Ok(());
            }
        }
        match &self.doorbells {
            Some(doorbells) => doorbells.store(offset, value, Release),
            None => {
                self.messages += 1;
                self.link.write_register(reg::DOORBELLS + offset as u64, value.as_bytes())?;
            }
        }
        Ok(())
    }

    pub fn submit(&mut self, pair: &mut Pair, command: Command) -> Result<u16> {
        let cid = pair.push(command);
        self.ring_sq(pair.id, pair.tail).map(|()| cid)
    }

    pub fn complete(&mut self, pair: &mut Pair) -> Result<Completion> {
        // The controller of a client's files looks at its admin queue only after a message.
        if pair.id == 0 && self.file.is_some() {
            self.state()?;
        }
        let completion = pair.wait()?;
        self.ring_cq(pair.id, pair.head()).map(|()| completion)
    }

    pub fn call(&mut self, pair: &mut Pair, command: Command) -> Result<Completion> {
        let (cid, completion) = (self.submit(pair, command)?, self.complete(pair)?);
        ensure!(
            (completion.cid, completion.sq_id) == (cid, pair.id),
            "{completion:?} is not {cid}"
        );
        Ok(completion)
    }

    /// Runs a command that must end with `status`.
    pub fn expect(&mut self, pair: &mut Pair, command: Command, status: Status) -> Result<u32> {
        let completion = self.call(pair, command)?;
        let got = completion.status();
        ensure!(got == status, "{got} where {status} was due, for {command:x?}");
        Ok(completion.result as u32)
    }

    pub fn with_admin<T>(
        &mut self,
        act: impl FnOnce(&mut Self, &mut Pair) -> Result<T>,
    ) -> Result<T> {
        let mut pair = self.admin.take().context("no admin queue")?;
        let result = act(self, &mut pair);
        self.admin = Some(pair);
        result
    }

    /// Runs an admin command that must end with `status`.
    pub fn admin(&mut self, command: Command, status: Status) -> Result<u32> {
        self.with_admin(|host, pair| host.expect(pair, command, status))
    }

    /// The page that an admin command returns.
    pub fn fetch(&mut self, command: Command) -> Result<Vec<u8>> {
        let page = self.link.allocate(PAGE)?;
        self.admin(Command { dptr: [iova(&page), 0], ..command }, Status::SUCCESS)?;
        self.link.unmap(&page)?;
        Ok(held(&page))
    }

    pub fn identify(&mut self, cns: u32, nsid: u32) -> Result<Vec<u8>> {
        self.fetch(Command { cdw10: cns, ..Command::new(admin::IDENTIFY, nsid) })
    }

    pub fn log(&mut self, id: u8) -> Result<Vec<u8>> {
        let cdw10 = 1023 << 16 | u32::from(id);
        self.fetch(Command { cdw10, ..Command::new(admin::GET_LOG_PAGE, u32::MAX) })
    }

    /// Makes a queue pair that interrupts on the vector of its own number.
    pub fn pair(&mut self, id: u16, entries: u32) -> Result<Pair> {
        let len = entries as usize;
        let (sq, cq) = (self.allocate(64 * len)?, self.allocate(16 * len)?);
        self.admin(Command::create_cq(id, entries, iova(&cq), Some(id)), Status::SUCCESS)?;
        self.admin(Command::create_sq(id, entries, iova(&sq), id), Status::SUCCESS)?;
        Ok(Pair::new(id, entries, sq, cq))
    }

    /// An eventfd for a vector.
    pub fn interrupt(&mut self, vector: u32) -> Result<OwnedFd> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let flags = wire::IRQ_DATA_EVENTFD | wire::IRQ_ACTION_TRIGGER;
        let set =
            wire::SetIrqs { argsz: 20, flags, index: wire::IRQ_MSIX, start: vector, count: 1 };
        self.link.call(wire::DEVICE_SET_IRQS, set.as_bytes(), &[event.as_fd()])?;
        Ok(event)
    }

    /// A standard command on blocks of the disk or the file, as yet without a buffer.
    pub fn blocks(&self, opcode: u8, block: u64, count: u32) -> Command {
        match self.file {
            Some(Handle { nsid, window }) => {
                Command::blocks(opcode, nsid, window.vba(block), count)
            }
            None => Command::blocks(opcode, 1, block, count),
        }
    }

    /// Reads `len` bytes, with 512-byte blocks.
    pub fn read(&mut self, pair: &mut Pair, offset: u64, len: usize) -> Result<Vec<u8>> {
        self.transfer(pair, nvm::READ, offset, &vec![0xEE; len])
    }

    pub fn write(&mut self, pair: &mut Pair, offset: u64, data: &[u8]) -> Result<()> {
        self.transfer(pair, nvm::WRITE, offset, data).map(drop)
    }

    fn transfer(&mut self, pair: &mut Pair, opcode: u8, at: u64, data: &[u8]) -> Result<Vec<u8>> {
        let (buffer, len) = (self.link.allocate(data.len())?, data.len() as u32);
        buffer.view().copy_from(data);
        let command = self.blocks(opcode, at / 512, len / 512).with_buffer(iova(&buffer), len);
        self.expect(pair, command, Status::SUCCESS)?;
        self.link.unmap(&buffer)?;
        Ok(held(&buffer.slice(0, data.len())))
    }
}

/// The bytes in shared memory.
pub fn held(memory: &Span) -> Vec<u8> {
    let mut bytes = vec![0; memory.view().len()];
    memory.view().copy_to(&mut bytes);
    bytes
}

/// Waits for an eventfd to be signalled, and clears it.
pub fn await_interrupt(event: &OwnedFd) -> Result<()> {
    eventually("an interrupt comes", || Ok(rustix::io::read(event, &mut [0; 8]).is_ok()))
}
