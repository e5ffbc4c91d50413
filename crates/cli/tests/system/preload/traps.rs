//! What has broken other interposers. Each scenario checks its own results, and runs natively too,
//! which shows that those are the kernel's.
#![allow(unsafe_code, reason = "calls libc as a C program would")]
#![allow(clippy::undocumented_unsafe_blocks, reason = "each is a libc call on local values")]

use std::ffi::{c_int, c_void};
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, IntoRawFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use super::{counting, enter, has_moved, is_preloaded, start};
use crate::support::*;

macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use super::*;
            tests![as_natively];
            roles![role];
            fn role(parent: &mut Channel) -> Result<()> {
                enter(parent)?;
                super::$name()
            }
            fn as_natively() -> Result<()> {
                let rig = Rig::new()?;
                start(&rig, role, false)?.finish().context("natively")?;
                let ((), direct) = counting(&rig, || start(&rig, role, true)?.finish())?;
                ensure!(direct > 0, "nothing went direct");
                rig.check().map(drop)
            }
        }
    )*};
}

scenarios![
    children_share_the_position,
    a_failed_exec_leaves_io_working,
    closing_everything,
    taking_our_numbers,
    a_full_descriptor_table,
    locks_survive,
    a_record_lock_keeps_a_file_local,
    fortified_calls_and_stdio,
    other_ways_to_the_bytes,
    io_uring_after_a_move,
    two_appenders,
    threads_share_the_position,
    signal_handlers,
    cancelled_threads,
    hints_and_attributes,
    losing_the_right_to_open,
];
tests![the_daemon_dies_and_returns];
roles![busy_with_signals];

const SIZE: u64 = 64 * KIB;

fn data(offset: usize, len: usize) -> Vec<u8> {
    bytes(1, SIZE)[offset..offset + len].into()
}

/// Reads until the file has moved.
fn warm(file: &File) -> Result<()> {
    for _ in 0..5000 {
        file.read_at(&mut [0], 0)?;
        if has_moved(file) || !is_preloaded() {
            return Ok(file.read_at(&mut [0], 0).map(drop)?);
        }
    }
    bail!("the file did not move")
}

fn open(name: &str) -> io::Result<File> {
    File::options().read(true).write(true).open(name)
}

/// A new file that has moved, at position 100.
fn moved(name: &str) -> Result<File> {
    fs::write(name, bytes(1, SIZE))?;
    let mut file = open(name)?;
    warm(&file)?;
    file.read_exact(&mut [0; 100])?;
    Ok(file)
}

fn next(mut file: &File, len: usize) -> Result<Vec<u8>> {
    let mut buffer = vec![0; len];
    file.read_exact(&mut buffer)?;
    Ok(buffer)
}

fn errno() -> c_int {
    io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

fn children_share_the_position() -> Result<()> {
    let check = |file: &File, output: &[u8]| {
        same(output, &data(100, 50))?;
        same(&next(file, 10)?, &data(150, 10))
    };
    let head = || {
        let mut command = Command::new("head");
        command.args(["-c", "50"]);
        command
    };
    // std uses `posix_spawn` unless there is something to do between `fork` and `exec`.
    let file = moved("spawn")?;
    let lent = unsafe { File::from_raw_fd(file.as_raw_fd()) };
    let mut command = head();
    check(&file, &command.stdin(lent).output()?.stdout)?;
    std::mem::forget(command);

    let file = moved("fork")?;
    let fd = file.as_raw_fd();
    let redirect = move || {
        unsafe { libc::dup2(fd, 0) };
        Ok(())
    };
    check(&file, &unsafe { head().pre_exec(redirect).output() }?.stdout)?;

    let file = moved("system")?;
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFD, 0) };
    let script = format!("head -c 50 <&{} > output\0", file.as_raw_fd());
    ensure!(unsafe { libc::system(script.as_ptr().cast()) } == 0);
    check(&file, &fs::read("output")?)?;

    let (file, output) = (moved("vfork")?, File::create("output")?);
    ensure!(sys::succeeded(vfork_head(file.as_raw_fd(), output.as_raw_fd())?)?);
    check(&file, &fs::read("output")?)?;
    warm(&moved("afterwards")?)
}

