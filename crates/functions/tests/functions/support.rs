//! Seeded data, and running other people's tools.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use byway::Runtime;
use byway_functions::{CreateOptions, Disk, DiskOptions, Format, Function, LuksOptions, Secret};
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestRunner};

pub(crate) use crate::runner::{skip, tests};

pub const MIB: usize = 1 << 20;
pub const PASSPHRASE: &str = "correct horse";

pub struct Random(pub u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound as u64) as usize
    }

    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        bytes
            .chunks_mut(8)
            .for_each(|chunk| chunk.copy_from_slice(&self.next().to_le_bytes()[..chunk.len()]));
        bytes
    }
}

/// Runs `test` on seeded values, and shrinks the first that fails.
pub fn check<S: Strategy>(cases: u32, values: S, test: impl Fn(S::Value)) {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u32>().unwrap());
    let config = Config {
        cases: setting("BYWAY_PROPTEST_CASES").unwrap_or(cases),
        rng_seed: RngSeed::Fixed(setting("BYWAY_PROPTEST_SEED").unwrap_or(8).into()),
        failure_persistence: None,
        ..Config::default()
    };
    let result = TestRunner::new(config).run(&values, |value| {
        test(value);
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
}

pub fn contents(disk: &mut dyn Function) -> Vec<u8> {
    let mut bytes = vec![0; disk.size() as usize];
    disk.read(&mut bytes, 0).unwrap();
    bytes
}

/// Makes unaligned writes of every size to both `disk` and `model`.
pub fn scribble(disk: &mut dyn Function, model: &mut [u8], seed: u64) {
    let mut random = Random(seed);
    for round in 0..40 {
        let len = 1 + random.below(16 << (round % 15)).min(model.len() / 8);
        let offset = if round == 0 { model.len() - len } else { random.below(model.len() - len) };
        if round % 7 == 6 {
            model[offset..][..len].fill(0);
            disk.write_zeros(offset as u64, len as u64).unwrap();
        } else {
            model[offset..][..len].copy_from_slice(&random.bytes(len));
            disk.write(&model[offset..][..len], offset as u64).unwrap();
        }
    }
}

/// A folder to work in, whose path has a space in it and which holds the key file `key`.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        let folder = Self(tempfile::Builder::new().prefix("byway disks").tempdir().unwrap());
        folder.put("key", PASSPHRASE.as_bytes());
        folder
    }

    /// Skips the test if a tool is not installed.
    pub fn with(tools: &[&str]) -> Self {
        let folder = Self::new();
        for tool in tools {
            if !folder.command(&format!("command -v {tool}")).output().unwrap().status.success() {
                skip(&format!("{tool} is not installed"));
            }
        }
        folder
    }

    pub fn dir(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir().join(name)
    }

    pub fn put(&self, name: &str, bytes: &[u8]) {
        std::fs::write(self.path(name), bytes).unwrap();
    }

    pub fn get(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new("sh");
        command
            .args(["-ec", &format!("PATH=$PATH:/usr/sbin:/sbin; {script}")])
            .current_dir(self.dir())
            .stdin(Stdio::null());
        command
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output = self.command(script).output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success(), "{script}: {}\n{text}", output.status);
        text
    }

    /// Starts a server that listens on the UNIX socket `socket`, and makes `ready` once it does.
    pub fn server(&self, script: &str) -> Server {
        self.sh("rm -f socket ready");
        let server =
            Server(self.command(&format!("exec {script}")).stderr(Stdio::null()).spawn().unwrap());
        self.sh("for _ in $(seq 3000); do [ -s ready ] && exit; sleep 0.01; done; false");
        server
    }

    /// The names in the folder, hidden ones too.
    pub fn listing(&self) -> String {
        self.sh("ls -A")
    }

    /// The space that a file takes.
    pub fn allocated(&self, name: &str) -> usize {
        std::os::unix::fs::MetadataExt::blocks(&self.path(name).metadata().unwrap()) as usize * 512
    }

    pub fn create(&self, name: &str, format: Format, size: usize) {
        let luks = LuksOptions { unlock_time: Duration::ZERO, ..LuksOptions::default() };
        let options =
            CreateOptions { format, secret: secret(format), luks, ..CreateOptions::default() };
        Disk::create(self.path(name), size as u64, &options).unwrap();
    }

    pub fn try_open(&self, name: &str, format: Format, writable: bool) -> std::io::Result<Disk> {
        let options = DiskOptions {
            format: Some(format),
            secret: secret(format),
            writable,
            ..DiskOptions::default()
        };
        Disk::open(&Runtime::local(), self.path(name), &options)
    }

    #[track_caller]
    pub fn open(&self, name: &str, format: Format) -> Disk {
        self.try_open(name, format, true).unwrap()
    }

    #[track_caller]
    pub fn read(&self, name: &str, format: Format) -> Vec<u8> {
        contents(&mut self.try_open(name, format, false).unwrap())
    }
}

pub struct Server(pub std::process::Child);

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn secret(format: Format) -> Option<Secret> {
    format.is_encrypted().then(|| {
        if format == Format::Plain {
            Secret::new(Random(1).bytes(64))
        } else {
            Secret::new(PASSPHRASE)
        }
    })
}

#[track_caller]
pub fn assert_refused<T>(result: std::io::Result<T>, words: &str) {
    let message = result.err().map(|error| error.to_string()).unwrap_or_default();
    assert!(message.contains(words), "expected an error with {words:?}, got {message:?}");
}
