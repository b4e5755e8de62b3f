//! Connections whose bytes pass unchanged, under the `name` and `address` checks.

use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use evalguard_common::Reason;
use evalguard_common::hello::{self, Finding};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf, copy_bidirectional_with_sizes};

use super::call::{Call, Stage};
use super::dial::{self, Failure};
use super::flow::{Flow, Kind};
use super::greeting::refuse_tls;
use super::route::{Route, refusal};
use super::wire::Wire;
use crate::policy::HostName;

const COPY_BUFFER: usize = 64 << 10;

/// Passes TLS through. The wire's unread bytes start with the ClientHello that chose `route`.
pub async fn tls(call: &Rc<Call>, route: Rc<Route>, wire: Wire) {
    let other_name = || refusal(Reason::NameMismatch, "a ClientHello names another host");
    let name = route.site.name().cloned();
    if name.clone().is_some_and(|name| !Hellos::new(name).admit(wire.unread())) {
        return refuse_tls(call, wire, call.attempt(&route), other_name()).await;
    }
    let flow = Flow::start(call.clone(), route, Kind::Tls);
    let mut job = Watched { wire, hellos: name.map(Hellos::new), refused: false };
    if let Some(server) = connect(&flow).await {
        relay(&flow, &mut job, server).await;
    }
    if job.refused {
        flow.deny(other_name());
    }
}

pub async fn opaque(call: &Rc<Call>, route: Route, mut wire: Wire) {
    let flow = Flow::start(call.clone(), call.take(route), Kind::Opaque);
    if let Some(server) = connect(&flow).await {
        relay(&flow, &mut wire, server).await;
    }
}

/// Dials for a job that is silent, and tunnels if the server speaks first. If the job does, its
/// wire comes back to be judged, so a pause is no way around a check.
pub async fn if_server_speaks(call: &Rc<Call>, route: Route, mut wire: Wire) -> Option<Wire> {
    let flow = Flow::start(call.clone(), call.take(route), Kind::Opaque);
    let banner = async {
        let (mut server, address) = dial::within_time(dial::connect(call.client(), &flow.route)).await?;
        server.more().await;
        Ok((server, address))
    };
    let dialled = tokio::select! {
        spoke = wire.more() => return spoke.then_some(wire),
        dialled = flow.unless_cut(banner) => dialled?,
    };
    flow.admit();
    relay(&flow, &mut wire, settle(&flow, dialled)?).await;
    None
}

async fn connect(flow: &Flow) -> Option<Wire> {
    flow.admit();
    settle(flow, flow.unless_cut(dial::within_time(dial::connect(flow.call.client(), &flow.route))).await?)
}

fn settle(flow: &Flow, dialled: Result<dial::Connected, Failure>) -> Option<Wire> {
    match dialled {
        Ok((server, address)) => {
            flow.reached(address);
            return Some(server);
        }
        Err(Failure::Refused(refusal)) => flow.deny(refusal),
        Err(Failure::Failed(error)) => drop(flow.report_failure(&error)),
    }
    None
}

async fn relay(flow: &Flow, job: &mut (impl AsyncRead + AsyncWrite + Unpin), mut server: Wire) {
    flow.call.stage.set(Stage::Relayed);
    flow.unless_cut(copy_bidirectional_with_sizes(job, &mut server, COPY_BUFFER, COPY_BUFFER)).await;
}

/// Checks the name in each ClientHello, as the kernel does for connections that go straight out.
struct Hellos {
    expected: HostName,
    reader: hello::Reader,
    name: hello::Name,
    seen: u8,
    ended: bool,
    /// The server's first bytes.
    answer: Vec<u8>,
}

impl Hellos {
    fn new(expected: HostName) -> Self {
        Self {
            expected,
            reader: hello::Reader::default(),
            name: hello::Name::default(),
            seen: 0,
            ended: false,
            answer: Vec::new(),
        }
    }

    /// A server reads a second hello only after asking for a retry, and never a third.
    fn are_over(&self) -> bool {
        self.ended || self.seen == 2 || self.answer.first_chunk().is_some_and(hello::is_final_server_hello)
    }

    fn admit(&mut self, mut bytes: &[u8]) -> bool {
        while !bytes.is_empty() && !self.are_over() {
            let (taken, finding) = self.reader.read(bytes, &mut self.name);
            bytes = &bytes[taken..];
            match finding {
                Finding::Refuse => return false,
                Finding::Name | Finding::Hello
                    if self.name.as_bytes() != self.expected.as_str().as_bytes() =>
                {
                    return false;
                }
                Finding::Hello => self.seen += 1,
                Finding::End => self.ended = true,
                Finding::Name | Finding::Nothing => {}
            }
        }
        true
    }
}

/// The job's side of a TLS tunnel.
struct Watched {
    wire: Wire,
    hellos: Option<Hellos>,
    refused: bool,
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = out.filled().len();
        if !self.refused {
            ready!(Pin::new(&mut self.wire).poll_read(cx, out))?;
            self.refused = self.hellos.as_mut().is_some_and(|hellos| !hellos.admit(&out.filled()[before..]));
        }
        if self.refused {
            out.set_filled(before);
            return Poll::Ready(Err(io::ErrorKind::PermissionDenied.into()));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Watched {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.wire).poll_write(cx, data))?;
        if let Some(Hellos { answer, .. }) = &mut self.hellos {
            answer.extend(data[..written].iter().take(hello::SERVER_PREFIX - answer.len()));
        }
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.wire).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.wire).poll_shutdown(cx)
    }
}
