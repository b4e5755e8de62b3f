//! Serving HTTP to the job: each request is judged, screened, charged and sent on, in that order.

use std::cell::Cell;
use std::rc::Rc;

use anyhow::anyhow;
use evalguard_common::Reason;
use http::header::{CONNECTION, CONTENT_LENGTH};
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode, Version};
use hyper::body::{Body, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::task::spawn_local;

use super::batch::Batched;
use super::body::{Broken, Download, Inbound, Source, Transit, Upload};
use super::call::{Call, Stage};
use super::dial::Failure;
use super::flow::{Flow, Kind};
use super::head::{self, Asked};
use super::link::Wanted;
use super::pool::Lease;
use super::route::{Router, Site, refusal};
use super::websocket::WebSocket;
use super::wire::Stream;
use super::{answer, limits};
use crate::policy::CredentialMode;
use crate::secrets::{Refusal, Target};

/// Why a request is not answered by its server.
enum Stopped {
    /// The denial is in the log.
    Denied(Refusal),
    Unreachable(String),
    /// There is nobody to answer, or the flow is cut.
    Broken(Broken),
}

/// Where a request leaves the WebSocket that its connection is to become.
type Upgrade = Rc<Cell<Option<Box<WebSocket>>>>;

#[derive(Clone, Copy)]
struct OnThisThread;

impl<F: Future + 'static> hyper::rt::Executor<F> for OnThisThread {
    fn execute(&self, future: F) {
        spawn_local(future);
    }
}

pub async fn serve_http1(call: Rc<Call>, stream: Stream) {
    call.stage.set(Stage::Http);
    let upgrade = Upgrade::default();
    let service = service_fn(|request| respond(call.clone(), request, Some(upgrade.clone())));
    let connection = http1::Builder::new()
        .half_close(true)
        .title_case_headers(true)
        .auto_date_header(false)
        .max_header_size(limits::HEAD_BYTES)
        .max_buf_size(limits::BUFFER)
        .serve_connection(TokioIo::new(stream), service);
    let mut connection = Box::new(connection);
    match ((&mut *connection).await, upgrade.take()) {
        (Ok(()), Some(websocket)) => {
            let parts = connection.into_parts();
            Box::pin(websocket.relay((parts.io.into_inner(), parts.read_buf))).await;
        }
        // hyper has answered with a 400 or a 431.
        (Err(error), _) if error.is_parse() => deny_malformed(&call, format!("malformed HTTP/1: {error}")),
        _ => {}
    }
}

pub async fn serve_http2(call: Rc<Call>, stream: Stream) {
    call.stage.set(Stage::Http);
    let stream = Batched::new(stream);
    let connection = http2::Builder::new(OnThisThread)
        .auto_date_header(false)
        .max_concurrent_streams(limits::STREAMS)
        .max_pending_accept_reset_streams(limits::STREAMS as usize)
        .max_header_list_size(limits::HEAD_BYTES as u32)
        .initial_stream_window_size(limits::STREAM_WINDOW)
        .initial_connection_window_size(2 * limits::STREAM_WINDOW)
        .max_send_buf_size(limits::BUFFER)
        .serve_connection(
            TokioIo::new(stream.clone()),
            service_fn(|request| {
                stream.awaits(Box::pin(respond(call.clone(), request, None)), call.is_alone())
            }),
        );
    // h2 ends a connection that breaks the protocol, or floods it with resets or empty frames.
    if let Some(Err(error)) = Box::pin(stream.clone().drive(connection)).await
        && let Some(error) =
            std::error::Error::source(&error).and_then(|cause| cause.downcast_ref::<h2::Error>())
        && let Some(reason) = error.reason().filter(|_| error.is_library())
    {
        deny_malformed(&call, format!("HTTP/2: {reason}"));
    }
}

fn deny_malformed(call: &Call, detail: String) {
    let attempt = call.last_route().map_or_else(|| call.ticket.attempt(), |route| call.attempt(&route));
    call.deny(attempt, refusal(Reason::Protocol, detail));
}

