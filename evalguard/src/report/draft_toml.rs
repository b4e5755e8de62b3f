//! The parts of a policy, written as a policy file has them.

use std::net::IpAddr;
use std::sync::Arc;

use evalguard_common::Protocol;
use ipnet::IpNet;
use jiff::SignedDuration;
use serde::Serialize;
use toml::Value;

use crate::policy::{
    Budget, Check, Credential, CredentialMode, CredentialPlace, CredentialSource, Host, HostName, Policy,
};

pub fn commented(yes: bool, text: String) -> String {
    if yes { text.lines().map(|line| format!("# {line}\n")).collect() } else { text }
}

/// The items of `allow` that say all that this entry does, if any can.
pub fn short_form(name: &HostName, entry: &Host, check: Check) -> Option<String> {
    let plain = Host { ports: entry.ports.clone(), check, ..Host::default() };
    (*entry == plain).then(|| match entry.ports[..] {
        [80, 443] => format!("\"{name}\""),
        _ => entry.ports.iter().map(|port| format!("\"{name}:{port}\"")).collect::<Vec<_>>().join(", "),
    })
}

pub fn host(name: &HostName, entry: &Host, check: Check) -> String {
    let lines = [
        line("name", name),
        line("ports", &entry.ports),
        line("check", (entry.check != check).then_some(entry.check)),
        line("methods", &entry.methods),
        line("paths", &entry.paths),
        line("private", &entry.private),
        line("credentials", (entry.credentials != CredentialMode::Minted).then_some(entry.credentials)),
        line("hosted_tools", entry.refuse_hosted_tools.then_some(false)),
    ];
    format!("[[host]]\n{}", lines.concat())
}

pub fn range(address: IpAddr, port: u16, protocol: Protocol) -> String {
    let protocol = line("protocol", (protocol != Protocol::Tcp).then_some(protocol));
    format!("[[range]]\n{}{}{protocol}", line("cidr", IpNet::from(address)), line("ports", [port]))
}

pub fn credential(credential: &Credential) -> String {
    let source = match &credential.source {
        CredentialSource::File(path) => line("from_file", path),
        CredentialSource::Env(name) => line("from_env", name),
    };
    let place = match &credential.place {
        CredentialPlace::Header(name) => line("header", Some(name).filter(|name| *name != "authorization")),
        CredentialPlace::Parameter(name) => line("parameter", name),
    };
    format!(
        "[[credential]]\n{}{source}{}{place}",
        line("env", &credential.env),
        line("hosts", &credential.hosts)
    )
}

/// What the jobs ran with that their traffic does not show. Lists add up, and `last` has the say
/// on the rest.
pub fn settings(all: &[Arc<Policy>], last: &Policy) -> String {
    let network = [
        line("public", union(all, |policy| &policy.network.public)),
        line("unix", union(all, |policy| &policy.network.unix)),
        line("listen", union(all, |policy| &policy.network.listen)),
        line("proxy", &last.network.proxy),
    ];
    let tables = [
        ("budget", budget(&last.budget, &Budget::JOB)),
        ("run_budget", budget(&last.run_budget, &Budget::default())),
        (
            "env",
            line("pass", union(all, |it| &it.env.pass)) + &line("accept", union(all, |it| &it.env.accept)),
        ),
        (
            "files",
            line("read", union(all, |it| &it.files.read)) + &line("write", union(all, |it| &it.files.write)),
        ),
        ("job", line("tolerate", union(all, |it| &it.tolerate))),
        ("network", network.concat()),
    ];
    tables
        .iter()
        .filter(|(_, lines)| !lines.is_empty())
        .map(|(name, lines)| format!("\n[{name}]\n{lines}"))
        .collect()
}

pub fn union<T: PartialEq>(all: &[Arc<Policy>], list: fn(&Policy) -> &Vec<T>) -> Vec<&T> {
    let mut items = Vec::new();
    for item in all.iter().flat_map(|policy| list(policy)) {
        items.extend((!items.contains(&item)).then_some(item));
    }
    items
}

fn budget(budget: &Budget, default: &Budget) -> String {
    let limit = |key, of: fn(&Budget) -> Option<u64>, show: &dyn Fn(u64) -> String| match of(budget) {
        same if same == of(default) => String::new(),
        Some(limit) => format!("{key} = {}\n", show(limit)),
        None => line(key, "unlimited"),
    };
    let count = |count: u64| count.to_string();
    let size = |bytes: u64| {
        let units =
            [(1_000_000_000, "GB"), (1 << 30, "GiB"), (1_000_000, "MB"), (1 << 20, "MiB"), (1000, "kB")];
        let unit = units.into_iter().find(|&(unit, _)| bytes > 0 && bytes.is_multiple_of(unit));
        unit.map_or_else(|| count(bytes), |(unit, name)| format!("\"{}{name}\"", bytes / unit))
    };
    let time = |ms: u64| format!("\"{:#}\"", SignedDuration::from_millis(ms.try_into().unwrap_or(i64::MAX)));
    [
        limit("connects", |it| it.connects, &count),
        limit("requests", |it| it.requests, &count),
        limit("sent", |it| it.sent, &size),
        limit("received", |it| it.received, &size),
        limit("denials", |it| it.denials, &count),
        limit("duration", |it| it.duration_ms, &time),
        line("on_trip", (budget.on_trip != default.on_trip).then_some(budget.on_trip)),
    ]
    .concat()
}

/// `key = value`, or nothing for `None` and for an empty list.
fn line(key: &str, value: impl Serialize) -> String {
    let value =
        Value::try_from(value).ok().filter(|value| value.as_array().is_none_or(|items| !items.is_empty()));
    value.map(|value| format!("{key} = {value}\n")).unwrap_or_default()
}
