//! Other processes: this binary again, running one function as some user.

use std::io::{Read, Write, stdin};
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{self, Command};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use rustix::process::{
    DumpableBehavior, Gid, Pid, Signal, Uid, kill_process, set_dumpable_behavior,
};
use rustix::thread::{UnshareFlags, set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::runner::Role;
use super::{patience, sys};

pub(super) const RUN_ROLE: &str = "--run-role";

/// Whom a child runs as.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Who {
    /// The user who runs the test.
    Same,
    /// This user and group, with no capabilities.
    User(u32),
    /// Root of new user, mount and PID namespaces, who is this user outside them.
    Container(u32),
}

/// Messages between a test and its child.
pub struct Channel(UnixStream);

impl Channel {
    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let body = postcard::to_stdvec(message)?;
        let frame = [&body.len().to_ne_bytes()[..], &body].concat();
        Ok(self.0.write_all(&frame)?)
    }

    pub fn recv<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut len = [0; size_of::<usize>()];
        let arrived = self.0.read_exact(&mut len);
        arrived.context("the other process ended or hangs")?;
        let mut body = vec![0; usize::from_ne_bytes(len)];
        self.0.read_exact(&mut body)?;
        Ok(postcard::from_bytes(&body)?)
    }

    /// Whether a message, or the other side's end, is waiting.
    pub fn is_ready(&self) -> Result<bool> {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        let mut watched = [PollFd::new(&self.0, PollFlags::IN)];
        Ok(poll(&mut watched, Some(&Timespec::default()))? > 0)
    }
}

/// A child process, killed when dropped. It derefs to its [`Channel`].
pub struct Child {
    process: process::Child,
    channel: Channel,
}

impl Child {
    /// Runs `role`, which `roles!` has registered, with `BYWAY_SOCKET` set to `socket`.
    pub fn spawn<F>(role: F, who: Who, socket: &Path) -> Result<Self>
    where
        F: Fn(&mut Channel) -> Result<()>,
    {
        Self::spawn_with(role, who, &[("BYWAY_SOCKET", socket)])
    }

    /// Runs `role` with more variables in its environment.
    pub fn spawn_with<F>(_role: F, who: Who, variables: &[(&str, &Path)]) -> Result<Self>
    where
        F: Fn(&mut Channel) -> Result<()>,
    {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(patience(Duration::from_secs(60))))?;
        let process = Command::new(env::current_exe()?)
            .args([RUN_ROLE, std::any::type_name::<F>()])
            .arg(serde_json::to_string(&who)?)
            .envs(variables.iter().copied())
            .stdin(OwnedFd::from(theirs))
            .spawn()?;
        let channel = Channel(ours);
        Ok(Self { process, channel })
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.process), signal)?)
    }

    /// Kills and reaps the process, which must not have ended by itself.
    pub fn kill(mut self) -> Result<()> {
        self.process.kill()?;
        let status = self.process.wait()?;
        ensure!(status.signal() == Some(libc::SIGKILL), "a child had ended: {status}");
        Ok(())
    }

    /// Waits for the role to return, which it must do with success.
    pub fn finish(mut self) -> Result<()> {
        let status = self.process.wait()?;
        ensure!(status.success(), "a child failed: {status}");
        Ok(())
    }
}

impl Deref for Child {
    type Target = Channel;

    fn deref(&self) -> &Channel {
        &self.channel
    }
}

impl DerefMut for Child {
    fn deref_mut(&mut self) -> &mut Channel {
        &mut self.channel
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// The child's side. It gives up root only now, because other users may not reach this binary.
pub(super) fn run_role(path: &str, who: &str) -> Result<()> {
    let role = inventory::iter::<Role>().find(|role| role.path == path);
    let role = role.with_context(|| format!("{path} is not in a roles! list"))?;
    let mut parent = Channel(stdin().as_fd().try_clone_to_owned()?.into());
    match serde_json::from_str(who)? {
        Who::Same => (role.run)(&mut parent),
        Who::User(id) => become_user(id).and_then(|()| (role.run)(&mut parent)),
        Who::Container(id) => {
            become_user(id)?;
            sys::unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS | UnshareFlags::NEWPID)?;
            fs::write("/proc/self/setgroups", "deny")?;
            fs::write("/proc/self/uid_map", format!("0 {id} 1"))?;
            fs::write("/proc/self/gid_map", format!("0 {id} 1"))?;
            let init = sys::fork(|| (role.run)(&mut parent))?;
            ensure!(sys::succeeded(init)?, "the container failed");
            Ok(())
        }
    }
}

fn become_user(id: u32) -> Result<()> {
    let (user, group) = (Uid::from_raw(id), Gid::from_raw(id));
    set_thread_groups(&[])?;
    set_thread_res_gid(group, group, group)?;
    set_thread_res_uid(user, user, user)?;
    // As after an exec.
    Ok(set_dumpable_behavior(DumpableBehavior::Dumpable)?)
}
