//! The node's selected pods, each of which is one job.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use tokio::sync::broadcast::{Receiver, error::RecvError};
use tokio::task::spawn_blocking;

use super::events::{Events, Subject};
use super::hold::{ANNOTATION, Profiles, Ticket};
use super::nri::{Pod, Synchronize};
use super::policies::Policies;
use super::sandbox::Sandbox;
use super::{Settings, seat};
use crate::agent::{Agent, Unguarded, escape, runs};
use crate::container::Trust;
use crate::job::{self, Job, JobSpec, News};
use crate::policy::OnTrip;
use crate::record::{Ending, Source};
use crate::state::Id;
use crate::sys::cgroup;

const NOT_YET: &str = "its pod is not guarded yet";

pub struct Pods {
    pub settings: Settings,
    pub trust: Trust,
    agent: Arc<Agent>,
    policies: Policies,
    profiles: Profiles,
    events: Events,
    known: Mutex<Known>,
    /// Held while a pod is being guarded.
    turn: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Known {
    connected: bool,
    /// By the id of the sandbox.
    sandboxes: HashMap<String, (Pod, Standing)>,
}

#[derive(Clone)]
enum Standing {
    Guarded(Sandbox),
    /// It has no container, and cannot be guarded yet for this cause.
    Waiting(String),
    /// It runs, and is not guarded, for this cause.
    Unguarded(String),
}

impl Pods {
    pub fn new(agent: &Arc<Agent>, settings: Settings) -> Result<Self> {
        let profiles = Profiles::new(&settings);
        profiles.hold_all();
        let policies = Policies::new(&agent.config().policy_dir);
        agent.supervisor().jobs().iter().for_each(|job| policies.inherit(&job.spec()));
        Ok(Self {
            trust: Trust::new(agent.state()),
            agent: agent.clone(),
            events: Events::start()?,
            known: Mutex::default(),
            turn: Default::default(),
            settings,
            policies,
            profiles,
        })
    }

    /// Whether the pod is selected now, or was when it was made.
    pub fn concerns(&self, pod: &Pod) -> bool {
        pod.annotations.contains_key(ANNOTATION)
            || self.settings.select(&pod.namespace, &pod.labels).is_some()
    }

    pub fn set_connected(&self, connected: bool) {
        let mut known = self.known.lock();
        known.connected = connected;
        if !connected {
            self.profiles.hold_all();
        }
    }

    /// Guards a new sandbox. An error makes the runtime remove it, and the kubelet try another.
    pub async fn run(&self, pod: Pod) -> Result<()> {
        let _turn = self.turn.lock().await;
        let guarded = self.guard(&pod).await;
        if let Err(error) = &guarded {
            // The kubelet makes an event of the answer. If that came too late, the next try does.
            tracing::warn!("{}/{}: refused: {error:#}", pod.namespace, pod.name);
            self.known.lock().sandboxes.insert(pod.id.clone(), (pod, Standing::Waiting(NOT_YET.into())));
        }
        guarded
    }

    pub fn stop(&self, pod: &Pod) {
        let mut known = self.known.lock();
        let gone = known.sandboxes.remove(&pod.id);
        if gone.is_some() && known.sandboxes.values().all(|(other, _)| other.uid != pod.uid) {
            ticket(pod).iter().for_each(|ticket| self.profiles.hold(ticket));
            job_id(pod).iter().for_each(|id| self.agent.unguarded().remove(id));
        }
    }

    /// Forgets the sandboxes that stopped while the agent was not connected.
    pub fn forget_all_but(&self, all: &Synchronize) {
        let known: Vec<_> = self.known.lock().sandboxes.values().map(|(pod, _)| pod.clone()).collect();
        let is_live = |pod: &Pod| all.pods.iter().any(|listed| listed.id == pod.id && listed.pid != 0);
        known.iter().filter(|pod| !is_live(pod)).for_each(|pod| self.stop(pod));
    }

    /// Guards the sandboxes that started while the agent was away, and reports those that it missed.
    pub async fn take_up(&self, all: Synchronize) {
        for pod in all.pods.iter().filter(|pod| self.concerns(pod)) {
            let _turn = self.turn.lock().await;
            if Sandbox::find(pod).is_none() && !Path::new(&format!("/proc/{}", pod.pid)).exists() {
                continue;
            }
            let runs = all.containers.iter().any(|found| found.sandbox == pod.id && found.is_running());
            if runs && self.job(pod).is_none() {
                let cause =
                    ticket(pod).err().map_or("its job was ended".into(), |error| format!("{error:#}"));
                self.report_unguarded(pod, cause);
            } else {
                let _ = self.guard(pod).await.inspect_err(|error| self.wait(pod, error));
            }
        }
    }

