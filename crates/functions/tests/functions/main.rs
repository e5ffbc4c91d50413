//! The functions against power cuts, failing legs, damaged images and other people's tools.

mod disks;
mod encryption;
mod mirrors;
mod power_cuts;
mod qcow2;
mod simulator;
mod support;
