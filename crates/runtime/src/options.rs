//! Opening files.

use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::{File, Reason, Route, Runtime};

/// How long an open that must be direct waits for someone else's open to end.
const DIRECT_PATIENCE: Duration = Duration::from_millis(250);

/// As [`std::fs::OpenOptions`], made by [`Runtime::options`].
#[derive(Clone, Debug)]
pub struct OpenOptions {
    runtime: Runtime,
    std: std::fs::OpenOptions,
    require_direct: bool,
}

macro_rules! as_std {
    ($($name:ident: $type:ty => $doc:literal,)*) => {$(
        #[doc = $doc]
        pub fn $name(&mut self, $name: $type) -> &mut Self {
            self.std.$name($name);
            self
        }
    )*};
}

impl OpenOptions {
    pub(crate) fn new(runtime: Runtime) -> Self {
        let require_direct = std::env::var_os("BYWAY_REQUIRE_DIRECT")
            .is_some_and(|value| !value.is_empty() && value != "0");
        Self { runtime, std: std::fs::OpenOptions::new(), require_direct }
    }

    as_std! {
        read: bool => "Opens for reading.",
        write: bool => "Opens for writing.",
        append: bool => "Makes every write go to the end of the file.",
        truncate: bool => "Empties the file.",
        create: bool => "Creates the file if it does not exist.",
        create_new: bool => "Creates the file, and fails if it exists.",
        mode: u32 => "The permissions of a new file, before the umask.",
        custom_flags: i32 => "More flags for `open`, such as `O_DSYNC`.",
    }

    /// Makes the open fail, with [`io::ErrorKind::Unsupported`] and the [`Reason`], where the direct
    /// route is not to be had. The file has been created or truncated by then. A later visit from
    /// an outsider still only slows the file. `BYWAY_REQUIRE_DIRECT=1` makes this the default.
    pub fn require_direct(&mut self, require_direct: bool) -> &mut Self {
        self.require_direct = require_direct;
        self
    }

    /// Opens the file. The kernel decides whether this process may, and its errors are std's.
    pub fn open(&self, path: impl AsRef<Path>) -> io::Result<File> {
        let file = File::new(&self.runtime, self.std.open(path)?, false)?;
        if self.require_direct {
            file.keep_remote();
        }
        let start = Instant::now();
        while let Some(Route::Kernel(reason)) = self.require_direct.then(|| file.route()) {
            if !matches!(reason, Reason::OpenElsewhere { .. } | Reason::Cached)
                || start.elapsed() > DIRECT_PATIENCE
            {
                return Err(io::Error::new(io::ErrorKind::Unsupported, reason));
            }
            std::thread::sleep(start.elapsed() / 2);
        }
        Ok(file)
    }
}

impl OpenOptionsExt for OpenOptions {
    fn mode(&mut self, mode: u32) -> &mut Self {
        self.mode(mode)
    }

    fn custom_flags(&mut self, flags: i32) -> &mut Self {
        self.custom_flags(flags)
    }
}
