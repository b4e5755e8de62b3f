//! The sockets that a job held before it was guarded.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, bail, ensure};
use bytemuck::Zeroable;
use evalguard_common::event::Kind;
use evalguard_common::flow::{Flow, Stage};
use evalguard_common::maps::{MapRules, Span};
use evalguard_common::verdict::{DNS_PORT, decide};
use evalguard_common::{Destination, Protocol, Reason, Route, Verdict};
use rustix::net::{AddressFamily, SocketType, ipproto, sockopt};

use super::Job;
use crate::kernel::{Heard, Maps};
use crate::record::Attempt;
use crate::sys::cgroup::Cgroup;
use crate::sys::diag::Diag;
use crate::sys::netns::Netns;
use crate::sys::sockets::{self, Held};

/// Gives each socket of a frozen cgroup its flow, and cuts those that the policy forbids, that
/// it cannot judge, or that were made in another cgroup and so pass none of the hooks.
pub fn sockets(job: &Job, cgroup: &Cgroup, netns: &Netns) -> Result<()> {
    let mut inet = Vec::new();
    sockets::each_held(&cgroup.processes(), |held| {
        let pid = held.pid;
        ensure!(!held.carries_descriptors, "process {pid} has descriptors on their way to it: try again");
        match sockopt::socket_domain(&held.socket)? {
            AddressFamily::INET | AddressFamily::INET6 => inet.push(held),
            AddressFamily::UNIX | AddressFamily::NETLINK => {}
            other => bail!(
                "process {pid} holds a socket of family {}, which passes no hook: start the job without it",
                other.as_raw()
            ),
        }
        Ok(())
    })?;
    if inet.is_empty() && !job.spec().late {
        return Ok(());
    }

    let cgroups: HashSet<u64> =
        cgroup.subtree().iter().flat_map(std::fs::metadata).map(|found| found.ino()).collect();
    let ends = |held: &Held| {
        let local = SocketAddr::try_from(rustix::net::getsockname(&held.socket).ok()?).ok()?;
        let peer =
            rustix::net::getpeername(&held.socket).ok().flatten().and_then(|peer| peer.try_into().ok());
        Some((canonical(local), peer.map(canonical)))
    };
    let own: HashSet<_> = inet.iter().filter_map(ends).collect();
    let _probe = job.supervisor.programs()?.probe(cgroup)?;
    for held in &inet {
        let Some((local, peer)) = ends(held) else { continue };
        let is_own = peer.is_some_and(|peer| own.contains(&(peer, Some(local))));
        adopt(job, held, local, peer, is_own)?;
    }

    // What no process holds: connections not yet accepted, or closed with bytes still to send.
    let diag = Diag::open(netns)?;
    let flows = job.supervisor.maps.flows.as_fd();
    let strays =
        diag.connections::<Flow>(flows, |found| found.stored.is_none() && cgroups.contains(&found.cgroup))?;
    Ok(strays.iter().try_for_each(|connection| diag.destroy(connection))?)
}

