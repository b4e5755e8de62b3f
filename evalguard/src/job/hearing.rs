//! Attempts on their way to the log, and the account that shows none went missing.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use evalguard_common::event::Kind;
use evalguard_common::maps::{JobState, Process};
use evalguard_common::{Destination, Protocol, Reason, Route};
use parking_lot::Mutex;

use super::{Job, News};
use crate::audit::Resumed;
use crate::kernel::{self, Heard};
use crate::policy::{Check, HostName};
use crate::record::{Attempt, Event};
use crate::sys;

/// The most notices that a job can cause.
const NOTICES: usize = 64;

/// The kernel counts every attempt. Whatever the log lacks of that count is lost.
#[derive(Default)]
pub struct Account {
    /// The attempts handed to the log, as themselves or as lost.
    logged: AtomicU64,
    /// The kernel's count when the folds were last found empty.
    settled: AtomicU64,
    has_denial: AtomicBool,
    notices: Mutex<HashSet<String>>,
}

impl Account {
    pub fn resume(&self, kernel: &JobState, log: Option<&Resumed>, counts_kept: bool) {
        let attempts = log.map_or(0, |log| log.attempts);
        self.logged.store(attempts, SeqCst);
        self.settled.store(u64::MAX, SeqCst);
        self.has_denial
            .store(kernel.ledger.used(evalguard_common::budget::Limit::Denials).get() != 0, SeqCst);
        if !counts_kept {
            kernel.attempts.set(attempts);
        }
    }
}

impl Job {
    /// Logs an attempt that something other than the kernel hooks judged, and charges a denial.
    pub fn record(&self, attempt: Attempt, count: u64) {
        if self.last_status.get().is_some() {
            return;
        }
        if is_charged(&attempt) {
            self.budgets().count_denials(count, sys::since_boot);
        }
        self.write(attempt, count);
        self.kernel().attempts.add(count);
    }

    /// Counts attempts that nobody saw.
    pub(super) fn miss(&self, count: u64) {
        self.kernel().lost.add(count);
        self.kernel().attempts.add(count);
    }

    /// Logs something that the user should know, once. Says whether it was new.
    pub(super) fn notice(&self, host: Option<&HostName>, message: String) -> bool {
        let mut notices = self.account.notices.lock();
        let host = host.map(HostName::to_string);
        let new = notices.len() < NOTICES && notices.insert(format!("{host:?} {message}"));
        if new {
            self.log.event(Event::Notice { message, host });
        }
        new
    }

    fn write(&self, mut attempt: Attempt, count: u64) {
        // The gateway has redacted what it allowed, and that path must stay quick.
        if attempt.reason.is_some() || attempt.method.is_none() {
            let terms = self.terms.borrow();
            for text in [&mut attempt.host, &mut attempt.command].into_iter().flatten() {
                *text = terms.vault.redact(text).into_owned();
            }
        }
        if is_charged(&attempt) && !self.account.has_denial.swap(true, SeqCst) {
            let _ = self.supervisor.news.send(News::FirstDenial(self.id().clone(), attempt.clone().into()));
        }
        self.account.logged.fetch_add(count, SeqCst);
        self.log.attempt(attempt, count);
    }

