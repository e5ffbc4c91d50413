//! The routes that a file's I/O can take, and the reasons for each.
//!
//! | Route | Who does the I/O |
//! |---|---|
//! | local | The caller, by ordinary system calls |
//! | direct | The device, by block address |
//! | relayed | The daemon, by system calls, for a command that the device cannot serve |

mod cause;
mod route;

pub use cause::{Cause, Step};
pub use route::{Process, Reason, Route};