#[inline(never)]
#[allow(deprecated, reason = "the child does little enough")]
fn vfork_head(input: c_int, output: c_int) -> Result<rustix::process::Pid> {
    let arguments = [c"head".as_ptr(), c"-c".as_ptr(), c"50".as_ptr(), std::ptr::null()];
    unsafe {
        let child = libc::vfork();
        if child == 0 {
            libc::dup2(input, 0);
            libc::dup2(output, 1);
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
            libc::execvp(arguments[0], arguments.as_ptr());
            libc::_exit(1);
        }
        rustix::process::Pid::from_raw(child).context("vfork")
    }
}

fn a_failed_exec_leaves_io_working() -> Result<()> {
    let file = moved("f")?;
    ensure!(Command::new("/no/such/program").exec().kind() == io::ErrorKind::NotFound);
    same(&next(&file, 10)?, &data(100, 10))
}

fn closing_everything() -> Result<()> {
    let closers: [fn(c_int); 3] = [
        |first| _ = unsafe { libc::close_range(first as u32, u32::MAX, 0) },
        |first| _ = unsafe { libc::syscall(libc::SYS_close_range, first, u32::MAX, 0) },
        |first| (first..2000).for_each(|fd| _ = unsafe { libc::close(fd) }),
    ];
    let first = File::open("/dev/null")?.as_raw_fd();
    for close_from in closers {
        close_from(first);
        let old = moved("old")?.into_raw_fd();
        ensure!((old, File::open("old")?.as_raw_fd()) == (first, first + 1), "Byway took a number");
        close_from(first);
        ensure!((first..2000).all(|fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } == -1));
        let mut new = File::create("new")?;
        ensure!(new.as_raw_fd() == old);
        new.write_all(b"one")?;
        new.write_all(b"two")?;
        ensure!(has_moved(&new) == is_preloaded());
        same(&fs::read("new")?, b"onetwo")?;
        same(&fs::read("old")?, &bytes(1, SIZE))?;
    }
    Ok(())
}

fn taking_our_numbers() -> Result<()> {
    let (file, log, done) = (moved("f")?, File::create("log")?, AtomicBool::new(false));
    thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let (expected, mut got) = (data(7, 99), [0; 99]);
            while !done.load(SeqCst) {
                file.read_exact_at(&mut got, 7)?;
                same(&got, &expected)?;
            }
            anyhow::Ok(())
        });
        let taken = (700..800).filter(|fd| unsafe {
            thread::sleep(Duration::from_micros(200));
            libc::dup2(log.as_raw_fd(), *fd) == *fd
                && libc::write(*fd, b"x".as_ptr().cast(), 1) == 1
        });
        let taken = taken.count();
        done.store(true, SeqCst);
        ensure!(taken == 100);
        reader.join().expect("the reader")
    })?;
    same(&fs::read("log")?, &[b'x'; 100])?;
    same(&next(&file, 10)?, &data(100, 10))
}

fn a_full_descriptor_table() -> Result<()> {
    let limit = libc::rlimit { rlim_cur: 64, rlim_max: 64 };
    ensure!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) } == 0);
    let files = [moved("a")?, moved("b")?];
    let mut fillers = Vec::new();
    for file in &files {
        fillers.extend(std::iter::from_fn(|| File::open("/dev/null").ok()));
        file.lock()?;
        same(&next(file, 10)?, &data(100, 10))?;
    }
    Ok(())
}

