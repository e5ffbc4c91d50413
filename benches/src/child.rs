//! Other processes of a benchmark, such as the daemon: this program again, playing a role.
//!
//! Parent and child talk in lines over the child's standard input and output. A child ends when
//! its input does, so none outlives its parent.

use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::groups::ROLES;

const ROLE_VARIABLE: &str = "BYWAY_BENCH_ROLE";

/// A role's name, and its `main`, which takes the arguments given to [`Child::spawn`].
pub type Role = (&'static str, fn(&[OsString]) -> Result<()>);

/// In a process that [`Child::spawn`] or a daemon started, plays its role and exits.
/// `own_roles` are the program's, beside those of the benchmarks.
pub fn play_role_if_asked(own_roles: &[Role]) {
    byway_kernel_shim::be_gate_if_asked();
    let Some(name) = std::env::var_os(ROLE_VARIABLE) else { return };
    let args: Vec<OsString> = std::env::args_os().skip(1).collect();
    let role =
        ROLES.iter().chain(own_roles).find(|(known, _)| name == *known).context("no such role");
    if let Err(error) = role.and_then(|(_, main)| main(&args)) {
        println!("{error:#}");
        std::process::exit(1);
    }
    std::process::exit(0);
}

/// In a child: tells the parent that it is ready, and yields each line that the parent sends.
pub fn ready() -> impl Iterator<Item = String> {
    println!("ready");
    std::io::stdin().lines().map_while(Result::ok)
}

/// This program, set to play `role`.
pub(crate) fn command(role: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(format!("byway-{role}")).env(ROLE_VARIABLE, role);
    command
}

/// A process playing a role. Dropping it closes its input and waits for it.
pub struct Child {
    process: std::process::Child,
    output: BufReader<ChildStdout>,
}

impl Child {
    /// Starts `role`, and waits until it calls [`ready`].
    pub fn spawn(role: &str, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Self> {
        Self::spawn_with(role, args, &[])
    }

    /// As [`spawn`](Self::spawn), with more variables in the environment.
    pub fn spawn_with(
        role: &str,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
        variables: &[(&str, String)],
    ) -> Result<Self> {
        let mut command = command(role);
        command.envs(variables.iter().cloned()).args(args);
        // Ctrl-C is for the parent alone, which ends its children in the right order.
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.spawn()?;
        let output = BufReader::new(process.stdout.take().context("no pipe")?);
        let mut child = Self { process, output };
        let greeting = child.receive()?;
        ensure!(greeting == "ready", "the {role} did not start: {greeting}");
        Ok(child)
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Sends it a line.
    pub fn send(&mut self, line: &str) -> Result<()> {
        let input = self.process.stdin.as_mut().context("no pipe")?;
        Ok(input.write_all(format!("{line}\n").as_bytes())?)
    }

    /// Waits for its next line.
    pub fn receive(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.output.read_line(&mut line)? > 0, "process {} ended early", self.pid());
        Ok(line.trim_end().into())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // `wait` closes the child's input first.
        let _ = self.process.wait();
    }
}
