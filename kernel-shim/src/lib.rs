//! The kernel shim: the daemon's privileged half.
//!
//! It admits clients and hands each a controller whose queues carry its PASID. It makes a file's
//! block addresses stay valid by being the file's only opener, under a write lease, and withdraws
//! the file's table before anyone else's `open` or `truncate` may go on.
//!
//! | Thread | Job | May wait for |
//! |---|---|---|
//! | the caller's, in [`Daemon::watch`] | serves folders as they appear, and gives up those that go | a folder's file system |
//! | two for each client | its control requests; its controller | that client, the file system |
//! | gate, a process for each volume | answers outsiders' opens; sets mtime; keeps locks | a lease's release; a thaw |
//! | one for each gate | answers it, and keeps it running | nothing |
//! | monitor | hears of lease breaks, closes and changes of attributes | nothing |
//! | a pool for each volume | brings files back to the direct route; closes them | that volume |
//! | watchdog | puts off the process's death while all is well | nothing |
//!
//! Locks are taken in this order: a file's `writeback` or `changes`, its `phase`, then any table of
//! the daemon's.

mod admit;
mod config;
mod credentials;
mod daemon;
mod error;
mod file;
mod files;
mod folders;
mod gate;
mod guard;
mod health;
mod holders;
mod ledger;
mod listener;
mod medium;
mod monitor;
mod page_cache;
mod pool;
mod recalls;
mod reload;
mod served;
mod services;
mod session;
mod status;
mod sys;
mod tenant;
mod watchdog;

pub use byway_nvme_emu::Timing;
pub use config::{Config, Limits};
pub use daemon::{Daemon, Wake};
pub use error::StartError;
pub use gate::be_gate_if_asked;
pub use guard::Guard;
pub use listener::SocketAccess;
pub use medium::kernel_writes_mounted_devices;
pub use status::Observer;
pub use tenant::{Members, TenantConfig};
