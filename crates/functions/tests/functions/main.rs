//! The functions against power cuts, failing legs, damaged images and other people's tools.

mod backing;
mod classifiers;
mod disks;
mod encryption;
mod mirrors;
mod nbd;
mod power_cuts;
mod qcow2;
mod released;
mod reshape;
mod runner;
mod simulator;
mod support;

fn main() -> std::process::ExitCode {
    runner::main()
}
