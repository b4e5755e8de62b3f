//! Staying connected to the runtime, and answering it in time.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

use super::containers;
use super::nri::{Adjustment, Call, Connection};
use super::pods::Pods;
use crate::agent::Condition;

/// After two seconds the runtime drops a plugin, and goes on as if it had agreed.
const IN_TIME: Duration = Duration::from_millis(1500);
const REFUSED: &str = "evalguard refuses this";

/// While this lives, pods may be released. Without it their containers wait rather than fail.
struct Connected<'a>(&'a Pods);

impl Drop for Connected<'_> {
    fn drop(&mut self) {
        self.0.set_connected(false);
    }
}

pub async fn serve(pods: Arc<Pods>, condition: Condition) -> Result<()> {
    let mut last = String::new();
    loop {
        let Err(error) = converse(&pods, &condition).await;
        let cause = format!("{error:#}");
        condition.unmet(&cause);
        if cause != last {
            tracing::warn!("selected pods wait for NRI: {cause}");
        }
        last = cause;
        sleep(Duration::from_millis(250)).await;
    }
}

async fn converse(pods: &Arc<Pods>, condition: &Condition) -> Result<Infallible> {
    let mut connection = Connection::open(&pods.settings.nri_socket, "evalguard").await?;
    let _connected = Connected(pods);
    let mut tasks = JoinSet::new();
    loop {
        let pods = pods.clone();
        let answer = match connection.call().await? {
            Call::Synchronize(all) => {
                connection.answer(Ok(None)).await?;
                pods.set_connected(true);
                pods.forget_all_but(&all);
                let condition = condition.clone();
                tasks.spawn(async move {
                    pods.take_up(all).await;
                    tracing::info!("connected to NRI");
                    condition.met();
                    look_again(&pods).await;
                });
                continue;
            }
            Call::RunPod(pod) if pods.concerns(&pod) => {
                // A late answer may be yes, since the pod is held until it is guarded.
                let guarded = timeout(IN_TIME, tokio::spawn(async move { pods.run(pod).await })).await;
                guarded.map_or(Ok(()), |done| done?).map(|()| None).context(REFUSED)
            }
            Call::StopPod(pod) => {
                pods.stop(&pod);
                Ok(None)
            }
            Call::CreateContainer(pod, container) if pods.concerns(&pod) => {
                in_time(move || containers::create(&pods, &pod, &container).map(Some)).await
            }
            Call::StartContainer(pod, container) if pods.concerns(&pod) => {
                in_time(move || containers::start(&pods, &pod, &container).map(|()| None)).await
            }
            _ => Ok(None),
        };
        connection.answer(answer).await?;
    }
}

async fn in_time(
    work: impl FnOnce() -> Result<Option<Adjustment>> + Send + 'static,
) -> Result<Option<Adjustment>> {
    let done = timeout(IN_TIME, spawn_blocking(work)).await.context("evalguard's agent is too busy")?;
    done?.context(REFUSED)
}

/// containerd 1.7 neither lists nor announces a sandbox that starts just as a plugin connects. That
/// pod would wait for good, so the list is fetched again, over a connection of its own.
async fn look_again(pods: &Arc<Pods>) {
    let list = async || {
        let mut connection = Connection::open(&pods.settings.nri_socket, "evalguard-list").await?;
        let Call::Synchronize(all) = connection.call().await? else { bail!("the runtime sent no list") };
        // A plugin that fails here is never asked anything else.
        connection.answer(Err(anyhow::anyhow!("evalguard wanted only the list of pods"))).await?;
        Ok(all)
    };
    for pause in [2, 30] {
        sleep(Duration::from_secs(pause)).await;
        match list().await {
            Ok(all) => pods.take_up(all).await,
            Err(error) => tracing::warn!("cannot list the node's pods again: {error:#}"),
        }
    }
}
