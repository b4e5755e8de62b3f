//! Records and quantities in words, the same in every output. The job's text is not yet made inert.

use std::fmt::Display;
use std::net::IpAddr;

use bytesize::ByteSize;
use jiff::{SignedDuration, Timestamp};

use super::{Contact, Finding, JobReport};
use crate::policy::{Check, OnTrip};
use crate::record::{Attempt, Counted, Event, Trip};

/// What a record says, in a line.
pub fn describe(event: &Event) -> String {
    match event {
        Event::Allow(counted) | Event::Deny(counted) => attempt(counted),
        Event::Start(start) => {
            let observing = if start.policy.observe { ", OBSERVING: any public host passes" } else { "" };
            format!("on {}, policy {:.12}{observing}", start.node, start.digest)
        }
        Event::Policy { digest, .. } => format!("the policy changed to {digest:.12}"),
        Event::Trip(tripped) => trip(tripped),
        Event::Lost { count } => format!("{} could not be recorded", plural(*count, "attempt")),
        Event::Gap { cause } => cause.clone(),
        Event::Usage { host, sent, received } => {
            format!("{host}: {} sent, {} received", bytes(*sent), bytes(*received))
        }
        Event::Notice { message, host: Some(host) } if !message.contains(host) => {
            format!("{host}: {message}")
        }
        Event::Notice { message, .. } => message.clone(),
        Event::End(end) => {
            let status = end.status.map(|status| format!(" with status {status}")).unwrap_or_default();
            let ending = format!("{:?}", end.ending).to_lowercase();
            format!("{ending}{status}, {}", plural(end.counters.denials, "denial"))
        }
        Event::Checkpoint => "signed".into(),
        Event::Torn(torn) => {
            let (records, length) = (plural(torn.unsigned, "unsigned record"), plural(torn.bytes, "byte"));
            format!("a crash left {records} and {length} of another")
        }
        Event::Unknown => "a record from a later release".into(),
    }
}

