//! Opening files.

use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use byway_client::Preference;
use rustix::fs::OFlags;

use crate::{File, Reason, Route, Runtime};

/// How long an open that must be direct waits for someone else's open to end.
const DIRECT_TIMEOUT: Duration = Duration::from_millis(250);

/// As [`std::fs::OpenOptions`], made by [`Runtime::options`].
#[derive(Clone, Debug)]
pub struct OpenOptions {
    pub(crate) runtime: Runtime,
    std: std::fs::OpenOptions,
    // `std` does not say what it has been told, and asking the kernel would slow every open.
    read: bool,
    write: bool,
    append: bool,
    custom_flags: i32,
    prefer_direct: bool,
    require_direct: bool,
}

macro_rules! as_std {
    ($($name:ident $(and $field:ident)?: $type:ty => $doc:literal,)*) => {$(
        #[doc = $doc]
        #[inline]
        pub fn $name(&mut self, $name: $type) -> &mut Self {
            self.std.$name($name);
            $(self.$field = $name;)?
            self
        }
    )*};
}

impl OpenOptions {
    #[inline]
    pub(crate) fn new(runtime: Runtime) -> Self {
        Self {
            std: std::fs::OpenOptions::new(),
            read: false,
            write: false,
            append: false,
            custom_flags: 0,
            prefer_direct: runtime.prefer_direct,
            require_direct: runtime.require_direct,
            runtime,
        }
    }

    as_std! {
        read and read: bool => "Opens for reading.",
        write and write: bool => "Opens for writing.",
        append and append: bool => "Makes every write go to the end of the file.",
        truncate: bool => "Empties the file.",
        create: bool => "Creates the file if it does not exist.",
        create_new: bool => "Creates the file, and fails if it exists.",
        mode: u32 => "The permissions of a new file, before the umask.",
        custom_flags and custom_flags: i32 => "More flags for `open`, such as `O_DSYNC`.",
    }

    /// Takes the direct route at the open and whenever it is to be had, even where the page cache
    /// would be faster. Only a run of growing writes is still made locally.
    /// `BYWAY_PREFER_DIRECT=1` makes this the default.
    pub fn prefer_direct(&mut self, prefer_direct: bool) -> &mut Self {
        self.prefer_direct = prefer_direct;
        self
    }

    fn flags(&self) -> OFlags {
        let access = match (self.read, self.write || self.append) {
            (_, false) => OFlags::RDONLY,
            (false, true) => OFlags::WRONLY,
            (true, true) => OFlags::RDWR,
        };
        let append = if self.append { OFlags::APPEND } else { OFlags::empty() };
        access | append | (OFlags::from_bits_retain(self.custom_flags as u32) - OFlags::ACCMODE)
    }

    /// Makes the open fail, with [`io::ErrorKind::Unsupported`] and the [`Reason`], where the direct
    /// route is not to be had. The file has been created or truncated by then. A later visit from
    /// an outsider still only slows the file. `BYWAY_REQUIRE_DIRECT=1` makes this the default.
    pub fn require_direct(&mut self, require_direct: bool) -> &mut Self {
        self.require_direct = require_direct;
        self
    }

    /// Opens the file. The kernel decides whether this process may, and its errors are std's.
    #[inline]
    pub fn open(&self, path: impl AsRef<Path>) -> io::Result<File> {
        self.bind(self.std.open(path)?)
    }

    /// Apart from `open`, so that the system call returns through no more frames than under `std`.
    #[inline(never)]
    fn bind(&self, file: std::fs::File) -> io::Result<File> {
        let preference = match (self.require_direct, self.prefer_direct) {
            (true, _) => Preference::AlwaysDirect,
            (false, true) => Preference::Direct,
            (false, false) => Preference::Faster,
        };
        let file = File::new(&self.runtime, file, self.flags(), preference)?;
        if self.require_direct {
            await_direct(&file)?;
        }
        Ok(file)
    }
}

fn await_direct(file: &File) -> io::Result<()> {
    let start = Instant::now();
    while let Route::Kernel(reason) = file.route() {
        let passes = match reason {
            Reason::OpenElsewhere { .. } | Reason::Cached => start.elapsed() < DIRECT_TIMEOUT,
            // As long as a sync would take.
            Reason::Busy => true,
            _ => false,
        };
        if !passes {
            return Err(io::Error::new(io::ErrorKind::Unsupported, reason));
        }
        std::thread::sleep((start.elapsed() / 2).min(DIRECT_TIMEOUT / 10));
    }
    Ok(())
}

impl OpenOptionsExt for OpenOptions {
    fn mode(&mut self, mode: u32) -> &mut Self {
        self.mode(mode)
    }

    fn custom_flags(&mut self, flags: i32) -> &mut Self {
        self.custom_flags(flags)
    }
}
