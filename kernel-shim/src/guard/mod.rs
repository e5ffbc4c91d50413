//! The guard: a BPF LSM program that closes the ways around a write lease.
//!
//! A descriptor opened with access mode 3 can neither read nor write, so it does not stop a lease.
//! It can still be the destination of `FIDEDUPERANGE`, which on XFS with reflink frees the file's
//! blocks. The guard refuses such a descriptor any change to a protected file, with `ETXTBSY`.
//! And an open with that mode and `O_TRUNC` looks for a lease before it counts as a writer, so a
//! lease can be granted in between; the guard refuses that truncation in the same way. Every other
//! call that moves or frees blocks needs an open that the lease notices.
//!
//! A truncation that the guard has let through already counts as a writer, which the shim looks for
//! after protecting a file. A deduplication does not, and its caller can arrange to wait between the
//! guard and the file's locks for as long as it likes. So the guard also notes each file for which it
//! was asked. Such a file counts as protected only after a moment at which no thread on the
//! machine was inside `FIDEDUPERANGE`, and the same goes for every file until the first such
//! moment after loading.

#[cfg(feature = "guard")]
mod loaded;
#[cfg(feature = "guard")]
pub use loaded::Guard;

#[cfg(not(feature = "guard"))]
mod absent;
#[cfg(not(feature = "guard"))]
pub use absent::Guard;