fn attempt(Counted { count, attempt, .. }: &Counted) -> String {
    let parts = [
        Some(target(attempt)),
        attempt.reason.map(|reason| format!("({reason})")),
        attempt.unlisted.then(|| "(unlisted)".into()),
        (*count > 1).then(|| format!("×{}", number(*count))),
        process(attempt.command.as_deref(), attempt.pid).map(|process| format!("by {process}")),
        attempt.detail.as_ref().map(|detail| format!("- {detail}")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

pub fn is_look_up(attempt: &Attempt) -> bool {
    attempt.protocol.as_deref() == Some("dns")
}

pub fn target(attempt: &Attempt) -> String {
    let place = match (&attempt.host, attempt.address) {
        (Some(host), _) => host.clone(),
        (None, Some(IpAddr::V6(address))) if attempt.port.is_some() => format!("[{address}]"),
        (None, Some(address)) => address.to_string(),
        (None, None) => {
            return attempt
                .protocol
                .as_ref()
                .map_or("(not recorded)".into(), |kind| format!("{kind} socket"));
        }
    };
    let port = attempt.port.filter(|&port| port != 0).map(|port| format!(":{port}")).unwrap_or_default();
    let path = attempt.path.as_deref().unwrap_or_default();
    match (&attempt.method, attempt.protocol.as_deref()) {
        _ if attempt.inbound => format!("from {place} to {port}"),
        (Some(method), _) => format!("{method} {place}{port}{path}"),
        (None, Some("dns")) => format!("look up {place}"),
        (None, None | Some("tcp")) => format!("{place}{port}{path}"),
        (None, Some(protocol)) => format!("{protocol} {place}{port}"),
    }
}

fn process(command: Option<&str>, pid: Option<u32>) -> Option<String> {
    match (command, pid) {
        (Some(command), Some(pid)) => Some(format!("{command}[{pid}]")),
        (command, pid) => command.map(str::to_owned).or_else(|| Some(format!("pid {}", pid?))),
    }
}

pub fn trip(trip: &Trip) -> String {
    let action = match trip.action {
        OnTrip::Block => "its network was blocked",
        OnTrip::Freeze => "it was frozen",
        OnTrip::Kill => "it was killed",
    };
    let limit = match trip.budget.as_str() {
        "log" => return format!("its log could not be written, and {action}"),
        "sent" | "received" => bytes(trip.limit),
        "duration" => duration(SignedDuration::from_secs(trip.limit.try_into().unwrap_or(i64::MAX))),
        _ => number(trip.limit),
    };
    let whose = if trip.run { "the run's" } else { "its" };
    format!("{whose} {} budget of {limit} tripped, and {action}", trip.budget)
}

impl Finding {
    /// The last time, without the date if that is the first's.
    pub(super) fn until(&self) -> String {
        let day = |time: Timestamp| time.as_second().div_euclid(86_400);
        if day(self.first) == day(self.last) {
            self.last.strftime("%T").to_string()
        } else {
            moment(self.last)
        }
    }

    pub(super) fn process(&self) -> String {
        process(self.command.as_deref(), self.pid).unwrap_or_else(|| "-".into())
    }
}

impl Contact {
    /// Its connects and requests. Each check sees one or the other, and the unseen is not 0.
    pub(super) fn counts(&self) -> [String; 2] {
        [self.connects, self.requests].map(|count| if count == 0 { "-".into() } else { number(count) })
    }

    /// How it was checked, and anything unusual.
    pub(super) fn standing(&self) -> String {
        let check = match self.check {
            _ if self.inbound => "inbound",
            Some(Check::Request) => "request",
            Some(Check::Name) => "name",
            Some(Check::Address) => "address",
            None if self.unlisted => "look-up only",
            None => "-",
        };
        let marks =
            [Some(check), self.unlisted.then_some("unlisted"), self.suspicious.map(|kind| kind.title())];
        marks.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    pub(super) fn place(&self) -> String {
        let ports: Vec<_> = self.ports.iter().take(8).map(u16::to_string).collect();
        let more = if self.ports.len() > ports.len() { ",…" } else { "" };
        match &self.host {
            host if ports.is_empty() => host.clone(),
            host if host.contains(':') => format!("[{host}]:{}{more}", ports.join(",")),
            host => format!("{host}:{}{more}", ports.join(",")),
        }
    }
}

/// How much of one budget a job used.
pub struct Spent {
    pub budget: &'static str,
    pub used: String,
    pub limit: Option<String>,
    /// From 0 to 100.
    pub percent: u64,
}

impl JobReport {
    pub(super) fn elapsed(&self) -> SignedDuration {
        self.ended.zip(self.started).map(|(ended, started)| ended.duration_since(started)).unwrap_or_default()
    }

    pub(super) fn spent(&self) -> [Spent; 6] {
        let spent = |budget, used: u64, limit: Option<u64>, show: fn(u64) -> String| Spent {
            budget,
            used: show(used),
            limit: limit.map(show),
            percent: limit.map_or(0, |limit| (used.saturating_mul(100) / limit.max(1)).min(100)),
        };
        let millis = |ms| duration(SignedDuration::from_millis(i64::try_from(ms).unwrap_or(i64::MAX)));
        let (used, limit) = (&self.counters, &self.budget);
        [
            spent("connects", used.connects, limit.connects, number),
            spent("requests", used.requests, limit.requests, number),
            spent("sent", used.sent, limit.sent, bytes),
            spent("received", used.received, limit.received, bytes),
            spent("denials", used.denials, limit.denials, number),
            spent("duration", self.elapsed().as_millis() as u64, limit.duration_ms, millis),
        ]
    }
}

pub fn bytes(count: u64) -> String {
    ByteSize(count).display().si().to_string()
}

pub fn number(count: u64) -> String {
    let mut digits = count.to_string();
    for at in (1..digits.len().saturating_sub(2)).rev().step_by(3) {
        digits.insert(at, ',');
    }
    digits
}

pub fn plural(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}

pub fn duration(length: SignedDuration) -> String {
    match length.as_secs() {
        ..1 => format!("{}ms", length.as_millis()),
        1..60 => format!("{:.1}s", length.as_secs_f64()),
        seconds @ 60..3600 => format!("{:#}", SignedDuration::from_secs(seconds)),
        seconds => format!("{:#}", SignedDuration::from_mins(seconds / 60)),
    }
}

/// In UTC, to the second.
pub fn moment(time: Timestamp) -> String {
    time.strftime("%F %T").to_string()
}

/// The first few of a list.
pub fn some_of<T: Display>(items: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>) -> String {
    let mut items = items.into_iter();
    let first: Vec<_> = items.by_ref().take(3).map(|item| item.to_string()).collect();
    match items.len() {
        0 => first.join(", "),
        more => format!("{} and {} more", first.join(", "), number(more as u64)),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn thousands_are_grouped() {
        let shown = [0, 999, 1000, 100_000, 1_234_567].map(super::number);
        assert_eq!(shown, ["0", "999", "1,000", "100,000", "1,234,567"]);
    }
}