    /// The job and sandbox of a pod that may have a new container.
    pub fn guarded(&self, pod: &Pod) -> Result<(Arc<Job>, Sandbox)> {
        let standing = self.known.lock().sandboxes.get(&pod.id).map(|(_, standing)| standing.clone());
        match (standing, self.job(pod)) {
            (Some(Standing::Guarded(sandbox)), Some(job)) => may_restart(&job).map(|()| (job, sandbox)),
            (Some(Standing::Waiting(cause) | Standing::Unguarded(cause)), _) => bail!(cause),
            _ => bail!(NOT_YET),
        }
    }

    /// Applies changed policies to their pods, and tries the pods that wait again.
    pub async fn follow_policies(self: Arc<Self>) -> Result<()> {
        for tick in 0_u64.. {
            let this = self.clone();
            let round = spawn_blocking(move || this.policies.reload()).await?;
            for fault in &round.faults {
                self.events.warn(Subject::agent(), "InvalidPolicy", fault);
            }
            // A pod that is being guarded may have read the old policy.
            let turn = self.turn.lock().await;
            for job in
                self.agent.supervisor().jobs().iter().filter(|job| job.spec().source == Source::Kubernetes)
            {
                let Some(name) = job.spec().policy_name.clone() else { continue };
                let Some(policy) = round.changed.get(&name) else { continue };
                if let Err(error) = job.apply((**policy).clone(), Some(name.clone())).await {
                    let message = format!("the policy {name} changed, but the old one stays: {error:#}");
                    self.events.warn(Subject::of_job(&job.spec().labels), "InvalidPolicy", &message);
                }
            }
            drop(turn);
            if tick % 5 == 0 || !round.changed.is_empty() {
                self.retry().await;
            }
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
        Ok(())
    }

    pub async fn follow_news(self: Arc<Self>, mut news: Receiver<News>) -> Result<()> {
        let subject =
            |id| self.agent.supervisor().job(&id).and_then(|job| Subject::of_job(&job.spec().labels));
        loop {
            match news.recv().await {
                Ok(News::FirstDenial(id, attempt)) => self.events.denied(subject(id), &attempt),
                Ok(News::Tripped(id, trip)) => self.events.tripped(subject(id), &trip),
                Ok(News::Ended(status)) => self.job_ended(status.labels.get("uid")),
                Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => return Ok(()),
            }
        }
    }

    fn job_ended(&self, uid: Option<&String>) {
        let guarded = |(pod, standing): &(Pod, Standing)| {
            (Some(&pod.uid) == uid && matches!(standing, Standing::Guarded(_))).then(|| pod.clone())
        };
        let pods: Vec<_> = self.known.lock().sandboxes.values().filter_map(guarded).collect();
        // The news comes before the supervisor forgets the job. One with a seat is the pod's next.
        for pod in pods.iter().filter(|pod| self.job(pod).is_none_or(|job| job.seats().is_empty())) {
            match Sandbox::find(pod) {
                Some(_) => self.report_unguarded(pod, "its job was ended".into()),
                None => self.stop(pod),
            }
        }
    }

    async fn retry(&self) {
        let _turn = self.turn.lock().await;
        let known: Vec<_> = self.known.lock().sandboxes.values().cloned().collect();
        for (pod, _) in known.iter().filter(|(_, standing)| matches!(standing, Standing::Waiting(_))) {
            let _ = self.guard(pod).await.inspect_err(|error| self.wait(pod, error));
        }
    }

    async fn guard(&self, pod: &Pod) -> Result<()> {
        let ticket = ticket(pod)?;
        if let Some(cause) = &ticket.refused {
            bail!("{cause}");
        }
        escape::judge(escape::runtime(&pod.runtime_handler), &Default::default())?;
        let sandbox =
            Sandbox::find(pod).context("its sandbox is in no pod's cgroup of the cgroup2 hierarchy")?;
        let (escapes, profile) = sandbox.examine(pod)?;
        let (job, is_new) = match self.job(pod) {
            Some(job) => (job, false),
            None => (self.agent.supervisor().start(self.job_spec(pod, &ticket, &escapes)?).await?, true),
        };
        let seated = job.seats().iter().any(|seat| seat.netns == Some(sandbox.netns()));
        if !(seated && job::is_guarded(&sandbox.cgroup)?) {
            may_restart(&job)?;
            let covered = async { job.cover(seat::describe(pod, &ticket, &sandbox)?).await }.await;
            if covered.is_err() && is_new {
                job.end(Ending::Failed, None).await?;
            }
            covered?;
        }
        if is_new {
            self.events.guarded(Subject::of(pod), &job.spec());
        }
        let mut known = self.known.lock();
        known.sandboxes.insert(pod.id.clone(), (pod.clone(), Standing::Guarded(sandbox)));
        if known.connected { self.profiles.release(&ticket, &profile) } else { Ok(()) }
    }

    fn job_spec(&self, pod: &Pod, ticket: &Ticket, escapes: &[escape::Escape]) -> Result<JobSpec> {
        let name = self.settings.select(&pod.namespace, &pod.labels);
        let name = name.context("the rule that selected it is gone: delete it, and make it again")?;
        self.settings.require_eval_namespace(&pod.namespace)?;
        let policy = self.policies.get(name)?;
        ticket.run.iter().try_for_each(|run| runs::claim(self.agent.state(), run, 0))?;
        Ok(JobSpec {
            run: ticket.run.clone(),
            policy_name: Some(name.into()),
            labels: Subject::of(pod).labels(),
            tolerated: escape::judge(escapes.iter().cloned(), &policy)?,
            ..JobSpec::new(job_id(pod)?, Source::Kubernetes, (*policy).clone())
        })
    }

    fn job(&self, pod: &Pod) -> Option<Arc<Job>> {
        let job = self.agent.supervisor().job(&job_id(pod).ok()?)?;
        (job.spec().labels.get("uid") == Some(&pod.uid)).then_some(job)
    }

    fn wait(&self, pod: &Pod, error: &anyhow::Error) {
        let cause = format!("{error:#}");
        let before = self
            .known
            .lock()
            .sandboxes
            .insert(pod.id.clone(), (pod.clone(), Standing::Waiting(cause.clone())));
        if !matches!(before, Some((_, Standing::Waiting(told))) if told == cause) {
            self.events.warn(
                Some(Subject::of(pod)),
                "Refused",
                &format!("evalguard holds this pod: {cause}"),
            );
        }
    }

    fn report_unguarded(&self, pod: &Pod, cause: String) {
        let Ok(job) = job_id(pod) else { return };
        let entry = (pod.clone(), Standing::Unguarded(cause.clone()));
        if let Some((_, Standing::Unguarded(_))) = self.known.lock().sandboxes.insert(pod.id.clone(), entry) {
            return;
        }
        let subject = Subject::of(pod);
        let cgroup = Sandbox::find(pod).and_then(|sandbox| cgroup::path_of(&sandbox.cgroup).ok());
        let (cgroup, labels) = (cgroup.unwrap_or_default(), subject.labels());
        self.events.warn(Some(subject), "Unguarded", &format!("evalguard does not guard this pod: {cause}"));
        self.agent.unguarded().insert(Unguarded { job, source: Source::Kubernetes, cgroup, labels, cause });
    }
}

fn ticket(pod: &Pod) -> Result<Ticket> {
    Ticket::parse(pod.annotations.get(ANNOTATION).map(String::as_str))
}

/// Such as `evals.task-7.3fa9c2d1`. Pods of one name follow each other, so it ends in part of the uid.
fn job_id(pod: &Pod) -> Result<Id> {
    format!("{:.119}.{:.8}", format!("{}.{}", pod.namespace, pod.name), pod.uid).try_into()
}

/// A pod that its budget froze or killed stays so. One that is only blocked may restart.
fn may_restart(job: &Job) -> Result<()> {
    if let Some(trip) = job.status().trip {
        ensure!(trip.action == OnTrip::Block, "its `{}` budget has tripped", trip.budget);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_names_still_give_an_id_that_ends_in_the_uid() {
        let pod = Pod {
            namespace: "n".repeat(63),
            name: "p".repeat(253),
            uid: "3fa9c2d1-77".into(),
            ..Pod::default()
        };
        assert!(job_id(&pod).unwrap().as_str().ends_with("p.3fa9c2d1"));
    }
}
