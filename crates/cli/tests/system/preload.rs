//! `byway run`: a program gives the results that it gives without Byway.

mod command;
mod faults;
mod libraries;
mod programs;
mod random;
mod traps;

use std::path::PathBuf;
use std::process::Command;

use crate::support::*;

/// `byway run` with `options`, ready for the program and its arguments.
fn byway_run(rig: &Rig, options: &[&str]) -> Command {
    let mut command = rig.daemon.command();
    command.arg("run").args(options).arg("--").current_dir(rig.volume.dir());
    command.env_remove("BYWAY_PREFER_DIRECT");
    command
}

/// Runs `action`, and returns how many operations went direct meanwhile, cache hits included.
fn counting<T>(rig: &Rig, action: impl FnOnce() -> Result<T>) -> Result<(T, u64)> {
    let count = || rig.rt.status().map(|status| status.direct_ops + status.cache.hits);
    let before = count()?;
    Ok((action()?, count()? - before))
}

/// What `byway run` adds to the environment.
pub fn variables(rig: &Rig, options: &[&str]) -> Result<[(&'static str, PathBuf); 2]> {
    let names = ["LD_PRELOAD", "BYWAY_PRELOAD"];
    let values = run(byway_run(rig, options).arg("printenv").args(names))?;
    let mut values = values.lines();
    Ok(names.map(|name| (name, values.next().unwrap_or_default().into())))
}

/// Starts a role in a new folder on the volume, either natively or with every file moving at once.
fn start<F>(rig: &Rig, role: F, is_preloaded: bool) -> Result<Child>
where
    F: Fn(&mut Channel) -> Result<()>,
{
    let dir = rig.volume.path(if is_preloaded { "preloaded" } else { "native" });
    std::fs::create_dir(&dir)?;
    let variables = variables(rig, &["--eager", "--assume-libc"])?;
    let variables = variables.iter().map(|(name, value)| (*name, value.as_path()));
    let variables: Vec<_> = variables.filter(|_| is_preloaded).collect();
    let mut child = Child::spawn_with(role, Who::Same, &variables)?;
    child.send(&dir)?;
    Ok(child)
}

/// The role's side of [`start`].
fn enter(parent: &mut Channel) -> Result<()> {
    Ok(std::env::set_current_dir(parent.recv::<PathBuf>()?)?)
}

/// Whether the descriptor has moved, asked without libc.
fn has_moved(fd: impl std::os::fd::AsFd) -> bool {
    rustix::fs::fcntl_getfl(fd).is_ok_and(|flags| flags.contains(rustix::fs::OFlags::PATH))
}

fn is_preloaded() -> bool {
    std::env::var_os("BYWAY_PRELOAD").is_some()
}
