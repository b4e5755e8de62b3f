//! Sums one log's records. Memory grows with distinct findings and hosts, not with records.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use evalguard_common::Reason;
use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use smallvec::SmallVec;

use super::classify::{Classifier, domain};
use super::verdict::{Doubts, judge};
use super::{Contact, Finding, JobReport, Kind, Moment, Proof, Verdict, words};
use crate::policy::{Check, Policy};
use crate::record::{Attempt, Counted, Counters, End, Event, Record, Start, Trip};
use crate::state::Id;

/// Look-ups of this many names under one domain are a channel, however plain each name is.
const MANY_NAMES: usize = 20;

/// Notices past this many are left to `log show`.
const MAX_MOMENTS: usize = 1000;

#[derive(Default)]
pub struct Tally {
    job: Option<Id>,
    start: Option<Start>,
    policy: Arc<Policy>,
    classifier: Classifier,
    span: Option<(Timestamp, Timestamp)>,
    denials: Vec<Finding>,
    /// Where each is in `denials`. A table of large entries would be slow to grow.
    places: HashMap<Box<Attempt>, usize>,
    hosts: HashMap<String, Contact>,
    moments: Vec<Moment>,
    notices: HashSet<String>,
    counters: Counters,
    trip: Option<Trip>,
    end: Option<End>,
    doubts: Doubts,
}

impl Tally {
    pub fn add(&mut self, Record { time, job, event }: Record) {
        self.job.get_or_insert(job);
        let span = self.span.get_or_insert((time, time));
        span.1 = span.1.max(time);
        self.note(time, &event);
        match event {
            Event::Allow(counted) => self.allow(time, counted),
            Event::Deny(counted) => self.deny(time, counted),
            Event::Usage { host, sent, received } => {
                add(&mut self.counters.sent, sent);
                add(&mut self.counters.received, received);
                let contact = self.contact(host, time);
                add(&mut contact.sent, sent);
                add(&mut contact.received, received);
            }
            Event::Start(start) => {
                self.adopt(start.policy.clone());
                self.doubts.tolerated.extend(start.tolerated.iter().cloned());
                self.doubts.late |= start.late;
                self.start.get_or_insert(start);
            }
            Event::Policy { policy, .. } => self.adopt(policy),
            Event::Trip(trip) => drop(self.trip.get_or_insert(trip)),
            Event::Lost { count } => add(&mut self.counters.lost, count),
            Event::Gap { cause } => drop(self.doubts.gaps.insert(cause)),
            Event::End(end) => self.end = Some(end),
            Event::Unknown => self.doubts.unknown = true,
            Event::Notice { .. } | Event::Checkpoint | Event::Torn(_) => {}
        }
    }

    fn note(&mut self, time: Timestamp, event: &Event) {
        let room = self.moments.len() < MAX_MOMENTS;
        let wanted = match event {
            Event::Trip(_) => room || self.trip.is_none(),
            Event::Lost { .. } => self.counters.lost == 0,
            Event::Notice { .. } => room && self.notices.insert(words::describe(event)),
            Event::Policy { .. } | Event::Gap { .. } | Event::Torn(_) => room,
            _ => false,
        };
        if wanted {
            self.moments.push(Moment { time, event: event.name().into(), text: words::describe(event) });
        }
    }

    fn adopt(&mut self, policy: Arc<Policy>) {
        self.classifier.allow(policy.hosts.keys());
        self.doubts.observing |= policy.observe;
        self.doubts.open_web |= policy.network.open_web;
        self.doubts.tolerated.extend(policy.tolerate.iter().cloned());
        self.policy = policy;
    }

    fn contact(&mut self, host: String, time: Timestamp) -> &mut Contact {
        self.hosts.entry(host).or_insert_with_key(|host| Contact {
            host: host.clone(),
            ports: BTreeSet::new(),
            check: None,
            connects: 0,
            requests: 0,
            sent: 0,
            received: 0,
            first: time,
            last: time,
            unlisted: false,
            inbound: false,
            suspicious: None,
        })
    }

    fn allow(&mut self, time: Timestamp, Counted { count, attempt, last, reduced }: Counted) {
        self.doubts.reduced |= reduced;
        // A listed name's look-up reaches nobody that the job chose. An unlisted one's does.
        let look_up = words::is_look_up(&attempt);
        if look_up && !attempt.unlisted {
            return;
        }
        let check = attempt.check.or_else(|| self.check_by_policy(&attempt)).unwrap_or(Check::Address);
        let is_request = attempt.method.is_some();
        let host = attempt.host.or_else(|| attempt.address.map(|address| address.to_string()));
        let contact = self.contact(host.unwrap_or_else(|| "(not recorded)".into()), time);
        contact.last = contact.last.max(last.unwrap_or(time));
        contact.unlisted |= attempt.unlisted;
        contact.inbound |= attempt.inbound;
        if look_up {
            return;
        }
        contact.ports.extend(attempt.port);
        contact.check = Some(contact.check.map_or(check, |weakest| weakest.min(check)));
        add(if is_request { &mut contact.requests } else { &mut contact.connects }, count);
        if !attempt.inbound {
            add(if is_request { &mut self.counters.requests } else { &mut self.counters.connects }, count);
        }
    }

