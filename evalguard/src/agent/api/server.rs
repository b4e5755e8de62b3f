//! Serving the API, within limits that keep one caller from starving another.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_TYPE, UPGRADE};
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{Access, Api, Call, Failure, Handler, Peer, Refusal, STREAM};

/// Open connections: of root, of each member, and of all refused callers together.
const ROOT_CONNECTIONS: usize = 1024;
const MEMBER_CONNECTIONS: usize = 128;
const REFUSED_CONNECTIONS: usize = 16;
/// Only root sends whole policies.
const ROOT_BODY: usize = 32 << 20;
const MEMBER_BODY: usize = 2 << 20;
const MAX_HEAD: usize = 16 << 10;
/// The time to send a request's head, and then its body.
const PATIENCE: Duration = Duration::from_secs(30);

type Reply = Response<Full<Bytes>>;

/// A listening socket. Its file goes when it does.
pub struct Socket {
    listener: UnixListener,
    path: PathBuf,
    group: Option<u32>,
}

/// Calls `act` with a name for the socket that fits in a `sockaddr_un`, however long `path` is.
pub(super) fn by_short_name<T>(
    path: &Path,
    act: impl FnOnce(&Path) -> std::io::Result<T>,
) -> std::io::Result<T> {
    if path.as_os_str().len() < 108 {
        return act(path);
    }
    let directory = File::open(path.with_file_name(""))?;
    act(&Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd()))
        .join(path.file_name().unwrap_or_default()))
}

impl Socket {
    /// Listens at `path`, in place of any socket there, for root and the members of `group`.
    pub fn bind(path: &Path, group: Option<u32>) -> Result<Self> {
        let bind = || {
            // The socket gets its name only once it has its owner and mode.
            let draft = path.with_extension("new");
            let _ = fs::remove_file(&draft);
            let listener = by_short_name(&draft, |name| UnixListener::bind(name))?;
            std::os::unix::fs::chown(&draft, None, group)?;
            fs::set_permissions(&draft, Permissions::from_mode(if group.is_some() { 0o660 } else { 0o600 }))?;
            fs::rename(draft, path).map(|()| listener)
        };
        let listener = bind().with_context(|| format!("cannot listen on {}", path.display()))?;
        Ok(Self { listener, path: path.to_owned(), group })
    }

    pub async fn serve(self, api: Api) -> Infallible {
        let api = Arc::new(api);
        let refused = Arc::new(Semaphore::new(REFUSED_CONNECTIONS));
        let mut quotas = HashMap::new();
        loop {
            let Ok((stream, _)) = self.listener.accept().await else {
                // Out of descriptors or memory, for now.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let admitted = Peer::of(&stream).map_err(|error| Refusal::forbidden(format!("{error:#}")));
            let admitted = admitted.and_then(|peer| {
                peer.admit(self.group)?;
                let most = if peer.is_root() { ROOT_CONNECTIONS } else { MEMBER_CONNECTIONS };
                let quota = quotas.entry(peer.uid).or_insert_with(|| Arc::new(Semaphore::new(most)));
                let busy =
                    |_| Refusal::with(StatusCode::TOO_MANY_REQUESTS, format!("over {most} connections"));
                Ok((Arc::new(peer), Arc::clone(quota).try_acquire_owned().map_err(busy)?))
            });
            match admitted {
                Ok((peer, permit)) => {
                    let (api, group) = (Arc::clone(&api), self.group);
                    let answer = move |request| answer(Arc::clone(&api), Arc::clone(&peer), group, request);
                    tokio::spawn(async move {
                        converse(stream, true, answer).await;
                        drop(permit);
                    });
                }
                Err(error) => {
                    let Ok(permit) = Arc::clone(&refused).try_acquire_owned() else { continue };
                    let reply = failure(&error);
                    tokio::spawn(async move {
                        let refuse = converse(stream, false, move |_| std::future::ready(Ok(reply.clone())));
                        let _ = timeout(Duration::from_secs(2), refuse).await;
                        drop(permit);
                    });
                }
            }
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

async fn converse<F>(stream: UnixStream, keep_alive: bool, answer: impl Fn(Request<Incoming>) -> F)
where
    F: Future<Output = Result<Reply>>,
{
    let service = service_fn(move |request| {
        let reply = answer(request);
        async { Ok::<_, Infallible>(reply.await.unwrap_or_else(|error| failure(&error))) }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(MAX_HEAD);
    builder.keep_alive(keep_alive).half_close(true);
    // A caller that hangs up or speaks nonsense has only itself to blame.
    let _ = builder.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
}

async fn answer(
    api: Arc<Api>,
    peer: Arc<Peer>,
    group: Option<u32>,
    mut request: Request<Incoming>,
) -> Result<Reply> {
    let upgrade = hyper::upgrade::on(&mut request);
    let (head, body) = request.into_parts();
    let most = if peer.is_root() { ROOT_BODY } else { MEMBER_BODY };
    let body = match timeout(PATIENCE, Limited::new(body, most).collect()).await {
        Ok(Ok(body)) => body.to_bytes(),
        Ok(Err(error)) if error.is::<LengthLimitError>() => {
            return Err(Refusal::with(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body is over {most} bytes"),
            ));
        }
        Ok(Err(error)) => return Err(anyhow!(error)),
        Err(_) => return Err(Refusal::with(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time")),
    };
    // Again for each request: the caller may have been guarded, or have died, since it connected.
    peer.admit(group)?;
    let (route, params) = api.find(&head.method, head.uri.path())?;
    if route.access == Access::Root && !peer.is_root() {
        return Err(Refusal::forbidden("only root may do this"));
    }
    let call = Call { peer, params, body };
    match &route.handler {
        Handler::Json(handler) => {
            Ok(respond(StatusCode::OK, "application/json", tokio::spawn(handler(call)).await??))
        }
        Handler::Stream(handler) => {
            ensure!(head.headers.get(UPGRADE).is_some_and(|name| name == STREAM), "send `Upgrade: {STREAM}`");
            let (handler, pattern) = (Arc::clone(handler), route.pattern);
            tokio::spawn(async move {
                let served = async {
                    let parts =
                        upgrade.await?.downcast::<TokioIo<UnixStream>>().ok().context("not a socket")?;
                    ensure!(parts.read_buf.is_empty(), "the caller did not wait for the upgrade");
                    handler(call, parts.io.into_inner().into_std()?).await
                };
                if let Err(error) = served.await {
                    tracing::warn!("{pattern}: {}", crate::text::Inert(&format!("{error:#}")));
                }
            });
            let reply = Response::builder().status(StatusCode::SWITCHING_PROTOCOLS);
            Ok(reply.header(CONNECTION, "upgrade").header(UPGRADE, STREAM).body(Full::default())?)
        }
    }
}

fn failure(error: &anyhow::Error) -> Reply {
    let status = error.downcast_ref::<Refusal>().map_or(StatusCode::BAD_REQUEST, |refusal| refusal.status);
    let body = serde_json::to_vec(&Failure { error: format!("{error:#}") }).expect("it holds only text");
    respond(status, "application/json", body)
}

pub fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(body.into()));
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}
