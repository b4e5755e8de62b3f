//! Events on pods. They are a courtesy: the job's log is the record, and nothing waits for them.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use anyhow::Result;
use http::Method;
use serde_json::{Value, json};

use super::cluster::Cluster;
use super::nri::Pod;
use super::settings::Labels;
use crate::job::JobSpec;
use crate::record::{Attempt, Trip};
use crate::text::Inert;

/// Events beyond these are dropped while the API server is away.
const WAITING: usize = 1024;
/// The API's own limit on an event's note.
const LONGEST: usize = 1024;

/// The pod that an event is about.
pub struct Subject {
    namespace: String,
    pod: String,
    uid: String,
}

impl Subject {
    pub fn of(pod: &Pod) -> Self {
        Self { namespace: pod.namespace.clone(), pod: pod.name.clone(), uid: pod.uid.clone() }
    }

    /// The reverse of [`Self::labels`].
    pub fn of_job(labels: &Labels) -> Option<Self> {
        let get = |key: &str| labels.get(key).cloned();
        Some(Self { namespace: get("namespace")?, pod: get("pod")?, uid: get("uid")? })
    }

    /// The agent's own pod, which the chart names in its environment.
    pub fn agent() -> Option<Self> {
        let get = |name| std::env::var(name).ok();
        Some(Self { namespace: get("POD_NAMESPACE")?, pod: get("POD_NAME")?, uid: get("POD_UID")? })
    }

    /// The labels of the pod's job.
    pub fn labels(&self) -> Labels {
        let pairs = [("namespace", &self.namespace), ("pod", &self.pod), ("uid", &self.uid)];
        pairs.map(|(key, value)| (key.into(), value.clone())).into()
    }
}

pub struct Events(Option<SyncSender<(String, Value)>>);

impl Events {
    pub fn start() -> Result<Self> {
        let Some(cluster) = Cluster::find()? else { return Ok(Self(None)) };
        let (sender, events) = sync_channel::<(String, Value)>(WAITING);
        std::thread::Builder::new().name("events".into()).spawn(move || {
            for (path, event) in events {
                let post = || cluster.send(Method::POST, &path, &event);
                let again = |_| {
                    std::thread::sleep(Duration::from_secs(1));
                    post()
                };
                if let Err(error) = post().or_else(again) {
                    tracing::warn!("an event was not recorded: {error:#}");
                }
            }
        })?;
        Ok(Self(Some(sender)))
    }

    pub fn guarded(&self, subject: Subject, job: &JobSpec) {
        let message =
            format!("guarded as job {} by the policy {}", job.id, job.policy_name.as_deref().unwrap_or("?"));
        tracing::info!("{}/{}: {message}", subject.namespace, subject.pod);
        self.send(subject, "Normal", "Guarded", &message);
    }

    pub fn denied(&self, subject: Option<Subject>, attempt: &Attempt) {
        let target = attempt.host.clone().or(attempt.address.map(|address| address.to_string()));
        let target = target.or(attempt.protocol.clone()).unwrap_or_default();
        let port = attempt.port.map(|port| format!(" port {port}")).unwrap_or_default();
        let way = if attempt.inbound { "a connection from " } else { "" };
        let reason = json!(attempt.reason);
        let message = format!("first denial: {way}{}{port}, for the reason {reason}", Inert(&target));
        if subject.is_some() {
            self.warn(subject, "Denied", &message);
        }
    }

    pub fn tripped(&self, subject: Option<Subject>, trip: &Trip) {
        let Trip { budget, limit, run, action } = trip;
        let whose = if *run { "its run's" } else { "its" };
        let message = format!("tripped {whose} `{budget}` budget of {limit}; on_trip is {}", json!(action));
        if subject.is_some() {
            self.warn(subject, "Tripped", &message);
        }
    }

    /// Also logs the message.
    pub fn warn(&self, subject: Option<Subject>, reason: &str, message: &str) {
        let Some(subject) = subject else { return tracing::warn!("{message}") };
        tracing::warn!("{}/{}: {message}", subject.namespace, subject.pod);
        self.send(subject, "Warning", reason, message);
    }

    fn send(&self, Subject { namespace, pod, uid }: Subject, kind: &str, reason: &str, message: &str) {
        let Some(sender) = &self.0 else { return };
        let now = format!("{:.0}", jiff::Timestamp::now());
        let event = json!({
            "metadata": {"generateName": "evalguard-"},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": pod, "uid": uid},
            "source": {"component": "evalguard"},
            "type": kind,
            "reason": reason,
            "message": &message[..message.floor_char_boundary(LONGEST)],
            "count": 1,
            "firstTimestamp": now,
            "lastTimestamp": now,
        });
        let _ = sender.try_send((format!("/api/v1/namespaces/{namespace}/events"), event));
    }
}
