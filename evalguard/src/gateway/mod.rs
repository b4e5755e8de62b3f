//! The gateway: judges each request of the connections that the kernel redirects to it.
//!
//! A connection gets a `ticket` and goes to one of the `workers`, where the job's `desk` keeps it
//! as a `call`. Its `greeting` shows the protocol and the `route`. It then becomes a `tunnel`, or
//! carries HTTP: each `exchange` has its `head` judged, and streams its `body` over a `link` from
//! the `pool`. Either is a `flow`, which a change of policy can cut.

mod answer;
mod batch;
mod body;
mod buffer;
pub mod ca;
mod call;
mod desk;
mod dial;
mod exchange;
mod flow;
pub mod greeting;
pub mod head;
mod limits;
mod linger;
mod link;
mod pool;
pub mod route;
mod ticket;
mod tls;
mod tunnel;
mod turn;
mod websocket;
mod wire;
mod workers;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::Result;
use evalguard_common::Reason;
use futures_util::future::BoxFuture;
use tokio::sync::watch;

pub use self::workers::most_threads;

use self::ticket::{Job, Ticket};
use crate::policy::{HostName, Policy};
use crate::record::Attempt;
use crate::secrets::Vault;
use crate::state::StateDir;

/// What is in force for a job. It changes in one step.
pub struct Terms {
    pub policy: Arc<Policy>,
    pub vault: Vault,
}

/// Who opened a connection, and where they meant it to go.
#[derive(Clone, Debug)]
pub struct Origin {
    pub destination: SocketAddr,
    pub pid: u32,
    pub command: String,
}

/// Why a host cannot be dialled.
#[derive(Debug)]
pub enum Unreachable {
    /// It resolves only to addresses that the policy refuses, such as this one.
    Refused(Reason, IpAddr),
    Unresolved(String),
}

/// The job, in one network namespace, as the gateway needs it.
///
/// The kernel has charged the connect, and counts and cuts the job's bytes. It logs nothing for a
/// connection that it redirects: every verdict on one is the gateway's to record.
pub trait Client: Send + Sync + 'static {
    /// The terms in force. The sender goes away when the job ends or its connections are cut.
    fn terms(&self) -> watch::Receiver<Arc<Terms>>;
    /// Logs an attempt `count` times, and charges a denial to the budget.
    fn record(&self, attempt: Attempt, count: u64);
    /// Logs something that the user should know, once.
    fn notice(&self, host: Option<&HostName>, message: String);
    /// Charges one request. False means that a budget has tripped. A connection that was admitted
    /// before `connects` tripped keeps its `first` request.
    fn admit_request(&self, first: bool) -> bool;
    /// Adds to a host's bytes, for the report.
    fn transferred(&self, host: &str, sent: u64, received: u64);
    /// The addresses of `host` that the policy admits, `preferred` first if it is one of them.
    fn resolve<'a>(
        &'a self,
        host: &'a HostName,
        preferred: IpAddr,
    ) -> BoxFuture<'a, Result<Vec<IpAddr>, Unreachable>>;
    /// The addresses of the site's proxy, which need no admission.
    fn resolve_proxy<'a>(&'a self, host: &'a HostName) -> BoxFuture<'a, Result<Vec<IpAddr>, Unreachable>>;
    /// Whether the destination may be dialled as it stands, with no name: the host or range under
    /// the `address` check that covers it, or the bare address when the open web or observing
    /// admits it (`unlisted`).
    fn open_by_address(&self, destination: SocketAddr) -> Option<ByAddress>;
    /// A non-blocking TCP socket, in the job's network namespace, fit to reach `address`.
    fn socket(&self, address: IpAddr) -> io::Result<OwnedFd>;
}

pub struct ByAddress {
    pub host: Option<HostName>,
    pub unlisted: bool,
}

/// What all jobs of a supervisor share: the CA, the upstream roots and the worker threads.
pub struct Gateway(Arc<Shared>);

pub struct Shared {
    tls: tls::Tls,
    workers: workers::Workers,
}

/// One job's side of the gateway, in one network namespace.
pub struct Entrance(Arc<Job>);

impl Gateway {
    /// Does no work that a job with no redirected connection would wait for.
    pub fn new(state: &StateDir) -> Result<Self> {
        Ok(Self(Arc::new(Shared { tls: tls::Tls::new(state), workers: workers::Workers::new()? })))
    }

    pub fn entrance(&self, client: Arc<dyn Client>) -> Entrance {
        Entrance(Arc::new(Job::new(self.0.clone(), client)))
    }
}

impl Entrance {
    /// Takes over a non-blocking connection from the job, and returns at once.
    pub fn serve(&self, connection: std::net::TcpStream, origin: Origin) {
        if let Some(ticket) = Ticket::issue(&self.0, origin) {
            self.0.shared.workers.hand_over(connection, ticket);
        }
    }

    /// Closes every connection, and returns once all verdicts and bytes are recorded.
    pub async fn close(&self) {
        self.0.closing.cancel();
        self.0.connections.close();
        self.0.connections.wait().await;
    }
}

impl Drop for Entrance {
    fn drop(&mut self) {
        self.0.closing.cancel();
    }
}
