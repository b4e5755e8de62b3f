//! Network namespaces: the one place that makes sockets in a job's.

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

#[derive(Clone, Debug)]
pub struct Netns {
    file: Arc<File>,
    /// Unique among the namespaces that exist.
    pub inode: u64,
}

impl Netns {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self { inode: file.metadata()?.ino(), file: Arc::new(file) })
    }

    /// The namespace of this process.
    pub fn own() -> io::Result<&'static Self> {
        static OWN: OnceLock<Netns> = OnceLock::new();
        match OWN.get() {
            Some(own) => Ok(own),
            None => Self::open(Path::new("/proc/thread-self/ns/net")).map(|own| OWN.get_or_init(|| own)),
        }
    }

    /// Runs `work` with this thread in the namespace. Sockets that it makes stay there.
    pub fn enter<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let own = Self::own()?;
        if own.inode == self.inode {
            return work();
        }
        let go = |to: &Self| move_into_link_name_space(to.as_fd(), Some(LinkNameSpaceType::Network));
        go(self)?;
        let result = work();
        if let Err(error) = go(own) {
            // This thread would go on to make other jobs' sockets in the wrong namespace.
            eprintln!("evalguard: cannot return to its own network namespace: {error}");
            std::process::abort();
        }
        result
    }

    /// A non-blocking socket of the family of `address`.
    pub fn socket(&self, address: IpAddr, kind: SocketType) -> io::Result<OwnedFd> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        self.enter(|| {
            Ok(rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?)
        })
    }

    /// Whether there is a route to `address`. Nothing is sent.
    pub fn routes(&self, address: IpAddr) -> bool {
        let to = std::net::SocketAddr::new(address, 9);
        self.socket(address, SocketType::DGRAM).is_ok_and(|socket| rustix::net::connect(socket, &to).is_ok())
    }

    /// The addresses of the namespace's interfaces, other than loopback addresses.
    pub fn addresses(&self) -> io::Result<Vec<IpAddr>> {
        let mut first = std::ptr::null_mut();
        self.enter(|| {
            // SAFETY: the argument is a place for a pointer.
            if unsafe { libc::getifaddrs(&raw mut first) } == 0 {
                Ok(())
            } else {
                Err(io::Error::last_os_error())
            }
        })?;
        // SAFETY: the list is valid until it is freed, and each address has the type of its family.
        let mut addresses: Vec<IpAddr> = unsafe {
            let entries = std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref());
            let addresses = entries.filter_map(|entry| match entry.ifa_addr.as_ref()?.sa_family.into() {
                libc::AF_INET => {
                    let word = entry.ifa_addr.cast::<libc::sockaddr_in>().read_unaligned().sin_addr.s_addr;
                    Some(Ipv4Addr::from(word.to_ne_bytes()).into())
                }
                libc::AF_INET6 => Some(
                    Ipv6Addr::from(
                        entry.ifa_addr.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr,
                    )
                    .into(),
                ),
                _ => None,
            });
            let addresses = addresses.collect();
            libc::freeifaddrs(first);
            addresses
        };
        addresses.retain(|address| !address.is_loopback());
        addresses.sort_unstable();
        addresses.dedup();
        addresses.shrink_to_fit();
        Ok(addresses)
    }
}

impl AsFd for Netns {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
