//! Random calls, valid or not, give the same results and `errno` with and without Byway.
#![allow(unsafe_code, reason = "calls libc as a C program would")]

use std::ffi::c_int;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::BorrowedFd;

use libc::*;

use super::{enter, has_moved, start};
use crate::support::*;

tests![calls_agree(ext4), calls_agree(xfs), calls_agree(ext4_on_disk)];
roles![caller];

const SESSIONS: u64 = 60;
const CALLS: usize = 60;

#[repr(align(4096))]
struct Buffer([u8; 1 << 18]);

fn calls_agree(spec: Spec) -> Result<()> {
    let rig = Rig::on(spec)?;
    let transcript = |is_preloaded| {
        let mut child = start(&rig, caller, is_preloaded)?;
        let transcript: (Vec<String>, usize) = child.recv()?;
        child.finish().map(|()| transcript)
    };
    let ((native, _), (preloaded, moved)) = (transcript(false)?, transcript(true)?);
    if let Some(at) = native.iter().zip(&preloaded).position(|(one, other)| one != other) {
        bail!("{:#?}\nbut with Byway\n{}", &native[at.saturating_sub(8)..=at], preloaded[at]);
    }
    ensure!(moved > native.len() / 5, "only {moved} calls were on a moved descriptor");
    count(VERIFIED, "calls under byway run, against a native run", native.len() as u64);
    same(&stored(&rig.volume.path("preloaded/f"))?, &stored(&rig.volume.path("native/f"))?)?;
    rig.check().map(drop)
}

fn caller(parent: &mut Channel) -> Result<()> {
    enter(parent)?;
    std::fs::write("f", bytes(1, MIB))?;
    let (mut buffer, mut transcript, mut moved) = (Buffer([0; _]), Vec::new(), 0);
    for session in 0..SESSIONS {
        let mut rng = fastrand::Rng::with_seed(seed().wrapping_sub(1) << 32 | session);
        // A descriptor that appends stays local, and takes the other off the direct route with it.
        let fds = [0, O_APPEND].map(|append| {
            let access = [O_RDWR, O_RDWR, O_RDWR, O_RDONLY, O_WRONLY][rng.usize(..5)];
            let more = [0, 0, 0, 0, O_DIRECT, O_DSYNC, O_NONBLOCK, append][rng.usize(..8)];
            // SAFETY: the name is a C string.
            (unsafe { open(c"f".as_ptr(), access | more) }, more == O_DIRECT)
        });
        for _ in 0..CALLS {
            let (fd, is_direct) = fds[usize::from(rng.u8(..4) == 0)];
            // SAFETY: the descriptor is open.
            moved += usize::from(has_moved(unsafe { BorrowedFd::borrow_raw(fd) }));
            transcript.push(call(&mut rng, fd, is_direct, &mut buffer));
        }
        // SAFETY: the descriptors are this function's.
        ensure!(fds.map(|(fd, _)| unsafe { close(fd) }) == [0, 0]);
    }
    parent.send(&(transcript, moved))
}

fn call(rng: &mut fastrand::Rng, fd: c_int, is_direct: bool, buffer: &mut Buffer) -> String {
    let mask = if rng.u8(..4) == 0 { !0 } else { !4095 };
    let at = match rng.u8(..60) {
        0 => -2,
        1 => i64::MAX - 5,
        _ => rng.i64(..).rem_euclid(MIB as i64 + 100_000) & mask,
    };
    let len =
        if rng.u8(..10) == 0 { rng.usize(..1 << 17) } else { rng.usize(..20_000) } & mask as usize;
    // The kernel refuses such a write only when it comes to the unaligned part, and may have written
    // the extents before that.
    let len = if is_direct && mask == !0 { len % 512 } else { len };
    let (kind, choice) = (rng.u8(..26), rng.usize(..60));
    rng.fill(&mut buffer.0[..len]);
    let start = buffer.0.as_mut_ptr().cast::<c_void>();
    let cut = (len / 3) & mask as usize;
    let parts = [(0, cut), (cut, 0), (cut, len - cut)]
        .map(|(from, iov_len)| iovec { iov_base: start.wrapping_byte_add(from), iov_len });
    let (iov, count) = (parts.as_ptr(), if choice == 0 { -1 } else { 3 });
    let (at2, flags) =
        (if choice % 2 == 0 { -1 } else { at }, if choice < 4 { RWF_DSYNC } else { 0 });
    let modes = [
        0,
        FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE,
        FALLOC_FL_ZERO_RANGE,
        FALLOC_FL_INSERT_RANGE,
    ];
    // SAFETY: every pointer is to `len` bytes of the buffer, or to a local.
    let (result, errno) = unsafe {
        *__errno_location() = 0;
        let result = match kind {
            0..2 => read(fd, start, len),
            2..4 => write(fd, start, len),
            4..8 => pread(fd, start, len, at),
            8..12 => pwrite(fd, start, len, at),
            12 => readv(fd, iov, count),
            13 => writev(fd, iov, count),
            14 => preadv2(fd, iov, count, at2, flags),
            15 => pwritev2(fd, iov, count, at2, flags),
            16 => lseek(fd, at, SEEK_SET) as isize,
            17 => lseek(fd, -(len as i64), [SEEK_CUR, SEEK_END, 9][choice / 28]) as isize,
            18 => [fsync, fdatasync][choice % 2](fd) as isize,
            19 => ftruncate(fd, at | 1 << 19) as isize,
            20 => fallocate(fd, modes[choice / 19], at, len as i64) as isize,
            21 => posix_fallocate(fd, at, len as i64) as isize,
            22 => posix_fadvise(fd, at, len as i64, choice as c_int / 9) as isize,
            23 if choice < 30 => readahead(fd, at, len),
            23 => sync_file_range(fd, at, len as i64, choice as u32 % 9) as isize,
            24 => fcntl(fd, F_GETFL) as isize,
            _ => {
                let mut status = std::mem::zeroed();
                fstat(fd, &raw mut status) as isize + status.st_size as isize
            }
        };
        (result, *__errno_location())
    };
    let mut hasher = DefaultHasher::new();
    // What `O_DIRECT` leaves beyond a short read is undefined.
    buffer.0[..len.min(result.max(0) as usize)].hash(&mut hasher);
    format!(
        "call {kind}/{choice} on {fd}, {len} at {at}: {result}, errno {errno}, {:x}",
        hasher.finish()
    )
}