fn locks_survive() -> Result<()> {
    let lock = |file: &File, command, kind: c_int| unsafe {
        let mut lock = libc::flock { l_type: kind as _, ..std::mem::zeroed() };
        assert_eq!(libc::fcntl(file.as_raw_fd(), command, &raw mut lock), 0);
        c_int::from(lock.l_type)
    };
    let first = moved("f")?;
    // One that Byway has never seen.
    let stream = unsafe { libc::fopen(c"f".as_ptr(), c"r+".as_ptr()) };
    let hidden = unsafe { File::from_raw_fd(libc::fileno(stream)) };
    lock(&hidden, libc::F_SETLK, libc::F_WRLCK);
    let later = open("f")?;
    for file in [&first, &later] {
        (0..3000).try_for_each(|_| file.read_exact_at(&mut [0], 5))?;
        ensure!(!has_moved(file));
        file.set_permissions(Permissions::from_mode(0o600))?;
    }
    ensure!(lock(&later, libc::F_OFD_GETLK, libc::F_WRLCK) == libc::F_WRLCK, "the lock is gone");

    let file = moved("g")?;
    file.lock()?;
    let other = open("g")?;
    (0..3000).try_for_each(|_| other.read_exact_at(&mut [0], 5))?;
    ensure!(other.try_lock().is_err(), "the flock is gone");
    Ok(())
}

/// Whether the lock comes before the move or after, and whoever holds it.
fn a_record_lock_keeps_a_file_local() -> Result<()> {
    let lockf = |file: &File, command| unsafe { libc::lockf(file.as_raw_fd(), command, 0) };
    let stays_local = |file: &File| {
        (0..300).try_for_each(|_| file.write_all_at(b"x", 5))?;
        ensure!(!has_moved(file), "a locked file moved");
        Ok(())
    };
    fs::write("early", bytes(1, SIZE))?;
    for (name, file) in [("early", open("early")?), ("late", moved("late")?)] {
        ensure!(lockf(&file, libc::F_TLOCK) == 0);
        stays_local(&file)?;
        let child = sys::fork(|| {
            let other = open(name)?;
            stays_local(&other)?;
            ensure!(lockf(&other, libc::F_TLOCK) == -1, "two processes hold the lock");
            Ok(())
        })?;
        ensure!(sys::succeeded(child)?, "{name}");
        drop(file);
        warm(&open(name)?).context("once the lock has gone")?;
    }
    Ok(())
}

unsafe extern "C" {
    fn __open64_2(path: *const libc::c_char, flags: c_int) -> c_int;
    fn __read_chk(fd: c_int, buf: *mut c_void, len: usize, room: usize) -> isize;
    fn __pread64_chk(fd: c_int, buf: *mut c_void, len: usize, at: i64, room: usize) -> isize;
    fn fcntl64(fd: c_int, command: c_int, ...) -> c_int;
    fn dprintf(fd: c_int, format: *const libc::c_char, ...) -> c_int;
}

fn fortified_calls_and_stdio() -> Result<()> {
    let mut name = *b"XXXXXX\0";
    warm(&unsafe { File::from_raw_fd(libc::mkstemp(name.as_mut_ptr().cast())) })?;
    fs::write("f", bytes(1, SIZE))?;
    let file = unsafe { File::from_raw_fd(__open64_2(c"f".as_ptr(), libc::O_RDWR)) };
    let (fd, mut got) = (file.as_raw_fd(), [0_u8; 40]);
    let flags = unsafe { fcntl64(fd, libc::F_GETFL) };
    warm(&file)?;
    unsafe {
        ensure!(__read_chk(fd, got.as_mut_ptr().cast(), 10, 40) == 10);
        ensure!(__pread64_chk(fd, got[10..].as_mut_ptr().cast(), 10, 10, 30) == 10);
        ensure!(fcntl64(fd, libc::F_GETFL) == flags && has_moved(&file) == is_preloaded());
        let stream = libc::fdopen(file.into_raw_fd(), c"r".as_ptr());
        ensure!(libc::fread(got[20..].as_mut_ptr().cast(), 1, 20, stream) == 20);
        ensure!(libc::fclose(stream) == 0);
    }
    same(&got, &[data(0, 20), data(10, 20)].concat())?;

    let file = moved("g")?;
    unsafe { dprintf(file.as_raw_fd(), c"%d %.1f %d %d %d %d".as_ptr(), 1, 2.5, 3, 4, 5, 6) };
    same(&fs::read("g")?[100..113], b"1 2.5 3 4 5 6")
}

