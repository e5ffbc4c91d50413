//! The routes that a file's I/O can take, the reasons for each, and the policy that chooses.
//!
//! | Route | Who does the I/O |
//! |---|---|
//! | local | The caller, by ordinary system calls |
//! | direct | The device, by block address |
//! | relayed | The daemon, by system calls, for a command that the device cannot serve |

mod cause;
mod operation;
mod policy;
mod route;

pub use cause::{Cause, Step};
pub use operation::{Kind, Operation, Sample};
pub use policy::{Decision, Facts, Policy};
pub use route::{Process, Reason, Route};
