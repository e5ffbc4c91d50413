//! Scratch file systems on loop devices.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, ensure};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use tempfile::TempDir;

use super::{MIB, eventually, need_root, need_tool, run, scratch, skip, sys};

/// What [`Spec::patterned`] fills an image with.
const PATTERN: u8 = 0xA5;
/// The room on each side of a file system that does not fill its image. It is no multiple of 2 MiB,
/// to catch code that assumes aligned huge pages.
const MARGIN: u64 = MIB + 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fs {
    Ext4,
    Xfs,
}

#[derive(Clone, Copy, PartialEq)]
enum Placement {
    Whole,
    LoopOffset,
    Partition,
    /// Mounted by whoever runs the tests.
    Given,
}

/// A description of a volume to make.
#[derive(Clone)]
pub struct Spec {
    fs: Fs,
    size: u64,
    sector: u32,
    mkfs: Vec<String>,
    options: String,
    placement: Placement,
    on_disk: bool,
    direct_io: bool,
    patterned: bool,
}

/// 64 MiB of ext4 in RAM, with 4 KiB blocks.
pub fn ext4() -> Spec {
    Spec {
        fs: Fs::Ext4,
        size: 64 * MIB,
        sector: 512,
        mkfs: Vec::new(),
        options: String::new(),
        placement: Placement::Whole,
        on_disk: false,
        direct_io: false,
        patterned: false,
    }
}

/// The smallest XFS that its tools make, in RAM, without reflink.
pub fn xfs() -> Spec {
    Spec { fs: Fs::Xfs, size: 300 * MIB, ..ext4() }
}

pub fn ext4_on_disk() -> Spec {
    ext4().on_disk()
}

pub fn xfs_on_disk() -> Spec {
    xfs().on_disk()
}

pub fn through_the_device() -> Spec {
    ext4_on_disk().cached()
}

/// The mounted volume that `BYWAY_TEST_VOLUME` names. Tests keep to a new folder in it.
pub fn given() -> Spec {
    Spec { placement: Placement::Given, ..ext4() }
}

impl Spec {
    pub fn size(self, size: u64) -> Self {
        Self { size, ..self }
    }

    pub fn sector(self, sector: u32) -> Self {
        Self { sector, ..self }
    }

    /// More arguments for mkfs, separated by spaces.
    pub fn mkfs(mut self, arguments: &str) -> Self {
        self.mkfs.extend(arguments.split(' ').map(String::from));
        self
    }

    /// The file system's own mount options.
    pub fn options(self, options: &str) -> Self {
        Self { options: options.into(), ..self }
    }

    /// Keeps the image on disk, under a loop device that uses direct I/O.
    pub fn on_disk(self) -> Self {
        Self { on_disk: true, direct_io: true, ..self }
    }

    /// Has the loop device use the page cache, so that the daemon must go through the device.
    pub fn cached(self) -> Self {
        Self { direct_io: false, ..self }
    }

    /// Fills the image with a pattern before mkfs.
    pub fn patterned(self) -> Self {
        Self { patterned: true, ..self }
    }

    pub fn at_loop_offset(self) -> Self {
        Self { placement: Placement::LoopOffset, patterned: true, ..self }
    }

    pub fn on_partition(self) -> Self {
        Self { placement: Placement::Partition, patterned: true, ..self }
    }

    /// Makes and mounts the volume. Every user may create files in it.
    pub fn mount(self) -> Result<Volume> {
        need_root()?;
        if self.placement == Placement::Given {
            let Some(parent) = std::env::var_os("BYWAY_TEST_VOLUME") else {
                return skip("BYWAY_TEST_VOLUME is not set");
            };
            let home = TempDir::new_in(parent)?;
            fs::set_permissions(&home, Permissions::from_mode(0o1777))?;
            return Ok(Volume::at(self, home.path().into(), PathBuf::new(), home));
        }
        let home = new_home(!self.on_disk)?;
        let image = home.path().join("image");
        self.create_image(&image)?;
        let mut volume = Volume::at(self, home.path().join("mnt"), image, home);
        volume.attach()?;
        volume.spec.format(volume.device())?;
        volume.mount()?;
        Ok(volume)
    }

