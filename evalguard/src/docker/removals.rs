//! Ending a job when the last of its containers is removed.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::net::unix::pipe::Receiver;

use super::admission::Containers;
use super::record::Record;
use crate::record::Ending;

/// Tells when Docker deletes a container's directory. This needs no API, and what it misses while
/// the agent is away can still be seen afterwards.
pub struct Removals(Receiver);

impl Removals {
    pub fn new() -> Result<Self> {
        let watcher = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
        let watcher = watcher.context("cannot watch Docker's containers with inotify")?;
        // It is no pipe, but is read like one.
        Ok(Self(Receiver::from_owned_fd_unchecked(watcher)?))
    }

    pub fn watch(&self, container: &Path) -> Result<()> {
        let all = container.parent().context("the container's directory has no parent")?;
        let watched = inotify::add_watch(&self.0, all, WatchFlags::DELETE | WatchFlags::MOVED_FROM);
        watched.map(drop).with_context(|| format!("cannot watch {}", all.display()))
    }

    async fn next(&self) -> Result<()> {
        self.0.readable().await?;
        while self.0.try_read(&mut [0; 4096]).is_ok() {}
        Ok(())
    }
}

impl Containers {
    pub async fn follow_removals(self: Arc<Self>) -> Result<()> {
        for record in self.records.lock().await.values() {
            // It fails if the whole data root has gone, and then so has the container.
            let _ = self.removals.watch(&record.directory);
        }
        loop {
            self.forget_removed().await;
            self.removals.next().await?;
        }
    }

    async fn forget_removed(&self) {
        let mut records = self.records.lock().await;
        let is_gone = |record: &Record| record.directory.try_exists().is_ok_and(|exists| !exists);
        let removed: Vec<_> = records.extract_if(|_, record| is_gone(record)).collect();
        let in_use: HashSet<_> = records.values().map(|record| record.job.clone()).collect();
        // No record names these jobs any more, so no container can join one while it ends.
        drop(records);
        for (id, record) in removed {
            let job = self.agent.supervisor().job(&record.job).filter(|job| !in_use.contains(job.id()));
            let forget = async {
                if let Some(job) = job {
                    let ending = if record.cgroup.is_some() { Ending::Finished } else { Ending::Failed };
                    job.end(ending, None).await?;
                }
                Record::remove(self.agent.state(), &id)
            };
            if let Err(error) = forget.await {
                tracing::warn!("job {}: cannot end it: {error:#}", record.job);
            }
        }
    }
}
