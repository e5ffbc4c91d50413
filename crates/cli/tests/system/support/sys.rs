//! The system calls that tests need and that have no safe wrapper.
#![allow(unsafe_code, reason = "ioctls, mappings, fork and unshare")]

use std::fs::File;
use std::io;
use std::mem::{offset_of, zeroed};
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;

use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LO_FLAGS_DIRECT_IO, LO_FLAGS_PARTSCAN, LOOP_CONFIGURE, LOOP_CTL_GET_FREE,
    loop_config,
};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::thread::UnshareFlags;

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    match result {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

/// Moves the calling thread, or for a PID namespace its next child, into new namespaces.
pub fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    assert!(!namespaces.contains(UnshareFlags::FILES));
    // SAFETY: only unsharing the descriptor table could invalidate descriptors.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces) }?)
}

/// Attaches `image` to a free loop device, which detaches itself when its last user is gone.
pub fn attach_loop(
    image: &File,
    offset: u64,
    len: u64,
    sector: u32,
    direct_io: bool,
) -> io::Result<(PathBuf, File)> {
    // SAFETY: the structure holds only integers.
    let mut config: loop_config = unsafe { zeroed() };
    config.fd = image.as_raw_fd() as u32;
    config.block_size = sector;
    config.info.lo_offset = offset;
    config.info.lo_sizelimit = len;
    config.info.lo_flags = LO_FLAGS_AUTOCLEAR as u32 | LO_FLAGS_PARTSCAN as u32;
    if direct_io {
        config.info.lo_flags |= LO_FLAGS_DIRECT_IO as u32;
    }
    let control = File::open("/dev/loop-control")?;
    loop {
        // SAFETY: this request takes no argument.
        let number = checked(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE as _) })?;
        let path = PathBuf::from(format!("/dev/loop{number}"));
        let attempt = File::options().read(true).write(true).open(&path);
        let attempt = attempt.and_then(|device| {
            // SAFETY: this request reads one `loop_config`.
            checked(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE as _, &config) })?;
            Ok(device)
        });
        match attempt {
            // Someone else took the device first, or is still letting go of it.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::ENXIO)) => {}
            attempt => return Ok((path, attempt?)),
        }
    }
}

/// A shared mapping of the start of a file that nobody shrinks meanwhile.
pub struct Mapping {
    base: *mut u8,
    len: usize,
}

