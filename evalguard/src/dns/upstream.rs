//! evalguard's own look-ups, made from a job's network namespace.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use hickory_proto::rr::{Name, RecordType};
use hickory_resolver::Resolver;
use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::runtime::iocompat::AsyncIoTokioAsStd;
use hickory_resolver::net::runtime::{RuntimeProvider, TokioHandle, TokioTime};
use parking_lot::Mutex;
use rustix::net::SocketType;
use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use tokio::sync::Semaphore;

use super::{Config, Family, Hosts};
use crate::policy::HostName;
use crate::sys::netns::Netns;

/// How many of a job's look-ups are upstream at once.
const AT_ONCE: usize = 64;
const MAX_TTL: Duration = Duration::from_secs(300);
/// A resolver that has not been used for this long is dropped, with its cache.
const IDLE: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub enum Found {
    /// Perhaps none, if the name has only the other family.
    Addresses {
        addresses: Vec<IpAddr>,
        ttl: u32,
    },
    NoSuchName,
    Failed(String),
}

pub struct Upstream {
    config: Config,
    sockets: Sockets,
    extra_hosts: Hosts,
    /// With the time of its last use.
    resolver: Mutex<Option<(Arc<Resolver<Sockets>>, Instant)>>,
    turns: Semaphore,
}

impl Upstream {
    /// With `system`, the configuration is that of evalguard's own namespace, and so is a server on loopback.
    pub fn new(config: Config, system: bool, netns: Netns, extra_hosts: Hosts) -> io::Result<Self> {
        let loopback = if system { Netns::own()?.clone() } else { netns.clone() };
        let sockets = Sockets { netns, loopback, tasks: TokioHandle::default() };
        Ok(Self { config, sockets, extra_hosts, resolver: Mutex::new(None), turns: Semaphore::new(AT_ONCE) })
    }

    /// What the hosts files say of a name. If they have it, no server is asked.
    pub fn in_hosts(&self, system: &Hosts, name: &HostName) -> Option<Vec<IpAddr>> {
        let listed = self.extra_hosts.get(name).or_else(|| system.get(name)).map(<[IpAddr]>::to_vec);
        let loopback = || vec![std::net::Ipv4Addr::LOCALHOST.into(), std::net::Ipv6Addr::LOCALHOST.into()];
        listed.or_else(|| (name.as_str() == "localhost").then(loopback))
    }

    /// Asks the servers for exactly this name, and follows aliases.
    pub async fn ask(&self, name: &HostName, family: Family) -> Found {
        let _turn = self.turns.acquire().await;
        let kind = if family == Family::V4 { RecordType::A } else { RecordType::AAAA };
        let lookup = async {
            let mut name = Name::from_labels(name.as_str().split('.').map(str::as_bytes))?;
            name.set_fqdn(true);
            self.resolver()?.lookup(name, kind).await
        };
        match lookup.await {
            Ok(found) => Found::Addresses {
                addresses: found.answers().iter().filter_map(|record| record.data.ip_addr()).collect(),
                ttl: found.valid_until().saturating_duration_since(Instant::now()).as_secs() as u32,
            },
            Err(error) if error.is_nx_domain() => Found::NoSuchName,
            Err(error) if error.is_no_records_found() => Found::Addresses { addresses: Vec::new(), ttl: 0 },
            Err(error) => Found::Failed(error.to_string()),
        }
    }

    /// Frees the resolver's memory if the job has gone quiet.
    pub fn rest(&self) {
        self.resolver.lock().take_if(|(_, used)| used.elapsed() > IDLE);
    }

    fn resolver(&self) -> Result<Arc<Resolver<Sockets>>, hickory_resolver::net::NetError> {
        let mut kept = self.resolver.lock();
        let resolver = match kept.take() {
            Some((resolver, _)) => resolver,
            None => {
                let servers =
                    self.config.servers.iter().copied().map(NameServerConfig::udp_and_tcp).collect();
                let mut builder = Resolver::builder_with_config(
                    ResolverConfig::from_name_servers(servers),
                    self.sockets.clone(),
                );
                let options = builder.options_mut();
                options.timeout = self.config.timeout;
                options.attempts = 1;
                options.edns0 = true;
                options.cache_size = 1024;
                options.max_active_requests = AT_ONCE;
                options.use_hosts_file = ResolveHosts::Never;
                options.positive_max_ttl = Some(MAX_TTL);
                options.negative_max_ttl = Some(Duration::from_secs(1));
                options.os_port_selection = true;
                Arc::new(builder.build()?)
            }
        };
        *kept = Some((resolver.clone(), Instant::now()));
        Ok(resolver)
    }
}

/// Gives hickory its sockets.
#[derive(Clone)]
struct Sockets {
    netns: Netns,
    loopback: Netns,
    tasks: TokioHandle,
}

impl Sockets {
    fn open(&self, server: SocketAddr, kind: SocketType) -> io::Result<std::os::fd::OwnedFd> {
        if server.ip().is_loopback() { &self.loopback } else { &self.netns }.socket(server.ip(), kind)
    }
}

impl RuntimeProvider for Sockets {
    type Handle = TokioHandle;
    type Timer = TokioTime;
    type Udp = UdpSocket;
    type Tcp = AsyncIoTokioAsStd<TcpStream>;

    fn create_handle(&self) -> TokioHandle {
        self.tasks.clone()
    }

    fn connect_tcp(
        &self,
        server: SocketAddr,
        _: Option<SocketAddr>,
        patience: Option<Duration>,
    ) -> BoxFuture<'static, io::Result<Self::Tcp>> {
        let socket = self.open(server, SocketType::STREAM);
        Box::pin(async move {
            let connecting = TcpSocket::from_std_stream(socket?.into()).connect(server);
            tokio::time::timeout(patience.unwrap_or(IDLE), connecting).await?.map(AsyncIoTokioAsStd)
        })
    }

    fn bind_udp(&self, _: SocketAddr, server: SocketAddr) -> BoxFuture<'static, io::Result<UdpSocket>> {
        let socket = self.open(server, SocketType::DGRAM);
        Box::pin(async move {
            // Connected, it fails at once where there is no route.
            let socket = socket?;
            rustix::net::connect(&socket, &server)?;
            UdpSocket::from_std(socket.into())
        })
    }
}
