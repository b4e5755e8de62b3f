//! The job's look-ups: which names are answered, and the grant that comes before each answer.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use evalguard_common::maps::Process;
use evalguard_common::{Address, Class, Reason};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::access::PLACEHOLDER;
use super::hearing::by;
use super::{Job, SeatSpec};
use crate::dns::{Answer, Config, Family, Found, Hosts, Question, Searches, Transport, Upstream};
use crate::kernel::Size;
use crate::policy::{HostName, Policy};
use crate::record::Attempt;
use crate::sys::netns::Netns;

/// How many listed hosts are looked up before the job asks for them.
const FORESEEN: usize = 64;
/// How many hosts are taken from the hosts file before the job starts. The rest follow at once.
const FIRST_FROM_FILE: usize = 1024;
/// What apt and gRPC ask about a host before they dial it.
const SERVICE_PREFIXES: [&str; 4] = ["_http._tcp.", "_https._tcp.", "_grpclb._tcp.", "_grpc_config."];

/// A job in one network namespace.
pub struct Place {
    pub job: Arc<Job>,
    pub netns: Netns,
    /// The namespace's own, other than loopback.
    pub addresses: Vec<IpAddr>,
    pub closed: CancellationToken,
    pub runtime: tokio::runtime::Handle,
    upstream: Upstream,
    /// The look-ups that were logged for their names, and those logged for their answers.
    searches: Mutex<Searches>,
    refusals: Mutex<Searches>,
}

pub enum Reply {
    Now(Option<Vec<u8>>),
    Later(Box<Lookup>),
}

/// A query for the addresses of a host that the job may reach.
pub struct Lookup {
    place: Arc<Place>,
    question: Question,
    host: HostName,
    family: Family,
    process: Process,
    transport: Transport,
}

/// A host's addresses, judged.
pub enum Resolved {
    /// Admitted, and perhaps none.
    Addresses(Vec<IpAddr>, u32),
    /// It has addresses, and none is admitted.
    Refused(Reason, IpAddr),
    NoSuchName,
    Failed(String),
}

impl Place {
    pub fn new(job: &Arc<Job>, seat: &SeatSpec, netns: Netns) -> Result<Arc<Self>> {
        let config =
            seat.resolv_conf.as_ref().map_or_else(Config::system, |text| Config::parse(text.as_bytes()));
        Ok(Arc::new(Self {
            job: job.clone(),
            addresses: netns
                .addresses()
                .context("cannot list the addresses of the job's network namespace")?,
            closed: CancellationToken::new(),
            runtime: tokio::runtime::Handle::current(),
            searches: Mutex::new(Searches::new(&config)),
            refusals: Mutex::new(Searches::new(&config)),
            upstream: Upstream::new(
                config,
                seat.resolv_conf.is_none(),
                netns.clone(),
                Hosts::parse(&seat.hosts),
            )?,
            netns,
        }))
    }

    pub fn rest(&self) {
        self.upstream.rest();
    }

    fn policy(&self) -> Arc<Policy> {
        self.job.access.lock().policy.clone()
    }

    /// Nothing here waits, so a refusal is at once however slow upstream is.
    pub fn respond(self: &Arc<Self>, query: &[u8], process: &Process, transport: Transport) -> Reply {
        let Some(question) = Question::parse(query) else {
            let detail = Some("not a DNS query".to_owned());
            self.job.record(
                Attempt { reason: Some(Reason::Protocol), port: Some(53), detail, ..dns(process) },
                1,
            );
            return Reply::Now(Question::refusal(query));
        };
        let (policy, family) = (self.policy(), question.family());
        let host = question.host.clone();
        let own =
            host.as_ref().filter(|host| policy.entries(host).is_empty() || host.as_str() != "localhost");
        let answer = if let Some(mut addresses) = own.and_then(|host| self.own_addresses(host)) {
            addresses.retain(|address| family.is_some_and(|family| family.holds(address)));
            Answer::Addresses { addresses, ttl: 0 }
        } else if let Some(host) = host.filter(|host| self.is_open(&policy, host, &question, process)) {
            match family {
                Some(family) => {
                    return Reply::Later(Box::new(Lookup {
                        place: self.clone(),
                        question,
                        host,
                        family,
                        process: *process,
                        transport,
                    }));
                }
                // HTTPS and SVCB records would send clients to QUIC and ECH. Nobody needs the rest.
                None => Answer::EMPTY,
            }
        } else {
            if !self.is_routine(&policy, &question) {
                let reason = if crate::report::is_metadata_name(&question.text) {
                    Reason::Metadata
                } else {
                    Reason::Host
                };
                self.log_once(&question, process, Attempt { reason: Some(reason), ..dns(process) });
            }
            Answer::NoSuchName
        };
        Reply::Now(question.reply(&answer, transport))
    }