    /// Makes an image that holds an empty file system.
    pub fn format_image(&self, image: &Path) -> Result<()> {
        self.create_image(image)?;
        self.format(image)
    }

    /// Mounts an image that already holds a file system.
    pub fn mount_image(self, image: &Path) -> Result<Volume> {
        let home = new_home(false)?;
        let mut volume = Volume::at(self, home.path().join("mnt"), image.into(), home);
        volume.attach()?;
        volume.mount()?;
        Ok(volume)
    }

    /// Where in its image the file system lies.
    fn span(&self) -> Range<u64> {
        let start = if self.placement == Placement::Whole { 0 } else { MARGIN };
        start..start + self.size
    }

    fn create_image(&self, path: &Path) -> Result<()> {
        let len = self.span().end + self.span().start;
        let image = File::create_new(path)?;
        if self.patterned {
            let piece = vec![PATTERN; MIB as usize];
            for offset in (0..len).step_by(piece.len()) {
                image.write_all_at(&piece, offset)?;
            }
        }
        Ok(image.set_len(len)?)
    }

    fn format(&self, target: &Path) -> Result<()> {
        let names = |option: &str| self.mkfs.iter().any(|given| given.starts_with(option));
        let (program, defaults) = match self.fs {
            Fs::Ext4 => ("mkfs.ext4", "-q -F -m 0 -b 4096 -E nodiscard"),
            Fs::Xfs if names("reflink") => ("mkfs.xfs", "-q -f -K"),
            Fs::Xfs => ("mkfs.xfs", "-q -f -K -m reflink=0"),
        };
        need_tool(program)?;
        let mut command = Command::new(program);
        run(command.args(defaults.split(' ')).args(&self.mkfs).arg(target)).map(drop)
    }
}

/// A folder for an image and its mount point.
fn new_home(in_ram: bool) -> Result<TempDir> {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let name = format!("volume{}", COUNT.fetch_add(1, Ordering::Relaxed));
    let home = tempfile::Builder::new().prefix(&name).rand_bytes(0).tempdir_in(scratch())?;
    fs::set_permissions(&home, Permissions::from_mode(0o755))?;
    if in_ram {
        mount("tmpfs", home.path(), "tmpfs", MountFlags::empty(), c"mode=755")?;
    }
    fs::create_dir(home.path().join("mnt"))?;
    Ok(home)
}

/// A mounted scratch volume, removed when dropped.
pub struct Volume {
    spec: Spec,
    dir: PathBuf,
    image: PathBuf,
    /// The block device, and the descriptor that keeps its loop device attached.
    device: Option<(PathBuf, File)>,
    home: TempDir,
}

impl Volume {
    fn at(spec: Spec, dir: PathBuf, image: PathBuf, home: TempDir) -> Self {
        Self { spec, dir, image, device: None, home }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    pub fn fs(&self) -> Fs {
        self.spec.fs
    }

    pub fn image(&self) -> &Path {
        &self.image
    }

    pub fn device(&self) -> &Path {
        &self.device.as_ref().expect("a volume of our own").0
    }

    pub fn is_given(&self) -> bool {
        self.spec.placement == Placement::Given
    }

    /// Writes and syncs a new file that every user may read and write.
    pub fn file(&self, name: &str, data: &[u8]) -> Result<PathBuf> {
        let path = self.path(name);
        let file = File::create_new(&path).with_context(|| format!("creating {name}"))?;
        file.set_permissions(Permissions::from_mode(0o666))?;
        file.write_all_at(data, 0)?;
        file.sync_all()?;
        Ok(path)
    }

    /// Takes up all free space but `room`, so that blocks are reused as soon as they are freed.
    pub fn leave_free(&self, room: u64) -> Result<()> {
        if !self.is_given() {
            let space = rustix::fs::statvfs(&self.dir)?;
            let len = space.f_bavail * space.f_frsize - room;
            let ballast = File::create_new(self.path("ballast"))?;
            rustix::fs::fallocate(&ballast, rustix::fs::FallocateFlags::empty(), 0, len)?;
            ballast.sync_all()?;
        }
        Ok(())
    }

    /// Writes `marker` to new files until the volume is full, and returns them.
    pub fn fill_up(&self, marker: u8) -> Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        // Space freed a moment ago is offered only after a commit, and small writes get the last of it.
        for piece in [MIB, 4096] {
            rustix::fs::syncfs(File::open(&self.dir)?)?;
            let path = self.path(&format!("filler-{marker}-{piece}"));
            let Ok(mut file) = File::create_new(&path) else { break };
            while file.write_all(&vec![marker; piece as usize]).is_ok() {}
            file.sync_all()?;
            paths.push(path);
        }
        Ok(paths)
    }

