//! What system tests are written with. A module of tests starts with `use crate::support::*`.

pub mod c_library;
mod child;
mod client;
pub mod counters;
mod daemon;
mod data;
pub mod host;
mod operation;
mod property;
pub mod raw;
pub mod recorder;
pub mod runner;
pub mod sys;
mod tools;
mod totals;
mod volume;

pub use std::os::unix::fs::FileExt;

pub use anyhow::{Context, Result, bail, ensure};

pub use child::{Channel, Child, Who};
pub use client::{Api, Client};
pub use daemon::{Daemon, Rig, await_direct, await_kernel};
pub use data::{Fill, KIB, MIB, bytes, contents, patch, same, stored};
pub use operation::{Flags, Handle, Op, Outcome, Reply, outcome};
pub use property::{check, seed};
pub(crate) use runner::{roles, tests};
pub use runner::{scratch, skip};
pub use tools::{byway, eventually, need_root, need_tool, patience, promptly, run, sh};
pub use totals::{CUTS_AND_KILLS, REVOCATIONS, Totals, VERIFIED, count};
pub use volume::{
    Fs, Spec, Volume, ext4, ext4_on_disk, given, through_the_device, xfs, xfs_on_disk,
};
