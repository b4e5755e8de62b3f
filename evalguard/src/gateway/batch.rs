//! Gathers an HTTP/2 connection's frames into few writes. h2 flushes after every sizeable frame,
//! which would cost a system call and a short TLS record for each.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::buffer::Buffer;
use super::limits::BUFFER;
use super::linger::Linger;
use super::turn::Turn;
use super::wire::Stream;

/// A stream that ignores flushes. Whatever writes to it must run inside [`Batched::drive`].
#[derive(Clone)]
pub struct Batched(Rc<RefCell<Inner>>);

struct Inner {
    stream: Stream,
    waiting: Buffer,
    turn: Turn,
    linger: Linger,
}

impl Batched {
    pub fn new(stream: Stream) -> Self {
        let (waiting, turn, linger) = Default::default();
        Self(Rc::new(RefCell::new(Inner { stream, waiting, turn, linger })))
    }

    /// Notes a request from the job, whose answer is the result of `answer`. See [`Linger::is_alone`].
    pub fn awaits<F: Future>(&self, answer: F, is_alone: bool) -> impl Future<Output = F::Output> + use<F> {
        let mut inner = self.0.borrow_mut();
        inner.turn.note_request();
        inner.linger.is_alone = is_alone;
        let unanswered = inner.linger.note_request();
        answer.inspect(|_| drop(unanswered))
    }

    /// Runs `connection`, and sends what it wrote each time that it pauses. `None` if that fails.
    pub async fn drive<T>(self, connection: impl Future<Output = T>) -> Option<T> {
        let mut connection = pin!(connection);
        poll_fn(|cx| {
            let polled = connection.as_mut().poll(cx);
            let mut inner = self.0.borrow_mut();
            inner.turn.end();
            if polled.is_pending() {
                ready!(inner.linger.poll(cx, Instant::now));
            }
            match inner.poll_send(cx) {
                Poll::Ready(Err(_)) if polled.is_pending() => Poll::Ready(None),
                _ => polled.map(Some),
            }
        })
        .await
    }
}

impl Inner {
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.waiting.unread().is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, self.waiting.unread()))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.waiting.consume(count),
            }
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }
}

impl AsyncRead for Batched {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let mut inner = self.0.borrow_mut();
        if inner.stream.has_news() {
            ready!(inner.turn.poll(cx));
        }
        Pin::new(&mut inner.stream).poll_read(cx, out)
    }
}

impl AsyncWrite for Batched {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut inner = self.0.borrow_mut();
        if inner.waiting.is_full() {
            ready!(inner.poll_send(cx))?;
        }
        let bytes = inner.waiting.bytes_mut();
        let before = bytes.len();
        for part in data {
            bytes.extend_from_slice(&part[..part.len().min(BUFFER - bytes.len())]);
        }
        Poll::Ready(Ok(bytes.len() - before))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut inner = self.0.borrow_mut();
        ready!(inner.poll_send(cx))?;
        Pin::new(&mut inner.stream).poll_shutdown(cx)
    }
}
