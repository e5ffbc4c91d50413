//! Serving a disk through the router: a [`Supervisor`], and the function process that it keeps running.

mod classifier;
mod confine;
mod process;
mod supervisor;
mod worker;

pub use classifier::Classifier;
pub use process::run_function;
pub use supervisor::Supervisor;
