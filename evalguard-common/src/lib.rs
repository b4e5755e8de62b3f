//! What evalguard's kernel programs and its user space must agree on: address classes, the
//! verdict, the ClientHello reader and the layout of every map.
//!
//! This crate is compiled twice, into the eBPF object and into the `evalguard` binary.

#![cfg_attr(not(test), no_std)]
#![cfg_attr(target_arch = "bpf", feature(core_intrinsics))]
#![cfg_attr(
    target_arch = "bpf",
    expect(internal_features, reason = "core has no read-modify-write atomics for BPF")
)]

pub mod address;
pub mod budget;
pub mod counter;
pub mod event;
pub mod flow;
pub mod hello;
pub mod maps;
pub mod verdict;

pub use address::{Address, Class};
pub use verdict::{Destination, Protocol, Reason, Route, Verdict};
