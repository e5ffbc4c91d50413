//! The linker, the engines and the shipped programs, on ordinary files.

mod bad_input;
mod c_language;
mod conformance;
mod differential;
mod generated;
mod runner;
mod shipped;
mod support;

fn main() -> std::process::ExitCode {
    runner::main()
}
