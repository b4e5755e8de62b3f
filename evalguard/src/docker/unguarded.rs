//! Finding selected containers that run unguarded: the shim never sees those of another runtime.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;

use super::container::{ContainerId, Labels, nullable, project};
use super::jobs::job_id;
use super::record::Record;
use super::rules::{Rules, Settings};
use crate::agent::{Agent, Unguarded};
use crate::record::Source;
use crate::state::Id;

const DEFAULT_SOCKET: &str = "/run/docker.sock";

const CAUSE: &str = "it runs on a runtime other than evalguard, or started before it was selected: \
                     run `evalguard docker install`, and make the container anew without --runtime";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    id: String,
    names: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    labels: Labels,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Event {
    actor: Actor,
}

#[derive(Deserialize)]
struct Actor {
    #[serde(rename = "ID")]
    id: String,
    /// The container's labels, and its `name`.
    #[serde(rename = "Attributes")]
    attributes: Labels,
}

struct Watch {
    agent: Arc<Agent>,
    rules: Rules,
    socket: PathBuf,
    shown: HashMap<String, Id>,
}

/// Keeps the agent's list up to date, across restarts of Docker.
pub async fn follow(agent: Arc<Agent>, Settings { socket, rules }: Settings) -> Result<()> {
    let from_env = || Some(std::env::var("DOCKER_HOST").ok()?.strip_prefix("unix://")?.into());
    let socket = socket.or_else(from_env).unwrap_or(DEFAULT_SOCKET.into());
    let mut watch = Watch { agent, rules, socket, shown: HashMap::new() };
    loop {
        // systemd listens for a stopped Docker, and a connection would start it again.
        let stopped = watch.socket == Path::new(DEFAULT_SOCKET)
            && Path::new("/run/systemd/system").exists()
            && !Path::new("/run/docker.pid").exists();
        if !stopped && let Err(error) = watch.session().await {
            tracing::debug!("cannot follow Docker at {}: {error:#}", watch.socket.display());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

impl Watch {
    async fn session(&mut self) -> Result<()> {
        let filters = br#"{"type":["container"],"event":["start","die","rename"]}"#;
        let filters: String = form_urlencoded::byte_serialize(filters).collect();
        let mut events = self.get(&format!("/events?filters={filters}")).await?;
        self.refresh().await?;
        while let Some(line) = events.next_line().await? {
            let Actor { id, attributes } = serde_json::from_str::<Event>(&line)?.actor;
            let name = attributes.get("name").map_or("", String::as_str);
            if self.shown.contains_key(&id) || self.lacks_guard(&id.parse()?, name, &attributes)? {
                self.refresh().await?;
            }
        }
        Ok(())
    }

    async fn refresh(&mut self) -> Result<()> {
        let list = self.get("/containers/json").await?.next_line().await?.context("no list of containers")?;
        let mut shown = HashMap::new();
        for Listed { id: text, names, labels } in serde_json::from_str::<Vec<Listed>>(&list)? {
            // The other names, with a second slash, are links.
            let mut names = names.iter().map(|name| name.trim_start_matches('/'));
            let (id, name) = (text.parse()?, names.find(|name| !name.contains('/')).unwrap_or_default());
            if self.lacks_guard(&id, name, &labels)? {
                let what = [("container", Some(name)), ("project", project(&labels))];
                let job = job_id(name, &id, false);
                shown.insert(text, job.clone());
                self.agent.unguarded().insert(Unguarded {
                    job,
                    source: Source::Docker,
                    cgroup: PathBuf::new(),
                    labels: what
                        .into_iter()
                        .filter_map(|(key, value)| Some((key.into(), value?.into())))
                        .collect(),
                    cause: CAUSE.into(),
                });
            }
        }
        for (_, job) in self.shown.iter().filter(|&(id, job)| shown.get(id) != Some(job)) {
            self.agent.unguarded().remove(job);
        }
        self.shown = shown;
        Ok(())
    }

    fn lacks_guard(&self, id: &ContainerId, name: &str, labels: &Labels) -> Result<bool> {
        Ok(self.rules.select(name, labels).is_some() && !Record::exists(self.agent.state(), id)?)
    }

    /// The lines of a response's body. Under HTTP/1.0 it comes bare, and ends with the connection.
    async fn get(&self, path: &str) -> Result<Lines<BufReader<UnixStream>>> {
        let mut socket = UnixStream::connect(&self.socket).await?;
        socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        let mut lines = BufReader::new(socket).lines();
        let status = lines.next_line().await?.unwrap_or_default();
        ensure!(status.split(' ').nth(1) == Some("200"), "it answered {status:?}");
        while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
        Ok(lines)
    }
}
