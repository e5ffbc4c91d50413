//! Bytes and descriptors over a UNIX stream socket.

use std::fs;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

/// The most descriptors that one message may carry.
pub const MAX_FDS: usize = 16;

/// Sends all of `bytes`, in one write where they fit, with `fds` attached. Never raises SIGPIPE.
pub fn send(socket: &UnixStream, mut bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "too many descriptors in one message",
        ));
    }
    while !bytes.is_empty() {
        let sent = retry_on_intr(|| {
            rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)
        })?;
        bytes = &bytes[sent..];
        control.clear();
    }
    Ok(())
}

/// Fills `bytes`, adding to `fds` the descriptors that come with them, up to [`MAX_FDS`].
/// Descriptors that this process has no room for are missing from `fds`.
pub fn receive(
    socket: &UnixStream,
    mut bytes: &mut [u8],
    fds: &mut Vec<OwnedFd>,
) -> io::Result<()> {
    while !bytes.is_empty() {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = retry_on_intr(|| {
            rustix::net::recvmsg(
                socket,
                &mut [IoSliceMut::new(bytes)],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )
        })?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        fds.truncate(MAX_FDS);
        if received.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        bytes = &mut bytes[received.bytes..];
    }
    Ok(())
}

/// Listens at `path`, whose permissions are never wider than `mode`. It replaces a socket that a
/// dead process left, and nothing else: a live one is [`AddrInUse`](io::ErrorKind::AddrInUse).
pub fn listen(path: &Path, mode: u32) -> io::Result<UnixListener> {
    if let Some(parent) =
        path.parent().filter(|parent| *parent != Path::new("") && !parent.exists())
    {
        fs::DirBuilder::new().recursive(true).mode(0o755).create(parent)?;
        fs::set_permissions(parent, fs::Permissions::from_mode(0o755))?;
    }
    if let Ok(existing) = fs::symlink_metadata(path) {
        if !existing.file_type().is_socket() {
            return Err(io::Error::other("something that is not a socket is there"));
        }
        match UnixStream::connect(path) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                fs::remove_file(path)?
            }
            _ => return Err(rustix::io::Errno::ADDRINUSE.into()),
        }
    }
    let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
    let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
    // The name is made with the socket's own mode, less the umask.
    rustix::fs::fchmod(&socket, Mode::from_raw_mode(mode))?;
    rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    rustix::net::listen(&socket, -1)?;
    fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
    Ok(socket.into())
}

/// The name of a listening socket. Dropping it removes the name, unless that is another socket's by
/// then. Drop it before the listener, which keeps the inode's number from being reused.
#[derive(Debug)]
pub struct SocketName {
    path: PathBuf,
    inode: (u64, u64),
}

impl SocketName {
    /// The name that [`listen`] has just made.
    pub fn new(path: &Path) -> io::Result<Self> {
        Ok(Self { path: path.into(), inode: inode_at(path)? })
    }
}

impl Drop for SocketName {
    fn drop(&mut self) {
        if inode_at(&self.path).is_ok_and(|inode| inode == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn inode_at(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|metadata| (metadata.dev(), metadata.ino()))
}
