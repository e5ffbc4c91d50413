//! The shim's request parser takes any bytes, and reads back what it writes.
#![no_main]

use std::io::Write;
use std::os::unix::net::UnixStream;

use byway_nvme::control::{self, MAX_REQUEST, Request};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut client, shim) = UnixStream::pair().unwrap();
    // No more than the socket holds.
    client.write_all(&bytes[..bytes.len().min(64 << 10)]).unwrap();
    drop(client);
    let (out, back) = UnixStream::pair().unwrap();
    while let Ok((request, _)) = control::receive::<Request>(&shim, MAX_REQUEST) {
        control::send(&out, &request, &[]).unwrap();
        let (again, _) = control::receive::<Request>(&back, MAX_REQUEST).unwrap();
        assert_eq!(format!("{again:?}"), format!("{request:?}"));
    }
});
