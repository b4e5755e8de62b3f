//! A witness of every IP packet that reaches the outside: ICMP, raw IP, a lone SYN.

use std::net::IpAddr;
use std::os::fd::OwnedFd;

use parking_lot::Mutex;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, eth, sockopt};

use crate::Lab;

/// The kernel queues packets as they arrive, so there is nothing to wait for before asking.
pub struct Tap {
    socket: OwnedFd,
    packets: Mutex<Vec<Packet>>,
}

#[derive(Clone, Debug)]
pub struct Packet {
    pub destination: IpAddr,
    /// IPv4's protocol, or IPv6's first next header.
    pub protocol: u8,
    /// From the IP header on.
    pub bytes: Vec<u8>,
}

impl Lab {
    /// Starts to capture. It holds 64 MiB between questions.
    pub fn tap(&self) -> Tap {
        let socket = self.outside().enter(|| {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            rustix::net::socket_with(AddressFamily::PACKET, SocketType::DGRAM, flags, Some(eth::ALL))
        });
        let socket = socket.expect("a packet socket");
        sockopt::set_socket_recv_buffer_size_force(&socket, 64 << 20).expect("root may");
        Tap { socket, packets: Mutex::default() }
    }
}

impl Tap {
    /// The packets so far, in both directions.
    pub fn packets(&self) -> Vec<Packet> {
        let (mut packets, mut buffer) = (self.packets.lock(), vec![0; 1 << 17]);
        while let Ok((length, _)) = rustix::net::recv(&self.socket, &mut buffer[..], RecvFlags::empty()) {
            packets.extend(Packet::parse(&buffer[..length]));
        }
        packets.clone()
    }

    pub fn to(&self, addresses: &[IpAddr]) -> Vec<Packet> {
        self.packets().into_iter().filter(|packet| addresses.contains(&packet.destination)).collect()
    }

    /// Whether any one packet held `text`.
    pub fn saw(&self, text: &str) -> bool {
        let holds = |packet: &Packet| packet.bytes.windows(text.len()).any(|part| part == text.as_bytes());
        self.packets().iter().any(holds)
    }

    #[track_caller]
    pub fn assert_nothing_to(&self, addresses: &[IpAddr]) {
        let packets = self.to(addresses);
        assert!(packets.is_empty(), "{} packets got out, the first {:?}", packets.len(), packets[0]);
    }
}

impl Packet {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let (destination, protocol) = match bytes.first()? >> 4 {
            4 => (IpAddr::from(*bytes.get(16..)?.first_chunk::<4>()?), bytes[9]),
            6 => (IpAddr::from(*bytes.get(24..)?.first_chunk::<16>()?), bytes[6]),
            _ => return None,
        };
        Some(Self { destination, protocol, bytes: bytes.to_vec() })
    }
}
