//! The guard: a BPF LSM program that closes the one way around a write lease.
//!
//! A descriptor opened with access mode 3 can neither read nor write, so it does not stop a lease.
//! It can still be the destination of `FIDEDUPERANGE`, which on XFS with reflink frees the file's
//! blocks. The guard refuses such a descriptor any change to a protected file, with `ETXTBSY`.
//! Every other call that moves or frees blocks needs an open that the lease notices.
//!
//! The kernel asks the guard once, before it takes the file's locks, and a caller can arrange to
//! wait between the two for as long as it likes. So the guard also notes each file for which it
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
