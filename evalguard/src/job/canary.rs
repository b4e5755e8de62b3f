//! Proof that a cgroup is guarded: sockets made inside it are refused.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, ensure};
use evalguard_common::flow::{Flow, Stage};
use rustix::io::Errno;
use rustix::net::{SendFlags, SocketType, sockopt};

use super::Job;
use crate::sys::cgroup::Cgroup;
use crate::sys::netns::Netns;
use crate::sys::{sockets, userns};

/// The canary aims only at sockets that it has bound itself, so it does no harm if it gets through.
pub fn prove(job: &Job, cgroup: &Cgroup) -> Result<()> {
    let flows = &job.supervisor.maps.flows;
    for (socket, kind) in
        within(cgroup, sockets::made_in)?.into_iter().zip([SocketType::STREAM, SocketType::DGRAM])
    {
        let flow = flows.get(&socket.as_raw_fd()).filter(|flow| flow.serial == job.serial);
        let flow = flow.context("a new socket was not seen")?;
        flows.put(&socket.as_raw_fd(), &Flow { stage: Stage::CANARY, ..flow })?;

        let target = Netns::own()?.socket(Ipv4Addr::LOCALHOST.into(), kind)?;
        sockopt::set_ip_freebind(&target, true)?;
        rustix::net::bind(&target, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))?;
        let connected = rustix::net::connect(&socket, &rustix::net::getsockname(&target)?);
        if kind == SocketType::STREAM {
            ensure!(connected == Err(Errno::PERM), "a connection was not refused");
        } else if connected.is_ok() {
            // Otherwise loopback is down, and no packet can be sent.
            ensure!(
                rustix::net::send(&socket, b"?", SendFlags::empty()) == Err(Errno::PERM),
                "a packet was not stopped"
            );
        }
    }
    Ok(())
}

/// A security program can be attached where the kernel never runs it.
pub fn prove_no_user_namespaces(cgroup: &Cgroup) -> Result<()> {
    ensure!(within(cgroup, userns::are_refused_in)?, "the kernel does not run BPF security programs");
    Ok(())
}

fn within<T>(cgroup: &Cgroup, trial: fn(&Cgroup) -> std::io::Result<T>) -> Result<T> {
    Ok(match trial(cgroup) {
        // A cgroup that hands controllers to its children can hold no process of its own.
        Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
            let below =
                Cgroup::create(&cgroup.name().join(format!("evalguard-canary-{:x}", super::new_serial())))?;
            let outcome = trial(&below);
            below.destroy()?;
            outcome
        }
        outcome => outcome,
    }?)
}
