//! The agent's answers to the shim: may this container or process start, and as what?

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::container::{self, Container, ContainerId, HostConfig};
use super::record::Record;
use super::removals::Removals;
use super::rules::{Rules, Selection};
use super::seat;
use crate::agent::escape::{self, Escape};
use crate::agent::{Agent, runs};
use crate::container::mounts::{self, Bind};
use crate::container::oci::{Process, Spec};
use crate::container::{Trust, environment, seccomp};
use crate::job::{self, Job, JobSpec};
use crate::policy::{OnTrip, Policy};
use crate::record::Source;
use crate::state::Id;
use crate::text::Inert;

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
    rules: Rules,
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

    /// The container's record, naming the live job that it belongs to or else a new one.
    fn record_for(
        &self,
        id: &ContainerId,
        container: &Container,
        request: &Create,
        records: &Records,
    ) -> Result<Record> {
        let (labels, earlier) = (&container.config.labels, records.get(id));
        let is_live = |record: &&Record| self.agent.supervisor().job(&record.job).is_some();
        if let Some(earlier) = earlier.filter(is_live) {
            return Ok(Record { pid_file: request.pid_file.clone(), ..earlier.clone() });
        }
        // A container that has been guarded stays so, even if it is renamed or its rule goes.
        let (policy, run) = match (self.rules.select(container.name(), labels), earlier) {
            (Some(Selection { policy, run }), _) => {
                (policy, run.map(Id::try_from).transpose().context("the label evalguard.run")?)
            }
            (None, Some(earlier)) => (earlier.policy.clone(), earlier.run.clone()),
            (None, None) => bail!("no rule of the running agent selects the container: restart the agent"),
        };
        let project = container::project(labels).map(str::to_owned);
        let in_project = |other: &&Record| project.is_some() && other.project == project;
        let job = match (records.values().filter(in_project).find(is_live), labels.get("evalguard.job")) {
            (Some(sibling), _) => {
                ensure!(
                    sibling.policy == policy && sibling.run == run,
                    "a Compose project is one job, and this one's has another policy or run id (its policy is \
                     {}): give all its services the same evalguard labels",
                    Inert(&sibling.policy)
                );
                sibling.job.clone()
            }
            (None, Some(chosen)) => {
                let chosen: Id = chosen.trim().parse().context("the label evalguard.job")?;
                ensure!(self.agent.supervisor().job(&chosen).is_none(), "there is a job {chosen} already");
                chosen
            }
            (None, None) => job_id(project.as_deref().unwrap_or(container.name()), id, earlier.is_some()),
        };
        Ok(Record {
            version: 1,
            job,
            project,
            policy,
            run,
            directory: request.directory.clone(),
            pid_file: request.pid_file.clone(),
            own_network: false,
            resolver: earlier.and_then(|earlier| earlier.resolver.clone()),
            cgroup: None,
        })
    }

    fn new_job(&self, container: &Container, record: &Record) -> Result<JobSpec> {
        let loaded = self.agent.policy(&record.policy, None)?;
        // Whoever may start containers can do all that root can, so this label grants nothing new.
        let owner = container.config.labels.get("evalguard.owner").map(|uid| uid.trim().parse());
        let owner =
            owner.transpose().context("the label evalguard.owner must be a user's number")?.unwrap_or(0);
        if let Some(run) = &record.run {
            runs::claim(self.agent.state(), run, owner)?;
        }
        let labels = match &record.project {
            Some(project) => vec![("project", project.as_str())],
            None => vec![("container", container.name()), ("image", &container.config.image)],
        };
        Ok(JobSpec {
            run: record.run.clone(),
            policy_name: Some(record.policy.clone()),
            policy_files: loaded.files,
            owner,
            labels: labels
                .into_iter()
                .map(|(key, value)| (key.into(), value.into()))
                .collect::<BTreeMap<_, _>>(),
            outlives_cgroups: true,
            ..JobSpec::new(record.job.clone(), Source::Docker, loaded.policy)
        })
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

/// Such as `web-3fa9c2d41b07`. A container's later jobs need ids of their own, for their logs.
pub fn job_id(name: &str, id: &ContainerId, again: bool) -> Id {
    let name: String = name.chars().take(100).collect();
    let suffix = if again { format!("-{}", hex::encode(crate::sys::random::<3>())) } else { String::new() };
    format!("{name}-{}{suffix}", id.short()).parse().unwrap_or_else(|_| Id::generate())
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