fn other_ways_to_the_bytes() -> Result<()> {
    let written = |name| {
        let file = moved(name)?;
        file.write_all_at(b"fresh", 100)?;
        anyhow::Ok(file)
    };
    let (file, copy) = (written("a")?, File::create("copy")?);
    unsafe {
        libc::copy_file_range(file.as_raw_fd(), null_mut(), copy.as_raw_fd(), null_mut(), 5, 0)
    };
    same(&next(&file, 1)?, &data(105, 1))?;
    let file = written("b")?;
    unsafe { libc::sendfile(copy.as_raw_fd(), file.as_raw_fd(), null_mut(), 5) };
    same(&fs::read("copy")?, b"freshfresh")?;

    let file = written("c")?;
    let map = unsafe {
        let start =
            libc::mmap(null_mut(), 4096, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), 0);
        ensure!(start != libc::MAP_FAILED);
        start.cast::<[u8; 5]>().add(20)
    };
    same(&unsafe { map.read_volatile() }, b"fresh")?;
    file.write_all_at(b"newer", 100)?;
    same(&unsafe { map.read_volatile() }, b"newer")?;

    let file = written("d")?;
    same(&next(&file.try_clone()?, 5)?, b"fresh")?;
    same(&next(&file, 1)?, &data(105, 1))?;

    let file = written("e")?;
    let mut entry = libc::pollfd { fd: file.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    ensure!(unsafe { libc::poll(&raw mut entry, 1, 0) } == 1 && entry.revents == libc::POLLIN);

    let (file, (ours, theirs), mut fds) = (written("f")?, UnixStream::pair()?, Vec::new());
    let mut rights = [20, (libc::SCM_RIGHTS as usize) << 32 | 1, file.as_raw_fd() as usize];
    let mut byte = libc::iovec { iov_base: rights.as_mut_ptr().cast(), iov_len: 1 };
    unsafe {
        let mut message: libc::msghdr = std::mem::zeroed();
        (message.msg_iov, message.msg_iovlen) = (&raw mut byte, 1);
        (message.msg_control, message.msg_controllen) = (rights.as_mut_ptr().cast(), 24);
        ensure!(libc::sendmsg(ours.as_raw_fd(), &raw const message, 0) == 1);
    }
    byway_os::socket::receive(&theirs, &mut [0], &mut fds)?;
    same(&next(&fds.pop().context("no descriptor")?.into(), 5)?, b"fresh")?;
    same(&next(&file, 1)?, &data(105, 1))
}

fn io_uring_after_a_move() -> Result<()> {
    let (file, mut got) = (moved("f")?, [0; 5]);
    file.write_all_at(b"fresh", 100)?;
    let mut ring = io_uring::IoUring::new(2)?;
    let read =
        io_uring::opcode::Read::new(io_uring::types::Fd(file.as_raw_fd()), got.as_mut_ptr(), 5);
    unsafe { ring.submission().push(&read.offset(u64::MAX).build()) }?;
    ring.submit_and_wait(1)?;
    same(&got, b"fresh")?;
    let later = open("f")?;
    (0..100).try_for_each(|_| later.read_exact_at(&mut [0], 5))?;
    ensure!(!has_moved(&later));
    Ok(())
}

fn two_appenders() -> Result<()> {
    let reader = moved("log")?;
    reader.set_len(0)?;
    let append = |mark: u8| {
        let file = File::options().append(true).open("log")?;
        Ok((0..10_000).try_for_each(|_| file.write_all_at(&[mark; 13], 0))?)
    };
    let child = sys::fork(|| append(b'a'))?;
    append(b'b')?;
    ensure!(sys::succeeded(child)?);
    let log = contents(&reader)?;
    ensure!(log.len() == 20_000 * 13 && log.chunks(13).all(|record| record == [record[0]; 13]));
    Ok(())
}

