//! Everything that hands memory to io_uring.

#![allow(unsafe_code, reason = "io_uring's queues, and the buffers that its requests name")]

mod in_flight;
mod passthrough;
mod registry;
mod ring;

pub(crate) use in_flight::{InFlight, Io};
pub(crate) use passthrough::PassthroughQueue;
pub use passthrough::{Namespace, PassthroughRing};
pub use registry::{Registration, Registry};
pub use ring::{Event, Ring};
