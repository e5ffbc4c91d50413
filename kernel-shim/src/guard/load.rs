//! Fits `bpf/guard.bpf.c` to the running kernel, and attaches its programs.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use aya_obj::Object;
use aya_obj::btf::{Btf, BtfKind};

use super::bpf::{self, Map, Target};

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guard.bpf.o"));
/// The inode number of the first PID namespace, `PROC_PID_INIT_INO`.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
const HOOKS: [&str; 4] = ["inode_setattr", "file_permission", "mmap_file", "file_ioctl"];
/// Before Linux 6.8 there is no such hook, and 32-bit callers pass `file_ioctl`.
const COMPAT_HOOK: &str = "file_ioctl_compat";

/// The attached programs, and their maps.
#[derive(Debug)]
pub struct Programs {
    pub method: &'static str,
    pub links: Vec<OwnedFd>,
    pub find_dedupes: OwnedFd,
    pub protected: Map,
    pub dedupes: Map,
}

fn refused(what: &str) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::other(format!("the kernel refused {what}: {error}"))
}

pub fn load() -> io::Result<Programs> {
    if fs::metadata("/proc/self/ns/pid")?.ino() != HOST_PID_NAMESPACE {
        return Err(io::Error::other("a PID namespace hides the other threads"));
    }
    let kernel = Btf::from_sys_fs()
        .map_err(|error| io::Error::other(format!("the kernel has no usable BTF: {error}")))?;
    // The parser needs its input aligned, as the heap is and `include_bytes!` is not.
    let mut object = Object::parse(&Vec::from(OBJECT)).map_err(io::Error::other)?;
    object.relocate_btf(&kernel).map_err(io::Error::other)?;
    let mut maps = create_maps(&mut object).map_err(refused("its maps"))?;
    maps[".bss"].insert(&0u32.to_ne_bytes(), std::process::id().into())?;

    let id =
        |name: &str| kernel.id_by_type_name_kind(name, BtfKind::Func).map_err(io::Error::other);
    let attach = |program: &str, target| {
        let code = &object.functions[&object.programs[program].function_key()].instructions;
        bpf::attach(code, &object.license, target).map_err(refused(program))
    };
    let has_compat_hook = id(&format!("security_{COMPAT_HOOK}")).is_ok();
    let attach_hooks = |prefix: &str, target: fn(u32) -> Target<'static>| {
        let hooks = HOOKS.into_iter().chain(has_compat_hook.then_some(COMPAT_HOOK));
        let links = hooks.map(|hook| attach(hook, target(id(&format!("{prefix}{hook}"))?)));
        links.collect::<io::Result<Vec<_>>>()
    };
    // The kernel attaches LSM programs even when it will never call them.
    let modules = fs::read_to_string("/sys/kernel/security/lsm").unwrap_or_default();
    let has_lsm = modules.trim().split(',').any(|name| name == "bpf");
    let by_lsm =
        || attach_hooks("bpf_lsm_", Target::Lsm).inspect_err(|error| tracing::debug!(%error));
    let (method, mut links) = match has_lsm.then(by_lsm) {
        Some(Ok(links)) => ("the BPF LSM", links),
        _ => ("fmod_ret", attach_hooks("security_", Target::FmodRet)?),
    };
    links.push(attach("on_exit", Target::RawTracepoint(c"sched_process_exit"))?);
    links.push(attach("on_last_close", Target::Fentry(id("locks_remove_file")?))?);
    let find_dedupes = attach("find_dedupes", Target::Iterator(id("bpf_iter_task")?))?;
    let mut map = |name| maps.remove(name).expect("the object defines it");
    Ok(Programs {
        method,
        links,
        find_dedupes,
        protected: map("protected"),
        dedupes: map("dedupes"),
    })
}

/// Makes the object's maps, and points its instructions at them.
fn create_maps(object: &mut Object) -> io::Result<HashMap<String, Map>> {
    let definitions = std::mem::take(&mut object.maps);
    let maps = definitions.iter().map(|(name, it)| Ok((name.clone(), Map::create(it)?)));
    let maps: HashMap<_, _> = maps.collect::<io::Result<_>>()?;
    let created = definitions.iter().map(|(name, it)| (&**name, maps[name].fd.as_raw_fd(), it));
    let code_sections: HashSet<_> = object.functions.keys().map(|(section, _)| *section).collect();
    object.relocate_maps(created, &code_sections).map_err(io::Error::other)?;
    Ok(maps)
}

#[cfg(all(test, feature = "guard"))]
mod tests {
    use super::OBJECT;

    /// The object's `stamp`: its source's checksum, and its compiler.
    fn stamp(object: &[u8]) -> (&[u8], &[u8]) {
        let mut strings = object.split(|byte| *byte == 0);
        let stamp =
            strings.find(|string| string.windows(7).any(|part| part == b"source ")).unwrap();
        let start = stamp.windows(7).position(|part| part == b"source ").unwrap();
        stamp[start + 7..].split_at(8)
    }

    #[test]
    fn the_committed_object_is_built_from_the_source() {
        let committed = include_bytes!("../../bpf/guard.bpf.o");
        let remedy = concat!("run: cp ", env!("OUT_DIR"), "/guard.bpf.o kernel-shim/bpf/");
        let ((source, compiler), (our_source, our_compiler)) = (stamp(committed), stamp(OBJECT));
        assert!(source == our_source, "the source has changed; {remedy}");
        // Another version of clang may choose other instructions.
        assert!(compiler != our_compiler || committed == OBJECT, "the objects differ; {remedy}");
    }
}
