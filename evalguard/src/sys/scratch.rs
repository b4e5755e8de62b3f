//! A network of evalguard's own, with no way out, for `doctor` to try refusals in.

use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;

use rustix::thread::UnshareFlags;

/// Moves this thread, and those that it starts later, to a new network namespace that has only a
/// loopback interface, holding these addresses too.
pub fn enter_network(addresses: &[Ipv4Addr]) -> io::Result<()> {
    // SAFETY: the table of descriptors stays shared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    let configure = |name: &str, request, ifr_ifru| {
        let mut interface = libc::ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru };
        interface.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from as libc::c_char);
        // SAFETY: both requests take a pointer to an `ifreq`, and only read it.
        match unsafe { libc::ioctl(socket.as_raw_fd(), request as _, &raw const interface) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    configure("lo", libc::SIOCSIFFLAGS, libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ })?;
    for (number, address) in addresses.iter().enumerate() {
        // A `sockaddr_in`: two bytes of port, then the address.
        let mut sa_data = [0; 14];
        sa_data[2..6].copy_from_slice(&address.octets().map(|octet| octet as libc::c_char));
        let ifru_addr = libc::sockaddr { sa_family: libc::AF_INET as _, sa_data };
        configure(&format!("lo:{number}"), libc::SIOCSIFADDR, libc::__c_anonymous_ifr_ifru { ifru_addr })?;
    }
    Ok(())
}
