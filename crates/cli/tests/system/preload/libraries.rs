//! Code that goes round libc, and sanitizers, get native results with no option.

use std::path::Path;
use std::process::Command;

use super::byway_run;
use crate::support::*;

tests![a_library_with_its_own_system_calls, a_library_that_uses_libc, address_sanitizer];

/// Reads until the file has moved, if it can, and prints whether it has and what `peek` gives.
const PROGRAM: &str = r#"
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>
long peek(int fd, char *byte) __attribute__((weak));
static int warm(int fd) {
    char name[40], byte;
    unsigned flags = 0;
    for (int n = 0; n < 300; n++) pread(fd, &byte, 1, 0);
    sprintf(name, "/proc/self/fdinfo/%d", fd);
    fscanf(fopen(name, "r"), "%*s %*s %*s %o", &flags);
    return !!(flags & O_PATH);
}
int main(int count, char **names) {
    char byte = '-';
    int fd = open("f", O_RDONLY), before = warm(fd);
    long (*call)(int, char *) = count > 1 ? dlsym(dlopen(names[1], RTLD_NOW), "peek") : peek;
    long first = call(fd, &byte);
    int after = warm(fd);
    long second = call(fd, &byte);
    printf("moved %d %d, read %ld %ld %c", before, after, first, second, byte);
}"#;

const RAW_READ: &str = r#"
static long call(long number, long a, long b, long c) {
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return number;
}
long peek(int fd, char *byte) { return call(0, fd, (long)byte, 1); }"#;

/// Its one system call is `gettid`.
const LIBC_READ: &str = r#"
#include <unistd.h>
long peek(int fd, char *byte) {
    long number = 186;
    __asm__ volatile("syscall" : "+a"(number) : : "rcx", "r11");
    return read(fd, byte, 1);
}"#;

fn compile(source: &str, output: &Path, options: &[&str]) -> Result<()> {
    let path = output.with_extension("c");
    std::fs::write(&path, source)?;
    run(Command::new("gcc").arg("-w").arg(path).args(options).arg("-o").arg(output)).map(drop)
}

/// The program's output when it loads the library with `dlopen`, and when it is linked with it.
fn outputs(rig: &Rig, source: &str, level: &str) -> Result<[String; 2]> {
    let [library, loads, links] = ["peek.so", "loads", "links"].map(|name| scratch().join(name));
    compile(source, &library, &[level, "-shared", "-fPIC"])?;
    compile(PROGRAM, &loads, &[])?;
    compile(PROGRAM, &links, &["-Wl,--no-as-needed", &library.to_string_lossy()])?;
    let command = || byway_run(rig, &["--eager"]);
    Ok([run(command().args([loads, library]))?, run(command().arg(links))?])
}

fn rig() -> Result<Rig> {
    need_tool("gcc")?;
    let rig = Rig::new()?;
    rig.volume.file("f", b"abc")?;
    Ok(rig)
}

fn a_library_with_its_own_system_calls() -> Result<()> {
    let rig = rig()?;
    for level in ["-O0", "-O2"] {
        let got = outputs(&rig, RAW_READ, level)?;
        ensure!(got == ["moved 1 0, read 1 1 b", "moved 0 0, read 1 1 b"], "{level}: {got:?}");
    }
    Ok(())
}

fn a_library_that_uses_libc() -> Result<()> {
    let got = outputs(&rig()?, LIBC_READ, "-O2")?;
    ensure!(got == ["moved 1 1, read 1 1 b"; 2], "{got:?}");
    Ok(())
}

fn address_sanitizer() -> Result<()> {
    let (rig, program) = (rig()?, scratch().join("sanitized"));
    let source = format!("{PROGRAM}\n{LIBC_READ}");
    if compile("int main(void) {}", &program, &["-fsanitize=address"]).is_err() {
        return skip("gcc has no AddressSanitizer");
    }
    let own_defaults = r#"const char *__asan_default_options(void) { return "verbosity=0"; }"#;
    for (more, variable) in [("", "ASAN_OPTIONS=verbosity=0"), (own_defaults, "UNUSED=")] {
        compile(&(source.clone() + more), &program, &["-fsanitize=address"])?;
        let mut command = byway_run(&rig, &["--eager"]);
        let got =
            run(command.args(["env", "LSAN_OPTIONS=detect_leaks=0", variable]).arg(&program))?;
        ensure!(got.ends_with("read 1 1 b"), "{got}");
    }
    Ok(())
}
