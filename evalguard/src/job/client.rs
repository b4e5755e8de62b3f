//! A job, as the gateway sees it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use evalguard_common::budget::Limit;
use evalguard_common::{Address, Class, Protocol, Route};
use futures_util::future::BoxFuture;
use tokio::sync::watch;

use super::access::PLACEHOLDER;
use super::lookup::{Place, Resolved};
use crate::dns::{Family, Found};
use crate::gateway::{ByAddress, Client, Terms, Unreachable};
use crate::policy::HostName;
use crate::record::{Attempt, Event, Source};
use crate::sys;
use crate::text::Inert;

pub struct GatewayClient(pub Arc<Place>);

impl Client for GatewayClient {
    fn terms(&self) -> watch::Receiver<Arc<Terms>> {
        self.0.job.terms.clone()
    }

    fn record(&self, attempt: Attempt, count: u64) {
        self.0.job.record(attempt, count);
    }

    fn notice(&self, host: Option<&HostName>, message: String) {
        let job = &self.0.job;
        // Under `run`, someone may be watching the request fail.
        if job.notice(host, message.clone()) && job.spec().source == Source::Run {
            tracing::warn!("{}", Inert(&message));
        }
    }

    fn admit_request(&self, first: bool) -> bool {
        let (budgets, now) = (self.0.job.budgets(), sys::since_boot());
        let mut ledgers = std::iter::once(budgets.job).chain(budgets.run);
        let mut only_connects =
            || ledgers.all(|ledger| matches!(ledger.trip_cause(), None | Some(Limit::Connects)));
        let open = !budgets.is_tripped(now) || (first && only_connects() && !budgets.is_cut(|| now));
        open && budgets.charge(Limit::Requests, 1, || now)
    }

    fn transferred(&self, host: &str, sent: u64, received: u64) {
        self.0.job.log.event(Event::Usage { host: host.to_owned(), sent, received });
    }

    fn resolve<'a>(
        &'a self,
        host: &'a HostName,
        preferred: IpAddr,
    ) -> BoxFuture<'a, Result<Vec<IpAddr>, Unreachable>> {
        Box::pin(async move {
            let place = &self.0;
            let granted = place.job.access.lock().granted(host, preferred);
            if !granted.is_empty() {
                return Ok(granted);
            }
            // Resolvers keep tasks and sockets, which belong on the supervisor's runtime.
            let (asked, name) = (place.clone(), host.clone());
            let both = async move {
                tokio::join!(asked.resolve(&name, Family::V4), asked.resolve(&name, Family::V6))
            };
            let answers = place.runtime.spawn(both).await;
            let mut addresses = Vec::new();
            let mut failure = Unreachable::Unresolved("it has no address".to_owned());
            for answer in answers.into_iter().flat_map(<[_; 2]>::from) {
                match answer {
                    Resolved::Addresses(found, _) => addresses.extend(found),
                    Resolved::Refused(reason, address) => failure = Unreachable::Refused(reason, address),
                    Resolved::Failed(why) if !matches!(failure, Unreachable::Refused(..)) => {
                        failure = Unreachable::Unresolved(why)
                    }
                    _ => {}
                }
            }
            addresses.sort_by_key(|&address| address != preferred);
            if addresses.is_empty() { Err(failure) } else { Ok(addresses) }
        })
    }

    fn resolve_proxy<'a>(&'a self, host: &'a HostName) -> BoxFuture<'a, Result<Vec<IpAddr>, Unreachable>> {
        Box::pin(async move {
            let (asked, name) = (self.0.clone(), host.clone());
            let both =
                async move { tokio::join!(asked.find(&name, Family::V4), asked.find(&name, Family::V6)) };
            let found =
                self.0.runtime.spawn(both).await.into_iter().flat_map(<[_; 2]>::from).flat_map(|found| {
                    match found {
                        Found::Addresses { addresses, .. } => addresses,
                        _ => Vec::new(),
                    }
                });
            let addresses: Vec<_> =
                found.filter(|&address| Address::from(address).class() != Class::Metadata).collect();
            if addresses.is_empty() {
                Err(Unreachable::Unresolved(format!("{host} does not resolve")))
            } else {
                Ok(addresses)
            }
        })
    }

    fn open_by_address(&self, to: SocketAddr) -> Option<ByAddress> {
        let job = &self.0.job;
        let (access, address) = (job.access.lock(), to.ip());
        let policy = &access.policy;
        let mut hosts = access.entries.hosts_at(address).filter(|&(_, port, _)| port == to.port()).peekable();
        let listed = hosts.peek().is_some();
        if let Some((host, ..)) = hosts.find(|&(.., route)| route == Route::Address) {
            return Some(ByAddress { host: Some(host.clone()), unlisted: false });
        }
        let covers = |range: &crate::policy::Range| {
            range.protocol == Protocol::Tcp
                && range.cidr.contains(&address)
                && range.ports.contains(&to.port())
        };
        if policy.ranges.iter().any(covers) {
            return Some(ByAddress { host: None, unlisted: false });
        }
        // A listed host's own check holds on its address, open web or not.
        let nameless = "unlisted.invalid".parse().ok()?;
        let open = !listed && address != PLACEHOLDER && policy.opens_web(to.port());
        (open && job.admits(&access, &nameless, address).is_ok())
            .then_some(ByAddress { host: None, unlisted: true })
    }

    fn socket(&self, address: IpAddr) -> io::Result<OwnedFd> {
        self.0.netns.socket(address, rustix::net::SocketType::STREAM)
    }
}
