//! The smallest policy that covers what jobs were seen to do.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use evalguard_common::Protocol;

use super::classify::Classifier;
use super::draft_toml::{self as toml, commented};
use super::tally::add;
use super::words::{self, plural};
use crate::policy::{Check, Credential, Host, HostName, Policy, Range};
use crate::record::{Attempt, Counted, Event, Record};
use crate::text::Inert;

/// A host with more first path segments than this is left open to any path.
const MAX_PREFIXES: usize = 16;
/// Refused things that the draft lists.
const MAX_REFUSED: usize = 50;

#[derive(Default)]
pub struct Draft {
    /// Each distinct policy that was in force, and which of them is now.
    policies: Vec<Arc<Policy>>,
    policy: Arc<Policy>,
    hosts: BTreeMap<HostName, Seen>,
    /// With whether the policy in force opened it.
    addresses: BTreeMap<(IpAddr, u16, Protocol), bool>,
    refused: BTreeSet<String>,
    jobs: u64,
    incomplete: bool,
}

#[derive(Default)]
struct Seen {
    /// The entries that covered each port. A port that passed unlisted has a made-up one.
    ports: BTreeMap<u16, Vec<Host>>,
    /// What to write if it was only looked up.
    fallback: Vec<Host>,
    listed: bool,
    connects: u64,
    requests: u64,
    methods: BTreeSet<String>,
    prefixes: BTreeSet<String>,
}

impl Draft {
    pub fn add(&mut self, record: Record) {
        match record.event {
            Event::Start(start) => {
                self.jobs += 1;
                self.adopt(start.policy);
            }
            Event::Policy { policy, .. } => self.adopt(policy),
            Event::Allow(counted) if !counted.attempt.inbound => self.allow(counted),
            Event::Deny(Counted { attempt, .. }) if self.refused.len() < MAX_REFUSED => {
                let reason = attempt.reason.map_or("", |reason| reason.as_str());
                self.refused.insert(format!("{} ({reason})", words::target(&attempt)));
            }
            Event::Lost { .. } | Event::Gap { .. } | Event::Trip(_) => self.incomplete = true,
            _ => {}
        }
    }

    fn adopt(&mut self, policy: Arc<Policy>) {
        if !self.policies.contains(&policy) {
            self.policies.push(policy.clone());
        }
        self.policy = policy;
    }

    fn allow(&mut self, Counted { count, attempt, reduced, .. }: Counted) {
        self.incomplete |= reduced;
        let Some(name) = attempt.host.as_ref().and_then(|host| host.parse::<HostName>().ok()) else {
            return self.allow_address(&attempt);
        };
        let entries = self.policy.entries(&name);
        let made_up = |port| {
            let private = entries.iter().flat_map(|entry| entry.private.clone()).collect();
            let check = self.policy.check.unwrap_or_default();
            vec![Host { ports: vec![port], check, private, ..Host::default() }]
        };
        if entries.is_empty() && !attempt.unlisted && !self.policy.opens_web(443) {
            // Another container of the same job.
            return;
        }
        let seen = self.hosts.entry(name).or_default();
        seen.listed |= !entries.is_empty();
        let Some(port) = attempt.port.filter(|_| !words::is_look_up(&attempt)) else {
            seen.fallback = if entries.is_empty() { made_up(443) } else { entries.to_vec() };
            return;
        };
        seen.ports.entry(port).or_insert_with(|| {
            let covering = entries.iter().filter(|entry| entry.ports.contains(&port));
            let covering: Vec<_> =
                covering.map(|entry| Host { ports: vec![port], ..entry.clone() }).collect();
            if covering.is_empty() { made_up(port) } else { covering }
        });
        let Some(method) = attempt.method else { return add(&mut seen.connects, count) };
        add(&mut seen.requests, count);
        seen.methods.insert(method);
        if seen.prefixes.len() <= MAX_PREFIXES {
            seen.prefixes.insert(prefix(attempt.path.as_deref().unwrap_or_default()));
        }
    }

    fn allow_address(&mut self, attempt: &Attempt) {
        let Some((address, port)) = attempt.address.zip(attempt.port) else { return };
        let address = address.to_canonical();
        let protocol = if attempt.protocol.as_deref() == Some("udp") { Protocol::Udp } else { Protocol::Tcp };
        let covers = |range: &Range| {
            range.cidr.contains(&address) && range.ports.contains(&port) && range.protocol == protocol
        };
        let opened = self.policy.ranges.iter().any(covers);
        if opened || attempt.unlisted {
            *self.addresses.entry((address, port, protocol)).or_default() |= opened;
        }
    }

    /// Why each host that is left out is suspicious.
    fn suspects(&self) -> BTreeMap<&HostName, String> {
        // A host is compared with those that the policy listed, then with those that the job used
        // most, so that of two names a typo apart it is the rarer that looks like the other.
        let mut classifier = Classifier::default();
        self.policies.iter().for_each(|policy| classifier.allow(policy.hosts.keys()));
        let mut unlisted: Vec<_> = self.hosts.iter().filter(|(_, seen)| !seen.listed).collect();
        unlisted.sort_by_key(|(name, seen)| {
            (std::cmp::Reverse(seen.requests.max(seen.connects)), name.as_str().len())
        });
        let mut suspects = BTreeMap::new();
        for (name, _) in &unlisted {
            match classifier.suspicion(name.as_str()) {
                Some(meaning) => drop(suspects.insert(*name, meaning)),
                None if super::classify::is_staged(name.as_str()) => {}
                None => classifier.allow([*name]),
            }
        }
        // A stage that was used more than its production host shows only now.
        for (name, _) in &unlisted {
            if let Some(meaning) = classifier.suspicion(name.as_str()) {
                suspects.entry(*name).or_insert(meaning);
            }
        }
        let explain = |(kind, why): super::classify::Meaning| {
            why.map_or(kind.title().into(), |why| format!("{}: {why}", kind.title()))
        };
        suspects.into_iter().map(|(name, meaning)| (name, explain(meaning))).collect()
    }

