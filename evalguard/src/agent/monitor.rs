//! Metrics, health and readiness: over TCP for monitors, and in the API.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;
use tokio::sync::{Mutex, Semaphore};

use super::api::respond;
use super::{Access, Agent, Api};

const CONNECTIONS: usize = 256;
/// The life of a connection, which carries one request.
const PATIENCE: Duration = Duration::from_secs(10);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const TEXT: &str = "text/plain; charset=utf-8";

/// The answer to `GET /v1/agent`.
#[derive(Debug, Serialize, Deserialize)]
pub struct About {
    pub version: String,
    pub ready: bool,
    /// The conditions of readiness that are not met, with their causes.
    pub unmet: BTreeMap<String, String>,
    pub policies: Vec<String>,
}

pub(super) fn add_routes(agent: &Arc<Agent>, api: &mut Api) {
    let about = |agent: Arc<Agent>, _| async move {
        let unmet: BTreeMap<_, _> =
            agent.readiness.unmet().into_iter().map(|(name, cause)| (name.into(), cause)).collect();
        let version = env!("CARGO_PKG_VERSION").into();
        Ok(About { version, ready: unmet.is_empty(), unmet, policies: agent.policy_names() })
    };
    api.route(Method::GET, "/v1/agent", Access::Member, agent.handler(about));
}

pub(super) async fn serve(agent: Arc<Agent>, listener: TcpListener) -> Result<()> {
    let connections = Arc::new(Semaphore::new(CONNECTIONS));
    // Scrapes take turns, so that a flood of them costs one core at most.
    let scrape = Arc::new(Mutex::new(()));
    loop {
        let permit = Arc::clone(&connections).acquire_owned().await?;
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let (agent, scrape) = (Arc::clone(&agent), Arc::clone(&scrape));
        tokio::spawn(async move {
            let service =
                service_fn(|request| async { Ok::<_, Infallible>(answer(&agent, &scrape, request).await) });
            let mut builder = http1::Builder::new();
            let connection = builder
                .keep_alive(false)
                .max_buf_size(16 << 10)
                .serve_connection(TokioIo::new(stream), service);
            let _ = tokio::time::timeout(PATIENCE, connection).await;
            drop(permit);
        });
    }
}

/// Anyone may ask, so the answers name no job and give no cause.
async fn answer(agent: &Agent, scrape: &Mutex<()>, request: Request<Incoming>) -> Response<Full<Bytes>> {
    let unmet: Vec<_> = agent.readiness.unmet().into_keys().collect();
    match request.uri().path() {
        "/healthz" => respond(StatusCode::OK, TEXT, "ok\n"),
        "/readyz" if unmet.is_empty() => respond(StatusCode::OK, TEXT, "ok\n"),
        "/readyz" => {
            respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("waiting for: {}\n", unmet.join(", ")))
        }
        "/metrics" => {
            let _turn = scrape.lock().await;
            agent.catch_up();
            match agent.statuses().await {
                Ok(node) => respond(
                    StatusCode::OK,
                    OPEN_METRICS,
                    agent.metrics.render(&agent.supervisor, &node, unmet.is_empty()),
                ),
                Err(_) => respond(StatusCode::INTERNAL_SERVER_ERROR, TEXT, "cannot read the node's jobs\n"),
            }
        }
        _ => respond(StatusCode::NOT_FOUND, TEXT, "there are /metrics, /healthz and /readyz\n"),
    }
}
