//! The agent's answers to the shim: may this container or process start, and as what?

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::container::{Container, ContainerId, HostConfig};
use super::record::Record;
use super::removals::Removals;
use super::rules::Rules;
use super::seat;
use crate::agent::Agent;
use crate::agent::escape::{self, Escape};
use crate::container::mounts::{self, Bind};
use crate::container::oci::{Process, Spec};
use crate::container::{Trust, environment, seccomp};
use crate::job::{self, Job, JobSpec};
use crate::policy::{OnTrip, Policy};

/// The shim's request before `create`. The answer is the specification to use.
#[derive(Serialize, Deserialize)]
pub struct Create {
    pub directory: PathBuf,
    pub pid_file: PathBuf,
    /// The runtime behind the shim.
    pub runtime: String,
    pub spec: Value,
}

pub type Records = HashMap<ContainerId, Record>;

/// The guarded containers.
pub struct Containers {
    pub(super) agent: Arc<Agent>,
    pub(super) rules: Rules,
    trust: Trust,
    /// Held while a job is started or ended, so that a project's containers find the same one.
    pub(super) records: Mutex<Records>,
    pub(super) removals: Removals,
}

impl Containers {
    pub fn open(agent: &Arc<Agent>, rules: Rules) -> Result<Self> {
        Ok(Self {
            records: Mutex::new(Record::all(agent.state())?),
            trust: Trust::new(agent.state()),
            removals: Removals::new()?,
            agent: Arc::clone(agent),
            rules,
        })
    }

    /// Judges a container, finds or starts its job, and edits its specification.
    pub async fn create(&self, id: ContainerId, request: Create) -> Result<Value> {
        let container = Container::read(&request.directory)?;
        let mut records = self.records.lock().await;
        let mut record = self.record_for(&id, &container, &request, &records)?;
        let existing = self.agent.supervisor().job(&record.job);
        let mut terms = match &existing {
            Some(job) => JobSpec::clone(&job.spec()),
            None => self.new_job(&container, &record)?,
        };

        let mut edited = request.spec.clone();
        drop_net_raw(&mut edited["process"], &terms.policy);
        let spec = Spec::deserialize(&edited).context("cannot read the container's OCI specification")?;
        let tolerated = escape::judge(self.escapes(&spec, &request, &terms.policy)?, &terms.policy)?;
        let screened = environment::screen(&terms.policy, &spec.process.env, &spec.process.args)?;
        let trust = self.trust.directory()?;

        // The record comes first, so that no crash leaves a job that nothing would ever end.
        record.own_network = spec.owns("network");
        record.save(self.agent.state(), &id)?;
        self.removals.watch(&record.directory)?;
        records.insert(id, record);
        let job = match existing {
            Some(job) => job,
            None => {
                (terms.tolerated, terms.accepted) = (tolerated.clone(), screened.accepted(&terms.policy));
                self.agent.supervisor().start(terms).await?
            }
        };
        drop(records);

        note(&job, tolerated)?;
        edited["process"]["env"] = entries(screened.complete(&job)?);
        if let Some(profile) = edited.pointer_mut("/linux/seccomp") {
            seccomp::narrow(profile);
        }
        let options = ["bind", "ro", "nosuid", "nodev", "noexec"];
        let mount = json!({"destination": Trust::MOUNT, "type": "bind", "source": trust, "options": options});
        edited["mounts"].as_array_mut().context("the container has no mounts")?.push(mount);
        Ok(edited)
    }

    /// Guards a container whose first process exists, and has not yet run an instruction of the image.
    pub async fn start(&self, id: ContainerId) -> Result<()> {
        let (job, seat) = {
            let mut records = self.records.lock().await;
            let record = records.get_mut(&id).context("the agent has not admitted the container")?;
            let job = self.agent.supervisor().job(&record.job).context("the container's job has ended")?;
            let seat = seat::describe(&id, record)?;
            record.save(self.agent.state(), &id)?;
            (job, seat)
        };
        job.cover(seat).await
    }

    /// Judges and edits a further process. Docker builds it from what it has stored, not from the
    /// edited specification.
    pub async fn exec(&self, id: ContainerId, mut edited: Value) -> Result<Value> {
        let record = self.records.lock().await.get(&id).cloned();
        let record = record.context("the agent has no record of the container: restart the container")?;
        let Some(job) = self.agent.supervisor().job(&record.job) else {
            // Only `detach` leaves a running container with no programs on its cgroup.
            let detached = record.cgroup.map(|cgroup| job::is_guarded(&cgroup)).transpose()? == Some(false);
            ensure!(detached, "the container's job has ended: restart the container");
            return Ok(edited);
        };
        let frozen = job.status().trip.is_some_and(|trip| trip.action == OnTrip::Freeze);
        ensure!(!frozen, "the container is frozen, because its budget has tripped");

        let policy = Arc::clone(&job.spec().policy);
        drop_net_raw(&mut edited, &policy);
        let process = Process::deserialize(&edited).context("cannot read the OCI process")?;
        let tolerated = escape::judge(process.escapes(), &policy)?;
        let screened = environment::screen(&policy, &process.env, &process.args)?;
        note(&job, tolerated)?;
        edited["env"] = entries(screened.complete(&job)?);
        Ok(edited)
    }

    /// Frees the seat of a container whose cgroup has just been removed.
    pub async fn stopped(&self, id: ContainerId) -> Result<()> {
        let job =
            self.records.lock().await.get(&id).and_then(|record| self.agent.supervisor().job(&record.job));
        match job {
            Some(job) => job.prune().await,
            None => Ok(()),
        }
    }

    fn escapes(&self, spec: &Spec, request: &Create, policy: &Policy) -> Result<Vec<Escape>> {
        let mut escapes = Vec::from_iter(escape::runtime(&request.runtime));
        if HostConfig::read(&request.directory)?.privileged {
            escapes.push(Escape::new("privileged", "it is privileged", "start it without --privileged"));
        }
        escapes.extend(spec.escapes());
        let binds = spec.mounts.iter().filter(|mount| mount.is_bind());
        let foreign = binds.filter(|mount| !is_dockers_own(&mount.source, &request.directory));
        let binds: Vec<_> =
            foreign.map(|mount| Bind { source: &mount.source, writable: mount.is_writable() }).collect();
        let all_containers = Vec::from_iter(request.directory.parent().map(Path::to_owned));
        escapes.extend(mounts::escapes(&binds, &self.agent, policy, &all_containers));
        Ok(escapes)
    }
}

/// Whether Docker mounts this from the container's directory, which also holds its settings.
fn is_dockers_own(source: &Path, directory: &Path) -> bool {
    let own = ["hostname", "hosts", "resolv.conf", "mounts/shm", "mounts/secrets"];
    own.iter().any(|name| source == directory.join(name))
}

/// Docker grants NET_RAW unasked, so it is taken away rather than refused.
fn drop_net_raw(process: &mut Value, policy: &Policy) {
    let sets = process.get_mut("capabilities").and_then(Value::as_object_mut);
    for set in sets.into_iter().flat_map(|sets| sets.values_mut()).filter_map(Value::as_array_mut) {
        set.retain(|capability| capability != "CAP_NET_RAW" || policy.tolerates("NET_RAW"));
    }
}

fn note(job: &Job, mut tolerated: Vec<String>) -> Result<()> {
    tolerated.retain(|escape| !job.spec().tolerated.contains(escape));
    tolerated.into_iter().try_for_each(|escape| job.tolerate(escape))
}

fn entries(variables: Vec<(String, String)>) -> Value {
    variables.into_iter().map(|(name, value)| format!("{name}={value}")).collect()
}
