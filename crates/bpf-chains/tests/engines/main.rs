//! The linker, the engines and the shipped programs, on ordinary files.

mod bad_input;
mod conformance;
mod differential;
mod runner;
mod shipped;
mod support;

fn main() -> std::process::ExitCode {
    runner::main()
}
