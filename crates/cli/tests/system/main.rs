//! End-to-end tests: real volumes, the real daemon and separate processes. See docs/testing.md.

mod attributes;
mod extents;
#[allow(dead_code, unused_imports, reason = "a toolbox: not every build uses every tool")]
mod support;

fn main() -> std::process::ExitCode {
    support::runner::main()
}
