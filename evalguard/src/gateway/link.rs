//! An HTTP connection to a server, and sending one request on it.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use anyhow::{Context as _, Result};
use bytes::Bytes;
use futures_util::FutureExt;
use http::header::{COOKIE, HOST, TRANSFER_ENCODING};
use http::request::Parts;
use http::uri::{Authority, Scheme};
use http::{HeaderMap, HeaderValue, Request, Response, Uri, Version};
use hyper::body::Body;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use rustls::{AlertDescription, ClientConfig};
use tokio::task::spawn_local;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use super::batch::Batched;
use super::body::{Source, Upload};
use super::dial::{self, Failure, ProxyRefusal};
use super::flow::Flow;
use super::limits;
use super::websocket::Switched;
use super::wire::{Stream, Wire};

/// How the job speaks, which is how the gateway tries to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Wanted {
    pub tls: bool,
    pub http2: bool,
}

pub struct Link {
    /// `None` through a proxy.
    pub address: Option<IpAddr>,
    sender: Sender,
    scheme: Scheme,
    /// The peer is a proxy that takes whole URLs.
    forwards: bool,
    /// A request has failed on it in a way that others would too.
    spent: Cell<bool>,
    task: AbortOnDropHandle<Option<Switched>>,
}

enum Sender {
    Http1(RefCell<http1::SendRequest<Upload>>),
    Http2(h2::client::SendRequest<Bytes>),
}

/// Why a request got no response.
pub struct Unanswered {
    pub error: anyhow::Error,
    /// The server is known not to have acted on it.
    pub unprocessed: bool,
    /// Its body, if none of that was taken.
    pub unsent: Option<Box<Upload>>,
}

impl Unanswered {
    pub fn needs_http1(&self) -> bool {
        self.error.downcast_ref().and_then(h2::Error::reason) == Some(h2::Reason::HTTP_1_1_REQUIRED)
    }
}

impl Link {
    pub async fn open(flow: &Flow, wanted: Wanted, tls: Option<&ClientConfig>) -> Result<Self, Failure> {
        let (client, route) = (flow.call.client(), &*flow.route);
        let mut forwards = false;
        let (wire, mut address) = match (dial::connect(client, route).await, dial::proxy_for(route)) {
            // Squid, as it comes, allows CONNECT to port 443 alone.
            (Err(Failure::Failed(error)), Some(proxy))
                if !wanted.tls
                    && !wanted.http2
                    && matches!(error.downcast_ref(), Some(ProxyRefusal(403 | 405))) =>
            {
                forwards = true;
                (dial::to_proxy(client, proxy).await?, None)
            }
            (connected, _) => connected?,
        };
        let stream = match tls {
            None => Stream::Plain(wire),
            Some(tls) if wanted.http2 => secure(flow, wire, tls, &["h2", "http/1.1"]).await.context("TLS")?,
            // Offered both, most servers take HTTP/2, which costs more and cannot be upgraded.
            Some(tls) => match secure(flow, wire, tls, &["http/1.1"]).await {
                Err(error) if shares_no_protocol(&error) => {
                    let wire;
                    (wire, address) = dial::connect(client, route).await?;
                    secure(flow, wire, tls, &["h2"]).await.context("TLS")?
                }
                secured => secured.context("TLS")?,
            },
        };

        let (sender, task) = if stream.negotiated_http2() || (wanted.http2 && !wanted.tls) {
            let stream = Batched::new(stream);
            let (sender, connection) = h2::client::Builder::new()
                .enable_push(false)
                .initial_max_send_streams(limits::UPSTREAM_STREAMS as usize)
                .initial_window_size(limits::STREAM_WINDOW)
                // Wide enough that streams which nobody reads cannot hold up the others.
                .initial_connection_window_size(limits::STREAM_WINDOW * (limits::UPSTREAM_STREAMS + 1))
                .max_header_list_size(limits::HEAD_BYTES as u32)
                .max_send_buffer_size(limits::BUFFER)
                .handshake(stream.clone())
                .await?;
            (Sender::Http2(sender), spawn_local(stream.drive(connection).map(|_| None)))
        } else {
            let (sender, mut connection) = http1::Builder::new()
                .title_case_headers(true)
                .allow_obsolete_multiline_headers_in_responses(true)
                .allow_spaces_after_header_name_in_responses(true)
                .max_buf_size(limits::BUFFER)
                .handshake(TokioIo::new(stream))
                .await?;
            let run = async move {
                (&mut connection).await.ok()?;
                let parts = connection.into_parts();
                Some((parts.io.into_inner(), parts.read_buf))
            };
            (Sender::Http1(sender.into()), spawn_local(run))
        };
        let scheme = if wanted.tls { Scheme::HTTPS } else { Scheme::HTTP };
        Ok(Self {
            address,
            sender,
            scheme,
            forwards,
            spent: false.into(),
            task: AbortOnDropHandle::new(task),
        })
    }

    /// The stream of a link whose server has switched protocols.
    pub async fn into_stream(self) -> Option<Switched> {
        self.task.await.ok()?
    }

    /// Whether it carries many requests at once.
    pub fn is_shared(&self) -> bool {
        matches!(self.sender, Sender::Http2(_))
    }

    pub fn is_closed(&self) -> bool {
        self.spent.get() || self.task.is_finished()
    }

    /// Whether it can take a request now, beside the `open` ones.
    pub fn has_room(&self, open: usize) -> bool {
        match &self.sender {
            Sender::Http1(sender) => sender.borrow().is_ready(),
            Sender::Http2(sender) => {
                !self.is_closed()
                    && open < sender.current_max_send_streams().min(limits::UPSTREAM_STREAMS as usize)
                    // After a GOAWAY it lives on for its open streams, and takes no more.
                    && matches!(sender.clone().poll_ready(&mut Context::from_waker(Waker::noop())), Poll::Ready(Ok(())))
            }
        }
    }

