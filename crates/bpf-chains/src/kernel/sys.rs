//! The one form of `bpf(2)` that aya does not offer.

#![allow(unsafe_code, reason = "makes a system call")]

use std::os::fd::{AsFd, AsRawFd};

use aya::maps::Map;

/// The commands `BPF_MAP_LOOKUP_ELEM` and `BPF_MAP_UPDATE_ELEM`.
pub(super) enum Direction {
    FromKernel = 1,
    ToKernel = 2,
}

/// Copies the one value of a data section's map. aya's own accessors need its size at compile time.
pub(super) fn transfer(map: &Map, direction: Direction, value: &mut [u8]) -> Option<()> {
    let Map::Array(map) = map else { return None };
    if map.info().ok()?.value_size() as usize != value.len() {
        return None;
    }
    let key = 0u32;
    let descriptor = map.fd().as_fd().as_raw_fd() as u64;
    let attributes = [descriptor, &raw const key as u64, value.as_mut_ptr() as u64, 0];
    // SAFETY: `attributes` is the element form of `union bpf_attr`. An array's key has four bytes,
    // and `value` has the size of this map's value.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, direction as i32, &attributes, size_of_val(&attributes))
    };
    (result == 0).then_some(())
}
