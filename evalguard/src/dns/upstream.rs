//! evalguard's own look-ups, made from a job's network namespace.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use hickory_proto::rr::{Name, RecordType};
use hickory_resolver::Resolver;
use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::iocompat::AsyncIoTokioAsStd;
use hickory_resolver::net::runtime::{RuntimeProvider, TokioHandle, TokioTime};
use parking_lot::Mutex;
use resolv_conf::ScopedIp;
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
    netns: Netns,
    /// Where a server on loopback is.
    loopback: Netns,
    extra_hosts: Hosts,
    /// By the number of their server. hickory by itself would ask two at once.
    resolvers: Mutex<BTreeMap<usize, Kept>>,
    turns: Semaphore,
}

struct Kept {
    resolver: Arc<Resolver<Sockets>>,
    used: Instant,
}

impl Upstream {
    /// With `system`, the configuration is that of evalguard's own namespace, and so is a server on loopback.
    pub fn new(config: Config, system: bool, netns: Netns, extra_hosts: Hosts) -> io::Result<Self> {
        let loopback = if system { Netns::own()?.clone() } else { netns.clone() };
        Ok(Self {
            config,
            netns,
            loopback,
            extra_hosts,
            resolvers: Mutex::default(),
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
        let _turn = self.turns.acquire().await;
        let mut found = self.ask_server(0, name, family).await;
        for server in 1..self.config.servers.len() {
            if matches!(found, Found::Failed(_)) {
                found = self.ask_server(server, name, family).await;
            }
        }
        found
    }

    async fn ask_server(&self, server: usize, name: &HostName, family: Family) -> Found {
        let kind = if family == Family::V4 { RecordType::A } else { RecordType::AAAA };
        let lookup = async {
            let mut name = Name::from_labels(name.as_str().split('.').map(str::as_bytes))?;
            name.set_fqdn(true);
            self.resolver(server)?.lookup(name, kind).await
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
        self.resolvers.lock().retain(|_, kept| kept.used.elapsed() <= IDLE);
    }

    fn resolver(&self, server: usize) -> Result<Arc<Resolver<Sockets>>, NetError> {
        let mut resolvers = self.resolvers.lock();
        let resolver = match resolvers.remove(&server) {
            Some(kept) => kept.resolver,
            None => Arc::new(self.new_resolver(server)?),
        };
        resolvers.insert(server, Kept { resolver: resolver.clone(), used: Instant::now() });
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
        options.cache_size = 1024;
        options.max_active_requests = AT_ONCE;
        options.use_hosts_file = ResolveHosts::Never;
        options.positive_max_ttl = Some(MAX_TTL);
        options.negative_max_ttl = Some(Duration::from_secs(1));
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
            tokio::time::timeout(patience.unwrap_or(IDLE), connecting).await?.map(AsyncIoTokioAsStd)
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
