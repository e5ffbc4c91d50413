//! The very source files of the rings, the wake-up flags, invalidation and the read cache, compiled against loom's
//! atomics. The tests then try their interleavings and weak-memory outcomes.
//!
//! Those files reach shared state only through `crate::memory` and `crate::sync`, and this crate
//! supplies its own.

// Under `cfg(test)` the included files would bring their unit tests along.
#![cfg(not(test))]

#[path = "../../cache/src/protocol.rs"]
pub mod cache;
#[path = "../../iommu-model/src/epoch.rs"]
pub mod epoch;
pub mod memory;
#[path = "../../nvme/src/ring.rs"]
pub mod ring;
#[path = "../../iommu-model/src/table.rs"]
pub mod table;
#[path = "../../nvme/src/wake.rs"]
pub mod wake;

use byway_iommu_model::DeviceId;
use byway_nvme::spec;

mod sync {
    pub use loom::hint::spin_loop;
    pub use loom::sync::Arc;
    pub use loom::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, fence};

    pub fn sleep(_: std::time::Duration) {
        loom::thread::yield_now();
    }
}