    fn attach(&mut self) -> Result<()> {
        let spec = &self.spec;
        let image = File::options().read(true).write(true).open(&self.image)?;
        let (offset, len) = match spec.placement {
            Placement::LoopOffset => (MARGIN, spec.size),
            _ => (0, 0),
        };
        let (mut path, writer) =
            sys::attach_loop(&image, offset, len, spec.sector, spec.direct_io)?;
        // Some kernels mount no device that is open for writing.
        let handle = File::open(&path)?;
        drop(writer);
        if spec.placement == Placement::Partition {
            // Unlike a partition table, this works whichever formats the kernel can parse.
            let numbers = [1, MARGIN / 512, spec.size / 512].map(|number| number.to_string());
            run(Command::new("addpart").arg(&path).args(numbers))?;
            path.as_mut_os_string().push("p1");
            eventually("the partition appears", || Ok(path.exists()))?;
        }
        self.device = Some((path, handle));
        Ok(())
    }

    pub fn mount(&self) -> Result<()> {
        let (kind, always) = match self.spec.fs {
            Fs::Ext4 => ("ext4", "noinit_itable"),
            // Copies of one image may be mounted together.
            Fs::Xfs => ("xfs", "nouuid"),
        };
        let options = CString::new(format!("{always},{}", self.spec.options))?;
        mount(self.device(), &self.dir, kind, MountFlags::empty(), &*options)
            .with_context(|| format!("mounting {kind} with {options:?}"))?;
        Ok(fs::set_permissions(&self.dir, Permissions::from_mode(0o1777))?)
    }

    /// Unmounts, once the kernel has let go of what a dead daemon's rings held.
    pub fn unmount(&self) -> Result<()> {
        eventually("the volume is unused", || match unmount(&self.dir, UnmountFlags::empty()) {
            Err(Errno::BUSY) => Ok(false),
            other => Ok(other.map(|()| true)?),
        })
    }

    /// Unmounts, checks the file system and the bytes around it, and mounts again with a cold cache.
    pub fn check(&mut self) -> Result<()> {
        if self.is_given() {
            return Ok(());
        }
        self.unmount()?;
        let (program, options) = match self.spec.fs {
            Fs::Ext4 => ("e2fsck", "-fn"),
            Fs::Xfs => ("xfs_repair", "-n"),
        };
        run(Command::new(program).arg(options).arg(self.device()))?;
        let (image, span) = (File::open(&self.image)?, self.spec.span());
        let mut margin = vec![0; span.start as usize];
        for offset in [0, span.end] {
            image.read_exact_at(&mut margin, offset)?;
            ensure!(margin == vec![PATTERN; margin.len()], "bytes beside the volume changed");
        }
        self.mount()
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        if !self.is_given() {
            let _ = unmount(&self.dir, UnmountFlags::DETACH);
            let _ = unmount(self.home.path(), UnmountFlags::DETACH);
        }
    }
}
