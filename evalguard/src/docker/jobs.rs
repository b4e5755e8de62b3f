//! Which job a container belongs to: its own earlier one, its Compose project's, or a new one.

use anyhow::{Context, Result, bail, ensure};

use super::admission::{Containers, Create, Records};
use super::container::{self, Container, ContainerId};
use super::record::Record;
use super::rules::Selection;
use crate::agent::runs;
use crate::job::JobSpec;
use crate::record::Source;
use crate::state::Id;
use crate::text::Inert;

impl Containers {
    /// The container's record, naming the live job that it belongs to or else a new one.
    pub(super) fn record_for(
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

    pub(super) fn new_job(&self, container: &Container, record: &Record) -> Result<JobSpec> {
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
            labels: labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect(),
            outlives_cgroups: true,
            ..JobSpec::new(record.job.clone(), Source::Docker, loaded.policy)
        })
    }
}

/// Such as `web-3fa9c2d41b07`. A container's later jobs need ids of their own, for their logs.
pub fn job_id(name: &str, id: &ContainerId, again: bool) -> Id {
    let name: String = name.chars().take(100).collect();
    let suffix = if again { format!("-{}", hex::encode(crate::sys::random::<3>())) } else { String::new() };
    format!("{name}-{}{suffix}", id.short()).parse().unwrap_or_else(|_| Id::generate())
}