    /// Logs an event of the kernel's, which has already counted it.
    pub(super) fn hear(&self, Heard { event, count, name }: Heard) {
        let (to, code) = (event.to, event.what.code());
        let Some(kind) = Kind::ALL.into_iter().find(|&kind| event.what.is(kind)) else { return };
        let reason = Reason::ALL.into_iter().find(|&reason| reason as u8 == code);
        let reached = Attempt {
            address: Some(to.address.into()),
            port: Some(to.port),
            protocol: Some(transport(&to)),
            ..by(&event.process)
        };
        let attempt = match kind {
            Kind::Wake => return,
            Kind::NoMultipath => {
                self.notice(None, "a program asked for MPTCP, and was told to use TCP".into());
                return;
            }
            Kind::Vacant => {
                let place = std::net::SocketAddr::new(to.address.into(), to.port);
                self.notice(
                    None,
                    format!("the job tried {place} ({}), where nothing listened", transport(&to)),
                );
                return;
            }
            Kind::Allow => {
                let check = if code == Route::Name as u8 { Check::Name } else { Check::Address };
                let label = self.access.lock().meters.get(&event.meter).cloned();
                Attempt { host: label.filter(|label| !label.contains('/')), check: Some(check), ..reached }
            }
            Kind::Deny => Attempt { reason, host: self.host_at(to.address.into()), ..reached },
            Kind::DenyHello => {
                let host = self.host_at(to.address.into()).unwrap_or_default();
                let detail = match name.is_empty() {
                    true => format!("no TLS hello with a server name, at an address of {host}"),
                    false => format!("the TLS server name is not allowed at this address of {host}"),
                };
                Attempt {
                    reason,
                    host: Some(name).filter(|name| !name.is_empty()),
                    detail: Some(detail),
                    ..reached
                }
            }
            Kind::DenySocket => Attempt { reason, protocol: Some(socket_kind(&to)), ..by(&event.process) },
            Kind::AllowInbound => Attempt { inbound: true, check: Some(Check::Address), ..reached },
            Kind::DenyInbound => Attempt { inbound: true, reason, ..reached },
        };
        self.write(attempt, count);
    }

    fn host_at(&self, address: IpAddr) -> Option<String> {
        let access = self.access.lock();
        access
            .entries
            .hosts_at(address)
            .next()
            .filter(|_| !address.is_loopback())
            .map(|(host, ..)| host.to_string())
    }

    /// Logs what the kernel has folded, and what it could not queue.
    pub(super) fn harvest(&self) {
        let (kernel, _one_at_a_time) = (self.kernel(), self.review.lock());
        let attempts = kernel.attempts.get();
        if self.last_status.get().is_some() || self.account.settled.load(SeqCst) == attempts {
            return;
        }
        let held = kernel::harvest(&self.supervisor.maps, kernel, self.serial, |heard| self.hear(heard));
        self.write_lost(kernel.lost.get());
        self.account.settled.store(if held { u64::MAX } else { attempts }, SeqCst);
    }

    fn write_lost(&self, count: u64) {
        if count != 0 {
            self.account.logged.fetch_add(count, SeqCst);
            self.log.event(Event::Lost { count });
            self.kernel().lost.subtract(count);
        }
        self.kernel().lost_logged.set(self.log.lost());
    }

    /// Hands the log everything that the kernel has for this job.
    pub(super) fn collect(&self) {
        self.supervisor.drain();
        self.account.settled.store(u64::MAX, SeqCst);
        self.harvest();
    }

    /// Counts as lost the attempts that a dead supervisor had taken and not yet written.
    pub(super) fn reconcile(&self) {
        let attempts = self.kernel().attempts.get();
        self.collect();
        self.kernel().lost.add(attempts.saturating_sub(self.account.logged.load(SeqCst)));
        self.collect();
    }

    /// Writes all that the job has done so far, so that a reader of its log sees it.
    pub fn flush(&self) -> anyhow::Result<()> {
        self.collect();
        self.log.flush()
    }
}

/// An attempt with only its process filled in.
pub fn by(process: &Process) -> Attempt {
    Attempt {
        pid: Some(process.pid),
        command: Some(sys::c_text(bytemuck::bytes_of(&process.command))),
        ..Attempt::default()
    }
}

/// Whether it counts against `denials`.
fn is_charged(attempt: &Attempt) -> bool {
    let telemetry = || {
        attempt.reason == Some(Reason::Host)
            && attempt.host.as_deref().is_some_and(crate::report::is_telemetry)
    };
    attempt.reason.is_some() && !attempt.inbound && !telemetry()
}

fn transport(to: &Destination) -> String {
    if to.protocol == Protocol::Udp as u16 { "udp" } else { "tcp" }.to_owned()
}

fn socket_kind(socket: &Destination) -> String {
    match (socket.protocol.into(), socket.port.into()) {
        (libc::IPPROTO_ICMP | libc::IPPROTO_ICMPV6, _) => "icmp".to_owned(),
        (_, libc::SOCK_RAW) => "raw".to_owned(),
        (libc::IPPROTO_SCTP, _) => "sctp".to_owned(),
        (libc::IPPROTO_UDPLITE, _) => "udplite".to_owned(),
        (number, _) => format!("ip-{number}"),
    }
}
