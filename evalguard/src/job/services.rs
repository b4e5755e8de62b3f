//! evalguard's sockets in a seat's network namespace, where the kernel redirects the job.

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::task::{self, Poll};
use std::time::Duration;

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use evalguard_common::flow::{Flow, Stage};
use evalguard_common::maps::{Origin, OriginKey, Ports, Process};
use evalguard_common::verdict::DNS_PORT;
use evalguard_common::{Destination, Protocol};
use futures_util::FutureExt;
use futures_util::stream::{FuturesUnordered, StreamExt};
use rustix::net::{RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use tokio::io::AsyncWriteExt;
use tokio::io::unix::AsyncFd;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::codec::LengthDelimitedCodec;
use tokio_util::task::TaskTracker;

use super::client::GatewayClient;
use super::lookup::{Place, Reply};
use crate::dns::Transport;
use crate::gateway::{self, Entrance};
use crate::sys::{self, sockets};

/// How many of a seat's queries wait for upstream, and how many TCP connections it has to the responder.
const WAITING: usize = 1024;
const DNS_CONNECTIONS: usize = 128;
/// How many queries of one of those wait for upstream.
const PIPELINED: usize = 8;
const DNS_PATIENCE: Duration = Duration::from_secs(10);
/// Room for a burst of queries: about two thousand.
const QUERY_BUFFER: usize = 1 << 20;
/// How many queries or connections are taken before other jobs get a turn.
const BATCH: usize = 32;

pub struct Services {
    pub place: Arc<Place>,
    pub ports: Ports,
    shared: Arc<Shared>,
}

struct Shared {
    place: Arc<Place>,
    entrance: Entrance,
    listeners: TaskTracker,
    waiting: Arc<Semaphore>,
    dns_connections: Arc<Semaphore>,
}

struct Socket {
    fd: AsyncFd<OwnedFd>,
    protocol: Protocol,
    /// How the kernel names it in `ORIGINS`.
    number: u64,
    /// How many datagrams it had dropped at the last look.
    dropped: AtomicU32,
}

impl Services {
    /// Takes the ports `before` if they are free.
    pub fn open(place: Arc<Place>, before: Ports) -> Result<Self> {
        let mut sockets = Vec::new();
        let mut open = |address: IpAddr, protocol, port| -> Result<u16> {
            match Socket::open(&place, address, protocol, port) {
                Ok((socket, port)) => {
                    sockets.push(Arc::new(socket));
                    Ok(port)
                }
                // Then the job has no IPv6 sockets either.
                Err(error) if address.is_ipv6() && is_errno(&error, libc::EAFNOSUPPORT) => Ok(0),
                Err(error) => Err(error.context("cannot open a socket in the job's network namespace")),
            }
        };
        let (v4, v6) = (Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into());
        let ports = Ports {
            tcp4: open(v4, Protocol::Tcp, before.tcp4)?,
            udp4: open(v4, Protocol::Udp, before.udp4)?,
            tcp6: open(v6, Protocol::Tcp, before.tcp6)?,
            udp6: open(v6, Protocol::Udp, before.udp6)?,
        };
        let shared = Arc::new(Shared {
            entrance: place.job.supervisor.gateway.entrance(Arc::new(GatewayClient(place.clone()))),
            place: place.clone(),
            listeners: TaskTracker::new(),
            waiting: Arc::new(Semaphore::new(WAITING)),
            dns_connections: Arc::new(Semaphore::new(DNS_CONNECTIONS)),
        });
        shared.listeners.spawn(shared.clone().listen(sockets));
        Ok(Self { place, ports, shared })
    }

    pub async fn close(self) {
        self.place.closed.cancel();
        self.shared.listeners.close();
        self.shared.listeners.wait().await;
        self.shared.entrance.close().await;
    }
}

impl Socket {
    fn open(place: &Place, address: IpAddr, protocol: Protocol, port: u16) -> Result<(Self, u16)> {
        let (job, tcp) = (&place.job, protocol == Protocol::Tcp);
        let fd = place.netns.socket(address, if tcp { SocketType::STREAM } else { SocketType::DGRAM })?;
        // A new container's loopback may still be down.
        sockopt::set_ip_freebind(&fd, true)?;
        if tcp {
            sockopt::set_socket_reuseaddr(&fd, true)?;
            // Loopback has no congestion, and a node's default may be BBR, which paces with timers.
            sockopt::set_tcp_congestion(&fd, "reno")?;
        } else {
            job.supervisor.programs()?.admit_only_lookups(&fd)?;
            sockopt::set_socket_recv_buffer_size_force(&fd, QUERY_BUFFER)?;
        }
        let bind = |port| rustix::net::bind(&fd, &SocketAddr::new(address, port));
        bind(port).or_else(|_| bind(0))?;
        if tcp {
            rustix::net::listen(&fd, 4096)?;
        }
        let number = super::new_serial();
        let flow = Flow { serial: job.serial, stage: Stage::SERVICE, meter: number, ..Flow::zeroed() };
        job.supervisor
            .maps
            .flows
            .put(&fd.as_raw_fd(), &flow)
            .context("cannot show the socket to the kernel")?;
        let port = SocketAddr::try_from(rustix::net::getsockname(&fd)?)?.port();
        Ok((Self { fd: sys::readable(fd)?, protocol, number, dropped: 0.into() }, port))
    }

    fn origin_key(&self, peer: SocketAddr) -> OriginKey {
        OriginKey {
            service: self.number,
            from: Destination::new(peer.ip().into(), peer.port(), self.protocol),
            padding: 0,
        }
    }
}

impl Shared {
    /// One task for all of a seat's sockets, since a task is among an idle job's largest parts.
    async fn listen(self: Arc<Self>, sockets: Vec<Arc<Socket>>) {
        let any_ready = |cx: &mut task::Context<'_>| {
            let any = sockets.iter().any(|socket| socket.fd.poll_read_ready(cx).is_ready());
            if any { Poll::Ready(()) } else { Poll::Pending }
        };
        while self.place.closed.run_until_cancelled(poll_fn(any_ready)).await.is_some() {
            let (mut failed, mut more) = (false, false);
            for socket in &sockets {
                let Some(Ok(mut ready)) = socket.fd.readable().now_or_never() else { continue };
                match self.take(socket, BATCH).map_err(|error| error.kind()) {
                    Err(io::ErrorKind::WouldBlock) => ready.clear_ready(),
                    Err(io::ErrorKind::ConnectionAborted) | Ok(()) => more = true,
                    // Most likely out of descriptors.
                    Err(_) => failed = true,
                }
            }
            if failed {
                Box::pin(sleep(Duration::from_millis(20))).await
            } else if more {
                tokio::task::yield_now().await
            }
        }
        // What the job sent before it ended is still judged and logged.
        sockets.iter().for_each(|socket| _ = self.take(socket, WAITING * 4));
    }

    /// Takes up to `most` connections or queries.
    fn take(self: &Arc<Self>, socket: &Arc<Socket>, most: usize) -> io::Result<()> {
        if socket.protocol == Protocol::Tcp {
            return (0..most).try_for_each(|_| self.accept(socket));
        }
        let received = (0..most).try_for_each(|_| self.receive(socket));
        // Queries that overflowed the buffer were attempts too.
        let dropped = sockets::dropped(socket.fd.as_fd());
        self.place.job.miss(dropped.wrapping_sub(socket.dropped.swap(dropped, Relaxed)).into());
        received
    }

    fn accept(self: &Arc<Self>, socket: &Socket) -> io::Result<()> {
        let (connection, peer) =
            rustix::net::acceptfrom_with(&socket.fd, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?;
        let peer = peer.and_then(|peer| SocketAddr::try_from(peer).ok());
        // Only the job's own connections have an origin. Anyone else's is closed.
        let origins = &self.place.job.supervisor.maps.origins;
        let Some(Origin { to, process }) = peer.and_then(|peer| origins.take(&socket.origin_key(peer)))
        else {
            return Ok(());
        };
        if to.port != DNS_PORT {
            let destination = SocketAddr::new(to.address.into(), to.port);
            let command = sys::c_text(bytemuck::bytes_of(&process.command));
            self.entrance
                .serve(connection.into(), gateway::Origin { destination, pid: process.pid, command });
        } else if let Ok(turn) = self.dns_connections.clone().try_acquire_owned() {
            let (this, connection) = (self.clone(), tokio::net::TcpStream::from_std(connection.into())?);
            self.listeners.spawn(async move {
                let _turn = turn;
                this.converse(connection, process).await
            });
        } else {
            self.place.job.miss(1);
        }
        Ok(())
    }

    /// DNS over TCP. Answers leave as they are ready (RFC 7766, section 6.2.1.1). Once the seat is
    /// closing, only what has arrived is read.
    async fn converse(&self, mut connection: tokio::net::TcpStream, process: Process) -> io::Result<()> {
        connection.set_nodelay(true)?;
        let (input, mut output) = connection.split();
        let mut queries = LengthDelimitedCodec::builder().length_field_type::<u16>().new_read(input).fuse();
        let mut lookups = FuturesUnordered::new();
        while !(queries.is_done() && lookups.is_empty()) {
            let step = async {
                let reply = tokio::select! {
                    query = queries.next(), if !queries.is_done() && lookups.len() < PIPELINED => {
                        let Some(query) = query.transpose()? else { return Ok(()) };
                        match self.place.respond(&query, &process, Transport::Tcp) {
                            Reply::Now(reply) => reply,
                            Reply::Later(lookup) => {
                                lookups.push(lookup.finish());
                                return Ok(());
                            }
                        }
                    }
                    Some(reply) = lookups.next() => reply,
                    () = sleep(DNS_PATIENCE), if lookups.is_empty() => return Err(io::ErrorKind::TimedOut.into()),
                };
                let reply = reply.ok_or(io::ErrorKind::InvalidData)?;
                let framed = [&(reply.len() as u16).to_be_bytes(), &*reply].concat();
                timeout(DNS_PATIENCE, output.write_all(&framed)).await?
            };
            let last_call = async {
                self.place.closed.cancelled().await;
                sleep(Duration::from_millis(10)).await;
            };
            tokio::select! {
                outcome = step => outcome?,
                () = last_call => break,
            }
        }
        Ok(())
    }

    fn receive(self: &Arc<Self>, socket: &Arc<Socket>) -> io::Result<()> {
        let mut query = [0; 1500];
        let (size, _, peer) = rustix::net::recvfrom(&socket.fd, &mut query, RecvFlags::empty())?;
        let Some(peer) = peer.and_then(|peer| SocketAddr::try_from(peer).ok()) else { return Ok(()) };
        let origin = self.place.job.supervisor.maps.origins.get(&socket.origin_key(peer));
        let socket = Arc::downgrade(socket);
        let send = move |reply: Option<Vec<u8>>| {
            if let Some((reply, socket)) = reply.zip(socket.upgrade()) {
                let _ = rustix::net::sendto(&socket.fd, &reply, SendFlags::empty(), &peer);
            }
        };
        match self.place.respond(
            &query[..size],
            &origin.map(|origin| origin.process).unwrap_or_default(),
            Transport::Udp,
        ) {
            Reply::Now(reply) => send(reply),
            Reply::Later(lookup) => match self.waiting.clone().try_acquire_owned() {
                Ok(turn) => {
                    drop(tokio::spawn(self.place.closed.clone().run_until_cancelled_owned(async move {
                        let _turn = turn;
                        send(lookup.finish().await);
                    })))
                }
                Err(_) => send(lookup.give_up()),
            },
        }
        Ok(())
    }
}

fn is_errno(error: &anyhow::Error, code: i32) -> bool {
    error.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error) == Some(code)
}
