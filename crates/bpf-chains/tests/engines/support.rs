//! Compilers, files and seeded inputs for the tests.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;

use byway_bpf_chains::chain::{Chain, Read, SCRATCH_BYTES};
use byway_bpf_chains::{Compiled, Engine, Function, Interpreter, RunChain};
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use zerocopy::IntoBytes;

pub(crate) use crate::runner::{Outcome, Skip, tests};

pub const CRATE: &str = env!("CARGO_MANIFEST_DIR");

/// What `tool --version` prints. Skips the test if the tool is not installed.
pub fn need_tool(tool: &str) -> Outcome<String> {
    let output = Command::new(tool).arg("--version").output();
    let output = output.map_err(|_| Skip(format!("{tool} is not installed")))?;
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Skips the test unless the kernel lets this process load BPF programs.
pub fn need_kernel() -> Outcome {
    let Err(error) = Function::link_in_kernel(&shipped_object("kv_get")) else { return Ok(()) };
    assert!(!error.to_string().contains("processed"), "the verifier refuses kv_get: {error}");
    Err(Skip(format!("the kernel does not load BPF programs: {error}")))
}

pub fn shipped_object(name: &str) -> Vec<u8> {
    std::fs::read(format!("{CRATE}/programs/{name}.o")).unwrap()
}

/// The object for `source`, which may use `byway.h`, or the compiler's messages.
pub fn try_compile(clang: &str, flags: &[&str], source: &str) -> Result<Vec<u8>, String> {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("test.c"), source).unwrap();
    let mut clang = Command::new(clang);
    clang.args(["-target", "bpf", "-O2", "-fno-crash-diagnostics", "-c", "test.c", "-o", "-"]);
    // The linker is tested on unoptimised code too.
    clang.arg("-DBYWAY_ALLOW_O0");
    clang.args(["-include", &format!("{CRATE}/include/byway.h")]).args(flags);
    let output = clang.current_dir(&dir).output().unwrap();
    let messages = String::from_utf8_lossy(&output.stderr).into();
    if output.status.success() { Ok(output.stdout) } else { Err(messages) }
}

/// Compiles `source` with the default clang.
pub fn compile(flags: &[&str], source: &str) -> Outcome<Vec<u8>> {
    need_tool("clang")?;
    Ok(try_compile("clang", flags, source).unwrap_or_else(|messages| panic!("{messages}")))
}

pub fn file_of(bytes: &[u8]) -> File {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(bytes, 0).unwrap();
    file
}

/// A chain's result, or its error as text.
pub type Ran = Result<Vec<u8>, String>;

/// Runs a chain whose first read is all of `file`, in the function's own engine.
pub fn run(function: &Function, file: &[u8], input: &[u64]) -> Ran {
    let (request, mut result) =
        (function.request(0, file.len(), input.as_bytes()), [0; SCRATCH_BYTES]);
    let len = file_of(file).run_chain(request, &mut result).map_err(|error| error.to_string())?;
    Ok(result[..len].into())
}

/// Like [`run`], in both of the crate's engines.
pub fn run_in_each_engine(
    function: &Function,
    file: &[u8],
    input: &[u64],
) -> [(&'static str, Ran); 2] {
    let (first, file) = (Read { offset: 0, len: file.len() as u64 }, file_of(file));
    let (program, input) = (function.program(), input.as_bytes());
    let run = |engine: &dyn Engine| {
        let mut chain = Chain::new(program);
        chain.start(first, input.len()).unwrap().copy_from_slice(input);
        let outcome =
            chain.finish(engine, |_, buffer, offset| file.read_at(buffer, offset)).unwrap();
        outcome.map(Vec::from).map_err(|failure| function.explain(failure).to_string())
    };
    [
        ("Cranelift", run(&Compiled::new(program.clone()).unwrap())),
        ("the interpreter", run(&Interpreter::new(program.clone()))),
    ]
}

/// Runs a seeded property test.
pub fn check<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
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
