//! Compiles the guard's BPF program when the `guard` feature is on.

use std::env::var;
use std::process::Command;

const SOURCE: &str = "bpf/guard.bpf.c";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={SOURCE}");
    if var("CARGO_FEATURE_GUARD").is_err() {
        return Ok(());
    }
    let status = Command::new("clang")
        .args(["-target", "bpf", "-mcpu=v3", "-O2", "-g", "-c", SOURCE])
        .arg(format!("-DTARGET_{}", var("CARGO_CFG_TARGET_ARCH")?))
        .arg(format!("-o{}/guard.bpf.o", var("OUT_DIR")?))
        .status()
        .map_err(|error| format!("the `guard` feature needs clang: {error}"))?;
    if !status.success() {
        return Err(format!("clang could not compile {SOURCE}").into());
    }
    Ok(())
}
