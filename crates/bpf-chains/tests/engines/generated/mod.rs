//! Random C programs, which must give the result of their native build or be refused by name.

mod generator;

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use byway_bpf_chains::Function;

use crate::support::*;

tests![
    programs_match_their_native_build("clang"),
    programs_match_their_native_build("clang-16"),
    programs_match_their_native_build("clang-19"),
    programs_match_their_native_build("clang-22"),
];

const LEVELS: [&str; 6] = ["-O2", "-O1", "-Os", "-O0", "-O3", "-Oz"];
/// The builds of each program, at different levels.
const BUILDS: usize = 2;

fn setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |value| value.parse().expect(variable))
}

/// The result of `source` on `file`. Undefined behaviour would be the generator's fault, and traps.
fn native_result(source: &str, file: &[u8]) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("test.c"), source).unwrap();
    let mut gcc = Command::new("gcc");
    gcc.args([
        "-w",
        "-Wno-psabi",
        "-fsanitize=undefined",
        "-fsanitize-undefined-trap-on-error",
        "-I.",
    ]);
    gcc.args([format!("-I{CRATE}/include"), format!("{CRATE}/tests/engines/generated/native.c")]);
    assert!(gcc.current_dir(&dir).status().unwrap().success(), "{source}");
    let output = Command::new(dir.path().join("a.out")).stdin(file_of(file)).output().unwrap();
    assert!(output.status.success(), "natively, {}:\n{source}", output.status);
    output.stdout
}

/// Builds a program for BPF and runs it. Returns how that went, unless it went wrong.
fn compare(
    clang: &str,
    flags: &[&str],
    source: &generator::Source,
    file: &[u8],
    expected: &[u8],
) -> Result<&'static str, String> {
    let object = match try_compile(clang, flags, &source.text) {
        Ok(object) => object,
        Err(messages) if messages.contains("stack limit") => return Ok("too much stack for clang"),
        Err(messages) if messages.contains("submit a bug report") => return Ok("clang crashed"),
        Err(messages) => return Err(messages),
    };
    let function = match Function::link(&object).map_err(|error| error.to_string()) {
        Ok(function) => function,
        Err(error) if error.contains("instructions; the limit") => return Ok("too long"),
        Err(error) if source.refusals.iter().any(|name| error.contains(name)) => {
            return Ok("refused");
        }
        Err(error) => return Err(error),
    };
    for (engine, result) in run_in_each_engine(&function, file, &[]) {
        match result {
            Ok(result) if result == expected => {}
            Err(error) if !flags.contains(&"-g") && source.refusals.contains(&"stack frame") => {
                // Without DWARF the size of a frame is unknown, until a store falls below it.
                let is_overrun = error.contains("stack frame") || error.contains("writes outside");
                return if is_overrun { Ok("stopped at an overrun") } else { Err(error) };
            }
            Err(error) if error.contains("ran out of fuel") => return Ok("too slow"),
            other => return Err(format!("{engine}: {other:?}, not {expected:?}")),
        }
    }
    // On request only, since the kernel's verifier takes minutes over a few of these programs.
    if setting("BYWAY_BPF_KERNEL", 0) == 0 {
        return Ok("right");
    }
    let Ok(in_kernel) = Function::link_in_kernel(&object) else { return Ok("right") };
    match run(&in_kernel, file, &[]) {
        Ok(result) if result == expected => Ok("right, in the kernel too"),
        other => Err(format!("the kernel: {other:?}, not {expected:?}")),
    }
}

fn programs_match_their_native_build(clang: &str) -> Outcome {
    need_tool("gcc")?;
    need_tool(clang)?;
    let newest = if try_compile(clang, &["-mcpu=v4"], "").is_ok() { 4 } else { 3 };
    let (first, cases) = (setting("BYWAY_PROPTEST_SEED", 1), setting("BYWAY_PROPTEST_CASES", 6));
    let (mut outcomes, mut failures) = (BTreeMap::<_, u64>::new(), 0);
    for seed in first..first + cases {
        let mut random = fastrand::Rng::with_seed(!seed);
        let version = random.u8(1..=newest);
        let (cpu, source) = (format!("-mcpu=v{version}"), generator::generate(seed, version));
        let file: Vec<_> = (0..512).map(|_| random.u8(..)).collect();
        let expected = native_result(&source.text, &file);
        for level in
            LEVELS.into_iter().cycle().skip(seed as usize % LEVELS.len() * BUILDS).take(BUILDS)
        {
            let debug = random.choice(["-g", "-g", "-g", "-g0"]).unwrap();
            let extra = ["-w", "-w", "-fdata-sections", "-ffunction-sections", "-fcommon"];
            let flags = [level, &cpu, debug, random.choice(extra).unwrap(), "-ffreestanding", "-w"];
            match compare(clang, &flags, &source, &file, &expected) {
                Ok(outcome) => *outcomes.entry(outcome).or_default() += 1,
                Err(error) => {
                    let path = format!("{}/{clang}-seed-{seed}.c", env!("CARGO_TARGET_TMPDIR"));
                    fs::write(&path, &source.text).unwrap();
                    eprintln!("{clang} {} {path}: {error}", flags.join(" "));
                    failures += 1;
                }
            }
        }
    }
    if std::env::var_os("BYWAY_PROPTEST_CASES").is_some() {
        eprintln!("{clang}: {outcomes:?}");
    }
    assert_eq!(failures, 0, "builds went wrong");
    let right = outcomes.iter().filter(|(outcome, _)| outcome.starts_with("right"));
    assert!(right.map(|(_, count)| count).sum::<u64>() >= cases, "too few ran: {outcomes:?}");
    Ok(())
}
