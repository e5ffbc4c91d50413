//! The Linux calls that Byway's clients and its daemon both make. All `unsafe` code is in
//! [`page_cache`].

pub mod descriptor;
pub mod page_cache;
pub mod socket;
