//! The admission webhook: an HTTPS server that the API server asks about each selected pod.

mod escapes;
mod identity;
mod pod;
mod review;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use self::identity::Identity;
use self::review::{Reviewer, Step};
use super::Settings;
use super::policies::Policies;
use crate::agent::Config;

/// A review holds an object twice, and the API server takes none above 3 MiB.
const LARGEST_REVIEW: usize = 8 << 20;
const MOST_CONNECTIONS: usize = 256;
const PATIENCE: Duration = Duration::from_secs(10);

/// Serves for good. `name` is that of the Service, the Secret and both webhook configurations.
pub async fn serve(config: &Config, name: &str, address: SocketAddr) -> Result<()> {
    let settings: Settings = config.section("kubernetes")?.context("there is no [kubernetes] table")?;
    let reviewer = Arc::new(Reviewer { settings, policies: Policies::new(&config.policy_dir) });
    let name = name.to_owned();
    let identity = spawn_blocking(move || Identity::establish(name)).await??;
    let tls = TlsAcceptor::from(Arc::new(identity.server_config()?));
    let kept = reviewer.clone();
    std::thread::Builder::new().name("upkeep".into()).spawn(move || {
        loop {
            kept.policies.reload();
            std::thread::sleep(Duration::from_secs(5));
            if let Err(error) = identity.publish() {
                tracing::warn!("cannot publish the certificate: {error:#}");
            }
        }
    })?;

    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    tracing::info!("reviewing pods on {address}");
    let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    loop {
        let place = places.clone().acquire_owned().await?;
        let Ok((socket, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (tls, reviewer) = (tls.clone(), reviewer.clone());
        tokio::spawn(async move {
            let (_place, _) = (place, socket.set_nodelay(true));
            let Ok(Ok(stream)) = timeout(PATIENCE, tls.accept(socket)).await else { return };
            let service = hyper::service::service_fn(|request| respond(&reviewer, request));
            let mut http = hyper::server::conn::http1::Builder::new();
            // Longer than the API server keeps an idle connection, so that it is never the one cut off.
            http.timer(TokioTimer::new()).header_read_timeout(Duration::from_secs(120));
            let _ = http.serve_connection(TokioIo::new(stream), service).await;
        });
    }
}

async fn respond(reviewer: &Reviewer, request: Request<Incoming>) -> Result<Response<Full<Bytes>>> {
    let response = Response::builder();
    let step = match request.uri().path() {
        "/mutate" => Step::Mutate,
        "/validate" => Step::Validate,
        "/healthz" => return Ok(response.body("ok\n".into())?),
        _ => return Ok(response.status(StatusCode::NOT_FOUND).body(Full::default())?),
    };
    let body = timeout(PATIENCE, Limited::new(request.into_body(), LARGEST_REVIEW).collect()).await?;
    let answer = reviewer.review(step, &body.map_err(anyhow::Error::from_boxed)?.to_bytes());
    Ok(match answer {
        Ok(answer) => response.header("content-type", "application/json").body(answer.to_string().into())?,
        Err(error) => response.status(StatusCode::BAD_REQUEST).body(format!("{error:#}\n").into())?,
    })
}
