//! The trait that habits are written against, and what a run of one is given.

use std::fs::{self, Metadata};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use fastrand::Rng;

use super::c_library::CRuntime;
use super::comparison::Checksum;
use crate::{MIB, data};

/// The longest read or write of any habit.
pub const MAX_LEN: usize = MIB as usize;

/// What a program sets up once, before it opens any file.
pub struct Clients {
    /// As `#[tokio::main]` makes it.
    pub executor: tokio::runtime::Runtime,
    /// Two connections to the daemon.
    pub runtimes: [byway::Runtime; 2],
    pub c: OnceLock<CRuntime>,
    payload: Vec<u8>,
}

impl Clients {
    pub fn new(runtimes: [byway::Runtime; 2]) -> Result<Arc<Self>> {
        let mut payload = vec![0; 2 * MAX_LEN];
        // From an offset beyond any file, so that every overwrite changes the bytes.
        data::fill(&mut payload, 1 << 60);
        let executor = tokio::runtime::Runtime::new()?;
        Ok(Arc::new(Self { executor, runtimes, c: OnceLock::new(), payload }))
    }

    /// Connects the C library to the daemon at `socket`, unless it is connected.
    pub fn load_c(&self, socket: &Path) -> Result<()> {
        if self.c.get().is_none() {
            let _ = self.c.set(CRuntime::connect(socket)?);
        }
        Ok(())
    }

    /// `len` bytes to write, which differ from one `number` to the next.
    pub fn payload(&self, number: u64, len: usize) -> &[u8] {
        &self.payload[number as usize % 1021 * 64..][..len]
    }
}

/// One run of a habit.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub clients: &'a Clients,
    /// The one of the clients' runtimes that opens Byway's files.
    pub runtime: &'a byway::Runtime,
    pub dir: &'a Path,
    /// The bytes that the folder starts with.
    pub size: u64,
    /// How many operations to do; at least one.
    pub count: u64,
    /// The time spent in [`pause`](Self::pause).
    pub paused: &'a Mutex<Duration>,
}

/// The checksum of what a habit read, and its last file. The caller asks for that file's route with
/// the clock stopped, and then times its close.
pub type Ended<F> = Result<(Checksum, F)>;

impl Job<'_> {
    /// Runs `habit` with files of type `F`.
    pub fn run<F: Close + 'static>(
        &self,
        habit: impl FnOnce(&Self) -> Ended<F>,
    ) -> Ended<Box<dyn Close>> {
        let (checksum, file) = habit(self)?;
        Ok((checksum, Box::new(file)))
    }

    /// The path of a habit's one file.
    pub fn path(&self) -> PathBuf {
        self.dir.join("data")
    }

    /// The path of one of many files.
    pub fn numbered(&self, number: u64) -> PathBuf {
        self.dir.join(number.to_string())
    }

    /// Opens [`path`](Self::path).
    pub fn open<F: File>(&self, mode: Mode) -> io::Result<F> {
        F::open(self, &self.path(), mode)
    }

    /// Random multiples of `len` at which `len` bytes are inside the file: the same for the same
    /// `seed`.
    pub fn offsets(&self, len: usize, seed: u64) -> impl Iterator<Item = u64> + use<> {
        let (mut random, places) = (Rng::with_seed(seed), self.size / len as u64);
        std::iter::repeat_with(move || random.u64(..places) * len as u64)
    }

    /// Sleeps, and leaves that time out of the run's.
    pub fn pause(&self, duration: Duration) {
        let start = Instant::now();
        std::thread::sleep(duration);
        *self.paused.lock().expect("no holder panics") += start.elapsed();
    }
}

/// Runs `work` on so many threads, and merges their checksums in order. One is the caller's own.
pub fn on_threads(count: u64, work: impl Fn(u64) -> Result<Checksum> + Sync) -> Result<Checksum> {
    std::thread::scope(|scope| {
        let work = &work;
        let others: Vec<_> = (1..count).map(|index| scope.spawn(move || work(index))).collect();
        let mut checksum = work(0)?;
        for thread in others {
            checksum.merge(thread.join().map_err(|_| anyhow!("a thread panicked"))??);
        }
        Ok(checksum)
    })
}

/// How a file is opened. Every mode but `Read` creates a file that is missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Read,
    ReadWrite,
    /// As `File::create`.
    Truncate,
    Append,
    ReadAppend,
}

/// Sets a [`Mode`] on any of the three types of `OpenOptions`.
macro_rules! with_mode {
    ($options:expr, $mode:expr) => {
        $options
            .read(matches!($mode, Mode::Read | Mode::ReadWrite | Mode::ReadAppend))
            .write(matches!($mode, Mode::ReadWrite | Mode::Truncate))
            .append(matches!($mode, Mode::Append | Mode::ReadAppend))
            .create($mode != Mode::Read)
            .truncate($mode == Mode::Truncate)
    };
}
pub(super) use with_mode;

/// An open file of any interface, blocking or not.
pub trait Close {
    /// `None` unless the file is Byway's.
    fn route(&self, _: &Clients) -> io::Result<Option<String>> {
        Ok(None)
    }

    fn close(self: Box<Self>, _: &Clients) -> io::Result<()> {
        Ok(())
    }
}

/// What `std`, Byway and the C library all offer.
pub trait File: Close + Read + Write + Seek + FileExt + Sync + Sized {
    /// Opens with default options.
    fn open(job: &Job, path: &Path, mode: Mode) -> io::Result<Self>;
    fn set_len(&self, size: u64) -> io::Result<()>;
    fn sync_data(&self) -> io::Result<()>;
    fn sync_all(&self) -> io::Result<()>;
}

/// What the C library lacks.
pub trait RustFile: File {
    fn metadata(&self) -> io::Result<Metadata>;
    fn lock(&self) -> io::Result<()>;
    fn unlock(&self) -> io::Result<()>;
}

/// Implements both traits by the type's own methods of the same names.
macro_rules! forward {
    ($type:ty, $options:expr) => {
        impl File for $type {
            fn open(job: &Job, path: &Path, mode: Mode) -> io::Result<Self> {
                with_mode!($options(job.runtime), mode).open(path)
            }

            fn set_len(&self, size: u64) -> io::Result<()> {
                self.set_len(size)
            }

            fn sync_data(&self) -> io::Result<()> {
                self.sync_data()
            }

            fn sync_all(&self) -> io::Result<()> {
                self.sync_all()
            }
        }

        impl RustFile for $type {
            fn metadata(&self) -> io::Result<Metadata> {
                self.metadata()
            }

            fn lock(&self) -> io::Result<()> {
                self.lock()
            }

            fn unlock(&self) -> io::Result<()> {
                self.unlock()
            }
        }
    };
}

forward!(fs::File, |_| fs::File::options());
forward!(byway::File, byway::Runtime::options);

impl Close for fs::File {}

impl Close for byway::File {
    fn route(&self, _: &Clients) -> io::Result<Option<String>> {
        Ok(Some(self.route().to_string()))
    }
}
