//! Keeping an eye on attached jobs. Whoever made a cgroup can put other processes in it later.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::inspect::inspect;
use super::tasks::{Census, Namespaces};
use crate::agent::Agent;
use crate::job::{Job, SeatSpec};
use crate::record::Source;
use crate::state::Id;
use crate::sys::cgroup::Cgroup;

/// A round takes at least this long, and each `BATCH` of jobs a `PAUSE`: the cost is the same for any number.
const ROUND: Duration = Duration::from_secs(2);
const BATCH: usize = 10;
const PAUSE: Duration = Duration::from_secs(1);

/// What a job's processes were like at the last look.
#[derive(Default)]
struct Seen {
    /// A digest of their standings.
    digest: u64,
    /// Those standings have been inspected.
    settled: bool,
}

/// What an inspection found that the job's record lacks.
#[derive(Default)]
struct Change {
    escapes: BTreeSet<&'static str>,
    seat: Option<SeatSpec>,
}

pub async fn attached_jobs(agent: Arc<Agent>) -> Result<()> {
    let mut seen: HashMap<Id, Seen> = HashMap::new();
    loop {
        sleep(ROUND).await;
        let attached =
            agent.supervisor().jobs().into_iter().filter(|job| job.spec().source == Source::Attach);
        let ids: BTreeSet<_> = attached.map(|job| job.id().clone()).collect();
        seen.retain(|id, _| ids.contains(id));
        for (number, id) in (1_usize..).zip(ids) {
            if number.is_multiple_of(BATCH) {
                sleep(PAUSE).await;
            }
            let Some(job) = agent.supervisor().job(&id) else { continue };
            if let Err(error) = visit(job, seen.entry(id.clone()).or_default()).await {
                tracing::debug!("job {id}: {error:#}");
            }
        }
    }
}

async fn visit(job: Arc<Job>, seen: &mut Seen) -> Result<()> {
    let Some(seat) = job.seats().pop() else { return Ok(()) };
    let (digest, settled) = (seen.digest, seen.settled);
    let look = spawn_blocking(move || {
        let cgroup = Cgroup::open(&seat.cgroup)?;
        let census = Census::rough(&cgroup)?;
        let now = census.digest();
        // A launcher is often root for a moment, so only what lasts from one look to the next counts.
        let change = (now == digest && !settled).then(|| change(&cgroup, &census, seat));
        anyhow::Ok((now, change.transpose()?))
    });
    let (now, change) = tokio::time::timeout(super::INSPECTION_TIME, look)
        .await
        .inspect_err(|_| seen.settled = true)???;
    *seen = Seen { digest: now, settled: now == digest };
    let Change { escapes, seat } = change.unwrap_or_default();
    let known = job.status().tolerated;
    for name in escapes.into_iter().filter(|name| !known.iter().any(|known| known == name)) {
        tracing::warn!("job {}: a process that joined it could step around the guard: {name}", job.id());
        job.tolerate(name.to_owned())?;
    }
    match seat {
        Some(seat) => job.cover(seat).await,
        None => Ok(()),
    }
}

fn change(cgroup: &Cgroup, census: &Census, seat: SeatSpec) -> Result<Change> {
    let mut findings = inspect(cgroup, census)?;
    let escapes = std::mem::take(&mut findings.escapes).into_iter();
    let escapes = escapes.map(|escape| escape.name.unwrap_or("own-network-stack"));
    let escapes = escapes.chain(findings.resolver_socket.map(|_| "resolver-socket")).collect();
    // A cgroup that was empty when it was attached learns its network from its processes. One that a
    // job could have made for itself does not count.
    let agent = Namespaces::of("self")?;
    let mut networks =
        census.standings.keys().map(|standing| (standing.namespaces.net, standing.namespaces.user));
    let moved = networks.next().is_some_and(|first| {
        first.0 != agent.net && first.1 == agent.user && networks.all(|other| other == first)
    });
    let seat = (moved && seat.netns.is_none()).then(|| {
        let found = super::seat(cgroup, census, findings);
        let resolv_conf = seat.resolv_conf.or(found.resolv_conf);
        SeatSpec { netns: found.netns, hosts: found.hosts, resolv_conf, ..seat }
    });
    Ok(Change { escapes, seat })
}