/// No record is lost or overwritten, though the file keeps being attached and detached.
fn threads_share_the_position() -> Result<()> {
    const EACH: u32 = 3000;
    let file = &moved("f")?;
    (&*file).rewind()?;
    thread::scope(|scope| {
        for first in [0, EACH, 2 * EACH] {
            scope.spawn(move || {
                for record in first..first + EACH {
                    (&*file).write_all(&record.to_le_bytes()).expect("a write");
                    if record % 1500 == 700 {
                        unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFL, 0) };
                    }
                }
            });
        }
    });
    ensure!((&*file).stream_position()? == u64::from(12 * EACH));
    (&*file).rewind()?;
    let take = || {
        let record = || Some(u32::from_le_bytes(next(file, 4).ok()?.try_into().ok()?));
        (0..EACH).filter_map(|_| record()).collect::<Vec<_>>()
    };
    let mut records = thread::scope(|scope| {
        [(); 3].map(|()| scope.spawn(take)).map(|reader| reader.join().expect("a reader")).concat()
    });
    records.sort_unstable();
    ensure!(records.into_iter().eq(0..3 * EACH));
    Ok(())
}

static LOG: AtomicI32 = AtomicI32::new(-1);
static TICKS: AtomicU64 = AtomicU64::new(0);

/// Writes to a moved file, and now and then moves and closes another.
extern "C" fn on_alarm(_: c_int) {
    unsafe {
        let (saved, tick) = (*libc::__errno_location(), TICKS.fetch_add(1, SeqCst));
        assert_eq!(libc::write(LOG.load(SeqCst), (&raw const tick).cast(), 8), 8);
        if tick % 16 == 0 {
            let (fd, mut byte) = (libc::open(c"other".as_ptr(), libc::O_RDONLY), 0_u8);
            (0..2).for_each(|_| assert_eq!(libc::read(fd, (&raw mut byte).cast(), 1), 1));
            assert_eq!(libc::close(fd), 0);
        }
        assert_eq!(*libc::__errno_location(), saved);
    }
}

/// Reads, and allocates, under 1 kHz of signals until `is_done`.
fn with_signals(mut is_done: impl FnMut(&File) -> Result<bool>) -> Result<()> {
    let (file, mut log) = (moved("f")?, moved("log")?);
    fs::write("other", b"ab")?;
    log.rewind()?;
    LOG.store(log.as_raw_fd(), SeqCst);
    let every = |tv_usec| unsafe {
        let interval = libc::timeval { tv_sec: 0, tv_usec };
        let timer = libc::itimerval { it_interval: interval, it_value: interval };
        libc::syscall(libc::SYS_setitimer, libc::ITIMER_REAL, &raw const timer, 0);
    };
    unsafe {
        let action =
            libc::sigaction { sa_sigaction: on_alarm as *const () as usize, ..std::mem::zeroed() };
        libc::sigaction(libc::SIGALRM, &raw const action, null_mut());
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
    }
    every(1000);
    let expected = bytes(1, SIZE);
    for offset in (0..50_000).step_by(777).cycle() {
        let mut got = vec![0; 5000];
        unsafe { *libc::__errno_location() = 77 };
        ensure!(file.read_at(&mut got, offset as u64)? == 5000 && errno() == 77);
        same(&got, &expected[offset..offset + 5000])?;
        if is_done(&file)? {
            break;
        }
    }
    every(0);
    let ticks: Vec<u8> = (0..TICKS.load(SeqCst)).flat_map(u64::to_ne_bytes).collect();
    same(&fs::read("log")?[..ticks.len()], &ticks)
}

fn signal_handlers() -> Result<()> {
    with_signals(|_| Ok(TICKS.load(SeqCst) > 300))
}

fn busy_with_signals(parent: &mut Channel) -> Result<()> {
    enter(parent)?;
    let mut was_moved = false;
    with_signals(|file| {
        if std::mem::replace(&mut was_moved, has_moved(file)) != was_moved {
            parent.send(&was_moved)?;
        }
        Ok(was_moved && fs::exists("stop")?)
    })
}

fn the_daemon_dies_and_returns() -> Result<()> {
    let mut rig = Rig::new()?;
    let mut child = start(&rig, busy_with_signals, true)?;
    ensure!(child.recv::<bool>()?);
    rig.daemon.kill()?;
    ensure!(!child.recv::<bool>()?);
    rig.daemon.start()?;
    ensure!(child.recv::<bool>()?);
    fs::write(rig.volume.path("preloaded/stop"), "")?;
    child.finish()
}