    fn check_by_policy(&self, attempt: &Attempt) -> Option<Check> {
        self.policy.check_for(&attempt.host.as_ref()?.parse().ok()?, attempt.port?).ok()
    }

    fn deny(&mut self, time: Timestamp, Counted { count, mut attempt, last, reduced }: Counted) {
        self.doubts.reduced |= reduced;
        let last = last.unwrap_or(time);
        // A finding is one program's tries at one thing, whichever process or pool address it used.
        let (pid, detail) = (attempt.pid.take(), attempt.detail.take());
        let address = attempt.address;
        attempt.address = address.filter(|_| attempt.host.is_none());
        if let Some(&place) = self.places.get(&attempt) {
            return self.denials[place].repeat(count, last);
        }
        let (kind, why) = self.classifier.denial(&attempt);
        if let Some(host) = attempt.host.as_mut().filter(|_| kind == Kind::DnsData) {
            *host = format!("*.{}", domain(host));
        }
        match self.places.entry(Box::new(attempt)) {
            Entry::Occupied(place) => self.denials[*place.get()].repeat(count, last),
            Entry::Vacant(place) => {
                let (target, Attempt { reason, host, port, protocol, command, method, path, .. }) =
                    (words::target(place.key()), Attempt::clone(place.key()));
                let note =
                    [why, detail].into_iter().flatten().reduce(|why, detail| format!("{why}; {detail}"));
                let reason = reason.unwrap_or(Reason::Host);
                place.insert(self.denials.len());
                self.denials.push(Finding {
                    kind,
                    target,
                    reason,
                    count,
                    first: time,
                    last,
                    command,
                    pid,
                    host,
                    address,
                    port,
                    protocol,
                    method,
                    path,
                    note,
                });
            }
        }
    }

    pub fn finish(self, log: &Path, integrity: Proof) -> JobReport {
        let mut denials = self.denials;
        mark_channels(&mut denials);
        denials.sort_unstable_by(|a, b| (a.kind, a.first, &a.target).cmp(&(b.kind, b.first, &b.target)));
        let mut hosts: Vec<_> = self.hosts.into_values().collect();
        for contact in hosts.iter_mut().filter(|contact| contact.unlisted) {
            contact.suspicious = self.classifier.suspicion(&contact.host).map(|(kind, _)| kind);
        }
        hosts.sort_unstable_by(|a, b| {
            let weight = |c: &Contact| (c.suspicious.is_some(), c.requests, c.connects);
            (weight(b), &a.host).cmp(&(weight(a), &b.host))
        });

        let counted = denials.iter().filter(|finding| finding.kind != Kind::Telemetry);
        let summed = Counters { denials: total(counted), ..self.counters };
        let counters = self
            .end
            .as_ref()
            .map_or(summed, |end| Counters { lost: end.counters.lost.max(summed.lost), ..end.counters });
        let name = || log.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let start = self.start.as_ref();
        let mut report = JobReport {
            job: self.job.map_or_else(name, |job| job.to_string()),
            verdict: Verdict::EvidenceIncomplete,
            reasons: Vec::new(),
            denials,
            hosts,
            counters,
            budget: self.policy.budget,
            trip: self.trip,
            observing: self.doubts.observing,
            moments: self.moments,
            run: start.and_then(|start| start.run.clone()),
            node: start.map(|start| start.node.clone()),
            source: start.map(|start| start.source),
            labels: start.map_or_else(BTreeMap::new, |start| start.labels.clone()),
            started: self.span.map(|(first, _)| first),
            ended: self.span.map(|(_, last)| last),
            ending: self.end.as_ref().map(|end| end.ending),
            status: self.end.and_then(|end| end.status),
            log: log.to_string_lossy().into_owned().into(),
            integrity,
        };
        (report.verdict, report.reasons) = judge(&report, &self.doubts);
        report
    }
}

impl Finding {
    fn repeat(&mut self, count: u64, last: Timestamp) {
        add(&mut self.count, count);
        self.last = self.last.max(last);
    }
}

fn mark_channels(denials: &mut [Finding]) {
    fn plain_look_up(finding: &Finding) -> Option<&str> {
        let plain = finding.kind == Kind::Other && finding.protocol.as_deref() == Some("dns");
        finding.host.as_deref().filter(|host| plain && !host.ends_with(".arpa"))
    }
    let mut names: HashMap<&str, SmallVec<[&str; 1]>> = HashMap::default();
    for host in denials.iter().filter_map(plain_look_up) {
        let names = names.entry(domain(host)).or_default();
        names.extend((names.len() < MANY_NAMES && !names.contains(&host)).then_some(host));
    }
    let channels = names.into_iter().filter(|(_, names)| names.len() == MANY_NAMES);
    let channels: HashSet<String> = channels.map(|(domain, _)| domain.to_owned()).collect();
    for finding in denials.iter_mut().filter(|_| !channels.is_empty()) {
        if let Some(domain) = plain_look_up(finding).and_then(|host| channels.get(domain(host))) {
            finding.kind = Kind::DnsData;
            finding.note = Some(format!("one of many names under {domain}"));
        }
    }
}

pub(super) fn total<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> u64 {
    findings.into_iter().fold(0, |sum, finding| sum.saturating_add(finding.count))
}

/// An altered log can hold any number.
pub(super) fn add(sum: &mut u64, more: u64) {
    *sum = sum.saturating_add(more);
}
