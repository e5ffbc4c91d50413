//! A disk that remembers every write and flush, and misbehaves on request.
//!
//! It is one FUSE file under a loop device, so the kernel's writes and the emulated device's pass
//! through the same log. From that log it rebuilds what a drive with a volatile cache might hold
//! had the power failed at any point.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use fuser::{
    Errno, FileAttr, FileHandle, FileType, FopenFlags, INodeNo, LockOwner, OpenFlags, ReplyAttr,
    ReplyData, ReplyEmpty, ReplyOpen, ReplyWrite, Request, WriteFlags,
};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use rustix::process::Signal;
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::{Channel, Child, Spec, Volume, Who, need_root, roles, run, scratch, skip, sys};

roles![serve];

const SECTOR: usize = 512;

/// Misbehaviour. Reads and writes are picked by their data: any sector that is all `marker`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Fault {
    FailReads {
        marker: u8,
    },
    FailWrites {
        marker: u8,
    },
    FailFlushes,
    /// The writes land late, and other requests overtake them.
    DelayWrites {
        marker: u8,
        by: Duration,
    },
}

#[derive(Serialize, Deserialize)]
enum Order {
    Progress,
    Inject(Option<Fault>),
    CutPower { at: usize, seed: u64, onto: PathBuf },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Progress {
    /// Writes and flushes so far.
    pub position: usize,
    /// Requests that a fault has struck so far.
    pub struck: usize,
    /// Writes that are held up now.
    pub delayed: usize,
}

pub struct Recorder {
    spec: Spec,
    server: Child,
    home: TempDir,
}

impl Recorder {
    /// Starts a disk that holds an empty file system, described by a `spec` that is on disk. No
    /// other volume may be mounted yet.
    pub fn start(spec: Spec) -> Result<Self> {
        need_root()?;
        if !Path::new("/dev/fuse").exists() {
            return skip("this kernel has no FUSE");
        }
        let home = TempDir::new_in(scratch())?;
        mount("tmpfs", home.path(), "tmpfs", MountFlags::empty(), None)?;
        let path = |name| home.path().join(name);
        spec.format_image(&path("live"))?;
        copy_sparse(&path("live"), &path("formatted"))?;
        fs::write(path("disk"), "")?;
        let mut server = Child::spawn(serve, Who::Same, Path::new(""))?;
        server.send(&(path("live"), path("disk")))?;
        server.recv::<()>()?;
        // Older kernels size a loop device by the cached attributes, so have those fetched.
        fs::metadata(path("disk"))?;
        Ok(Self { spec, server, home })
    }

    /// The FUSE file.
    pub fn disk(&self) -> PathBuf {
        self.home.path().join("disk")
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        self.server.signal(signal)
    }

    /// Mounts the recorded disk.
    pub fn mount(&self) -> Result<Volume> {
        self.spec.clone().mount_image(&self.disk())
    }

    fn order(&mut self, order: Order) -> Result<Progress> {
        self.server.send(&order)?;
        self.server.recv()
    }

    pub fn progress(&mut self) -> Result<Progress> {
        self.order(Order::Progress)
    }

    pub fn inject(&mut self, fault: Fault) -> Result<Progress> {
        self.order(Order::Inject(Some(fault)))
    }

    pub fn heal(&mut self) -> Result<Progress> {
        self.order(Order::Inject(None))
    }

    /// Mounts what the disk holds if the power fails at position `at`. Of the writes since the last
    /// flush, `seed` picks which are lost or torn and their order; with seed 0 all are lost.
    pub fn after_power_cut(&mut self, at: usize, seed: u64) -> Result<Volume> {
        let image = self.home.path().join("cut");
        copy_sparse(&self.home.path().join("formatted"), &image)?;
        let onto = image.clone();
        self.order(Order::CutPower { at, seed, onto })?;
        self.spec.clone().cached().mount_image(&image)
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        let _ = unmount(self.home.path(), UnmountFlags::DETACH);
    }
}

fn copy_sparse(from: &Path, to: &Path) -> Result<()> {
    let options = ["--sparse=always", "--remove-destination"];
    run(Command::new("cp").args(options).args([from, to])).map(drop)
}

enum Event {
    Write { offset: u64, data: Vec<u8> },
    Flush,
}

struct State {
    image: File,
    log: Vec<Event>,
    fault: Option<Fault>,
    struck: usize,
    delayed: usize,
}

impl State {
    fn strikes(&mut self, data: &[u8], marker: u8) -> bool {
        let marked = data.chunks(SECTOR).any(|sector| sector == [marker; SECTOR]);
        self.struck += usize::from(marked);
        marked
    }

