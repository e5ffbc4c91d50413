//! Chains: a whole series of dependent reads, such as an index lookup, in one command.
//!
//! A [`Function`] is a BPF program that looks at each read and names the next. The device runs it,
//! or this process does on the local route. [`kv`], [`runs`] and [`filter`] are ready-made.
//!
//! ```
//! use byway::chain::kv;
//!
//! # let dir = tempfile::tempdir()?;
//! # let path = dir.path().join("keys.db");
//! let rt = byway::Runtime::new()?;
//! kv::create(std::io::BufWriter::new(rt.create(&path)?), 2)?;
//! let db = rt.open(&path)?;
//! assert_eq!(kv::trim(&kv::get(&db, 42)?.unwrap()), b"42");
//!
//! let mut queue = rt.queue(32, kv::VALUE_BYTES)?;
//! for slot in 0..32 {
//!     queue.chain(slot, &db, kv::Get::new(slot as u64).request())?;
//! }
//! while let Some(done) = queue.wait() {
//!     let value = kv::Get::value(&queue.buffer(done.slot)[..done.result?]).unwrap();
//!     assert_eq!(kv::trim(value), done.slot.to_string().as_bytes());
//! }
//! # std::io::Result::Ok(())
//! ```

pub use byway_bpf_chains::chain::{Failure, MAX_FILES, MAX_RESULT_BYTES, Read, SCRATCH_BYTES};
pub use byway_bpf_chains::programs::{filter, kv, runs};
pub use byway_bpf_chains::{
    ChainError, Fault, FaultKind, Function, HEADER, Request, RunChain, SourceLine,
};
