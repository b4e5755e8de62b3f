//! evalguard's own look-ups, made from a job's network namespace.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use hickory_proto::op::ResponseCode;
use hickory_proto::rr::{Name, RecordType};
use hickory_resolver::Resolver;
use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::runtime::iocompat::AsyncIoTokioAsStd;
use hickory_resolver::net::runtime::{RuntimeProvider, TokioHandle, TokioTime};
use hickory_resolver::net::{DnsError, NetError};
use parking_lot::Mutex;
use resolv_conf::ScopedIp;
use rustix::net::SocketType;
use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use tokio::sync::Semaphore;

use super::cache::Cache;
use super::{Config, Family, Hosts};
use crate::policy::HostName;
use crate::sys::netns::Netns;

/// How many of a job's look-ups are upstream at once.
const AT_ONCE: usize = 64;
const MAX_TTL: Duration = Duration::from_secs(300);
/// A name that is missing may be there in a moment, as a new service's is.
const MAX_NEGATIVE_TTL: u32 = 1;

#[derive(Clone, Debug, PartialEq)]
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
    netns: Netns,
    /// Where a server on loopback is.
    loopback: Netns,
    extra_hosts: Hosts,
    /// One for each server, while it has a query. hickory by itself would ask two at once.
    resolvers: Vec<Mutex<Weak<Resolver<Sockets>>>>,
    cache: Mutex<Cache>,
    turns: Semaphore,
}

impl Upstream {
    /// With `system`, the configuration is that of evalguard's own namespace, and so is a server on loopback.
    pub fn new(config: Config, system: bool, netns: Netns, extra_hosts: Hosts) -> io::Result<Self> {
        let loopback = if system { Netns::own()?.clone() } else { netns.clone() };
        Ok(Self {
            resolvers: config.servers.iter().map(|_| Mutex::default()).collect(),
            config,
            netns,
            loopback,
            extra_hosts,
            cache: Mutex::default(),
            turns: Semaphore::new(AT_ONCE),
        })
    }

    /// What the hosts files say of a name. If they have it, no server is asked.
    pub fn in_hosts(&self, system: &Hosts, name: &HostName) -> Option<Vec<IpAddr>> {
        let listed = self.extra_hosts.get(name).or_else(|| system.get(name)).map(<[IpAddr]>::to_vec);
        let loopback = || vec![std::net::Ipv4Addr::LOCALHOST.into(), std::net::Ipv6Addr::LOCALHOST.into()];
        listed.or_else(|| (name.as_str() == "localhost").then(loopback))
    }

    /// Asks the servers in turn for exactly this name, until one knows, and follows aliases.
    pub async fn ask(&self, name: &HostName, family: Family) -> Found {
        if let Some(found) = self.cache.lock().get(name, family, Instant::now()) {
            return found;
        }
        let _turn = self.turns.acquire().await;
        let mut failure = String::new();
        for server in 0..self.resolvers.len() {
            match self.ask_server(server, name, family).await {
                Ok((found, life)) => {
                    self.cache.lock().put(name, family, &found, life, Instant::now());
                    return found;
                }
                Err(error) => failure = error.to_string(),
            }
        }
        Found::Failed(failure)
    }

    /// A server's answer, and how long it holds.
    async fn ask_server(
        &self,
        server: usize,
        name: &HostName,
        family: Family,
    ) -> Result<(Found, Duration), NetError> {
        let kind = if family == Family::V4 { RecordType::A } else { RecordType::AAAA };
        let mut name = Name::from_labels(name.as_str().split('.').map(str::as_bytes))?;
        name.set_fqdn(true);
        let resolver = self.resolver(server)?;
        match resolver.lookup(name, kind).await {
            Ok(found) => {
                let life = found.valid_until().saturating_duration_since(Instant::now()).min(MAX_TTL);
                let addresses = found.answers().iter().filter_map(|record| record.data.ip_addr()).collect();
                Ok((Found::Addresses { addresses, ttl: life.as_secs() as u32 }, life))
            }
            Err(NetError::Dns(DnsError::NoRecordsFound(none))) => {
                let found = match none.response_code {
                    ResponseCode::NXDomain => Found::NoSuchName,
                    _ => Found::Addresses { addresses: Vec::new(), ttl: 0 },
                };
                Ok((found, Duration::from_secs(none.negative_ttl.unwrap_or(0).min(MAX_NEGATIVE_TTL).into())))
            }
            Err(error) => Err(error),
        }
    }

    /// Frees the answers that have expired, and what is left of resolvers that have gone.
    pub fn rest(&self) {
        for mut resolver in
            self.resolvers.iter().map(Mutex::lock).filter(|resolver| resolver.strong_count() == 0)
        {
            *resolver = Weak::new();
        }
        self.cache.lock().drop_expired(Instant::now());
    }

    fn resolver(&self, server: usize) -> Result<Arc<Resolver<Sockets>>, NetError> {
        let mut shared = self.resolvers[server].lock();
        let resolver = shared.upgrade().map_or_else(|| self.new_resolver(server).map(Arc::new), Ok)?;
        *shared = Arc::downgrade(&resolver);
        Ok(resolver)
    }

    fn new_resolver(&self, number: usize) -> Result<Resolver<Sockets>, NetError> {
        let server = &self.config.servers[number];
        let address = IpAddr::from(server);
        let sockets = Sockets {
            netns: if address.is_loopback() { &self.loopback } else { &self.netns }.clone(),
            device: if let ScopedIp::V6(_, zone) = server { zone.clone() } else { None },
            tasks: TokioHandle::default(),
        };
        let server = if self.config.only_tcp {
            NameServerConfig::tcp(address)
        } else {
            NameServerConfig::udp_and_tcp(address)
        };
        let mut builder =
            Resolver::builder_with_config(ResolverConfig::from_name_servers(vec![server]), sockets);
        let options = builder.options_mut();
        // The job waits about that long for all of them together, and then asks again. So a dead
        // server gets a share of the time, and the last, which may only be slow, gets all of it.
        let (count, whole) = (self.config.servers.len(), self.config.timeout);
        options.timeout = if number + 1 == count { whole } else { whole / count as u32 };
        options.attempts = usize::from(self.config.servers.len() == 1);
        options.edns0 = self.config.edns;
        options.cache_size = 0;
        options.max_active_requests = AT_ONCE;
        options.use_hosts_file = ResolveHosts::Never;
        options.os_port_selection = true;
        builder.build()
    }
}

/// Gives hickory its sockets.
#[derive(Clone)]
struct Sockets {
    netns: Netns,
    /// The zone of a link-local server.
    device: Option<String>,
    tasks: TokioHandle,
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
        let (socket, device) = (self.netns.socket(server.ip(), SocketType::STREAM), self.device.clone());
        Box::pin(async move {
            let socket = TcpSocket::from_std_stream(socket?.into());
            socket.bind_device(device.as_ref().map(String::as_bytes))?;
            let connecting = socket.connect(server);
            tokio::time::timeout(patience.unwrap_or(Duration::from_secs(5)), connecting)
                .await?
                .map(AsyncIoTokioAsStd)
        })
    }

    fn bind_udp(&self, _: SocketAddr, server: SocketAddr) -> BoxFuture<'static, io::Result<UdpSocket>> {
        let (socket, device) = (self.netns.socket(server.ip(), SocketType::DGRAM), self.device.clone());
        Box::pin(async move {
            let socket = UdpSocket::from_std(socket?.into())?;
            socket.bind_device(device.as_ref().map(String::as_bytes))?;
            // Connected, it fails at once where there is no route.
            socket.connect(server).await?;
            Ok(socket)
        })
    }
}
