//! TCP and UDP servers that echo what they get, and remember it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket};
use tokio::runtime::Runtime;

use crate::{Lab, Namespace};

/// It remembers bytes before it echoes them, so a client that has its echo has been recorded.
#[derive(Clone, Default)]
pub struct Witness(Arc<Mutex<Vec<Vec<u8>>>>);

impl Lab {
    /// A TCP echo server on one port of several addresses.
    pub fn tcp_witness(&self, namespace: &Namespace, addresses: &[IpAddr], port: u16) -> Witness {
        let witness = Witness::default();
        for &address in addresses {
            let listener = bind_tcp(namespace, self.runtime(), (address, port).into());
            let witness = witness.clone();
            self.runtime().spawn(async move {
                while let Ok((stream, _)) = listener.accept().await {
                    tokio::spawn(witness.clone().echo(witness.add(&[]), stream));
                }
            });
        }
        witness
    }

    /// A UDP echo server on one port of several addresses.
    pub fn udp_witness(&self, namespace: &Namespace, addresses: &[IpAddr], port: u16) -> Witness {
        let witness = Witness::default();
        for &address in addresses {
            let socket = bind_udp(namespace, self.runtime(), (address, port).into());
            let witness = witness.clone();
            self.runtime().spawn(async move {
                let mut buffer = vec![0; 65536];
                while let Ok((length, peer)) = socket.recv_from(&mut buffer).await {
                    witness.add(&buffer[..length]);
                    let _ = socket.send_to(&buffer[..length], peer).await;
                }
            });
        }
        witness
    }
}

impl Witness {
    /// The bytes of each connection, or each datagram.
    pub fn received(&self) -> Vec<Vec<u8>> {
        self.0.lock().clone()
    }

    /// How many connections or datagrams came.
    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    pub fn saw(&self, text: &str) -> bool {
        self.0.lock().iter().any(|bytes| bytes.windows(text.len()).any(|part| part == text.as_bytes()))
    }

    #[track_caller]
    pub fn assert_untouched(&self) {
        assert_eq!(self.count(), 0, "the witness was reached: {:?}", self.received());
    }

    fn add(&self, bytes: &[u8]) -> usize {
        let mut all = self.0.lock();
        all.push(bytes.to_vec());
        all.len() - 1
    }

    async fn echo(self, index: usize, mut stream: TcpStream) -> io::Result<()> {
        let mut buffer = vec![0; 65536];
        while let length @ 1.. = stream.read(&mut buffer).await? {
            self.0.lock()[index].extend_from_slice(&buffer[..length]);
            stream.write_all(&buffer[..length]).await?;
        }
        Ok(())
    }
}

pub(crate) fn bind_tcp(namespace: &Namespace, runtime: &Runtime, address: SocketAddr) -> TcpListener {
    let bound = namespace.enter(|| {
        let _context = runtime.enter();
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.set_nodelay(true)?;
        socket.bind(address)?;
        socket.listen(4096)
    });
    bound.unwrap_or_else(|error| panic!("cannot listen on {address}: {error}"))
}

pub(crate) fn bind_udp(namespace: &Namespace, runtime: &Runtime, address: SocketAddr) -> UdpSocket {
    let bound = namespace.enter(|| {
        let _context = runtime.enter();
        let socket = std::net::UdpSocket::bind(address)?;
        socket.set_nonblocking(true)?;
        UdpSocket::from_std(socket)
    });
    bound.unwrap_or_else(|error| panic!("cannot bind {address}: {error}"))
}
