//! Provides the guard's BPF object: the committed one, or with the `guard` feature one built from
//! its source.

use std::path::{Path, PathBuf};

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

fn main() -> Result {
    println!("cargo::rerun-if-changed=bpf");
    provide(&PathBuf::from(std::env::var("OUT_DIR")?).join("guard.bpf.o"))
}

#[cfg(not(feature = "guard"))]
fn provide(object: &Path) -> Result {
    Ok(std::fs::write(object, std::fs::read("bpf/guard.bpf.o")?)?)
}

#[cfg(feature = "guard")]
fn provide(object: &Path) -> Result {
    const SOURCE: &str = "bpf/guard.bpf.c";
    let unlinked = object.with_extension("unlinked.o");
    let status = std::process::Command::new("clang")
        .args(["-target", "bpfel", "-mcpu=v3", "-O2", "-g", "-fdebug-compilation-dir=.", "-Wall"])
        .arg(format!("-DSOURCE_CRC=\"{:08x}\"", crc32fast::hash(&std::fs::read(SOURCE)?)))
        .args(["-c", SOURCE, "-o"])
        .arg(&unlinked)
        .status()
        .map_err(|error| format!("the `guard` feature needs clang: {error}"))?;
    if !status.success() {
        return Err(format!("clang could not compile {SOURCE}").into());
    }
    // libbpf's linker checks the object, drops its DWARF and deduplicates its BTF.
    let mut linker = libbpf_rs::Linker::new(object)?;
    linker.add_file(&unlinked)?;
    Ok(linker.link()?)
}
