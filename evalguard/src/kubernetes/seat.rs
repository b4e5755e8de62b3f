//! A pod's sandbox, as a seat of its job.

use std::fs;

use anyhow::{Context, Result};

use super::hold::Ticket;
use super::nri::Pod;
use super::sandbox::Sandbox;
use crate::container::addresses_of;
use crate::job::SeatSpec;

pub fn describe(pod: &Pod, ticket: &Ticket, sandbox: &Sandbox) -> Result<SeatSpec> {
    let own = fs::read_to_string("/etc/resolv.conf").context("cannot read /etc/resolv.conf")?;
    Ok(SeatSpec {
        cgroup: sandbox.cgroup.clone(),
        netns: Some(sandbox.netns()),
        resolv_conf: Some(resolv_conf(&own, &pod.namespace, &ticket.search)),
        listen: ticket.listen.clone(),
        addresses: addresses_of(&sandbox.netns())?,
        ..SeatSpec::default()
    })
}

/// The agent's own resolver configuration, with the pod's search list. The pod's own file is never
/// read: it can write it, and its `dnsConfig` could name a server that steers an allowed name.
fn resolv_conf(own: &str, namespace: &str, more: &[String]) -> String {
    let (search, others): (Vec<_>, Vec<_>) = own.lines().partition(|line| line.starts_with("search"));
    let mut domains: Vec<_> =
        search.iter().flat_map(|line| line.split_whitespace().skip(1)).map(String::from).collect();
    // The kubelet's list starts with `NAMESPACE.svc.CLUSTER`, `svc.CLUSTER`.
    if let [first, second, ..] = &mut domains[..]
        && second.starts_with("svc.")
    {
        *first = format!("{namespace}.{second}");
    }
    domains.extend(more.iter().filter(|domain| !domain.contains(char::is_whitespace)).cloned());
    format!("{}\nsearch {}\n", others.join("\n"), domains.join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_chooses_search_domains_but_no_server() {
        let own =
            "search evalguard.svc.k.local svc.k.local k.local\nnameserver 169.254.77.1\noptions ndots:5\n";
        assert_eq!(
            resolv_conf(own, "evals", &["corp.example".into(), "x\nnameserver 192.0.2.1".into()]),
            "nameserver 169.254.77.1\noptions ndots:5\nsearch evals.svc.k.local svc.k.local k.local corp.example\n"
        );
    }
}
