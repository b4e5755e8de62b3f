//! Linux: cgroups, namespaces, sockets and privileges. The only unsafe code in this crate.

#![allow(unsafe_code, reason = "system calls that no safe library wraps")]

pub mod cgroup;
pub mod peer;

/// Bytes from the operating system's generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    let filled = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty());
    assert_eq!(filled, Ok(N), "getrandom fills up to 256 bytes in one call");
    bytes
}
