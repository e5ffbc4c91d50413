//! The engines and the shipped programs, on ordinary files.

mod conformance;
mod differential;
mod hostile;
mod shipped;

use std::fs::File;
use std::io::Write;
use std::process::{Command, Stdio};

use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestRunner};

const CRATE: &str = env!("CARGO_MANIFEST_DIR");

/// Says why a test does not run, where the test harness does not hide it.
#[allow(clippy::explicit_write, reason = "the harness captures eprintln")]
fn skip(why: impl std::fmt::Display) {
    let test = std::thread::current();
    writeln!(std::io::stderr(), "skipped {}: {why}", test.name().unwrap_or("a test")).unwrap();
}

fn installed(clang: &str) -> bool {
    Command::new(clang).arg("--version").output().is_ok()
}

/// Compiles C that follows the header, or reports a skip.
fn compile(flags: &[&str], source: &str) -> Option<Vec<u8>> {
    if !installed("clang") {
        skip("clang is not installed");
        return None;
    }
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("test.c"), source).unwrap();
    let mut clang = Command::new("clang");
    clang.args(["-target", "bpf", "-O2", "-c", "test.c", "-o", "-", "-include"]);
    clang.arg(format!("{CRATE}/include/byway.h")).args(flags).current_dir(&dir);
    let output = clang.stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success());
    Some(output.stdout)
}

fn file_of(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file
}

/// Runs a seeded property test.
fn check<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let rng_seed = RngSeed::Fixed(1);
    let config = Config { cases, rng_seed, failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(proptest::test_runner::contextualize_config(config)).run(
        &strategy,
        |value| {
            test(value);
            Ok(())
        },
    );
    outcome.unwrap();
}

/// Whether the kernel lets this process load programs. If not, reports a skip.
fn kernel_allowed() -> bool {
    let object = std::fs::read(format!("{CRATE}/programs/kv_get.o")).unwrap();
    match byway_bpf_chains::Function::link_in_kernel(&object) {
        Ok(_) => true,
        Err(error) => {
            assert!(!error.to_string().contains("processed"), "the verifier objects: {error}");
            skip(format_args!("the kernel does not load BPF programs: {error}"));
            false
        }
    }
}
