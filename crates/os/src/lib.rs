//! The Linux calls that Byway's clients and its daemon both make. All `unsafe` code is in
//! [`lock`] and [`page_cache`].

pub mod descriptor;
pub mod lock;
pub mod memory;
pub mod page_cache;
pub mod socket;
