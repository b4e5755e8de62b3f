//! Bodies in both directions. Each is read only as fast as the other side takes it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::error::Error;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use evalguard_common::Reason;
use http::HeaderMap;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::task::spawn_local;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::flow::{Flow, Side};
use super::limits;
use super::pool::Lease;
use super::route::refusal;
use crate::secrets::{BodyScreen, Exchange, Filter, Refusal, Scrubber};

/// How long a body of unknown length may take to start before the head is sent without it. A gRPC
/// client may be waiting for the server.
const FIRST_CHUNK: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
pub enum Broken {
    #[error(transparent)]
    Http1(#[from] hyper::Error),
    /// hyper finds the source, and resets the job's stream with the same code.
    #[error("the server's stream failed")]
    Http2(#[from] h2::Error),
    #[error(transparent)]
    Refused(Refusal),
    #[error("cut by evalguard")]
    Cut,
}

impl Broken {
    /// Whether the sender broke the protocol, and did not just go away.
    fn is_malformed(&self) -> bool {
        let Self::Http1(error) = self else { return false };
        error.source().is_some_and(|cause| {
            let kind = cause.downcast_ref().map(io::Error::kind);
            matches!(kind, Some(io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData))
                || cause
                    .downcast_ref()
                    .is_some_and(|error: &h2::Error| error.is_library() && error.is_reset())
        })
    }
}

type Polled = Poll<Option<Result<Frame<Bytes>, Broken>>>;

/// What a request's two bodies share. It holds one of the job's places for a request in progress.
pub struct Transit {
    pub flow: Rc<Flow>,
    /// `None` where requests are not screened.
    pub screening: RefCell<Option<Exchange>>,
    /// Why the request's body was stopped on its way.
    pub refused: Cell<Option<Refusal>>,
}

impl Transit {
    /// `None` if the job has all the requests in progress that it may have.
    pub fn begin(flow: &Rc<Flow>, screening: Option<Exchange>) -> Option<Rc<Self>> {
        let open = flow.call.ticket.job.requests.fetch_add(1, Relaxed);
        let transit = Self { flow: flow.clone(), screening: screening.into(), refused: None.into() };
        (open < limits::REQUESTS).then(|| Rc::new(transit))
    }
}

impl Drop for Transit {
    fn drop(&mut self) {
        self.flow.call.ticket.job.requests.fetch_sub(1, Relaxed);
    }
}

/// A request's body as the job sends it.
pub struct Inbound {
    body: Option<Incoming>,
    /// A client that is still sending would get a reset in place of its answer, unless the rest
    /// is read.
    pub must_be_read: bool,
}

impl Inbound {
    pub fn new(body: Incoming, must_be_read: bool) -> Self {
        Self { body: (!body.is_end_stream()).then_some(body), must_be_read }
    }

    pub fn length(&self) -> Option<u64> {
        self.body.as_ref().map_or(Some(0), |body| body.size_hint().exact())
    }

    pub fn is_absent(&self) -> bool {
        self.body.is_none()
    }
}

impl Drop for Inbound {
    fn drop(&mut self) {
        if let Some(mut body) = self.body.take().filter(|body| self.must_be_read && !body.is_end_stream()) {
            spawn_local(async move {
                let mut discarded = 0;
                while let (true, Some(Ok(frame))) = (discarded < limits::DISCARDED_BYTES, body.frame().await)
                {
                    discarded += frame.data_ref().map_or(0, Bytes::len);
                }
            });
        }
    }
}

pub enum Source {
    Job(Inbound),
    Hyper(Incoming),
    Http2 { stream: h2::RecvStream, _upload: Option<AbortOnDropHandle<Option<()>>> },
}

impl Source {
    fn incoming(&self) -> Option<&Incoming> {
        match self {
            Self::Job(inbound) => inbound.body.as_ref(),
            Self::Hyper(body) => Some(body),
            Self::Http2 { .. } => None,
        }
    }

    fn is_end(&self) -> bool {
        match self {
            Self::Http2 { stream, .. } => stream.is_end_stream(),
            _ => self.incoming().is_none_or(Body::is_end_stream),
        }
    }

    /// Trailers may still come.
    fn has_no_more_data(&self) -> bool {
        self.is_end() || self.incoming().is_some_and(|body| body.size_hint().exact() == Some(0))
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Polled {
        match self {
            Self::Job(Inbound { body: None, .. }) => Poll::Ready(None),
            Self::Job(Inbound { body: Some(body), .. }) | Self::Hyper(body) => {
                Pin::new(body).poll_frame(cx).map_err(Broken::from)
            }
            Self::Http2 { stream, .. } => Poll::Ready(match ready!(stream.poll_data(cx)?) {
                Some(data) => {
                    stream.flow_control().release_capacity(data.len())?;
                    Some(Ok(Frame::data(data)))
                }
                None => ready!(stream.poll_trailers(cx)?).map(|trailers| Ok(Frame::trailers(trailers))),
            }),
        }
    }
}

/// A source, seen through a filter if there is one.
struct Filtered<F> {
    source: Source,
    filter: Option<F>,
    /// The filter has been told that no more data comes.
    filter_ended: bool,
    /// The source has given its last frame.
    drained: bool,
    trailers: Option<HeaderMap>,
    /// The last frame has been passed on.
    done: bool,
}

impl<F: Filter> Filtered<F> {
    fn new(source: Source, filter: Option<F>) -> Self {
        let drained = source.is_end();
        Self { source, filter, filter_ended: false, drained, trailers: None, done: drained }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Polled {
        while !self.done {
            // Before the last bytes go, since hyper asks no further once it has a stated length.
            if let Some(filter) = &mut self.filter
                && !self.filter_ended
                && (self.drained || self.source.has_no_more_data())
            {
                self.filter_ended = true;
                filter.end();
            }
            if let Some(data) = self.filter.as_mut().map_or(Ok(None), F::pull).map_err(Broken::Refused)? {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
            if self.drained {
                self.done = true;
                return Poll::Ready(self.trailers.take().map(|trailers| Ok(Frame::trailers(trailers))));
            }
            match ready!(self.source.poll(cx)?).map(Frame::into_data) {
                Some(Ok(data)) => {
                    self.drained = self.source.is_end();
                    match &mut self.filter {
                        Some(_) if data.is_empty() => {}
                        Some(filter) => filter.feed(data),
                        None => {
                            self.done = self.drained;
                            return Poll::Ready(Some(Ok(Frame::data(data))));
                        }
                    }
                }
                Some(Err(frame)) => (self.drained, self.trailers) = (true, frame.into_trailers().ok()),
                None => self.drained = true,
            }
        }
        Poll::Ready(None)
    }
}

/// A request's body on its way to the server.
pub struct Upload {
    /// What was read before the request was sent.
    ahead: VecDeque<Frame<Bytes>>,
    rest: Option<Box<Rest>>,
    length: Option<u64>,
}

struct Rest {
    body: Filtered<BodyScreen>,
    transit: Rc<Transit>,
}

impl Upload {
    pub fn empty() -> Self {
        Self { ahead: VecDeque::new(), rest: None, length: Some(0) }
    }

    /// Reads a small body whole and a large one's start, so that a refusal comes before the dial.
    pub async fn begin(
        body: Inbound,
        screen: Option<BodyScreen>,
        transit: Rc<Transit>,
    ) -> Result<Self, Broken> {
        let length = body.length();
        let rest = Box::new(Rest { body: Filtered::new(Source::Job(body), screen), transit });
        let mut upload = Self { ahead: VecDeque::new(), rest: Some(rest), length };
        match length {
            Some(length) if length <= limits::SMALL_BODY => upload.read_whole(length).await?,
            Some(_) => upload.read_ahead().await?,
            None => timeout(FIRST_CHUNK, upload.read_ahead()).await.unwrap_or(Ok(()))?,
        }
        Ok(upload)
    }

    async fn read_ahead(&mut self) -> Result<(), Broken> {
        let frame = poll_fn(|cx| self.poll_rest(cx)).await.transpose()?;
        self.ahead.extend(frame);
        Ok(())
    }

    /// Joins the pieces, since each may keep a whole read buffer alive.
    async fn read_whole(&mut self, length: u64) -> Result<(), Broken> {
        let mut whole = Vec::with_capacity(length as usize);
        while let Some(frame) = poll_fn(|cx| self.poll_rest(cx)).await.transpose()? {
            match frame.into_data() {
                Ok(data) => whole.extend_from_slice(&data),
                Err(trailers) => self.ahead.push_back(trailers),
            }
        }
        if whole.len() as u64 != length {
            return Err(Broken::Cut);
        }
        self.ahead.push_front(Frame::data(whole.into()));
        Ok(())
    }

    /// A copy to send again, if all of the body is here.
    pub fn replica(&self) -> Option<Self> {
        let data = self.ahead.iter().map(|frame| frame.data_ref().cloned().map(Frame::data));
        let ahead = self.rest.is_none().then(|| data.collect()).flatten()?;
        Some(Self { ahead, rest: None, length: self.length })
    }

    pub fn is_unsized(&self) -> bool {
        self.length.is_none()
    }

    /// Whether a server that ignored the body could go on to read it as its next request. A chunked
    /// body starts with a size that the gateway wrote, and cannot.
    pub fn could_pass_for_a_request(&self) -> bool {
        let Some(start) = self.length.and(self.ahead.front()).and_then(Frame::data_ref) else { return false };
        let is_space = |byte: &&u8| matches!(**byte, 9..=13 | 28..=32 | 0x85 | 0xa0);
        let mut after_word = start.iter().skip_while(is_space).skip_while(|byte| byte.is_ascii_alphabetic());
        after_word.next().as_ref().map_or(self.rest.is_some(), is_space)
    }

    fn poll_rest(&mut self, cx: &mut Context<'_>) -> Polled {
        let Some(Rest { body, transit }) = self.rest.as_deref_mut() else { return Poll::Ready(None) };
        let mut frame =
            ready!(transit.flow.poll(Side::Upload, cx, |cx| body.poll(cx))).unwrap_or(Some(Err(Broken::Cut)));
        if let Some(trailers) = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.trailers_ref())
            && let Some(Err(refusal)) =
                transit.screening.borrow_mut().as_mut().map(|ex| ex.request_trailers(trailers))
        {
            frame = Some(Err(Broken::Refused(refusal)));
        }
        if matches!(&frame, Some(Err(broken)) if broken.is_malformed()) {
            frame = Some(Err(Broken::Refused(refusal(Reason::Protocol, "the body's framing is malformed"))));
        }
        match &frame {
            Some(Err(Broken::Refused(refusal))) => {
                transit.flow.deny(refusal.clone());
                transit.refused.set(Some(refusal.clone()));
            }
            Some(Err(_)) => {}
            _ if body.done => self.rest = None,
            _ => {}
        }
        Poll::Ready(frame)
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = Broken;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        match self.ahead.pop_front() {
            Some(frame) => Poll::Ready(Some(Ok(frame))),
            None => self.poll_rest(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.ahead.is_empty() && self.rest.is_none()
    }
}

/// A response's body on its way to the job.
pub enum Download {
    /// The gateway's own words.
    Own(Option<Bytes>),
    Relayed(Box<Relayed>),
}

pub struct Relayed {
    body: Filtered<Scrubber>,
    lease: Option<Lease>,
    transit: Rc<Transit>,
}

impl Download {
    pub fn relay(source: Source, scrubber: Option<Scrubber>, lease: Lease, transit: Rc<Transit>) -> Self {
        Self::Relayed(Box::new(Relayed {
            body: Filtered::new(source, scrubber),
            lease: Some(lease),
            transit,
        }))
    }
}

impl Drop for Relayed {
    fn drop(&mut self) {
        if let Some(lease) = self.lease.take().filter(|_| self.body.drained && !self.transit.flow.is_cut()) {
            lease.give_back();
        }
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = Broken;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let Relayed { body, transit, .. } = match self.get_mut() {
            Self::Own(text) => return Poll::Ready(text.take().map(|text| Ok(Frame::data(text)))),
            Self::Relayed(relayed) => &mut **relayed,
        };
        let mut frame = ready!(transit.flow.poll(Side::Download, cx, |cx| body.poll(cx)))
            .unwrap_or(Some(Err(Broken::Cut)));
        match (&mut frame, &mut body.filter) {
            (Some(Ok(frame)), Some(scrubber)) => {
                frame.trailers_mut().into_iter().for_each(|fields| scrubber.trailers(fields))
            }
            (Some(Err(Broken::Refused(refusal))), _) => {
                transit.flow.report_failure(&refusal.clone().into());
            }
            _ => {}
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Own(text) => text.is_none(),
            Self::Relayed(relayed) => relayed.body.done,
        }
    }

    /// A relayed body's length, where it is known, is in its head.
    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Own(text) => SizeHint::with_exact(text.as_ref().map_or(0, |text| text.len() as u64)),
            Self::Relayed(_) => SizeHint::default(),
        }
    }
}