async fn respond(
    call: Rc<Call>,
    request: Request<Incoming>,
    upgrade: Option<Upgrade>,
) -> Result<Response<Download>, Broken> {
    match exchange(call, request, upgrade).await {
        Ok(response) => Ok(response),
        Err(Stopped::Denied(refusal)) => Ok(answer::refused(&refusal)),
        Err(Stopped::Unreachable(cause)) => Ok(answer::unreachable(&cause)),
        Err(Stopped::Broken(broken)) => Err(broken),
    }
}

async fn exchange(
    call: Rc<Call>,
    request: Request<Incoming>,
    upgrade: Option<Upgrade>,
) -> Result<Response<Download>, Stopped> {
    let (mut head, body) = request.into_parts();
    let mut body = Inbound::new(body, !head.headers.contains_key(http::header::EXPECT));
    call.is_closing.set(head::asks_to_close(&head.headers));
    let (transit, is_websocket) = judge(call, &mut head)?;
    let flow = &*transit.flow;

    let upgrade = upgrade.filter(|_| is_websocket);
    head.extensions.clear();
    if is_websocket && !body.is_absent() {
        return Err(deny(flow, refusal(Reason::Protocol, "a WebSocket request with a body")));
    }
    head::state_length(&mut head.headers, body.length());
    let upload = if body.is_absent() {
        Upload::empty()
    } else {
        let screen =
            transit.screening.borrow_mut().as_mut().map(|screening| screening.request_body(&head.headers));
        let screen = screen.transpose().map_err(|refusal| deny(flow, refusal))?;
        // Reading it makes hyper send `100 Continue`, if the job waits for that.
        body.must_be_read = true;
        match Upload::begin(body, screen, transit.clone()).await {
            Ok(upload) => upload,
            Err(Broken::Refused(refusal)) => return Err(Stopped::Denied(refusal)),
            Err(broken) => return Err(Stopped::Broken(broken)),
        }
    };

    if flow.route.judges_requests() && !flow.call.admit_request() {
        return Err(deny(flow, refusal(Reason::Budget, "the job's budget is spent")));
    }
    flow.admit();
    let is_plain_fetch = head.method == Method::GET && upload.is_end_stream() && !is_websocket;
    let share = is_plain_fetch && flow.call.is_chatty();
    let sent = flow.unless_cut(send(flow, head, upload, share)).await.ok_or(Stopped::Broken(Broken::Cut))?;
    match sent.and_then(|(response, lease)| relay(response, lease, upgrade, &transit)) {
        Ok(response) => Ok(response),
        Err(Failure::Refused(refusal)) => Err(deny(flow, refusal)),
        Err(Failure::Failed(error)) => Err(match transit.refused.take() {
            Some(refusal) => Stopped::Denied(refusal),
            None if flow.is_cut() => Stopped::Broken(Broken::Cut),
            None => Stopped::Unreachable(flow.report_failure(&error)),
        }),
    }
}

fn deny(flow: &Flow, refusal: Refusal) -> Stopped {
    flow.deny(refusal.clone());
    Stopped::Denied(refusal)
}

