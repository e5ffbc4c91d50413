//! The pages of the manual that show Rust, as doctests. A block that names no language counts as Rust.

#![cfg(doctest)]

#[doc = include_str!("../../../README.md")]
mod readme {}

#[doc = include_str!("../../../docs/async.md")]
mod asynchronous {}

#[doc = include_str!("../../../docs/chains.md")]
mod chains {}

#[doc = include_str!("../../../docs/functions.md")]
mod functions {}

#[doc = include_str!("../../../docs/library.md")]
mod library {}

#[doc = include_str!("../../../docs/porting.md")]
mod porting {}
