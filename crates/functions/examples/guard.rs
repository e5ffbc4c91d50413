//! A function that refuses writes to a disk's first mebibyte, where its partition table and boot code are.
//!
//! ```text
//! cargo build --release -p byway-functions --example guard
//! byway disk serve vm.qcow2 --listen vm.sock --function target/release/examples/guard
//! ```

use std::io;

use byway_functions::{Function, run_function};

const GUARDED: u64 = 1 << 20;

struct Guard(Box<dyn Function>);

impl Function for Guard {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read(&mut self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read(buf, offset)
    }

    fn write(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        if offset < GUARDED {
            return Err(io::Error::new(
                io::ErrorKind::PermissionDenied,
                "the first MiB is guarded",
            ));
        }
        self.0.write(data, offset)
    }

    fn below(&mut self) -> Option<&mut dyn Function> {
        Some(&mut *self.0)
    }
}

fn main() -> io::Result<()> {
    run_function(|disk| Ok(Box::new(Guard(disk))))
}