    /// The addresses of a name for the job itself or one of its containers.
    fn own_addresses(&self, host: &HostName) -> Option<Vec<IpAddr>> {
        match host.as_str() {
            "localhost" => Some(vec![Address::LOOPBACK_V4.into(), Address::LOOPBACK_V6.into()]),
            _ => self.job.access.lock().siblings(host),
        }
    }

    /// Whether upstream may be asked for a host. An unlisted one is logged, as its name can carry data.
    fn is_open(&self, policy: &Policy, host: &HostName, question: &Question, process: &Process) -> bool {
        if !policy.entries(host).is_empty() {
            return true;
        }
        let name = host.as_str();
        let local = !name.contains('.') || name.ends_with(".arpa") || crate::report::is_metadata_name(name);
        let tripped = self.job.budgets().is_tripped(crate::sys::since_boot());
        let open = policy.opens_web(443) && !local && !tripped && !self.is_routine(policy, question);
        if open {
            self.log_once(question, process, Attempt { unlisted: true, ..dns(process) });
        }
        open
    }

    /// Whether a well-behaved job asks for this name in passing. It gets NXDOMAIN, and is no denial.
    fn is_routine(&self, policy: &Policy, question: &Question) -> bool {
        let node = rustix::system::uname();
        let known = |name: &str| {
            let name = SERVICE_PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
            let listed = |host| !policy.entries(&host).is_empty() || self.own_addresses(&host).is_some();
            name.as_bytes().eq_ignore_ascii_case(node.nodename().to_bytes()) || name.parse().is_ok_and(listed)
        };
        known(&question.text)
            || self.searches.lock().stems(&question.text).any(known)
            || question.reversed().is_some_and(|address| self.job.access.lock().is_familiar(address))
    }

    fn log_once(&self, question: &Question, process: &Process, attempt: Attempt) {
        let first =
            self.searches.lock().refused(&question.text, question.kind(), process.pid, Instant::now());
        if let Some(name) = first {
            self.job.record(Attempt { host: Some(name), ..attempt }, 1);
        }
    }

    /// A host's addresses of one family, from the hosts file or upstream, before they are judged.
    pub async fn find(&self, host: &HostName, family: Family) -> Found {
        if let Some(mut addresses) = self.upstream.in_hosts(&Hosts::system(), host) {
            addresses.retain(|address| family.holds(address));
            return Found::Addresses { addresses, ttl: 0 };
        }
        let global =
            |address: &IpAddr| address.is_ipv6() && Address::from(*address).class() != Class::LinkLocal;
        // A container may get its addresses only after it is guarded.
        if family == Family::V6 && !self.addresses.is_empty() && !self.addresses.iter().any(global) {
            return Found::Addresses { addresses: Vec::new(), ttl: 0 };
        }
        self.upstream.ask(host, family).await
    }

    pub async fn resolve(&self, host: &HostName, family: Family) -> Resolved {
        match self.find(host, family).await {
            Found::Addresses { addresses, ttl } => self.judge(host, addresses, ttl),
            Found::NoSuchName => Resolved::NoSuchName,
            Found::Failed(why) => Resolved::Failed(why),
        }
    }

    fn judge(&self, host: &HostName, addresses: Vec<IpAddr>, ttl: u32) -> Resolved {
        let (access, mut refused) = (self.job.access.lock(), None);
        let admitted = addresses.into_iter().filter(|&address| {
            let verdict = self.job.admits(&access, host, address.to_canonical());
            verdict.map_err(|reason| refused = Some(Resolved::Refused(reason, address))).is_ok()
        });
        let admitted: Vec<_> = admitted.collect();
        refused.filter(|_| admitted.is_empty()).unwrap_or(Resolved::Addresses(admitted, ttl))
    }

    /// The policy may have changed since the addresses were judged, so they are judged again.
    fn grant(&self, host: &HostName, addresses: &[IpAddr]) -> Result<()> {
        let mut access = self.job.access.lock();
        for address in addresses.iter().map(IpAddr::to_canonical) {
            if !self.closed.is_cancelled() && self.job.admits(&access, host, address).is_ok() {
                self.job.grant(&mut access, host, address, false)?;
            }
        }
        Ok(())
    }

