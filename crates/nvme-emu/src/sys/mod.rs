//! The system calls that have no safe wrapper.

mod exit_watch;
mod interrupt;
mod sigbus;

pub use self::exit_watch::ExitWatch;
pub use self::interrupt::Interrupter;
pub use self::sigbus::RecoverableMapping;