    /// `tight` holds hosts that have no rules of their own to the methods and paths that were seen.
    pub fn write(&self, tight: bool) -> String {
        let check = self.policy.check;
        let (suspects, mut allow, mut tables) = (self.suspects(), String::new(), String::new());
        for (name, seen) in &self.hosts {
            let suspect = suspects.get(name);
            let note = match suspect {
                Some(why) => format!("SUSPICIOUS, {}; {}", Inert(why), seen.usage()),
                None if super::is_telemetry(name.as_str()) => format!("client telemetry; {}", seen.usage()),
                None => seen.usage(),
            };
            for entry in seen.entries(tight) {
                match toml::short_form(name, &entry, check.unwrap_or_default()) {
                    Some(items) => {
                        allow +=
                            &format!("  {}", commented(suspect.is_some(), format!("{items},  # {note}\n")))
                    }
                    None => {
                        let table = toml::host(name, &entry, check.unwrap_or_default());
                        tables += &format!("\n# {note}\n{}", commented(suspect.is_some(), table));
                    }
                }
            }
        }
        for (&(address, port, protocol), &opened) in &self.addresses {
            let note = if opened { "" } else { "# SUSPICIOUS, reached by address, with no name\n" };
            tables += &format!("\n{note}{}", commented(!opened, toml::range(address, port, protocol)));
        }

        let mut text = format!(
            "# Drafted from the logs of {}. Read it before you use it: it allows whatever they reached.\nversion = 1\n",
            plural(self.jobs, "job")
        );
        text.extend(check.map(|check| format!("check = \"{check}\"\n")));
        text += &format!(
            "allow = [\n{allow}]\n{tables}{}{}",
            self.credentials(),
            toml::settings(&self.policies, &self.policy)
        );
        if !self.refused.is_empty() {
            text += "\n# Refused, and left so:\n";
            text.extend(self.refused.iter().map(|target| format!("#   {}\n", Inert(target))));
        }
        text
    }

    /// Each credential, for those of its hosts that were used.
    fn credentials(&self) -> String {
        let takes_one = |host: &HostName| {
            let entries = self.hosts.get(host).map(|seen| seen.entries(false)).unwrap_or_default();
            entries.iter().any(|entry| entry.check == Check::Request && entry.ports != [80])
        };
        let all = toml::union(&self.policies, |policy| &policy.credentials).into_iter();
        all.map(|credential| {
            let hosts: Vec<_> = credential.hosts.iter().filter(|host| takes_one(host)).cloned().collect();
            if hosts.is_empty() {
                format!("\n# None of its hosts was used.\n{}", commented(true, toml::credential(credential)))
            } else {
                format!("\n{}", toml::credential(&Credential { hosts, ..credential.clone() }))
            }
        })
        .collect()
    }

    pub fn warnings(&self) -> Vec<String> {
        let left_out = self.suspects().len() + self.addresses.values().filter(|opened| !**opened).count();
        let left_out =
            (left_out > 0).then(|| format!("commented out: {}", plural(left_out as u64, "suspicious host")));
        let incomplete = "a job tripped, or its log lacks some attempts, so the draft may lack hosts";
        left_out.into_iter().chain(self.incomplete.then(|| incomplete.into())).collect()
    }
}

impl Seen {
    fn usage(&self) -> String {
        match (self.requests, self.connects) {
            (0, 0) => "only looked up".into(),
            (0, connects) => plural(connects, "connect"),
            (requests, _) => plural(requests, "request"),
        }
    }

    /// Its entries, with those that differ only in their port made one.
    fn entries(&self, tight: bool) -> Vec<Host> {
        let mut merged: Vec<Host> = if self.ports.is_empty() { self.fallback.clone() } else { Vec::new() };
        for entry in self.ports.values().flatten() {
            match merged
                .iter_mut()
                .find(|known| Host { ports: entry.ports.clone(), ..(*known).clone() } == *entry)
            {
                Some(known) => known.ports.extend(&entry.ports),
                None => merged.push(entry.clone()),
            }
        }
        let is_open = |entry: &&mut Host| {
            entry.check == Check::Request && entry.methods.is_empty() && entry.paths.is_empty()
        };
        for entry in merged.iter_mut().filter(is_open).filter(|_| tight) {
            if self.methods.iter().all(|method| crate::policy::is_method(method)) {
                entry.methods = self.methods.iter().cloned().collect();
            }
            if self.prefixes.len() <= MAX_PREFIXES && !self.prefixes.contains("/") {
                entry.paths = self.prefixes.iter().cloned().collect();
            }
        }
        merged
    }
}

/// A path's first segment as a rule, or `/`, which is any path, if a rule cannot say it plainly.
fn prefix(path: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-~@".contains(&byte);
    // Under any rule, a path that servers could read in two ways is refused.
    let is_odd = path.contains("//") || path.contains("/.") || path.contains(['%', '\\', '…']);
    match path.strip_prefix('/').and_then(|rest| rest.split('/').next()) {
        Some("") if path == "/" => "/$".into(),
        Some(first) if !is_odd && first.bytes().all(is_plain) => format!("/{first}"),
        _ => "/".into(),
    }
}