fn adopt(job: &Job, held: &Held, local: SocketAddr, peer: Option<SocketAddr>, is_own: bool) -> Result<()> {
    let (maps, socket) = (&*job.supervisor.maps, held.socket.as_fd());
    if maps.flows.get(&socket.as_raw_fd()).is_some_and(|flow| flow.serial == job.serial) {
        return Ok(());
    }
    let protocol = match (sockopt::socket_type(socket)?, sockopt::socket_protocol(socket)?) {
        (SocketType::STREAM, Some(ipproto::TCP)) => Protocol::Tcp,
        (SocketType::DGRAM, Some(ipproto::UDP)) => Protocol::Udp,
        _ => bail!(
            "process {} holds a socket that is neither TCP nor UDP: start the job without it \
             (a Go server needs GODEBUG=multipathtcp=0)",
            held.pid
        ),
    };
    let mut flow = Flow { serial: job.serial, stage: Stage::FRESH, roams: 1, ..Flow::zeroed() };
    flow.process.pid = held.pid;
    let command = std::fs::read(format!("/proc/{}/comm", held.pid)).unwrap_or_default();
    let name = command.trim_ascii_end().iter().take(15);
    bytemuck::bytes_of_mut(&mut flow.process.command).iter_mut().zip(name).for_each(|(to, from)| *to = *from);

    let hooked = sockets::answers_probe(socket);
    if hooked {
        maps.flows.put(&socket.as_raw_fd(), &flow)?;
    }
    let Some(peer) = peer.filter(|_| protocol == Protocol::Tcp || !hooked) else {
        return match (hooked, peer) {
            (false, _) => disable(held),
            // Connecting it again takes it through the hook, to the responder.
            (true, Some(peer)) if peer.port() == DNS_PORT => Ok(reconnect(held)?),
            (true, _) => Ok(()),
        };
    };

    let to = Destination::new(peer.ip().into(), peer.port(), protocol);
    let access = job.access.lock();
    let mut rules = MapRules::new(maps, access.entries.table);
    let (stage, refusal) = judge(&mut rules, &to, local.port(), is_own);
    drop(access);
    (flow.stage, flow.meter, flow.key.grant.table, flow.key.grant.to) = (stage, rules.meter, rules.table, to);
    let refusal =
        refusal.or((!hooked).then_some((Reason::Address, "it was opened outside the job's cgroup")));
    if let Some((reason, why)) = refusal {
        if hooked {
            rustix::net::connect_unspec(socket)?
        } else {
            disable(held)?
        }
        let (address, port) = (Some(peer.ip()), Some(peer.port()));
        let protocol = Some(if protocol == Protocol::Tcp { "tcp" } else { "udp" }.to_owned());
        let detail = Some(format!("open before the job was guarded, and cut: {why}"));
        job.record(
            Attempt {
                reason: Some(reason),
                address,
                port,
                protocol,
                detail,
                ..super::hearing::by(&flow.process)
            },
            1,
        );
        return Ok(());
    }
    if stage == Stage::INBOUND {
        flow.key.grant.to.port = local.port();
    }
    maps.flows.put(&socket.as_raw_fd(), &flow)?;
    if stage.is_outside() {
        let kind = if stage == Stage::INBOUND { Kind::AllowInbound } else { Kind::Allow };
        let (what, to) = (kind.with(Route::Address as u8), flow.key.grant.to);
        let event = evalguard_common::event::Event {
            meter: flow.meter,
            to,
            process: flow.process,
            what,
            ..Default::default()
        };
        job.hear(Heard { event, count: 1, name: String::new() });
        job.kernel().attempts.add(1);
    }
    Ok(())
}

fn judge(
    rules: &mut MapRules<&Maps>,
    to: &Destination,
    local_port: u16,
    is_own: bool,
) -> (Stage, Option<(Reason, &'static str)>) {
    if is_own {
        return (Stage::OWN, None);
    } else if rules.spans(Span::Sibling, &to.address) {
        return (Stage::SIBLING, None);
    } else if rules.listens(local_port) {
        return (Stage::INBOUND, None);
    }
    let refusal = match decide(rules, to) {
        Verdict::Allow(Route::Address) => return (Stage::DIRECT, None),
        Verdict::Allow(_) => (Reason::NameMismatch, "nobody saw which host it named"),
        Verdict::Resolver => (Reason::Port, "only evalguard answers the job's DNS"),
        Verdict::Deny(reason) => (reason, "the policy forbids it"),
    };
    (Stage::DOOMED, Some(refusal))
}

/// Makes a socket useless. Resetting it is not enough: it could connect again, past the hooks.
fn disable(held: &Held) -> Result<()> {
    sockets::strand(held.socket.as_fd())?;
    // On an unconnected socket this reports an error, and takes effect.
    let _ = rustix::net::shutdown(&held.socket, rustix::net::Shutdown::Both);
    Ok(())
}

fn reconnect(held: &Held) -> rustix::io::Result<()> {
    let Some(peer) = rustix::net::getpeername(&held.socket)? else { return Ok(()) };
    rustix::net::connect(&held.socket, &peer)
}

fn canonical(end: SocketAddr) -> SocketAddr {
    SocketAddr::new(end.ip().to_canonical(), end.port())
}