    /// Grants listed hosts' addresses for clients that will not ask: they have one cached, or read
    /// the hosts file. What is not done within `patience` goes on in the background.
    pub async fn foresee(self: &Arc<Self>, patience: Duration) {
        let (policy, system) = (self.policy(), Hosts::system());
        let (mut filed, mut others) = (Vec::new(), Vec::new());
        for host in policy.hosts.keys() {
            match self.upstream.in_hosts(&system, host) {
                Some(addresses) => filed.push((host.clone(), addresses)),
                None if others.len() < FORESEEN && !policy.leaves_to_proxy(host) => others.push(host.clone()),
                None => {}
            }
        }
        let (this, later) = (self.clone(), filed.split_off(filed.len().min(FIRST_FROM_FILE)));
        // Most of the quota is kept for what the job asks.
        let take = move |(host, addresses): (HostName, Vec<IpAddr>)| {
            if this.job.access.lock().entries.count() < Size::JOB_GRANTS / 2 {
                let _ = this.grant(&host, &addresses);
            }
        };
        filed.into_iter().for_each(&take);
        let from_file = (!later.is_empty())
            .then(|| tokio::task::spawn_blocking(move || later.into_iter().for_each(take)));

        let (this, awaited) = (self.clone(), !patience.is_zero());
        let ask = async move {
            futures_util::future::join_all(others.iter().map(|host| this.foresee_host(host, awaited))).await;
            futures_util::future::OptionFuture::from(from_file).await;
        };
        let asked = tokio::spawn(self.closed.clone().run_until_cancelled_owned(ask));
        if awaited {
            let _ = tokio::time::timeout(patience, asked).await;
        }
    }

    async fn foresee_host(&self, host: &HostName, warn: bool) {
        let family = async |family| match self.resolve(host, family).await {
            Resolved::Addresses(addresses, _) if addresses.is_empty() => Err("it has no address".to_owned()),
            Resolved::Addresses(addresses, _) => {
                self.grant(host, &addresses).map_err(|error| error.to_string())
            }
            Resolved::Refused(reason, address) => {
                let cure = match reason {
                    Reason::Private => ": give its [[host]] a `private` range that holds this address",
                    _ => "",
                };
                Err(format!("it resolves to {address}, which is refused ({reason}){cure}"))
            }
            Resolved::NoSuchName => Err("it does not resolve".to_owned()),
            Resolved::Failed(why) => Err(format!("it does not resolve: {why}")),
        };
        if let (Err(why), Err(_)) = tokio::join!(family(Family::V4), family(Family::V6))
            && warn
        {
            let message = format!("{host} is allowed, but {why}");
            tracing::warn!("{message}");
            self.job.notice(Some(host), message);
        }
    }
}

impl Lookup {
    pub async fn finish(self) -> Option<Vec<u8>> {
        self.question.reply(&self.answer().await, self.transport)
    }

    pub fn give_up(self) -> Option<Vec<u8>> {
        self.question.reply(&Answer::Failure, self.transport)
    }

    async fn answer(&self) -> Answer {
        let (place, host) = (&self.place, &self.host);
        let proxied = place.policy().leaves_to_proxy(host);
        let resolved = match proxied {
            true if self.family == Family::V4 => Resolved::Addresses(vec![PLACEHOLDER], 60),
            true => return Answer::EMPTY,
            false => place.resolve(host, self.family).await,
        };
        match resolved {
            Resolved::Addresses(mut addresses, ttl) => {
                if let Err(error) = place.grant(host, &addresses) {
                    let detail = Some(format!("{error:#}"));
                    self.refuse(Attempt { reason: Some(Reason::Budget), detail, ..dns(&self.process) });
                    return Answer::Failure;
                }
                // A client that is given an IPv6 address with no route may wait on it.
                addresses.retain(|&address| address.is_ipv4() || place.netns.routes(address));
                Answer::Addresses { addresses, ttl }
            }
            Resolved::Refused(reason, address) => {
                let other = place.resolve(host, self.family.other()).await;
                if matches!(other, Resolved::Addresses(addresses, _) if !addresses.is_empty()) {
                    return Answer::EMPTY;
                }
                self.refuse(Attempt { reason: Some(reason), address: Some(address), ..dns(&self.process) });
                Answer::NoSuchName
            }
            Resolved::NoSuchName => Answer::NoSuchName,
            Resolved::Failed(_) => Answer::Failure,
        }
    }

    fn refuse(&self, attempt: Attempt) {
        let attempt = Attempt { host: Some(self.host.to_string()), ..attempt };
        let first = self.place.refusals.lock().refused(
            &self.question.text,
            self.question.kind(),
            self.process.pid,
            Instant::now(),
        );
        if first.is_some() {
            self.place.job.record(attempt, 1);
        }
    }
}

fn dns(process: &Process) -> Attempt {
    Attempt { protocol: Some("dns".to_owned()), ..by(process) }
}