/// Everything that the head alone decides. Leaves it as it is to be sent.
fn judge(call: Rc<Call>, head: &mut Parts) -> Result<(Rc<Transit>, bool), Stopped> {
    let mut asked = Asked::new(head);
    let denied = |asked: &Asked, attempt, refusal: Refusal| {
        call.deny(asked.describe(attempt, &call.desk.terms().vault), refusal.clone());
        Stopped::Denied(refusal)
    };
    if head.method.as_str().eq_ignore_ascii_case(Method::CONNECT.as_str()) {
        let attempt = head.uri.host().map_or_else(|| call.ticket.attempt(), |host| call.attempt_at(host));
        return Err(denied(&asked, attempt, refusal(Reason::Method, "CONNECT is never allowed")));
    }
    let route = head::route(&*call, head).map_err(|(site, refusal)| {
        let name = site.as_ref().or(call.tls_site.get()).map(Site::to_string);
        denied(&asked, name.map_or_else(|| call.ticket.attempt(), |name| call.attempt_at(&name)), refusal)
    })?;

    let judged = head::examine(head, &mut asked, &route).and_then(|is_websocket| {
        let entry = asked.judge(&route)?;
        let target = Target {
            host: &route.host,
            tls: call.tls_site.get().is_some(),
            credentials: entry.map_or(CredentialMode::Minted, |entry| entry.credentials),
            refuse_hosted_tools: entry.is_some_and(|entry| entry.refuse_hosted_tools),
        };
        let screen = || route.terms.vault.screen(&target, &mut head.uri, &mut head.headers);
        Ok((route.judges_requests().then(screen).transpose()?, is_websocket))
    });
    let (screening, is_websocket) =
        judged.map_err(|refusal| denied(&asked, call.attempt(&route), refusal))?;

    let flow = Flow::start(call, route, Kind::Request(asked));
    let too_many =
        || refusal(Reason::Budget, format!("the job has {} requests in progress", limits::REQUESTS));
    Ok((Transit::begin(&flow, screening).ok_or_else(|| deny(&flow, too_many()))?, is_websocket))
}

/// A server may close a kept link just as a request leaves on it. The request is then sent once
/// more, but only if that cannot make the server act twice. With `share`, the first try is on an
/// HTTP/2 link, whatever the job speaks.
async fn send(
    flow: &Flow,
    mut head: Parts,
    mut upload: Upload,
    share: bool,
) -> Result<(Response<Source>, Lease), Failure> {
    let (tls, mut http2) = (flow.call.tls_site.get().is_some(), head.version == Version::HTTP_2);
    let mut first_try = true;
    loop {
        let wanted = Wanted { tls, http2: http2 || (share && tls && first_try) };
        let lease = flow.call.desk.pool.lease(flow, wanted, first_try).await?;
        flow.reached(lease.address);
        if flow.is_cut() {
            return Err(Broken::Cut.into());
        }
        if !lease.is_shared() && upload.could_pass_for_a_request() {
            head.headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        let spare =
            (first_try && (lease.reused || lease.is_shared())).then(|| (head.clone(), upload.replica()));
        let unanswered = match lease.send(head, upload).await {
            Ok(response) => return Ok((response, lease)),
            Err(unanswered) => unanswered,
        };
        http2 &= !unanswered.needs_http1();
        let again = spare.filter(|(head, _)| unanswered.unprocessed || head.method.is_idempotent());
        let again =
            again.and_then(|(head, replica)| Some((head, unanswered.unsent.map(|body| *body).or(replica)?)));
        (head, upload) = again.ok_or(Failure::Failed(unanswered.error))?;
        first_try = false;
        flow.call.note_answer(None);
    }
}

fn relay(
    response: Response<Source>,
    lease: Lease,
    upgrade: Option<Upgrade>,
    transit: &Rc<Transit>,
) -> Result<Response<Download>, Failure> {
    let (mut head, source) = response.into_parts();
    let length = head.headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    transit.flow.call.note_answer(length);
    let scrubber = match transit.screening.borrow_mut().as_mut() {
        Some(screening) => screening.response(&mut head.status, &mut head.headers)?,
        None => None,
    };
    // Among them is the reason phrase, which nothing has scrubbed.
    head.extensions.clear();
    head.version = Version::HTTP_11;
    if head.status != StatusCode::SWITCHING_PROTOCOLS {
        head::clean_response(&mut head.headers)?;
        return Ok(Response::from_parts(head, Download::relay(source, scrubber, lease, transit.clone())));
    }
    let agreed = upgrade.filter(|_| head::is_websocket(&head.headers)).zip(lease.into_link());
    let (upgrade, link) =
        agreed.ok_or_else(|| anyhow!("it switched to a protocol that was not asked for"))?;
    upgrade.set(Some(Box::new(WebSocket { transit: transit.clone(), scrubber, link })));
    head::clean_response(&mut head.headers)?;
    head::announce_websocket(&mut head.headers);
    Ok(Response::from_parts(head, Download::Own(None)))
}