    fn write(&mut self, offset: u64, data: Vec<u8>, reply: ReplyWrite) {
        self.image.write_all_at(&data, offset).expect("room in RAM");
        reply.written(data.len() as u32);
        self.log.push(Event::Write { offset, data });
    }

    fn cut_power(&self, at: usize, seed: u64, image: &File) -> Result<()> {
        let log = &self.log[..at];
        let flushed = log.iter().rposition(|event| matches!(event, Event::Flush));
        let (durable, volatile) = log.split_at(flushed.unwrap_or(0));
        for (offset, data) in writes(durable) {
            image.write_all_at(data, offset)?;
        }
        if seed == 0 {
            return Ok(());
        }
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut volatile: Vec<_> = writes(volatile).collect();
        rng.shuffle(&mut volatile);
        for (offset, data) in volatile {
            let chance = rng.choice([0.0, 0.5, 1.0]).expect("three choices");
            for (offset, sector) in (offset..).step_by(SECTOR).zip(data.chunks(SECTOR)) {
                if rng.f32() < chance {
                    image.write_all_at(sector, offset)?;
                }
            }
        }
        Ok(())
    }
}

fn writes(events: &[Event]) -> impl Iterator<Item = (u64, &[u8])> {
    events.iter().filter_map(|event| match event {
        Event::Write { offset, data } => Some((*offset, &data[..])),
        Event::Flush => None,
    })
}

#[derive(Clone)]
struct Disk(Arc<Mutex<State>>);

impl Disk {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("the recorder has not panicked")
    }
}

impl fuser::Filesystem for Disk {
    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let size = self.state().image.metadata().expect("an open file").len();
        let attributes = FileAttr {
            ino,
            size,
            blocks: size / SECTOR as u64,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind: FileType::RegularFile,
            perm: 0o600,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        };
        reply.attr(&Duration::from_secs(3600), &attributes);
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let uncached = FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES;
        reply.opened(FileHandle(0), uncached);
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let mut state = self.state();
        let mut data = vec![0; size as usize];
        let count = state.image.read_at(&mut data, offset).expect("a file in RAM");
        let fault = state.fault;
        match fault {
            Some(Fault::FailReads { marker }) if state.strikes(&data, marker) => {
                reply.error(Errno::EIO)
            }
            _ => reply.data(&data[..count]),
        }
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let mut state = self.state();
        let fault = state.fault;
        match fault {
            Some(Fault::FailWrites { marker }) if state.strikes(data, marker) => {
                reply.error(Errno::EIO)
            }
            Some(Fault::DelayWrites { marker, by }) if state.strikes(data, marker) => {
                let (disk, data) = (self.clone(), data.to_vec());
                state.delayed += 1;
                thread::spawn(move || {
                    thread::sleep(by);
                    let mut state = disk.state();
                    state.delayed -= 1;
                    state.write(offset, data, reply);
                });
            }
            _ => state.write(offset, data.to_vec(), reply),
        }
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        let mut state = self.state();
        if let Some(Fault::FailFlushes) = state.fault {
            state.struck += 1;
            return reply.error(Errno::EIO);
        }
        state.log.push(Event::Flush);
        reply.ok();
    }
}

fn serve(parent: &mut Channel) -> Result<()> {
    let (image, mount_point): (PathBuf, PathBuf) = parent.recv()?;
    let disk = Disk(Arc::new(Mutex::new(State {
        image: File::options().read(true).write(true).open(image)?,
        log: Vec::new(),
        fault: None,
        struck: 0,
        delayed: 0,
    })));
    let session = fuser::Session::new(disk.clone(), mount_point, &fuser::Config::default())?;
    // Were this the last process to leave the test's namespace, it would unmount the volume and
    // wait for ever on its own answers.
    sys::unshare(UnshareFlags::NEWNS)?;
    let _session = session.spawn()?;
    parent.send(&())?;
    while let Ok(order) = parent.recv() {
        let mut state = disk.state();
        match order {
            Order::Progress => {}
            Order::Inject(fault) => state.fault = fault,
            Order::CutPower { at, seed, onto } => {
                state.cut_power(at, seed, &File::options().write(true).open(onto)?)?;
            }
        }
        let (position, struck, delayed) = (state.log.len(), state.struck, state.delayed);
        parent.send(&Progress { position, struck, delayed })?;
    }
    Ok(())
}
