//! A created container, as a seat of its job.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::container::{Container, ContainerId, HostConfig};
use super::record::Record;
use crate::container::addresses_of;
use crate::job::SeatSpec;
use crate::policy::HostName;
use crate::sys::cgroup;

/// Docker's embedded resolver, in containers on a network other than the default one.
const EMBEDDED_RESOLVER: &str = "127.0.0.11";

/// How a container's names are resolved. It can rewrite its own resolv.conf and hosts file, and
/// Docker keeps the changes, so they are read only before its first instruction ever.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resolver {
    resolv_conf: Option<String>,
    hosts: String,
}

/// Describes a container that waits for `start`. Only then has Docker 28 connected its networks.
pub fn describe(id: &ContainerId, record: &mut Record) -> Result<SeatSpec> {
    let (container, host) = (Container::read(&record.directory)?, HostConfig::read(&record.directory)?);
    let pid = fs::read_to_string(&record.pid_file).context("cannot find the container's first process")?;
    let pid: u32 = pid.trim().parse()?;
    let cgroup = cgroup::of_process(pid)?;
    ensure!(
        cgroup.to_string_lossy().contains(&id.to_string()),
        "the runtime gave the container no cgroup2 of its own: it takes runc 1.1 or later"
    );
    let resolver = record.resolver.get_or_insert_with(|| Resolver::of(&record.directory, &container, &host));
    let Resolver { resolv_conf, hosts } = resolver.clone();
    record.cgroup = Some(cgroup.clone());

    let exposed = container.config.exposed_ports.keys().filter(|_| host.publish_all_ports);
    let published = host.port_bindings.keys().chain(exposed);
    let netns = PathBuf::from(format!("/proc/{pid}/ns/net"));
    Ok(SeatSpec {
        cgroup,
        resolv_conf,
        hosts,
        listen: published.filter_map(|port| port.trim_end_matches("/tcp").parse().ok()).collect(),
        // A shared namespace's addresses are also those of processes outside the job.
        addresses: if record.own_network { addresses_of(&netns)? } else { Vec::new() },
        netns: Some(netns),
        names: names(id, &container),
        ..SeatSpec::default()
    })
}

/// The names that Docker's own resolver would answer for the container.
fn names(id: &ContainerId, container: &Container) -> Vec<HostName> {
    let own = [container.name(), id.short(), &container.config.hostname];
    let mut names = Vec::from(own.map(str::to_owned));
    for (network, endpoint) in &container.network_settings.networks {
        for name in endpoint.aliases.iter().map(String::as_str).chain(own) {
            names.extend([name.to_owned(), format!("{name}.{network}")]);
        }
    }
    let mut names: Vec<HostName> = names.iter().flat_map(|name| name.parse()).collect();
    names.sort();
    names.dedup();
    names
}

impl Resolver {
    fn of(directory: &Path, container: &Container, host: &HostConfig) -> Self {
        // Docker writes no file here when the user mounts one of their own.
        let untouched = |file: &str| {
            fs::read_to_string(directory.join(file)).ok().filter(|_| !container.has_been_started_before)
        };
        let generated_hosts = untouched("hosts").unwrap_or_default();
        let extra = |(name, address): (&str, &str)| match address.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) => format!("{address} {name}\n"),
            // Only Docker knows the address of `host-gateway`.
            Err(_) => {
                let lines =
                    generated_hosts.lines().filter(|line| line.split_whitespace().nth(1) == Some(name));
                lines.map(|line| format!("{line}\n")).collect()
            }
        };
        let hosts = host.extra_hosts.iter().filter_map(|entry| entry.split_once(':')).map(extra).collect();
        Self { resolv_conf: untouched("resolv.conf").or_else(|| configured(container, host)), hosts }
    }
}

/// What the container's settings say of its resolver. `None` is the node's.
fn configured(container: &Container, host: &HostConfig) -> Option<String> {
    let mut networks = container.network_settings.networks.keys();
    let embedded = networks.any(|network| !["bridge", "host", "none"].contains(&network.as_str()));
    let servers = if embedded { &[EMBEDDED_RESOLVER.to_owned()][..] } else { &host.dns };
    let lines = servers.iter().map(|server| format!("nameserver {server}\n"));
    let search = host.dns_search.first().map(|_| format!("search {}\n", host.dns_search.join(" ")));
    (!servers.is_empty()).then(|| lines.chain(search).collect())
}
