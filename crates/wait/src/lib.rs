//! When a thread that waits for another spins, yields and sleeps.
//!
//! Clients, pollers, the daemon's workers and disks' functions all ask a [`Policy`]. A poller serves
//! many peers at once, so it asks through a [`PollerPolicy`]. Both are pure: the caller gives the time,
//! and does the yielding and sleeping. [`cpus`] asks the kernel what CPUs there are to spin on.

pub mod cpus;
mod policy;
mod poller;

pub use policy::{Action, Peer, Policy, Wait};
pub use poller::{Next, PollerPolicy, Rounds};
