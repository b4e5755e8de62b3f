//! Linux: cgroups, namespaces, sockets and privileges. The only unsafe code in this crate.

#![allow(unsafe_code, reason = "system calls that no safe library wraps")]

pub mod account;
pub mod bpf;
pub mod cgroup;
mod child;
pub mod diag;
pub mod heap;
pub mod mounts;
pub mod netns;
pub mod nss;
pub mod peer;
pub mod scratch;
pub mod seccomp;
pub mod sockets;
pub mod spawn;
pub mod unix;
pub mod userns;

/// Bytes from the operating system's generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    let filled = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty());
    assert_eq!(filled, Ok(N), "getrandom fills up to 256 bytes in one call");
    bytes
}

/// The text of a field that the kernel pads with zeros.
pub fn c_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

/// Nanoseconds since boot, the clock of the kernel programs.
pub fn since_boot() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// Tells this boot from every other.
pub fn boot_id() -> std::io::Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

/// Lets a task wait until a descriptor is readable.
pub fn readable(fd: std::os::fd::OwnedFd) -> std::io::Result<tokio::io::unix::AsyncFd<std::os::fd::OwnedFd>> {
    // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it lives.
    Ok(unsafe { tokio::io::unix::AsyncFd::register_with_interest(fd, tokio::io::Interest::READABLE) }?)
}