    /// Sends a request whose target is a path, and whose `Host` has been judged.
    pub async fn send(&self, mut head: Parts, body: Upload) -> Result<Response<Source>, Unanswered> {
        let unsendable = |error| Unanswered { error, unprocessed: false, unsent: None };
        match &self.sender {
            Sender::Http1(sender) => {
                if self.forwards {
                    let host = head.headers.get(HOST).cloned();
                    head.uri = self.whole_url(head.uri, host).map_err(unsendable)?;
                }
                if head.version == Version::HTTP_2 {
                    join_cookies(&mut head.headers);
                }
                if body.is_unsized() {
                    head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
                }
                head.version = Version::HTTP_11;
                let response = sender.borrow_mut().try_send_request(Request::from_parts(head, body));
                response.await.map(|response| response.map(Source::Hyper)).map_err(|mut failure| {
                    let unsent = failure.take_message().map(|request| Box::new(request.into_body()));
                    Unanswered { unprocessed: unsent.is_some(), unsent, error: failure.into_error().into() }
                })
            }
            Sender::Http2(sender) => {
                head.uri = self.whole_url(head.uri, head.headers.remove(HOST)).map_err(unsendable)?;
                head.version = Version::HTTP_2;
                self.send_http2(sender.clone(), head, body).await
            }
        }
    }

    async fn send_http2(
        &self,
        mut sender: h2::client::SendRequest<Bytes>,
        head: Parts,
        body: Upload,
    ) -> Result<Response<Source>, Unanswered> {
        let (response, stream) = match sender
            .send_request(Request::from_parts(head, ()), body.is_end_stream())
        {
            Ok(sent) => sent,
            Err(error) => {
                self.spent.set(true);
                return Err(Unanswered { error: error.into(), unprocessed: true, unsent: Some(body.into()) });
            }
        };
        drop(sender);
        let mut upload = None;
        if !body.is_end_stream() {
            // A body that is here already leaves with its head, and needs no task.
            let mut piping = Box::pin(pipe(body, stream));
            if piping.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
                upload = Some(AbortOnDropHandle::new(spawn_local(piping)));
            }
        }
        match response.await {
            Ok(response) => Ok(response.map(|stream| Source::Http2 { stream, _upload: upload })),
            Err(error) => {
                self.spent.set(self.spent.get() || !error.is_reset());
                // RFC 9113, section 8.7. h2 reports a GOAWAY only to the streams above its last id.
                let unprocessed = error.is_remote()
                    && (error.is_go_away()
                        || matches!(
                            error.reason(),
                            Some(h2::Reason::REFUSED_STREAM | h2::Reason::HTTP_1_1_REQUIRED)
                        ));
                Err(Unanswered { error: error.into(), unprocessed, unsent: None })
            }
        }
    }

    fn whole_url(&self, path: Uri, host: Option<HeaderValue>) -> Result<Uri> {
        let mut parts = path.into_parts();
        parts.scheme = Some(self.scheme.clone());
        parts.authority = Some(Authority::try_from(host.context("no host")?.as_bytes())?);
        Ok(Uri::from_parts(parts)?)
    }
}

async fn secure(flow: &Flow, wire: Wire, config: &ClientConfig, protocols: &[&str]) -> io::Result<Stream> {
    let name = ServerName::try_from(flow.route.site.to_string()).map_err(io::Error::other)?;
    let mut config = config.clone();
    config.alpn_protocols = protocols.iter().map(|protocol| protocol.as_bytes().to_vec()).collect();
    Ok(Stream::tls(TlsConnector::from(Arc::new(config)).connect(name, wire).await?))
}

fn shares_no_protocol(error: &io::Error) -> bool {
    let cause = error.get_ref().and_then(|error| error.downcast_ref());
    matches!(cause, Some(rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol)))
}

/// HTTP/2 may split the field, and HTTP/1 may not (RFC 9113, section 8.2.3).
fn join_cookies(headers: &mut HeaderMap) {
    let cookies = headers.get_all(COOKIE);
    if cookies.iter().nth(1).is_some() {
        let joined = cookies.iter().map(HeaderValue::as_bytes).collect::<Vec<_>>().join(&b"; "[..]);
        if let Ok(joined) = HeaderValue::from_bytes(&joined) {
            headers.insert(COOKIE, joined);
        }
    }
}

/// Sends a body as fast as the server takes it. One that fails is reset, and never looks whole.
async fn pipe(mut body: Upload, mut stream: h2::SendStream<Bytes>) -> Option<()> {
    loop {
        let frame = poll_fn(|cx| match stream.poll_reset(cx) {
            Poll::Ready(_) => Poll::Ready(None),
            Poll::Pending => Pin::new(&mut body).poll_frame(cx).map(Some),
        });
        let data = match frame.await? {
            None => return stream.send_data(Bytes::new(), true).ok(),
            Some(Err(_)) => {
                stream.send_reset(h2::Reason::CANCEL);
                return None;
            }
            Some(Ok(frame)) => match frame.into_data() {
                Ok(data) => data,
                Err(frame) => return stream.send_trailers(frame.into_trailers().ok()?).ok(),
            },
        };
        stream.reserve_capacity(1);
        while stream.capacity() == 0 {
            poll_fn(|cx| stream.poll_capacity(cx)).await?.ok()?;
        }
        stream.send_data(data, body.is_end_stream()).ok()?;
        if body.is_end_stream() {
            return Some(());
        }
    }
}
