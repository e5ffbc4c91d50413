//! bpf(2), for the few commands that the guard needs. aya's loader cannot attach by `fmod_ret`.

#![allow(unsafe_code, reason = "a system call that rustix does not wrap")]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_insn, bpf_prog_type};

/// Runs `command` with the attributes that `fill` sets.
///
/// # Safety
/// Each address that `fill` sets must be valid for what `command` does with it.
unsafe fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<RawFd> {
    // SAFETY: the union holds only integers.
    let mut attributes: bpf_attr = unsafe { std::mem::zeroed() };
    fill(&mut attributes);
    // SAFETY: the size is the union's, and the caller answers for the addresses in it.
    match unsafe {
        libc::syscall(libc::SYS_bpf, command as u32, &raw mut attributes, size_of::<bpf_attr>())
    } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as RawFd),
    }
}

/// # Safety
/// As for [`bpf`], and `command` must return a new descriptor.
unsafe fn create(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, fill)?)) }
}

/// A map whose values are one `u64`.
#[derive(Debug)]
pub struct Map {
    pub fd: OwnedFd,
    pub entries: u32,
    key_size: u32,
}

impl Map {
    pub fn create(definition: &aya_obj::Map) -> io::Result<Self> {
        assert_eq!(definition.value_size(), 8);
        let (entries, key_size) = (definition.max_entries(), definition.key_size());
        // SAFETY: no address is passed.
        let fd = unsafe {
            create(bpf_cmd::BPF_MAP_CREATE, |attributes| {
                let map = &mut attributes.__bindgen_anon_1;
                (map.map_type, map.map_flags) = (definition.map_type(), definition.map_flags());
                (map.key_size, map.value_size, map.max_entries) = (key_size, 8, entries);
            })
        }?;
        Ok(Self { fd, entries, key_size })
    }

    pub fn get(&self, key: &[u8]) -> io::Result<u64> {
        let mut value = 0;
        self.element(bpf_cmd::BPF_MAP_LOOKUP_ELEM, key, Some(&mut value)).map(|()| value)
    }

    pub fn insert(&self, key: &[u8], mut value: u64) -> io::Result<()> {
        self.element(bpf_cmd::BPF_MAP_UPDATE_ELEM, key, Some(&mut value))
    }

    pub fn remove(&self, key: &[u8]) -> io::Result<()> {
        self.element(bpf_cmd::BPF_MAP_DELETE_ELEM, key, None)
    }

    fn element(&self, command: bpf_cmd, key: &[u8], value: Option<&mut u64>) -> io::Result<()> {
        assert_eq!(key.len(), self.key_size as usize);
        // SAFETY: the key and the value have this map's sizes.
        unsafe {
            bpf(command, |attributes| {
                let element = &mut attributes.__bindgen_anon_2;
                (element.map_fd, element.key) = (self.fd.as_raw_fd() as u32, key.as_ptr() as u64);
                element.__bindgen_anon_1.value = value.map_or(0, |it| it as *mut u64 as u64);
            })
        }
        .map(drop)
    }
}

/// Where a program runs. A number is a kernel function's BTF id.
#[derive(Clone, Copy, Debug)]
pub enum Target<'n> {
    Lsm(u32),
    FmodRet(u32),
    Fentry(u32),
    Iterator(u32),
    RawTracepoint(&'n std::ffi::CStr),
}

/// Loads a relocated program and attaches it. Returns the link, which keeps it attached.
pub fn attach(
    code: &[bpf_insn],
    license: &std::ffi::CStr,
    target: Target<'_>,
) -> io::Result<OwnedFd> {
    use bpf_attach_type::{BPF_LSM_MAC, BPF_MODIFY_RETURN, BPF_TRACE_FENTRY, BPF_TRACE_ITER};
    use bpf_prog_type::{BPF_PROG_TYPE_LSM, BPF_PROG_TYPE_RAW_TRACEPOINT, BPF_PROG_TYPE_TRACING};
    let (kind, attach_type, function) = match target {
        Target::Lsm(id) => (BPF_PROG_TYPE_LSM, BPF_LSM_MAC as u32, id),
        Target::FmodRet(id) => (BPF_PROG_TYPE_TRACING, BPF_MODIFY_RETURN as u32, id),
        Target::Fentry(id) => (BPF_PROG_TYPE_TRACING, BPF_TRACE_FENTRY as u32, id),
        Target::Iterator(id) => (BPF_PROG_TYPE_TRACING, BPF_TRACE_ITER as u32, id),
        Target::RawTracepoint(_) => (BPF_PROG_TYPE_RAW_TRACEPOINT, 0, 0),
    };
    // A log that does not fit fails the load.
    let mut log = vec![0u8; 1 << 20];
    // SAFETY: the kernel reads the instructions and the licence, and writes within the log.
    let program = unsafe {
        create(bpf_cmd::BPF_PROG_LOAD, |attributes| {
            let load = &mut attributes.__bindgen_anon_3;
            (load.prog_type, load.expected_attach_type) = (kind as u32, attach_type);
            (load.insns, load.insn_cnt) = (code.as_ptr() as u64, code.len() as u32);
            (load.license, load.attach_btf_id) = (license.as_ptr() as u64, function);
            (load.log_buf, load.log_size) = (log.as_mut_ptr() as u64, log.len() as u32);
            load.log_level = 1;
        })
    }
    .inspect_err(|_| {
        let log = String::from_utf8_lossy(&log);
        tracing::debug!("the verifier's log for {target:?}: {}", log.trim_end_matches('\0'));
    })?;
    let program = program.as_raw_fd() as u32;
    // SAFETY: the only address is the tracepoint's name, which the kernel reads.
    unsafe {
        match target {
            Target::RawTracepoint(name) => create(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, |attributes| {
                attributes.raw_tracepoint.name = name.as_ptr() as u64;
                attributes.raw_tracepoint.prog_fd = program;
            }),
            _ => create(bpf_cmd::BPF_LINK_CREATE, |attributes| {
                attributes.link_create.__bindgen_anon_1.prog_fd = program;
                attributes.link_create.attach_type = attach_type;
            }),
        }
    }
}

/// A file whose reads run an iterator's program, and return what that writes.
pub fn iterate(link: &OwnedFd) -> io::Result<File> {
    // SAFETY: no address is passed.
    unsafe {
        create(bpf_cmd::BPF_ITER_CREATE, |attributes| {
            attributes.iter_create.link_fd = link.as_raw_fd() as u32;
        })
    }
    .map(File::from)
}