impl Mapping {
    pub fn new(file: impl AsFd, len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let base = unsafe { mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) }?;
        let base = base.cast();
        Ok(Self { base, len })
    }

    pub fn read(&self) -> Vec<u8> {
        // SAFETY: the range is mapped, and tests do not write a file while they copy it.
        unsafe { std::slice::from_raw_parts(self.base, self.len) }.to_vec()
    }

    /// The mapping as words, for a file that is reached in no other way.
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the range is mapped, writable and aligned, and others use atomics on it too.
        unsafe { std::slice::from_raw_parts(self.base.cast(), self.len / size_of::<u64>()) }
    }

    pub fn write(&self, offset: usize, data: &[u8]) {
        assert!(offset + data.len() <= self.len);
        // SAFETY: the range is mapped and writable, and no reference to it exists.
        unsafe { self.base.add(offset).copy_from(data.as_ptr(), data.len()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows it.
        let _ = unsafe { munmap(self.base.cast(), self.len) };
    }
}

/// Runs `body` in a forked copy of this single-threaded process.
pub fn fork(body: impl FnOnce() -> anyhow::Result<()>) -> io::Result<Pid> {
    // SAFETY: callers have no other thread that could hold a lock.
    if let Some(child) = Pid::from_raw(checked(unsafe { libc::fork() })?) {
        return Ok(child);
    }
    let failed = body().inspect_err(|error| eprintln!("{error:?}")).is_err();
    // SAFETY: ends the process without running the parent's destructors.
    unsafe { libc::_exit(failed.into()) }
}

/// Waits for a forked child, and says whether its body succeeded.
pub fn succeeded(child: Pid) -> io::Result<bool> {
    let status = waitpid(Some(child), WaitOptions::empty())?;
    Ok(status.is_some_and(|(_, status)| status.exit_status() == Some(0)))
}

/// `FIDEDUPERANGE`: makes the first `len` bytes of `target` share the equal blocks of `source`.
/// Returns the number of bytes now shared.
pub fn dedupe(source: &File, target: impl AsFd, len: u64) -> io::Result<u64> {
    use linux_raw_sys::general::{file_dedupe_range, file_dedupe_range_info};
    #[repr(C)]
    struct Request(file_dedupe_range, file_dedupe_range_info);
    const _: () = assert!(offset_of!(Request, 1) == offset_of!(file_dedupe_range, info));

    // SAFETY: the structure holds only integers.
    let mut request: Request = unsafe { zeroed() };
    request.0.src_length = len;
    request.0.dest_count = 1;
    request.1.dest_fd = target.as_fd().as_raw_fd().into();
    let code = linux_raw_sys::ioctl::FIDEDUPERANGE;
    // SAFETY: the request is a header followed by the one destination that it announces.
    checked(unsafe { libc::ioctl(source.as_raw_fd(), code as _, &mut request) })?;
    match request.1.status {
        status if status < 0 => Err(io::Error::from_raw_os_error(-status)),
        _ => Ok(request.1.bytes_deduped),
    }
}

/// Gives an empty folder an fscrypt policy under a new key.
pub fn encrypt(folder: &File) -> io::Result<()> {
    use linux_raw_sys::general::{
        FSCRYPT_KEY_SPEC_TYPE_IDENTIFIER, FSCRYPT_MODE_AES_256_CTS, FSCRYPT_MODE_AES_256_XTS,
        FSCRYPT_POLICY_V2, fscrypt_add_key_arg, fscrypt_policy_v2,
    };
    use linux_raw_sys::ioctl::{FS_IOC_ADD_ENCRYPTION_KEY, FS_IOC_SET_ENCRYPTION_POLICY};
    #[repr(C)]
    struct Key(fscrypt_add_key_arg, [u8; 64]);

    let fd = folder.as_raw_fd();
    // SAFETY: both structures hold only integers.
    let (mut key, mut policy): (Key, fscrypt_policy_v2) = unsafe { zeroed() };
    key.0.key_spec.type_ = FSCRYPT_KEY_SPEC_TYPE_IDENTIFIER;
    key.0.raw_size = 64;
    key.1.copy_from_slice(&super::bytes(0, 64));
    // SAFETY: the request is a header followed by the key that it announces.
    checked(unsafe { libc::ioctl(fd, FS_IOC_ADD_ENCRYPTION_KEY as _, &mut key) })?;
    policy.version = FSCRYPT_POLICY_V2 as u8;
    policy.contents_encryption_mode = FSCRYPT_MODE_AES_256_XTS as u8;
    policy.filenames_encryption_mode = FSCRYPT_MODE_AES_256_CTS as u8;
    // SAFETY: the kernel has just filled in this variant.
    policy.master_key_identifier = unsafe { key.0.key_spec.u.identifier };
    // SAFETY: this request reads one policy of the version that its first byte names.
    checked(unsafe { libc::ioctl(fd, FS_IOC_SET_ENCRYPTION_POLICY as _, &policy) }).map(drop)
}

/// `truncate(2)`, which changes a file without opening it.
pub fn truncate(path: &std::path::Path, len: u64) -> io::Result<()> {
    let path = std::ffi::CString::new(path.as_os_str().as_encoded_bytes())?;
    // SAFETY: the path ends with a NUL.
    checked(unsafe { libc::truncate(path.as_ptr(), len as _) }).map(drop)
}

/// Opens with access mode 3, which allows neither reads nor writes and does not stop a lease.
pub fn open_for_ioctl(path: &std::path::Path) -> io::Result<File> {
    use rustix::fs::{Mode, OFlags, open};
    Ok(open(path, OFlags::ACCMODE | OFlags::CLOEXEC, Mode::empty())?.into())
}

/// Seals a file, which nobody has open for writing, with fs-verity.
pub fn enable_verity(file: &File) -> io::Result<()> {
    // `struct fsverity_enable_arg`: version 1, SHA-256, 4 KiB blocks, no salt and no signature.
    let mut request = [0_u32; 32];
    request[..3].copy_from_slice(&[1, 1, 4096]);
    let code = linux_raw_sys::ioctl::FS_IOC_ENABLE_VERITY;
    // SAFETY: this request reads 128 bytes.
    checked(unsafe { libc::ioctl(file.as_raw_fd(), code as _, &request) }).map(drop)
}
