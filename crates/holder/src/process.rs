//! The process that holds a drive.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use byway_media::pci::protocol::{RUN_DIR, socket_path};
use byway_media::pci::queue::MAX_TRANSFER;
use libublk::ctrl::{UblkCtrl, UblkCtrlBuilder};
use libublk::io::UblkDev;
use libublk::{UblkFlags, sys};

use crate::drive::Drive;
use crate::ublk;

/// The target's name in `ublk list`.
const TARGET: &str = "byway";

/// A drive, held and presented to the kernel as a block device.
///
/// It needs a process of its own, which must never use a file on that device.
pub struct Holder {
    control: UblkCtrl,
    server: JoinHandle<io::Result<()>>,
    device: PathBuf,
    socket: PathBuf,
}

impl Holder {
    /// Takes the NVMe controller at `address`, such as `0000:01:00.0`, which must be bound to
    /// vfio-pci. A command that takes longer than `timeout` resets the controller.
    pub fn start(address: &str, timeout: Duration) -> io::Result<Self> {
        if !Path::new("/dev/ublk-control").exists() {
            return Err(io::Error::other("the kernel offers no ublk; run `modprobe ublk_drv`"));
        }
        let mut drive = Drive::open(address, timeout)?;
        remove_dead_devices();
        let control = UblkCtrlBuilder::default()
            .name(TARGET)
            .io_buf_bytes(MAX_TRANSFER as u32)
            .dev_flags(UblkFlags::UBLK_DEV_F_ADD_DEV)
            .build()
            .map_err(ublk_error)?;
        let describe = |device: &mut UblkDev| {
            ublk::describe(device, &drive.controller.limits);
            Ok(())
        };
        let disk = Arc::new(UblkDev::new(TARGET.into(), describe, &control).map_err(ublk_error)?);

        // The socket's final name holds the device's number, which is known only once it runs.
        DirBuilder::new().recursive(true).mode(0o700).create(RUN_DIR)?;
        let early = Path::new(RUN_DIR).join(format!("{address}.new"));
        let _ = fs::remove_file(&early);
        let listener = UnixListener::bind(&early)?;

        let (started, thread_id) = mpsc::channel();
        let served = Arc::clone(&disk);
        let server = thread::Builder::new().name("byway-drive".into()).spawn(move || {
            // Also keeps this thread's allocations from waiting for writeback to its own device.
            let id = UblkCtrl::init_queue_thread();
            let outcome = ublk::Disk::new(&served, &mut drive).and_then(|disk| {
                let _ = started.send(id);
                disk.serve(&mut drive, &listener)
            });
            outcome.and(drive.close())
        })?;
        let Ok(thread_id) = thread_id.recv() else {
            return Err(join(server).expect_err("it ended before it served"));
        };
        control.configure_queue(&disk, 0, thread_id).map_err(ublk_error)?;
        control.start_dev(&disk).map_err(ublk_error)?;

        let device = PathBuf::from(control.get_bdev_path());
        let socket = socket_path(fs::metadata(&device)?.rdev());
        fs::rename(early, &socket)?;
        Ok(Self { control, server, device, socket })
    }

    /// The block device.
    pub fn device(&self) -> &Path {
        &self.device
    }

    /// Waits until the device is no longer mounted, removes it, and shuts the drive down.
    pub fn stop(self) -> io::Result<()> {
        let open_exclusively =
            || File::options().read(true).custom_flags(libc::O_EXCL).open(&self.device);
        let in_use =
            || open_exclusively().is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy);
        if in_use() {
            // Whoever sent SIGTERM may send SIGKILL before the unmount.
            rustix::fs::sync();
        }
        while in_use() {
            thread::sleep(Duration::from_millis(50));
        }
        let _ = fs::remove_file(&self.socket);
        self.control.kill_dev().map_err(ublk_error)?;
        let outcome = join(self.server);
        self.control.del_dev_async().map_err(ublk_error)?;
        outcome
    }
}

/// The kernel keeps the numbers of a killed holder's device, and has only so many.
fn remove_dead_devices() {
    UblkCtrl::for_each_dev_id(|id| {
        if let Ok(control) = UblkCtrl::new_simple(id as i32)
            && control.get_target_type_from_json().is_ok_and(|target| target == TARGET)
            && u32::from(control.dev_info().state) == sys::UBLK_S_DEV_DEAD
            // One that is still starting counts as dead too, but its holder has it open.
            && File::open(control.get_cdev_path()).is_ok()
        {
            let _ = control.del_dev_async();
        }
    });
}

fn join(server: JoinHandle<io::Result<()>>) -> io::Result<()> {
    server.join().unwrap_or_else(|_| Err(io::Error::other("the drive's thread panicked")))
}

fn ublk_error(error: libublk::UblkError) -> io::Error {
    io::Error::other(format!("ublk: {error}"))
}
