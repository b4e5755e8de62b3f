//! Reaching a server over TCP: directly, or through the site's proxy.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustix::net::sockopt;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};

use super::route::{Route, Site, refusal};
use super::wire::{Socket, Wire};
use super::{Client, Unreachable, limits};
use crate::secrets::Refusal;
use crate::sys::sockets;

/// How long one address has to itself, before the next is tried too (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);
/// Keeps a NAT from forgetting a connection on which a model thinks for minutes.
const KEEPALIVE: Duration = Duration::from_secs(60);
/// A server with a shorter round trip is on this node or beside it. BBR would set a timer for most
/// packets to it, and those slow an upload.
const NEAR: Duration = Duration::from_micros(100);

/// Why a request or a tunnel went nowhere.
pub enum Failure {
    /// The job may not do this.
    Refused(Refusal),
    /// It may, and it did not work.
    Failed(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// The proxy answered CONNECT with this status.
#[derive(Debug, thiserror::Error)]
#[error("the proxy answered CONNECT with status {0}")]
pub struct ProxyRefusal(pub u16);

/// A connection, and the server's address unless a proxy chose it.
pub type Connected = (Wire, Option<IpAddr>);

pub async fn within_time<T>(dial: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let late = |_| anyhow!("no connection within {} seconds", limits::DIAL_TIME.as_secs());
    timeout(limits::DIAL_TIME, dial).await.map_err(late)?
}

pub async fn connect(client: &dyn Client, route: &Route) -> Result<Connected, Failure> {
    if let Some(proxy) = proxy_for(route) {
        return Ok((through_proxy(client, proxy, route).await?, None));
    }
    let addresses = match &route.site {
        Site::Name(name) => client.resolve(name, route.destination.ip()).await,
        Site::Address(address) => Ok(vec![*address]),
    };
    let addresses = addresses.map_err(|unreachable| match unreachable {
        Unreachable::Refused(reason, address) => {
            Failure::Refused(refusal(reason, format!("the host resolves to {address}")))
        }
        Unreachable::Unresolved(cause) => anyhow!("the name does not resolve: {cause}").into(),
    })?;
    let (wire, address) = first_to_answer(client, addresses, route.port()).await?;
    Ok((wire, Some(address)))
}

/// The proxy's URL, unless the route is one that never goes through it.
pub fn proxy_for(route: &Route) -> Option<&str> {
    let policy = &route.terms.policy;
    let goes = route.site.name().map_or(route.unlisted, |name| policy.leaves_to_proxy(name));
    policy.network.proxy.as_deref().filter(|_| goes)
}

pub async fn to_proxy(client: &dyn Client, url: &str) -> Result<Wire> {
    let url = url::Url::parse(url)?;
    let addresses = match url.host_str().and_then(Site::parse).context("the proxy's URL has no host")? {
        Site::Address(address) => vec![address],
        Site::Name(name) => {
            client.resolve_proxy(&name).await.ok().context("the proxy's name does not resolve")?
        }
    };
    let connected = first_to_answer(client, addresses, url.port().unwrap_or(80)).await;
    Ok(connected.context("cannot reach the proxy")?.0)
}

async fn through_proxy(client: &dyn Client, url: &str, route: &Route) -> Result<Wire> {
    let mut wire = to_proxy(client, url).await?;
    let target = format!("{}:{}", route.host, route.port());
    wire.write_all(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n").as_bytes()).await?;
    loop {
        ensure!(wire.more().await, "the proxy closed the connection");
        let mut fields = [httparse::EMPTY_HEADER; 100];
        let mut answer = httparse::Response::new(&mut fields);
        if let httparse::Status::Complete(length) =
            answer.parse(wire.unread()).context("the proxy's answer")?
        {
            let status = answer.code.unwrap_or_default();
            ensure!((200..300).contains(&status), ProxyRefusal(status));
            wire.consume(length);
            return Ok(wire);
        }
    }
}

async fn first_to_answer(client: &dyn Client, addresses: Vec<IpAddr>, port: u16) -> Result<(Wire, IpAddr)> {
    let mut untried = alternating(addresses).into_iter();
    let mut trying = FuturesUnordered::new();
    let mut failure = anyhow!("the name has no address");
    loop {
        trying.extend(
            untried.next().map(|address| async move { (address, open(client, address, port).await) }),
        );
        tokio::select! {
            () = sleep(HEAD_START), if untried.len() > 0 => {}
            tried = trying.next() => match tried {
                Some((address, Ok(stream))) => return Ok((Wire::new(Socket::new(stream)), address)),
                Some((address, Err(error))) => failure = anyhow!(error).context(format!("cannot connect to {address}")),
                None => return Err(failure),
            },
        }
    }
}

/// The two families by turns, each in its own order, starting with the first address.
fn alternating(addresses: Vec<IpAddr>) -> Vec<IpAddr> {
    let mut seen = [0, 0];
    let rank = |address: IpAddr| {
        let seen = &mut seen[usize::from(address.is_ipv6())];
        *seen += 1;
        (*seen, address)
    };
    let mut ranked: Vec<(usize, IpAddr)> = addresses.into_iter().map(rank).collect();
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().map(|(_, address)| address).collect()
}

async fn open(client: &dyn Client, address: IpAddr, port: u16) -> io::Result<TcpStream> {
    let socket = client.socket(address)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
    let stream = TcpSocket::from_std_stream(socket.into()).connect(SocketAddr::new(address, port)).await?;
    if sockets::round_trip(stream.as_fd()).is_some_and(|time| time < NEAR)
        && sockopt::tcp_congestion(&stream).is_ok_and(|name| name == "bbr")
    {
        // It fails where the route locks the choice.
        let _ = sockopt::set_tcp_congestion(&stream, "reno");
    }
    Ok(stream)
}
