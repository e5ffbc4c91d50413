//! End-to-end tests: real volumes, the real daemon and separate processes. See docs/testing.md.

mod asynchronous;
mod attributes;
mod bad_input;
mod chains;
mod command;
mod containers;
mod crash;
mod disks;
mod extents;
mod faults;
mod functions;
mod guest;
mod isolation;
mod leases;
mod lifecycle;
mod limits;
mod locks;
mod model;
mod operating;
mod overhead;
mod positions;
mod preload;
mod queues;
mod races;
mod read_cache;
mod redb;
mod routes;
mod semantics;
mod sharing;
mod soak;
#[allow(dead_code, unused_imports, reason = "a toolbox: not every build uses every tool")]
mod support;
mod tenants;
mod volumes;

fn main() -> std::process::ExitCode {
    byway_kernel_shim::be_gate_if_asked();
    match std::env::args().nth(1).as_deref() {
        Some(soak::COMMAND) => soak::main().unwrap_or_else(support::runner::failure),
        _ => support::runner::main(),
    }
}