fn cancelled_threads() -> Result<()> {
    unsafe extern "C-unwind" {
        #[link_name = "pread"]
        fn cancellable_pread(fd: c_int, buf: *mut c_void, len: usize, at: i64) -> isize;
        #[link_name = "read"]
        fn cancellable_read(fd: c_int, buf: *mut c_void, len: usize) -> isize;
    }
    extern "C-unwind" fn read_for_ever(fd: *mut c_void) -> *mut c_void {
        let (fd, mut byte) = (fd.addr() as c_int, 0_u8);
        loop {
            if unsafe { cancellable_pread(fd, (&raw mut byte).cast(), 1, 0) } < 0 {
                unsafe { cancellable_read(fd, (&raw mut byte).cast(), 1) };
            }
        }
    }
    ensure!(unsafe { libc::mkfifo(c"fifo".as_ptr(), 0o600) } == 0);
    let files = [moved("f")?, open("fifo")?];
    for file in &files {
        unsafe {
            let (mut thread, argument) = (0, file.as_raw_fd() as usize as *mut c_void);
            let run = std::mem::transmute::<*const (), extern "C" fn(*mut c_void) -> *mut c_void>(
                read_for_ever as _,
            );
            ensure!(libc::pthread_create(&raw mut thread, std::ptr::null(), run, argument) == 0);
            thread::sleep(Duration::from_millis(20));
            ensure!(
                libc::pthread_cancel(thread) == 0 && libc::pthread_join(thread, null_mut()) == 0
            );
        }
    }
    same(&next(&files[0], 10)?, &data(100, 10))
}

fn hints_and_attributes() -> Result<()> {
    let file = moved("f")?;
    let fd = file.as_raw_fd();
    unsafe {
        ensure!(libc::posix_fadvise(fd, 0, 0, libc::POSIX_FADV_WILLNEED) == 0);
        ensure!(libc::readahead(fd, 0, SIZE as usize) == 0);
        ensure!(libc::sync_file_range(fd, 0, 0, libc::SYNC_FILE_RANGE_WRITE) == 0);
        ensure!(libc::isatty(fd) == 0 && errno() == libc::ENOTTY);
        ensure!(libc::fcntl(fd, libc::F_GETFD) == libc::FD_CLOEXEC);
    }
    let mut stamp = file.metadata()?.modified()?;
    for _ in 0..2 {
        let start = Instant::now();
        eventually("the clock moves", || Ok(start.elapsed() > Duration::from_millis(20)))?;
        file.write_all_at(b"x", 0)?;
        ensure!(std::mem::replace(&mut stamp, file.metadata()?.modified()?) < stamp);
    }
    ensure!(has_moved(&file) == is_preloaded());

    moved("mode")?.set_permissions(Permissions::from_mode(0o640))?;
    std::os::unix::fs::fchown(moved("owner")?.as_fd(), Some(7), None)?;
    let dated = moved("time")?;
    dated.write_all_at(b"x", 0)?;
    dated.set_modified(SystemTime::UNIX_EPOCH)?;
    drop(dated);
    ensure!(fs::metadata("mode")?.mode() & 0o777 == 0o640 && fs::metadata("owner")?.uid() == 7);
    ensure!(fs::metadata("time")?.mtime() == 0);
    Ok(())
}

fn losing_the_right_to_open() -> Result<()> {
    let works = |mut file: &File| {
        file.write_all_at(b"fresh", 100)?;
        same(&next(&file.try_clone()?, 5)?, b"fresh")?;
        ensure!(file.seek(SeekFrom::End(0))? == SIZE);
        Ok(())
    };
    let unlinked = moved("unlinked")?;
    fs::remove_file("unlinked")?;
    works(&unlinked)?;
    let roots = moved("root's")?;
    fs::set_permissions(".", Permissions::from_mode(0o777))?;
    ensure!(unsafe { libc::setuid(1001) } == 0);
    works(&roots)?;
    let closed = moved("closed")?;
    fs::set_permissions("closed", Permissions::from_mode(0o0))?;
    works(&closed)
}
